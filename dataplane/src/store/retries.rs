//! Deliveries that wait for another attempt. Each has a row, and a kept copy of its message.

use std::ops::Range;

use rusqlite::{Row, params};
use turnout_wire::Priority;

use super::{
    LaneId, Millis, Result, Seq, Store, priority, record::checksum_of_numbers, segments::Total, verify,
};

#[derive(Debug, Clone)]
pub struct Retry {
    pub lane: LaneId,
    pub seq: Seq,
    pub priority: Priority,
    /// How many have failed.
    pub attempts: u32,
    /// `None` while it is leased.
    pub due: Option<Millis>,
    pub queued: Millis,
    pub updated: Millis,
    pub expires: Millis,
    pub bytes: u64,
    /// What the destination said last.
    pub detail: String,
}

impl Retry {
    /// `due` and `updated` change by themselves, and a wrong one only moves an attempt.
    fn checksum(&self) -> u32 {
        checksum_of_numbers(&[
            self.lane,
            self.seq,
            self.priority as u64,
            self.attempts.into(),
            self.expires as u64,
        ])
    }

    pub(super) fn read(row: &Row) -> rusqlite::Result<Self> {
        let retry = Self {
            lane: row.get(0)?,
            seq: row.get(1)?,
            priority: priority(row, 2)?,
            attempts: row.get(3)?,
            due: row.get(4)?,
            queued: row.get(5)?,
            updated: row.get(6)?,
            expires: row.get(7)?,
            bytes: row.get(8)?,
            detail: row.get(9)?,
        };
        verify(row, 10, retry.checksum()).map(|()| retry)
    }
}

impl Store {
    /// At start no lease is left, so what was leased is due. Returns what each lane holds.
    pub fn release_all_retries(&self) -> Result<Vec<Total>> {
        self.write("UPDATE retries SET due = 0 WHERE due IS NULL", [])?;
        self.rows("SELECT lane, rank, count(*), sum(bytes) FROM retries GROUP BY lane, rank", [], Total::read)
    }

    /// After the clock went back: a wait that now starts in the future starts now.
    pub fn rewind_retries(&self, now: Millis) -> Result<()> {
        let sql = "UPDATE retries SET due = due - (updated - ?1), updated = ?1 WHERE updated > ?1";
        self.write(sql, [now]).map(drop)
    }

    /// The message must have been kept.
    pub fn save_retry(&self, retry: &Retry) -> Result<()> {
        let Retry { lane, seq, priority, attempts, due, queued, updated, expires, bytes, detail } = retry;
        let values = params![
            lane,
            seq,
            priority.rank(),
            attempts,
            due,
            queued,
            updated,
            expires,
            bytes,
            detail,
            retry.checksum()
        ];
        self.write("INSERT OR REPLACE INTO retries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
            .map(drop)
    }

    pub fn set_retry_due(&self, lane: LaneId, seq: Seq, due: Option<Millis>) -> Result<()> {
        self.write("UPDATE retries SET due = ? WHERE lane = ? AND seq = ?", params![due, lane, seq]).map(drop)
    }

    pub fn retry(&self, lane: LaneId, seq: Seq) -> Result<Option<Retry>> {
        self.row("SELECT * FROM retries WHERE lane = ? AND seq = ?", [lane, seq], Retry::read)
    }

    pub fn delete_retry(&mut self, lane: LaneId, seq: Seq) -> Result<()> {
        self.write("DELETE FROM retries WHERE lane = ? AND seq = ?", [lane, seq])?;
        self.release_kept(seq)
    }

    pub fn first_due_retry(&self, lane: LaneId, priority: Priority) -> Result<Option<Retry>> {
        let sql =
            "SELECT * FROM retries WHERE lane = ? AND rank = ? AND due IS NOT NULL ORDER BY due, seq LIMIT 1";
        self.row(sql, params![lane, priority.rank()], Retry::read)
    }

    /// The oldest that has failed, as opposed to those that were only replayed.
    pub fn first_failed_retry(&self, lane: LaneId) -> Result<Option<Retry>> {
        let sql =
            "SELECT * FROM retries INDEXED BY retries_failed WHERE lane = ? AND attempts > 0 ORDER BY seq";
        self.row(sql, [lane], Retry::read)
    }

    pub fn oldest_retry(&self, lane: LaneId) -> Result<Option<Retry>> {
        self.row("SELECT * FROM retries WHERE lane = ? ORDER BY seq LIMIT 1", [lane], Retry::read)
    }

    pub fn first_retry_to_expire(&self) -> Result<Option<Retry>> {
        self.row("SELECT * FROM retries WHERE due IS NOT NULL ORDER BY expires LIMIT 1", [], Retry::read)
    }

    pub fn retries_of(&self, seqs: Range<Seq>) -> Result<Vec<Retry>> {
        self.rows("SELECT * FROM retries WHERE seq >= ? AND seq < ?", [seqs.start, seqs.end], Retry::read)
    }

    /// The last message at or before `seq` that has a retry.
    pub fn retried_seq_at(&self, seq: Seq) -> Result<Option<Seq>> {
        self.value("SELECT max(seq) FROM retries WHERE seq <= ?", [seq])
    }
}
