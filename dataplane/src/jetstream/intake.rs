//! The door: what the `Desk` makes of each message goes into the entry, and the ledger has the last word.

use std::sync::Arc;

use tokio::sync::oneshot;
use turnout_model::{DestinationState, Target};
use turnout_wire::{Bytes, Code, Fault, Message, Outcome, Text};

use super::{
    Replica,
    entry::{Batch, Hash, Item, Op, Passed, Resend},
    ledger::{Applied, BOOKKEEPING_BYTES},
    turn::Waiter,
};
use crate::{
    engine::{
        Event, Publish,
        consumers::selectors,
        desk::{Allowance, Desk, Verdict, refusal_of},
        history::About,
        room::Room,
    },
    store::{Detached, LaneKey},
};

/// A publish whose entry is being written.
pub(super) struct Publishing {
    done: oneshot::Sender<Vec<Outcome>>,
    /// For each message, its sender and what it has taken of the sender's limits.
    senders: Vec<(Text, Vec<Allowance>)>,
}

struct Way {
    target: Arc<Target>,
    state: DestinationState,
    backlog_bytes: u64,
    queued: u64,
}

impl Replica {
    pub(super) fn publish(&mut self, mut publish: Publish, done: oneshot::Sender<Vec<Outcome>>) {
        let way = |target: Arc<Target>| {
            let key = LaneKey::of(&target);
            let backlog_bytes = self.follower.ledger.lane(&key).map_or(0, |lane| lane.bytes);
            Way { state: self.destination_state(&key), target, backlog_bytes, queued: 0 }
        };
        let mut ways: Vec<_> = self.desk.targets(&publish).into_iter().map(way).collect();
        let resend = publish.producer.map(|producer| Resend {
            producer: producer.name(publish.client.as_deref()),
            batch: producer.batch,
            oldest_unanswered: producer.oldest_unanswered,
        });
        let is_answered =
            resend.as_ref().is_some_and(|resend| self.follower.ledger.answer_from(resend).is_some());
        let salt = self.follower.ledger.dedup.digest(publish.source.as_str().as_bytes());
        let (mut items, mut senders) = (Vec::new(), Vec::new());
        for message in std::mem::take(&mut publish.messages) {
            let mut item = Item {
                id: message.id,
                key: None,
                echo: None,
                screened: Err(Fault::new(Code::Unavailable, "")),
            };
            let (sender, mut allowances) = (message.sender.clone(), Vec::new());
            item.screened = message.check(self.desk.config.settings.max_message).and_then(|()| {
                let dedup = &self.follower.ledger.dedup;
                (item.key, item.echo) =
                    (self.desk.duplicate_key(dedup, &publish, salt, &message), dedup.echo_key(&message.body));
                if is_answered || dedup.earlier(item.key, item.echo, self.desk.now).is_some() {
                    // The ledger will find the same, unless it forgets in this very moment.
                    return Err(Fault::new(Code::Unavailable, "publish this message again"));
                }
                self.screen(&publish, &mut ways, message, item.key.is_some(), &mut allowances)
            });
            items.push(item);
            senders.push((sender, allowances));
        }
        for Way { target, queued, .. } in ways.iter().filter(|way| way.queued > 0) {
            for selector in selectors(&target.destination) {
                *self
                    .turn
                    .incoming
                    .entry(selector.into())
                    .or_default()
                    .entry(LaneKey::of(target))
                    .or_default() += queued;
            }
        }
        let batch = Batch {
            ways: ways.iter().map(|way| (LaneKey::of(&way.target), self.desk.quota(&way.target))).collect(),
            source: publish.source,
            can_be_told: publish.can_be_told,
            is_for_mailbox: publish.mailbox.is_some(),
            resend,
            keys_expire: self.desk.dedup_expiry(),
            items,
        };
        self.turn.wait_for([Op::Publish(batch)], Waiter::Publish(Publishing { done, senders }));
    }

    /// Puts the message in the cargo if it passes. `spent` is what it takes of its sender's limits.
    fn screen(
        &mut self,
        publish: &Publish,
        ways: &mut [Way],
        mut message: Message,
        has_key: bool,
        spent: &mut Vec<Allowance>,
    ) -> Result<Passed, Fault> {
        let ledger = &self.follower.ledger;
        let allowances = self.desk.allowances(&ledger.dedup, publish, &message)?;
        let is_in_ledger = |hash: &Hash| ledger.books.attachments.contains_key(hash);
        let loaded = self
            .turn
            .attachments
            .iter()
            .filter(|(hash, _)| !message.attachments.is_empty() && !is_in_ledger(hash));
        let stored =
            ledger.index.attachment_bytes + loaded.map(|(_, range)| range.end - range.start).sum::<u64>();
        let is_stored = |content: &Detached| {
            Ok::<_, Fault>(is_in_ledger(&content.hash) || self.turn.attachments.contains_key(&content.hash))
        };
        let contents =
            self.desk.screen_attachments(&mut message, publish.can_be_told, stored, is_stored)??;
        let cost = (message.size() + message.metadata_size()) as u64 + BOOKKEEPING_BYTES * ways.len() as u64;
        let mut room = self.turn.room.take().unwrap_or_else(|| self.room());
        let verdicts = ways.iter().map(|way| {
            let state = DestinationState { backlog: way.state.backlog + way.queued, ..way.state };
            let verdict = self.desk.route(&way.target, state, &publish.source, &message);
            verdict.if_room(|priority| room.admits(cost, priority, way.backlog_bytes))
        });
        let verdicts: Vec<_> = verdicts.collect();
        let refusal = refusal_of(&verdicts, &publish.source, publish.can_be_told, has_key);
        room.spend(if refusal.is_none() { cost } else { 0 });
        self.turn.room = Some(room);
        self.desk.spend(&allowances);
        *spent = allowances;
        refusal.map_or(Ok(()), Err)?;
        for (way, verdict) in ways.iter_mut().zip(&verdicts) {
            way.queued += u64::from(matches!(verdict, Verdict::Queue { .. }));
        }
        let About { kind, size, created_at, .. } = About::of(&message);
        let kind = Text::from(kind);
        // Written even if the ledger has the content, which may be gone by the time this entry is read.
        let attachments = contents.into_iter().map(|Detached { hash, data }| {
            let known = self.turn.attachments.get(&hash).cloned();
            let range = known.unwrap_or_else(|| self.turn.load(|cargo| cargo.extend_from_slice(&data)));
            self.turn.attachments.insert(hash, range.clone());
            (hash, range)
        });
        let attachments = attachments.collect();
        message.attachments.iter_mut().for_each(|attachment| attachment.data = Bytes::new());
        let record = self.turn.load(|cargo| message.encode(cargo));
        Ok(Passed { kind, size, created_at, record, attachments, verdicts })
    }

    pub(super) fn room(&self) -> Room {
        let ledger = &self.follower.ledger;
        let space = ledger.space(self.settings.spec.size.0);
        let is_tight = space.free < space.capacity / 2;
        let lanes = ledger.index.lanes.values().take_while(|_| is_tight);
        Room::new(space, lanes.map(|lane| lane.bytes).max().unwrap_or(0))
    }

    pub(super) fn answer_publisher(
        &mut self,
        Publishing { done, senders }: Publishing,
        batch: &Batch,
        applied: Applied,
    ) {
        let results = match applied {
            Applied::Published(results) => results,
            Applied::Repeated(outcomes) => {
                senders.iter().for_each(|(_, allowances)| self.desk.refund(allowances));
                return drop(done.send(outcomes));
            }
            _ => return,
        };
        self.desk.metrics.ingress.inc_by(results.len() as u64);
        for ((outcome, verdicts), (sender, allowances)) in results.iter().zip(&senders) {
            self.desk.count(&batch.source, outcome);
            match outcome {
                Outcome::Accepted { id, .. } => {
                    let ways = batch.ways.iter().map(|(key, _)| (&key.route, &key.destination));
                    self.desk.announce(|ts| Event::ingress(*id, &batch.source, sender, ways, verdicts, ts));
                }
                Outcome::Refused(fault) if Desk::is_charged(Some(fault)) => {}
                _ => self.desk.refund(allowances),
            }
        }
        let _ = done.send(results.into_iter().map(|(outcome, _)| outcome).collect());
    }
}
