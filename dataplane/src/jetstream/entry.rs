//! What a replica writes to the journal.
//!
//! An entry is a format byte, an [`Envelope`], its [`Op`]s, and its cargo: the messages that those store.
//! Ops or cargo that would make it large are written first, in parts of their own.

use std::ops::Range;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use turnout_model::Changes;
use turnout_wire::{Address, Bytes, Fault, Text, Uuid};

use super::{Error, Result};
use crate::{
    engine::{
        ConsumerId,
        dedup::{Key, Scope},
        desk::{Quota, Verdict},
    },
    store::{LaneId, LaneKey, Millis, Seq},
};

/// Counts up with any change to the types here, or to what the ledger holds or makes of them.
const FORMAT: u8 = 1;

/// The number that JetStream gave a message of the stream.
pub type Position = u64;
/// One replica's unbroken spell of work. Its leases end with it.
pub type SessionId = u64;
pub type Hash = [u8; 32];

/// Some bytes of one message of the stream.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub at: Position,
    pub offset: u32,
    pub length: u32,
}

pub fn length_of(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| u64::from(extent.length)).sum()
}

/// Where `range` of the bytes in `whole` lies.
pub fn locate(whole: &[Extent], range: &Range<u64>) -> Vec<Extent> {
    let (mut start, mut found) = (0, Vec::with_capacity(1));
    for extent in whole {
        let end = start + u64::from(extent.length);
        let (from, to) = (range.start.max(start), range.end.min(end));
        if from < to {
            let offset = extent.offset.saturating_add((from - start) as u32);
            found.push(Extent { at: extent.at, offset, length: (to - from) as u32 });
        }
        start = end;
    }
    found
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Stowage {
    /// This many bytes, behind the envelope.
    Inline(u32),
    Parts(Vec<Extent>),
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Header {
    /// Tells this stream from an earlier one of the same name.
    pub store: u64,
    pub session: SessionId,
    /// From 1 in each session, which makes writing it twice harmless. 0 is only a sign of life.
    pub number: u64,
    /// How far its writer had read.
    pub seen: Position,
    pub now: Millis,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub header: Header,
    pub ops: Stowage,
    pub cargo: Stowage,
}

/// An entry or a checkpoint as it was read.
pub struct Opened {
    pub header: Header,
    pub ops: Vec<Extent>,
    pub cargo: Vec<Extent>,
}

impl Envelope {
    pub fn seal(&self, inline: [&[u8]; 2]) -> Bytes {
        [&[FORMAT], encode(self).as_slice(), inline[0], inline[1]].concat().into()
    }

    /// `None` for what no switch wrote.
    pub fn open(at: Position, payload: &[u8]) -> Result<Option<Opened>> {
        let Some((&format, rest)) = payload.split_first() else { return Ok(None) };
        // Later formats stay below the printable characters, so stray text does not stop the switch.
        if (FORMAT + 1..b'\t').contains(&format) {
            let cause =
                format!("the stream has format {format}, and this turnout reads {FORMAT}: run a newer one");
            return Err(Error::Unusable(cause));
        }
        let Some((Self { header, ops, cargo }, inline)) =
            postcard::take_from_bytes(rest).ok().filter(|_| format == FORMAT)
        else {
            return Ok(None);
        };
        let mut offset = (payload.len() - inline.len()) as u32;
        let [ops, cargo] = [ops, cargo].map(|stowage| match stowage {
            Stowage::Parts(parts) => parts,
            Stowage::Inline(length) => {
                let extent = Extent { at, offset, length };
                offset = offset.saturating_add(length);
                vec![extent]
            }
        });
        Ok(Some(Opened { header, ops, cargo }))
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).expect("every sequence in these types has a length")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}

/// All that the config, the clock or chance has to say is in the op, so every ledger makes the same of it.
#[derive(Serialize, Deserialize)]
pub enum Op {
    Publish(Batch),
    Claim(Claim),
    /// Ends those of the leases that `owner` holds; without an owner, any.
    Settle {
        owner: Option<Text>,
        receipts: Vec<Range<u64>>,
        end: End,
    },
    /// A hand-over changed a message. `echo` is the key of a tagged body, and when to forget it.
    Altered {
        seq: Seq,
        lane: LaneId,
        changes: Changes,
        echo: Option<(Key, Millis)>,
    },
    /// The consumer is gone. Its leases go back, unless they `run_on`.
    Leave {
        consumer: ConsumerId,
        run_on: bool,
    },
    /// How many consumers this session has with each selector.
    Receivers(Vec<(Text, usize)>),
    /// Ends a session, unless it has written since `last_heard`.
    Close {
        session: SessionId,
        last_heard: Position,
    },
    Expire,
    /// Ends what waits in a lane whose Route is gone.
    Orphan(LaneId),
    Replay {
        letter: u64,
        quota: Quota,
        verdict: Verdict,
    },
    Purge(Vec<u64>),
    ForgetLetters {
        ended_by: Millis,
    },
    /// Deletes the oldest letters that may go when the store is nearly full.
    Shed,
    /// A `fleeting` value goes with the session that set it.
    Set {
        key: String,
        value: Option<Vec<u8>>,
        fleeting: bool,
    },
    /// This range of the cargo is a fresh copy.
    Move(Content, Range<u64>),
    /// Begins a round of cleaning, unless another has begun since the one at `after`.
    Trim {
        after: Position,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Content {
    Message(Seq),
    Attachment(Hash),
}

#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub source: Address,
    pub can_be_told: bool,
    pub is_for_mailbox: bool,
    pub resend: Option<Resend>,
    pub ways: Vec<(LaneKey, Quota)>,
    pub keys_expire: Millis,
    pub items: Vec<Item>,
}

/// What tells a producer's resend from a new batch.
#[derive(Serialize, Deserialize)]
pub struct Resend {
    pub producer: Vec<u8>,
    pub batch: u64,
    pub oldest_unanswered: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Item {
    pub id: Option<Uuid>,
    pub key: Option<(Scope, Key)>,
    pub echo: Option<Key>,
    /// What holds unless it turns out a duplicate, or over a quota.
    pub screened: std::result::Result<Passed, Fault>,
}

#[derive(Serialize, Deserialize)]
pub struct Passed {
    pub kind: Text,
    pub size: u64,
    pub created_at: Option<i64>,
    /// The message without the data of its attachments, in the cargo.
    pub record: Range<u64>,
    pub attachments: Vec<(Hash, Range<u64>)>,
    pub verdicts: Vec<Verdict>,
}

/// Asks for the first deliveries of some lanes, whichever those are by the time the ledger comes to it.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub consumer: ConsumerId,
    pub owner: Text,
    pub deadline: Option<Millis>,
    pub messages: u64,
    pub bytes: u64,
    /// How many may be of another priority than `emergency`.
    pub budget: u64,
    pub gates: Vec<(LaneKey, Gate)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Gate {
    pub ordered: bool,
    pub lease_limit: u64,
}

#[derive(Serialize, Deserialize)]
pub enum End {
    Delivered,
    Released,
    Retry {
        due: Millis,
        detail: String,
    },
    Dead {
        fault: Fault,
        attempted: bool,
    },
    /// Its content was not at this position. That is damage, unless it has been moved meanwhile.
    Unreadable(Position),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_found_across_parts() {
        let whole =
            [(7, 3, 10), (9, 0, 10), (12, 0, 4)].map(|(at, offset, length)| Extent { at, offset, length });
        let found =
            locate(&whole, &(8..21)).into_iter().map(|extent| (extent.at, extent.offset, extent.length));
        assert_eq!(Vec::from_iter(found), [(7, 11, 2), (9, 0, 10), (12, 0, 1)]);
    }

    #[test]
    fn a_newer_format_is_an_error_and_stray_text_is_not() {
        assert!(Envelope::open(1, &[FORMAT + 1, 0]).is_err());
        for stray in [&b""[..], b"hello", &[FORMAT]] {
            assert!(Envelope::open(1, stray).unwrap().is_none());
        }
    }
}
