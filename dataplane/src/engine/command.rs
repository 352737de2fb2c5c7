//! What transports ask of the queue. Whatever answers these commands can stand behind an `Engine`.

use std::{ops::Range, sync::Arc, time::Duration};

use tokio::sync::{mpsc, oneshot};
use turnout_model::{Capabilities, Config, Explanation};
use turnout_wire::{Address, Credit, Message, Outcome, Settlement, Text, Uuid};

use super::{Cursor, Entry, Filter, Page, Replayed, Sink, Snapshot, Trace};
use crate::memory::Held;

pub type ConsumerId = u64;

pub enum Command {
    Configure(Arc<Config>, oneshot::Sender<()>),
    /// Answered once it is on disk, with an outcome for each message.
    Publish(Publish, oneshot::Sender<Vec<Outcome>>),
    Subscribe(ConsumerId, Subscribe, Sink),
    Grant(ConsumerId, Credit),
    /// Hands over what is ready now, then closes the consumer's channel. Its leases run on.
    Finish(ConsumerId),
    /// The consumer is gone: what it had not settled goes back.
    Unsubscribe(ConsumerId),
    /// Ends every subscription and watch, since the switch is moving to another store.
    Dismiss,
    /// `done` hears how many of the receipts were live leases of `owner`, once that is on disk.
    Settle {
        owner: Text,
        receipts: Vec<Range<u64>>,
        settlement: Settlement,
        done: Option<oneshot::Sender<u64>>,
    },
    Watch(Watcher),
    Share(String, Option<Vec<u8>>),
    Admin(Admin),
}

/// A key, and its value unless it was deleted.
pub type Change = (String, Option<Vec<u8>>);

pub struct Watcher {
    pub prefix: String,
    pub sink: mpsc::UnboundedSender<Vec<Change>>,
}

/// A question about the queue, or a repair. It is answered once what it saw and did is on disk.
pub enum Admin {
    Snapshot(oneshot::Sender<Snapshot>),
    Trace(String, oneshot::Sender<Option<Trace>>),
    /// One step of a listing, which may find fewer than `limit` though there are more.
    List {
        filter: Filter,
        from: Cursor,
        limit: usize,
        done: oneshot::Sender<Page>,
    },
    Letter(u64, oneshot::Sender<Option<(Entry, Option<Message>)>>),
    NewestLetter(oneshot::Sender<u64>),
    LettersIn(Filter, Range<u64>, oneshot::Sender<(Vec<Entry>, Range<u64>)>),
    Explain(Address, Box<Message>, oneshot::Sender<Explanation>),
    Replay(Vec<u64>, oneshot::Sender<Replayed>),
    Purge(Vec<u64>, oneshot::Sender<u64>),
    StateUnder(String, oneshot::Sender<Vec<(String, Vec<u8>)>>),
    SetState(String, Option<Vec<u8>>, oneshot::Sender<()>),
}

/// Messages from one source. The caller has checked that the publisher may act as that source.
#[derive(Debug, Clone)]
pub struct Publish {
    pub source: Address,
    pub messages: Vec<Message>,
    /// The SwitchSecret that sender limits follow. Without one they follow each message's sender.
    pub client: Option<Text>,
    /// If not, a full queue gives a dead letter, and an attachment that does not fit gives a note.
    pub can_be_told: bool,
    /// The one EDRI mailbox that these are for. Otherwise Routes choose the destinations.
    /// For a mailbox, a refusal that may pass holds for all later messages of the publish too.
    pub mailbox: Option<Address>,
    pub producer: Option<Producer>,
    #[allow(dead_code, reason = "it is held, and never read")]
    pub memory: Option<Arc<Held>>,
}

impl Publish {
    pub fn from_client(client: Text, source: Address, messages: Vec<Message>) -> Self {
        Self { client: Some(client), can_be_told: true, ..Self::from_transport(source, messages) }
    }

    pub fn from_transport(source: Address, messages: Vec<Message>) -> Self {
        Self {
            source,
            messages,
            client: None,
            can_be_told: false,
            mailbox: None,
            producer: None,
            memory: None,
        }
    }
}

/// Makes a resend harmless: a batch that was answered before gets the same answer, and is not stored again.
#[derive(Debug, Clone, Copy)]
pub struct Producer {
    pub id: Uuid,
    /// Counts up from one batch to the next.
    pub batch: u64,
    /// The producer has heard the answers to all batches before this one.
    pub oldest_unanswered: u64,
}

#[derive(Debug, Clone)]
pub enum Selector {
    Destination(Address),
    /// Every endpoint of a transport.
    Protocol(Text),
}

/// The caller has checked that the receiver may act as what it selects.
#[derive(Clone)]
pub struct Subscribe {
    pub selector: Selector,
    /// Who may settle the deliveries: a SwitchSecret's name, or `transport:` and a transport's name.
    pub owner: Text,
    /// When it ends the attempt has failed, and the delivery comes back at once. `None` never ends.
    pub lease: Option<Duration>,
    pub capabilities: Capabilities,
    pub credit: Credit,
}
