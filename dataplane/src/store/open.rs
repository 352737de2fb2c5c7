//! The data directory: its lock, and creating, checking and copying the database in it.

use std::{
    fs::{DirBuilder, File, OpenOptions, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use rusqlite::{Connection, OpenFlags};

use super::{Result, STREAM_NOTE, Store, StoreError, gather, log::Commits, space::adjust_ballast};

pub const DATABASE: &str = "queue.db";
const FORMAT: i64 = 1;
const APPLICATION_ID: i64 = u32::from_be_bytes(*b"Turn") as i64;
/// Larger pages make large commits cheaper and single messages dearer.
pub(super) const PAGE_BYTES: u64 = 16 * 1024;
pub(super) const PAGE_CACHE_BYTES: usize = 8 << 20;
const MAX_LOG_BYTES: u64 = 16 << 20;

/// A data directory that this process alone uses, for as long as the value lives.
pub struct DataDir {
    pub(super) path: PathBuf,
    /// Empty until the database has been created, which tells a lost queue from a first start.
    lock: File,
}

pub(super) fn failed(path: &Path) -> impl Fn(io::Error) -> StoreError {
    move |cause| StoreError::File { path: path.to_owned(), cause }
}

pub(super) fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.append(true).create(true).mode(0o600);
    options
}

/// Makes a file and its name durable.
pub(super) fn sync_with_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()?;
    std::path::absolute(path)?.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

impl DataDir {
    pub fn lock(path: &Path) -> Result<Self> {
        let missing: Vec<_> = path.ancestors().take_while(|dir| *dir != "" && !dir.exists()).collect();
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed(path))?;
        missing.into_iter().try_for_each(sync_with_directory).map_err(failed(path))?;
        let lock = private_file().open(path.join("lock")).map_err(failed(path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.to_owned(), lock }),
            Err(TryLockError::WouldBlock) => Err(StoreError::Locked(path.to_owned())),
            Err(TryLockError::Error(cause)) => Err(failed(path)(cause)),
        }
    }

    pub fn open(&self) -> Result<Store> {
        let path = self.path.join(DATABASE);
        let used_before = self.lock.metadata().map_err(failed(&self.path))?.len() > 0;
        // Checked first, since SQLite deletes the log of an empty database.
        if used_before && path.metadata().map_or(0, |file| file.len()) == 0 {
            return Err(StoreError::Lost(path));
        }
        if !path.exists() {
            // SQLite gives its log the mode of this file.
            private_file().open(&path).map_err(failed(&path))?;
        }
        adjust_ballast(&path)?;
        let commits = Commits::of(&path).map_err(failed(&path))?;
        let db = Connection::open(&path)?;
        let pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
        match (pragma("application_id")?, pragma("user_version")?) {
            (APPLICATION_ID, FORMAT) => {}
            (APPLICATION_ID, found) if found > FORMAT => {
                return Err(StoreError::Newer { found, known: FORMAT });
            }
            (0, 0) if !used_before && pragma("schema_version")? <= 1 => create(&db)?,
            _ => return Err(StoreError::Lost(path)),
        }
        if !used_before {
            sync_with_directory(&path).map_err(failed(&path))?;
            (&self.lock).write_all(b"This directory holds a Turnout queue.\n").map_err(failed(&self.path))?;
        }
        let mut store =
            Store { db, path, recent_runs: Default::default(), attachment_bytes: 0, lost_commits: 0 };
        store.tune()?;
        // The checkpoint rewrites what a commit with a failed fsync may have left only in the kernel's cache.
        let frames =
            store.row("PRAGMA wal_checkpoint(PASSIVE)", [], |row: &rusqlite::Row| row.get::<_, i64>(1))?;
        store.lost_commits =
            frames.and_then(|frames| frames.try_into().ok()).map_or(0, |frames| commits.lost_beyond(frames));
        store.check()?;
        gather::install(&store.db);
        store.attachment_bytes = store.value("SELECT sum(length(data)) FROM attachments", [])?.unwrap_or(0);
        Ok(store)
    }
}

pub(super) fn create(db: &Connection) -> rusqlite::Result<()> {
    db.execute_batch(&format!(
        "PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL;
         BEGIN; {}
         PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}; COMMIT;",
        include_str!("schema.sql")
    ))
}

impl Store {
    /// A delivery that damage has hidden would never be missed. Messages are checked as they are read.
    fn check(&self) -> Result<()> {
        for table in ["lanes", "segments", "retries"] {
            let verdict =
                self.value::<String>(&format!("PRAGMA integrity_check({table})"), [])?.unwrap_or_default();
            if verdict != "ok" {
                return Err(StoreError::Damaged(verdict));
            }
        }
        Ok(())
    }

    fn tune(&self) -> Result<()> {
        let log_bytes = MAX_LOG_BYTES.min(self.space(None)?.capacity / 32);
        self.db.set_prepared_statement_cache_capacity(96);
        Ok(self.db.execute_batch(&format!(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
             PRAGMA temp_store = MEMORY; PRAGMA cache_size = -{}; PRAGMA cell_size_check = ON;
             PRAGMA wal_autocheckpoint = {}; PRAGMA journal_size_limit = {};",
            PAGE_CACHE_BYTES >> 10,
            (log_bytes / PAGE_BYTES).max(1),
            2 * log_bytes,
        ))?)
    }
}

/// Copies the database, as of one moment, into the empty file `to`. The switch may be running.
pub fn backup(data_dir: &Path, to: &Path) -> Result<()> {
    let db = Connection::open_with_flags(data_dir.join(DATABASE), OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    if db.prepare("SELECT 1 FROM state WHERE key = ?")?.exists([STREAM_NOTE])? {
        return Err(StoreError::Elsewhere);
    }
    // Absolute, so that SQLite cannot take the name for a URI.
    let name = std::path::absolute(to).map_err(failed(to))?;
    let name = name.to_str().ok_or_else(|| failed(to)(io::Error::other("the name is not UTF-8")))?;
    db.execute("VACUUM INTO ?", [name])?;
    sync_with_directory(to).map_err(failed(to))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn used_directory() -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        let mut store = DataDir::lock(dir.path()).unwrap().open().unwrap();
        store.set_state("greeting", Some(b"hello")).unwrap();
        store.commit().unwrap();
        dir
    }

    fn open_error(dir: &Path) -> String {
        DataDir::lock(dir).unwrap().open().err().unwrap().to_string()
    }

    #[test]
    fn a_second_process_is_kept_out() {
        let dir = tempfile::tempdir().unwrap();
        let _first = DataDir::lock(dir.path()).unwrap();
        assert!(matches!(DataDir::lock(dir.path()), Err(StoreError::Locked(_))));
    }

    #[test]
    fn every_commit_is_synced() {
        let store = DataDir::lock(used_directory().path()).unwrap().open().unwrap();
        assert_eq!(store.value::<i64>("PRAGMA synchronous", []).unwrap(), Some(2));
        assert_eq!(store.value::<String>("PRAGMA journal_mode", []).unwrap().unwrap(), "wal");
    }

    #[test]
    fn a_newer_format_is_refused() {
        let dir = used_directory();
        Connection::open(dir.path().join(DATABASE)).unwrap().pragma_update(None, "user_version", 2).unwrap();
        assert!(open_error(dir.path()).contains("format 2"));
    }

    #[test]
    fn an_emptied_or_deleted_database_is_not_recreated() {
        let dir = used_directory();
        File::create(dir.path().join(DATABASE)).unwrap();
        assert!(open_error(dir.path()).contains("restore a backup"));
        std::fs::remove_file(dir.path().join(DATABASE)).unwrap();
        assert!(open_error(dir.path()).contains("restore a backup"));
    }

    #[test]
    fn a_backup_opens_as_a_store_and_overwrites_nothing() {
        let (dir, restored) = (used_directory(), tempfile::tempdir().unwrap());
        let copy = restored.path().join(DATABASE);
        backup(dir.path(), &copy).unwrap();
        assert!(backup(dir.path(), &copy).is_err());
        let store = DataDir::lock(restored.path()).unwrap().open().unwrap();
        assert_eq!(store.state("greeting").unwrap().unwrap(), b"hello");
    }
}
