//! Drives a core turn by turn, as the worker would.

use std::{sync::Arc, time::Duration};

use tempfile::TempDir;
use tokio::sync::{broadcast, mpsc, oneshot};
use turnout_model::{Capabilities, Config, compile, load};
use turnout_wire::{Code, Credit, Delivery, Message, Outcome, Priority, Settlement};

use crate::{
    engine::{
        Command, Cursor, Entry, Filter, Publish, Selector, Sink, State, Subscribe, core::Core, sink::Handover,
    },
    memory::Unsent,
    metrics::Metrics,
    store::{DataDir, Millis},
};

pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;

/// The first few seeds, unless `TURNOUT_TEST_SEEDS=FROM..TO` asks for others. A failure shows the last.
pub fn seeds(usual: u64) -> impl Iterator<Item = u64> {
    let range = std::env::var("TURNOUT_TEST_SEEDS").unwrap_or(format!("0..{usual}"));
    let (from, to) = range.split_once("..").unwrap();
    (from.parse().unwrap()..to.parse().unwrap()).inspect(|seed| println!("seed {seed}"))
}

pub fn config(manifests: &str, previous: Option<&Config>) -> Arc<Config> {
    compile(&load(&[("test".to_owned(), manifests.into())]).unwrap(), previous).into()
}

/// One YAML document; `spec` is in flow style, without its braces.
pub fn manifest(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: turnout.dev/v1alpha1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n"
    )
}

pub fn route(name: &str, source: &str, destinations: &str, more: &str) -> String {
    manifest("Route", name, &format!("sources: [{source}], destinations: [{destinations}], {more}"))
}

/// `app:in` to `app:out`.
pub fn plain(more: &str) -> String {
    route("main", "app:in", "app:out", more)
}

pub fn switch(spec: &str) -> String {
    manifest("Switch", "default", spec)
}

pub fn text(body: impl ToString) -> Message {
    Message::new(body.to_string())
}

pub fn urgent(body: impl ToString, priority: Priority) -> Message {
    Message { priority, ..text(body) }
}

pub fn bodies(deliveries: &[Delivery]) -> Vec<String> {
    deliveries.iter().map(|delivery| String::from_utf8_lossy(&delivery.message.body).into_owned()).collect()
}

pub fn failed(detail: &str) -> Settlement {
    Settlement::Failed { detail: detail.into(), after: Duration::ZERO }
}

pub fn refusal(outcome: &Outcome) -> Option<Code> {
    if let Outcome::Refused(fault) = outcome { Some(fault.code) } else { None }
}

pub struct Receiver {
    pub id: u64,
    deliveries: mpsc::UnboundedReceiver<Handover>,
}

impl Receiver {
    pub fn drain(&mut self) -> Vec<Delivery> {
        std::iter::from_fn(|| self.deliveries.try_recv().ok())
            .flat_map(|handover| handover.deliveries)
            .collect()
    }
}

pub struct Rig {
    core: Option<Core>,
    config: Option<Arc<Config>>,
    pub now: Millis,
    pub metrics: Arc<Metrics>,
    pub unsent: Unsent,
    receivers: u64,
    lock: DataDir,
    pub dir: TempDir,
}

impl Rig {
    pub fn new(manifests: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let (lock, metrics) = (DataDir::lock(dir.path()).unwrap(), Arc::new(Metrics::new()));
        let mut rig = Self {
            core: None,
            config: None,
            now: 1_800_000_000_000,
            metrics,
            unsent: Unsent::default(),
            receivers: 0,
            lock,
            dir,
        };
        rig.crash();
        rig.configure(manifests);
        assert_eq!(rig.core().desk.config.problems(), []);
        rig
    }

    pub fn core(&mut self) -> &mut Core {
        self.core.as_mut().unwrap()
    }

    pub fn configure(&mut self, manifests: &str) {
        let config = config(manifests, self.config.as_deref());
        self.config = Some(config.clone());
        self.send(Command::Configure(config, oneshot::channel().0));
    }

    /// Loses all that was not committed, and starts again.
    pub fn crash(&mut self) {
        self.crash_and(|_| ());
    }

    /// The same, with a look at the closed database in between.
    pub fn crash_and<T>(&mut self, look: impl FnOnce(&rusqlite::Connection) -> T) -> Option<T> {
        let was_running = self.core.take().is_some();
        let seen =
            was_running.then(|| look(&rusqlite::Connection::open(self.dir.path().join("queue.db")).unwrap()));
        let mut core =
            Core::load(self.lock.open().unwrap(), self.now, self.metrics.clone(), broadcast::Sender::new(64))
                .unwrap();
        self.config.iter().for_each(|config| core.configure(config.clone()));
        self.core = Some(core);
        self.advance(0);
        seen
    }

    /// The one number that `sql` selects, after a commit and a restart.
    pub fn query(&mut self, sql: &str) -> i64 {
        self.core().commit().unwrap();
        self.crash_and(|db| db.query_row(sql, [], |row| row.get(0)).unwrap()).unwrap()
    }

    pub fn send(&mut self, command: Command) {
        let now = self.now;
        self.core().turn(now, [command]).unwrap();
        self.advance(0);
    }

    /// Lets time pass, taking only the turns that the core asks for.
    pub fn advance(&mut self, by: Millis) {
        let until = self.now + by;
        while let Some(at) = self.core().next_turn().filter(|at| *at <= until) {
            self.now = self.now.max(at);
            let now = self.now;
            self.core().turn(now, []).unwrap();
        }
        self.now = until;
    }

    /// Sets the clock, forward or back, with no turn in between.
    pub fn jump(&mut self, by: Millis) {
        self.now += by;
        let now = self.now;
        self.core().turn(now, []).unwrap();
        self.advance(0);
    }

    pub fn submit(&mut self, publish: Publish) -> Vec<Outcome> {
        let (done, mut outcomes) = oneshot::channel();
        self.send(Command::Publish(publish, done));
        outcomes.try_recv().unwrap()
    }

    pub fn publish_all(&mut self, source: &str, messages: impl IntoIterator<Item = Message>) -> Vec<Outcome> {
        self.submit(Publish::from_client("client".into(), source.parse().unwrap(), Vec::from_iter(messages)))
    }

    pub fn publish(&mut self, source: &str, message: Message) -> Outcome {
        self.publish_all(source, [message]).remove(0)
    }

    /// `selector` is an address, or a protocol.
    pub fn subscribe(&mut self, selector: &str, messages: u32, lease: Option<Duration>) -> Receiver {
        let selector =
            selector.parse().map_or_else(|_| Selector::Protocol(selector.into()), Selector::Destination);
        let (credit, capabilities) = (Credit { messages, bytes: u64::MAX }, Capabilities::default());
        let (sink, deliveries) = Sink::channel(&self.unsent);
        self.receivers += 1;
        self.send(Command::Subscribe(
            self.receivers,
            Subscribe { selector, owner: "client".into(), lease, capabilities, credit },
            sink,
        ));
        Receiver { id: self.receivers, deliveries }
    }

    /// Leases what is ready, up to `messages`, with no time limit.
    pub fn take(&mut self, destination: &str, messages: u32) -> Vec<Delivery> {
        let mut receiver = self.subscribe(destination, messages, None);
        self.send(Command::Finish(receiver.id));
        receiver.drain()
    }

    /// Takes and acknowledges until nothing is ready.
    pub fn consume(&mut self, destination: &str) -> Vec<Delivery> {
        let mut all = Vec::new();
        while let taken @ [_, ..] = self.take(destination, 10_000).as_slice() {
            self.settle(taken, Settlement::Delivered);
            all.extend_from_slice(taken);
        }
        all
    }

    pub fn settle_as(&mut self, owner: &str, deliveries: &[Delivery], settlement: Settlement) -> u64 {
        let receipts = deliveries.iter().map(|delivery| delivery.receipt..delivery.receipt + 1).collect();
        let (done, mut settled) = oneshot::channel();
        self.send(Command::Settle { owner: owner.into(), receipts, settlement, done: Some(done) });
        settled.try_recv().unwrap()
    }

    pub fn settle(&mut self, deliveries: &[Delivery], settlement: Settlement) {
        assert_eq!(self.settle_as("client", deliveries, settlement), deliveries.len() as u64);
    }

    /// Works on the core as an admin request would.
    pub fn admin<T>(&mut self, work: impl FnOnce(&mut Core) -> crate::store::Result<T>) -> T {
        self.jump(0);
        self.core().save().unwrap();
        let result = work(self.core()).unwrap();
        self.core().commit().unwrap();
        self.advance(0);
        result
    }

    /// Oldest first, read in small pages.
    pub fn list(&mut self, state: Option<State>) -> Vec<Entry> {
        let (filter, mut entries, mut next) =
            (Filter { state, ..Filter::default() }, Vec::new(), Some(Cursor::START));
        while let Some(from) = next {
            let page = self.admin(|core| core.list(&filter, from, 97));
            entries.extend(page.entries);
            next = page.next;
        }
        entries.reverse();
        entries
    }

    pub fn reasons(&mut self) -> Vec<Code> {
        self.list(None).into_iter().filter_map(|entry| entry.reason).collect()
    }

    pub fn letter_ids(&mut self) -> Vec<u64> {
        self.list(None).into_iter().filter_map(|entry| entry.letter).collect()
    }

    pub fn depth(&mut self) -> u64 {
        self.core().lanes.depth
    }
}
