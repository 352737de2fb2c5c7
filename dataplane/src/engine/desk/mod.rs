//! The decisions that owe nothing to storage. Every store asks here, so all of them decide alike.
//!
//! `door` screens a message, `verdict` routes it within quotas, `outlet` makes a delivery of it, and
//! `ending` says what follows an attempt.

mod door;
mod ending;
mod outlet;
mod verdict;

use std::sync::Arc;

pub use door::Allowance;
pub use ending::{
    HOLD_FOR_MISSING_ROUTE, LEASE_ENDED, clipped, damaged, expired, held, leaves_no_letter, route_missing,
};
use jiff::Timestamp;
pub use outlet::{MAX_LEASED_PER_LANE, Outlet, Standing, lease_limit};
use tokio::sync::broadcast;
use turnout_model::Config;
pub use verdict::{Depths, Quota, Tally, Verdict, accepted, refusal_behind, refusal_of};

use super::{Event, after, timestamp, windows::Windows};
use crate::{metrics::Metrics, store::Millis};

pub struct Desk {
    pub config: Arc<Config>,
    pub now: Millis,
    pub alias_key: [u8; 32],
    pub windows: Windows,
    pub metrics: Arc<Metrics>,
    pub events: broadcast::Sender<Event>,
}

impl Desk {
    pub fn dedup_expiry(&self) -> Millis {
        after(self.now, self.config.settings.dedup_ttl)
    }

    pub fn has_listeners(&self) -> bool {
        self.events.receiver_count() > 0
    }

    pub fn announce(&self, event: impl FnOnce(Timestamp) -> Event) {
        if self.has_listeners() {
            let _ = self.events.send(event(timestamp(self.now)));
        }
    }
}
