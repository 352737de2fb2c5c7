//! The server's side of the handshake.

use std::sync::Arc;

use tokio::{io::AsyncReadExt, net::TcpStream, time::Instant};
use tokio_rustls::TlsAcceptor;
use turnout_wire::{
    Code, Fault,
    frame::Version,
    handshake::{Channel, ClientHello, Proven, Server},
    link::PLAIN_GREETING,
};

use super::{
    Connection, HANDSHAKE_TIMEOUT, NetError, by,
    stream::{Socket, Stream, read_hello, send, tls_binding},
};

/// The first byte of a TLS handshake record.
const TLS_HANDSHAKE: u8 = 0x16;

/// A client that has said hello, and waits to hear whether it is admitted.
pub struct Hello {
    stream: Stream,
    server: Server,
    hello: ClientHello,
    deadline: Instant,
}

/// Greets an EDRI Connector, which speaks only after the server has.
pub async fn accept_edri(tcp: TcpStream, version: Version) -> Result<Hello, NetError> {
    let (deadline, channel) = (Instant::now() + HANDSHAKE_TIMEOUT, Channel { version, tls_binding: None });
    by(deadline, Hello::exchange(Box::new(Socket::new(tcp)?.acking_at_once()), channel, deadline)).await
}

/// Greets a link client, with TLS if it starts with TLS. Only a peer on loopback may do without.
pub async fn accept_link(tcp: TcpStream, tls: Option<Arc<rustls::ServerConfig>>) -> Result<Hello, NetError> {
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    by(deadline, async {
        let on_loopback = tcp.peer_addr()?.ip().to_canonical().is_loopback();
        let (stream, tls_binding) = secure(tcp, tls, on_loopback).await?;
        Hello::exchange(stream, Channel { version: Version::Link, tls_binding }, deadline).await
    })
    .await
}

async fn secure(
    tcp: TcpStream,
    tls: Option<Arc<rustls::ServerConfig>>,
    plain_allowed: bool,
) -> Result<(Stream, Option<[u8; 32]>), NetError> {
    let mut first = [0];
    tcp.peek(&mut first).await?;
    let mut socket = Socket::new(tcp)?;
    if let ([TLS_HANDSHAKE], Some(tls)) = (first, tls) {
        let stream = TlsAcceptor::from(tls).accept(socket).await?;
        let binding = tls_binding(stream.get_ref().1)?;
        return Ok((Box::new(stream), Some(binding)));
    }
    let mut greeting = [0; PLAIN_GREETING.len()];
    socket.read_exact(&mut greeting).await?;
    let error = match greeting {
        [TLS_HANDSHAKE, ..] => NetError::TlsUnexpected,
        _ if greeting != PLAIN_GREETING => return Err(NetError::NotLink),
        _ if plain_allowed => return Ok((Box::new(socket), None)),
        _ => NetError::TlsRequired,
    };
    let plain = Channel { version: Version::Link, tls_binding: None };
    send(&mut socket, &plain.refusal(&Fault::new(Code::BadRequest, &error))).await?;
    Err(error)
}

impl Hello {
    async fn exchange(mut stream: Stream, channel: Channel, deadline: Instant) -> Result<Self, NetError> {
        let server = Server { channel, nonce: rand::random() };
        send(&mut stream, &server.hello()).await?;
        let (header, payload) = read_hello(&mut stream, channel).await?;
        Ok(Self { stream, server, hello: ClientHello::parse(header, payload)?, deadline })
    }

    /// When the handshake's time is up.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Tries each key in turn, and returns the owner of the first that the client holds.
    pub fn identify<Owner>(
        &self,
        keys: impl IntoIterator<Item = (Owner, impl AsRef<[u8]>)>,
    ) -> Option<(Owner, Proven)> {
        self.server.identify(&self.hello, keys)
    }

    pub async fn admit(mut self, proven: Proven, max_payload: usize) -> Result<Connection, NetError> {
        by(self.deadline, send(&mut self.stream, &proven.accept)).await?;
        Ok(Connection::new(self.stream, proven.session, max_payload))
    }

    /// Closes the connection, and says why if the protocol can. Keep the fault to a short sentence.
    pub async fn refuse(mut self, fault: &Fault) {
        // A client that has already gone needs no reason.
        by(self.deadline, send(&mut self.stream, &self.server.channel.refusal(fault))).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;
    use turnout_wire::Uuid;

    use super::*;
    use crate::net::dial;

    #[tokio::test]
    async fn a_plain_client_off_loopback_is_told_to_use_tls() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let tcp = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (server, client) = tokio::join!(
            secure(listener.accept().await.unwrap().0, None, false),
            dial(tcp, Version::Link, None, b"key", Uuid::nil())
        );
        assert!(matches!(server, Err(NetError::TlsRequired)));
        assert_eq!(client.err().unwrap().to_string(), NetError::TlsRequired.to_string());
    }
}
