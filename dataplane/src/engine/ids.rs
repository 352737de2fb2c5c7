//! Message numbers, the ids made from them, and the store's own secrets.

use turnout_wire::Uuid;

use crate::store::{Millis, Result, Seq, Store, StoreError};

const SECRETS: &str = "engine/secrets";
const SEQ_CEILING: &str = "engine/seq-ceiling";
/// Numbers are reserved on disk in blocks, so that a commit need not record the last one used.
const SEQ_BLOCK: u64 = 1 << 24;
const SEQ_MASK: u64 = (1 << 48) - 1;

fn fixed<const N: usize>(store: &Store, key: &'static str) -> Result<Option<[u8; N]>> {
    store
        .state(key)?
        .map(|value| value.try_into().map_err(|_| StoreError::Damaged(format!("{key} has the wrong length"))))
        .transpose()
}

/// Made at first start, and kept with the queue.
pub struct Secrets {
    pub alias_key: [u8; 32],
    pub dedup_key: [u8; 16],
    id_salt: [u8; 4],
}

impl Secrets {
    pub const BYTES: usize = 52;

    pub fn load(store: &Store) -> Result<Self> {
        let bytes: [u8; Self::BYTES] = match fixed(store, SECRETS)? {
            Some(bytes) => bytes,
            None => {
                let bytes = rand::random::<[u8; Self::BYTES]>();
                store.set_state(SECRETS, Some(&bytes))?;
                bytes
            }
        };
        Ok(Self::from_bytes(bytes))
    }

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self {
            alias_key: std::array::from_fn(|index| bytes[index]),
            dedup_key: std::array::from_fn(|index| bytes[32 + index]),
            id_salt: std::array::from_fn(|index| bytes[48 + index]),
        }
    }
}

/// Gives each accepted message its number.
pub(super) struct Ids {
    next: Seq,
    ceiling: Seq,
}

impl Ids {
    pub fn load(store: &Store) -> Result<Self> {
        let next = fixed(store, SEQ_CEILING)?.map(u64::from_be_bytes);
        // Missing at first start, and after damage, when it must still lie past every stored message.
        let next = match next {
            Some(next) => next,
            None => store.last_seq()?.map_or(1, |last| last + SEQ_BLOCK),
        };
        let mut ids = Self { next, ceiling: next };
        ids.reserve(store)?;
        Ok(ids)
    }

    fn reserve(&mut self, store: &Store) -> Result<()> {
        self.ceiling += SEQ_BLOCK;
        store.set_state(SEQ_CEILING, Some(&self.ceiling.to_be_bytes()))
    }

    pub fn next_seq(&mut self, store: &Store) -> Result<Seq> {
        if self.next == self.ceiling {
            self.reserve(store)?;
        }
        self.next += 1;
        Ok(self.next - 1)
    }
}

/// An id is a version 7 UUID: the arrival time, 26 bits that tell stores apart, and the message's
/// number. So it takes no room in the store, and finding a message by its id needs no index.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    fixed_bits: u128,
}

impl Stamp {
    pub fn new(secrets: &Secrets) -> Self {
        let salt = u128::from(u32::from_be_bytes(secrets.id_salt));
        Self { fixed_bits: (7 << 76) | ((salt & 0xfff) << 64) | (2 << 62) | ((salt >> 18) << 48) }
    }

    pub fn id(&self, seq: Seq, received: Millis) -> Uuid {
        Uuid::from_u128(((received as u128) << 80) | self.fixed_bits | u128::from(seq & SEQ_MASK))
    }

    /// The number in an id that this store gave.
    pub fn seq_of(&self, id: Uuid) -> Option<Seq> {
        let (seq, received) = (id.as_u128() as u64 & SEQ_MASK, (id.as_u128() >> 80) as Millis);
        (self.id(seq, received) == id).then_some(seq)
    }
}
