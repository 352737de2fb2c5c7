//! Handing deliveries to consumers: strict priority, then order of arrival, within credit and budget.

use std::{cmp::Reverse, collections::BinaryHeap};

use foldhash::HashMap;
use turnout_model::{Capabilities, DestinationState, Facts, Target};
use turnout_wire::{Address, Bytes, Code, Delivery, Fault, Priority, Text};

use super::{
    EFFORT, after,
    alarms::Alarm,
    backlog::Span,
    between,
    command::ConsumerId,
    core::Core,
    dedup::{Scope, Seen},
    history::Note,
    windows::MINUTE,
};
use crate::store::{LaneId, Millis, Record, Result, Retry, Seq};

/// How long a deleted Route's backlog waits for the Route to come back.
const HOLD_FOR_MISSING_ROUTE: Millis = 10 * MINUTE;
/// Bounds what a receiver that never settles can make the engine remember.
const MAX_LEASED_PER_LANE: u64 = 65_536;
/// Bounds how much one turn reads for one destination.
const BYTES_PER_TURN: u64 = 4 << 20;

type Rank = (Priority, Seq);

fn rank(span: &Span) -> Rank {
    (span.priority, span.seqs.start)
}

/// What a hand-over to one consumer from one lane has in common.
struct Outlet<'a> {
    target: &'a Target,
    state: DestinationState,
    capabilities: Capabilities,
    last_source: Option<Address>,
}

impl Core {
    pub fn dispatch(&mut self) -> Result<()> {
        // Lanes compete if they share a destination, or a transport and so its credit and budget.
        let mut contests = HashMap::<Text, BinaryHeap<Reverse<(Rank, LaneId)>>>::default();
        for lane in std::mem::take(&mut self.woken) {
            if let Some(head) = self.head(lane)? {
                let destination = &self.lanes[lane].key.destination;
                let transport = self.config.transport(destination.protocol());
                let contest =
                    transport.map_or_else(|| destination.clone().into(), |transport| transport.name.clone());
                contests.entry(contest).or_default().push(Reverse((rank(&head), lane)));
            }
        }
        let mut served = Vec::new();
        for mut contest in contests.into_values() {
            let mut effort = 0;
            while effort < EFFORT
                && let Some(Reverse((claimed, lane))) = contest.pop()
            {
                let Some(mut head) = self.head(lane)? else { continue };
                if rank(&head) == claimed {
                    let turn = match contest.peek() {
                        Some(Reverse(((priority, seq), _))) if *priority == head.priority => {
                            (seq - claimed.1).max(1)
                        }
                        _ => EFFORT,
                    };
                    effort += self.serve(head.split_front(turn), &mut served)?;
                }
                contest.extend(self.head(lane)?.map(|head| Reverse((rank(&head), lane))));
            }
            self.woken.extend(contest.into_iter().map(|Reverse((_, lane))| lane));
        }
        served.into_iter().for_each(|consumer| self.hand_over(consumer));
        Ok(())
    }

    /// What the lane would send now. If that is nothing until some time, it sets an alarm for then.
    fn head(&mut self, id: LaneId) -> Result<Option<Span>> {
        let Some(lane) = self.lanes.get(id).filter(|lane| lane.depth > lane.leased) else { return Ok(None) };
        let target = match &lane.target {
            Ok(target) => target,
            Err(since) if self.now >= since + HOLD_FOR_MISSING_ROUTE => {
                return self.first_in_line(id, Millis::MAX);
            }
            Err(since) => {
                self.alarms.no_later(Alarm::Wake(id), since + HOLD_FOR_MISSING_ROUTE);
                return Ok(None);
            }
        };
        if target.hold.is_some()
            || self.lease_room(id) == 0
            || self.consumers.next_for(&lane.key.destination).is_none()
        {
            return Ok(None);
        }
        let blocker = if target.route.ordered && lane.retrying() > 0 {
            self.store.first_failed_retry(id)?
        } else {
            None
        };
        let head = match blocker {
            Some(retry) => self.if_due(&retry, self.now),
            None => self.first_in_line(id, self.now)?,
        };
        let Some(head) = head else { return Ok(None) };
        if let Some((window, 0)) = self.budget(&head) {
            self.metrics.budget_deferred.inc();
            let free = self.windows.next_release(&window, self.now).unwrap_or(self.now + MINUTE);
            self.alarms.no_later(Alarm::Wake(id), free);
            return Ok(None);
        }
        Ok(Some(head))
    }

    fn first_in_line(&mut self, lane: LaneId, due_by: Millis) -> Result<Option<Span>> {
        for priority in Priority::ALL {
            let has_retries = self.lanes[lane].class(priority).retries > 0;
            let retry = if has_retries { self.store.first_due_retry(lane, priority)? } else { None };
            let retry = retry.and_then(|retry| self.if_due(&retry, due_by));
            if let Some(first) = retry.into_iter().chain(self.front(lane, priority)?).min_by_key(rank) {
                return Ok(Some(first));
            }
        }
        Ok(None)
    }

    fn if_due(&mut self, retry: &Retry, due_by: Millis) -> Option<Span> {
        let due = retry.due?;
        if due > due_by {
            self.alarms.no_later(Alarm::Wake(retry.lane), due);
            return None;
        }
        Some(Span::retried(retry))
    }

    /// An ordered lane has one delivery out at a time, since a second could arrive while the first fails.
    /// A mailbox needs no such care: its deliveries never fail, and go back in order.
    fn lease_room(&self, lane: LaneId) -> u64 {
        let lane = &self.lanes[lane];
        let one_at_a_time =
            lane.target.as_ref().is_ok_and(|target| target.route.ordered) && !lane.is_mailbox();
        if one_at_a_time { 1 } else { MAX_LEASED_PER_LANE }.saturating_sub(lane.leased)
    }

    /// The window that sending this span spends from, and the slots left in it.
    fn budget(&self, span: &Span) -> Option<(String, u64)> {
        let transport = self.config.transport(self.lanes[span.lane].key.destination.protocol())?;
        let limit = transport.messages_per_minute.filter(|_| span.priority != Priority::Emergency)?;
        let window = format!("budget/{}", transport.name);
        let left = u64::from(limit).saturating_sub(self.windows.used(&window, self.now));
        Some((window, left))
    }

    /// Sends, or ends, as much of the span as it may. Returns the effort that took.
    fn serve(&mut self, mut span: Span, served: &mut Vec<ConsumerId>) -> Result<u64> {
        let key = self.lanes[span.lane].key.clone();
        let (Ok(target), Some(id), true) = (
            self.lanes[span.lane].target.clone(),
            self.consumers.next_for(&key.destination),
            span.expires > self.now,
        ) else {
            let fault = if span.expires <= self.now {
                self.expiry_fault(&span)
            } else {
                let cause =
                    format!("Route {} was deleted or no longer goes to {}", key.route, key.destination);
                Fault::new(Code::RouteConfigMissing, cause)
            };
            self.take(&span)?;
            self.bury(&span, &fault)?;
            return Ok(span.len());
        };
        let budget = self.budget(&span);
        let slots = budget.as_ref().map_or(u64::MAX, |(_, left)| *left).min(self.lease_room(span.lane));
        let mut span = span.split_front(slots.min(self.consumers.get(id).messages));
        let (state, capabilities) = (self.destination_state(span.lane), self.consumers.get(id).capabilities);
        let mut outlet = Outlet { target: &target, state, capabilities, last_source: None };
        let (mut sent, mut bytes, mut ended) = (0, 0, None);
        self.consumers.get(id).deliveries.reserve(span.len() as usize);
        for (seq, record) in self.records(&span)? {
            match self.prepare(&span, seq, &record, &mut outlet)? {
                Ok(delivery) => {
                    let (consumer, size) = (self.consumers.get(id), delivery.message.size());
                    consumer.deliveries.push(delivery);
                    (consumer.messages, consumer.bytes) =
                        (consumer.messages - 1, consumer.bytes - size as i64);
                    (sent, bytes) = (sent + 1, bytes + size as u64);
                    if !consumer.has_credit() {
                        break;
                    }
                }
                Err(fault) => {
                    ended = Some(fault);
                    break;
                }
            }
        }
        if sent > 0 {
            let leased = span.split_front(sent);
            self.take(&leased)?;
            self.lanes[span.lane].leased += sent;
            let spans = &mut self.consumers.get(id).spans;
            served.extend(spans.is_empty().then_some(id));
            spans.push(leased);
            self.consumers.rotate(id);
            if let Some((window, _)) = budget {
                self.windows.spend(&window, MINUTE, sent, self.now);
            }
        }
        if let Some(fault) = ended {
            let dead = span.split_front(1);
            self.take(&dead)?;
            self.bury(&dead, &fault)?;
        }
        Ok(sent.max(1).max(bytes * EFFORT / BYTES_PER_TURN))
    }

    /// The delivery as the current config would have it, without its receipt; or why it ends here.
    fn prepare(
        &mut self,
        span: &Span,
        seq: Seq,
        record: &Bytes,
        outlet: &mut Outlet,
    ) -> Result<std::result::Result<Delivery, Fault>> {
        let Some(Record { received, source, mut message }) =
            self.read(seq, record, outlet.last_source.as_ref())?
        else {
            return Ok(Err(Fault::new(
                Code::MessageDamaged,
                "the stored message is missing or fails its checksum",
            )));
        };
        if outlet.last_source.as_ref() != Some(&source) {
            outlet.last_source = Some(source.clone());
        }
        message.priority = span.priority;
        let facts = Facts {
            source: &source,
            message: &message,
            now_ms: self.now,
            destination: outlet.state,
            alias_key: &self.alias_key,
        };
        match outlet.target.egress(&facts, between(span.queued, self.now), outlet.capabilities) {
            Err(fault) => return Ok(Err(fault)),
            Ok(None) => {}
            Ok(Some((altered, changes))) => {
                message = altered;
                self.metrics.count_changes(&changes);
                self.history.note(&self.lanes[span.lane].key, seq..seq + 1, Note::Altered(changes));
                if changes.tagged {
                    let key = self.dedup.key(0, &message.body);
                    self.remember(Scope::Echo, Seen { key, seq, received, expires: self.dedup_expiry() });
                }
            }
        }
        message.id = message.id.or_else(|| Some(self.ids.id(seq, received)));
        message.ttl = Some(between(self.now, span.expires));
        message.hops = message.hops.saturating_add(1);
        let (route, destination) = (outlet.target.route.name.clone(), outlet.target.destination.clone());
        Ok(Ok(Delivery {
            receipt: 0,
            source,
            route,
            destination,
            attempt: span.failed_attempts + 1,
            message,
        }))
    }

    /// A stored message with its attachments, unless any of it is damaged.
    pub fn read(&self, seq: Seq, record: &Bytes, likely_source: Option<&Address>) -> Result<Option<Record>> {
        let Some(mut record) = Record::decode(seq, record, likely_source) else { return Ok(None) };
        Ok(self.store.attach(&mut record.message)?.then_some(record))
    }

    fn hand_over(&mut self, id: ConsumerId) {
        let consumer = self.consumers.get(id);
        let mut deliveries = std::mem::take(&mut consumer.deliveries);
        let first = self.leases.hand_over(id, consumer.owner.clone(), std::mem::take(&mut consumer.spans));
        deliveries.iter_mut().zip(first..).for_each(|(delivery, receipt)| delivery.receipt = receipt);
        if let Some(lease) = consumer.lease {
            self.alarms.no_later(Alarm::LeaseEnds(first), after(self.now, lease));
        }
        // A consumer that is gone has an `Unsubscribe` on its way, which gives these back.
        let _ = consumer.sink.send(deliveries);
    }
}
