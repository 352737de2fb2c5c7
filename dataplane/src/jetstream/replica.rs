//! One replica's task: it takes turns while JetStream answers, and refuses all work while it does not.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use futures_util::{FutureExt, StreamExt};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;
use turnout_model::JetStream;
use turnout_wire::{Bytes, Text};

use super::{
    Error, Follower, Result,
    chores::{Chores, HEARTBEAT},
    cleaner::Cleaner,
    entry::{Header, Op, SessionId},
    journal::Journal,
    turn::Turn,
};
use crate::engine::{
    Command, ConsumerId, RouteCounts, Watcher, between, consumers::Consumers, desk::Desk, wall_clock,
};

const COMMANDS_PER_TURN: usize = 4096;
/// How long an op that nobody waits for may wait to share an entry.
const LINGER: Duration = Duration::from_millis(2);
const PAUSE_AFTER_A_FAILURE: Duration = Duration::from_millis(100);
/// After this many in a row the stream may be gone, which only opening it again finds out.
const FAILURES_BEFORE_REOPENING: u32 = 3;

pub struct Replica {
    pub(super) settings: JetStream,
    pub(super) desk: Desk,
    pub(super) follower: Follower,
    pub(super) session: SessionId,
    /// How many entries this session has written.
    pub(super) entries: u64,
    pub(super) consumers: Consumers,
    /// The consumers that have been handed something.
    pub(super) holders: HashSet<ConsumerId>,
    /// The consumers that are to get what is ready and then be closed, and how many turns each has had.
    pub(super) finishing: BTreeMap<ConsumerId, u8>,
    pub(super) turn: Turn,
    pub(super) chores: Chores,
    pub(super) cleaner: Cleaner,
    /// What this replica has queued and delivered.
    pub(super) routes: HashMap<Text, RouteCounts>,
    /// The fleeting values of this replica, which each new session sets again.
    pub(super) shared: BTreeMap<String, Vec<u8>>,
    pub(super) watchers: Vec<Watcher>,
    /// Earlier sessions of this replica that may still be open.
    ended: BTreeSet<SessionId>,
    store_id: watch::Sender<u64>,
}

impl Replica {
    pub fn new(settings: JetStream, follower: Follower, desk: Desk) -> Self {
        Self {
            settings,
            desk: Desk { alias_key: follower.ledger.alias_key, ..desk },
            store_id: watch::Sender::new(follower.store_id()),
            follower,
            session: rand::random(),
            entries: 0,
            consumers: Consumers::default(),
            holders: HashSet::default(),
            finishing: BTreeMap::new(),
            turn: Turn::default(),
            chores: Chores::default(),
            cleaner: Cleaner::default(),
            routes: HashMap::default(),
            shared: BTreeMap::new(),
            watchers: Vec::new(),
            ended: BTreeSet::new(),
        }
    }

    /// It changes when the stream has been made again.
    pub fn store_id(&self) -> watch::Receiver<u64> {
        self.store_id.subscribe()
    }

    /// Begins a session. The store is up once this has worked.
    pub async fn greet(&mut self) -> Result<()> {
        let closes = self.ended.iter().map(|&session| Op::Close { session, last_heard: u64::MAX });
        let shared = self.shared.clone().into_iter();
        let values = shared.map(|(key, value)| Op::Set { key, value: Some(value), fleeting: true });
        let (closes, values): (Vec<_>, Vec<_>) = (closes.collect(), values.collect());
        // The first entry has to be small: nothing keeps the parts of an unknown session from being purged.
        for ops in [closes, values] {
            self.turn.ops = ops;
            self.commit().await?;
        }
        self.ended.clear();
        Ok(())
    }

    /// Returns after `stop`, once the commands already sent are done.
    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>, stop: CancellationToken) {
        loop {
            self.desk.metrics.store_up.set(1);
            let Err(mut error) = self.serve(&mut commands, &stop).await else { return };
            self.desk.metrics.store_up.set(0);
            self.desk.metrics.store_failures.inc();
            for failures in 1.. {
                tracing::error!(%error, "the store failed; refusing all work until it answers again");
                let reopen = matches!(error, Error::Gone(_) | Error::Unusable(_))
                    || failures % FAILURES_BEFORE_REOPENING == 0;
                let mut kept = Vec::new();
                let recovered = tokio::select! {
                    recovered = self.recover(reopen, failures) => recovered,
                    () = refuse(&mut commands, &mut kept) => return,
                    () = stop.cancelled() => return,
                };
                kept.into_iter().for_each(|command| self.note(command));
                match recovered {
                    Ok(()) => break,
                    Err(next) => error = next,
                }
            }
            tracing::info!("the store answers again");
        }
    }

    /// What was under way may or may not have been written. Ending its session makes sure that it is not
    /// written later, and gives back its leases.
    async fn recover(&mut self, reopen: bool, failures: u32) -> Result<()> {
        self.ended.insert(std::mem::replace(&mut self.session, rand::random()));
        if self.ended.len() > 64 {
            self.ended.pop_first();
        }
        self.entries = 0;
        self.watchers.clear();
        (self.consumers, self.holders, self.finishing, self.turn, self.chores, self.cleaner) =
            Default::default();
        sleep(PAUSE_AFTER_A_FAILURE * failures.min(20)).await;
        if reopen {
            let reopened = Follower::open(&self.settings).await?;
            if reopened.store_id() != self.follower.store_id() {
                self.store_id.send_replace(reopened.store_id());
                self.desk.metrics.store_damage.inc();
                tracing::error!(
                    stream = self.settings.stream,
                    "the stream was deleted or emptied; its queue is lost"
                );
            }
            (self.desk.alias_key, self.follower) = (reopened.ledger.alias_key, reopened);
        }
        self.greet().await
    }

    async fn serve(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<Command>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (mut taken, mut fed, mut linger) = (Vec::new(), None, None);
        loop {
            let (journal, header) = (self.follower.journal.clone(), self.header(0));
            let overdue = linger.is_some_and(|until| until <= Instant::now());
            let next = tokio::select! {
                biased;
                next = self.take_turn(fed.take(), std::mem::take(&mut taken), overdue) => next?,
                never = show_life(journal, header) => match never {},
            };
            linger = (!self.turn.ops.is_empty())
                .then(|| linger.filter(|_| !overdue).unwrap_or(Instant::now() + LINGER));
            let idle = between(wall_clock(), next).min(HEARTBEAT);
            if stop.is_cancelled() {
                commands.close();
            }
            tokio::select! {
                biased;
                count = commands.recv_many(&mut taken, COMMANDS_PER_TURN) => if count == 0 {
                    self.turn.ops.push(Op::Close { session: self.session, last_heard: u64::MAX });
                    return self.commit().await;
                },
                Some(message) = self.follower.feed.next() => fed = Some(message),
                () = tokio::task::yield_now(), if idle.is_zero() => {}
                () = sleep_until(linger.unwrap_or(Instant::now() + idle)) => {}
                () = stop.cancelled() => {}
            }
        }
    }

    /// Returns when the next turn is due if nothing comes first.
    async fn take_turn(
        &mut self,
        mut fed: Option<async_nats::Message>,
        mut commands: Vec<Command>,
        overdue: bool,
    ) -> Result<i64> {
        // These must outlast a failure of this turn.
        let is_note = |command: &mut Command| matches!(command, Command::Configure(..) | Command::Share(..));
        commands.extract_if(.., is_note).for_each(|command| self.note(command));
        for _ in 0..COMMANDS_PER_TURN {
            let Some(message) = fed.take().or_else(|| self.follower.feed.next().now_or_never().flatten())
            else {
                break;
            };
            self.follower.follow(message).await?;
        }
        if self.follower.ledger.books.sessions.get(&self.session).is_none_or(|session| !session.is_open) {
            return Err(Error::GivenUp);
        }
        self.desk.now = wall_clock();
        for command in commands {
            self.obey(command).await?;
        }
        let chores_due = self.do_chores();
        self.clean().await?;
        let claims_due = self.claim();
        self.close_finished();
        let commits = self.turn.is_urgent || overdue && !self.turn.ops.is_empty();
        if commits {
            self.commit().await?;
        }
        self.tell_watchers();
        Ok(if commits { self.desk.now } else { chores_due.min(claims_due) })
    }

    pub(super) fn header(&self, number: u64) -> Header {
        let books = &self.follower.ledger.books;
        Header { store: books.store, session: self.session, number, seen: books.position, now: self.desk.now }
    }

    /// Takes a command that needs no answer from the store.
    pub(super) fn note(&mut self, command: Command) {
        match command {
            Command::Configure(config, done) => {
                self.desk.config = config;
                let _ = done.send(());
            }
            Command::Share(key, value) => {
                match &value {
                    Some(value) => self.shared.insert(key.clone(), value.clone()),
                    None => self.shared.remove(&key),
                };
                self.turn.push_urgent(Op::Set { key, value, fleeting: true });
            }
            _ => {}
        }
    }
}

/// Dropping a command tells its sender that the switch is unavailable.
async fn refuse(commands: &mut mpsc::UnboundedReceiver<Command>, kept: &mut Vec<Command>) {
    while let Some(command) = commands.recv().await {
        match command {
            Command::Configure(config, done) => {
                let _ = done.send(());
                kept.push(Command::Configure(config, tokio::sync::oneshot::channel().0));
            }
            Command::Share(..) => kept.push(command),
            _ => {}
        }
    }
}

/// Keeps the session open through a turn that takes long, such as one with a very large message.
async fn show_life(journal: Arc<Journal>, header: Header) -> Infallible {
    loop {
        sleep(HEARTBEAT).await;
        let _ =
            tokio::time::timeout(HEARTBEAT, journal.write_entry(header, Bytes::new(), Bytes::new())).await;
    }
}
