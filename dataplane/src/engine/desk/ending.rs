//! What follows an attempt, and the reasons for which a delivery ends without one.

use std::time::Duration;

use turnout_model::Target;
use turnout_wire::{Code, Fault, Uuid};

use super::Desk;
use crate::{
    engine::{Event, after, between, windows::MINUTE},
    store::{LaneKey, Millis, is_mailbox},
};

/// How long a deleted Route's backlog waits for the Route to come back.
pub const HOLD_FOR_MISSING_ROUTE: Millis = 10 * MINUTE;
pub const LEASE_ENDED: &str = "the lease ended before the receiver settled it";
const MAX_DETAIL_BYTES: usize = 512;

pub fn clipped(detail: &str) -> &str {
    &detail[..detail.floor_char_boundary(MAX_DETAIL_BYTES)]
}

pub fn expired(queued: Millis, expires: Millis) -> Fault {
    let ttl = humantime::format_duration(between(queued, expires));
    Fault::new(Code::TtlExpired, format!("not delivered within its TTL of {ttl}"))
}

pub fn route_missing(lane: &LaneKey) -> Fault {
    let cause = format!("Route {} was deleted or no longer goes to {}", lane.route, lane.destination);
    Fault::new(Code::RouteConfigMissing, cause)
}

/// Why a lane hands nothing over, if the config is the cause.
pub fn held(target: Option<&Target>) -> Option<String> {
    match target {
        Some(target) => target.hold.clone(),
        None => Some("the Route was deleted, or no longer has this destination".to_owned()),
    }
}

pub fn damaged() -> Fault {
    Fault::new(Code::MessageDamaged, "the stored message is missing or fails its checksum")
}

/// Routers take a new id at every start, so what waited for a departed one is no use to anybody.
pub fn leaves_no_letter(lane: &LaneKey, code: Code) -> bool {
    is_mailbox(&lane.destination) && matches!(code, Code::TtlExpired | Code::RouteConfigMissing)
}

impl Desk {
    /// When to try again after `failed_attempts`, or why not. `at_least` is what the receiver asked
    /// for; it is `None` for a lease that ran out, which was wait enough.
    pub fn next_attempt(
        &self,
        target: Option<&Target>,
        failed_attempts: u32,
        detail: &str,
        at_least: Option<Duration>,
    ) -> Result<Millis, Fault> {
        let backoff = match target {
            Some(target) => target.route.retry.wait(failed_attempts, rand::random()),
            None => Some(Duration::ZERO),
        };
        let backoff = backoff.ok_or_else(|| Fault::new(Code::RetryExhausted, detail))?;
        Ok(after(self.now, at_least.map_or(Duration::ZERO, |asked| asked.max(backoff))))
    }

    pub fn count_letter(&self, lane: &LaneKey, fault: &Fault) {
        if fault.code == Code::MessageDamaged {
            self.metrics.store_damage.inc();
            tracing::error!(route = %lane.route, cause = fault.message, "the store is damaged");
        }
        self.metrics.count_dead_letter(fault.code);
    }

    pub fn announce_delivery(&self, id: Uuid, lane: &LaneKey, state: &'static str) {
        self.announce(|ts| Event::Delivery {
            id,
            route: lane.route.clone(),
            destination: lane.destination.clone(),
            state,
            ts,
        });
    }
}
