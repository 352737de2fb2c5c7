//! Storing an admitted message: its attachments, its place in a run, and its deliveries.

use std::ops::Range;

use foldhash::HashMap;
use turnout_wire::{Address, Bytes, Message, Priority};

use super::{admit::Door, core::Core, desk::Verdict, history::About, room::EXCEPTION_BYTES};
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
    #[inline]
    pub fn stored_size(source: &Address, message: &Message) -> usize {
        RECORD_OVERHEAD + source.as_str().len() + message.metadata_size() + message.size()
    }

    /// Stores the message with all its deliveries, in the transaction that the turn will commit.
    pub fn ingest(
        &mut self,
        door: &Door,
        message: &mut Message,
        contents: &[Detached],
        verdicts: &[Verdict],
    ) -> Result<Seq> {
        let (source, now) = (&door.publish.source, self.desk.now);
        let size = door.bytes;
        let alone = !contents.is_empty();
        let fits = |run: &RunBuilder| {
            run.bytes() + size <= RUN_BYTES && run.seqs().end - run.seqs().start < RUN_MESSAGES
        };
        if alone || self.open_run.as_ref().is_some_and(|open| !fits(&open.messages)) {
            self.close_run()?;
        }
        let seq = self.ids.next_seq(&self.store)?;
        self.room.spend(size as u64);
        self.history.arrived(seq, now, source, About::of(message));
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
            for (way, verdict) in door.ways.iter().zip(verdicts) {
                if let Verdict::Dead { priority, fault } = verdict {
                    self.room.spend(bytes + EXCEPTION_BYTES);
                    let (lane, priority, fault) = (way.lane, *priority, fault.clone());
                    self.add_letter(Letter {
                        id: 0,
                        lane,
                        seq,
                        priority,
                        attempts: 0,
                        fault,
                        ended: now,
                        bytes: bytes + EXCEPTION_BYTES,
                    })?;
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
                queued: self.desk.now,
                open: spans.into_iter().collect(),
                count,
                bytes,
            })?;
        }
        Ok(())
    }
}
