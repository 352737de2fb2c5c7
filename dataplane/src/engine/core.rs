//! The state of the queue, and the turn that moves it on. The other modules each add one job to `Core`.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use foldhash::HashSet;
use prometheus::local::LocalHistogram;
use tokio::sync::{broadcast, oneshot};
use turnout_model::Config;
use turnout_wire::{Priority, Settlement};

use super::{
    Command, Event,
    alarms::{Alarm, Alarms},
    command::{Admin, ConsumerId, Watcher},
    consumers::Consumers,
    dedup::Dedup,
    desk::Desk,
    history::History,
    ids::{Ids, Secrets, Stamp},
    ingest::OpenRun,
    lanes::Lanes,
    leases::Leases,
    room::Room,
    windows::Windows,
};
use crate::{
    metrics::Metrics,
    store::{LaneId, Millis, Result, Seq, Store},
};

/// How long a settlement that nobody waits for may wait to share a commit.
const LINGER: Millis = 20;
/// A smaller step back of the clock only makes alarms that much later.
const CLOCK_JUMP: Millis = 1000;

pub(super) struct Core {
    pub store: Store,
    pub desk: Desk,
    pub ids: Ids,
    pub stamp: Stamp,
    pub dedup: Dedup,
    pub room: Room,
    pub kept_since_commit: u64,
    pub open_run: Option<OpenRun>,
    pub lanes: Lanes,
    pub consumers: Consumers,
    pub leases: Leases,
    pub alarms: Alarms,
    /// Lanes that may have something to hand over. Whatever unblocks a lane must put it here.
    pub woken: HashSet<LaneId>,
    /// Segments in memory that differ from their rows.
    pub unsaved: BTreeSet<(Seq, LaneId, Priority)>,
    /// Runs that lost messages, and may be worth compacting.
    pub thinned: BTreeSet<Seq>,
    pub history: History,
    pub delivery_latency: LocalHistogram,
    answers: Vec<Box<dyn FnOnce()>>,
    finishing: Vec<ConsumerId>,
    /// No replica shares this store, so they hear nothing more but its end.
    watchers: Vec<Watcher>,
}

impl Core {
    pub fn load(
        store: Store,
        now: Millis,
        metrics: Arc<Metrics>,
        events: broadcast::Sender<Event>,
    ) -> Result<Self> {
        if store.lost_commits > 0 {
            metrics.store_damage.inc();
            tracing::error!(
                commits = store.lost_commits,
                "the store's log is damaged; its last commits are lost"
            );
        }
        let secrets = Secrets::load(&store)?;
        store.rewind_retries(now)?;
        let mut core = Self {
            delivery_latency: metrics.delivery_latency.local(),
            desk: Desk {
                config: Arc::default(),
                now,
                alias_key: secrets.alias_key,
                windows: Windows::load(&store, now)?,
                metrics,
                events,
            },
            ids: Ids::load(&store)?,
            stamp: Stamp::new(&secrets),
            dedup: Dedup::load(&store, &secrets, now)?,
            room: Room::default(),
            kept_since_commit: 0,
            open_run: None,
            lanes: Lanes::load(&store, now)?,
            consumers: Consumers::default(),
            leases: Leases::new(rand::random::<u64>() >> 2),
            alarms: Alarms::default(),
            woken: HashSet::default(),
            unsaved: BTreeSet::new(),
            thinned: BTreeSet::new(),
            history: History::default(),
            answers: Vec::new(),
            finishing: Vec::new(),
            watchers: Vec::new(),
            store,
        };
        core.alarms.no_later(Alarm::ExpireStored, now);
        core.commit()?;
        Ok(core)
    }

    pub fn configure(&mut self, config: Arc<Config>) {
        self.lanes.retarget(&config, self.desk.now);
        self.woken.extend(self.lanes.with_backlog(""));
        self.desk.config = config;
        self.room = Room::default();
        self.schedule_upkeep();
    }

    /// When the next turn is due if no command comes first.
    pub fn next_turn(&self) -> Option<Millis> {
        if self.woken.is_empty() { self.alarms.next() } else { Some(self.desk.now) }
    }

    pub fn turn(&mut self, now: Millis, commands: impl IntoIterator<Item = Command>) -> Result<()> {
        self.set_clock(now)?;
        // Receivers go first, so that they work on what is already stored while the commit waits for the disk.
        let mut publishes = Vec::new();
        for command in commands {
            match command {
                Command::Publish(..) => publishes.push(command),
                _ => self.obey(command)?,
            }
        }
        for alarm in self.alarms.take_due(now) {
            self.ring(alarm)?;
        }
        self.dispatch()?;
        publishes.into_iter().try_for_each(|publish| self.obey(publish))?;
        if !self.answers.is_empty() {
            self.commit()?;
            self.dispatch()?;
        }
        for consumer in self.finishing.drain(..) {
            self.consumers.remove(consumer);
        }
        self.delivery_latency.flush();
        if self.store.has_uncommitted()
            || !self.unsaved.is_empty()
            || self.desk.windows.changed()
            || self.dedup.changed()
        {
            self.alarms.no_later(Alarm::Commit, now + LINGER);
        }
        Ok(())
    }

    fn set_clock(&mut self, now: Millis) -> Result<()> {
        let back = self.desk.now - now;
        self.desk.now = now;
        if back >= CLOCK_JUMP {
            tracing::warn!(milliseconds = back, "the clock went back; moving leases and retries with it");
            self.alarms.rewind(back);
            self.desk.windows.rewind(now);
            self.store.rewind_retries(now)?;
        }
        Ok(())
    }

    fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Configure(config, done) => {
                self.configure(config);
                let _ = done.send(());
            }
            Command::Publish(publish, done) => {
                let outcomes = self.publish_once(publish)?;
                self.after_commit(done, outcomes);
            }
            Command::Subscribe(id, subscribe, sink) => {
                let credit = subscribe.credit;
                self.consumers.add(id, subscribe, sink);
                self.obey(Command::Grant(id, credit))?;
            }
            Command::Grant(id, credit) => {
                if let Some(prefix) = self.consumers.grant(id, credit) {
                    self.woken.extend(self.lanes.with_backlog(prefix));
                }
            }
            Command::Finish(id) => self.finishing.push(id),
            Command::Unsubscribe(id) => {
                self.consumers.remove(id);
                for span in self.leases.take_of_consumer(id, &mut self.alarms) {
                    self.settle(span, &Settlement::Released)?;
                }
            }
            Command::Watch(watcher) => {
                let values = self.store.state_under(&watcher.prefix)?.into_iter();
                let _ = watcher.sink.send(values.map(|(key, value)| (key, Some(value))).collect());
                self.watchers.retain(|earlier| !earlier.sink.is_closed());
                self.watchers.push(watcher);
            }
            Command::Share(..) => {}
            Command::Dismiss => {
                self.watchers.clear();
                self.consumers.ids().into_iter().try_for_each(|id| self.obey(Command::Unsubscribe(id)))?
            }
            Command::Settle { owner, receipts, settlement, done } => {
                let mut settled = 0;
                for span in self.leases.take(&receipts, &owner, &mut self.alarms) {
                    settled += span.len();
                    self.settle(span, &settlement)?;
                }
                let named = receipts.iter().map(|range| range.end.saturating_sub(range.start)).sum::<u64>();
                self.desk.metrics.stale_receipts.inc_by(named.saturating_sub(settled));
                if let Some(done) = done {
                    self.after_commit(done, settled);
                }
            }
            Command::Admin(admin) => {
                self.save()?;
                self.administer(admin)?;
            }
        }
        Ok(())
    }

    fn administer(&mut self, admin: Admin) -> Result<()> {
        match admin {
            Admin::Snapshot(done) => self.answer(done, Self::snapshot),
            Admin::Trace(id, done) => self.answer(done, |core| core.trace(&id)),
            Admin::List { filter, from, limit, done } => {
                self.answer(done, |core| core.list(&filter, from, limit))
            }
            Admin::Letter(id, done) => self.answer(done, |core| core.show_letter(id)),
            Admin::NewestLetter(done) => self.answer(done, |core| core.store.newest_letter()),
            Admin::LettersIn(filter, ids, done) => self.answer(done, |core| core.letters_in(&filter, ids)),
            Admin::Explain(source, message, done) => {
                self.answer(done, |core| Ok(core.explain(&source, &message)))
            }
            Admin::Replay(letters, done) => self.answer(done, |core| core.replay(&letters)),
            Admin::Purge(letters, done) => self.answer(done, |core| core.purge(&letters)),
            Admin::StateUnder(prefix, done) => self.answer(done, |core| core.store.state_under(&prefix)),
            Admin::SetState(key, value, done) => {
                self.answer(done, |core| core.store.set_state(&key, value.as_deref()))
            }
        }
    }

    fn answer<T: 'static>(
        &mut self,
        to: oneshot::Sender<T>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<()> {
        work(self).map(|answer| self.after_commit(to, answer))
    }

    fn ring(&mut self, alarm: Alarm) -> Result<()> {
        match alarm {
            Alarm::Commit => self.commit(),
            Alarm::Wake(lane) => {
                self.woken.insert(lane);
                Ok(())
            }
            Alarm::LeaseEnds(handover) => self.time_out(handover),
            Alarm::Expire(lane) => self.expire_in_memory(lane),
            Alarm::ExpireStored => self.expire_stored(),
            Alarm::Compact => self.compact(),
            Alarm::Upkeep => self.upkeep(),
        }
    }

    /// The only way to acknowledge anything. If the commit fails, the answer is dropped with the core.
    pub fn after_commit<T: 'static>(&mut self, to: oneshot::Sender<T>, answer: T) {
        self.answers.push(Box::new(move || drop(to.send(answer))));
    }

    /// Writes all that so far changed only in memory.
    pub fn save(&mut self) -> Result<()> {
        self.close_run()?;
        self.save_segments()?;
        self.dedup.save(&self.store)?;
        self.desk.windows.save(&self.store)
    }

    pub fn commit(&mut self) -> Result<()> {
        self.save()?;
        if self.store.has_uncommitted() {
            let started = Instant::now();
            self.store.commit()?;
            self.desk.metrics.commit_latency.observe(started.elapsed().as_secs_f64());
        }
        self.alarms.cancel(Alarm::Commit);
        self.kept_since_commit = 0;
        self.answers.drain(..).for_each(|send| send());
        Ok(())
    }
}
