//! The budget for what peers have sent and the engine has not yet committed.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Payloads up to this size have a pool of their own, so that they never wait behind large ones.
pub const SMALL_BYTES: usize = 256 * 1024;
const SMALL_POOL_BYTES: usize = 32 << 20;
const LARGE_POOL_BYTES: usize = 96 << 20;
/// What a request costs beside its payload.
const OVERHEAD_BYTES: usize = 1024;
const SLOWEST_BYTES_PER_SECOND: u64 = 256 * 1024;

pub struct Memory {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

/// Hold it until the engine has answered.
pub type Reservation = OwnedSemaphorePermit;

impl Default for Memory {
    fn default() -> Self {
        Self {
            small: Semaphore::new(SMALL_POOL_BYTES).into(),
            large: Semaphore::new(LARGE_POOL_BYTES).into(),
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

    pub fn reserved(&self) -> usize {
        SMALL_POOL_BYTES + LARGE_POOL_BYTES - self.small.available_permits() - self.large.available_permits()
    }
}

/// How long a peer may hold a reservation while it sends the payload.
pub fn time_to_send(bytes: usize) -> Duration {
    Duration::from_secs(10 + bytes as u64 / SLOWEST_BYTES_PER_SECOND)
}
