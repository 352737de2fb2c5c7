//! How much room the store has, and giving back what it no longer needs.

use std::path::Path;

use rustix::fs::FallocateFlags;

use super::{
    Result, Store,
    open::{failed, private_file},
};

/// Free pages up to this size are kept, since reusing them is cheaper than growing the file.
const SPARE_BYTES: u64 = 16 << 20;
/// Twice what the log takes between checkpoints.
const MAX_BALLAST_BYTES: u64 = 32 << 20;
const SHRINK_STEP_PAGES: u64 = 256;

#[derive(Debug, Clone, Copy, Default)]
pub struct Space {
    /// The volume's size, or the configured size if that is less.
    pub capacity: u64,
    /// What can still be stored, counting free pages inside the database.
    pub free: u64,
    /// What is free on the volume itself.
    pub free_for_log: u64,
    /// The database's size.
    pub size: u64,
}

impl Space {
    /// What is kept back for draining.
    pub fn reserve(&self) -> u64 {
        (self.capacity / 16).clamp(1 << 18, 128 << 20)
    }

    /// Of the whole volume, with `size` left at zero.
    fn of_volume(path: &Path) -> Result<Self> {
        let volume = rustix::fs::statvfs(path).map_err(|errno| failed(path)(errno.into()))?;
        let [capacity, free] =
            [volume.f_blocks, volume.f_bavail].map(|blocks| blocks.saturating_mul(volume.f_frsize));
        Ok(Self { capacity, free, free_for_log: free, size: 0 })
    }
}

/// Our own writes leave a reserve, but other programs may fill the volume. So a file holds some room
/// while there is plenty, and is deleted when there is none, to let the queue open and drain.
pub(super) fn adjust_ballast(database: &Path) -> Result<()> {
    let (volume, ballast) = (Space::of_volume(database)?, database.with_file_name("ballast"));
    let size = volume.reserve().min(MAX_BALLAST_BYTES);
    let adjusted = match ballast.exists() {
        true if volume.free < size => std::fs::remove_file(&ballast),
        false if volume.free > 5 * volume.reserve() => private_file()
            .open(&ballast)
            .and_then(|file| Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, size)?)),
        _ => Ok(()),
    };
    if let Err(error) = adjusted {
        tracing::warn!(%error, "cannot keep room aside for when the volume is full");
    }
    Ok(())
}

impl Store {
    pub fn adjust_ballast(&self) -> Result<()> {
        adjust_ballast(&self.path)
    }

    fn pages_in_bytes(&self, pragma: &str) -> Result<u64> {
        let number = |sql| self.value::<u64>(sql, []).map(Option::unwrap_or_default);
        Ok(number(pragma)? * number("PRAGMA page_size")?)
    }

    pub fn space(&self, configured_size: Option<u64>) -> Result<Space> {
        let volume = Space::of_volume(&self.path)?;
        let size = self.pages_in_bytes("PRAGMA page_count")?;
        let spare = self.pages_in_bytes("PRAGMA freelist_count")?;
        // Pages that so far exist only in the log will still take room in the database file.
        let owed = size.saturating_sub(self.path.metadata().map_err(failed(&self.path))?.len());
        let on_volume = volume.free.saturating_add(spare).saturating_sub(owed);
        let limit = configured_size.unwrap_or(u64::MAX);
        Ok(Space {
            capacity: volume.capacity.min(limit),
            free: on_volume.min(limit.saturating_sub(size.saturating_sub(spare))),
            free_for_log: volume.free.saturating_sub(owed),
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
