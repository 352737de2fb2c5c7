//! The queue on disk: one SQLite database, one writer. `schema.sql` describes the tables.
//!
//! The first write opens a transaction, and nothing is durable until [`Store::commit`] returns. After
//! any error the caller drops the store and opens it again, so that memory never runs ahead of the disk.

mod attachments;
mod gather;
mod letters;
mod log;
mod open;
mod record;
mod retries;
mod runs;
mod salvage;
mod segments;
mod space;
mod state;

use std::{io, path::PathBuf};

pub use attachments::Detached;
pub use letters::{Letter, Summary};
pub use open::{DATABASE, DataDir, backup};
pub use record::{Record, Run, RunBuilder};
pub use retries::Retry;
use rusqlite::{Connection, OptionalExtension, Params, Row, types::Type};
pub use segments::{LaneKey, Segment, is_mailbox};
pub use space::Space;
use turnout_wire::Priority;

/// The key of a value that is there while the queue is in JetStream.
pub const STREAM_NOTE: &str = "store/jetstream";

/// Numbers every accepted message, in order of arrival.
pub type Seq = u64;
/// Milliseconds since the Unix epoch.
pub type Millis = i64;
pub type LaneId = u64;
pub type Result<T> = std::result::Result<T, StoreError>;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("another turnout process is using the data directory {0}")]
    Locked(PathBuf),
    #[error("the store has format {found}, and this turnout reads up to {known}: run a newer turnout")]
    Newer { found: i64, known: i64 },
    #[error(
        "{0} held a queue but is now missing, empty or not Turnout's: restore a backup, or delete the \
         whole data directory to start with an empty queue"
    )]
    Lost(PathBuf),
    #[error("the queue is in JetStream, not in the data directory: back up its stream with NATS's tools")]
    Elsewhere,
    #[error("the store is damaged: {0}")]
    Damaged(String),
    #[error("cannot use {path}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error("SQLite: {0}")]
    Sqlite(rusqlite::Error),
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::{Error::*, ErrorCode::*};
        let is_bad_value = matches!(
            error,
            FromSqlConversionFailure(..)
                | IntegralValueOutOfRange(..)
                | InvalidColumnType(..)
                | Utf8Error(..)
        );
        if is_bad_value || matches!(error.sqlite_error_code(), Some(DatabaseCorrupt | NotADatabase)) {
            Self::Damaged(error.to_string())
        } else {
            Self::Sqlite(error)
        }
    }
}

pub struct Store {
    db: Connection,
    path: PathBuf,
    recent_runs: runs::Cache,
    attachment_bytes: u64,
    /// Commits that damage to the log had cost when the store was opened.
    pub lost_commits: usize,
}

impl Store {
    /// Makes every write so far durable: it returns after the fsync.
    pub fn commit(&mut self) -> Result<()> {
        if self.has_uncommitted() {
            self.db.prepare_cached("COMMIT")?.execute([])?;
        }
        Ok(())
    }

    #[cfg(test)]
    pub fn run_sql(&self, sql: &str) -> Result<()> {
        Ok(self.db.execute_batch(sql)?)
    }

    pub fn has_uncommitted(&self) -> bool {
        !self.db.is_autocommit()
    }

    fn begin(&self) -> Result<()> {
        if !self.has_uncommitted() {
            self.db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
        }
        Ok(())
    }

    fn write(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.begin()?;
        Ok(self.db.prepare_cached(sql)?.execute(params)?)
    }

    fn row<T>(&self, sql: &str, params: impl Params, read: impl RowReader<T>) -> Result<Option<T>> {
        Ok(self.db.prepare_cached(sql)?.query_row(params, read).optional()?)
    }

    fn rows<T>(&self, sql: &str, params: impl Params, read: impl RowReader<T>) -> Result<Vec<T>> {
        Ok(self.db.prepare_cached(sql)?.query_map(params, read)?.collect::<rusqlite::Result<_>>()?)
    }

    /// The first column of the first row; `None` for no row and for null.
    fn value<T: rusqlite::types::FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        Ok(self.row(sql, params, |row: &Row| row.get(0))?.flatten())
    }
}

trait RowReader<T>: FnMut(&Row) -> rusqlite::Result<T> {}
impl<T, F: FnMut(&Row) -> rusqlite::Result<T>> RowReader<T> for F {}

fn bad_checksum(column: usize) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(column, Type::Blob, "the row fails its checksum".into())
}

fn verify(row: &Row, column: usize, checksum: u32) -> rusqlite::Result<()> {
    if row.get::<_, u32>(column)? == checksum { Ok(()) } else { Err(bad_checksum(column)) }
}

fn priority(row: &Row, column: usize) -> rusqlite::Result<Priority> {
    let rank = row.get(column)?;
    Priority::from_rank(rank).ok_or(rusqlite::Error::IntegralValueOutOfRange(column, rank.into()))
}

fn parsed<T: std::str::FromStr<Err: ToString>>(row: &Row, column: usize) -> rusqlite::Result<T> {
    let invalid = |error: T::Err| {
        rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.to_string().into())
    };
    row.get::<_, String>(column)?.parse().map_err(invalid)
}
