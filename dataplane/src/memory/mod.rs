//! The switch's memory budget, which docs/limits.md adds up.
//!
//! Inward, a peer's bytes are read under a [`Reservation`] and then decoded, and both count until the
//! engine has committed them. Outward, deliveries count as [`Unsent`] from the store to the socket.

pub mod allocator;
mod tally;
mod unsent;

use std::{sync::Arc, time::Duration};

pub use tally::{Charge, Tally, overhead};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use turnout_wire::Message;
pub use unsent::{Output, Stalled, Unsent, Watched};

/// Payloads up to this size have a pool of their own, so that they never wait behind large ones.
pub const SMALL_BYTES: usize = 256 * 1024;
const SMALL_POOL_BYTES: usize = 32 << 20;
const LARGE_POOL_BYTES: usize = 96 << 20;
/// A message of two bytes on the wire takes a hundred times that once it is decoded.
const DECODED_BYTES: usize = 32 << 20;
const PAUSE_BEFORE_DECODING: Duration = Duration::from_millis(5);
/// What a request costs beside its payload.
const OVERHEAD_BYTES: usize = 1024;
const SLOWEST_BYTES_PER_SECOND: u64 = 256 * 1024;

pub struct Memory {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
    decoded: Tally,
}

/// Hold it until the engine has answered.
pub type Reservation = OwnedSemaphorePermit;

/// What a batch takes. It goes to the engine with the batch, since the publisher may hang up first.
#[derive(Debug)]
pub struct Held {
    _payload: Option<Reservation>,
    _decoded: Charge,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            small: Semaphore::new(SMALL_POOL_BYTES).into(),
            large: Semaphore::new(LARGE_POOL_BYTES).into(),
            decoded: Tally::default(),
        }
    }
}

impl Memory {
    /// Waits for room to read a payload. One larger than the pool waits to have it all.
    pub fn reserve(&self, bytes: usize) -> impl Future<Output = Reservation> + use<> {
        let pool = if bytes <= SMALL_BYTES { self.small.clone() } else { self.large.clone() };
        let permits = bytes.saturating_add(OVERHEAD_BYTES).min(LARGE_POOL_BYTES) as u32;
        async move { pool.acquire_many_owned(permits).await.expect("the pools are never closed") }
    }

    /// Decode and `hold` at once after this, with no wait in between.
    pub async fn room_to_decode(&self) {
        while self.decoded.total() >= DECODED_BYTES {
            Box::pin(tokio::time::sleep(PAUSE_BEFORE_DECODING)).await;
        }
    }

    pub fn hold(&self, payload: Option<Reservation>, messages: &[Message]) -> Arc<Held> {
        Held { _payload: payload, _decoded: self.decoded.charge(messages.iter().map(overhead).sum()) }.into()
    }

    pub fn reserved(&self) -> usize {
        let available = self.small.available_permits() + self.large.available_permits();
        SMALL_POOL_BYTES + LARGE_POOL_BYTES - available + self.decoded.total()
    }
}

/// How long a peer may hold a reservation while it sends the payload.
pub fn time_to_send(bytes: usize) -> Duration {
    Duration::from_secs(10 + bytes as u64 / SLOWEST_BYTES_PER_SECOND)
}
