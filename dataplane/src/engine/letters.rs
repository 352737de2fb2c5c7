//! Dead letters: making, replaying and deleting them.

use std::time::Duration;

use turnout_model::Facts;
use turnout_wire::{Bytes, Code, Fault};

use super::{
    Replayed, State,
    admit::{Verdict, Way},
    backlog::Span,
    core::Core,
};
use crate::store::{Letter, Record, Result, Retry, Seq, Summary};

impl Core {
    /// Ends a span that was taken, for this reason.
    pub fn bury(&mut self, span: &Span, fault: &Fault) -> Result<()> {
        self.write_letters(span, fault)?;
        self.close(span)
    }

    pub fn write_letters(&mut self, span: &Span, fault: &Fault) -> Result<()> {
        // Routers take a new id at every start, so what waited for a departed one is no use to anybody.
        if self.lanes[span.lane].is_mailbox()
            && matches!(fault.code, Code::TtlExpired | Code::RouteConfigMissing)
        {
            self.metrics.mailbox_expired.inc_by(span.len());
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
                ended: self.now,
            })?;
        }
        Ok(())
    }

    pub fn summarize(&self, seq: Seq, record: &Bytes) -> Summary {
        let Some(record) = Record::decode(seq, record, None) else {
            return Summary { id: self.ids.id(seq, self.now), received: self.now, ..Summary::default() };
        };
        Summary {
            id: record.message.id.unwrap_or(self.ids.id(seq, record.received)),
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
        if code == Code::MessageDamaged {
            self.metrics.store_damage.inc();
            tracing::error!(route = %lane.key.route, cause = letter.fault.message, "the store is damaged");
        }
        *lane.letters.entry(code).or_default() += 1;
        self.metrics.count_dead_letter(code);
        self.store.insert_letter(&letter)?;
        self.announce_deliveries(letter.lane, letter.seq..letter.seq + 1, State::ended_by(code).as_str())
    }

    pub fn delete_letter(&mut self, letter: &Letter) -> Result<()> {
        let letters = &mut self.lanes.stored(letter.lane)?.letters;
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
        self.metrics.replayed.inc_by(result.replayed);
        Ok(result)
    }

    /// The letter as a new delivery under the current config, or why it stays a dead letter.
    fn second_chance(&mut self, letter: &Letter) -> Result<std::result::Result<Retry, Fault>> {
        let Letter { lane, seq, .. } = *letter;
        let Ok(target) = self.lanes.stored(lane)?.target.clone() else {
            return Ok(Err(Fault::new(
                Code::RouteConfigMissing,
                "its Route is gone, or no longer has this destination",
            )));
        };
        let stored = self.store.kept_record(seq)?;
        let record = self.read(seq, &stored, None)?.filter(|_| letter.fault.code != Code::MessageDamaged);
        let Some(Record { source, message, .. }) = record else {
            return Ok(Err(Fault::new(Code::MessageDamaged, "the stored message is damaged")));
        };
        let way = Way { lane, target, connected: self.destination_state(lane).connected };
        let (priority, expires) = match self.route(&way, &source, &message) {
            Verdict::Queue { priority, expires } => (priority, expires),
            Verdict::Dead { fault, .. } => return Ok(Err(fault)),
            _ => return Ok(Err(Fault::new(Code::NoRoute, "its Route's `when` is false for it"))),
        };
        // Better kept, and reported, than queued only to be refused again at hand-over.
        let destination = self.destination_state(lane);
        let facts = Facts {
            source: &source,
            message: &message,
            now_ms: self.now,
            destination,
            alias_key: &self.alias_key,
        };
        let capabilities = self.consumers.capabilities(&way.target.destination);
        if way.target.hold.is_none()
            && let Err(fault) = way.target.egress(&facts, Duration::ZERO, capabilities)
        {
            return Ok(Err(fault));
        }
        if let Some(fault) = self.over_quota(&way, priority, 0, 0) {
            return Ok(Err(fault));
        }
        let (now, bytes, detail) = (self.now, stored.len() as u64, String::new());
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
