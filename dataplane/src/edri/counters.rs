//! What the EDRI listeners count.

use prometheus::{IntCounter, IntCounterVec, IntGauge};
use turnout_wire::Code;

use crate::metrics::Metrics;

/// Why a frame that was read will never reach its target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    UnknownRouter,
    NoRoute,
    TooLarge,
    NoRoom,
    Disconnected,
}

impl Loss {
    const LABELS: [&str; 5] = ["unknown_router", "no_route", "too_large", "no_room", "disconnected"];

    pub fn of_final_refusal(code: Code) -> Self {
        if code == Code::PayloadTooLarge { Self::TooLarge } else { Self::NoRoute }
    }
}

pub struct Counters {
    dropped: [IntCounter; 5],
    pub deferred: IntCounter,
    pub resends: IntCounter,
    pub held: IntGauge,
    pub connected: IntGauge,
    pub away: IntGauge,
    pub expired_routers: IntCounter,
    pub evicted_routers: IntCounter,
}

impl Counters {
    pub fn new(metrics: &Metrics) -> Self {
        let new = &metrics.family;
        let dropped: IntCounterVec =
            new.counters("edri_dropped_total", "EDRI frames that were read and never queued", &["reason"]);
        let routers = new.gauges("edri_routers", "Known EDRI routers", &["state"]);
        Self {
            dropped: Loss::LABELS.map(|reason| dropped.with_label_values(&[reason])),
            deferred: new
                .counter("edri_deferred_total", "EDRI events left with their sender for want of room"),
            resends: new
                .counter("edri_resends_total", "EDRI connections ended to have deferred events sent again"),
            held: new.gauge("edri_held_frames", "EDRI frames that are read and not yet committed"),
            connected: routers.with_label_values(&["connected"]),
            away: routers.with_label_values(&["away"]),
            expired_routers: new
                .counter("edri_routers_expired_total", "EDRI routers forgotten after staying away"),
            evicted_routers: metrics.evicted("edri_routers"),
        }
    }

    pub fn lose(&self, loss: Loss, count: usize) {
        self.dropped[loss as usize].inc_by(count as u64);
    }
}
