//! Handing deliveries to consumers: strict priority, then order of arrival, within credit and budget.

use std::{cmp::Reverse, collections::BinaryHeap};

use foldhash::HashMap;
use turnout_wire::{Delivery, Fault, Message, Priority, Text};

use super::{
    EFFORT, WAIT_FOR_MEMORY, after,
    alarms::Alarm,
    backlog::{PAUSE_WITHOUT_ROOM, Span},
    command::ConsumerId,
    consumers::Consumer,
    core::Core,
    dedup::{Scope, Seen},
    desk::{self, HOLD_FOR_MISSING_ROUTE, MAX_LEASED_PER_LANE, Outlet, Standing},
    history::Note,
    windows::MINUTE,
};
use crate::{
    memory::{SMALL_BYTES, overhead},
    store::{LaneId, Millis, Result, Retry, Run, Seq},
};

type Rank = (Priority, Seq);

fn rank(span: &Span) -> Rank {
    (span.priority, span.seqs.start)
}

impl Core {
    pub fn dispatch(&mut self) -> Result<()> {
        // Lanes compete if they share a destination, or a transport and so its credit and budget.
        let mut contests = HashMap::<Text, BinaryHeap<Reverse<(Rank, LaneId)>>>::default();
        for lane in std::mem::take(&mut self.woken) {
            if let Some(head) = self.head(lane)? {
                let destination = &self.lanes[lane].key.destination;
                let transport = self.desk.config.transport(destination.protocol());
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
        // A pause that ends later than any could is from before the clock went back.
        if (1..=PAUSE_WITHOUT_ROOM).contains(&lane.paused_until.saturating_sub(self.desk.now)) {
            self.alarms.no_later(Alarm::Wake(id), lane.paused_until);
            return Ok(None);
        }
        let target = match &lane.target {
            Ok(target) => target,
            Err(since) if self.desk.now >= since + HOLD_FOR_MISSING_ROUTE => {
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
            Some(retry) => self.if_due(&retry, self.desk.now),
            None => self.first_in_line(id, self.desk.now)?,
        };
        let Some(head) = head else { return Ok(None) };
        if let Some((window, 0)) = self.budget(&head) {
            self.desk.metrics.budget_deferred.inc();
            let free =
                self.desk.windows.next_release(&window, self.desk.now).unwrap_or(self.desk.now + MINUTE);
            self.alarms.no_later(Alarm::Wake(id), free);
            return Ok(None);
        }
        if !self.has_memory_for(&head)? {
            self.alarms.no_later(Alarm::Wake(id), self.desk.now + WAIT_FOR_MEMORY);
            return Ok(None);
        }
        Ok(Some(head))
    }

    /// While memory is short, large messages wait, and small ones go only to consumers that keep up.
    fn has_memory_for(&mut self, span: &Span) -> Result<bool> {
        let lane = &mut self.lanes[span.lane];
        let next = self.consumers.next_for(&lane.key.destination);
        if next.is_some_and(|id| self.consumers.get(id).sink.has_room_for_any()) {
            return Ok(true);
        }
        let bytes = match span.run {
            Some(run) => lane.class(span.priority).loaded.get(&run).map(|segment| segment.bytes),
            None => self.store.retry(span.lane, span.seqs.start)?.map(|retry| retry.bytes),
        };
        Ok(bytes.unwrap_or(0) <= SMALL_BYTES as u64
            && self.consumers.skip_to(&lane.key.destination, |consumer| consumer.sink.has_room_for_small()))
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

    fn lease_room(&self, lane: LaneId) -> u64 {
        let lane = &self.lanes[lane];
        lane.target.as_deref().map_or(MAX_LEASED_PER_LANE, desk::lease_limit).saturating_sub(lane.leased)
    }

    fn budget(&self, span: &Span) -> Option<(String, u64)> {
        self.desk.budget(&self.lanes[span.lane].key.destination, span.priority)
    }

    /// Sends, or ends, as much of the span as it may. Returns the effort that took.
    fn serve(&mut self, mut span: Span, served: &mut Vec<ConsumerId>) -> Result<u64> {
        let key = self.lanes[span.lane].key.clone();
        let (Ok(target), Some(id), true) = (
            self.lanes[span.lane].target.clone(),
            self.consumers.next_for(&key.destination),
            span.expires > self.desk.now,
        ) else {
            let fault = if span.expires <= self.desk.now {
                desk::expired(span.queued, span.expires)
            } else {
                desk::route_missing(&key)
            };
            self.take(&span)?;
            return self.bury(&span, &fault);
        };
        let budget = self.budget(&span);
        let slots = budget.as_ref().map_or(u64::MAX, |(_, left)| *left).min(self.lease_room(span.lane));
        let mut span = span.split_front(slots.min(self.consumers.get(id).messages));
        let (state, capabilities) = (self.destination_state(span.lane), self.consumers.get(id).capabilities);
        let (outlet, run) = (Outlet { target: &target, state, capabilities }, self.run_of(&span)?);
        let (mut sent, mut bytes, mut memory, mut ended) = (0, 0, 0, None);
        let consumer = self.consumers.get(id);
        let (mut deliveries, credit) = (std::mem::take(&mut consumer.deliveries), consumer.bytes);
        let earlier = deliveries.len();
        deliveries.reserve(span.len() as usize);
        for seq in span.seqs.clone() {
            match self.prepare(&span, &run, seq, &outlet, &mut deliveries)? {
                Ok(message) => {
                    let size = message.size();
                    (sent, bytes, memory) =
                        (sent + 1, bytes + size as u64, memory + size + overhead(message));
                }
                Err(fault) => ended = Some(fault),
            }
            if ended.is_some() || bytes as i64 >= credit {
                break;
            }
        }
        deliveries.truncate(earlier + sent as usize);
        let consumer = self.consumers.get(id);
        (consumer.deliveries, consumer.messages, consumer.bytes) =
            (deliveries, consumer.messages - sent, credit - bytes as i64);
        if sent > 0 {
            let leased = span.split_front(sent);
            self.take(&leased)?;
            self.lanes[span.lane].leased += sent;
            let Consumer { spans, sink, .. } = self.consumers.get(id);
            sink.promised.add(memory);
            served.extend(spans.is_empty().then_some(id));
            spans.push(leased);
            self.consumers.rotate(id);
            if let Some((window, _)) = budget {
                self.desk.windows.spend(&window, MINUTE, sent, self.desk.now);
            }
        }
        if let Some(fault) = ended {
            let dead = span.split_front(1);
            self.take(&dead)?;
            return Ok(super::effort(sent, bytes) + self.bury(&dead, &fault)?);
        }
        Ok(super::effort(sent, bytes))
    }

    /// Adds the delivery as the current config would have it, without its receipt; or says why it ends
    /// here, and may leave part of it. It is made in its place, since moving it would cost as much again.
    #[inline]
    fn prepare<'a>(
        &mut self,
        span: &Span,
        run: &Run,
        seq: Seq,
        outlet: &Outlet,
        deliveries: &'a mut Vec<Delivery>,
    ) -> Result<std::result::Result<&'a Message, Fault>> {
        let Some(mut record) = run.open(seq, deliveries.last().map(|last| &last.source)) else {
            return Ok(Err(desk::damaged()));
        };
        let delivery = deliveries.push_mut(outlet.delivery(record.source, Message::default()));
        if delivery.message.fill(&mut record.message).is_err() || !self.store.attach(&mut delivery.message)? {
            return Ok(Err(desk::damaged()));
        }
        let (Span { priority, failed_attempts, queued, expires, .. }, received) =
            (span.clone(), record.received);
        let standing =
            Standing { id: self.stamp.id(seq, received), priority, failed_attempts, queued, expires };
        match self.desk.prepare(outlet, standing, delivery) {
            Err(fault) => return Ok(Err(fault)),
            Ok(None) => {}
            Ok(Some(changes)) => {
                self.history.note(&self.lanes[span.lane].key, seq..seq + 1, Note::Altered(changes));
                if changes.tagged {
                    let key = self.dedup.key(0, &delivery.message.body);
                    self.remember(
                        Scope::Echo,
                        Seen { key, seq, received, expires: self.desk.dedup_expiry() },
                    );
                }
            }
        }
        Ok(Ok(&delivery.message))
    }

    fn hand_over(&mut self, id: ConsumerId) {
        let consumer = self.consumers.get(id);
        let mut deliveries = std::mem::take(&mut consumer.deliveries);
        let first = self.leases.hand_over(id, consumer.owner.clone(), std::mem::take(&mut consumer.spans));
        deliveries.iter_mut().zip(first..).for_each(|(delivery, receipt)| delivery.receipt = receipt);
        if let Some(lease) = consumer.lease {
            self.alarms.no_later(Alarm::LeaseEnds(first), after(self.desk.now, lease));
        }
        // A consumer that is gone has an `Unsubscribe` on its way, which gives these back.
        let _ = consumer.sink.send(deliveries);
        consumer.sink.promised.set(0);
    }
}
