//! Deliveries that a receiver holds, by receipt.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use foldhash::HashMap;
use turnout_wire::Text;

use super::{
    alarms::{Alarm, Alarms},
    backlog::Span,
    command::ConsumerId,
};

/// What one consumer was given in one turn. It is named by its first receipt.
struct Handover {
    consumer: ConsumerId,
    owner: Text,
    receipts: Range<u64>,
    unsettled: u64,
}

pub(super) struct Leases {
    /// By first receipt, with the handover that each is part of.
    spans: BTreeMap<u64, (u64, Span)>,
    handovers: HashMap<u64, Handover>,
    by_consumer: BTreeSet<(ConsumerId, u64)>,
    next_receipt: u64,
}

impl Leases {
    /// `first_receipt` is random, so that a receipt from before a restart settles nothing.
    pub fn new(first_receipt: u64) -> Self {
        let (spans, handovers, by_consumer) = Default::default();
        Self { spans, handovers, by_consumer, next_receipt: first_receipt }
    }

    /// Returns the first receipt; the rest count up from it.
    pub fn hand_over(&mut self, consumer: ConsumerId, owner: Text, spans: Vec<Span>) -> u64 {
        let first = self.next_receipt;
        for span in spans {
            let receipt = self.next_receipt;
            self.next_receipt += span.len();
            self.spans.insert(receipt, (first, span));
        }
        let receipts = first..self.next_receipt;
        self.handovers.insert(first, Handover { consumer, owner, unsettled: receipts.end - first, receipts });
        self.by_consumer.insert((consumer, first));
        first
    }

    /// Ends those of the leases that `owner` holds.
    pub fn take(&mut self, receipts: &[Range<u64>], owner: &str, alarms: &mut Alarms) -> Vec<Span> {
        let mut taken = Vec::new();
        for receipts in receipts.iter().filter(|receipts| !receipts.is_empty()) {
            let from =
                self.spans.range(..=receipts.start).next_back().map_or(receipts.start, |(first, _)| *first);
            let overlapping = self.spans.range(from..receipts.end).filter(|(first, (handover, span))| {
                *first + span.len() > receipts.start && self.handovers[handover].owner == owner
            });
            for first in overlapping.map(|(first, _)| *first).collect::<Vec<_>>() {
                taken.extend(self.cut(first, receipts, alarms));
            }
        }
        taken
    }

    /// Takes `receipts` out of the span that starts at `first`, and leaves the rest leased.
    fn cut(&mut self, first: u64, receipts: &Range<u64>, alarms: &mut Alarms) -> Option<Span> {
        let (handover, mut span) = self.spans.remove(&first)?;
        if receipts.start > first {
            self.spans.insert(first, (handover, span.split_front(receipts.start - first)));
        }
        let taken = span.split_front(receipts.end - first.max(receipts.start));
        if span.len() > 0 {
            self.spans.insert(receipts.end, (handover, span));
        }
        let entry = self.handovers.get_mut(&handover)?;
        entry.unsettled -= taken.len();
        if entry.unsettled == 0 {
            self.by_consumer.remove(&(entry.consumer, handover));
            self.handovers.remove(&handover);
            alarms.cancel(Alarm::LeaseEnds(handover));
        }
        Some(taken)
    }

    pub fn take_handover(&mut self, handover: u64, alarms: &mut Alarms) -> Vec<Span> {
        let Some(Handover { owner, receipts, .. }) = self.handovers.get(&handover) else { return Vec::new() };
        let (receipts, owner) = (receipts.clone(), owner.clone());
        self.take(&[receipts], &owner, alarms)
    }

    pub fn take_of_consumer(&mut self, consumer: ConsumerId, alarms: &mut Alarms) -> Vec<Span> {
        let handovers: Vec<_> =
            self.by_consumer.range((consumer, 0)..=(consumer, u64::MAX)).copied().collect();
        handovers.into_iter().flat_map(|(_, handover)| self.take_handover(handover, alarms)).collect()
    }
}
