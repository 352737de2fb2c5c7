//! Dead letters, and the copies of messages that they and retries keep.

use std::ops::Range;

use bytes::Bytes;
use rusqlite::{Row, params};
use turnout_wire::{Code, Fault, Priority, Text, Uuid};

use super::{LaneId, Millis, Result, Seq, Store, parsed, priority, record::checksum_of_numbers, verify};

/// A delivery that ended without arriving.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Letter {
    /// Given by the store.
    pub id: u64,
    pub lane: LaneId,
    pub seq: Seq,
    pub priority: Priority,
    pub attempts: u32,
    pub fault: Fault,
    pub ended: Millis,
    /// About what it takes in SQLite, with the copy of its message.
    #[serde(skip)]
    pub bytes: u64,
}

impl Letter {
    fn checksum(&self) -> u32 {
        checksum_of_numbers(&[self.lane, self.seq, self.ended as u64])
    }

    pub(super) fn read(row: &Row) -> rusqlite::Result<Self> {
        let letter = Self {
            id: row.get(0)?,
            lane: row.get(1)?,
            seq: row.get(2)?,
            priority: priority(row, 3)?,
            attempts: row.get(4)?,
            fault: Fault { code: parsed(row, 5)?, message: row.get(6)? },
            ended: row.get(7)?,
            bytes: row.get(8)?,
        };
        verify(row, 9, letter.checksum()).map(|()| letter)
    }
}

/// What may be said of a message without showing it. The source is empty if the message is damaged.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Summary {
    pub id: Uuid,
    pub source: Text,
    pub kind: Text,
    pub size: u64,
    pub received: Millis,
}

impl Store {
    /// Keeps a copy of a message until its last retry or letter is deleted.
    pub fn keep(&self, seq: Seq, summary: &Summary, record: &[u8]) -> Result<()> {
        let Summary { id, source, kind, size, received } = summary;
        let values = params![seq, id.as_bytes(), &**source, &**kind, size, received, record];
        self.write("INSERT OR IGNORE INTO kept VALUES (?, ?, ?, ?, ?, ?, ?)", values).map(drop)
    }

    /// Empty if it is missing, so that it reads as damaged.
    pub fn kept_record(&self, seq: Seq) -> Result<Bytes> {
        Ok(self.value::<Vec<u8>>("SELECT record FROM kept WHERE seq = ?", [seq])?.unwrap_or_default().into())
    }

    pub fn kept_summary(&self, seq: Seq) -> Result<Option<Summary>> {
        self.row("SELECT id, source, kind, size, received FROM kept WHERE seq = ?", [seq], |row: &Row| {
            Ok(Summary {
                id: Uuid::from_bytes(row.get(0)?),
                source: row.get::<_, String>(1)?.into(),
                kind: row.get::<_, String>(2)?.into(),
                size: row.get(3)?,
                received: row.get(4)?,
            })
        })
    }

    pub(super) fn release_kept(&mut self, seq: Seq) -> Result<()> {
        let unused = "DELETE FROM kept WHERE seq = ?1
                      AND NOT EXISTS (SELECT 1 FROM retries WHERE seq = ?1)
                      AND NOT EXISTS (SELECT 1 FROM letters WHERE seq = ?1)";
        if self.write(unused, [seq])? > 0 {
            self.release_attachments(seq)?;
        }
        Ok(())
    }

    /// The message must have been kept.
    pub fn insert_letter(&self, letter: &Letter) -> Result<()> {
        let Letter { lane, seq, priority, attempts, fault, ended, bytes, .. } = letter;
        let values = params![
            lane,
            seq,
            priority.rank(),
            attempts,
            fault.code.as_str(),
            fault.message,
            ended,
            bytes,
            letter.checksum()
        ];
        self.write("INSERT INTO letters VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values).map(drop)
    }

    pub fn delete_letter(&mut self, letter: &Letter) -> Result<()> {
        self.write("DELETE FROM letters WHERE id = ?", [letter.id])?;
        self.release_kept(letter.seq)
    }

    pub fn letter(&self, id: u64) -> Result<Option<Letter>> {
        self.row("SELECT * FROM letters WHERE id = ?", [id.min(i64::MAX as u64)], Letter::read)
    }

    pub fn letters_of(&self, seq: Seq) -> Result<Vec<Letter>> {
        self.rows("SELECT * FROM letters WHERE seq = ?", [seq], Letter::read)
    }

    /// Newest first.
    pub fn letters_before(&self, id: u64, limit: usize) -> Result<Vec<Letter>> {
        self.rows(
            "SELECT * FROM letters WHERE id < ? ORDER BY id DESC LIMIT ?",
            params![id, limit],
            Letter::read,
        )
    }

    /// Oldest first.
    pub fn letters_in(&self, ids: &Range<u64>, limit: usize) -> Result<Vec<Letter>> {
        let sql = "SELECT * FROM letters WHERE id >= ? AND id < ? ORDER BY id LIMIT ?";
        let [start, end] = [ids.start, ids.end].map(|id| id.min(i64::MAX as u64));
        self.rows(sql, params![start, end, limit], Letter::read)
    }

    /// 0 if there is none. Every later letter has a greater id.
    pub fn newest_letter(&self) -> Result<u64> {
        Ok(self.value("SELECT id FROM letters ORDER BY id DESC LIMIT 1", [])?.unwrap_or(0))
    }

    pub fn oldest_letters(&self, limit: usize) -> Result<Vec<Letter>> {
        self.rows("SELECT * FROM letters ORDER BY id LIMIT ?", [limit], Letter::read)
    }

    /// The oldest of those that may go when the volume is nearly full.
    pub fn letters_to_shed(&self, limit: usize) -> Result<Vec<Letter>> {
        let sql = "SELECT * FROM letters WHERE reason IN ('QUEUE_FULL', 'TTL_EXPIRED') ORDER BY id LIMIT ?";
        self.rows(sql, [limit], Letter::read)
    }

    /// The count and the bytes of each lane and reason.
    pub fn letter_totals(&self) -> Result<Vec<(LaneId, Code, u64, u64)>> {
        let sql = "SELECT lane, reason, count(*), sum(bytes) FROM letters GROUP BY lane, reason";
        self.rows(sql, [], |row: &Row| Ok((row.get(0)?, parsed(row, 1)?, row.get(2)?, row.get(3)?)))
    }
}
