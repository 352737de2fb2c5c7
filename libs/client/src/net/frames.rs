//! The two halves of an authenticated connection. Every `async` method here can be cancelled, as in
//! a `select!`, and called again with nothing lost.

use bytes::{BufMut, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use turnout_wire::{
    Uuid,
    frame::{Frame, FrameType, HEADER_BYTES, Header, Opener, Sealer},
    handshake::Session,
    link::Payload,
};

use super::{NetError, stream::Stream};

pub struct Connection {
    pub reader: FrameReader,
    pub writer: FrameWriter,
}

impl Connection {
    pub(super) fn new(stream: Stream, session: Session, max_payload: usize) -> Self {
        let (read, write) = tokio::io::split(stream);
        let mut reader = FrameReader {
            stream: read,
            opener: session.opener,
            header: [0; HEADER_BYTES],
            header_filled: 0,
            payload: Vec::new(),
            bytes_read: 0,
        };
        reader.set_limit(max_payload);
        let writer = FrameWriter {
            stream: write,
            sealer: session.sealer,
            unsent: BytesMut::new(),
            queued: 0,
            flushed: true,
        };
        Self { reader, writer }
    }

    /// Sends what is queued, closes our side, and discards input until the peer closes too. Dropping
    /// the socket with input unread would reset it, and the peer could lose our last frames.
    /// A peer can make this wait for ever, so give it a timeout.
    pub async fn close(&mut self) -> Result<(), NetError> {
        let discard = async { Ok(tokio::io::copy(&mut self.reader.stream, &mut tokio::io::sink()).await?) };
        tokio::try_join!(self.writer.shutdown(), discard).map(drop)
    }
}

pub struct FrameReader {
    stream: ReadHalf<Stream>,
    opener: Opener,
    header: [u8; HEADER_BYTES],
    header_filled: usize,
    payload: Vec<u8>,
    bytes_read: u64,
}

impl FrameReader {
    pub fn set_limit(&mut self, max_payload: usize) {
        self.opener.set_limit(max_payload);
    }

    /// Grows during a frame too, so it tells a slow peer from a dead one.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// The next frame's header, with nothing allocated for its payload: the moment to reserve memory.
    /// It stays the next until [`FrameReader::frame`] returns. The end of input is [`NetError::Closed`].
    pub async fn header(&mut self) -> Result<Header, NetError> {
        while self.header_filled < HEADER_BYTES {
            let count = self.stream.read(&mut self.header[self.header_filled..]).await?;
            self.header_filled += self.count(count)?;
        }
        Ok(self.opener.header(self.header)?)
    }

    /// Each payload has an allocation of its own, so keeping one pins no more than its length.
    pub async fn frame(&mut self) -> Result<Frame, NetError> {
        let header = self.header().await?;
        while let missing @ 1.. = header.length() - self.payload.len() {
            self.payload.reserve_exact(missing);
            let count = self.stream.read_buf(&mut (&mut self.payload).limit(missing)).await?;
            self.count(count)?;
        }
        self.header_filled = 0;
        Ok(self.opener.open(&header, std::mem::take(&mut self.payload).into())?)
    }

    /// The next frame, as a message of the link protocol.
    pub async fn receive<P: Payload>(&mut self) -> Result<P, NetError> {
        Ok(P::decode(&self.frame().await?)?)
    }

    fn count(&mut self, read: usize) -> Result<usize, NetError> {
        self.bytes_read += read as u64;
        if read == 0 { Err(NetError::Closed) } else { Ok(read) }
    }
}

/// Queues frames in memory until [`FrameWriter::flush`]. The caller bounds [`FrameWriter::backlog`].
pub struct FrameWriter {
    stream: WriteHalf<Stream>,
    sealer: Sealer,
    unsent: BytesMut,
    /// Bytes ever queued.
    queued: u64,
    /// TLS may still hold bytes when `unsent` is empty.
    flushed: bool,
}

impl FrameWriter {
    /// Queues a frame, with whatever `payload` appends as its payload.
    pub fn queue_with(&mut self, kind: FrameType, target: Uuid, payload: impl FnOnce(&mut BytesMut)) {
        let before = self.unsent.len();
        self.sealer.seal(kind, target, &mut self.unsent, payload);
        self.queued += (self.unsent.len() - before) as u64;
        self.flushed = false;
    }

    /// Queues a message of the link protocol.
    pub fn queue(&mut self, payload: &impl Payload) {
        self.queue_with(payload.kind(), Uuid::nil(), |out| payload.encode(out));
    }

    /// Bytes queued and not yet written.
    pub fn backlog(&self) -> usize {
        self.unsent.len()
    }

    pub fn bytes_written(&self) -> u64 {
        self.queued - self.unsent.len() as u64
    }

    pub fn is_flushed(&self) -> bool {
        self.flushed
    }

    pub async fn flush(&mut self) -> Result<(), NetError> {
        self.stream.write_all_buf(&mut self.unsent).await?;
        // An idle connection keeps no buffer.
        self.unsent = BytesMut::new();
        self.stream.flush().await?;
        self.flushed = true;
        Ok(())
    }

    /// Frees what is queued. A frame may have been cut short, so the connection can only be closed.
    pub fn discard(&mut self) {
        self.unsent = BytesMut::new();
    }

    /// Flushes, then closes this direction only.
    pub async fn shutdown(&mut self) -> Result<(), NetError> {
        self.flush().await?;
        Ok(self.stream.shutdown().await?)
    }
}
