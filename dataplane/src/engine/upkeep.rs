//! Chores that keep the store and the engine's memory from growing. Each takes short turns.

use super::{
    EFFORT, after,
    alarms::Alarm,
    core::Core,
    producers::{ANSWERS_KEPT_FOR, MAX_PRODUCER_ANSWERS},
};
use crate::store::{Millis, Result};

const UPKEEP_EVERY: Millis = 30_000;

impl Core {
    /// Only a configured engine does upkeep, or it would delete by default settings what the user keeps longer.
    pub fn schedule_upkeep(&mut self) {
        self.alarms.no_later(Alarm::Upkeep, self.desk.now + UPKEEP_EVERY);
    }

    pub fn upkeep(&mut self) -> Result<()> {
        self.save()?;
        if self.delete_old_letters()? || self.store.shrink()? {
            self.alarms.no_later(Alarm::Upkeep, self.desk.now + 1);
            return Ok(());
        }
        self.store.adjust_ballast()?;
        self.dedup.forget_expired(self.desk.now);
        self.desk.windows.forget_idle(self.desk.now);
        self.lanes.sweep(&self.store, &self.desk.config)?;
        let evicted = self.store.trim_answers(self.desk.now - ANSWERS_KEPT_FOR, MAX_PRODUCER_ANSWERS)?;
        self.desk.metrics.evicted("producer_answers").inc_by(evicted as u64);
        self.schedule_upkeep();
        Ok(())
    }

    /// Says whether there may be more.
    fn delete_old_letters(&mut self) -> Result<bool> {
        let mut letters = self.store.oldest_letters(EFFORT as usize)?;
        letters
            .retain(|letter| after(letter.ended, self.desk.config.settings.dead_letter_ttl) <= self.desk.now);
        letters.iter().try_for_each(|letter| self.delete_letter(letter))?;
        Ok(letters.len() == EFFORT as usize)
    }

    pub fn compact(&mut self) -> Result<()> {
        self.save()?;
        let mut effort = 0;
        while let Some(run) = self.thinned.pop_first() {
            effort += super::effort(1, self.store.compact_run(run)?);
            if effort >= EFFORT {
                self.alarms.no_later(Alarm::Compact, self.desk.now + 1);
                break;
            }
        }
        Ok(())
    }
}
