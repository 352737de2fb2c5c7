//! Claiming deliveries for this replica's consumers, and handing over those that the claims won.

use std::{ops::Range, sync::Arc};

use foldhash::{HashMap, HashSet};
use turnout_model::{DestinationState, Target};
use turnout_wire::{Address, Credit, Delivery, Message, Priority, Text, codec::Reader};

use super::{
    Replica, Result,
    entry::{Claim, End, Gate, Op, Position},
    journal::Fetched,
    turn::Waiter,
};
use crate::{
    engine::{
        ConsumerId, WAIT_FOR_MEMORY, after,
        consumers::selectors,
        desk::{self, Outlet, Standing},
        windows::MINUTE,
    },
    memory::SMALL_BYTES,
    store::{LaneKey, Millis, Seq},
};

/// Bounds how much one turn reads for one consumer.
const BYTES_PER_CLAIM: u64 = 4 << 20;
/// One to catch up with the other replicas, and one to claim what that brought to light.
const TURNS_TO_FINISH: u8 = 2;

/// What the consumers with one selector could be given now.
#[derive(Default)]
struct Offer {
    gates: Vec<(LaneKey, Gate)>,
    /// About how many deliveries.
    count: u64,
    /// Going by the average of each lane.
    has_large: bool,
}

impl Replica {
    pub(super) fn target(&self, lane: &LaneKey) -> Option<Arc<Target>> {
        self.desk.config.target(&lane.route, &lane.destination, lane.copy)
    }

    fn gate(&self, lane: &LaneKey) -> Option<Gate> {
        let target = self.target(lane).filter(|target| target.hold.is_none())?;
        Some(Gate { ordered: target.route.ordered, lease_limit: desk::lease_limit(&target) })
    }

    /// At all replicas; the others' as they last said.
    pub(super) fn receivers(&self, destination: &Address) -> usize {
        let others = self.follower.ledger.open_sessions().filter(|(id, _)| *id != self.session);
        let counts = others
            .flat_map(|(_, session)| selectors(destination).map(|selector| session.receivers.get(selector)));
        self.consumers.count(destination) + counts.flatten().sum::<usize>()
    }

    pub(super) fn destination_state(&self, key: &LaneKey) -> DestinationState {
        let lane = self.follower.ledger.lane(key);
        DestinationState {
            connected: lane.is_some_and(|lane| lane.leased > 0) || self.receivers(&key.destination) > 0,
            backlog: lane.map_or(0, |lane| lane.depth),
            retrying: lane.map_or(0, |lane| lane.failed.len() as u64),
        }
    }

    /// Adds claims for what is ready, or will be with this entry. Returns when more comes due.
    pub(super) fn claim(&mut self) -> Millis {
        let hungry = self.consumers.groups().filter(|(_, _, hungry)| !hungry.is_empty());
        let (mut due, mut offers) = (Millis::MAX, Vec::new());
        for (selector, _, hungry) in hungry {
            let offer = self.offer(selector, hungry[0], &mut due);
            if offer.count > 0 {
                offers.push((offer, hungry.clone()));
            }
        }
        // One claim may spend all that is left of a budget, so each budget goes to one claim in a turn.
        let mut budgets_in_use = HashSet::default();
        for (Offer { gates, mut count, has_large }, hungry) in offers {
            let budget =
                gates.first().and_then(|(lane, _)| self.desk.budget(&lane.destination, Priority::Normal));
            for id in hungry {
                if count == 0
                    || budget.as_ref().is_some_and(|(window, _)| !budgets_in_use.insert(window.clone()))
                {
                    break;
                }
                let Some(consumer) = self.consumers.find(id) else { continue };
                let most_bytes = if consumer.sink.has_room_for_any() {
                    BYTES_PER_CLAIM
                } else if consumer.sink.has_room_for_small() && !has_large {
                    SMALL_BYTES as u64
                } else {
                    due = due.min(self.desk.now + WAIT_FOR_MEMORY);
                    continue;
                };
                count = count.saturating_sub(consumer.messages);
                let claim = Claim {
                    consumer: id,
                    owner: consumer.owner.clone(),
                    deadline: consumer.lease.map(|lease| after(self.desk.now, lease)),
                    messages: consumer.messages,
                    bytes: consumer.bytes.unsigned_abs().min(most_bytes),
                    budget: budget.as_ref().map_or(u64::MAX, |(_, left)| *left),
                    gates: gates.clone(),
                };
                self.turn.wait_for(
                    [Op::Claim(claim)],
                    Waiter::Claim(id, budget.clone().map(|(window, _)| window)),
                );
            }
        }
        due
    }

    fn offer(&self, selector: &Text, next: ConsumerId, due: &mut Millis) -> Offer {
        let (ledger, now, mut offer) = (&self.follower.ledger, self.desk.now, Offer::default());
        let incoming = self.turn.incoming.get(selector);
        for (id, key) in ledger.backlogged(selector) {
            let Some(gate) = self.gate(key) else { continue };
            let spent = self.desk.budget(&key.destination, Priority::Normal).filter(|(_, left)| *left == 0);
            if let Some((window, _)) = &spent {
                *due = (*due).min(self.desk.windows.next_release(window, now).unwrap_or(now + MINUTE));
            }
            match ledger.claimable_from(id, gate, (self.session, next), spent.is_none()) {
                Some(from) if from <= now => {
                    let lane = ledger.index.lanes.get(&id);
                    let ready = lane.map_or(0, |lane| lane.ready.len() as u64);
                    offer.has_large |= lane.is_some_and(|lane| lane.bytes > lane.depth * SMALL_BYTES as u64);
                    offer.count += ready.clamp(1, gate.lease_limit);
                }
                later => *due = (*due).min(later.unwrap_or(Millis::MAX)),
            }
            // Even with nothing ready: a settlement in this entry may change that, and priority spans lanes.
            if incoming.is_none_or(|incoming| !incoming.contains_key(&**key)) {
                offer.gates.push((LaneKey::clone(key), gate));
            }
        }
        for (key, count) in incoming.into_iter().flatten() {
            let Some(gate) = self.gate(key) else { continue };
            offer.gates.push((key.clone(), gate));
            offer.count += count;
        }
        offer
    }

    /// Closes the consumers that asked for what is ready, once they have had it.
    pub(super) fn close_finished(&mut self) {
        let claimants = self
            .turn
            .ops
            .iter()
            .filter_map(|op| if let Op::Claim(claim) = op { Some(claim.consumer) } else { None });
        let claimants: HashSet<_> = claimants.collect();
        for (id, turns) in std::mem::take(&mut self.finishing) {
            let has_caught_up = turns > 0 || self.holders.contains(&id);
            if turns >= TURNS_TO_FINISH || has_caught_up && !claimants.contains(&id) {
                self.remove_consumer(id, true);
            } else {
                self.finishing.insert(id, turns + 1);
                self.turn.is_urgent = true;
            }
        }
    }

    pub(super) fn remove_consumer(&mut self, consumer: ConsumerId, run_on: bool) {
        self.consumers.remove(consumer);
        if self.holders.remove(&consumer) {
            self.turn.ops.push(Op::Leave { consumer, run_on });
        }
    }

    pub(super) async fn hand_over(
        &mut self,
        id: ConsumerId,
        budget: Option<String>,
        receipts: Range<u64>,
    ) -> Result<()> {
        if receipts.is_empty() {
            return Ok(());
        }
        // Claims are made blind to sizes and to each other, so memory is asked about again.
        let leased = receipts.clone().filter_map(|receipt| self.follower.ledger.leased(receipt));
        let is_small = leased.map(|(_, open, _)| open.size).sum::<u64>() <= 2 * SMALL_BYTES as u64;
        let consumer = self.consumers.find(id).filter(|consumer| {
            consumer.sink.has_room_for_any() || is_small && consumer.sink.has_room_for_small()
        });
        let Some(capabilities) = consumer.map(|consumer| consumer.capabilities) else {
            self.end_leases(receipts, End::Released);
            return Ok(());
        };
        let ledger = &self.follower.ledger;
        let leases = ledger.books.leases.range(receipts.clone());
        let extents: Vec<_> =
            leases.flat_map(|(_, lease)| ledger.extents_of(lease.place.0)).copied().collect();
        let fetched = self.follower.journal.fetch(&extents).await?;
        let (mut deliveries, mut outlets) = (Vec::new(), HashMap::default());
        for receipt in receipts {
            let Some((lease, _, key)) = self.follower.ledger.leased(receipt) else { continue };
            let (target, state) = outlets
                .entry(lease.place.1)
                .or_insert_with(|| (self.target(key), self.destination_state(key)));
            let outlet = target.as_deref().map(|target| Outlet { target, state: *state, capabilities });
            match outlet.ok_or(End::Released).and_then(|outlet| self.prepare(receipt, &outlet, &fetched)) {
                Ok(delivery) => deliveries.push(delivery),
                Err(end) => self.end_leases(receipt..receipt + 1, end),
            }
        }
        if let Some(window) = budget {
            let rationed =
                deliveries.iter().filter(|delivery| delivery.message.priority != Priority::Emergency);
            self.desk.windows.spend(&window, MINUTE, rationed.count() as u64, self.desk.now);
            let is_spent = |delivery: &Delivery| {
                matches!(self.desk.budget(&delivery.destination, Priority::Normal), Some((_, 0)))
            };
            self.desk.metrics.budget_deferred.inc_by(deliveries.first().is_some_and(is_spent).into());
        }
        self.consumers.charge(id, Credit::cost_of(&deliveries));
        if let Some(consumer) = self.consumers.find(id).filter(|_| !deliveries.is_empty()) {
            // A consumer that is gone has an `Unsubscribe` on its way, which gives these back.
            let _ = consumer.sink.send(deliveries);
            self.holders.insert(id);
        } else {
            // All of it ended here, so what is ready is still to come.
            self.finishing.entry(id).and_modify(|turns| *turns = 0);
        }
        Ok(())
    }

    fn end_leases(&mut self, receipts: Range<u64>, end: End) {
        self.turn.push_urgent(Op::Settle { owner: None, receipts: vec![receipts], end });
    }

    fn prepare(
        &mut self,
        receipt: u64,
        outlet: &Outlet,
        fetched: &Fetched,
    ) -> std::result::Result<Delivery, End> {
        let ledger = &self.follower.ledger;
        let (lease, open, _) = ledger.leased(receipt).ok_or(End::Released)?;
        let (seq, lane) = lease.place;
        let (source, message) = self.read(seq, fetched).map_err(End::Unreadable)?;
        let standing = Standing {
            id: ledger.id_of(seq),
            priority: open.priority,
            failed_attempts: open.failed_attempts,
            queued: open.queued,
            expires: open.expires,
        };
        let mut delivery = outlet.delivery(source, message);
        let prepared = self.desk.prepare(outlet, standing, &mut delivery);
        let changes = prepared.map_err(|fault| End::Dead { fault, attempted: false })?;
        if let Some(changes) = changes {
            let echo = changes
                .tagged
                .then(|| (ledger.dedup.key(0, &delivery.message.body), self.desk.dedup_expiry()));
            self.turn.push_urgent(Op::Altered { seq, lane, changes, echo });
        }
        Ok(Delivery { receipt, ..delivery })
    }

    /// A stored message with its attachments, or the position at which it could not be read.
    pub(super) fn read(
        &self,
        seq: Seq,
        fetched: &Fetched,
    ) -> std::result::Result<(Address, Message), Position> {
        let books = &self.follower.ledger.books;
        let stored = books.messages.get(&seq).ok_or(0_u64)?;
        let at = stored.record.first().map_or(0, |extent| extent.at);
        let mut message =
            Message::decode(&mut Reader::new(&fetched.join(&stored.record)?)).map_err(|_| at)?;
        for (attachment, hash) in message.attachments.iter_mut().zip(&stored.attachments) {
            attachment.data = fetched.join(&books.attachments.get(hash).ok_or(at)?.data)?;
        }
        Ok((stored.source.clone(), message))
    }
}
