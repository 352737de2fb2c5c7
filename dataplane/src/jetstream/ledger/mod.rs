//! The queue as the journal has it up to one position. It does no I/O and knows no config, clock or
//! chance, so all replicas that have read as far hold the same.

mod books;
mod deliveries;
mod leases;
mod letters;
mod publish;
mod space;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc};

pub use books::{Books, Open, Stored};
use books::{Lease, Session, Value};
pub use deliveries::Index;
pub use space::BOOKKEEPING_BYTES;
use turnout_wire::{Code, Fault, Outcome, Uuid};

use super::entry::{Extent, Header, Op, Opened, Position, SessionId, decode, encode};
use crate::{
    engine::{
        dedup::{Dedup, Scope, Seen},
        desk::Verdict,
        history::{History, Note},
        ids::{Secrets, Stamp},
    },
    store::{LaneKey, Millis},
};

/// What came of one op.
#[derive(Debug)]
pub enum Applied {
    Done,
    /// Each message's outcome, with its verdicts if it was stored.
    Published(Vec<(Outcome, Vec<Verdict>)>),
    /// The batch was a resend.
    Repeated(Vec<Outcome>),
    Leased(std::ops::Range<u64>),
    Count(u64),
    Kept(u64, Fault),
    Trimmed,
}

/// What the replica that wrote the entry counts and announces.
#[derive(Debug)]
pub enum News {
    Queued(Arc<LaneKey>),
    Delivered { id: Uuid, lane: Arc<LaneKey>, queued: Millis },
    Retried { id: Uuid, lane: Arc<LaneKey> },
    Ended { id: Uuid, lane: Arc<LaneKey>, fault: Fault },
    MailboxExpired,
    Evicted(&'static str),
}

#[derive(Debug)]
pub struct Effects {
    pub applied: Vec<Applied>,
    pub news: Vec<News>,
}

pub struct Ledger {
    pub books: Books,
    pub dedup: Dedup,
    pub index: Index,
    pub stamp: Stamp,
    pub alias_key: [u8; 32],
    /// Since this ledger was loaded.
    pub history: History,
    /// The keys of values that have changed, for the replica to take.
    pub changed: BTreeSet<String>,
    /// That of the entry being applied.
    now: Millis,
    news: Vec<News>,
}

impl Ledger {
    pub fn fresh(position: Position) -> Self {
        Self::of(Books::new(position))
    }

    fn of(mut books: Books) -> Self {
        let secrets =
            Secrets::from_bytes(std::array::from_fn(|index| books.secrets.get(index).copied().unwrap_or(0)));
        let (open, leases, letters) = (
            std::mem::take(&mut books.open),
            std::mem::take(&mut books.leases),
            std::mem::take(&mut books.letters),
        );
        let mut ledger = Self {
            index: Index::of(&books),
            books,
            dedup: Dedup::new(&secrets),
            stamp: Stamp::new(&secrets),
            alias_key: secrets.alias_key,
            history: History::default(),
            changed: BTreeSet::new(),
            now: 0,
            news: Vec::new(),
        };
        open.into_iter().for_each(|(place, open)| ledger.insert_open(place, open));
        leases.into_iter().for_each(|(receipt, lease)| ledger.insert_lease(receipt, lease));
        letters.into_values().for_each(|letter| ledger.insert_letter(letter));
        ledger
    }

    pub fn save(&self) -> Vec<u8> {
        encode(&(&self.books, Vec::from_iter(self.dedup.entries())))
    }

    pub fn restore(saved: &[u8]) -> Option<Self> {
        let (books, keys): (Books, Vec<(Scope, Seen)>) = decode(saved)?;
        let mut ledger = Self::of(books);
        keys.into_iter().for_each(|(scope, seen)| _ = ledger.dedup.record(scope, seen, 0));
        Some(ledger)
    }

    pub fn checkpoint_header(&self) -> Header {
        Header { store: self.books.store, seen: self.books.position, ..Header::default() }
    }

    /// Whether it is the next entry of a session that is open, or the first of a new one.
    pub fn is_new(&self, header: &Header) -> bool {
        match self.books.sessions.get(&header.session) {
            Some(session) => session.is_open && header.number == session.number + 1,
            None => header.number == 1,
        }
    }

    /// `None` if the entry is a repeat, a sign of life, or from a session that has ended.
    pub fn apply(&mut self, at: Position, entry: &Opened, ops: Vec<Op>) -> Option<Effects> {
        let Opened { header, cargo, .. } = entry;
        self.books.position = at;
        if !self.is_new(header) {
            self.books.sessions.entry(header.session).and_modify(|session| session.last_heard = at);
            return None;
        }
        self.now = header.now;
        let session = self.books.sessions.entry(header.session).or_default();
        let receivers = std::mem::take(&mut session.receivers);
        *session = Session {
            is_open: true,
            number: header.number,
            seen: header.seen,
            last_heard: at,
            now: header.now,
            receivers,
        };
        self.count_entry(entry);
        let applied = ops.into_iter().map(|op| self.obey(header.session, op, cargo)).collect();
        Some(Effects { applied, news: std::mem::take(&mut self.news) })
    }

    fn obey(&mut self, session: SessionId, op: Op, cargo: &[Extent]) -> Applied {
        match op {
            Op::Publish(batch) => return self.publish_once(batch, cargo),
            Op::Claim(claim) => return Applied::Leased(self.claim(session, &claim)),
            Op::Settle { owner, receipts, end } => {
                return Applied::Count(self.settle(owner.as_deref(), &receipts, &end));
            }
            Op::Replay { letter, quota, verdict } => return self.replay(letter, quota, verdict),
            Op::Purge(ids) => {
                return Applied::Count(ids.into_iter().filter_map(|id| self.delete_letter(id)).count() as u64);
            }
            Op::Trim { after } => return self.trim(after),
            Op::Altered { seq, lane, changes, echo } => {
                self.books
                    .lanes
                    .get(&lane)
                    .inspect(|key| self.history.note(key, seq..seq + 1, Note::Altered(changes)));
                let received = self.books.messages.get(&seq).map_or(self.now, |message| message.received);
                echo.inspect(|&(key, expires)| {
                    self.remember(Scope::Echo, Seen { key, seq, received, expires })
                });
            }
            Op::Leave { consumer, run_on } => self.leave(session, consumer..=consumer, run_on),
            Op::Receivers(receivers) => {
                self.books
                    .sessions
                    .entry(session)
                    .and_modify(|session| session.receivers = receivers.into_iter().collect());
            }
            Op::Close { session, last_heard } => self.close(session, last_heard),
            Op::Expire => self.expire(),
            Op::Orphan(lane) => self.orphan(lane),
            Op::ForgetLetters { ended_by } => self.forget_letters(ended_by),
            Op::Shed => self.shed(),
            Op::Set { key, value, fleeting } => self.set(key, value, fleeting.then_some(session)),
            Op::Move(content, range) => self.relocate(content, super::entry::locate(cargo, &range)),
        }
        Applied::Done
    }

    fn remember(&mut self, scope: Scope, seen: Seen) {
        if self.dedup.record(scope, seen, self.now) {
            self.news.push(News::Evicted("duplicate_keys"));
        }
    }

    fn set(&mut self, key: String, value: Option<Vec<u8>>, session: Option<SessionId>) {
        match value {
            Some(bytes) => drop(self.books.values.insert(key.clone(), Value { bytes, session })),
            // Another session may have taken over a fleeting value, which is then not this one's to delete.
            None if self.books.values.get(&key).is_some_and(|value| value.session == session) => {
                self.books.values.remove(&key);
            }
            None => return,
        }
        self.changed.insert(key);
    }

    fn close(&mut self, id: SessionId, last_heard: Position) {
        // Even one that was never heard of, so that a first entry which is still on its way does nothing.
        let session = self.books.sessions.entry(id).or_default();
        if session.last_heard > last_heard {
            return;
        }
        *session = Session { now: self.now, ..Session::default() };
        self.leave(id, 0..=u64::MAX, false);
        let fleeting = self.books.values.extract_if(.., |_, value| value.session == Some(id));
        self.changed.extend(fleeting.map(|(key, _)| key));
    }

    pub fn open_sessions(&self) -> impl Iterator<Item = (SessionId, &Session)> {
        self.books.sessions.iter().filter(|(_, session)| session.is_open).map(|(id, session)| (*id, session))
    }

    /// The delivery under a receipt.
    pub fn leased(&self, receipt: u64) -> Option<(&Lease, &Open, &Arc<LaneKey>)> {
        let lease = self.books.leases.get(&receipt)?;
        Some((lease, self.books.open.get(&lease.place)?, self.books.lanes.get(&lease.place.1)?))
    }
}

fn may_be_shed(code: Code) -> bool {
    matches!(code, Code::QueueFull | Code::TtlExpired)
}
