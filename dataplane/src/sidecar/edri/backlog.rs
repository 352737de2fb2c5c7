//! What a router has sent and the switch has not acknowledged, within a bound on memory.
//!
//! At the bound the versions differ. A version 2 Connector must always be read, but keeps its own copies:
//! ours are let go, and if they turn out to be needed it is made to reconnect and resend. A version 1
//! Connector keeps none, but can be left unread, so it waits. Only events that the switch has had for
//! long and will not take are given up, lest one dead peer silence the router.

use std::{collections::BTreeMap, time::Duration};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use turnout_wire::{Bytes, Uuid, frame::Version};

use super::Counters;

const MAX_BYTES: usize = 16 << 20;
const EVENT_OVERHEAD: usize = 256;
/// Longer than the heartbeat needs to find a dead switch.
const TIME_TO_GIVE_UP: Duration = Duration::from_secs(45);

struct Event {
    id: Uuid,
    target: Uuid,
    body: Bytes,
    /// On the current uplink.
    sent: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Due {
    Demands(Bytes),
    LastEvents(Bytes),
    Event { id: Uuid, target: Uuid, body: Bytes },
}

pub struct Backlog {
    pub counters: Counters,
    /// The Connector is of version 2.
    pub can_resend: bool,
    /// Events were let go that the switch does not have, so none that follow may be sent.
    pub needs_resend: bool,
    demands: Option<Bytes>,
    are_demands_due: bool,
    /// Sent only once, since each makes peers repeat their cached events.
    last_events: Option<Bytes>,
    /// By arrival.
    events: BTreeMap<u64, Event>,
    places: HashMap<Uuid, u64>,
    arrived: u64,
    unsent_from: u64,
    bytes: usize,
    /// Sent on this uplink, let go, and not acknowledged yet.
    let_go: usize,
    /// Targets whose events were given up, and that have taken none since.
    dead: HashSet<Uuid>,
}

impl Backlog {
    pub(super) fn new(counters: Counters) -> Self {
        let (events, places, dead) = Default::default();
        let (demands, last_events) = (None, None);
        Self {
            counters,
            can_resend: false,
            needs_resend: false,
            demands,
            are_demands_due: false,
            last_events,
            events,
            places,
            arrived: 0,
            unsent_from: 0,
            bytes: 0,
            let_go: 0,
            dead,
        }
    }

    /// A new connection of the router takes over. One of version 2 sends everything again.
    pub fn begin(&mut self, version: Version) {
        self.rewind();
        if self.can_resend {
            self.clear();
        }
        (self.can_resend, self.needs_resend) = (version == Version::Edri2, false);
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.let_go == 0
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    pub fn set_demands(&mut self, body: Bytes) {
        (self.demands, self.are_demands_due) = (Some(body), true);
    }

    pub fn set_last_events(&mut self, body: Bytes) {
        self.last_events = Some(body);
    }

    pub fn push(&mut self, id: Uuid, target: Uuid, body: Bytes) {
        if self.needs_resend || self.places.contains_key(&id) {
            return;
        }
        self.bytes += body.len() + EVENT_OVERHEAD;
        self.counters.held_bytes.add((body.len() + EVENT_OVERHEAD) as i64);
        self.places.insert(id, self.arrived);
        self.events.insert(self.arrived, Event { id, target, body, sent: None });
        self.arrived += 1;
    }

    /// What to send to the switch next.
    pub fn next_due(&mut self, now: Instant) -> Option<Due> {
        if let Some(demands) = self.demands.as_ref().filter(|_| std::mem::take(&mut self.are_demands_due)) {
            return Some(Due::Demands(demands.clone()));
        }
        self.last_events.take().map(Due::LastEvents).or_else(|| {
            let (place, event) = self.events.range_mut(self.unsent_from..).next()?;
            (self.unsent_from, event.sent) = (place + 1, Some(now));
            Some(Due::Event { id: event.id, target: event.target, body: event.body.clone() })
        })
    }

    pub fn acknowledge(&mut self, id: Uuid) {
        match self.remove(id) {
            Some(event) => drop(self.dead.take(&event.target)),
            None => self.let_go = self.let_go.saturating_sub(1),
        }
    }

    /// The uplink is gone, and the next one has seen nothing.
    pub fn rewind(&mut self) {
        (self.are_demands_due, self.unsent_from) = (true, 0);
        self.events.values_mut().for_each(|event| event.sent = None);
        self.dead.clear();
        if std::mem::take(&mut self.let_go) > 0 {
            self.start_over();
        }
    }

    /// Does what can be done at the bound.
    pub fn make_room(&mut self, has_uplink: bool, now: Instant) {
        while self.is_full()
            && let Some((_, &Event { id, target, sent, .. })) = self.events.first_key_value()
        {
            match sent {
                None if self.can_resend && !has_uplink => return self.start_over(),
                Some(_) if self.can_resend => self.let_go += 1,
                Some(sent) if self.dead.contains(&target) || now.duration_since(sent) >= TIME_TO_GIVE_UP => {
                    if self.dead.insert(target) {
                        tracing::warn!(%target, "dropping events for a router whose mailbox stays full");
                    }
                    self.counters.lost.inc();
                }
                _ => return,
            }
            self.remove(id);
        }
    }

    fn start_over(&mut self) {
        self.needs_resend = true;
        self.clear();
    }

    fn remove(&mut self, id: Uuid) -> Option<Event> {
        let event = self.events.remove(&self.places.remove(&id)?)?;
        self.bytes -= event.body.len() + EVENT_OVERHEAD;
        self.counters.held_bytes.sub((event.body.len() + EVENT_OVERHEAD) as i64);
        Some(event)
    }

    fn clear(&mut self) {
        self.counters.held_bytes.sub(std::mem::take(&mut self.bytes) as i64);
        (self.events, self.places) = Default::default();
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        // A version 2 Connector that is still running has them all.
        if !self.can_resend && !self.events.is_empty() {
            tracing::warn!(events = self.events.len(), "a router left before the switch had its last events");
            self.counters.lost.inc_by(self.events.len() as u64);
        }
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::Metrics;

    const PEER: Uuid = Uuid::max();

    fn backlog(version: Version, events: u128, size: usize) -> Backlog {
        let mut backlog = Backlog::new(Counters::new(&Metrics::new()));
        backlog.begin(version);
        (0..events).for_each(|id| backlog.push(Uuid::from_u128(id), PEER, vec![0; size].into()));
        backlog
    }

    fn send(backlog: &mut Backlog, now: Instant) -> Vec<String> {
        let name = |due| match due {
            Due::Demands(_) => "demands".to_owned(),
            Due::LastEvents(_) => "last events".to_owned(),
            Due::Event { id, .. } => id.as_u128().to_string(),
        };
        std::iter::from_fn(|| backlog.next_due(now)).map(name).collect()
    }

    #[test]
    fn a_new_uplink_gets_the_demands_and_what_was_not_acknowledged() {
        let (mut backlog, now) = (backlog(Version::Edri1, 3, 1), Instant::now());
        backlog.set_demands("wants".into());
        backlog.set_last_events("had".into());
        assert_eq!(send(&mut backlog, now), ["demands", "last events", "0", "1", "2"]);
        backlog.acknowledge(Uuid::from_u128(1));
        backlog.rewind();
        assert_eq!(send(&mut backlog, now), ["demands", "0", "2"]);
    }

    #[test]
    fn version_1_waits_at_the_bound_until_the_switch_has_passed_events_over_for_long() {
        let (mut backlog, now) = (backlog(Version::Edri1, 2, MAX_BYTES / 2), Instant::now());
        backlog.make_room(false, now + 2 * TIME_TO_GIVE_UP);
        send(&mut backlog, now);
        backlog.make_room(true, now + TIME_TO_GIVE_UP / 2);
        assert!(backlog.is_full());
        backlog.make_room(true, now + TIME_TO_GIVE_UP);
        assert_eq!((backlog.is_full(), backlog.counters.lost.get()), (false, 1));
    }

    #[test]
    fn version_2_resends_only_if_what_was_let_go_is_missed() {
        for (acknowledged, needs_resend) in [(0, false), (1, true)] {
            let (mut backlog, now) = (backlog(Version::Edri2, 2, MAX_BYTES / 2), Instant::now());
            send(&mut backlog, now);
            backlog.make_room(true, now);
            assert!(!backlog.is_full());
            backlog.acknowledge(Uuid::from_u128(acknowledged));
            backlog.rewind();
            assert_eq!(backlog.needs_resend, needs_resend);
        }
    }

    #[test]
    fn version_2_is_read_on_through_a_long_outage_and_nothing_overtakes_what_was_dropped() {
        let (mut backlog, now) = (backlog(Version::Edri2, 2, MAX_BYTES / 2), Instant::now());
        backlog.make_room(false, now);
        backlog.push(Uuid::from_u128(2), PEER, "later".into());
        assert!(backlog.needs_resend && send(&mut backlog, now).is_empty());
        assert_eq!((backlog.counters.held_bytes.get(), backlog.counters.lost.get()), (0, 0));
    }
}
