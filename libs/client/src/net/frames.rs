//! The two halves of an authenticated connection. Every `async` method here can be cancelled, as in
//! a `select!`, and called again with nothing lost.

use std::{
    future::poll_fn,
    io,
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf, ReadHalf, WriteHalf};
use turnout_wire::{
    Uuid,
    frame::{Frame, FrameType, HEADER_BYTES, Header, Opener, Sealer},
    handshake::Session,
    link::Payload,
};

use super::{NetError, stream::Stream};

/// Small frames share one read of the stream.
const READ_AHEAD: usize = 8 * 1024;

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
            ahead: BytesMut::new(),
            header: None,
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
    ahead: BytesMut,
    /// Of the frame under way.
    header: Option<Header>,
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
        loop {
            if let Some(header) = self.header {
                return Ok(header);
            }
            if let Some(bytes) = self.ahead.first_chunk() {
                self.header = Some(self.opener.header(*bytes)?);
                self.ahead.advance(HEADER_BYTES);
            } else {
                let count = poll_fn(|context| self.read_ahead(context)).await?;
                self.count(count)?;
            }
        }
    }

    /// Each payload has an allocation of its own, so keeping one pins no more than its length.
    pub async fn frame(&mut self) -> Result<Frame, NetError> {
        let header = self.header().await?;
        let missing = header.length() - self.payload.len();
        self.payload.reserve_exact(missing);
        self.payload.put((&mut self.ahead).take(missing));
        while let missing @ 1.. = header.length() - self.payload.len() {
            let count = self.stream.read_buf(&mut (&mut self.payload).limit(missing)).await?;
            self.count(count)?;
        }
        self.header = None;
        Ok(self.opener.open(&header, std::mem::take(&mut self.payload).into())?)
    }

    /// By way of the stack, so that a connection holds no buffer while it waits.
    fn read_ahead(&mut self, context: &mut Context) -> Poll<io::Result<usize>> {
        if self.ahead.is_empty() {
            self.ahead = BytesMut::new();
        }
        let mut space = [MaybeUninit::uninit(); READ_AHEAD];
        let mut read = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.stream).poll_read(context, &mut read))?;
        self.ahead.extend_from_slice(read.filled());
        Poll::Ready(Ok(read.filled().len()))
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
