//! Storing an admitted message: its attachments, its place in a run, and its deliveries.

use std::ops::Range;

use foldhash::HashMap;
use turnout_model::{DROPPED_HEADER, budget_note, oversize_note};
use turnout_wire::{Address, Bytes, Code, Fault, Message, Priority};

use super::{
    admit::{Door, Verdict},
    core::Core,
};
use crate::store::{Detached, LaneId, Letter, Millis, Result, RunBuilder, Segment, Seq};

const RUN_BYTES: usize = 256 * 1024;
const RUN_MESSAGES: u64 = 1024;
/// A record's time, lengths, checksum and offset, and an id if it has one.
const RECORD_OVERHEAD: usize = 48;

/// The run that this turn is filling, and what each lane has in it.
pub(super) struct OpenRun {
    messages: RunBuilder,
    shares: HashMap<(LaneId, Priority), Share>,
}

#[derive(Default)]
struct Share {
    spans: Vec<(Range<Seq>, Millis)>,
    bytes: u64,
}

impl Share {
    fn push(&mut self, seq: Seq, expires: Millis, bytes: u64) {
        self.bytes += bytes;
        match self.spans.last_mut() {
            Some((seqs, same)) if seqs.end == seq && *same == expires => seqs.end += 1,
            _ => self.spans.push((seq..seq + 1, expires)),
        }
    }
}

impl Core {
    pub fn stored_size(source: &Address, message: &Message) -> usize {
        RECORD_OVERHEAD + source.as_str().len() + message.metadata_size() + message.size()
    }

    /// Returns the content of each attachment that stays. One that does not fit refuses the message, or
    /// becomes a note if the publisher cannot be told.
    pub fn screen_attachments(
        &self,
        message: &mut Message,
        can_be_told: bool,
    ) -> Result<std::result::Result<Vec<Detached>, Fault>> {
        let (settings, mut contents, mut notes) =
            (&self.config.settings, Vec::<Detached>::new(), String::new());
        let mut stored = self.store.attachment_bytes();
        for attachment in std::mem::take(&mut message.attachments) {
            let (name, size, limit) =
                (&attachment.filename, attachment.data.len(), settings.max_attachment_bytes);
            let content = Detached::new(attachment.data.clone());
            let is_new = !contents.iter().any(|other| other.same_content(&content))
                && !self.store.has_attachment(&content)?;
            let (code, cause, note) = if let Err(fault) = settings.check_attachment(&attachment) {
                (fault.code, fault.message, oversize_note(name, size, limit))
            } else if let Some(budget) =
                settings.attachment_budget.filter(|budget| is_new && stored + size as u64 > *budget)
            {
                let cause =
                    format!("the attachment {name:?} does not fit the switch's budget of {budget} bytes");
                (Code::StoreFull, cause, budget_note(name))
            } else {
                stored += if is_new { size as u64 } else { 0 };
                message.attachments.push(attachment);
                contents.push(content);
                continue;
            };
            if can_be_told {
                return Ok(Err(Fault::new(code, cause)));
            }
            self.metrics.attachments_removed.inc();
            notes.push_str(&note);
        }
        if !notes.is_empty() {
            message.headers.retain(|(name, _)| name != DROPPED_HEADER);
            message.headers.truncate(Message::MAX_HEADERS - 1);
            message.headers.push((DROPPED_HEADER.into(), notes.into()));
        }
        Ok(Ok(contents))
    }

    /// Stores the message with all its deliveries, in the transaction that the turn will commit.
    pub fn ingest(
        &mut self,
        door: &Door,
        message: &mut Message,
        contents: &[Detached],
        verdicts: &[Verdict],
    ) -> Result<Seq> {
        let (source, now) = (&door.publish.source, self.now);
        let size = Self::stored_size(source, message);
        let alone = !contents.is_empty();
        let fits = |run: &RunBuilder| {
            run.bytes() + size <= RUN_BYTES && run.seqs().end - run.seqs().start < RUN_MESSAGES
        };
        if alone || self.open_run.as_ref().is_some_and(|open| !fits(&open.messages)) {
            self.close_run()?;
        }
        let seq = self.ids.next_seq(&self.store)?;
        self.room.spend(size as u64);
        self.history.arrived(seq, now, source, message);
        for (attachment, content) in message.attachments.iter_mut().zip(contents) {
            attachment.data = self.store.insert_attachment(seq, content)?;
        }
        let open = self.open_run.get_or_insert_with(|| {
            let capacity = if alone { 0 } else { door.expected_bytes.min(RUN_BYTES).max(size) };
            OpenRun { messages: RunBuilder::with_capacity(seq, capacity), shares: HashMap::default() }
        });
        let record = open.messages.push(now, source, message);
        let has_letters = verdicts.iter().any(|verdict| matches!(verdict, Verdict::Dead { .. }));
        let to_keep = has_letters.then(|| Bytes::copy_from_slice(record));
        let bytes = if alone { size } else { record.len() } as u64;
        for (way, verdict) in door.ways.iter().zip(verdicts) {
            if let Verdict::Queue { priority, expires } = *verdict {
                open.shares.entry((way.lane, priority)).or_default().push(seq, expires, bytes);
                self.lanes.add(way.lane, 1, bytes);
                self.lanes[way.lane].route.borrow_mut().queued += 1;
            }
        }
        if let Some(record) = to_keep {
            self.keep(seq, &record)?;
            self.room.spend(size as u64);
            for (way, verdict) in door.ways.iter().zip(verdicts) {
                if let Verdict::Dead { priority, fault } = verdict {
                    let (lane, priority, fault) = (way.lane, *priority, fault.clone());
                    self.add_letter(Letter { id: 0, lane, seq, priority, attempts: 0, fault, ended: now })?;
                }
            }
        }
        if alone {
            self.close_run()?;
        }
        Ok(seq)
    }

    pub fn close_run(&mut self) -> Result<()> {
        let Some(OpenRun { messages, shares }) = self.open_run.take().filter(|open| !open.shares.is_empty())
        else {
            return Ok(());
        };
        let run = messages.seqs().start;
        self.store.insert_run(messages.finish())?;
        for ((lane, priority), Share { spans, bytes }) in shares {
            let count = spans.iter().map(|(seqs, _)| seqs.end - seqs.start).sum();
            self.enqueue(Segment {
                run,
                lane,
                priority,
                queued: self.now,
                open: spans.into_iter().collect(),
                count,
                bytes,
            })?;
        }
        Ok(())
    }
}
