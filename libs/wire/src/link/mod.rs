//! The link protocol's messages, one to a frame: [`Request`]s to the switch, and its [`Reply`]s.
//! docs/link-protocol.md is the specification.

mod batch;
mod deliveries;
mod receipts;
mod reply;
mod request;

use std::time::Duration;

use bytes::BytesMut;

pub use batch::Load;
pub use receipts::Receipts;
pub use reply::{Reply, Welcome};
pub use request::{Peer, Publish, Request};

use crate::{
    codec::{DecodeError, Put, Reader},
    frame::{Frame, FrameType},
};

/// What a client sends first when it does not use TLS, so that one port can serve both. It is a
/// line of text, so an HTTP server that was dialled by mistake answers at once.
pub const PLAIN_GREETING: &[u8] = b"TURNOUT/3\r\n";

/// How far a batch's sequence number may be ahead of the oldest unanswered one.
pub const MAX_UNANSWERED: u64 = 256;
/// For one connection.
pub const MAX_SUBSCRIPTIONS: usize = 1024;
/// For the `detail` of a settlement. The encoder cuts longer text short.
pub const MAX_DETAIL_BYTES: usize = 1024;

/// The payload of a link frame.
pub trait Payload: Sized {
    fn kind(&self) -> FrameType;
    fn encode(&self, out: &mut BytesMut);
    /// The result shares the frame's buffer.
    fn decode(frame: &Frame) -> Result<Self, DecodeError>;
}

fn put_duration(out: &mut BytesMut, duration: Duration) {
    out.put_number(duration.as_millis().try_into().unwrap_or(u64::MAX));
}

/// Reads a number of milliseconds.
fn duration(reader: &mut Reader) -> Result<Duration, DecodeError> {
    reader.number().map(Duration::from_millis)
}

fn flag(reader: &mut Reader, what: &'static str) -> Result<bool, DecodeError> {
    match reader.byte()? {
        0 => Ok(false),
        1 => Ok(true),
        _ => Err(DecodeError::Invalid(what)),
    }
}
