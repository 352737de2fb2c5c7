//! The client's side of the handshake.

use std::sync::Arc;

use rustls::pki_types::ServerName;
use tokio::{net::TcpStream, time::Instant};
use tokio_rustls::TlsConnector;
use turnout_wire::{
    Uuid,
    frame::{MAX_PAYLOAD_BYTES, Version},
    handshake::{Channel, Client},
    link::PLAIN_GREETING,
};

use super::{
    Connection, HANDSHAKE_TIMEOUT, NetError, by,
    stream::{Socket, Stream, read_hello, send, tls_binding},
};

pub struct Tls {
    pub config: Arc<rustls::ClientConfig>,
    /// What the server's certificate must name.
    pub name: ServerName<'static>,
}

/// Authenticates as `router`. Once the server has proved the key, its frames may have any length.
pub async fn dial(
    tcp: TcpStream,
    version: Version,
    tls: Option<Tls>,
    key: &[u8],
    router: Uuid,
) -> Result<Connection, NetError> {
    by(Instant::now() + HANDSHAKE_TIMEOUT, async {
        let mut socket = Socket::new(tcp)?;
        let (mut stream, tls_binding): (Stream, _) = if let Some(tls) = tls {
            let stream = TlsConnector::from(tls.config).connect(tls.name, socket).await?;
            let binding = tls_binding(stream.get_ref().1)?;
            (Box::new(stream), Some(binding))
        } else {
            if version == Version::Link {
                send(&mut socket, PLAIN_GREETING).await?;
            }
            (Box::new(socket), None)
        };
        let channel = Channel { version, tls_binding };
        let (header, payload) = read_hello(&mut stream, channel).await?;
        let (hello, answered) =
            Client { channel, nonce: rand::random(), router, key }.answer(&header, payload)?;
        send(&mut stream, &hello).await?;
        let (header, payload) = read_hello(&mut stream, channel).await?;
        Ok(Connection::new(stream, answered.finish(&header, payload)?, MAX_PAYLOAD_BYTES))
    })
    .await
}
