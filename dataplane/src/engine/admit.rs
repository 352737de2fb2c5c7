//! The door: each message of a publish is put before the `Desk`, and `ingest` stores what passes.

use std::sync::Arc;

use turnout_model::{DestinationState, Target};
use turnout_wire::{Address, Message, Outcome};

use super::{
    Event, Publish,
    core::Core,
    dedup::{Scope, Seen},
    desk::{Depths, Desk, Quota, Tally, Verdict, accepted, refusal_behind, refusal_of},
};
use crate::store::{LaneId, Result};

/// A target of the source that is publishing.
pub(super) struct Way {
    pub lane: LaneId,
    target: Arc<Target>,
    quota: Quota,
    connected: bool,
}

/// The publish that a message came with.
pub(super) struct Door<'a> {
    pub publish: &'a Publish,
    pub ways: &'a [Way],
    salt: u64,
    /// Asked once, since it takes a lock.
    has_listeners: bool,
    /// About how much the message will take in a run.
    pub bytes: usize,
    /// The same with the messages after it.
    pub expected_bytes: usize,
}

impl Core {
    pub fn publish(&mut self, mut publish: Publish) -> Result<Vec<Outcome>> {
        let ways = self.desk.targets(&publish).into_iter().map(|target| {
            let lane = self.lanes.open(&self.store, &target)?;
            Ok(self.way(lane, target))
        });
        let ways = ways.collect::<Result<Vec<_>>>()?;
        let (mut messages, salt) =
            (std::mem::take(&mut publish.messages), self.dedup.digest(publish.source.as_str().as_bytes()));
        self.desk.metrics.ingress.inc_by(messages.len() as u64);
        let mut expected_bytes =
            messages.iter().map(|message| Self::stored_size(&publish.source, message)).sum();
        let (mut outcomes, mut verdicts) =
            (Vec::with_capacity(messages.len()), Vec::with_capacity(ways.len()));
        let has_listeners = self.desk.has_listeners();
        for message in &mut messages {
            let bytes = Self::stored_size(&publish.source, message);
            let door = Door { publish: &publish, ways: &ways, salt, has_listeners, bytes, expected_bytes };
            let outcome = match refusal_behind(outcomes.last(), publish.mailbox.is_some()) {
                Some(fault) => Outcome::Refused(fault),
                None => self.admit(&door, message, &mut verdicts)?,
            };
            expected_bytes -= bytes;
            self.desk.count(&publish.source, &outcome);
            outcomes.push(outcome);
        }
        Ok(outcomes)
    }

    pub fn way(&self, lane: LaneId, target: Arc<Target>) -> Way {
        Way {
            lane,
            connected: self.destination_state(lane).connected,
            quota: self.desk.quota(&target),
            target,
        }
    }

    fn admit(&mut self, door: &Door, message: &mut Message, verdicts: &mut Vec<Verdict>) -> Result<Outcome> {
        let (publish, now) = (door.publish, self.desk.now);
        if let Err(fault) = message.check(self.desk.config.settings.max_message) {
            return Ok(Outcome::Refused(fault));
        }
        let key = self.desk.duplicate_key(&self.dedup, publish, door.salt, message);
        if let Some(seen) = self.dedup.earlier(key, self.dedup.echo_key(&message.body), now) {
            return Ok(Outcome::Duplicate {
                id: message.id.unwrap_or(self.stamp.id(seen.seq, seen.received)),
            });
        }
        let allowances = match self.desk.allowances(&self.dedup, publish, message) {
            Ok(allowances) => allowances,
            Err(fault) => return Ok(Outcome::Refused(fault)),
        };
        let (stored, is_stored) =
            (self.store.attachment_bytes(), |content: &_| self.store.has_attachment(content));
        let attachments =
            match self.desk.screen_attachments(message, publish.can_be_told, stored, is_stored)? {
                Ok(attachments) => attachments,
                Err(fault) => return Ok(Outcome::Refused(fault)),
            };
        self.judge(door, message, verdicts)?;
        let refusal = refusal_of(verdicts, &publish.source, publish.can_be_told, key.is_some());
        if Desk::is_charged(refusal.as_ref()) {
            self.desk.spend(&allowances);
        }
        if let Some(fault) = refusal {
            return Ok(Outcome::Refused(fault));
        }
        let seq = self.ingest(door, message, &attachments, verdicts)?;
        if let Some((scope, key)) = key {
            self.remember(scope, Seen { key, seq, received: now, expires: self.desk.dedup_expiry() });
        }
        let id = message.id.unwrap_or(self.stamp.id(seq, now));
        let ways = || door.ways.iter().map(|way| (&way.target.route.name, &way.target.destination));
        if door.has_listeners {
            self.desk
                .announce(|ts| Event::ingress(id, &publish.source, &message.sender, ways(), verdicts, ts));
        }
        Ok(accepted(id, ways(), verdicts))
    }

    pub fn remember(&mut self, scope: Scope, seen: Seen) {
        if self.dedup.record(scope, seen, self.desk.now) {
            self.desk.metrics.evicted_keys.inc();
        }
    }

    /// Gives a verdict for each way.
    fn judge(&mut self, door: &Door, message: &Message, verdicts: &mut Vec<Verdict>) -> Result<()> {
        let size = door.bytes as u64;
        self.make_room(size)?;
        verdicts.clear();
        let (mut tally, mut route) = (Tally::default(), None);
        for way in door.ways {
            if route.replace(Arc::as_ptr(&way.target.route)) != Some(Arc::as_ptr(&way.target.route)) {
                tally.next_route();
            }
            let verdict = self.route(way, &door.publish.source, message);
            let verdict = verdict
                .if_room(|priority| self.room.admits(size, priority, self.lanes[way.lane].stored_bytes()));
            verdicts.push(self.within_quota(&mut tally, way, verdict));
        }
        Ok(())
    }

    fn route(&self, way: &Way, source: &Address, message: &Message) -> Verdict {
        let lane = &self.lanes[way.lane];
        let state =
            DestinationState { connected: way.connected, backlog: lane.depth, retrying: lane.retrying() };
        self.desk.route(&way.target, state, source, message)
    }

    pub fn within_quota(&self, tally: &mut Tally, way: &Way, verdict: Verdict) -> Verdict {
        let lane = &self.lanes[way.lane];
        let depths = Depths { route: lane.route.borrow().depth, switch: self.lanes.depth, lane: lane.depth };
        tally.within(way.quota, &lane.key, depths, verdict)
    }

    pub fn destination_state(&self, lane: LaneId) -> DestinationState {
        let lane = &self.lanes[lane];
        let connected = lane.leased > 0 || self.consumers.count(&lane.key.destination) > 0;
        DestinationState { connected, backlog: lane.depth, retrying: lane.retrying() }
    }
}
