//! Moving spans into, out of and back into their lane, and keeping the rows in step.

use std::ops::Range;

use turnout_wire::{Bytes, Priority};

use super::{alarms::Alarm, core::Core, lanes::Place};
use crate::store::{LaneId, Millis, Result, Retry, Run, Segment, Seq, StoreError};

/// How much of each priority of a lane waits in memory. The rest is read back this many segments at a time.
const LOADED_SEGMENTS: usize = 32;
/// Long enough for the other destinations of a run to finish with it, if they keep up.
const COMPACT_AFTER: Millis = 2000;
pub const PAUSE_WITHOUT_ROOM: Millis = 1000;

/// Consecutive messages in one lane that are alike in all but content.
#[derive(Debug, Clone)]
pub(super) struct Span {
    pub lane: LaneId,
    pub priority: Priority,
    pub seqs: Range<Seq>,
    /// The run that holds them. `None` for a retry, which is always one message, and is kept apart.
    pub run: Option<Seq>,
    pub failed_attempts: u32,
    pub queued: Millis,
    pub expires: Millis,
}

impl Span {
    pub fn fresh(segment: &Segment, seqs: Range<Seq>, expires: Millis) -> Self {
        let Segment { lane, priority, run, queued, .. } = *segment;
        Self { lane, priority, seqs, run: Some(run), failed_attempts: 0, queued, expires }
    }

    pub fn retried(retry: &Retry) -> Self {
        let Retry { lane, priority, seq, attempts, queued, expires, .. } = *retry;
        Self { lane, priority, seqs: seq..seq + 1, run: None, failed_attempts: attempts, queued, expires }
    }

    pub fn len(&self) -> u64 {
        self.seqs.end - self.seqs.start
    }

    /// Takes up to `count` messages off the front.
    pub fn split_front(&mut self, count: u64) -> Self {
        let front = self.seqs.start..self.seqs.start + count.min(self.len());
        self.seqs.start = front.end;
        Self { seqs: front, ..*self }
    }
}

impl Core {
    /// Stores a new segment at the back of its lane.
    pub fn enqueue(&mut self, segment: Segment) -> Result<()> {
        let class = self.lanes[segment.lane].class(segment.priority);
        let paged = class.paged > 0 || class.waiting.len() >= LOADED_SEGMENTS;
        self.store.save_segment(&segment, paged)?;
        self.woken.insert(segment.lane);
        if !paged {
            self.load_segment(segment);
        } else if let Some(expires) = segment.next_expiry() {
            class.paged += segment.count;
            self.alarms.no_later(Alarm::ExpireStored, expires);
        }
        Ok(())
    }

    fn load_segment(&mut self, segment: Segment) {
        let class = self.lanes[segment.lane].class(segment.priority);
        for (seqs, expires) in segment.open.iter() {
            class.waiting.insert(seqs.clone(), Place { run: segment.run, expires: *expires });
            self.alarms.no_later(Alarm::Expire(segment.lane), *expires);
        }
        class.loaded.insert(segment.run, segment);
    }

    /// The first waiting messages of one priority, read from disk if need be. They stay in the lane.
    pub fn front(&mut self, lane: LaneId, priority: Priority) -> Result<Option<Span>> {
        loop {
            let class = self.lanes[lane].class(priority);
            if let Some((seqs, place)) = class.waiting.first_range_value() {
                return Ok(Some(Span::fresh(&class.loaded[&place.run], seqs.clone(), place.expires)));
            }
            if class.paged == 0 {
                return Ok(None);
            }
            let segments = self.store.first_paged(lane, priority, LOADED_SEGMENTS)?;
            if segments.is_empty() {
                return Err(StoreError::Damaged(format!("lane {lane} has lost segments")));
            }
            for segment in segments {
                let class = self.lanes[lane].class(priority);
                class.paged = class.paged.saturating_sub(segment.count);
                self.store.save_segment(&segment, false)?;
                self.load_segment(segment);
            }
        }
    }

    /// Records that a paged segment lost `count` messages.
    pub fn shrink_paged(&mut self, segment: &Segment, count: u64, bytes: u64) -> Result<()> {
        let class = self.lanes[segment.lane].class(segment.priority);
        class.paged = class.paged.saturating_sub(count);
        self.lanes.remove(segment.lane, count, bytes);
        self.store.save_segment(segment, true)?;
        self.tidy_run(segment.run)
    }

    /// Takes a span out of those waiting. It stays open until it is closed or put back.
    pub fn take(&mut self, span: &Span) -> Result<()> {
        match span.run {
            Some(_) => self.lanes[span.lane].class(span.priority).waiting.remove(span.seqs.clone()),
            None => self.store.set_retry_due(span.lane, span.seqs.start, None)?,
        }
        Ok(())
    }

    pub fn put_back(&mut self, span: Span) -> Result<()> {
        self.woken.insert(span.lane);
        let Some(run) = span.run else {
            self.alarms.no_later(Alarm::ExpireStored, span.expires);
            return self.store.set_retry_due(span.lane, span.seqs.start, Some(0));
        };
        self.alarms.no_later(Alarm::Expire(span.lane), span.expires);
        self.lanes[span.lane]
            .class(span.priority)
            .waiting
            .insert(span.seqs, Place { run, expires: span.expires });
        Ok(())
    }

    /// Puts back a span whose retry or dead letter there is no room for, and rests its lane.
    pub fn postpone(&mut self, span: Span) -> Result<()> {
        self.lanes[span.lane].paused_until = self.desk.now + PAUSE_WITHOUT_ROOM;
        self.put_back(span)
    }

    /// About how much of its run a span takes. A retry has its copy already.
    pub fn bytes_to_copy(&mut self, span: &Span) -> u64 {
        let class = self.lanes[span.lane].class(span.priority);
        span.run.and_then(|run| class.loaded.get(&run)).map_or(0, |segment| segment.share(span.len()))
    }

    /// Ends a span that was taken.
    pub fn close(&mut self, span: &Span) -> Result<()> {
        self.woken.insert(span.lane);
        let class = self.lanes[span.lane].class(span.priority);
        let bytes = match span.run {
            Some(run) => {
                self.unsaved.insert((run, span.lane, span.priority));
                class.loaded.get_mut(&run).map_or(0, |segment| segment.close(span.seqs.clone()))
            }
            None => {
                class.retries = class.retries.saturating_sub(1);
                let bytes = self.store.retry(span.lane, span.seqs.start)?.map_or(0, |retry| retry.bytes);
                self.store.delete_retry(span.lane, span.seqs.start)?;
                bytes
            }
        };
        self.lanes.remove(span.lane, span.len(), bytes);
        Ok(())
    }

    /// Opens a delivery whose message has been kept.
    pub fn add_retry(&mut self, retry: &Retry) -> Result<()> {
        self.lanes[retry.lane].class(retry.priority).retries += 1;
        self.lanes.add(retry.lane, 1, retry.bytes);
        self.update_retry(retry)
    }

    pub fn update_retry(&mut self, retry: &Retry) -> Result<()> {
        self.woken.insert(retry.lane);
        self.alarms.no_later(Alarm::ExpireStored, retry.expires);
        self.store.save_retry(retry)
    }

    /// A run that holds the messages of a span.
    pub fn run_of(&mut self, span: &Span) -> Result<Run> {
        Ok(match span.run {
            Some(run) => self.store.run(run)?.excerpt(&span.seqs),
            None => Run::of_one(span.seqs.start, self.store.kept_record(span.seqs.start)?),
        })
    }

    /// The stored bytes of each message of a span.
    pub fn records(&mut self, span: &Span) -> Result<impl Iterator<Item = (Seq, Bytes)> + use<>> {
        let run = self.run_of(span)?;
        Ok(span.seqs.clone().map(move |seq| (seq, run.record(seq))))
    }

    pub fn save_segments(&mut self) -> Result<()> {
        let mut unsaved = std::mem::take(&mut self.unsaved).into_iter().peekable();
        while let Some((run, lane, priority)) = unsaved.next() {
            let loaded = &mut self.lanes[lane].class(priority).loaded;
            if let Some(segment) = loaded.get(&run) {
                self.store.save_segment(segment, false)?;
                if segment.open.is_empty() {
                    loaded.remove(&run);
                }
            }
            if unsaved.peek().is_none_or(|(next, ..)| *next != run) {
                self.tidy_run(run)?;
            }
        }
        Ok(())
    }

    fn tidy_run(&mut self, run: Seq) -> Result<()> {
        if self.store.release_run(run)? {
            self.thinned.remove(&run);
        } else {
            self.thinned.insert(run);
            self.alarms.no_later(Alarm::Compact, self.desk.now + COMPACT_AFTER);
        }
        Ok(())
    }
}
