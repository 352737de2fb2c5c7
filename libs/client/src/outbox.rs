//! Published messages, from the call that hands them over until their outcomes arrive.

use std::collections::VecDeque;

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use turnout_wire::{
    Address, Message, Outcome,
    link::{Load, MAX_UNANSWERED, Publish},
};

use crate::Error;

/// With this many batches unanswered, one that has room waits for more messages. So a lone message
/// leaves at once, and batches grow exactly when the switch is the slower side.
const EAGER_BATCHES: usize = 8;

/// One caller's messages, which fit a frame. A message that may be past the limits comes alone.
pub(crate) struct Parcel {
    pub source: Address,
    pub messages: Vec<Message>,
    pub load: Load,
    /// For another producer's batch, its number and that producer's oldest unanswered one.
    pub numbers: Option<(u64, u64)>,
    pub caller: Caller,
}

pub(crate) struct Caller {
    pub answer: oneshot::Sender<Vec<Outcome>>,
    pub _window: OwnedSemaphorePermit,
}

/// Once numbered, a batch's messages never change: that is what makes a resend safe.
struct Batch {
    publish: Publish,
    /// Each with the number of its messages. Empty once answered.
    callers: Vec<(Caller, usize)>,
    is_relayed: bool,
}

/// Mostly there is just one part, and then nothing is copied.
pub(crate) fn extend<T>(all: &mut Vec<T>, mut part: Vec<T>) {
    if all.is_empty() { *all = part } else { all.append(&mut part) }
}

#[derive(Default)]
pub(crate) struct Outbox {
    waiting: VecDeque<Parcel>,
    waiting_load: Load,
    /// Numbered from `oldest`, without gaps, unless they are relayed.
    numbered: VecDeque<Batch>,
    oldest: u64,
    /// How many of `numbered` this connection has been given.
    sent: usize,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.numbered.is_empty()
    }

    pub fn push(&mut self, parcel: Parcel) {
        self.waiting_load = self.waiting_load + parcel.load;
        self.waiting.push_back(parcel);
    }

    pub fn resend_all(&mut self) {
        self.sent = 0;
    }

    /// The next batch to send, if one is due.
    pub fn next(&mut self, max_message: usize) -> Option<&Publish> {
        while self.numbered.get(self.sent).is_some_and(|batch| batch.callers.is_empty()) {
            self.sent += 1;
        }
        if self.sent == self.numbered.len() {
            let batch = self.gather(max_message)?;
            self.numbered.push_back(batch);
        }
        let Batch { publish, is_relayed, .. } = self.numbered.get_mut(self.sent)?;
        if !*is_relayed {
            publish.oldest_unanswered = self.oldest;
        }
        self.sent += 1;
        Some(publish)
    }

    fn gather(&mut self, max_message: usize) -> Option<Batch> {
        let seq = self.oldest + self.numbered.len() as u64;
        let (mut batch, mut load) = (None::<Batch>, Load::default());
        while let Some(next) = self.waiting.front() {
            let goes = match &batch {
                None => self.is_due(),
                Some(batch) if batch.is_relayed => false,
                Some(batch) => next.source == batch.publish.source && (load + next.load).fits_a_frame(),
            };
            if !goes {
                break;
            }
            let Parcel { source, messages, load: added, numbers, caller } = self.waiting.pop_front()?;
            self.waiting_load = self.waiting_load - added;
            // Sent, such a message could cost the whole connection.
            if let [message] = &messages[..]
                && let Err(fault) = message.check(max_message)
            {
                caller.answer.send(vec![Outcome::Refused(fault)]).ok();
                continue;
            }
            let (seq, oldest_unanswered) = numbers.unwrap_or((seq, self.oldest));
            let batch = batch.get_or_insert_with(|| Batch {
                publish: Publish { seq, oldest_unanswered, source, messages: Vec::new() },
                callers: Vec::new(),
                is_relayed: numbers.is_some(),
            });
            batch.callers.push((caller, messages.len()));
            extend(&mut batch.publish.messages, messages);
            load = load + added;
        }
        batch
    }

    fn is_due(&self) -> bool {
        let [first, last] =
            [self.waiting.front(), self.waiting.back()].map(|end| end.map(|parcel| &parcel.source));
        let is_relayed = self.waiting.front().is_some_and(|parcel| parcel.numbers.is_some());
        let cannot_grow = !self.waiting_load.fits_a_frame() || first != last || is_relayed;
        self.numbered.len() < if cannot_grow { MAX_UNANSWERED as usize } else { EAGER_BATCHES }
    }

    pub fn answer(&mut self, seq: u64, outcomes: Vec<Outcome>) -> Result<(), Error> {
        // Answers come in order, so this is nearly always the first.
        let mut unanswered =
            self.numbered.iter_mut().take(self.sent).filter(|batch| !batch.callers.is_empty());
        let batch = unanswered.find(|batch| batch.publish.seq == seq);
        let Some(batch) = batch.filter(|batch| batch.publish.messages.len() == outcomes.len()) else {
            return Err(Error::Protocol("it sent outcomes that match no batch"));
        };
        batch.publish.messages = Vec::new();
        let mut outcomes = VecDeque::from(outcomes);
        for (caller, count) in batch.callers.drain(..) {
            let own = if count == outcomes.len() {
                std::mem::take(&mut outcomes).into()
            } else {
                outcomes.drain(..count).collect()
            };
            // A caller need not wait for its outcomes.
            caller.answer.send(own).ok();
        }
        while self.numbered.pop_front_if(|batch| batch.callers.is_empty()).is_some() {
            self.oldest += 1;
            self.sent = self.sent.saturating_sub(1);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::sync::Semaphore;
    use turnout_wire::{Code, Uuid};

    use super::*;

    const LIMIT: usize = 100;

    fn push(outbox: &mut Outbox, source: &str, size: usize) -> oneshot::Receiver<Vec<Outcome>> {
        let (answer, outcomes) = oneshot::channel();
        let caller = Caller { answer, _window: Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap() };
        let messages = vec![Message::new(vec![0; size])];
        outbox.push(Parcel {
            source: source.parse().unwrap(),
            load: Load::of_all(&messages),
            messages,
            numbers: None,
            caller,
        });
        outcomes
    }

    /// The number, oldest unanswered number and length of each batch that is due.
    fn drain(outbox: &mut Outbox) -> Vec<(u64, u64, usize)> {
        std::iter::from_fn(|| {
            outbox.next(LIMIT).map(|batch| (batch.seq, batch.oldest_unanswered, batch.messages.len()))
        })
        .collect()
    }

    fn outcome(id: u128) -> Outcome {
        Outcome::Duplicate { id: Uuid::from_u128(id) }
    }

    #[test]
    fn neighbours_from_one_source_share_a_batch_and_get_their_own_outcomes() {
        let mut outbox = Outbox::default();
        let [mut first, mut second, _] =
            ["app:a", "app:a", "app:b"].map(|source| push(&mut outbox, source, 1));
        assert_eq!(drain(&mut outbox), [(0, 0, 2), (1, 0, 1)]);
        outbox.answer(0, vec![outcome(1), outcome(2)]).unwrap();
        assert_eq!((first.try_recv(), second.try_recv()), (Ok(vec![outcome(1)]), Ok(vec![outcome(2)])));
    }

    #[test]
    fn a_resend_keeps_numbers_and_contents_and_skips_what_was_answered() {
        let mut outbox = Outbox::default();
        for source in ["app:a", "app:b", "app:c", "app:d"] {
            push(&mut outbox, source, 1);
        }
        drain(&mut outbox);
        outbox.answer(0, vec![outcome(0)]).unwrap();
        outbox.answer(2, vec![outcome(0)]).unwrap();
        push(&mut outbox, "app:d", 1);
        outbox.resend_all();
        assert_eq!(drain(&mut outbox), [(1, 1, 1), (3, 1, 1), (4, 1, 1)]);
    }

    #[test]
    fn batches_grow_while_the_switch_is_behind() {
        let mut outbox = Outbox::default();
        let send_one = |_| {
            push(&mut outbox, "app:a", 1);
            drain(&mut outbox).len()
        };
        assert_eq!((0..EAGER_BATCHES + 5).map(send_one).sum::<usize>(), EAGER_BATCHES);
        outbox.answer(0, vec![outcome(0)]).unwrap();
        assert_eq!(drain(&mut outbox), [(EAGER_BATCHES as u64, 1, 5)]);
    }

    #[test]
    fn no_more_batches_are_unanswered_than_the_protocol_allows() {
        let mut outbox = Outbox::default();
        for source in 0..MAX_UNANSWERED + 9 {
            push(&mut outbox, &format!("app:{source}"), 1);
        }
        assert_eq!(drain(&mut outbox).len() as u64, MAX_UNANSWERED);
    }

    #[test]
    fn a_message_over_the_limit_is_refused_without_being_sent() {
        let mut outbox = Outbox::default();
        let [_, mut large, _] = [1, LIMIT + 1, LIMIT].map(|size| push(&mut outbox, "app:a", size));
        assert_eq!(drain(&mut outbox), [(0, 0, 2)]);
        assert!(
            matches!(&large.try_recv().unwrap()[..], [Outcome::Refused(fault)] if fault.code == Code::PayloadTooLarge)
        );
    }

    #[test]
    fn outcomes_that_match_no_batch_are_an_error() {
        let mut outbox = Outbox::default();
        push(&mut outbox, "app:a", 1);
        drain(&mut outbox);
        assert!(outbox.answer(1, vec![outcome(0)]).is_err());
        assert!(outbox.answer(0, vec![]).is_err());
    }
}
