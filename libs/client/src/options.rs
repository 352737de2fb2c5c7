//! Where to connect and as whom, and one attempt at doing so.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use tokio::{net::TcpStream, time::timeout};
use turnout_wire::{
    Uuid,
    frame::Version,
    handshake::DEVELOPMENT_KEY,
    link::{Peer, Reply, Request, Welcome},
};

use crate::{
    Error,
    net::{self, Connection, HANDSHAKE_TIMEOUT, NetError, Tls},
};

/// The certificates that a switch's own must be signed by.
#[derive(Clone)]
pub struct Authority(Arc<rustls::ClientConfig>);

impl Authority {
    /// From PEM text such as a SwitchSecret's `ca.crt`, which may hold several certificates.
    pub fn from_pem(pem: &[u8]) -> Result<Self, Error> {
        let bad = |error: &dyn ToString| Error::BadAuthority(error.to_string());
        let mut roots = rustls::RootCertStore::empty();
        for certificate in
            CertificateDer::pem_slice_iter(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem))
        {
            roots.add(certificate.map_err(|error| bad(&error))?).map_err(|error| bad(&error))?;
        }
        if roots.is_empty() {
            return Err(bad(&"it holds no PEM certificate"));
        }
        let config = rustls::ClientConfig::builder_with_provider(net::crypto_provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(|error| bad(&error))?;
        Ok(Self(config.with_root_certificates(roots).with_no_client_auth().into()))
    }
}

#[derive(Clone)]
pub struct Options {
    /// `host:port`.
    pub server: String,
    /// A key of a SwitchSecret. Without one the development key is used, on loopback only.
    pub key: Option<Bytes>,
    /// With one, the connection uses TLS. Only loopback can do without.
    pub authority: Option<Authority>,
    /// What the switch's certificate must name, if not the host of `server`.
    pub server_name: Option<String>,
    pub peer: Peer,
    /// Publishing waits while this many bytes have no outcome. A larger message travels alone.
    pub window: u32,
    /// How long to keep reconnecting before all that is waiting fails and the client closes.
    /// `Duration::MAX` never gives up.
    pub give_up_after: Duration,
}

impl Options {
    pub fn new(server: impl Into<String>) -> Self {
        Self {
            server: server.into(),
            key: None,
            authority: None,
            server_name: None,
            peer: Peer::Application,
            window: 16 << 20,
            give_up_after: Duration::from_secs(60),
        }
    }

    /// Finds the mistakes that need no network.
    pub fn check(&self) -> Result<(), Error> {
        self.tls().map(drop)
    }

    /// One connection, as far as the switch's welcome, for a caller that sends the frames itself.
    pub async fn open(&self, producer: Uuid) -> Result<(Connection, Welcome), Error> {
        let (server, tls) = (&self.server, self.tls()?);
        let tcp = self.reach().await?;
        let key = self.key.as_deref().unwrap_or(DEVELOPMENT_KEY);
        let greeted = timeout(HANDSHAKE_TIMEOUT, async {
            let mut connection = net::dial(tcp, Version::Link, tls, key, producer).await?;
            connection.writer.queue(&Request::Open(self.peer));
            connection.writer.flush().await?;
            Ok((connection.reader.receive().await?, connection))
        });
        match greeted.await.unwrap_or(Err(NetError::HandshakeTimeout)) {
            Ok((Reply::Welcome(welcome), connection)) => Ok((connection, welcome)),
            Ok((Reply::Error(fault), _)) => Err(Error::Refused(fault)),
            Ok(_) => Err(Error::Protocol("its first frame is not a welcome")),
            Err(cause) => Err(Error::handshake(server, self.key.is_some(), cause)),
        }
    }

    fn tls(&self) -> Result<Option<Tls>, Error> {
        let parts = self
            .server
            .rsplit_once(':')
            .filter(|(host, port)| !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok());
        let (host, _) = parts.ok_or_else(|| Error::BadAddress(self.server.clone()))?;
        let Some(Authority(config)) = self.authority.clone() else { return Ok(None) };
        let name = self.server_name.as_deref().unwrap_or(host.trim_matches(['[', ']']));
        let name = ServerName::try_from(name).map_err(|_| Error::BadAddress(name.to_owned()))?;
        Ok(Some(Tls { config, name: name.to_owned() }))
    }

    async fn reach(&self) -> Result<TcpStream, Error> {
        let unreachable =
            |cause: io::Error| Error::Unreachable { server: self.server.clone(), cause: cause.into() };
        let connecting = timeout(HANDSHAKE_TIMEOUT, async {
            let addresses: Vec<_> =
                tokio::net::lookup_host(&self.server).await.map_err(unreachable)?.collect();
            self.check_reach(&addresses)?;
            TcpStream::connect(&addresses[..]).await.map_err(unreachable)
        });
        connecting.await.map_err(|elapsed| unreachable(elapsed.into()))?
    }

    /// Decided before dialling, so that nothing leaves this machine in clear or under the public key.
    fn check_reach(&self, addresses: &[SocketAddr]) -> Result<(), Error> {
        if addresses.iter().all(|address| address.ip().to_canonical().is_loopback()) {
            Ok(())
        } else if self.key.is_none() {
            Err(Error::KeyRequired(self.server.clone()))
        } else if self.authority.is_none() {
            Err(Error::TlsRequired(self.server.clone()))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn off_loopback_needs_a_key_and_tls() {
        let [local, remote] = ["[::1]:8900", "192.0.2.1:8900"].map(|address| address.parse().unwrap());
        let mut options = Options::new("switch:8900");
        assert!(options.check_reach(&[local]).is_ok());
        assert!(matches!(options.check_reach(&[local, remote]), Err(Error::KeyRequired(_))));
        options.key = Some("key".into());
        assert!(matches!(options.check_reach(&[remote]), Err(Error::TlsRequired(_))));
    }

    #[test]
    fn an_address_needs_a_host_and_a_port() {
        for server in ["localhost", ":8900", "localhost:http", "http://localhost:8880"] {
            assert!(matches!(Options::new(server).tls(), Err(Error::BadAddress(_))), "{server}");
        }
    }

    #[test]
    fn text_without_a_certificate_is_no_authority() {
        assert!(matches!(Authority::from_pem(b"a key, by mistake"), Err(Error::BadAuthority(_))));
    }
}
