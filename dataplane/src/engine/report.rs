//! What the engine says about the queue to those who look into it.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use turnout_model::Changes;
use turnout_wire::{Address, Code, Fault, Priority, Text};

use crate::store::{LaneKey, Millis, Space, Summary};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Pending,
    Attempting,
    Delivered,
    Expired,
    DeadLetter,
}

impl State {
    pub fn ended_by(code: Code) -> Self {
        if code == Code::TtlExpired { Self::Expired } else { Self::DeadLetter }
    }

    pub fn as_str(self) -> &'static str {
        ["pending", "attempting", "delivered", "expired", "dead_letter"][self as usize]
    }
}

impl FromStr for State {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

/// The totals are since the store was opened.
#[derive(Debug, Clone, Copy, Default)]
pub struct RouteCounts {
    pub depth: u64,
    pub queued: u64,
    pub delivered: u64,
}

#[derive(Debug, Clone)]
pub struct LaneReport {
    pub key: Arc<LaneKey>,
    /// Includes those that wait for a retry.
    pub pending: u64,
    pub attempting: u64,
    pub retrying: u64,
    pub bytes: u64,
    /// When the oldest open delivery was queued.
    pub oldest: Option<Millis>,
    pub letters: BTreeMap<Code, u64>,
    pub receivers: usize,
    /// Why nothing is handed over, if the config is the cause.
    pub held: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Snapshot {
    pub now: Millis,
    /// Those with open deliveries or dead letters.
    pub lanes: Vec<LaneReport>,
    /// Every Route of the current config, and the built-in one of EDRI once it is used.
    pub routes: BTreeMap<Text, RouteCounts>,
    pub space: Space,
    pub attachment_bytes: u64,
    pub duplicate_keys: usize,
    pub receivers: usize,
}

impl Snapshot {
    /// Leaves out states with no deliveries. `Delivered` counts since the store was opened.
    pub fn by_state(&self) -> BTreeMap<State, u64> {
        let lanes = self.lanes.iter().flat_map(|lane| {
            let ended = lane.letters.iter().map(|(code, count)| (State::ended_by(*code), *count));
            [(State::Pending, lane.pending), (State::Attempting, lane.attempting)].into_iter().chain(ended)
        });
        let delivered = self.routes.values().map(|route| (State::Delivered, route.delivered));
        let mut totals = BTreeMap::new();
        for (state, count) in lanes.chain(delivered).filter(|(_, count)| *count > 0) {
            *totals.entry(state).or_default() += count;
        }
        totals
    }
}

/// One delivery.
#[derive(Debug, Clone)]
pub struct Entry {
    /// The id that replays or purges it, if it is a dead letter or has expired.
    pub letter: Option<u64>,
    pub message: Summary,
    pub lane: Arc<LaneKey>,
    pub priority: Priority,
    pub state: State,
    /// Counts one that is under way.
    pub attempts: u32,
    pub reason: Option<Code>,
    /// The cause, or what the destination said last.
    pub detail: String,
    pub updated: Millis,
    pub next_attempt: Option<Millis>,
    pub expires: Option<Millis>,
    /// What its last hand-over did to it. Only a trace fills this in.
    pub changes: Option<Changes>,
}

#[derive(Debug, Clone)]
pub struct Trace {
    pub message: Summary,
    /// What its source said, in nanoseconds since the Unix epoch.
    pub created_at: Option<i64>,
    pub deliveries: Vec<Entry>,
}

#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// `None` lists dead letters and expired deliveries together.
    pub state: Option<State>,
    pub route: Option<Text>,
    pub destination: Option<Address>,
    pub reason: Option<Code>,
    pub updated_before: Option<Millis>,
    pub updated_after: Option<Millis>,
}

impl Filter {
    pub fn admits_lane(&self, lane: &LaneKey) -> bool {
        self.route.as_ref().is_none_or(|route| *route == lane.route)
            && self.destination.as_ref().is_none_or(|destination| *destination == lane.destination)
    }

    pub(super) fn admits(&self, entry: &Entry) -> bool {
        self.admits_lane(&entry.lane)
            && self.state.is_none_or(|state| state == entry.state)
            && self.reason.is_none_or(|reason| Some(reason) == entry.reason)
            && self.updated_before.is_none_or(|time| entry.updated <= time)
            && self.updated_after.is_none_or(|time| entry.updated >= time)
    }
}

/// A place in a listing. The listing goes on with what sorts below it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor(pub u64, pub u64);

impl Cursor {
    pub(super) const START: Self = Self(i64::MAX as u64 - 1, 0);
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0, self.1)
    }
}

impl FromStr for Cursor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cursor = text.split_once('-').and_then(|(a, b)| Some(Self(a.parse().ok()?, b.parse().ok()?)));
        cursor
            .filter(|cursor| *cursor <= Self::START)
            .ok_or_else(|| format!("{text:?} is not a cursor from an earlier page"))
    }
}

#[derive(Debug)]
pub struct Page {
    pub entries: Vec<Entry>,
    /// `None` at the end. The page that it leads to may be empty.
    pub next: Option<Cursor>,
}

#[derive(Debug, Default)]
pub struct Replayed {
    pub replayed: u64,
    /// The letters that the current config still does not let through, and why.
    pub kept: Vec<(u64, Fault)>,
}
