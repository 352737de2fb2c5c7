//! Answering a link producer's resend as its first try was answered.

use turnout_wire::{Bytes, Code, Fault, Outcome, codec::Reader};

use super::{Producer, Publish, core::Core};
use crate::store::{Millis, Result};

/// Longer than any client goes on resending.
pub const ANSWERS_KEPT_FOR: Millis = 24 * 3_600_000;
pub const MAX_PRODUCER_ANSWERS: u64 = 100_000;

impl Producer {
    pub fn name(&self, client: Option<&str>) -> Vec<u8> {
        [self.id.as_bytes(), client.unwrap_or("").as_bytes()].concat()
    }
}

/// For a batch of `count` messages, of a producer that was answered this batch or a later one.
pub fn answer_again(answer: Option<Bytes>, count: usize) -> Vec<Outcome> {
    let outcomes = answer.and_then(|answer| Outcome::decode_all(&mut Reader::new(&answer), count).ok());
    // With a later batch answered and this one not, it either never reached the disk, or is a
    // stale copy from an old connection whose answer nobody waits for.
    let overtaken = Fault::new(Code::Unavailable, "a later batch was stored first; publish this one again");
    let outcomes = outcomes.filter(|outcomes| outcomes.len() == count);
    outcomes.unwrap_or_else(|| vec![Outcome::Refused(overtaken); count])
}

impl Core {
    pub fn publish_once(&mut self, publish: Publish) -> Result<Vec<Outcome>> {
        let Some(producer) = publish.producer else { return self.publish(publish) };
        let name = producer.name(publish.client.as_deref());
        let (batch, count) = (producer.batch.min(i64::MAX as u64), publish.messages.len());
        if let Some((answered, answer)) = self.store.answer_from(&name, batch)? {
            return Ok(answer_again(answer.filter(|_| answered == batch), count));
        }
        let outcomes = self.publish(publish)?;
        let mut answer = Vec::new();
        Outcome::encode_all(&outcomes, &mut answer);
        self.store.forget_answers(&name, producer.oldest_unanswered.min(batch))?;
        self.store.save_answer(&name, batch, self.desk.now, &answer)?;
        Ok(outcomes)
    }
}
