//! Reading a router's frames within the switch's memory budget.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout_at};
use turnout_client::net::{FrameReader, NetError};
use turnout_wire::frame::{Frame, FrameType};

use crate::memory::{Memory, Reservation, time_to_send};

/// Small frames share a reservation of this size, and each is read before it is paid for. So a peer
/// that stalls in the middle of one holds nothing that others need, and may take its time.
const BLOCK_BYTES: usize = 64 * 1024;

/// The memory that a frame takes until it is committed.
pub fn cost(payload_bytes: usize) -> usize {
    payload_bytes + 256
}

#[derive(Default)]
pub struct Intake {
    block: Option<Arc<Reservation>>,
    unspent: usize,
    /// Kept, so that a wait which is cancelled keeps its place in line.
    reserving: Option<BoxFuture<'static, Reservation>>,
    /// For the large frame being read.
    deadline: Option<Instant>,
    unpaid: Option<Frame>,
}

impl Intake {
    /// The next frame, and the reservation to hold until it is committed. It can be cancelled.
    pub async fn next(
        &mut self,
        reader: &mut FrameReader,
        memory: &Memory,
    ) -> Result<(Frame, Option<Arc<Reservation>>), NetError> {
        let length = match &self.unpaid {
            Some(frame) => frame.payload.len(),
            None => {
                let frame = self.read(reader, memory).await?;
                if frame.kind == FrameType::Ack {
                    return Ok((frame, None));
                }
                self.unpaid.insert(frame).payload.len()
            }
        };
        self.reserve(cost(length), memory).await;
        self.unspent -= cost(length);
        Ok((self.unpaid.take().expect("a frame was read above"), self.block.clone()))
    }

    async fn read(&mut self, reader: &mut FrameReader, memory: &Memory) -> Result<Frame, NetError> {
        let length = reader.header().await?.length();
        if length <= BLOCK_BYTES {
            return reader.frame().await;
        }
        self.reserve(cost(length), memory).await;
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + time_to_send(length));
        let frame = Box::pin(timeout_at(deadline, reader.frame())).await;
        self.deadline = None;
        frame.map_err(|_| NetError::Silent(time_to_send(length)))?
    }

    async fn reserve(&mut self, bytes: usize, memory: &Memory) {
        if bytes > self.unspent {
            (self.block, self.unspent) = (None, 0);
            let size = bytes.max(BLOCK_BYTES);
            let block = self.reserving.get_or_insert_with(|| Box::pin(memory.reserve(size))).await;
            (self.block, self.unspent, self.reserving) = (Some(block.into()), size, None);
        }
    }

    /// Lets go of what no frame is using, so that an idle connection holds nothing.
    pub fn rest(&mut self) {
        if self.deadline.is_none() {
            (self.block, self.unspent) = (None, 0);
        }
    }
}
