//! Looking into the queue: totals, traces and listings. Each call does a bounded amount of work.

use std::ops::Range;

use turnout_model::{DestinationState, Explanation};
use turnout_wire::{Address, Message, Priority};

use super::{
    Cursor, EFFORT, Entry, Filter, LaneReport, Page, RouteCounts, Snapshot, State, Trace,
    core::Core,
    desk::held,
    lanes::Lane,
    listing::{Found, PAGE_LETTERS, Scan, Wanted, entry, page_of_letters},
};
use crate::store::{LaneId, Letter, Record, Result, Seq, Summary};

/// How many messages a listing of open deliveries looks at in one step.
const SLICE: u64 = 256;

impl Core {
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let in_use = self.lanes.iter().filter(|(_, lane)| lane.depth > 0 || !lane.letters.is_empty());
        let lanes = in_use.map(|(id, lane)| self.lane_report(id, lane)).collect::<Result<_>>()?;
        let built_in = self.lanes.routes.keys().filter(|name| name.starts_with('@'));
        let routes = self.desk.config.routes().map(|route| &route.name).chain(built_in).map(|name| {
            (
                name.clone(),
                self.lanes.routes.get(name).map_or_else(RouteCounts::default, |counts| *counts.borrow()),
            )
        });
        Ok(Snapshot {
            now: self.desk.now,
            lanes,
            routes: routes.collect(),
            space: self.store.space(self.desk.config.settings.storage_size)?,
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
            held: held(lane.target.as_deref().ok()),
        })
    }

    /// From whichever still knows the message: recent history, a kept copy, or its run.
    pub fn summary(&mut self, seq: Seq) -> Result<Option<Summary>> {
        if let Some(recent) = self.history.summary(seq, self.stamp) {
            return Ok(Some(recent));
        }
        if let Some(kept) = self.store.kept_summary(seq)? {
            return Ok(Some(kept));
        }
        let Some(run) = self.store.open_run_at(seq)? else { return Ok(None) };
        let record = self.store.run(run)?.record(seq);
        Ok(Record::decode(seq, &record).map(|_| self.summarize(seq, &record)))
    }

    pub fn trace(&mut self, id: &str) -> Result<Option<Trace>> {
        let Some(wanted @ Wanted { seq, .. }) = Wanted::named(id, self.stamp, &self.dedup) else {
            return Ok(None);
        };
        let Some(message) = self.summary(seq)?.filter(|found| wanted.is(found, self.stamp)) else {
            return Ok(None);
        };
        let mut found = self.open_deliveries(seq..seq + 1, &Filter::default())?;
        for letter in self.store.letters_of(seq)? {
            found.push(self.found_letter(letter)?);
        }
        Ok(Some(self.history.trace(seq, message, found)))
    }

    pub fn explain(&self, source: &Address, message: &Message) -> Explanation {
        self.desk.explain(source, message, |target| {
            let connected = self.consumers.count(&target.destination) > 0;
            let unused = DestinationState { connected, ..DestinationState::default() };
            let state = self.lanes.find(target).map_or(unused, |lane| self.destination_state(lane));
            (state, self.consumers.capabilities(&target.destination))
        })
    }

    pub fn show_letter(&mut self, id: u64) -> Result<Option<(Entry, Option<Message>)>> {
        let Some(letter) = self.store.letter(id)? else { return Ok(None) };
        let record = self.read(letter.seq, &self.store.kept_record(letter.seq)?)?;
        let found = self.found_letter(letter)?;
        Ok(Some((self.describe(found)?, record.map(|record| record.message))))
    }

    /// One step of a listing. It may find fewer than `limit` though there are more.
    pub fn list(&mut self, filter: &Filter, from: Cursor, limit: usize) -> Result<Page> {
        let scan = match filter.state {
            Some(State::Pending | State::Attempting) => self.scan_open(filter, from)?,
            Some(State::Delivered) => self.history.scan_delivered(from),
            Some(State::DeadLetter | State::Expired) | None => {
                let letters = self.store.letters_before(from.0, EFFORT as usize)?;
                Scan::of(self.found_letters(letters)?.into_iter())
            }
        };
        let Scan { found, next } = scan.narrowed(filter, from, limit);
        Ok(Page {
            entries: found.into_iter().map(|found| self.describe(found)).collect::<Result<_>>()?,
            next,
        })
    }

    /// The first page of the letters in `ids`, oldest first, and the ids that are still to be looked at.
    pub fn letters_in(&mut self, filter: &Filter, ids: Range<u64>) -> Result<(Vec<Entry>, Range<u64>)> {
        let letters = self.found_letters(self.store.letters_in(&ids, PAGE_LETTERS)?)?;
        page_of_letters(letters, filter, ids, |found| self.describe(found))
    }

    fn describe(&mut self, found: Found) -> Result<Entry> {
        let message = self.summary(found.seq)?;
        Ok(found.describe(message, self.stamp))
    }

    fn found_letters(&mut self, letters: Vec<Letter>) -> Result<Vec<Found>> {
        letters.into_iter().map(|letter| self.found_letter(letter)).collect()
    }

    fn found_letter(&mut self, letter: Letter) -> Result<Found> {
        Ok(Found::letter(&self.lanes.stored(letter.lane)?.key, letter))
    }

    fn scan_open(&mut self, filter: &Filter, from: Cursor) -> Result<Scan> {
        let (mut found, mut top, mut effort) = (Vec::new(), from.0, 0);
        while effort < EFFORT {
            // Skip the numbers in which nothing is open, and never cross into another run.
            let run = self.store.open_run_at(top)?;
            let segments = run.map(|run| self.store.segments_of_run(run)).transpose()?.unwrap_or_default();
            let in_run =
                segments.iter().filter_map(|segment| Some(segment.open.last_range_value()?.0.end - 1)).max();
            let Some(last) = in_run.or(run).max(self.store.retried_seq_at(top)?) else {
                return Ok(Scan { found, next: None });
            };
            let end = last.min(top) + 1;
            let start = end.saturating_sub(SLICE).max(run.unwrap_or(0));
            let slice = self.open_deliveries(start..end, filter)?;
            effort += (segments.len() + slice.len()).max(8) as u64;
            found.extend(slice);
            let Some(below) = start.checked_sub(1) else { return Ok(Scan { found, next: None }) };
            top = below;
        }
        Ok(Scan { found, next: Some(Cursor(top + 1, 0)) })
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
