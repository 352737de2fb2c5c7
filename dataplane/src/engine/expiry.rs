//! Noticing on time that a TTL has run out, whether or not anyone is receiving.

use turnout_wire::{Code, Fault};

use super::{EFFORT, alarms::Alarm, backlog::Span, between, core::Core};
use crate::store::{LaneId, Result, Segment};

impl Core {
    pub fn expiry_fault(&self, span: &Span) -> Fault {
        let ttl = humantime::format_duration(between(span.queued, span.expires));
        Fault::new(Code::TtlExpired, format!("not delivered within its TTL of {ttl}"))
    }

    pub fn expire_in_memory(&mut self, id: LaneId) -> Result<()> {
        let Some(lane) = self.lanes.get(id) else { return Ok(()) };
        let waiting = lane.classes.iter().flat_map(|class| {
            class
                .waiting
                .iter()
                .map(|(seqs, place)| Span::fresh(&class.loaded[&place.run], seqs.clone(), place.expires))
        });
        let mut effort = 0;
        for span in waiting.collect::<Vec<_>>() {
            if span.expires <= self.now && effort < EFFORT {
                effort += span.len();
                self.take(&span)?;
                self.bury(&span, &self.expiry_fault(&span))?;
            } else {
                self.alarms.no_later(Alarm::Expire(id), span.expires);
            }
        }
        Ok(())
    }

    /// Expires retries and paged segments.
    pub fn expire_stored(&mut self) -> Result<()> {
        let mut effort = 0;
        while let Some(retry) = self.store.first_retry_to_expire()? {
            if retry.expires > self.now || effort >= EFFORT {
                self.alarms.no_later(Alarm::ExpireStored, retry.expires);
                break;
            }
            self.lanes.stored(retry.lane)?;
            let span = Span::retried(&retry);
            self.bury(&span, &self.expiry_fault(&span))?;
            effort += 1;
        }
        while let Some((expires, segment)) = self.store.first_paged_to_expire()? {
            if expires > self.now || effort >= EFFORT {
                self.alarms.no_later(Alarm::ExpireStored, expires);
                break;
            }
            self.lanes.stored(segment.lane)?;
            effort += self.expire_paged(segment)?.max(1);
        }
        Ok(())
    }

    fn expire_paged(&mut self, mut segment: Segment) -> Result<u64> {
        let due = segment.open.iter().filter(|(_, expires)| **expires <= self.now);
        let due: Vec<_> = due.map(|(seqs, expires)| Span::fresh(&segment, seqs.clone(), *expires)).collect();
        let (mut count, mut bytes) = (0, 0);
        for span in due {
            self.write_letters(&span, &self.expiry_fault(&span))?;
            count += span.len();
            bytes += segment.close(span.seqs);
        }
        self.shrink_paged(&segment, count, bytes)?;
        Ok(count)
    }
}
