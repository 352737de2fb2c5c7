//! The work that `turnout bench` and the comparison in bench/ both measure: publish with
//! acknowledgements, consume, acknowledge, and verify every message.
//!
//! [`run`] drives a [`Publisher`] and a [`Consumer`] of any system; [`turnout`] has ours.

mod bodies;
mod report;
mod run;
pub mod turnout;

use anyhow::{Result, ensure};
use bytes::Bytes;
pub use report::{Latency, Report};
pub use run::run;

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub struct Work {
    /// Bytes in each body.
    pub size: usize,
    pub count: u32,
    /// Messages that may be published and not yet acknowledged.
    pub window: u32,
}

impl Work {
    /// The most that a window may hold, since its bodies are all in memory.
    const MAX_WINDOW_BYTES: usize = 1 << 30;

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
