use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use super::NetError;

/// Says when to send a heartbeat, and notices a peer that has gone silent.
pub struct Heartbeat {
    interval: Interval,
    progress: u64,
    silent_ticks: u32,
}

impl Heartbeat {
    const SILENT_TICKS: u32 = 3;

    pub fn new(period: Duration) -> Self {
        // The period may be the peer's choice.
        let period = period.clamp(Duration::from_millis(10), Duration::from_secs(3600));
        let mut interval = interval_at(Instant::now() + period, period);
        // A pause of our own process is not the peer's silence.
        interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { interval, progress: 0, silent_ticks: 0 }
    }

    pub async fn tick(&mut self) {
        self.interval.tick().await;
    }

    /// Call at each tick, with a count that changes while the peer is alive.
    pub fn check(&mut self, progress: u64) -> Result<(), NetError> {
        self.silent_ticks = if progress == self.progress { self.silent_ticks + 1 } else { 0 };
        self.progress = progress;
        if self.silent_ticks < Self::SILENT_TICKS {
            Ok(())
        } else {
            Err(NetError::Silent(self.interval.period() * Self::SILENT_TICKS))
        }
    }
}
