//! Dead letters: making, replaying and deleting them.

use turnout_wire::{Fault, Priority};

use super::{Applied, Ledger, News, Open, books::Place, deliveries::count_down, may_be_shed};
use crate::{
    engine::{
        EFFORT,
        desk::{self, Quota, Tally, Verdict},
    },
    store::{LaneId, Letter, Millis},
};

/// Few, so that no more is shed than it takes.
const SHED_AT_ONCE: usize = 128;

impl Ledger {
    /// Ends an open delivery for this reason.
    pub(super) fn bury(&mut self, place: Place, fault: Fault, attempted: bool) {
        let Some((open, lane)) = self.remove_open(place) else { return };
        if desk::leaves_no_letter(&lane, fault.code) {
            self.news.push(News::MailboxExpired);
            return self.let_go(place.0);
        }
        self.write_letter(place, open.priority, open.failed_attempts.saturating_add(attempted.into()), fault);
    }

    pub(super) fn write_letter(
        &mut self,
        (seq, lane): Place,
        priority: Priority,
        attempts: u32,
        fault: Fault,
    ) {
        let Some(key) = self.books.lanes.get(&lane).cloned() else { return };
        self.news.push(News::Ended { id: self.id_of(seq), lane: key, fault: fault.clone() });
        let id = self.books.next_letter;
        self.books.next_letter += 1;
        self.insert_letter(Letter { id, lane, seq, priority, attempts, fault, ended: self.now, bytes: 0 });
    }

    pub(super) fn insert_letter(&mut self, letter: Letter) {
        let Some(lane) = self.index.lanes.get_mut(&letter.lane) else { return };
        *lane.letters.entry(letter.fault.code).or_default() += 1;
        self.index.letters_by_message.insert((letter.seq, letter.id));
        self.index.sheddable.extend(may_be_shed(letter.fault.code).then_some(letter.id));
        self.books.letters.insert(letter.id, letter);
    }

    fn remove_letter(&mut self, id: u64) -> Option<Letter> {
        let letter = self.books.letters.remove(&id)?;
        self.index.letters_by_message.remove(&(letter.seq, id));
        self.index.sheddable.remove(&id);
        count_down(&mut self.index.lanes.get_mut(&letter.lane)?.letters, letter.fault.code);
        Some(letter)
    }

    pub(super) fn delete_letter(&mut self, id: u64) -> Option<()> {
        self.remove_letter(id).map(|letter| self.let_go(letter.seq))
    }

    /// A replayed letter is gone, so asking again, at whichever replica, adds no copy.
    pub(super) fn replay(&mut self, id: u64, quota: Quota, verdict: Verdict) -> Applied {
        let Some(&Letter { seq, lane, .. }) = self.books.letters.get(&id) else { return Applied::Count(0) };
        let (Some(key), Some(message)) = (self.books.lanes.get(&lane), self.books.messages.get(&seq)) else {
            return Applied::Kept(id, desk::damaged());
        };
        match Tally::default().within(quota, key, self.depths(key, lane), verdict).second_chance() {
            Ok((priority, expires)) => {
                let open = Open::new(priority, message.size, self.now, expires);
                self.remove_letter(id);
                self.insert_open((seq, lane), open);
                Applied::Count(1)
            }
            Err(fault) => Applied::Kept(id, fault),
        }
    }

    pub(super) fn expire(&mut self) {
        let due = self.index.expiring.iter().take_while(|(expires, _)| *expires <= self.now);
        for (expires, place) in Vec::from_iter(due.take(EFFORT as usize).copied()) {
            let queued = self.books.open.get(&place).map_or(expires, |open| open.queued);
            self.bury(place, desk::expired(queued, expires), false);
        }
    }

    pub(super) fn orphan(&mut self, id: LaneId) {
        let (Some(key), Some(lane)) = (self.books.lanes.get(&id), self.index.lanes.get(&id)) else { return };
        let waiting = lane.ready.iter().map(|(_, seq)| *seq).chain(lane.delayed.iter().map(|(_, seq)| *seq));
        let fault = desk::route_missing(key);
        for seq in Vec::from_iter(waiting.take(EFFORT as usize)) {
            self.bury((seq, id), fault.clone(), false);
        }
    }

    pub(super) fn forget_letters(&mut self, ended_by: Millis) {
        let old = self.books.letters.values().take_while(|letter| letter.ended <= ended_by);
        for id in Vec::from_iter(old.take(EFFORT as usize).map(|letter| letter.id)) {
            self.delete_letter(id);
        }
    }

    pub(super) fn shed(&mut self) {
        for id in Vec::from_iter(self.index.sheddable.iter().take(SHED_AT_ONCE).copied()) {
            self.delete_letter(id);
            self.news.push(News::Evicted("dead_letters"));
        }
    }
}
