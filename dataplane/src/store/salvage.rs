//! Rebuilding a damaged database from the rows that can still be read. The original is kept beside it.

use std::{fmt, fs, io, path::Path};

use rusqlite::{Connection, Row, params_from_iter, types::Value};

use super::{
    DataDir, LaneKey, Letter, Result, Retry, Segment,
    open::{DATABASE, create, failed, private_file, sync_with_directory},
    state::unsealed,
};

const ORIGINAL: &str = "queue.damaged.db";

type IsSound = fn(&Row) -> bool;

/// Each table that is read from end to end, its key, and how a sound row is told.
const SCANNED: [(&str, &str, IsSound); 8] = [
    ("state", "rowid", |row| matches!(unsealed(row, 1, 0), Ok(Some(_)))),
    ("lanes", "id", |row| LaneKey::read(row).is_ok()),
    ("segments", "run", |row| Segment::read(row).is_ok()),
    ("retries", "lane", |row| Retry::read(row).is_ok()),
    ("letters", "id", |row| Letter::read(row).is_ok()),
    ("attached", "seq", |_| true),
    ("key_log", "position", |_| true),
    ("answers", "producer", |_| true),
];

/// Each table of content, its key, and the keys that are needed. These rows are fetched one by one, so
/// that a bad page costs only what is on it; what is missing becomes a dead letter when its turn comes.
const FETCHED: [(&str, &str, &str); 3] = [
    ("runs", "first", "SELECT DISTINCT run FROM segments"),
    ("kept", "seq", "SELECT seq FROM retries UNION SELECT seq FROM letters"),
    ("attachments", "hash", "SELECT DISTINCT hash FROM attached"),
];

/// The tables that did not come over whole.
pub struct Report(Vec<&'static str>);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows were left behind from [{}]; the original is {ORIGINAL}", self.0.join(", "))
    }
}

impl DataDir {
    /// The store must be closed. If this is cut short, the damaged database is still in place.
    pub fn salvage(&self) -> Result<Report> {
        let [path, rebuilt, original] =
            [DATABASE, "queue.salvage.db", ORIGINAL].map(|name| self.path.join(name));
        private_file().open(&rebuilt).and_then(|file| file.set_len(0)).map_err(failed(&rebuilt))?;
        let report = rebuild(&path, &rebuilt).inspect_err(|_| drop(fs::remove_file(&rebuilt)))?;
        let swap = || {
            // An original that is still there from earlier damage has not been looked into yet, and stays.
            unless(io::ErrorKind::AlreadyExists, fs::hard_link(&path, &original))?;
            unless(io::ErrorKind::NotFound, fs::remove_file(self.path.join(format!("{DATABASE}-wal"))))?;
            fs::rename(&rebuilt, &path)?;
            sync_with_directory(&path)
        };
        swap().map_err(failed(&path))?;
        Ok(report)
    }
}

fn unless(harmless: io::ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}

fn rebuild(from: &Path, to: &Path) -> Result<Report> {
    let (old, new) = (Connection::open(from)?, Connection::open(to)?);
    // With a writable schema, SQLite reads a file that is shorter than its header says.
    old.execute_batch(
        "PRAGMA writable_schema = ON; PRAGMA cell_size_check = ON; PRAGMA wal_checkpoint(TRUNCATE)",
    )?;
    // Without its lanes the copy would be an empty queue, which must never pass for the old one.
    old.query_row("SELECT count(*) FROM lanes", [], |_| Ok(()))?;
    create(&new)?;
    new.execute_batch("BEGIN")?;
    let mut incomplete = Vec::new();
    for (table, key, is_sound) in SCANNED {
        if !copy(&old, &new, table, &format!("ORDER BY {key}"), None, is_sound)? {
            copy(&old, &new, table, &format!("ORDER BY {key} DESC"), None, is_sound)?;
            incomplete.push(table);
        }
    }
    for table in ["segments", "retries", "letters"] {
        if new.execute(&format!("DELETE FROM {table} WHERE lane NOT IN (SELECT id FROM lanes)"), [])? > 0 {
            incomplete.push(table);
        }
    }
    for (table, key, needed) in FETCHED {
        for value in new.prepare(needed)?.query_map([], |row| row.get(0))? {
            if !copy(&old, &new, table, &format!("WHERE {key} = ?"), Some(value?), |_| true)? {
                incomplete.push(table);
            }
        }
    }
    new.execute_batch("COMMIT")?;
    incomplete.sort_unstable();
    incomplete.dedup();
    Ok(Report(incomplete))
}

/// Copies sound rows until one cannot be reached, and says whether that was all of them.
fn copy(
    old: &Connection,
    new: &Connection,
    table: &str,
    which: &str,
    key: Option<Value>,
    is_sound: IsSound,
) -> Result<bool> {
    let Ok(mut select) = old.prepare_cached(&format!("SELECT * FROM {table} {which}")) else {
        return Ok(false);
    };
    let columns = select.column_count();
    let mut insert = new.prepare_cached(&format!(
        "INSERT OR IGNORE INTO {table} VALUES ({})",
        vec!["?"; columns].join(",")
    ))?;
    let (mut rows, mut whole) = (select.query(params_from_iter(key))?, true);
    loop {
        let row = match rows.next() {
            Ok(Some(row)) => row,
            end => return Ok(whole && end.is_ok()),
        };
        let values = (0..columns).map(|column| row.get(column)).collect::<rusqlite::Result<Vec<Value>>>();
        match values.ok().filter(|_| is_sound(row)).map(|values| insert.execute(params_from_iter(values))) {
            Some(Ok(_)) => {}
            // A value of the wrong type is damage. Any other error is the new file's.
            Some(Err(error))
                if error.sqlite_error_code() != Some(rusqlite::ErrorCode::ConstraintViolation) =>
            {
                return Err(error.into());
            }
            _ => whole = false,
        }
    }
}
