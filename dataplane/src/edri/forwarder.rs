//! Publishing what one connection sends to its targets' mailboxes.
//!
//! Each target has one publish under way at most, while the next gathers behind it: a second could be
//! accepted after the first was refused, and overtake it. Targets do not wait for each other.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::Instant;
use turnout_model::edri_notices_of;
use turnout_wire::{Bytes, Code, Message, Outcome, Uuid};

use super::{
    counters::Loss,
    hub::Hub,
    intake::cost,
    overflow::{Blockage, Recovery, Remedy, Sender},
    registry::{Line, Router},
};
use crate::{
    engine::Publish,
    memory::{Reservation, SMALL_BYTES},
};

/// With this much read and not yet committed, the connection is not read.
const MAX_HELD_BYTES: usize = 2 << 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub enum Kind {
    /// With its delivery id, in version 2.
    Event(Option<Uuid>),
    Notice(Arc<Line>),
}

pub struct Item {
    pub kind: Kind,
    pub body: Bytes,
    pub memory: Option<Arc<Reservation>>,
    pub read_at: Instant,
}

impl Item {
    fn is_notice(&self) -> bool {
        matches!(self.kind, Kind::Notice(_))
    }

    fn message(&self) -> Message {
        let message = Message::new(self.body.clone());
        match &self.kind {
            Kind::Event(id) => Message { id: *id, ..message },
            Kind::Notice(line) => Message { sender: line.name.clone(), ..message },
        }
    }
}

/// What is on its way to one target. It is in either `fresh` or `steps`, once.
#[derive(Default)]
struct Queue {
    items: VecDeque<Item>,
    /// After a refusal: how many to offer next, and how long the last pause was.
    throttle: Option<(usize, Duration)>,
    /// Since when its events are let go by, and how many deliveries the target had taken by then.
    deferred: Option<(Instant, u64)>,
    /// That was because the store was down, not for lack of room.
    awaits_store: bool,
}

/// The end of a publish, with its outcomes, or of a pause.
pub struct Step(Uuid, Option<Vec<Outcome>>);

pub struct Forwarder {
    hub: Arc<Hub>,
    source: Arc<Router>,
    pub sender: Sender,
    queues: HashMap<Uuid, Queue>,
    fresh: Vec<Uuid>,
    steps: FuturesUnordered<BoxFuture<'static, Step>>,
    held_bytes: usize,
    held: usize,
    /// The delivery ids of events that are on disk, or dropped for good.
    pub acks: Vec<Uuid>,
    /// There is room for events that were deferred.
    pub wants_resend: bool,
}

impl Forwarder {
    pub fn new(hub: Arc<Hub>, source: Arc<Router>, sender: Sender) -> Self {
        let (queues, fresh, steps, acks) = Default::default();
        Self { hub, source, sender, queues, fresh, steps, held_bytes: 0, held: 0, acks, wants_resend: false }
    }

    pub fn is_full(&self) -> bool {
        self.held_bytes >= MAX_HELD_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.held == 0
    }

    pub fn push(&mut self, target: Uuid, item: Item) {
        let queue = self.queues.entry(target).or_insert_with(|| {
            self.fresh.push(target);
            Queue::default()
        });
        if queue.deferred.is_some() {
            return self.give_up(&item, Loss::NoRoom);
        }
        self.held_bytes += cost(item.body.len());
        self.held += 1;
        self.hub.counters.held.inc();
        queue.items.push_back(item);
    }

    /// Publishes what has been pushed for targets with nothing under way.
    pub fn publish(&mut self) {
        for target in std::mem::take(&mut self.fresh) {
            self.advance(Step(target, None));
        }
    }

    /// Never returns while nothing is under way. It can be cancelled.
    pub async fn next_step(&mut self) -> Step {
        match self.steps.next().await {
            Some(step) => step,
            None => std::future::pending().await,
        }
    }

    pub fn take_steps(&mut self, first: Step) {
        self.advance(first);
        while let Some(Some(step)) = self.steps.next().now_or_never() {
            self.advance(step);
        }
    }

    fn advance(&mut self, Step(id, outcomes): Step) {
        let Some(mut queue) = self.queues.remove(&id) else { return };
        let known = self.hub.registry().get(id).map(|entry| (entry.router.clone(), entry.line().is_some()));
        let refusal = outcomes.and_then(|outcomes| self.conclude(&mut queue, outcomes));
        let pause = match (&known, refusal, queue.deferred) {
            (None, _, Some(_)) => {
                self.wants_resend = true;
                Some(LONGEST_PAUSE)
            }
            (Some((target, is_connected)), _, Some(deferred)) => {
                self.wants_resend |= self.recovery(target, *is_connected, deferred).is_worth_a_resend();
                self.wants_resend |= queue.awaits_store && self.hub.switch.metrics.store_up.get() == 1;
                Some(LONGEST_PAUSE)
            }
            (None, _, None) => {
                self.hub.counters.lose(Loss::UnknownRouter, queue.items.len());
                queue.items.drain(..).for_each(|item| self.finish(item));
                None
            }
            (Some((target, _)), Some(code), None) => self.overflow(&mut queue, target, code),
            (Some(_), None, None) => None,
        };
        let step = match (pause, known) {
            (Some(pause), _) => tokio::time::sleep(pause).map(move |()| Step(id, None)).boxed(),
            (None, Some((target, _))) if !queue.items.is_empty() => {
                let outcomes = self.hub.switch.engine.publish(self.batch(&queue, &target));
                outcomes.map(move |outcomes| Step(id, Some(outcomes))).boxed()
            }
            (None, _) => return,
        };
        self.steps.push(step);
        self.queues.insert(id, queue);
    }

    /// The events, or the notices, at the front of the queue.
    fn batch(&self, queue: &Queue, target: &Router) -> Publish {
        let is_notice = queue.items.front().is_some_and(Item::is_notice);
        let alike = queue.items.iter().take_while(|item| item.is_notice() == is_notice);
        let limit = queue.throttle.map_or(usize::MAX, |(limit, _)| limit);
        let mut messages = Vec::with_capacity(queue.items.len().min(limit));
        messages.extend(alike.take(limit).map(Item::message));
        let mut source = self.source.mailbox.clone();
        if is_notice {
            // In another class than the events around them, they would overtake or fall behind.
            let way = self.hub.switch.config().mailbox_target(&source, &target.mailbox);
            let priority = way.and_then(|way| way.route.spec.priority).unwrap_or_default();
            messages.iter_mut().for_each(|message| message.priority = priority);
            source = edri_notices_of(&source);
        }
        let publish = Publish::from_client(self.source.owner.clone(), source, messages);
        Publish { mailbox: Some(target.mailbox.clone()), ..publish }
    }

    /// Ends the items that the engine is done with. Returns the refusal that the rest met.
    fn conclude(&mut self, queue: &mut Queue, outcomes: Vec<Outcome>) -> Option<Code> {
        for (ended, outcome) in outcomes.into_iter().enumerate() {
            match outcome {
                Outcome::Refused(fault) if fault.code.may_pass() => {
                    let longer = queue.throttle.filter(|_| ended == 0).map(|(_, pause)| pause * 2);
                    queue.throttle = Some((ended + 1, longer.unwrap_or(SHORTEST_PAUSE).min(LONGEST_PAUSE)));
                    return Some(fault.code);
                }
                Outcome::Refused(fault) => self.hub.counters.lose(Loss::of_final_refusal(fault.code), 1),
                Outcome::Accepted { .. } | Outcome::Duplicate { .. } => {}
            }
            self.finish(queue.items.pop_front()?);
        }
        queue.throttle = queue.throttle.map(|(limit, _)| (limit.saturating_mul(4), SHORTEST_PAUSE));
        None
    }

    /// Returns how long to wait before looking at this queue again.
    fn overflow(&mut self, queue: &mut Queue, target: &Router, code: Code) -> Option<Duration> {
        let pace = *target.pace();
        let blockage = Blockage {
            code,
            waited: queue.items.front()?.read_at.elapsed(),
            target_silent: pace.silent_since.map_or(Duration::ZERO, |since| since.elapsed()),
            mailbox_ttl: self.hub.switch.config().settings.mailbox_ttl,
        };
        match blockage.remedy(self.sender) {
            Remedy::Retry => {
                // The shared budget is for what is about to be committed. These have a bound of their own.
                let small = queue.items.iter_mut().filter(|item| item.body.len() <= SMALL_BYTES);
                small.for_each(|item| item.memory = None);
                return queue.throttle.map(|(_, pause)| pause);
            }
            Remedy::Defer if queue.items.iter().any(|item| !item.is_notice()) => {
                let (router, target) = (self.source.id, target.id);
                tracing::warn!(%router, %target, %code, "no room for a router's events; it will resend them");
                queue.deferred = Some((Instant::now(), pace.taken));
                queue.awaits_store = code == Code::Unavailable;
            }
            Remedy::Defer | Remedy::Drop => {}
        }
        self.abandon(queue, Loss::NoRoom);
        queue.deferred.map(|_| LONGEST_PAUSE)
    }

    fn recovery(&self, target: &Router, is_connected: bool, (since, taken): (Instant, u64)) -> Recovery {
        let pace = *target.pace();
        Recovery {
            elapsed: since.elapsed(),
            taken: pace.taken.saturating_sub(taken),
            silent: pace.silent_since.map(|since| since.elapsed()),
            is_connected,
            mailbox_max: self.hub.switch.config().settings.mailbox_max,
        }
    }

    fn release(&mut self, item: &Item) {
        self.held_bytes -= cost(item.body.len());
        self.held -= 1;
        self.hub.counters.held.dec();
    }

    fn finish(&mut self, item: Item) {
        self.release(&item);
        if let Kind::Event(Some(id)) = item.kind {
            self.acks.push(id);
        }
    }

    fn abandon(&mut self, queue: &mut Queue, loss: Loss) {
        for item in std::mem::take(&mut queue.items) {
            self.release(&item);
            self.give_up(&item, loss);
        }
    }

    /// Lets an item go without an ACK. Only an event of version 2 is not lost by that.
    pub fn give_up(&self, item: &Item, loss: Loss) {
        match &item.kind {
            Kind::Event(Some(_)) => return self.hub.counters.deferred.inc(),
            Kind::Event(None) => {}
            Kind::Notice(line) => self.hub.lost_notice(self.source.id, line),
        }
        self.hub.counters.lose(loss, 1);
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        for mut queue in std::mem::take(&mut self.queues).into_values() {
            self.abandon(&mut queue, Loss::Disconnected);
        }
    }
}
