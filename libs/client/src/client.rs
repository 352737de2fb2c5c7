use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use turnout_wire::{
    Address, Message, Outcome, Uuid,
    link::{Load, Publish, Welcome},
};

use crate::{
    Authority, Error, Flow, Options, Subscription,
    driver::Driver,
    inbox::Inbox,
    net::Connection,
    outbox::{Caller, Parcel, extend},
    session::Command,
};

#[derive(Debug, Clone)]
pub enum Status {
    /// With the reason why the last connection or attempt failed.
    Connecting(Option<Error>),
    Connected,
    /// For good: `Ok` after a clean close.
    Closed(Result<(), Error>),
}

/// What the handles and the driver both see.
pub(crate) struct Shared {
    pub options: watch::Sender<Options>,
    pub status: watch::Sender<Status>,
    pub welcome: watch::Sender<Option<Welcome>>,
    pub window: Arc<Semaphore>,
    window_size: u32,
    next_subscription: AtomicU32,
}

impl Shared {
    /// Why the driver dropped a request.
    pub fn failure(&self) -> Error {
        match &*self.status.borrow() {
            Status::Closed(Err(error)) => error.clone(),
            _ => Error::Closed,
        }
    }
}

/// A connection to a switch, which mends itself. Clones share it, and dropping the last one, with
/// its subscriptions and batches, closes it in the background.
#[derive(Clone)]
pub struct Client {
    pub(crate) shared: Arc<Shared>,
    commands: mpsc::UnboundedSender<Command>,
}

impl Client {
    /// Fails if the first attempt does, so that a mistake shows at once.
    pub async fn connect(options: Options) -> Result<Self, Error> {
        let producer = Uuid::from_bytes(rand::random());
        let opened = options.open(producer).await?;
        Ok(Self::spawn(options, producer, Some(opened)))
    }

    /// Connects in the background, with the same patience as after a loss.
    pub fn start(options: Options) -> Self {
        Self::spawn(options, Uuid::from_bytes(rand::random()), None)
    }

    /// As [`Client::start`], to stand in for another producer. Publish with [`Client::relay`] only.
    pub fn start_as(options: Options, producer: Uuid) -> Self {
        Self::spawn(options, producer, None)
    }

    fn spawn(options: Options, producer: Uuid, opened: Option<(Connection, Welcome)>) -> Self {
        let window_size = options.window.max(1);
        let shared = Arc::new(Shared {
            options: watch::Sender::new(options),
            status: watch::Sender::new(if opened.is_some() {
                Status::Connected
            } else {
                Status::Connecting(None)
            }),
            welcome: watch::Sender::default(),
            window: Arc::new(Semaphore::new(window_size as usize)),
            window_size,
            next_subscription: AtomicU32::new(0),
        });
        let (commands, receiver) = mpsc::unbounded_channel();
        tokio::spawn(Driver::new(shared.clone(), producer, receiver).run(opened));
        Self { shared, commands }
    }

    /// Waits for room in the window and queues the message, then returns the future of its outcome.
    /// Messages go out in the order they were queued, whether or not that future is awaited.
    pub async fn publish(
        &self,
        source: &Address,
        message: Message,
    ) -> Result<impl Future<Output = Result<Outcome, Error>> + Send + use<>, Error> {
        let load = Load::of(&message);
        let (answer, shared) = (self.queue(source, vec![message], load, None).await?, self.shared.clone());
        Ok(async move {
            answer.await.ok().and_then(|mut outcomes| outcomes.pop()).ok_or_else(|| shared.failure())
        })
    }

    /// As [`Client::publish`], at less cost for each message. The outcomes are in the same order.
    pub async fn publish_all(
        &self,
        source: &Address,
        messages: Vec<Message>,
    ) -> Result<impl Future<Output = Result<Vec<Outcome>, Error>> + Send + use<>, Error> {
        // One that is past the fixed limits weighs a whole frame, so it comes alone to be refused.
        let weigh = |message: &Message| match message.check(usize::MAX) {
            Ok(()) => Load::of(message),
            Err(_) => Load::of(message) + Load { bytes: Load::BATCH_BYTES, ..Load::default() },
        };
        let (mut answers, shared) = (Vec::new(), self.shared.clone());
        for (messages, load) in Load::split(messages, weigh) {
            answers.push(self.queue(source, messages, load, None).await?);
        }
        Ok(async move {
            let mut outcomes = Vec::new();
            for answer in answers {
                extend(&mut outcomes, answer.await.map_err(|_| shared.failure())?);
            }
            Ok(outcomes)
        })
    }

    /// Passes on a batch under the numbers that its producer gave it, so that the switch knows a resend
    /// of it whichever way it comes.
    pub async fn relay(
        &self,
        batch: Publish,
    ) -> Result<impl Future<Output = Result<Vec<Outcome>, Error>> + Send + use<>, Error> {
        let Publish { seq, oldest_unanswered, source, messages } = batch;
        let (load, shared) = (Load::of_all(&messages), self.shared.clone());
        let answer = self.queue(&source, messages, load, Some((seq, oldest_unanswered))).await?;
        Ok(async move { answer.await.map_err(|_| shared.failure()) })
    }

    async fn queue(
        &self,
        source: &Address,
        messages: Vec<Message>,
        load: Load,
        numbers: Option<(u64, u64)>,
    ) -> Result<oneshot::Receiver<Vec<Outcome>>, Error> {
        let memory = load.bytes + load.messages * size_of::<Message>();
        let room = self
            .shared
            .window
            .clone()
            .acquire_many_owned(memory.min(self.shared.window_size as usize) as u32);
        let (answer, outcomes) = oneshot::channel();
        let caller = Caller { answer, _window: room.await.map_err(|_| self.shared.failure())? };
        self.send(Command::Publish(Parcel { source: source.clone(), messages, load, numbers, caller }));
        Ok(outcomes)
    }

    /// Receives for `destination`, here and on every later connection. A delivery that is not settled
    /// within `lease` of leaving the switch counts as a failed attempt.
    pub async fn subscribe(
        &self,
        destination: Address,
        lease: Duration,
        flow: Flow,
    ) -> Result<Subscription, Error> {
        let id = self.shared.next_subscription.fetch_add(1, Ordering::Relaxed);
        let (mut inbox, (subscribing, subscribed)) =
            (Inbox::new(id, destination, lease, flow), oneshot::channel());
        inbox.subscribing = Some(subscribing);
        self.send(Command::Subscribe(id, inbox.into()));
        // Made first, so that it unsubscribes if this call is cancelled.
        let subscription = Subscription::new(self.clone(), id);
        subscribed.await.map_err(|_| self.shared.failure())?.map_err(Error::Refused)?;
        Ok(subscription)
    }

    /// Takes effect at the next connection. The switch ends this one when its key is withdrawn.
    pub fn set_key(&self, key: Bytes) {
        self.shared.options.send_modify(|options| options.key = Some(key));
    }

    /// Takes effect at the next connection.
    pub fn set_authority(&self, authority: Authority) {
        self.shared.options.send_modify(|options| options.authority = Some(authority));
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.shared.status.subscribe()
    }

    /// The limits that the switch last announced.
    pub fn welcome(&self) -> watch::Receiver<Option<Welcome>> {
        self.shared.welcome.subscribe()
    }

    /// Ends every subscription, and waits for all outcomes and for settlements to reach the disk.
    pub async fn close(&self) -> Result<(), Error> {
        self.shared.window.close();
        self.send(Command::Close);
        match self.status().wait_for(|status| matches!(status, Status::Closed(_))).await.as_deref() {
            Ok(Status::Closed(result)) => result.clone(),
            _ => Err(Error::Closed),
        }
    }

    /// If the driver has ended, the command is dropped and whoever waits on it finds out.
    pub(crate) fn send(&self, command: Command) {
        self.commands.send(command).ok();
    }
}
