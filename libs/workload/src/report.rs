use std::fmt;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::Work;

/// A run in which every message arrived intact.
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub work: Work,
    /// Published, over all groups.
    pub messages: u64,
    /// From the first publish until the last acknowledgement of a delivery was taken.
    pub seconds: f64,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
    /// From publishing a message to receiving it.
    pub latency_ms: Latency,
    /// From publishing a batch to its acknowledgement.
    pub publish_latency_ms: Latency,
    /// Messages that arrived again, as at-least-once delivery allows.
    pub duplicates: u64,
    /// Messages that were not from this run. They are acknowledged and otherwise ignored.
    pub foreign: u64,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

pub(crate) fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(24 * 3600 * 1_000_000_000, 3).expect("the bounds are valid")
}

impl Latency {
    pub(crate) fn of(nanos: &Histogram<u64>) -> Self {
        let [p50, p90, p99, p999, max] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|at| nanos.value_at_quantile(at) as f64 / 1e6);
        Self { p50, p90, p99, p999, max }
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50, p90, p99, p999, max } = self;
        write!(f, "p50 {p50:.2}  p90 {p90:.2}  p99 {p99:.2}  p99.9 {p999:.2}  max {max:.2}")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Work { size, count, window, .. } = self.work;
        let mebibytes = self.bytes_per_second / f64::from(1 << 20);
        writeln!(
            f,
            "verified            {count} messages of {size} bytes in {:.2} s, window {window}",
            self.seconds
        )?;
        writeln!(f, "messages per second {:.0} ({mebibytes:.1} MiB/s)", self.messages_per_second)?;
        writeln!(f, "ms to acknowledge   {}", self.publish_latency_ms)?;
        write!(f, "ms to receive       {}", self.latency_ms)?;
        if self.duplicates + self.foreign > 0 {
            write!(
                f,
                "\nalso received       {} duplicates, {} not from this run",
                self.duplicates, self.foreign
            )?;
        }
        Ok(())
    }
}
