//! Looking into the queue: totals, traces and listings. Each call does a bounded amount of work.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use turnout_model::{DestinationState, Explanation, Sample};
use turnout_wire::{Address, Message, Priority, Uuid};

use super::{
    Cursor, EFFORT, Entry, Filter, LaneReport, Page, RouteCounts, Snapshot, State, Trace,
    core::Core,
    history::{Note, Noted},
    lanes::Lane,
};
use crate::store::{LaneId, LaneKey, Letter, Millis, Record, Result, Seq, Summary};

/// How many messages a listing of open deliveries looks at in one step.
const SLICE: u64 = 256;
/// A page of dead letters ends with the one that takes it past this, since a replay reads them all.
const PAGE_BYTES: u64 = 4 << 20;

/// A delivery found by a listing or trace, whose `message` is still to be looked up.
struct Found {
    place: Cursor,
    seq: Seq,
    entry: Entry,
}

fn entry(lane: &Arc<LaneKey>, priority: Priority, state: State, updated: Millis) -> Entry {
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

impl Core {
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let in_use = self.lanes.iter().filter(|(_, lane)| lane.depth > 0 || !lane.letters.is_empty());
        let lanes = in_use.map(|(id, lane)| self.lane_report(id, lane)).collect::<Result<_>>()?;
        let built_in = self.lanes.routes.keys().filter(|name| name.starts_with('@'));
        let routes = self.config.routes().map(|route| &route.name).chain(built_in).map(|name| {
            (
                name.clone(),
                self.lanes.routes.get(name).map_or_else(RouteCounts::default, |counts| *counts.borrow()),
            )
        });
        Ok(Snapshot {
            now: self.now,
            lanes,
            routes: routes.collect(),
            space: self.store.space(self.config.settings.storage_size)?,
            attachment_bytes: self.store.attachment_bytes(),
            duplicate_keys: self.dedup.len(),
            receivers: self.consumers.len(),
        })
    }

    fn lane_report(&self, id: LaneId, lane: &Lane) -> Result<LaneReport> {
        let mut queued = Vec::new();
        for (priority, class) in Priority::ALL.into_iter().zip(&lane.classes) {
            match class.loaded.values().next() {
                Some(first) => queued.push(first.queued),
                None if class.paged > 0 => {
                    queued.extend(self.store.first_paged(id, priority, 1)?.pop().map(|first| first.queued))
                }
                None => {}
            }
        }
        if lane.retrying() > 0 {
            queued.extend(self.store.oldest_retry(id)?.map(|retry| retry.queued));
        }
        Ok(LaneReport {
            key: lane.key.clone(),
            pending: lane.depth.saturating_sub(lane.leased),
            attempting: lane.leased,
            retrying: lane.retrying(),
            bytes: lane.bytes,
            oldest: queued.into_iter().min(),
            letters: lane.letters.clone(),
            receivers: self.consumers.count(&lane.key.destination),
            held: match &lane.target {
                Ok(target) => target.hold.clone(),
                Err(_) => Some("the Route was deleted, or no longer has this destination".to_owned()),
            },
        })
    }

    /// From whichever still knows the message: recent history, a kept copy, or its run.
    pub fn summary(&mut self, seq: Seq) -> Result<Option<Summary>> {
        if let Some(arrival) = self.history.arrival(seq) {
            let id = arrival.id.unwrap_or(self.ids.id(seq, arrival.received));
            let (source, kind) = (arrival.source.clone().into(), arrival.kind.clone());
            return Ok(Some(Summary { id, source, kind, size: arrival.size, received: arrival.received }));
        }
        if let Some(kept) = self.store.kept_summary(seq)? {
            return Ok(Some(kept));
        }
        let Some(run) = self.store.open_run_at(seq)? else { return Ok(None) };
        let record = self.store.run(run)?.record(seq);
        Ok(Record::decode(seq, &record, None).map(|_| self.summarize(seq, &record)))
    }

    pub fn trace(&mut self, id: &str) -> Result<Option<Trace>> {
        let uuid = Uuid::try_parse(id).ok();
        let own = uuid.and_then(|id| self.ids.seq_of(id));
        let carried = || self.dedup.seq_of(uuid?.as_bytes());
        let Some(seq) = own.or_else(carried).or_else(|| self.dedup.seq_of(id.as_bytes())) else {
            return Ok(None);
        };
        let summary = self
            .summary(seq)?
            .filter(|found| own.is_none() || Some(self.ids.id(seq, found.received)) == uuid);
        let Some(message) = summary else { return Ok(None) };
        let mut found = self.open_deliveries(seq..seq + 1, &Filter::default())?;
        for letter in self.store.letters_of(seq)? {
            found.push(self.found_letter(letter)?);
        }
        let notes: Vec<_> = self
            .history
            .notes_up_to(u64::MAX)
            .map(|(_, noted)| noted)
            .filter(|noted| noted.seqs.contains(&seq))
            .collect();
        let deliveries = found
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
        let created_at = self.history.arrival(seq).and_then(|arrival| arrival.created_at);
        Ok(Some(Trace { message, created_at, deliveries }))
    }

    pub fn explain(&self, source: &Address, message: &Message) -> Explanation {
        let sample = Sample { source, message, now_ms: self.now, alias_key: &self.alias_key };
        turnout_model::explain(&self.config, &sample, |target| {
            let connected = self.consumers.count(&target.destination) > 0;
            let unused = DestinationState { connected, ..DestinationState::default() };
            let state = self.lanes.find(target).map_or(unused, |lane| self.destination_state(lane));
            (state, self.consumers.capabilities(&target.destination))
        })
    }

    pub fn show_letter(&mut self, id: u64) -> Result<Option<(Entry, Option<Message>)>> {
        let Some(letter) = self.store.letter(id)? else { return Ok(None) };
        let record = self.read(letter.seq, &self.store.kept_record(letter.seq)?, None)?;
        let found = self.found_letter(letter)?;
        Ok(Some((self.describe(found)?, record.map(|record| record.message))))
    }

    /// One step of a listing. It may find fewer than `limit` though there are more.
    pub fn list(&mut self, filter: &Filter, from: Cursor, limit: usize) -> Result<Page> {
        let (mut found, mut next) = match filter.state {
            Some(State::Pending | State::Attempting) => self.scan_open(filter, from)?,
            Some(State::Delivered) => self.scan_delivered(from),
            Some(State::DeadLetter | State::Expired) | None => self.scan_letters(from)?,
        };
        found.retain(|found| found.place < from && filter.admits(&found.entry));
        found.sort_by_key(|found| Reverse(found.place));
        if found.len() > limit {
            found.truncate(limit);
            next = found.last().map(|last| last.place);
        }
        Ok(Page {
            entries: found.into_iter().map(|found| self.describe(found)).collect::<Result<_>>()?,
            next,
        })
    }

    /// The first page of the letters in `ids`, oldest first, and the ids that are still to be looked at.
    pub fn letters_in(&mut self, filter: &Filter, ids: Range<u64>) -> Result<(Vec<Entry>, Range<u64>)> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for (index, letter) in (1..).zip(self.store.letters_in(&ids, SLICE as usize)?) {
            let (rest, found) = (letter.id + 1..ids.end, self.found_letter(letter)?);
            if filter.admits(&found.entry) {
                let entry = self.describe(found)?;
                bytes += entry.message.size;
                page.push(entry);
            }
            if index == SLICE || bytes >= PAGE_BYTES {
                return Ok((page, rest));
            }
        }
        Ok((page, ids.end..ids.end))
    }

    fn describe(&mut self, Found { seq, entry, .. }: Found) -> Result<Entry> {
        let unknown =
            Summary { id: self.ids.id(seq, entry.updated), received: entry.updated, ..Summary::default() };
        Ok(Entry { message: self.summary(seq)?.unwrap_or(unknown), ..entry })
    }

    fn scan_letters(&mut self, from: Cursor) -> Result<(Vec<Found>, Option<Cursor>)> {
        let letters = self.store.letters_before(from.0, EFFORT as usize)?;
        let next = letters.get(EFFORT as usize - 1).map(|last| Cursor(last.id, 0));
        Ok((letters.into_iter().map(|letter| self.found_letter(letter)).collect::<Result<_>>()?, next))
    }

    fn found_letter(&mut self, letter: Letter) -> Result<Found> {
        let Letter { id, lane, seq, priority, attempts, fault, ended } = letter;
        let plain = entry(&self.lanes.stored(lane)?.key, priority, State::ended_by(fault.code), ended);
        let entry =
            Entry { letter: Some(id), attempts, reason: Some(fault.code), detail: fault.message, ..plain };
        Ok(Found { place: Cursor(id, 0), seq, entry })
    }

    fn scan_delivered(&self, from: Cursor) -> (Vec<Found>, Option<Cursor>) {
        let each = self
            .history
            .notes_up_to(from.0)
            .filter_map(|(number, noted)| Some((number, noted, delivered(noted)?)));
        let each = each.flat_map(|(number, noted, entry)| {
            let end = if number == from.0 { noted.seqs.end.min(from.1) } else { noted.seqs.end };
            (noted.seqs.start..end).rev().map(move |seq| Found {
                place: Cursor(number, seq),
                seq,
                entry: entry.clone(),
            })
        });
        let found: Vec<_> = each.take(EFFORT as usize).collect();
        let next = found.get(EFFORT as usize - 1).map(|last| last.place);
        (found, next)
    }

    fn scan_open(&mut self, filter: &Filter, from: Cursor) -> Result<(Vec<Found>, Option<Cursor>)> {
        let (mut found, mut top, mut effort) = (Vec::new(), from.0, 0);
        while effort < EFFORT {
            // Skip the numbers in which nothing is open, and never cross into another run.
            let run = self.store.open_run_at(top)?;
            let segments = run.map(|run| self.store.segments_of_run(run)).transpose()?.unwrap_or_default();
            let in_run =
                segments.iter().filter_map(|segment| Some(segment.open.last_range_value()?.0.end - 1)).max();
            let Some(last) = in_run.or(run).max(self.store.retried_seq_at(top)?) else {
                return Ok((found, None));
            };
            let end = last.min(top) + 1;
            let start = end.saturating_sub(SLICE).max(run.unwrap_or(0));
            let slice = self.open_deliveries(start..end, filter)?;
            effort += (segments.len() + slice.len()).max(8) as u64;
            found.extend(slice);
            let Some(below) = start.checked_sub(1) else { return Ok((found, None)) };
            top = below;
        }
        Ok((found, Some(Cursor(top + 1, 0))))
    }

    /// `seqs` must not span two runs.
    fn open_deliveries(&mut self, seqs: Range<Seq>, filter: &Filter) -> Result<Vec<Found>> {
        let mut found = Vec::new();
        let run = self.store.open_run_at(seqs.end - 1)?;
        for segment in run.map(|run| self.store.segments_of_run(run)).transpose()?.unwrap_or_default() {
            let lane = self.lanes.stored(segment.lane)?;
            let class = &lane.classes[segment.priority as usize];
            for (open, expires) in segment.open.overlapping(&seqs).filter(|_| filter.admits_lane(&lane.key)) {
                for seq in open.start.max(seqs.start)..open.end.min(seqs.end) {
                    let leased = class.loaded.contains_key(&segment.run) && !class.waiting.contains_key(&seq);
                    let state = if leased { State::Attempting } else { State::Pending };
                    let plain = entry(&lane.key, segment.priority, state, segment.queued);
                    let entry = Entry {
                        next_attempt: (!leased).then_some(segment.queued),
                        expires: Some(*expires),
                        ..plain
                    };
                    found.push(Found { place: Cursor(seq, segment.lane), seq, entry });
                }
            }
        }
        for retry in self.store.retries_of(seqs)? {
            let state = if retry.due.is_some() { State::Pending } else { State::Attempting };
            let plain = entry(&self.lanes.stored(retry.lane)?.key, retry.priority, state, retry.updated);
            let entry = Entry {
                attempts: retry.attempts + plain.attempts,
                detail: retry.detail,
                next_attempt: retry.due.map(|due| due.max(retry.updated)),
                expires: Some(retry.expires),
                ..plain
            };
            found.push(Found { place: Cursor(retry.seq, retry.lane), seq: retry.seq, entry });
        }
        Ok(found)
    }
}
