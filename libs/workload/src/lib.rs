//! The work that `turnout bench` and the comparison in bench/ both measure: publish with
//! acknowledgements, consume, acknowledge, and verify every message.
//!
//! [`run`] drives a [`Publisher`] and a [`Consumer`] of any system, and [`run_groups`] many of each.
//! [`probe`] times single messages while something else happens. [`turnout`] has our two ends.

mod bodies;
mod probe;
mod report;
mod run;
pub mod turnout;

use std::num::NonZeroU32;

use anyhow::{Result, ensure};
use bytes::Bytes;
pub use probe::probe;
pub use report::{Latency, Report};
pub use run::{Group, Run, run, run_groups};

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub struct Work {
    /// Bytes in each body.
    pub size: usize,
    /// Messages in each [`Group`].
    pub count: u32,
    /// Messages that a publisher may have sent and not yet had acknowledged.
    pub window: u32,
    /// Messages a second, whatever the system does. Latency then counts from when each was due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<NonZeroU32>,
}

impl Work {
    /// The most that a window may hold, since its bodies are all in memory.
    const MAX_WINDOW_BYTES: usize = 1 << 30;

    /// As fast as the system allows.
    pub const fn new(size: usize, count: u32, window: u32) -> Self {
        Self { size, count, window, rate: None }
    }

    pub fn check(&self) -> Result<()> {
        let least = bodies::STAMP_BYTES;
        ensure!(self.size >= least, "the size must be at least {least} bytes, which identify each message");
        ensure!(self.count > 0 && self.window > 0, "the count and the window must be at least 1");
        ensure!(
            self.size.saturating_mul(self.window.min(self.count) as usize) <= Self::MAX_WINDOW_BYTES,
            "the size times the window is over 1 GiB: lower one"
        );
        Ok(())
    }

    /// Messages that a consumer asks for ahead: enough that it never waits for its own request.
    pub fn prefetch(&self) -> u32 {
        self.window.saturating_mul(2).max(64)
    }

    /// Messages handed over at a time: small enough that the window always holds several.
    pub fn batch(&self) -> u32 {
        (self.window / 4).clamp(1, 1000)
    }
}

pub trait Publisher: Send + 'static {
    /// Sends the bodies without waiting, and returns the future of their acknowledgement.
    fn publish(
        &mut self,
        bodies: Vec<Bytes>,
    ) -> impl Future<Output = Result<impl Future<Output = Result<()>> + Send + use<Self>>> + Send;
}

pub trait Consumer: Send + 'static {
    /// Waits for messages, shows each body to `inspect`, and acknowledges them.
    fn consume(
        &mut self,
        inspect: impl FnMut(&[u8]) -> Result<()> + Send,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Waits until the system has taken every acknowledgement.
    fn finish(self) -> impl Future<Output = Result<()>> + Send;
}
