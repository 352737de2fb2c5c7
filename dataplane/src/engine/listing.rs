//! Turning what a store finds into entries, pages and traces.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use turnout_wire::{Priority, Uuid};

use super::{
    Cursor, EFFORT, Entry, Filter, State, Trace,
    dedup::Dedup,
    history::{History, Note, Noted},
    ids::Stamp,
};
use crate::store::{LaneKey, Letter, Millis, Seq, Summary};

/// How many dead letters one page for a replay or purge looks at.
pub const PAGE_LETTERS: usize = 256;
/// Such a page ends with the letter that takes it past this, since a replay reads them all.
const PAGE_BYTES: u64 = 4 << 20;

/// A delivery found by a listing or trace, whose `message` is still to be looked up.
pub struct Found {
    pub place: Cursor,
    pub seq: Seq,
    pub entry: Entry,
}

impl Found {
    pub fn letter(lane: &Arc<LaneKey>, letter: Letter) -> Self {
        let Letter { id, seq, priority, attempts, fault, ended, .. } = letter;
        let plain = entry(lane, priority, State::ended_by(fault.code), ended);
        let entry =
            Entry { letter: Some(id), attempts, reason: Some(fault.code), detail: fault.message, ..plain };
        Self { place: Cursor(id, 0), seq, entry }
    }

    /// `message` is `None` if nothing is known of it any more.
    pub fn describe(self, message: Option<Summary>, stamp: Stamp) -> Entry {
        let received = self.entry.updated;
        let unknown = Summary { id: stamp.id(self.seq, received), received, ..Summary::default() };
        Entry { message: message.unwrap_or(unknown), ..self.entry }
    }
}

pub fn entry(lane: &Arc<LaneKey>, priority: Priority, state: State, updated: Millis) -> Entry {
    Entry {
        letter: None,
        message: Summary::default(),
        lane: lane.clone(),
        priority,
        state,
        attempts: u32::from(state == State::Attempting),
        reason: None,
        detail: String::new(),
        updated,
        next_attempt: None,
        expires: None,
        changes: None,
    }
}

fn delivered(noted: &Noted) -> Option<Entry> {
    let Note::Delivered { priority, attempts, expires, at } = noted.note else { return None };
    Some(Entry { attempts, expires: Some(expires), ..entry(&noted.lane, priority, State::Delivered, at) })
}

/// What one step of a listing came across, and where the next step starts.
pub struct Scan {
    pub found: Vec<Found>,
    pub next: Option<Cursor>,
}

impl Scan {
    /// For a step that went newest first, and stopped after [`EFFORT`] deliveries if there were that many.
    pub fn of(found: impl Iterator<Item = Found>) -> Self {
        let found: Vec<_> = found.take(EFFORT as usize).collect();
        Self { next: found.get(EFFORT as usize - 1).map(|last| last.place), found }
    }

    pub fn narrowed(mut self, filter: &Filter, from: Cursor, limit: usize) -> Self {
        self.found.retain(|found| found.place < from && filter.admits(&found.entry));
        self.found.sort_by_key(|found| Reverse(found.place));
        if self.found.len() > limit {
            self.found.truncate(limit);
            self.next = self.found.last().map(|last| last.place);
        }
        self
    }
}

/// A page of `letters`, which are the oldest in `ids`, and the ids that are still to be looked at.
pub fn page_of_letters<E>(
    letters: Vec<Found>,
    filter: &Filter,
    ids: Range<u64>,
    mut describe: impl FnMut(Found) -> Result<Entry, E>,
) -> Result<(Vec<Entry>, Range<u64>), E> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    for (index, found) in (1..).zip(letters) {
        let rest = found.place.0 + 1..ids.end;
        if filter.admits(&found.entry) {
            let entry = describe(found)?;
            bytes += entry.message.size;
            page.push(entry);
        }
        if index == PAGE_LETTERS || bytes >= PAGE_BYTES {
            return Ok((page, rest));
        }
    }
    Ok((page, ids.end..ids.end))
}

/// The message that has this id of the switch's, or this id or key of its publisher's.
pub struct Wanted {
    pub seq: Seq,
    own_id: Option<Uuid>,
}

impl Wanted {
    pub fn named(id: &str, stamp: Stamp, dedup: &Dedup) -> Option<Self> {
        let uuid = Uuid::try_parse(id).ok();
        let own = uuid.and_then(|id| stamp.seq_of(id));
        let carried = || dedup.seq_of(uuid?.as_bytes());
        let seq = own.or_else(carried).or_else(|| dedup.seq_of(id.as_bytes()))?;
        Some(Self { seq, own_id: own.and(uuid) })
    }

    pub fn is(&self, message: &Summary, stamp: Stamp) -> bool {
        self.own_id.is_none_or(|id| id == stamp.id(self.seq, message.received))
    }
}

impl History {
    pub fn summary(&self, seq: Seq, stamp: Stamp) -> Option<Summary> {
        let arrival = self.arrival(seq)?;
        let id = arrival.id.unwrap_or(stamp.id(seq, arrival.received));
        let (source, kind) = (arrival.source.clone().into(), arrival.kind.clone());
        Some(Summary { id, source, kind, size: arrival.size, received: arrival.received })
    }

    pub fn scan_delivered(&self, from: Cursor) -> Scan {
        let each =
            self.notes_up_to(from.0).filter_map(|(number, noted)| Some((number, noted, delivered(noted)?)));
        Scan::of(each.flat_map(|(number, noted, entry)| {
            let end = if number == from.0 { noted.seqs.end.min(from.1) } else { noted.seqs.end };
            (noted.seqs.start..end).rev().map(move |seq| Found {
                place: Cursor(number, seq),
                seq,
                entry: entry.clone(),
            })
        }))
    }

    /// `stored` are the message's open deliveries and dead letters.
    pub fn trace(&self, seq: Seq, message: Summary, stored: Vec<Found>) -> Trace {
        let notes = self.notes_up_to(u64::MAX).map(|(_, noted)| noted);
        let notes: Vec<_> = notes.filter(|noted| noted.seqs.contains(&seq)).collect();
        let deliveries = stored
            .into_iter()
            .map(|found| found.entry)
            .chain(notes.iter().filter_map(|noted| delivered(noted)));
        let deliveries = deliveries.map(|entry| {
            let changes = notes.iter().find_map(|noted| match noted.note {
                Note::Altered(changes) if noted.lane == entry.lane => Some(changes),
                _ => None,
            });
            Entry { message: message.clone(), changes, ..entry }
        });
        let mut deliveries: Vec<_> = deliveries.collect();
        deliveries
            .sort_by(|a, b| (&a.lane.route, &a.lane.destination).cmp(&(&b.lane.route, &b.lane.destination)));
        Trace { message, created_at: self.arrival(seq).and_then(|arrival| arrival.created_at), deliveries }
    }
}
