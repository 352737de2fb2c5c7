//! Answering a link producer's resend as its first try was answered.

use turnout_wire::{Code, Fault, Outcome, codec::Reader};

use super::{Publish, core::Core};
use crate::store::Result;

impl Core {
    pub fn publish_once(&mut self, publish: Publish) -> Result<Vec<Outcome>> {
        let Some(producer) = publish.producer else { return self.publish(publish) };
        let name = [producer.id.as_bytes(), publish.client.as_deref().unwrap_or("").as_bytes()].concat();
        let (batch, count) = (producer.batch.min(i64::MAX as u64), publish.messages.len());
        if let Some((answered, answer)) = self.store.answer_from(&name, batch)? {
            let answer = answer.filter(|_| answered == batch);
            let outcomes =
                answer.and_then(|answer| Outcome::decode_all(&mut Reader::new(&answer), count).ok());
            // With a later batch answered and this one not, it either never reached the disk, or is a
            // stale copy from an old connection whose answer nobody waits for.
            let overtaken =
                Fault::new(Code::Unavailable, "a later batch was stored first; publish this one again");
            let outcomes = outcomes.filter(|outcomes| outcomes.len() == count);
            return Ok(outcomes.unwrap_or_else(|| vec![Outcome::Refused(overtaken); count]));
        }
        let outcomes = self.publish(publish)?;
        let mut answer = Vec::new();
        Outcome::encode_all(&outcomes, &mut answer);
        self.store.forget_answers(&name, producer.oldest_unanswered.min(batch))?;
        self.store.save_answer(&name, batch, self.now, &answer)?;
        Ok(outcomes)
    }
}
