//! Who gives way as the volume fills: old overflow and expired entries, then the largest backlogs, then
//! all but `emergency`. The last of the room is kept for draining.

use turnout_wire::Priority;

use super::{EFFORT, core::Core};
use crate::store::{Millis, Result, Space};

const MEASURE_EVERY: Millis = 100;
const SHED_ROUNDS: usize = 8;
/// What a retry or a dead letter takes beside its message: two rows, and their index entries.
pub const EXCEPTION_BYTES: u64 = 256;

/// The last measurement, less what has been accepted since.
#[derive(Default)]
pub struct Room {
    space: Space,
    largest_backlog: u64,
    measured: Option<Millis>,
    accepted: u64,
}

impl Room {
    pub fn new(space: Space, largest_backlog: u64) -> Self {
        Self { space, largest_backlog, ..Self::default() }
    }

    fn reserve(&self) -> u64 {
        self.space.reserve()
    }

    /// A message is written twice: to the log, which cannot use the database's free pages, then to those.
    fn leaves(&self, size: u64, reserves: u64) -> bool {
        let written = self.accepted + size;
        self.space.free >= 2 * written + reserves * self.reserve() && self.space.free_for_log >= written
    }

    pub fn is_ample(&self, size: u64) -> bool {
        self.leaves(size, 3)
    }

    pub fn admits(&self, size: u64, priority: Priority, backlog_bytes: u64) -> bool {
        let is_large = || backlog_bytes >= (self.largest_backlog / 2).max(self.reserve() / 8);
        self.is_ample(size)
            || match priority {
                Priority::Emergency => self.leaves(size, 1),
                _ => !is_large() && self.leaves(size, 2),
            }
    }

    pub fn spend(&mut self, size: u64) {
        self.accepted += size;
    }
}

impl Core {
    /// Says whether `count` deliveries of `bytes` in all may be copied out of their run, and if so spends
    /// the room. Nothing of the caller's may be half done, since this commits to keep the log short.
    pub fn room_to_keep(&mut self, count: u64, bytes: u64) -> Result<bool> {
        let size = bytes + count * EXCEPTION_BYTES;
        if self.kept_since_commit > 0 && self.kept_since_commit + size > self.room.reserve() / 4 {
            self.commit()?;
        }
        self.make_room(size)?;
        let fits = self.room.leaves(size, 1);
        if fits {
            self.room.spend(size);
            self.kept_since_commit += size;
        }
        Ok(fits)
    }

    /// Brings `room` up to date for a message of `size` bytes, shedding what may go if it is short.
    pub fn make_room(&mut self, size: u64) -> Result<()> {
        let fresh = self.room.measured.is_some_and(|at| (at..at + MEASURE_EVERY).contains(&self.desk.now));
        if fresh && self.room.accepted < self.room.reserve() / 4 {
            return Ok(());
        }
        for _ in 0..SHED_ROUNDS {
            let space = self.store.space(self.desk.config.settings.storage_size)?;
            self.room = Room { space, largest_backlog: 0, measured: Some(self.desk.now), accepted: 0 };
            if self.room.is_ample(size + self.room.reserve() / 4) {
                return Ok(());
            }
            // Small rounds, so that no more is shed than it takes.
            let letters = self.store.letters_to_shed(EFFORT as usize / SHED_ROUNDS)?;
            if letters.is_empty() {
                break;
            }
            self.desk.metrics.evicted("dead_letters").inc_by(letters.len() as u64);
            letters.iter().try_for_each(|letter| self.delete_letter(letter))?;
            self.room.measured = None;
        }
        self.room.largest_backlog = self.lanes.iter().map(|(_, lane)| lane.stored_bytes()).max().unwrap_or(0);
        Ok(())
    }
}
