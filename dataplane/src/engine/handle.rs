//! How the rest of the switch reaches the queue.

use std::{
    ops::Range,
    pin::Pin,
    sync::{
        Arc, OnceLock, PoisonError, RwLock,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::Stream;
use tokio::sync::{broadcast, mpsc, oneshot};
use turnout_model::{Config, Explanation};
use turnout_wire::{Address, Code, Credit, Delivery, Fault, Message, Outcome, Settlement, Text};

use super::{
    Command, Cursor, Entry, Event, Filter, Page, Publish, Replayed, Sink, Snapshot, Subscribe, Trace,
    command::{Admin, Change, ConsumerId, Watcher},
    sink::Handover,
};
use crate::memory::{Charge, Unsent};

const EVENT_BACKLOG: usize = 4096;
const PAUSE_WHEN_FULL: Duration = Duration::from_millis(500);

/// A command takes its place in line when the method is called, so answers may be awaited later.
#[derive(Clone)]
pub struct Engine {
    /// Shared by its clones, so that all of them turn to another store at once.
    commands: Arc<RwLock<mpsc::UnboundedSender<Command>>>,
    pub(super) events: broadcast::Sender<Event>,
    pub unsent: Unsent,
}

async fn answer<T>(reply: oneshot::Receiver<T>) -> Result<T, Fault> {
    let cause = "the switch is stopping, is out of reach or cannot write to its store; try again";
    reply.await.map_err(|_| Fault::new(Code::Unavailable, cause))
}

impl Engine {
    /// A handle, and the commands that it will send.
    pub fn channel() -> (Self, mpsc::UnboundedReceiver<Command>) {
        let (commands, receiver) = mpsc::unbounded_channel();
        (
            Self {
                commands: Arc::new(commands.into()),
                events: broadcast::Sender::new(EVENT_BACKLOG),
                unsent: Unsent::default(),
            },
            receiver,
        )
    }

    /// The same with this handle's feed of events, for another store.
    pub fn sibling(&self) -> (Self, mpsc::UnboundedReceiver<Command>) {
        let (commands, receiver) = mpsc::unbounded_channel();
        (Self { commands: Arc::new(commands.into()), ..self.clone() }, receiver)
    }

    fn sender(&self) -> mpsc::UnboundedSender<Command> {
        self.commands.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// A handle that stays with the store that this one leads to now.
    pub fn pinned(&self) -> Self {
        Self { commands: Arc::new(self.sender().into()), ..self.clone() }
    }

    /// From now on this handle and its clones lead where `other` does.
    pub fn lead_to(&self, other: &Self) {
        let sender = other.sender();
        *self.commands.write().unwrap_or_else(PoisonError::into_inner) = sender;
    }

    /// Ends every subscription and watch.
    pub fn dismiss(&self) {
        self.send(Command::Dismiss);
    }

    pub fn announcer(&self) -> broadcast::Sender<Event> {
        self.events.clone()
    }

    pub fn send(&self, command: Command) {
        // If the engine has stopped, dropping the command tells whoever waits for it.
        let _ = self.commands.read().unwrap_or_else(PoisonError::into_inner).send(command);
    }

    /// Returns once every later command sees this config.
    pub async fn configure(&self, config: Arc<Config>) -> Result<(), Fault> {
        let (done, reply) = oneshot::channel();
        self.send(Command::Configure(config, done));
        answer(reply).await
    }

    /// An outcome for each message, once what was accepted is on disk.
    pub fn publish(&self, publish: Publish) -> impl Future<Output = Vec<Outcome>> + use<> {
        let (count, outcomes) = (publish.messages.len(), self.try_publish(publish));
        async move { outcomes.await.unwrap_or_else(|fault| vec![Outcome::Refused(fault); count]) }
    }

    /// For a publisher that can resend safely. After an error the messages may or may not be on disk.
    pub fn try_publish(&self, publish: Publish) -> impl Future<Output = Result<Vec<Outcome>, Fault>> + use<> {
        let (done, reply) = oneshot::channel();
        self.send(Command::Publish(publish, done));
        answer(reply)
    }

    /// For a source that cannot be told: waits while the store is full or failing, and the caller reads
    /// no more from the source meanwhile. Any other refusal is final, and has been counted.
    pub async fn publish_patiently(&self, mut runs: Vec<(Address, Vec<Message>)>) {
        let must_wait = |outcome| {
            matches!(outcome, Outcome::Refused(Fault { code: Code::StoreFull | Code::Unavailable, .. }))
        };
        loop {
            // All are in line before any is awaited, so they keep their order and share a commit.
            let publish = |(source, messages)| self.publish(Publish::from_transport(source, messages));
            let answers: Vec<_> = runs.iter().cloned().map(publish).collect();
            for ((_, messages), outcomes) in runs.iter_mut().zip(answers) {
                let mut outcomes = outcomes.await.into_iter();
                messages.retain(|_| outcomes.next().is_some_and(must_wait));
            }
            runs.retain(|(_, messages)| !messages.is_empty());
            if runs.is_empty() {
                return;
            }
            tokio::time::sleep(PAUSE_WHEN_FULL).await;
        }
    }

    pub fn subscribe(&self, subscribe: Subscribe) -> Subscription {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, (sink, deliveries)) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), Sink::channel(&self.unsent));
        let (refusal, taken) = (sink.refusal.clone(), self.unsent.charge(0));
        self.send(Command::Subscribe(id, subscribe, sink));
        Subscription { id, engine: self.clone(), deliveries, taken, refusal, finished: false }
    }

    /// Reaches the disk with the next commit. Receipts that are not live leases of `owner` are ignored.
    pub fn settle(&self, owner: Text, receipts: Vec<Range<u64>>, settlement: Settlement) {
        self.send(Command::Settle { owner, receipts, settlement, done: None });
    }

    /// Returns how many deliveries it settled, once they and all earlier settlements are on disk.
    pub fn settle_durably(
        &self,
        owner: Text,
        receipts: Vec<Range<u64>>,
        settlement: Settlement,
    ) -> impl Future<Output = Result<u64, Fault>> + use<> {
        let (done, reply) = oneshot::channel();
        self.send(Command::Settle { owner, receipts, settlement, done: Some(done) });
        answer(reply)
    }

    pub fn events(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    pub fn announce(&self, event: Event) {
        let _ = self.events.send(event);
    }

    fn admin<T, F: FnOnce(oneshot::Sender<T>) -> Admin>(
        &self,
        ask: F,
    ) -> impl Future<Output = Result<T, Fault>> + use<T, F> {
        let (done, reply) = oneshot::channel();
        self.send(Command::Admin(ask(done)));
        answer(reply)
    }

    pub async fn snapshot(&self) -> Result<Snapshot, Fault> {
        self.admin(Admin::Snapshot).await
    }

    /// By the switch's id or the publisher's own key.
    pub async fn trace(&self, id: String) -> Result<Option<Trace>, Fault> {
        self.admin(|done| Admin::Trace(id, done)).await
    }

    /// What would become of this message now. Nothing is queued.
    pub async fn explain(&self, source: Address, message: Message) -> Result<Explanation, Fault> {
        self.admin(|done| Admin::Explain(source, message.into(), done)).await
    }

    /// Up to `limit` deliveries, newest first. It takes many short turns, so a long search delays no message.
    pub async fn list(&self, filter: Filter, from: Option<Cursor>, limit: usize) -> Result<Page, Fault> {
        let mut page = Page { entries: Vec::new(), next: Some(from.unwrap_or(Cursor::START)) };
        while let Some(from) = page.next
            && page.entries.len() < limit
        {
            let (filter, wanted) = (filter.clone(), limit - page.entries.len());
            let step = self.admin(|done| Admin::List { filter, from, limit: wanted, done }).await?;
            page.entries.extend(step.entries);
            page.next = step.next;
        }
        Ok(page)
    }

    /// A dead letter, with its message unless that is damaged.
    pub async fn letter(&self, id: u64) -> Result<Option<(Entry, Option<Message>)>, Fault> {
        self.admin(|done| Admin::Letter(id, done)).await
    }

    /// The id of the newest dead letter, or 0.
    pub async fn newest_letter(&self) -> Result<u64, Fault> {
        self.admin(Admin::NewestLetter).await
    }

    /// A page to replay or purge in one turn, oldest first, and what is left of `ids`.
    pub async fn letters_in(
        &self,
        filter: Filter,
        ids: Range<u64>,
    ) -> Result<(Vec<Entry>, Range<u64>), Fault> {
        self.admin(|done| Admin::LettersIn(filter, ids, done)).await
    }

    /// Queues dead letters again, in the order given. Give it a page of ids at a time.
    pub async fn replay(&self, letters: Vec<u64>) -> Result<Replayed, Fault> {
        self.admin(|done| Admin::Replay(letters, done)).await
    }

    /// Deletes dead letters, and returns how many there were. Give it a page of ids at a time.
    pub async fn purge(&self, letters: Vec<u64>) -> Result<u64, Fault> {
        self.admin(|done| Admin::Purge(letters, done)).await
    }

    /// The durable values whose keys start with `prefix`. Keys under `engine/` are the engine's own.
    pub async fn state_under(&self, prefix: String) -> Result<Vec<(String, Vec<u8>)>, Fault> {
        self.admin(|done| Admin::StateUnder(prefix, done)).await
    }

    /// All the values under `prefix`, and then the changes to them if replicas share the store. It ends
    /// when subscriptions do.
    pub fn watch(&self, prefix: String) -> mpsc::UnboundedReceiver<Vec<Change>> {
        let (sink, changes) = mpsc::unbounded_channel();
        self.send(Command::Watch(Watcher { prefix, sink }));
        changes
    }

    /// Shows other replicas a value for as long as this one runs, or with `None` withdraws it.
    pub fn share(&self, key: String, value: Option<Vec<u8>>) {
        self.send(Command::Share(key, value));
    }

    /// Sets a durable value, or with `None` deletes it.
    pub fn set_state(
        &self,
        key: String,
        value: Option<Vec<u8>>,
    ) -> impl Future<Output = Result<(), Fault>> + use<> {
        self.admin(move |done| Admin::SetState(key, value, done))
    }
}

/// A stream of deliveries, as far as credit was granted. It ends if the engine stops or has to reopen
/// its store, and then all leases are void. Dropping it gives back what was not settled.
pub struct Subscription {
    id: ConsumerId,
    engine: Engine,
    deliveries: mpsc::UnboundedReceiver<Handover>,
    /// What was taken last counts as unsent until the consumer asks for more.
    taken: Charge,
    refusal: Arc<OnceLock<Fault>>,
    finished: bool,
}

impl Subscription {
    pub fn grant(&self, credit: Credit) {
        self.engine.send(Command::Grant(self.id, credit));
    }

    /// Ends the subscription, and returns the deliveries not yet taken from it. All its leases run on.
    pub async fn finish(mut self) -> Vec<Delivery> {
        self.try_finish().await.unwrap_or_default()
    }

    /// As `finish`, but fails if there is nothing because the subscription was refused.
    pub async fn try_finish(&mut self) -> Result<Vec<Delivery>, Fault> {
        self.engine.send(Command::Finish(self.id));
        let mut rest = Vec::new();
        while let Some(handover) = self.deliveries.recv().await {
            self.taken.add(handover.charge.bytes());
            rest.extend(handover.deliveries);
        }
        self.finished = true;
        self.refusal().filter(|_| rest.is_empty()).map_or(Ok(rest), Err)
    }

    /// For a consumer that counts what it has taken from here on.
    pub fn take_charge(&mut self) -> Charge {
        self.taken.take()
    }

    /// Why the stream ended, if it was refused. In a sidecar, the switch has the last word on who may receive.
    pub fn refusal(&self) -> Option<Fault> {
        self.refusal.get().cloned()
    }
}

impl Stream for Subscription {
    type Item = Vec<Delivery>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.taken.set(0);
        let Some(handover) = ready!(self.deliveries.poll_recv(context)) else { return Poll::Ready(None) };
        self.taken = handover.charge;
        Poll::Ready(Some(handover.deliveries))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if !self.finished {
            self.engine.send(Command::Unsubscribe(self.id));
        }
    }
}
