//! What the switch remembers beside messages: named values, duplicate keys and answers to producers.

use std::ops::Range;

use bytes::Bytes;
use rusqlite::{Row, params};

use super::{
    Millis, Result, Store, StoreError,
    record::{seal, unseal},
};

fn sealed(content: &[u8], seed: u64) -> Vec<u8> {
    let mut out = content.to_vec();
    seal(&mut out, 0, seed);
    out
}

/// The content of a column that [`sealed`] wrote, unless it is damaged.
pub(super) fn unsealed(row: &Row, column: usize, seed: u64) -> rusqlite::Result<Option<Vec<u8>>> {
    Ok(unseal(&row.get::<_, Vec<u8>>(column)?, seed).map(<[u8]>::to_vec))
}

impl Store {
    pub fn state(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let found =
            self.row("SELECT value FROM state WHERE key = ?", [key], |row: &Row| unsealed(row, 0, 0))?;
        found
            .map(|value| value.ok_or_else(|| StoreError::Damaged(format!("{key} fails its checksum"))))
            .transpose()
    }

    /// Every undamaged value whose key starts with `prefix`.
    pub fn state_under(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let sql = "SELECT key, value FROM state WHERE key >= ?1 AND key < ?1 || char(0x10FFFF)";
        let read = |row: &Row| Ok(Some(row.get(0)?).zip(unsealed(row, 1, 0)?));
        Ok(self.rows(sql, [prefix], read)?.into_iter().flatten().collect())
    }

    pub fn set_state(&self, key: &str, value: Option<&[u8]>) -> Result<()> {
        match value {
            Some(value) => {
                self.write("INSERT OR REPLACE INTO state VALUES (?, ?)", params![key, sealed(value, 0)])
            }
            None => self.write("DELETE FROM state WHERE key = ?", [key]),
        }
        .map(drop)
    }

    pub fn append_keys(&self, position: u64, entries: &[u8]) -> Result<()> {
        let values = params![position, sealed(entries, position)];
        self.write("INSERT OR REPLACE INTO key_log VALUES (?, ?)", values).map(drop)
    }

    /// Visits the undamaged rows in order.
    pub fn read_keys(&self, positions: Range<u64>, mut visit: impl FnMut(u64, &[u8])) -> Result<()> {
        let sql = "SELECT * FROM key_log WHERE position >= ? AND position < ? ORDER BY position";
        let read = |row: &Row| {
            let position = row.get(0)?;
            if let Some(entries) = unsealed(row, 1, position)? {
                visit(position, &entries);
            }
            Ok(())
        };
        self.rows(sql, [positions.start, positions.end], read).map(drop)
    }

    pub fn delete_keys(&self, positions: Range<u64>) -> Result<()> {
        let sql = "DELETE FROM key_log WHERE position >= ? AND position < ?";
        self.write(sql, [positions.start, positions.end]).map(drop)
    }

    /// The answer to this batch, or else to the next one that the producer sent; with the batch's number.
    pub fn answer_from(&self, producer: &[u8], batch: u64) -> Result<Option<(u64, Option<Bytes>)>> {
        let sql =
            "SELECT batch, outcomes FROM answers WHERE producer = ? AND batch >= ? ORDER BY batch LIMIT 1";
        self.row(sql, params![producer, batch], |row: &Row| {
            let batch = row.get(0)?;
            Ok((batch, unsealed(row, 1, batch)?.map(Bytes::from)))
        })
    }

    pub fn save_answer(&self, producer: &[u8], batch: u64, at: Millis, outcomes: &[u8]) -> Result<()> {
        let values = params![producer, batch, at, sealed(outcomes, batch)];
        self.write("INSERT INTO answers VALUES (?, ?, ?, ?)", values).map(drop)
    }

    pub fn forget_answers(&self, producer: &[u8], before_batch: u64) -> Result<()> {
        self.write("DELETE FROM answers WHERE producer = ? AND batch < ?", params![producer, before_batch])
            .map(drop)
    }

    /// Forgets answers from before `cutoff`, and the oldest of those beyond `limit`. Returns how many the latter were.
    pub fn trim_answers(&self, cutoff: Millis, limit: u64) -> Result<usize> {
        let read = |row: &Row| Ok((row.get::<_, u64>(0)?, row.get::<_, Option<Millis>>(1)?));
        let (mut count, oldest) =
            self.row("SELECT count(*), min(at) FROM answers", [], read)?.unwrap_or_default();
        if oldest.is_some_and(|oldest| oldest < cutoff) {
            count -= self.write("DELETE FROM answers WHERE at < ?", [cutoff])? as u64;
        }
        if count <= limit {
            return Ok(0);
        }
        let oldest = "DELETE FROM answers WHERE (producer, batch) IN
                      (SELECT producer, batch FROM answers ORDER BY at LIMIT ?)";
        self.write(oldest, [count - limit])
    }
}
