//! Reading a client's frames within the switch's memory budget.

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, timeout_at};
use turnout_client::net::{FrameReader, NetError};
use turnout_wire::{
    Code, Fault,
    frame::{Frame, FrameType},
    link::{Payload, Request},
};

use super::End;
use crate::memory::{Memory, Reservation, time_to_send};

/// Other frames than `Publish` need no reservation up to this size, so that receivers can settle
/// while publishers have the whole budget.
const FREE_BYTES: usize = 4096;

/// How far the next frame has got. It is kept here so that `next` can be cancelled.
#[derive(Default)]
pub enum Intake {
    #[default]
    Header,
    /// Keeps its place in the line for memory.
    Reserving(BoxFuture<'static, Reservation>),
    Payload(Option<Reservation>, Instant),
    Decoding(Option<Reservation>, Frame),
}

impl Intake {
    pub fn is_waiting_for_memory(&self) -> bool {
        matches!(self, Self::Reserving(_) | Self::Decoding(..))
    }

    pub async fn next(
        &mut self,
        reader: &mut FrameReader,
        memory: &Memory,
    ) -> Result<(Request, Option<Reservation>), End> {
        loop {
            match self {
                Self::Header => {
                    let header = reader.header().await?;
                    if header.kind() != FrameType::Publish && header.length() <= FREE_BYTES {
                        return Ok((reader.receive().await?, None));
                    }
                    *self = Self::Reserving(memory.reserve(header.length()).boxed());
                }
                Self::Reserving(reserving) => {
                    let length = reader.header().await?.length();
                    *self = Self::Payload(Some(reserving.await), Instant::now() + time_to_send(length));
                }
                Self::Payload(reservation, deadline) => {
                    let too_slow = |_| End::Refused(Fault::new(Code::Unavailable, "a frame came too slowly"));
                    let frame = timeout_at(*deadline, reader.frame()).await.map_err(too_slow)??;
                    *self = Self::Decoding(reservation.take(), frame);
                }
                Self::Decoding(reservation, frame) => {
                    if frame.kind == FrameType::Publish {
                        memory.room_to_decode().await;
                    }
                    let decoded = (Request::decode(frame).map_err(NetError::from)?, reservation.take());
                    *self = Self::Header;
                    return Ok(decoded);
                }
            }
        }
    }
}
