//! Noticing on time that a TTL has run out, whether or not anyone is receiving.

use super::{EFFORT, alarms::Alarm, backlog::Span, core::Core, desk::expired};
use crate::store::{LaneId, Result, Segment};

impl Core {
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
            if span.expires <= self.desk.now && effort < EFFORT {
                self.take(&span)?;
                effort += self.bury(&span, &expired(span.queued, span.expires))?;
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
            if retry.expires > self.desk.now || effort >= EFFORT {
                self.alarms.no_later(Alarm::ExpireStored, retry.expires);
                break;
            }
            self.lanes.stored(retry.lane)?;
            let span = Span::retried(&retry);
            effort += self.bury(&span, &expired(span.queued, span.expires))?;
        }
        while let Some((expires, segment)) = self.store.first_paged_to_expire()? {
            if expires > self.desk.now || effort >= EFFORT {
                self.alarms.no_later(Alarm::ExpireStored, expires);
                break;
            }
            self.lanes.stored(segment.lane)?;
            effort += self.expire_paged(segment)?;
        }
        Ok(())
    }

    fn expire_paged(&mut self, mut segment: Segment) -> Result<u64> {
        let due = segment.open.iter().filter(|(_, expires)| **expires <= self.desk.now);
        let due: Vec<_> = due.map(|(seqs, expires)| Span::fresh(&segment, seqs.clone(), *expires)).collect();
        let (count, mut bytes) = (due.iter().map(Span::len).sum(), 0);
        let has_room = self.room_to_keep(count, segment.share(count))?;
        for span in due {
            self.write_letters(&span, &expired(span.queued, span.expires), has_room)?;
            bytes += segment.close(span.seqs);
        }
        self.shrink_paged(&segment, count, bytes)?;
        Ok(super::effort(count, bytes))
    }
}
