//! How a lease ends: delivered, retried, dead, or back in line.

use std::time::Duration;

use turnout_wire::{Code, Fault, Settlement};

use super::{
    State,
    backlog::Span,
    between,
    core::Core,
    desk::{LEASE_ENDED, clipped},
    history::Note,
};
use crate::store::{Result, Retry};

impl Core {
    pub fn settle(&mut self, span: Span, settlement: &Settlement) -> Result<()> {
        self.lanes[span.lane].leased -= span.len();
        let attempted = Span { failed_attempts: span.failed_attempts + 1, ..span.clone() };
        match settlement {
            Settlement::Delivered => self.deliver(&span),
            Settlement::Released => self.put_back(span),
            Settlement::Rejected { detail } => {
                self.bury(&attempted, &Fault::new(Code::DestinationRefused, clipped(detail))).map(drop)
            }
            Settlement::Failed { detail, after } => self.fail(attempted, clipped(detail), Some(*after)),
        }
    }

    pub fn time_out(&mut self, handover: u64) -> Result<()> {
        for mut span in self.leases.take_handover(handover, &mut self.alarms) {
            self.lanes[span.lane].leased -= span.len();
            span.failed_attempts += 1;
            self.fail(span, LEASE_ENDED, None)?;
        }
        Ok(())
    }

    fn deliver(&mut self, span: &Span) -> Result<()> {
        let (lane, latency) = (&self.lanes[span.lane], between(span.queued, self.desk.now).as_secs_f64());
        lane.route.borrow_mut().delivered += span.len();
        self.desk.metrics.egress.inc_by(span.len());
        span.seqs.clone().for_each(|_| self.delivery_latency.observe(latency));
        let (priority, attempts) = (span.priority, span.failed_attempts + 1);
        let note = Note::Delivered { priority, attempts, expires: span.expires, at: self.desk.now };
        self.history.note(&lane.key, span.seqs.clone(), note);
        self.announce_deliveries(span.lane, span.seqs.clone(), State::Delivered.as_str())?;
        self.close(span)
    }

    /// `span` already counts the attempt that failed.
    fn fail(&mut self, span: Span, detail: &str, at_least: Option<Duration>) -> Result<()> {
        let target = self.lanes[span.lane].target.as_deref().ok();
        let (due, updated) = match self.desk.next_attempt(target, span.failed_attempts, detail, at_least) {
            Ok(due) => (Some(due), self.desk.now),
            Err(exhausted) => return self.bury(&span, &exhausted).map(drop),
        };
        let bytes = self.bytes_to_copy(&span);
        if span.run.is_some() && !self.room_to_keep(span.len(), bytes)? {
            return self.postpone(span);
        }
        let Span { lane, priority, failed_attempts: attempts, queued, expires, .. } = span;
        for (seq, record) in self.records(&span)? {
            let (bytes, detail) = (record.len() as u64, detail.to_owned());
            let retry = Retry { lane, seq, priority, attempts, due, queued, updated, expires, bytes, detail };
            if span.run.is_some() {
                self.keep(seq, &record)?;
                self.add_retry(&retry)?;
            } else {
                self.update_retry(&retry)?;
            }
        }
        self.desk.metrics.retries.inc_by(span.len());
        self.announce_deliveries(lane, span.seqs.clone(), "retry")?;
        if span.run.is_some() { self.close(&span) } else { Ok(()) }
    }
}
