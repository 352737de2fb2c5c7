//! Whether a transport's far end is there, and how long to wait before looking for it again.

use std::{fmt::Display, time::Duration};

use prometheus::IntGaugeVec;
use turnout_wire::Text;

use crate::metrics::Metrics;

/// The `transport_up{transport}` series. It starts at 0, and disappears when this is dropped.
pub struct TransportUp {
    gauges: IntGaugeVec,
    name: Text,
    last_cause: Option<String>,
}

impl TransportUp {
    pub fn new(metrics: &Metrics, name: &str) -> Self {
        let new = Self { gauges: metrics.transport_up.clone(), name: name.into(), last_cause: None };
        new.set(false);
        new
    }

    pub fn set(&self, is_up: bool) {
        self.gauges.with_label_values(&[&self.name]).set(is_up.into());
    }

    pub fn up(&mut self) {
        self.set(true);
        self.last_cause = None;
        tracing::info!(transport = &*self.name, "transport up");
    }

    /// A cause is logged once, however often it repeats.
    pub fn down(&mut self, cause: impl Display) {
        self.set(false);
        let cause = format!("{cause:#}");
        if self.last_cause.as_ref() != Some(&cause) {
            tracing::warn!(transport = &*self.name, cause, "transport down");
            self.last_cause = Some(cause);
        }
    }
}

impl Drop for TransportUp {
    fn drop(&mut self) {
        let _ = self.gauges.remove_label_values(&[&self.name]);
    }
}

/// Waits that double from 0.1 s to 5 s, with jitter. Make a new one after a success.
#[derive(Default)]
pub struct Backoff {
    last: Duration,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(100);
    const LONGEST: Duration = Duration::from_secs(5);

    pub fn next_wait(&mut self) -> Duration {
        self.last = (self.last * 2).clamp(Self::FIRST, Self::LONGEST);
        self.last.mul_f64(rand::random_range(0.75..=1.0))
    }
}
