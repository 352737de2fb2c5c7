//! The queue. A message moves one way: `admit` -> store -> `dispatch` -> a transport -> `settle`.
//!
//! Transports hold an [`Engine`], which sends [`Command`]s to one thread (`worker`). That thread owns
//! the `Core` and works in turns: take every waiting command, commit once, answer, then hand out
//! deliveries. So nothing is acknowledged or delivered before it is on disk, and one fsync serves all
//! that arrived during the last one. The core is told the time, so tests run it on a fake clock.
//!
//! What does not depend on storage is decided at the `Desk`, which the replicated store uses too.
//!
//! Open deliveries wait in a `Lane` for each Route and destination, and move about as `Span`s of
//! consecutive messages, which is why a batch costs little more than a message.

mod admit;
mod alarms;
mod backlog;
mod command;
pub mod consumers;
mod core;
pub mod dedup;
pub mod desk;
mod dispatch;
mod events;
mod expiry;
mod handle;
pub mod history;
pub mod ids;
mod ingest;
mod inspect;
mod lanes;
mod leases;
mod letters;
pub mod listing;
pub mod producers;
mod report;
pub mod room;
mod settle;
mod settler;
mod sink;
#[cfg(test)]
mod tests;
mod upkeep;
pub mod windows;
mod worker;

use std::time::Duration;

pub use command::{Admin, Change, Command, ConsumerId, Producer, Publish, Selector, Subscribe, Watcher};
pub use events::Event;
pub use handle::{Engine, Subscription};
pub use report::{Cursor, Entry, Filter, LaneReport, Page, Replayed, RouteCounts, Snapshot, State, Trace};
pub use settler::Settler;
pub use sink::Sink;
pub use worker::Worker;

use crate::store::Millis;

/// The longest lease that a client may ask for.
pub const MAX_LEASE: Duration = Duration::from_hours(12);

/// The most deliveries that one turn spends on one destination or one chore, so that none holds up the rest.
pub const EFFORT: u64 = 1024;
/// And the most bytes.
const BYTES_PER_TURN: u64 = 4 << 20;

fn effort(deliveries: u64, bytes: u64) -> u64 {
    deliveries.max(bytes * EFFORT / BYTES_PER_TURN).max(1)
}

/// How soon a delivery that waits for memory is tried again.
pub const WAIT_FOR_MEMORY: Millis = 10;

pub fn after(start: Millis, duration: Duration) -> Millis {
    start.saturating_add(duration.as_millis().try_into().unwrap_or(Millis::MAX))
}

pub fn between(earlier: Millis, later: Millis) -> Duration {
    Duration::from_millis(later.saturating_sub(earlier).try_into().unwrap_or(0))
}

pub fn wall_clock() -> Millis {
    jiff::Timestamp::now().as_millisecond()
}

pub fn timestamp(at: Millis) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(at).unwrap_or(jiff::Timestamp::MAX)
}
