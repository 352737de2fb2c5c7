//! Reading a client's frames within the switch's memory budget.

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, timeout_at};
use turnout_client::net::FrameReader;
use turnout_wire::{Code, Fault, frame::FrameType, link::Request};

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
    Payload(Reservation, Instant),
}

impl Intake {
    pub fn is_waiting_for_memory(&self) -> bool {
        matches!(self, Self::Reserving(_))
    }

    pub async fn next(
        &mut self,
        reader: &mut FrameReader,
        memory: &Memory,
    ) -> Result<(Request, Option<Reservation>), End> {
        let header = reader.header().await?;
        if header.kind() != FrameType::Publish && header.length() <= FREE_BYTES {
            return Ok((reader.receive().await?, None));
        }
        loop {
            match self {
                Self::Header => *self = Self::Reserving(memory.reserve(header.length()).boxed()),
                Self::Reserving(reserving) => {
                    *self = Self::Payload(reserving.await, Instant::now() + time_to_send(header.length()));
                }
                Self::Payload(_, deadline) => {
                    let too_slow = |_| End::Refused(Fault::new(Code::Unavailable, "a frame came too slowly"));
                    let request = timeout_at(*deadline, reader.receive()).await.map_err(too_slow)??;
                    return Ok((request, std::mem::take(self).into_reservation()));
                }
            }
        }
    }

    fn into_reservation(self) -> Option<Reservation> {
        if let Self::Payload(reservation, _) = self { Some(reservation) } else { None }
    }
}
