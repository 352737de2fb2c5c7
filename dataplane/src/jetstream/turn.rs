//! From commands to the ops of one entry, and from what came of those to answers.

use std::{ops::Range, time::Instant};

use foldhash::HashMap;
use tokio::sync::oneshot;
use turnout_wire::Text;

use super::{
    Replica, Result,
    entry::Op,
    intake::Publishing,
    ledger::{Applied, Effects, News},
};
use crate::{
    engine::{Admin, Command, ConsumerId, Replayed, State, Watcher, between, room::Room, wall_clock},
    store::LaneKey,
};

/// The entry that is being put together.
#[derive(Default)]
pub(super) struct Turn {
    pub ops: Vec<Op>,
    pub cargo: Vec<u8>,
    /// Somebody waits for it.
    pub is_urgent: bool,
    /// Each with the ops that it waits for.
    waiting: Vec<(Range<usize>, Waiter)>,
    /// What it will queue, by each selector that covers the lane.
    pub incoming: HashMap<Text, HashMap<LaneKey, u64>>,
    /// Measured when it is first needed.
    pub room: Option<Room>,
    pub attachments: HashMap<super::entry::Hash, Range<u64>>,
}

pub(super) enum Waiter {
    Publish(Publishing),
    /// With the window of the budget that it spends from.
    Claim(ConsumerId, Option<String>),
    Count(oneshot::Sender<u64>),
    Replay(Replayed, oneshot::Sender<Replayed>),
    Done(oneshot::Sender<()>),
    Question(Admin),
    Watch(Watcher),
    Trim,
}

impl Turn {
    pub fn push_urgent(&mut self, op: Op) {
        self.ops.push(op);
        self.is_urgent = true;
    }

    pub fn wait_for(&mut self, ops: impl IntoIterator<Item = Op>, waiter: Waiter) {
        let first = self.ops.len();
        self.ops.extend(ops);
        self.waiting.push((first..self.ops.len(), waiter));
        self.is_urgent = true;
    }

    /// Adds to the cargo whatever `write` appends.
    pub fn load(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Range<u64> {
        let start = self.cargo.len() as u64;
        write(&mut self.cargo);
        start..self.cargo.len() as u64
    }
}

impl Replica {
    pub(super) async fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Configure(..) | Command::Share(..) => self.note(command),
            Command::Publish(publish, done) => self.publish(publish, done),
            Command::Subscribe(id, subscribe, sink) => {
                let credit = subscribe.credit;
                self.consumers.add(id, subscribe, sink);
                self.consumers.grant(id, credit);
            }
            Command::Grant(id, credit) => drop(self.consumers.grant(id, credit)),
            Command::Finish(id) => drop(self.finishing.insert(id, 0)),
            Command::Unsubscribe(id) => self.remove_consumer(id, false),
            Command::Dismiss => {
                self.watchers.clear();
                self.consumers.ids().into_iter().for_each(|id| self.remove_consumer(id, false));
            }
            Command::Settle { owner, receipts, settlement, done } => {
                let ops = self.settle(owner, receipts, settlement).await?;
                match done {
                    Some(done) => self.turn.wait_for(ops, Waiter::Count(done)),
                    None => self.turn.ops.extend(ops),
                }
            }
            Command::Watch(watcher) => self.turn.wait_for([], Waiter::Watch(watcher)),
            Command::Admin(Admin::Replay(letters, done)) => self.replay(letters, done).await?,
            Command::Admin(Admin::Purge(letters, done)) => {
                self.turn.wait_for([Op::Purge(letters)], Waiter::Count(done))
            }
            Command::Admin(Admin::SetState(key, value, done)) => {
                self.turn.wait_for([Op::Set { key, value, fleeting: false }], Waiter::Done(done));
            }
            // Answered after an entry, and so from a ledger that has all that other replicas have done.
            Command::Admin(question) => self.turn.wait_for([], Waiter::Question(question)),
        }
        Ok(())
    }

    /// The only way to acknowledge anything. If it fails, the answers are dropped with the turn.
    pub(super) async fn commit(&mut self) -> Result<()> {
        let Turn { ops, cargo, waiting, .. } = std::mem::take(&mut self.turn);
        let started = Instant::now();
        self.entries += 1;
        self.desk.now = wall_clock();
        let Effects { mut applied, news } =
            self.follower.commit(self.header(self.entries), &ops, cargo.into()).await?;
        self.desk.metrics.commit_latency.observe(started.elapsed().as_secs_f64());
        self.desk.now = wall_clock();
        self.chores.committed();
        // Publishers first: a hand-over may have to read from the stream.
        let (publishes, others): (Vec<_>, Vec<_>) =
            waiting.into_iter().partition(|(_, waiter)| matches!(waiter, Waiter::Publish(_)));
        let mut news = Some(news);
        for (places, waiter) in publishes.into_iter().chain(others) {
            if !matches!(waiter, Waiter::Publish(_)) {
                news.take().into_iter().flatten().for_each(|news| self.report(news));
            }
            let results = applied.get_mut(places.clone()).unwrap_or_default();
            self.answer(waiter, ops.get(places.start), results).await?;
        }
        news.into_iter().flatten().for_each(|news| self.report(news));
        Ok(())
    }

    async fn answer(&mut self, waiter: Waiter, op: Option<&Op>, results: &mut [Applied]) -> Result<()> {
        let count =
            results.iter().map(|result| if let Applied::Count(count) = result { *count } else { 0 }).sum();
        match (waiter, op, results) {
            (Waiter::Publish(publishing), Some(Op::Publish(batch)), [result]) => {
                self.answer_publisher(publishing, batch, std::mem::replace(result, Applied::Done));
            }
            (Waiter::Claim(consumer, budget), _, [Applied::Leased(receipts)]) => {
                self.hand_over(consumer, budget, receipts.clone()).await?;
            }
            (Waiter::Count(done), ..) => drop(done.send(count)),
            (Waiter::Replay(mut replayed, done), _, results) => {
                for result in results {
                    if let Applied::Kept(id, fault) = result {
                        replayed.kept.push((*id, fault.clone()));
                    }
                }
                self.desk.metrics.replayed.inc_by(count);
                let _ = done.send(Replayed { replayed: count, ..replayed });
            }
            (Waiter::Done(done), ..) => drop(done.send(())),
            (Waiter::Question(question), ..) => self.answer_question(question).await?,
            (Waiter::Watch(watcher), ..) => self.add_watcher(watcher),
            (Waiter::Trim, _, [Applied::Trimmed]) => self.begin_round(),
            _ => {}
        }
        Ok(())
    }

    fn report(&mut self, news: News) {
        let (desk, metrics) = (&self.desk, &self.desk.metrics);
        match news {
            News::Queued(lane) => self.routes.entry(lane.route.clone()).or_default().queued += 1,
            News::Delivered { id, lane, queued } => {
                self.routes.entry(lane.route.clone()).or_default().delivered += 1;
                metrics.egress.inc();
                metrics.delivery_latency.observe(between(queued, desk.now).as_secs_f64());
                desk.announce_delivery(id, &lane, State::Delivered.as_str());
            }
            News::Retried { id, lane } => {
                metrics.retries.inc();
                desk.announce_delivery(id, &lane, "retry");
            }
            News::Ended { id, lane, fault } => {
                desk.count_letter(&lane, &fault);
                desk.announce_delivery(id, &lane, State::ended_by(fault.code).as_str());
            }
            News::MailboxExpired => metrics.mailbox_expired.inc(),
            News::Evicted(what) => metrics.evicted(what).inc(),
        }
    }
}
