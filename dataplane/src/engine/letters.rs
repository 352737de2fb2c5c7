//! Dead letters: making, replaying and deleting them.

use turnout_wire::{Bytes, Code, Fault};

use super::{
    Replayed, State,
    backlog::Span,
    core::Core,
    desk::{self, Outlet, Tally},
    effort,
    lanes::Lane,
    room::EXCEPTION_BYTES,
};
use crate::store::{Letter, Record, Result, Retry, Seq, Summary};

impl Core {
    /// Ends a span that was taken, for this reason, if there is room to. Returns the effort that took.
    pub fn bury(&mut self, span: &Span, fault: &Fault) -> Result<u64> {
        let bytes = self.bytes_to_copy(span);
        let has_room = span.run.is_none() || self.room_to_keep(span.len(), bytes)?;
        if has_room || fault.code == Code::TtlExpired {
            self.write_letters(span, fault, has_room)?;
            self.close(span)?;
        } else {
            self.postpone(span.clone())?;
        }
        Ok(effort(span.len(), bytes))
    }

    /// Expired entries are the first to be shed, so without room they are only counted.
    pub fn write_letters(&mut self, span: &Span, fault: &Fault, has_room: bool) -> Result<()> {
        let key = &self.lanes[span.lane].key;
        if desk::leaves_no_letter(key, fault.code) {
            self.desk.metrics.mailbox_expired.inc_by(span.len());
            return Ok(());
        }
        if !has_room {
            span.seqs.clone().for_each(|_| self.desk.count_letter(key, fault));
            self.desk.metrics.evicted("dead_letters").inc_by(span.len());
            return Ok(());
        }
        let Span { lane, priority, failed_attempts: attempts, .. } = *span;
        for (seq, record) in self.records(span)? {
            self.keep(seq, &record)?;
            self.add_letter(Letter {
                id: 0,
                lane,
                seq,
                priority,
                attempts,
                fault: fault.clone(),
                ended: self.desk.now,
                bytes: record.len() as u64 + EXCEPTION_BYTES,
            })?;
        }
        Ok(())
    }

    /// A stored message with its attachments, unless any of it is damaged.
    pub fn read(&self, seq: Seq, record: &Bytes) -> Result<Option<Record>> {
        let Some(mut record) = Record::decode(seq, record) else { return Ok(None) };
        Ok(self.store.attach(&mut record.message)?.then_some(record))
    }

    pub fn summarize(&self, seq: Seq, record: &Bytes) -> Summary {
        let Some(record) = Record::decode(seq, record) else {
            return Summary {
                id: self.stamp.id(seq, self.desk.now),
                received: self.desk.now,
                ..Summary::default()
            };
        };
        Summary {
            id: record.message.id.unwrap_or(self.stamp.id(seq, record.received)),
            size: record.size(),
            source: record.source.into(),
            kind: record.message.kind,
            received: record.received,
        }
    }

    pub fn keep(&self, seq: Seq, record: &Bytes) -> Result<()> {
        self.store.keep(seq, &self.summarize(seq, record), record)
    }

    pub fn add_letter(&mut self, letter: Letter) -> Result<()> {
        let (lane, code) = (&mut self.lanes[letter.lane], letter.fault.code);
        self.desk.count_letter(&lane.key, &letter.fault);
        *lane.letters.entry(code).or_default() += 1;
        lane.letter_bytes += letter.bytes;
        self.store.insert_letter(&letter)?;
        self.announce_deliveries(letter.lane, letter.seq..letter.seq + 1, State::ended_by(code).as_str())
    }

    pub fn delete_letter(&mut self, letter: &Letter) -> Result<()> {
        let Lane { letters, letter_bytes, .. } = self.lanes.stored(letter.lane)?;
        *letter_bytes = letter_bytes.saturating_sub(letter.bytes);
        match letters.get_mut(&letter.fault.code) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(letters.remove(&letter.fault.code)),
        }
        self.store.delete_letter(letter)
    }

    pub fn purge(&mut self, ids: &[u64]) -> Result<u64> {
        let mut purged = 0;
        for id in ids {
            if let Some(letter) = self.store.letter(*id)? {
                self.delete_letter(&letter)?;
                purged += 1;
            }
        }
        Ok(purged)
    }

    /// A replayed letter is gone, so asking again adds no copy.
    pub fn replay(&mut self, ids: &[u64]) -> Result<Replayed> {
        let mut result = Replayed::default();
        for &id in ids {
            let Some(letter) = self.store.letter(id)? else { continue };
            match self.second_chance(&letter)? {
                Ok(retry) => {
                    self.add_retry(&retry)?;
                    self.delete_letter(&letter)?;
                    result.replayed += 1;
                }
                Err(fault) => result.kept.push((id, fault)),
            }
        }
        self.desk.metrics.replayed.inc_by(result.replayed);
        Ok(result)
    }

    /// The letter as a new delivery under the current config, or why it stays a dead letter.
    fn second_chance(&mut self, letter: &Letter) -> Result<std::result::Result<Retry, Fault>> {
        let Letter { lane, seq, .. } = *letter;
        let Ok(target) = self.lanes.stored(lane)?.target.clone() else {
            return Ok(Err(desk::route_missing(&self.lanes[lane].key)));
        };
        let stored = self.store.kept_record(seq)?;
        let record = self.read(seq, &stored)?.filter(|_| letter.fault.code != Code::MessageDamaged);
        let Some(Record { source, message, .. }) = record else {
            return Ok(Err(desk::damaged()));
        };
        let capabilities = self.consumers.capabilities(&target.destination);
        let outlet = Outlet { target: &target, state: self.destination_state(lane), capabilities };
        let verdict = self.desk.route_again(&outlet, &source, &message);
        let verdict = self.within_quota(&mut Tally::default(), &self.way(lane, target), verdict);
        let (priority, expires) = match verdict.second_chance() {
            Ok(queued) => queued,
            Err(fault) => return Ok(Err(fault)),
        };
        let (now, bytes, detail) = (self.desk.now, stored.len() as u64, String::new());
        Ok(Ok(Retry {
            lane,
            seq,
            priority,
            attempts: 0,
            due: Some(0),
            queued: now,
            updated: now,
            expires,
            bytes,
            detail,
        }))
    }
}
