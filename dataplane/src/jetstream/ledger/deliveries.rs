//! Open deliveries, and the indexes over the books. Only the functions here add or remove one.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;
use turnout_wire::{Code, Priority, Text, Uuid};

use super::{
    BOOKKEEPING_BYTES, Books, Ledger, Open,
    books::{Holder, Place, Stage},
};
use crate::{
    engine::{ConsumerId, consumers::selects, desk::Depths},
    jetstream::entry::{Gate, SessionId, length_of},
    store::{LaneId, LaneKey, Millis, Seq},
};

#[derive(Default)]
pub struct Lane {
    pub ready: BTreeSet<(Priority, Seq)>,
    pub delayed: BTreeSet<(Millis, Seq)>,
    /// Those with a failed attempt, at whichever stage.
    pub failed: BTreeSet<Seq>,
    /// How many were queued at each time.
    pub queued: BTreeMap<Millis, u64>,
    pub depth: u64,
    pub leased: u64,
    /// The consumer that leased from it last.
    pub holder: Option<Holder>,
    pub bytes: u64,
    pub letters: BTreeMap<Code, u64>,
}

impl Lane {
    /// What another consumer holds of an ordered lane may yet come back, and must not be overtaken.
    fn is_open_to(&self, holder: Holder, gate: Gate) -> bool {
        self.leased < gate.lease_limit && (!gate.ordered || self.leased == 0 || self.holder == Some(holder))
    }
}

#[derive(Default)]
pub struct Index {
    pub lane_ids: HashMap<Arc<LaneKey>, LaneId>,
    pub lanes: HashMap<LaneId, Lane>,
    /// The lanes with open deliveries, by destination.
    pub backlogged: BTreeSet<(Text, LaneId)>,
    pub route_depths: HashMap<Text, u64>,
    /// The deliveries that are not out.
    pub expiring: BTreeSet<(Millis, Place)>,
    pub deadlines: BTreeSet<(Millis, u64)>,
    pub held: BTreeSet<(SessionId, ConsumerId, u64)>,
    pub letters_by_message: BTreeSet<(Seq, u64)>,
    pub sheddable: BTreeSet<u64>,
    pub record_bytes: u64,
    pub attachment_bytes: u64,
}

impl Index {
    /// Without the deliveries, leases and letters.
    pub(super) fn of(books: &Books) -> Self {
        Self {
            lane_ids: books.lanes.iter().map(|(id, key)| (key.clone(), *id)).collect(),
            lanes: books.lanes.keys().map(|id| (*id, Lane::default())).collect(),
            record_bytes: books.messages.values().map(|message| length_of(&message.record)).sum(),
            attachment_bytes: books.attachments.values().map(|attached| length_of(&attached.data)).sum(),
            ..Self::default()
        }
    }
}

/// Takes one off a count, and forgets it at zero.
pub(super) fn count_down<K: Ord>(counts: &mut BTreeMap<K, u64>, key: K) {
    match counts.get_mut(&key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => drop(counts.remove(&key)),
    }
}

impl Ledger {
    pub(super) fn open_lane(&mut self, key: &LaneKey) -> LaneId {
        if let Some(id) = self.index.lane_ids.get(key) {
            return *id;
        }
        let (id, key) = (self.books.next_lane, Arc::new(key.clone()));
        self.books.next_lane += 1;
        self.books.lanes.insert(id, key.clone());
        self.index.lane_ids.insert(key, id);
        self.index.lanes.insert(id, Lane::default());
        id
    }

    pub fn lane(&self, key: &LaneKey) -> Option<&Lane> {
        self.index.lanes.get(self.index.lane_ids.get(key)?)
    }

    /// The lanes with open deliveries for a destination, or for a protocol with its colon.
    pub fn backlogged<'a>(&'a self, selector: &'a Text) -> impl Iterator<Item = (LaneId, &'a Arc<LaneKey>)> {
        let from = self.index.backlogged.range((selector.clone(), 0)..);
        let lanes = from.filter_map(|(_, id)| Some((*id, self.books.lanes.get(id)?)));
        lanes.take_while(|(_, key)| selects(selector, &key.destination))
    }

    pub(super) fn depths(&self, key: &LaneKey, id: LaneId) -> Depths {
        Depths {
            route: self.index.route_depths.get(&key.route).copied().unwrap_or(0),
            switch: self.books.open.len() as u64,
            lane: self.index.lanes.get(&id).map_or(0, |lane| lane.depth),
        }
    }

    pub fn id_of(&self, seq: Seq) -> Uuid {
        let message = self.books.messages.get(&seq);
        let received = message.map_or(self.now, |message| message.received);
        message.and_then(|message| message.id).unwrap_or(self.stamp.id(seq, received))
    }

    pub(super) fn insert_open(&mut self, place @ (_, id): Place, open: Open) {
        let (Some(key), Some(lane)) = (self.books.lanes.get(&id), self.index.lanes.get_mut(&id)) else {
            return;
        };
        if lane.depth == 0 {
            self.index.backlogged.insert((key.destination.clone().into(), id));
        }
        *self.index.route_depths.entry(key.route.clone()).or_default() += 1;
        *lane.queued.entry(open.queued).or_default() += 1;
        lane.depth += 1;
        lane.bytes += open.size + BOOKKEEPING_BYTES;
        self.index.line_up(place, &open);
        self.books.open.insert(place, open);
    }

    /// The message stays, for the caller to let go of or to hand on to a letter.
    pub(super) fn remove_open(&mut self, place @ (_, id): Place) -> Option<(Open, Arc<LaneKey>)> {
        let (open, key) = (self.books.open.remove(&place)?, self.books.lanes.get(&id)?.clone());
        self.index.step_out(place, &open);
        *self.index.route_depths.get_mut(&key.route)? -= 1;
        let lane = self.index.lanes.get_mut(&id)?;
        count_down(&mut lane.queued, open.queued);
        lane.depth -= 1;
        lane.bytes -= open.size + BOOKKEEPING_BYTES;
        if lane.depth == 0 {
            self.index.backlogged.remove(&(key.destination.clone().into(), id));
        }
        Some((open, key))
    }

    /// For a change of stage, attempts or detail.
    pub(super) fn change_open(&mut self, place: Place, change: impl FnOnce(&mut Open)) {
        let Some(open) = self.books.open.get_mut(&place) else { return };
        self.index.step_out(place, open);
        change(open);
        self.index.line_up(place, open);
    }

    /// What the lane would hand over at `now`, not counting retries that have come due unnoticed.
    pub(super) fn head(
        &self,
        id: LaneId,
        gate: Gate,
        holder: Holder,
        now: Millis,
    ) -> Option<(Priority, Seq)> {
        let lane = self.index.lanes.get(&id).filter(|lane| lane.is_open_to(holder, gate))?;
        match lane.failed.first().filter(|_| gate.ordered) {
            Some(&seq) => {
                let blocker = self.books.open.get(&(seq, id))?;
                (blocker.due()? <= now).then_some((blocker.priority, seq))
            }
            None => lane.ready.first().copied(),
        }
    }

    /// From when a claim would make a difference to this lane, if nothing else happens to it.
    pub fn claimable_from(&self, id: LaneId, gate: Gate, holder: Holder, has_budget: bool) -> Option<Millis> {
        let lane = self.index.lanes.get(&id).filter(|lane| lane.is_open_to(holder, gate))?;
        let may_go = |priority| has_budget || priority == Priority::Emergency;
        if let Some(&seq) = lane.failed.first().filter(|_| gate.ordered) {
            return self.books.open.get(&(seq, id)).filter(|blocker| may_go(blocker.priority))?.due();
        }
        let ready = lane.ready.first().filter(|(priority, _)| may_go(*priority)).map(|_| Millis::MIN);
        ready.or(lane.delayed.first().map(|(due, _)| *due))
    }

    /// One of the message's deliveries or letters is gone.
    pub(super) fn let_go(&mut self, seq: Seq) {
        let Some(message) = self.books.messages.get_mut(&seq) else { return };
        message.holders = message.holders.saturating_sub(1);
        if message.holders > 0 {
            return;
        }
        self.index.record_bytes -= length_of(&message.record);
        for hash in self.books.messages.remove(&seq).into_iter().flat_map(|message| message.attachments) {
            let Some(attached) = self.books.attachments.get_mut(&hash) else { continue };
            attached.holders -= 1;
            if attached.holders == 0 {
                self.index.attachment_bytes -= length_of(&attached.data);
                self.books.attachments.remove(&hash);
            }
        }
    }
}

impl Index {
    fn line_up(&mut self, place @ (seq, id): Place, open: &Open) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        lane.failed.extend((open.failed_attempts > 0).then_some(seq));
        match open.stage {
            Stage::Ready => lane.ready.insert((open.priority, seq)),
            Stage::Delayed(due) => lane.delayed.insert((due, seq)),
            Stage::Leased => return lane.leased += 1,
        };
        self.expiring.insert((open.expires, place));
    }

    fn step_out(&mut self, place @ (seq, id): Place, open: &Open) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        lane.failed.remove(&seq);
        match open.stage {
            Stage::Ready => lane.ready.remove(&(open.priority, seq)),
            Stage::Delayed(due) => lane.delayed.remove(&(due, seq)),
            Stage::Leased => return lane.leased -= 1,
        };
        self.expiring.remove(&(open.expires, place));
    }
}
