//! Frames on tokio sockets, for both roles and all three versions.
//!
//! A server calls [`accept_edri`] or [`accept_link`], names the client with [`Hello::identify`], and
//! then admits or refuses it. A client calls [`dial`]. Each gets a [`Connection`], or an error within
//! [`HANDSHAKE_TIMEOUT`] of starting.

mod accept;
mod dial;
mod frames;
mod heartbeat;
mod stream;

use std::{io, sync::Arc, time::Duration};

pub use accept::{Hello, accept_edri, accept_link};
pub use dial::{Tls, dial};
pub use frames::{Connection, FrameReader, FrameWriter};
pub use heartbeat::Heartbeat;
use tokio::time::{Instant, timeout_at};
use turnout_wire::{codec::DecodeError, frame::FrameError, handshake::HandshakeError};

/// For the whole handshake, TLS included, however slowly its bytes come.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The one provider for all our TLS.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
pub fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    // As browsers and Go prefer it: it is a quarter faster than AES-256.
    provider
        .cipher_suites
        .sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider.into()
}

#[derive(Debug, thiserror::Error)]
pub enum NetError {
    #[error("{0}")]
    Io(io::Error),
    #[error("TLS failed: {0}")]
    Tls(rustls::Error),
    #[error("the peer closed the connection")]
    Closed,
    #[error("the handshake took over {HANDSHAKE_TIMEOUT:?}")]
    HandshakeTimeout,
    #[error("the peer sent nothing for {0:?}")]
    Silent(Duration),
    #[error("the peer does not speak the link protocol")]
    NotLink,
    #[error("TLS is required off loopback, and the client did not use it")]
    TlsRequired,
    #[error("the client uses TLS, and the switch has no certificate")]
    TlsUnexpected,
    #[error(transparent)]
    Handshake(HandshakeError),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("a malformed frame: {0}")]
    Malformed(#[from] DecodeError),
}

impl From<io::Error> for NetError {
    fn from(error: io::Error) -> Self {
        match error.downcast() {
            Ok(tls) => Self::Tls(tls),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Self::Closed,
            Err(error) => Self::Io(error),
        }
    }
}

impl From<HandshakeError> for NetError {
    fn from(error: HandshakeError) -> Self {
        match error {
            HandshakeError::Frame(error) => Self::Frame(error),
            error => Self::Handshake(error),
        }
    }
}

async fn by<T>(deadline: Instant, step: impl Future<Output = Result<T, NetError>>) -> Result<T, NetError> {
    // Boxed, or the TLS handshake's state would stay in every connection's task for life.
    timeout_at(deadline, Box::pin(step)).await.map_err(|_| NetError::HandshakeTimeout)?
}
