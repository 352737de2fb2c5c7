use std::{io, sync::Arc, time::Duration};

use turnout_wire::{
    Code, Fault,
    frame::{FrameError, Version},
    handshake::HandshakeError,
};

use crate::net::NetError;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a server address: write host:port, such as localhost:8900")]
    BadAddress(String),
    #[error("the CA certificate cannot be used: {0}")]
    BadAuthority(String),
    #[error("cannot connect to {server}: {cause}")]
    Unreachable { server: String, cause: Arc<io::Error> },
    #[error("{0} is not on loopback, so it needs a key")]
    KeyRequired(String),
    #[error("{0} is not on loopback, so it needs TLS: give the switch's CA certificate")]
    TlsRequired(String),
    #[error("{0} does not speak TLS: it has no certificate, or this is not its link port")]
    TlsUnexpected(String),
    #[error("{server} is not a link port: it speaks {speaks}")]
    NotLinkPort { server: String, speaks: String },
    #[error("{0} does not accept this key")]
    WrongKey(String),
    #[error("{0} needs a key, and none was given")]
    NoKey(String),
    #[error("the connection to {server} failed: {cause}")]
    Connection { server: String, cause: Arc<NetError> },
    /// The switch refused a subscription or ended the connection.
    #[error("{}: {}", .0.code, printable(&.0.message))]
    Refused(Fault),
    #[error("the switch broke the protocol: {0}")]
    Protocol(&'static str),
    /// Messages that were waiting for an outcome may or may not have been accepted.
    #[error("gave up after {} without a working connection: {cause}", humantime::format_duration(*after))]
    GaveUp { after: Duration, cause: Box<Error> },
    #[error("the connection broke before settlements were confirmed, so those deliveries may come again")]
    SettlementLost,
    #[error("the client is closed")]
    Closed,
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl Error {
    pub(crate) fn connection(server: &str, cause: NetError) -> Self {
        Self::Connection { server: server.to_owned(), cause: Arc::new(cause) }
    }

    /// Names the likely mistake behind a failed handshake.
    pub(crate) fn handshake(server: &str, has_key: bool, cause: NetError) -> Self {
        match cause {
            NetError::Handshake(HandshakeError::Refused(fault)) => match fault.code {
                Code::Unauthenticated if has_key => Self::WrongKey(server.to_owned()),
                Code::Unauthenticated => Self::NoKey(server.to_owned()),
                _ => Self::Refused(fault),
            },
            NetError::Tls(rustls::Error::InvalidMessage(_)) => Self::TlsUnexpected(server.to_owned()),
            NetError::Frame(FrameError::Version { found, .. }) => {
                let other = if found == b'H' { "HTTP" } else { "another protocol" };
                let speaks =
                    Version::from_byte(found).map_or(other.to_owned(), |version| version.to_string());
                Self::NotLinkPort { server: server.to_owned(), speaks }
            }
            cause => Self::connection(server, cause),
        }
    }

    /// Whether a new connection would only repeat it. A refused key may be in the middle of a rotation.
    pub(crate) fn is_final(&self) -> bool {
        matches!(self, Self::Protocol(_) | Self::Refused(Fault { code: Code::BadRequest, .. }))
    }
}
