//! When the engine has to act unprompted. There is no polling tick.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::store::{LaneId, Millis};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Alarm {
    Commit,
    /// A retry comes due, a budget frees a slot, or the hold on a deleted Route's backlog ends.
    Wake(LaneId),
    /// Of the handover that starts with this receipt.
    LeaseEnds(u64),
    Expire(LaneId),
    ExpireStored,
    Compact,
    Upkeep,
}

/// Each alarm is set once, for its earliest time. One that rings early just sets itself again.
#[derive(Default)]
pub(super) struct Alarms {
    in_order: BTreeSet<(Millis, Alarm)>,
    times: HashMap<Alarm, Millis>,
}

impl Alarms {
    pub fn no_later(&mut self, alarm: Alarm, at: Millis) {
        if self.times.get(&alarm).is_none_or(|set| at < *set) {
            self.cancel(alarm);
            self.times.insert(alarm, at);
            self.in_order.insert((at, alarm));
        }
    }

    pub fn cancel(&mut self, alarm: Alarm) {
        if let Some(at) = self.times.remove(&alarm) {
            self.in_order.remove(&(at, alarm));
        }
    }

    pub fn next(&self) -> Option<Millis> {
        self.in_order.first().map(|(at, _)| *at)
    }

    pub fn take_due(&mut self, now: Millis) -> Vec<Alarm> {
        let due: Vec<_> =
            self.in_order.iter().take_while(|(at, _)| *at <= now).map(|(_, alarm)| *alarm).collect();
        due.iter().for_each(|alarm| self.cancel(*alarm));
        due
    }

    pub fn rewind(&mut self, by: Millis) {
        self.times.values_mut().for_each(|at| *at = at.saturating_sub(by));
        self.in_order = self.times.iter().map(|(alarm, at)| (*at, *alarm)).collect();
    }
}
