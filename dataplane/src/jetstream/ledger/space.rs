//! How much of the stream is still needed, and how much room that leaves.
//!
//! The stream is only ever cut from its start. It may grow to twice what is live before old content is
//! copied forward, and copying takes room too, so a third of its size is what the queue may fill.

use super::{Applied, Ledger, News};
use crate::{
    engine::producers::{ANSWERS_KEPT_FOR, MAX_PRODUCER_ANSWERS},
    jetstream::entry::{Content, Extent, Opened, Position, length_of},
    store::{Millis, Seq, Space},
};

/// What each delivery, letter and entry counts for besides its content. Through the stream's size, this
/// bounds the memory of a ledger, and how many entries follow a checkpoint.
pub const BOOKKEEPING_BYTES: u64 = 4096;
const SHORTEST_ROUND_BYTES: u64 = 16 << 20;
/// Longer than any entry of a session that has ended can be on its way.
const SESSIONS_KEPT_FOR: Millis = 3_600_000;

/// What the cleaner has to do.
pub struct Outlook {
    pub last_round: Position,
    /// How much is written between two rounds.
    pub round_bytes: u64,
    /// Copies are written before the cut that frees their originals, and must not fill the stream.
    pub room_to_move: u64,
    pub is_due: bool,
    /// Old content keeps too much of the stream from being cut off.
    pub sprawls: bool,
}

impl Ledger {
    /// One op may describe a whole batch, and be far longer than its cargo.
    pub(super) fn count_entry(&mut self, entry: &Opened) {
        self.books.written += BOOKKEEPING_BYTES + length_of(&entry.ops) + length_of(&entry.cargo);
    }

    fn live_bytes(&self) -> u64 {
        let deliveries = (self.books.open.len() + self.books.letters.len()) as u64;
        self.index.record_bytes + self.index.attachment_bytes + deliveries * BOOKKEEPING_BYTES
    }

    fn stream_bytes(&self) -> u64 {
        self.books.written - self.books.rounds.front().map_or(0, |(_, written)| *written)
    }

    fn checkpoint_bytes(&self) -> u64 {
        let books = &self.books;
        let rows = books.messages.len()
            + books.open.len()
            + books.letters.len()
            + books.answers.len()
            + books.values.len();
        64 * rows as u64 + 40 * self.dedup.len() as u64
    }

    /// `size` is the stream's. Its last eighth is kept for settling and cleaning.
    pub fn space(&self, size: u64) -> Space {
        let (capacity, live) = (size / 3, self.live_bytes());
        let free = capacity.saturating_sub(live).min((size - size / 8).saturating_sub(self.stream_bytes()));
        Space { capacity, free, free_for_log: free, size: live }
    }

    pub fn outlook(&self, size: u64) -> Outlook {
        let (last_round, written) = self.books.rounds.back().copied().unwrap_or_default();
        let round_bytes = SHORTEST_ROUND_BYTES + 3 * self.checkpoint_bytes();
        let sprawls = self.stream_bytes() > (2 * self.live_bytes() + 3 * round_bytes).min(size - size / 4);
        let room_to_move = size.saturating_sub(self.stream_bytes() + 2 * self.checkpoint_bytes()) / 2;
        Outlook {
            last_round,
            round_bytes,
            room_to_move,
            is_due: self.books.written - written >= round_bytes,
            sprawls,
        }
    }

    pub fn place_of(&self, content: Content) -> Option<&[Extent]> {
        match content {
            Content::Message(seq) => Some(&self.books.messages.get(&seq)?.record),
            Content::Attachment(hash) => Some(&self.books.attachments.get(&hash)?.data),
        }
    }

    /// Where a message and its attachments lie.
    pub fn extents_of(&self, seq: Seq) -> impl Iterator<Item = &Extent> {
        self.books.messages.get(&seq).into_iter().flat_map(|message| {
            let attached = message.attachments.iter().filter_map(|hash| self.books.attachments.get(hash));
            message.record.iter().chain(attached.flat_map(|attached| &attached.data))
        })
    }

    /// All that is live, with the lowest position that it needs and its length.
    pub fn contents(&self) -> impl Iterator<Item = (Position, Content, u64)> {
        let messages =
            self.books.messages.iter().map(|(seq, message)| (Content::Message(*seq), &message.record));
        let attachments = self
            .books
            .attachments
            .iter()
            .map(|(hash, attached)| (Content::Attachment(*hash), &attached.data));
        messages.chain(attachments).filter_map(|(content, extents)| {
            Some((extents.iter().map(|extent| extent.at).min()?, content, length_of(extents)))
        })
    }

    pub(super) fn relocate(&mut self, content: Content, copy: Vec<Extent>) {
        let extents = match content {
            Content::Message(seq) => self.books.messages.get_mut(&seq).map(|message| &mut message.record),
            Content::Attachment(hash) => {
                self.books.attachments.get_mut(&hash).map(|attached| &mut attached.data)
            }
        };
        if let Some(extents) = extents.filter(|extents| length_of(extents) == length_of(&copy)) {
            *extents = copy;
        }
    }

    pub(super) fn trim(&mut self, after: Position) -> Applied {
        if self.books.rounds.back().is_some_and(|(last, _)| *last != after) {
            return Applied::Done;
        }
        // What a session has yet to read, and the parts that it is writing, lie above what it had seen.
        let unread = self.open_sessions().map(|(_, session)| session.seen);
        let floor = unread.chain(self.contents().map(|(at, ..)| at)).min().unwrap_or(0);
        self.books.floor = self.books.floor.max(floor);
        self.books.rounds.push_back((self.books.position, self.books.written));
        while self.books.rounds.get(1).is_some_and(|(at, _)| *at <= self.books.floor) {
            self.books.rounds.pop_front();
        }
        self.sweep();
        self.books.written += self.checkpoint_bytes();
        Applied::Trimmed
    }

    fn sweep(&mut self) {
        let (books, index, now) = (&mut self.books, &mut self.index, self.now);
        self.dedup.forget_expired(now);
        books
            .sessions
            .retain(|_, session| session.is_open || session.now > now.saturating_sub(SESSIONS_KEPT_FOR));
        index.lanes.retain(|_, lane| lane.depth > 0 || !lane.letters.is_empty());
        index.lane_ids.retain(|_, id| index.lanes.contains_key(id));
        books.lanes.retain(|id, _| index.lanes.contains_key(id));
        index.route_depths.retain(|_, depth| *depth > 0);
        books.answers.retain(|_, (at, _)| *at > now.saturating_sub(ANSWERS_KEPT_FOR));
        let excess = books.answers.len().saturating_sub(MAX_PRODUCER_ANSWERS as usize);
        if excess > 0 {
            let mut by_age: Vec<_> = books.answers.iter().map(|(key, (at, _))| (*at, key.clone())).collect();
            by_age.sort_unstable();
            for (_, key) in &by_age[..excess] {
                books.answers.remove(key);
                self.news.push(News::Evicted("producer_answers"));
            }
        }
    }
}
