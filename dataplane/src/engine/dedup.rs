//! Which messages were seen before. The index is in memory and bounded; the disk holds only a log of it.

use std::{collections::VecDeque, ops::Range};

use bytes::{Buf, BufMut};
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher13;

use super::ids::Secrets;
use crate::store::{Millis, Result, Seq, Store};

/// Each has its own bound, so that a flood of one kind cannot push out another.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Scope {
    /// Ids, publishers' keys and content hashes.
    Message,
    /// The delivery ids of EDRI routers.
    Edri,
    /// Tagged bodies that we sent.
    Echo,
}

const LIMITS: [usize; 3] = [1 << 20, 1 << 18, 1 << 16];
const ENTRY_BYTES: usize = 40;

/// A keyed hash. Only the second half depends on the source, so the first finds an id from any source.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Key(u64, u64);

impl Key {
    fn slot(self) -> u64 {
        self.1
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Seen {
    pub key: Key,
    pub seq: Seq,
    pub received: Millis,
    pub expires: Millis,
}

pub struct Dedup {
    hasher: SipHasher13,
    indexes: [Index; 3],
}

impl Dedup {
    pub fn new(secrets: &Secrets) -> Self {
        let indexes = std::array::from_fn(|scope| Index::new((scope as u64) << 56, LIMITS[scope]));
        Self { hasher: SipHasher13::new_with_key(&secrets.dedup_key), indexes }
    }

    pub fn load(store: &Store, secrets: &Secrets, now: Millis) -> Result<Self> {
        let mut dedup = Self::new(secrets);
        dedup.indexes.iter_mut().try_for_each(|index| index.load(store, now))?;
        Ok(dedup)
    }

    /// In the order in which to record them again.
    pub fn entries(&self) -> impl Iterator<Item = (Scope, Seen)> {
        let scopes = [Scope::Message, Scope::Edri, Scope::Echo].into_iter().zip(&self.indexes);
        scopes.flat_map(|(scope, index)| index.entries.iter().map(move |seen| (scope, *seen)))
    }

    pub fn digest(&self, bytes: &[u8]) -> u64 {
        self.hasher.hash(bytes).h1
    }

    /// `salt` is the digest of the source, which sets its keys apart from all others.
    pub fn key(&self, salt: u64, identity: &[u8]) -> Key {
        let hash = self.hasher.hash(identity);
        Key(hash.h1, hash.h2 ^ salt)
    }

    /// The key of a body that may be a tagged one of ours, come back.
    pub fn echo_key(&self, body: &[u8]) -> Option<Key> {
        let may_be_ours = !self.indexes[Scope::Echo as usize].entries.is_empty() && body.starts_with(b"[");
        may_be_ours.then(|| self.key(0, body))
    }

    /// The message of which one with these keys is a duplicate.
    #[inline]
    pub fn earlier(&self, key: Option<(Scope, Key)>, echo: Option<Key>, now: Millis) -> Option<&Seen> {
        let find = |(scope, key): (Scope, Key)| {
            self.indexes[scope as usize].find(key).filter(|seen| seen.expires > now)
        };
        key.and_then(find).or_else(|| find((Scope::Echo, echo?)))
    }

    /// The latest message with this id or key, from whichever source.
    pub fn seq_of(&self, identity: &[u8]) -> Option<Seq> {
        let wanted = self.key(0, identity);
        let mut newest_first =
            self.indexes[..Scope::Echo as usize].iter().flat_map(|index| index.entries.iter().rev());
        newest_first.find(|seen| seen.key.0 == wanted.0).map(|seen| seen.seq)
    }

    /// Says whether a key that had not expired was forgotten to make room.
    pub fn record(&mut self, scope: Scope, seen: Seen, now: Millis) -> bool {
        self.indexes[scope as usize].push(seen).is_some_and(|evicted| evicted.expires > now)
    }

    pub fn len(&self) -> usize {
        self.indexes.iter().map(|index| index.entries.len()).sum()
    }

    pub fn forget_expired(&mut self, now: Millis) {
        self.indexes.iter_mut().for_each(|index| index.forget_expired(now));
    }

    pub fn changed(&self) -> bool {
        self.indexes.iter().any(|index| index.saved != index.positions())
    }

    pub fn save(&mut self, store: &Store) -> Result<()> {
        self.indexes.iter_mut().try_for_each(|index| index.save(store))
    }
}

/// Entries in order of arrival. Each has a position; a row of the log is filed under that of its last entry.
struct Index {
    entries: VecDeque<Seen>,
    /// The low bits of each live entry's position.
    by_key: HashTable<u32>,
    base: u64,
    front: u64,
    limit: usize,
    saved: Range<u64>,
}

fn entry_at(entries: &VecDeque<Seen>, front: u64, position: u32) -> &Seen {
    &entries[position.wrapping_sub(front as u32) as usize]
}

impl Index {
    fn new(base: u64, limit: usize) -> Self {
        Self {
            entries: VecDeque::new(),
            by_key: HashTable::new(),
            base,
            front: base,
            limit,
            saved: base..base,
        }
    }

    fn positions(&self) -> Range<u64> {
        self.front..self.front + self.entries.len() as u64
    }

    fn load(&mut self, store: &Store, now: Millis) -> Result<()> {
        let mut end = self.base;
        store.read_keys(self.base..self.base + (1 << 56), |last, row| {
            for mut entry in row.chunks_exact(ENTRY_BYTES) {
                if self.entries.len() == self.limit {
                    self.entries.pop_front();
                }
                let key = Key(entry.get_u64(), entry.get_u64());
                let (seq, received, expires) = (entry.get_u64(), entry.get_i64(), entry.get_i64());
                self.entries.push_back(Seen { key, seq, received, expires });
            }
            end = last + 1;
        })?;
        self.front = end.saturating_sub(self.entries.len() as u64).max(self.base);
        self.saved = self.positions();
        self.by_key = HashTable::with_capacity(self.entries.len());
        self.positions().for_each(|position| self.point_at(position as u32));
        self.forget_expired(now);
        Ok(())
    }

    fn find(&self, key: Key) -> Option<&Seen> {
        let at = |position: &u32| entry_at(&self.entries, self.front, *position);
        self.by_key.find(key.slot(), |position| at(position).key == key).map(at)
    }

    fn point_at(&mut self, position: u32) {
        let key_at = |position: &u32| entry_at(&self.entries, self.front, *position).key;
        let key = key_at(&position);
        self.by_key
            .entry(key.slot(), |other| key_at(other) == key, |other| key_at(other).slot())
            .insert(position);
    }

    fn push(&mut self, seen: Seen) -> Option<Seen> {
        let evicted = if self.entries.len() == self.limit { self.pop() } else { None };
        self.entries.push_back(seen);
        self.point_at((self.positions().end - 1) as u32);
        evicted
    }

    fn pop(&mut self) -> Option<Seen> {
        let oldest = self.entries.pop_front()?;
        // The key may have been recorded again since, and then points elsewhere.
        if let Ok(entry) =
            self.by_key.find_entry(oldest.key.slot(), |position| *position == self.front as u32)
        {
            entry.remove();
        }
        self.front += 1;
        Some(oldest)
    }

    fn forget_expired(&mut self, now: Millis) {
        while self.entries.front().is_some_and(|oldest| oldest.expires <= now) {
            self.pop();
        }
        if self.entries.is_empty() {
            (self.entries, self.by_key) = Default::default();
        }
    }

    fn save(&mut self, store: &Store) -> Result<()> {
        let live = self.positions();
        let unsaved = self.saved.end.max(live.start)..live.end;
        if !unsaved.is_empty() {
            let mut row = Vec::with_capacity((unsaved.end - unsaved.start) as usize * ENTRY_BYTES);
            for seen in self.entries.range((unsaved.start - live.start) as usize..) {
                let numbers = [seen.key.0, seen.key.1, seen.seq, seen.received as u64, seen.expires as u64];
                numbers.into_iter().for_each(|number| row.put_u64(number));
            }
            store.append_keys(live.end - 1, &row)?;
        }
        if self.saved.start < live.start {
            store.delete_keys(self.base..live.start)?;
        }
        self.saved = live;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::DataDir;

    fn seen(number: u64) -> Seen {
        Seen {
            key: Key(number, number.wrapping_mul(0x9e37_79b9_7f4a_7c15)),
            seq: number,
            received: 0,
            expires: 100,
        }
    }

    #[test]
    fn at_the_bound_the_oldest_keys_go_from_memory_and_from_disk() {
        let dir = tempfile::tempdir().unwrap();
        let store = DataDir::lock(dir.path()).unwrap().open().unwrap();
        let mut index = Index::new(0, 10);
        for number in 0..95 {
            assert_eq!(index.push(seen(number)).map(|evicted| evicted.seq), number.checked_sub(10));
            if number % 4 == 2 {
                index.save(&store).unwrap();
            }
        }
        let mut reloaded = Index::new(0, 10);
        reloaded.load(&store, 0).unwrap();
        for index in [index, reloaded] {
            let known: Vec<_> = (0..95).filter(|number| index.find(seen(*number).key).is_some()).collect();
            assert_eq!(known, Vec::from_iter(85..95));
        }
        let mut rows = 0;
        store.read_keys(0..1000, |_, _| rows += 1).unwrap();
        assert_eq!(rows, 3);
    }
}
