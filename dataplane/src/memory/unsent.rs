//! What has left the store and not yet reached a socket, and the cutting of peers that do not read.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep, timeout_at},
};
use turnout_client::net::{FrameWriter, NetError};
use turnout_wire::Delivery;

use super::{Charge, Tally, overhead};

/// From here on memory is short. The last message handed over may go past it.
const SHORT_FROM_BYTES: usize = 96 << 20;
/// What small deliveries may take on top of that.
const SMALL_POOL_BYTES: usize = 32 << 20;
/// While memory is short, a peer that takes nothing for this long is cut.
const TIME_TO_READ: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Unsent(Tally);

impl Unsent {
    pub fn total(&self) -> usize {
        self.0.total()
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        self.0.charge(bytes)
    }

    pub fn is_short(&self) -> bool {
        self.total() >= SHORT_FROM_BYTES
    }

    pub fn has_room_for_small(&self) -> bool {
        self.total() < SHORT_FROM_BYTES + Charge::MAX_BYTES + SMALL_POOL_BYTES
    }

    pub fn cost_of(deliveries: &[Delivery]) -> usize {
        deliveries.iter().map(|Delivery { message, .. }| message.size() + overhead(message)).sum()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the peer read nothing for {TIME_TO_READ:?} while the switch was short of memory")]
pub struct Stalled;

impl Stalled {
    pub fn caused(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

/// Counts the buffer of a connection that carries frames.
pub struct Output {
    unsent: Unsent,
    buffer: Charge,
    /// While a flush is under way: when to look next, and how much had been written at the last look.
    next_look: Option<(Instant, u64)>,
}

impl Output {
    pub fn new(unsent: &Unsent) -> Self {
        Self { unsent: unsent.clone(), buffer: unsent.charge(0), next_look: None }
    }

    /// The buffer keeps its largest size until it is empty.
    pub fn count(&mut self, writer: &FrameWriter) {
        self.buffer.set(self.buffer.bytes().max(writer.backlog()));
    }

    /// It can be cancelled. After an error what was queued is gone, and nothing more can be sent.
    pub async fn flush(&mut self, writer: &mut FrameWriter) -> Result<(), NetError> {
        self.count(writer);
        let flushed = loop {
            let look = || (Instant::now() + TIME_TO_READ, writer.bytes_written());
            let (deadline, written) = *self.next_look.get_or_insert_with(look);
            let flushed = Box::pin(timeout_at(deadline, writer.flush())).await;
            self.next_look = None;
            match flushed {
                Ok(flushed) => break flushed,
                Err(_) if writer.bytes_written() == written && self.unsent.is_short() => {
                    break Err(io::Error::other(Stalled).into());
                }
                Err(_) => {}
            }
        };
        self.buffer.set(0);
        flushed.inspect_err(|_| writer.discard())
    }
}

/// The same watch on a stream that another library writes to.
pub struct Watched<S> {
    stream: S,
    unsent: Unsent,
    next_look: Option<Pin<Box<Sleep>>>,
}

impl<S: Unpin> Watched<S> {
    pub fn new(stream: S, unsent: &Unsent) -> Self {
        Self { stream, unsent: unsent.clone(), next_look: None }
    }

    fn watch(&mut self, context: &mut Context, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        while written.is_pending() {
            let look = self.next_look.get_or_insert_with(|| Box::pin(sleep(TIME_TO_READ)));
            ready!(look.as_mut().poll(context));
            self.next_look = None;
            if self.unsent.is_short() {
                return Poll::Ready(Err(io::Error::other(Stalled)));
            }
        }
        self.next_look = None;
        written
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, out)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, parts);
        self.watch(cx, written)
    }

    /// Otherwise hyper would copy a body into a buffer of its own, and drop the charge that comes with it.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
