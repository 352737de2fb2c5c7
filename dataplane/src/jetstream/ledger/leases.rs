//! Leasing deliveries, and ending leases. A receipt means the same at every replica.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    ops::{Range, RangeInclusive},
};

use turnout_wire::Priority;

use super::{
    Ledger, News,
    books::{Lease, Place, Stage},
};
use crate::{
    engine::{ConsumerId, desk, history::Note},
    jetstream::entry::{Claim, End, Gate, Position, SessionId},
    store::LaneId,
};

/// The most deliveries that one claim leases or finds expired.
const CLAIM_EFFORT: u64 = 4096;

impl Ledger {
    /// Strict priority, then order of arrival, over all the lanes. Returns the receipts.
    pub(super) fn claim(&mut self, session: SessionId, claim: &Claim) -> Range<u64> {
        let gates =
            claim.gates.iter().filter_map(|(key, gate)| Some((*self.index.lane_ids.get(key)?, *gate)));
        let gates: Vec<(LaneId, Gate)> = gates.collect();
        gates.iter().for_each(|(lane, _)| self.notice_due_retries(*lane));
        let holder = (session, claim.consumer);
        let head = |ledger: &Self, gate: usize| {
            Some(Reverse((ledger.head(gates[gate].0, gates[gate].1, holder, ledger.now)?, gate)))
        };
        let mut heads: BinaryHeap<_> = (0..gates.len()).filter_map(|gate| head(self, gate)).collect();
        let first = self.books.next_receipt;
        let (mut bytes, mut budget) = (claim.bytes, claim.budget);
        for _ in 0..CLAIM_EFFORT {
            let has_credit = self.books.next_receipt - first < claim.messages && bytes > 0;
            let Some(Reverse(((priority, seq), gate))) = heads.pop().filter(|_| has_credit) else { break };
            let place = (seq, gates[gate].0);
            let Some(open) = self.books.open.get(&place).filter(|open| open.due().is_some()) else {
                continue;
            };
            if open.expires <= self.now {
                self.bury(place, desk::expired(open.queued, open.expires), false);
            } else if priority == Priority::Emergency || budget > 0 {
                budget -= u64::from(priority != Priority::Emergency);
                bytes = bytes.saturating_sub(open.size);
                self.change_open(place, |open| open.stage = Stage::Leased);
                let holder = Some(holder);
                let lease = Lease { place, owner: claim.owner.clone(), deadline: claim.deadline, holder };
                self.insert_lease(self.books.next_receipt, lease);
                self.books.next_receipt += 1;
            } else {
                break;
            }
            heads.extend(head(self, gate));
        }
        first..self.books.next_receipt
    }

    fn notice_due_retries(&mut self, id: LaneId) {
        while let Some(&(due, seq)) = self.index.lanes.get(&id).and_then(|lane| lane.delayed.first())
            && due <= self.now
        {
            self.change_open((seq, id), |open| open.stage = Stage::Ready);
        }
    }

    pub(super) fn insert_lease(&mut self, receipt: u64, lease: Lease) {
        self.index.deadlines.extend(lease.deadline.map(|deadline| (deadline, receipt)));
        self.index.held.extend(lease.holder.map(|(session, consumer)| (session, consumer, receipt)));
        self.index.lanes.entry(lease.place.1).and_modify(|lane| lane.holder = lease.holder);
        self.books.leases.insert(receipt, lease);
    }

    fn remove_lease(&mut self, receipt: u64) -> Option<Lease> {
        let lease = self.books.leases.remove(&receipt)?;
        lease.deadline.inspect(|deadline| _ = self.index.deadlines.remove(&(*deadline, receipt)));
        lease
            .holder
            .inspect(|(session, consumer)| _ = self.index.held.remove(&(*session, *consumer, receipt)));
        Some(lease)
    }

    /// Those of the receipts that are live leases of `owner`; without an owner, of anyone.
    pub fn live_receipts(&self, owner: Option<&str>, receipts: &[Range<u64>]) -> Vec<u64> {
        let ranges = receipts.iter().filter(|range| !range.is_empty());
        let leases = ranges.flat_map(|range| self.books.leases.range(range.clone()));
        leases
            .filter(|(_, lease)| owner.is_none_or(|owner| lease.owner == owner))
            .map(|(receipt, _)| *receipt)
            .collect()
    }

    pub(super) fn settle(&mut self, owner: Option<&str>, receipts: &[Range<u64>], end: &End) -> u64 {
        let mut settled = 0;
        for range in receipts.chunks(1) {
            for receipt in self.live_receipts(owner, range) {
                self.remove_lease(receipt).inspect(|lease| self.end(lease.place, end));
                settled += 1;
            }
        }
        settled
    }

    fn end(&mut self, place @ (seq, lane): Place, end: &End) {
        let (id, now) = (self.id_of(seq), self.now);
        match end {
            End::Delivered => {
                let Some((open, lane)) = self.remove_open(place) else { return };
                let (priority, attempts) = (open.priority, open.failed_attempts.saturating_add(1));
                self.history.note(
                    &lane,
                    seq..seq + 1,
                    Note::Delivered { priority, attempts, expires: open.expires, at: now },
                );
                self.news.push(News::Delivered { id, lane, queued: open.queued });
                self.let_go(seq);
            }
            End::Retry { due, detail } => {
                self.change_open(place, |open| {
                    (open.stage, open.updated, open.detail) = (Stage::Delayed(*due), now, detail.clone());
                    open.failed_attempts = open.failed_attempts.saturating_add(1);
                });
                self.news
                    .extend(self.books.lanes.get(&lane).map(|lane| News::Retried { id, lane: lane.clone() }));
            }
            End::Dead { fault, attempted } => self.bury(place, fault.clone(), *attempted),
            End::Unreadable(at) if self.lies_at(seq, *at) => self.bury(place, desk::damaged(), false),
            End::Released | End::Unreadable(_) => self.change_open(place, |open| open.stage = Stage::Ready),
        }
    }

    fn lies_at(&self, seq: u64, at: Position) -> bool {
        self.extents_of(seq).any(|extent| extent.at == at)
    }

    pub(super) fn leave(&mut self, session: SessionId, consumers: RangeInclusive<ConsumerId>, run_on: bool) {
        let held =
            self.index.held.range((session, *consumers.start(), 0)..=(session, *consumers.end(), u64::MAX));
        for receipt in Vec::from_iter(held.map(|(_, _, receipt)| *receipt)) {
            match self.books.leases.get(&receipt).map(|lease| lease.deadline) {
                // One with no deadline stays with its session, or it would outlast a crash for ever.
                Some(None) if run_on => {}
                _ => match self.remove_lease(receipt) {
                    Some(lease) if run_on => self.insert_lease(receipt, Lease { holder: None, ..lease }),
                    Some(lease) => self.end(lease.place, &End::Released),
                    None => {}
                },
            }
        }
    }
}
