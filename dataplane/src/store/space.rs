//! How much room the store has, and giving back what it no longer needs.

use super::{Result, Store, StoreError};

/// Free pages up to this size are kept, since reusing them is cheaper than growing the file.
const SPARE_BYTES: u64 = 16 << 20;
const SHRINK_STEP_PAGES: u64 = 256;

#[derive(Debug, Clone, Copy, Default)]
pub struct Space {
    /// The volume's size, or the configured size if that is less.
    pub capacity: u64,
    /// What can still be stored, counting free pages inside the database.
    pub free: u64,
    /// The database's size.
    pub size: u64,
}

impl Store {
    fn pages_in_bytes(&self, pragma: &str) -> Result<u64> {
        let number = |sql| self.value::<u64>(sql, []).map(Option::unwrap_or_default);
        Ok(number(pragma)? * number("PRAGMA page_size")?)
    }

    pub fn space(&self, configured_size: Option<u64>) -> Result<Space> {
        let failed = |cause| StoreError::File { path: self.path.clone(), cause };
        let volume = rustix::fs::statvfs(&self.path).map_err(|errno| failed(errno.into()))?;
        let size = self.pages_in_bytes("PRAGMA page_count")?;
        let spare = self.pages_in_bytes("PRAGMA freelist_count")?;
        // Pages that so far exist only in the log will still take room in the database file.
        let owed = size.saturating_sub(self.path.metadata().map_err(failed)?.len());
        let on_volume =
            volume.f_bavail.saturating_mul(volume.f_frsize).saturating_add(spare).saturating_sub(owed);
        let limit = configured_size.unwrap_or(u64::MAX);
        Ok(Space {
            capacity: volume.f_blocks.saturating_mul(volume.f_frsize).min(limit),
            free: on_volume.min(limit.saturating_sub(size.saturating_sub(spare))),
            size,
        })
    }

    /// Returns some free pages to the file system, and says whether more are left to return.
    pub fn shrink(&mut self) -> Result<bool> {
        if self.pages_in_bytes("PRAGMA freelist_count")? <= SPARE_BYTES {
            return Ok(false);
        }
        self.begin()?;
        self.rows(
            &format!("PRAGMA incremental_vacuum({SHRINK_STEP_PAGES})"),
            [],
            |_: &rusqlite::Row| Ok(()),
        )?;
        let more = self.pages_in_bytes("PRAGMA freelist_count")? > SPARE_BYTES;
        if !more {
            // The file shrinks only at a checkpoint, and an idle switch would not reach one.
            self.commit()?;
            self.db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")?;
        }
        Ok(more)
    }
}
