//! Keeping a ledger in step with the journal.

use std::{pin::pin, sync::Arc, time::Duration};

use async_nats::{
    Subscriber,
    header::{NATS_LAST_SEQUENCE, NATS_SEQUENCE},
};
use futures_util::{StreamExt, TryStreamExt};
use tokio::task::block_in_place;
use turnout_model::JetStream;
use turnout_wire::Bytes;

use super::{
    Error, Result,
    entry::{Envelope, Header, Op, Opened, Position, decode, encode},
    journal::Journal,
    ledger::{Effects, Ledger},
};

/// The feed brings an entry about when its acknowledgement comes, or not at all.
const WAIT_FOR_THE_FEED: Duration = Duration::from_millis(100);
/// Another replica may replace a checkpoint while it is being read.
const TRIES_TO_LOAD: usize = 3;

pub struct Follower {
    pub(super) journal: Arc<Journal>,
    pub(super) feed: Subscriber,
    pub(super) ledger: Ledger,
    /// The entry that is being written, and what came of it once it has been read back.
    awaited: (Header, Option<Effects>),
    /// How many messages on the entries' subject were no entries.
    pub(super) strays: u64,
}

impl Follower {
    /// Connects, and reads the queue as it stands.
    pub async fn open(settings: &JetStream) -> Result<Self> {
        let (journal, feed) = Journal::open(settings).await?;
        let mut follower =
            Self { ledger: load(&journal).await?, journal, feed, awaited: Default::default(), strays: 0 };
        let end = follower.journal.end_at_opening();
        for _ in 1..TRIES_TO_LOAD {
            match follower.read_through(end).await {
                Err(Error::Gone(_)) => follower.ledger = load(&follower.journal).await?,
                read => return read.map(|()| follower),
            }
        }
        follower.read_through(end).await.map(|()| follower)
    }

    /// Names the queue, by whichever URLs it is reached.
    pub fn store_id(&self) -> u64 {
        self.ledger.books.store
    }

    /// Appends an entry, and reads up to it. So the ledger then has all that any replica had acknowledged.
    pub(super) async fn commit(&mut self, header: Header, ops: &[Op], cargo: Bytes) -> Result<Effects> {
        self.awaited = (header, None);
        let ops = if ops.is_empty() { Bytes::new() } else { encode(&ops).into() };
        let at = self.journal.write_entry(header, ops, cargo).await?;
        if at <= self.ledger.books.position {
            return Err(Error::Gone(self.ledger.books.position));
        }
        while self.ledger.books.position < at && self.awaited.1.is_none() {
            match tokio::time::timeout(WAIT_FOR_THE_FEED, self.feed.next()).await {
                Ok(Some(message)) => self.follow(message).await?,
                _ => {
                    self.read_through(at).await?;
                    break;
                }
            }
        }
        self.awaited.1.take().ok_or(Error::GivenUp)
    }

    /// Takes a message of the feed, and first any entries that the feed has missed.
    pub(super) async fn follow(&mut self, message: async_nats::Message) -> Result<()> {
        let number = |name| message.headers.as_ref()?.get_last(name)?.as_str().parse::<Position>().ok();
        let position = self.ledger.books.position;
        let Some(at) = number(NATS_SEQUENCE).filter(|at| *at > position) else { return Ok(()) };
        if number(NATS_LAST_SEQUENCE) != Some(position) {
            tracing::debug!(from = position, to = at, "reading entries that the feed missed");
            self.read_through(at - 1).await?;
        }
        self.take(at, message.payload).await
    }

    async fn read_through(&mut self, end: Position) -> Result<()> {
        let mut entries = pin!(self.journal.clone().entries(self.ledger.books.position + 1..=end));
        while let Some((at, payload)) = entries.try_next().await? {
            self.take(at, payload).await?;
        }
        Ok(())
    }

    async fn take(&mut self, at: Position, payload: Bytes) -> Result<()> {
        let opened = Envelope::open(at, &payload)?;
        self.journal.remember(at, payload);
        let entry = match opened {
            Some(opened) if opened.header.store == self.store_id() => {
                // The parts of a repeat may have been purged, and it changes nothing anyway.
                let is_new = self.ledger.is_new(&opened.header);
                let ops = if is_new { self.journal.read(&opened.ops).await? } else { Bytes::new() };
                let ops = if ops.is_empty() { Some(Vec::new()) } else { decode::<Vec<Op>>(&ops) };
                ops.map(|ops| (opened, ops))
            }
            // The stream was made anew, and either its writer or we have yet to notice.
            Some(_)
                if checkpoint(&self.journal)
                    .await?
                    .is_none_or(|(_, new)| new.header.store != self.store_id()) =>
            {
                return Err(Error::Gone(self.ledger.books.position));
            }
            _ => None,
        };
        let Some((opened, ops)) = entry else {
            self.strays += 1;
            self.ledger.books.position = at;
            return Ok(());
        };
        let (effects, (awaited, slot)) = (self.ledger.apply(at, &opened, ops), &mut self.awaited);
        if (opened.header.session, opened.header.number) == (awaited.session, awaited.number)
            && effects.is_some()
        {
            *slot = effects;
        }
        Ok(())
    }
}

/// The latest checkpoint, whose `seen` is the last entry that it includes.
pub(super) async fn checkpoint(journal: &Journal) -> Result<Option<(Position, Opened)>> {
    let Some((at, payload)) = journal.latest_checkpoint().await? else { return Ok(None) };
    let opened = Envelope::open(at, &payload)?.ok_or_else(|| damaged(at))?;
    journal.remember(at, payload);
    Ok(Some((at, opened)))
}

fn damaged(at: Position) -> Error {
    Error::Unusable(format!(
        "the checkpoint in message {at} of the stream cannot be read: restore the stream from a backup"
    ))
}

/// The first checkpoint makes the store, with the keys that all replicas share.
async fn load(journal: &Journal) -> Result<Ledger> {
    let mut failure = Error::Gone(0);
    for _ in 0..TRIES_TO_LOAD {
        let Some((at, Opened { ops: books, .. })) = checkpoint(journal).await? else {
            let fresh = Ledger::fresh(journal.end_at_opening());
            journal.write_checkpoint(fresh.checkpoint_header(), fresh.save().into(), 0).await?;
            continue;
        };
        match journal.read(&books).await {
            Ok(books) => return block_in_place(|| Ledger::restore(&books)).ok_or_else(|| damaged(at)),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
