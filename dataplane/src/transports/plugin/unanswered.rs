//! The sends that await a result, and when each has waited too long.
//!
//! Most plugins take one send at a time from a queue that we cannot see. So a send's time starts again
//! whenever an earlier one is answered: standing in line behind a slow plugin costs no attempt.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

struct Attempt {
    receipt: u64,
    /// Its time runs from the latest of this and those of all earlier sends.
    since: Instant,
}

pub(super) struct Unanswered {
    timeout: Duration,
    /// By `corr`, which counts up.
    attempts: BTreeMap<i64, Attempt>,
}

impl Unanswered {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, attempts: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.attempts.len()
    }

    pub fn is_empty(&self) -> bool {
        self.attempts.is_empty()
    }

    pub fn sent(&mut self, corr: i64, receipt: u64, now: Instant) {
        self.attempts.insert(corr, Attempt { receipt, since: now });
    }

    /// The receipt, unless no such send is waiting.
    pub fn answered(&mut self, corr: i64, now: Instant) -> Option<u64> {
        let attempt = self.attempts.remove(&corr)?;
        self.start_no_sooner(corr, now);
        Some(attempt.receipt)
    }

    /// Gives all their full time again, after a while in which we did not read their results.
    pub fn restart(&mut self, now: Instant) {
        self.start_no_sooner(i64::MIN, now);
    }

    fn start_no_sooner(&mut self, from: i64, start: Instant) {
        if let Some((_, next)) = self.attempts.range_mut(from..).next() {
            next.since = next.since.max(start);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.attempts.values().next().map(|oldest| oldest.since + self.timeout)
    }

    /// The receipt of the oldest send, which no longer waits.
    pub fn give_up_oldest(&mut self) -> Option<u64> {
        let (corr, oldest) = self.attempts.pop_first()?;
        self.start_no_sooner(corr, oldest.since);
        Some(oldest.receipt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends 1 to 3 at the start, with a minute each; and the time some seconds after the start.
    fn three_sends() -> (Unanswered, impl Fn(u64) -> Instant) {
        let (mut sends, start) = (Unanswered::new(Duration::from_secs(60)), Instant::now());
        (1..=3).for_each(|corr| sends.sent(corr, corr as u64 * 10, start));
        (sends, move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn waiting_behind_sends_that_are_being_answered_takes_none_of_the_time() {
        let (mut sends, at) = three_sends();
        assert_eq!(sends.answered(1, at(50)), Some(10));
        assert_eq!(sends.deadline(), Some(at(110)));
        assert_eq!((sends.give_up_oldest(), sends.deadline()), (Some(20), Some(at(110))));
    }

    #[test]
    fn a_send_that_the_plugin_has_passed_over_gets_no_more_time() {
        let (mut sends, at) = three_sends();
        assert_eq!(sends.answered(2, at(50)), Some(20));
        assert_eq!(sends.deadline(), Some(at(60)));
        assert_eq!((sends.give_up_oldest(), sends.deadline()), (Some(10), Some(at(110))));
    }

    #[test]
    fn a_late_or_unknown_result_settles_nothing_and_buys_no_time() {
        let (mut sends, at) = three_sends();
        sends.give_up_oldest();
        assert_eq!([1, 0, 4].map(|corr| sends.answered(corr, at(61))), [None; 3]);
        assert_eq!((sends.len(), sends.deadline()), (2, Some(at(60))));
    }
}
