//! What a checkpoint holds, besides the duplicate keys.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use turnout_wire::{Address, Priority, Text, Uuid};

use crate::{
    engine::{ConsumerId, ids::Secrets},
    jetstream::entry::{Extent, Hash, Position, SessionId},
    store::{LaneId, LaneKey, Letter, Millis, Seq},
};

/// Names a delivery.
pub type Place = (Seq, LaneId);
pub type Holder = (SessionId, ConsumerId);

#[derive(Default, Serialize, Deserialize)]
pub struct Books {
    pub store: u64,
    pub secrets: Vec<u8>,
    /// That of the last entry.
    pub position: Position,
    pub next_seq: Seq,
    pub next_lane: LaneId,
    pub next_receipt: u64,
    pub next_letter: u64,
    pub lanes: BTreeMap<LaneId, Arc<LaneKey>>,
    pub messages: BTreeMap<Seq, Stored>,
    pub attachments: BTreeMap<Hash, Attached>,
    pub open: BTreeMap<Place, Open>,
    pub leases: BTreeMap<u64, Lease>,
    pub letters: BTreeMap<u64, Letter>,
    /// By producer and batch: when it was answered, and what.
    pub answers: BTreeMap<(Vec<u8>, u64), (Millis, Vec<u8>)>,
    pub values: BTreeMap<String, Value>,
    pub sessions: BTreeMap<SessionId, Session>,
    /// Nothing below this position is needed any more.
    pub floor: Position,
    /// About how many bytes the stream has ever been given.
    pub written: u64,
    /// The rounds of cleaning from the last one below the floor on, and what had been written by each.
    pub rounds: VecDeque<(Position, u64)>,
}

impl Books {
    pub fn new(position: Position) -> Self {
        Self {
            store: rand::random(),
            secrets: rand::random::<[u8; Secrets::BYTES]>().into(),
            position,
            next_seq: 1,
            // So that a receipt from another store settles nothing.
            next_receipt: rand::random::<u64>() >> 2,
            next_letter: 1,
            rounds: [(position, 0)].into(),
            ..Self::default()
        }
    }
}

/// A message with an open delivery or a dead letter.
#[derive(Serialize, Deserialize)]
pub struct Stored {
    /// If it came with one.
    pub id: Option<Uuid>,
    pub source: Address,
    pub kind: Text,
    pub size: u64,
    pub received: Millis,
    pub record: Vec<Extent>,
    pub attachments: Vec<Hash>,
    pub holders: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Attached {
    pub data: Vec<Extent>,
    pub holders: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Open {
    pub priority: Priority,
    pub stage: Stage,
    pub failed_attempts: u32,
    pub size: u64,
    pub queued: Millis,
    pub updated: Millis,
    pub expires: Millis,
    /// What the destination said last.
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    Ready,
    /// Until then.
    Delayed(Millis),
    Leased,
}

impl Open {
    pub fn new(priority: Priority, size: u64, queued: Millis, expires: Millis) -> Self {
        let (stage, detail) = (Stage::Ready, String::new());
        Self { priority, stage, failed_attempts: 0, size, queued, updated: queued, expires, detail }
    }

    /// When it may next be handed over, unless it is out.
    pub fn due(&self) -> Option<Millis> {
        match self.stage {
            Stage::Ready => Some(Millis::MIN),
            Stage::Delayed(due) => Some(due),
            Stage::Leased => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Lease {
    pub place: Place,
    pub owner: Text,
    pub deadline: Option<Millis>,
    /// The consumer with which it ends, unless it runs on.
    pub holder: Option<Holder>,
}

#[derive(Serialize, Deserialize)]
pub struct Value {
    pub bytes: Vec<u8>,
    /// The session with which it goes, if it is fleeting.
    pub session: Option<SessionId>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Session {
    pub is_open: bool,
    /// Those of its last entry.
    pub number: u64,
    pub seen: Position,
    pub now: Millis,
    pub last_heard: Position,
    pub receivers: BTreeMap<Text, usize>,
}
