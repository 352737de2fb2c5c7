//! The byte stream under the frames.

use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::TcpStream,
};
use turnout_wire::{
    frame::{HEADER_BYTES, Header},
    handshake::{Channel, TLS_EXPORTER_LABEL},
};

use super::NetError;

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Duplex for S {}

/// A [`Socket`], or TLS over one.
pub(super) type Stream = Box<dyn Duplex>;

pub(super) fn tls_binding<Side>(session: &rustls::ConnectionCommon<Side>) -> Result<[u8; 32], NetError> {
    session.export_keying_material([0; 32], TLS_EXPORTER_LABEL, None).map_err(NetError::Tls)
}

pub(super) async fn send(stream: &mut impl Duplex, bytes: &[u8]) -> Result<(), NetError> {
    stream.write_all(bytes).await?;
    Ok(stream.flush().await?)
}

pub(super) async fn read_hello(stream: &mut Stream, channel: Channel) -> Result<(Header, Bytes), NetError> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header).await?;
    let header = channel.header(header)?;
    let mut payload = vec![0; header.length()];
    stream.read_exact(&mut payload).await?;
    Ok((header, payload.into()))
}

/// A TCP stream that reads ahead, so that small reads share a system call. Unlike a `BufReader` it
/// holds no buffer while it waits, which keeps idle connections small.
pub(super) struct Socket {
    tcp: TcpStream,
    ahead: BytesMut,
    acks_at_once: bool,
}

impl Socket {
    const READ_AHEAD: usize = 64 * 1024;

    pub(super) fn new(tcp: TcpStream) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        Ok(Self { tcp, ahead: BytesMut::new(), acks_at_once: false })
    }

    /// For a peer that leaves Nagle's algorithm on. After a small write that needs no answer, it holds
    /// its next one back until our TCP acknowledges the first, which Linux would put off for 40 ms.
    pub(super) fn acking_at_once(self) -> Self {
        Self { acks_at_once: true, ..self }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { tcp, ahead, acks_at_once } = self.get_mut();
        if ahead.is_empty() {
            if out.remaining() >= Self::READ_AHEAD {
                return Pin::new(tcp).poll_read(cx, out);
            }
            ready!(tcp.poll_read_ready(cx))?;
            let mut fresh = BytesMut::with_capacity(Self::READ_AHEAD);
            ready!(pin!(tcp.read_buf(&mut fresh)).poll(cx))?;
            *ahead = fresh;
            if *acks_at_once {
                // The kernel forgets this setting again and again.
                #[cfg(target_os = "linux")]
                tcp.set_quickack(true).ok();
            }
        }
        let length = ahead.len().min(out.remaining());
        out.put_slice(&ahead[..length]);
        ahead.advance(length);
        if ahead.is_empty() {
            *ahead = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.tcp.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn small_writes_wait_for_nothing_in_either_direction() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut socket = Socket::new(listener.accept().await.unwrap().0).unwrap().acking_at_once();
        // As the kernel does by itself, once it has seen requests answered.
        socket.tcp.set_quickack(false).unwrap();
        peer.write_u8(1).await.unwrap();
        socket.read_u8().await.unwrap();
        assert!(socket.tcp.nodelay().unwrap() && socket.tcp.quickack().unwrap());
    }
}
