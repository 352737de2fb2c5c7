//! Gathering a commit's writes to the log into few large ones.
//!
//! SQLite writes each frame in two calls that straddle pages, and Linux then caches the file in its
//! smallest pieces. In aligned blocks, a commit of a few hundred KiB takes half the time. Nothing is held
//! back past a sync, and SQLite shows a commit to nobody before that.

#![allow(unsafe_code, reason = "SQLite's file methods are a C interface")]

use std::{
    ffi::{c_int, c_void},
    ptr, slice,
};

use rusqlite::{
    Connection,
    ffi::{self, SQLITE_OK, sqlite3_file, sqlite3_io_methods},
};

/// The most that SQLite's own write method is made for.
const BLOCK_BYTES: usize = 64 * 1024;

/// Bytes for one block of the file, from `start` on.
#[derive(Default)]
struct Block {
    start: i64,
    bytes: Vec<u8>,
}

impl Block {
    fn end(&self) -> i64 {
        self.start + self.bytes.len() as i64
    }

    fn add(
        &mut self,
        mut bytes: &[u8],
        at: i64,
        mut write: impl FnMut(&[u8], i64) -> c_int,
    ) -> Result<(), c_int> {
        if at != self.end() {
            self.flush(&mut write)?;
            self.start = at;
        }
        while let Some((filling, rest)) =
            bytes.split_at_checked(BLOCK_BYTES - self.end() as usize % BLOCK_BYTES)
        {
            self.bytes.extend_from_slice(filling);
            self.flush(&mut write)?;
            bytes = rest;
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self, mut write: impl FnMut(&[u8], i64) -> c_int) -> Result<(), c_int> {
        let code = if self.bytes.is_empty() { SQLITE_OK } else { write(&self.bytes, self.start) };
        self.start = self.end();
        self.bytes.clear();
        if code == SQLITE_OK { Ok(()) } else { Err(code) }
    }
}

/// The log's file object points at `ours`, and so at all of this, until the file is closed.
#[repr(C)]
struct Gatherer {
    ours: sqlite3_io_methods,
    real: &'static sqlite3_io_methods,
    block: Block,
}

/// Call it once, when the connection has opened its log.
pub(super) fn install(db: &Connection) {
    let mut log = ptr::null_mut::<sqlite3_file>();
    // SAFETY: the control gives the log's file object, which nothing else is using now. It has no methods
    // unless it is open, and those of a VFS last as long as the process.
    unsafe {
        let control = ffi::SQLITE_FCNTL_JOURNAL_POINTER;
        ffi::sqlite3_file_control(db.handle(), c"main".as_ptr(), control, (&raw mut log).cast());
        let Some(real) = log.as_ref().and_then(|log| log.pMethods.as_ref()) else { return };
        let ours = sqlite3_io_methods {
            xWrite: Some(write),
            xRead: Some(read),
            xSync: Some(sync),
            xFileSize: Some(size),
            xTruncate: Some(truncate),
            xClose: Some(close),
            ..*real
        };
        (*log).pMethods = Box::into_raw(Box::new(Gatherer { ours, real, block: Block::default() })).cast();
    }
}

// SAFETY of all below: SQLite calls them one at a time, on the file of `install`, with the arguments that
// the real methods expect. Every VFS has these six.

unsafe fn parts<'a>(
    file: *mut sqlite3_file,
) -> (&'a mut Block, &'static sqlite3_io_methods, impl FnMut(&[u8], i64) -> c_int) {
    let Gatherer { block, real, .. } = unsafe { &mut *(*file).pMethods.cast_mut().cast() };
    let write = real.xWrite.expect("a file can be written");
    (block, real, move |bytes: &[u8], at| unsafe {
        write(file, bytes.as_ptr().cast(), bytes.len() as c_int, at)
    })
}

unsafe fn after_flush(
    file: *mut sqlite3_file,
    call: impl FnOnce(&sqlite3_io_methods) -> Option<c_int>,
) -> c_int {
    let (block, real, write) = unsafe { parts(file) };
    block.flush(write).err().or_else(|| call(real)).unwrap_or(ffi::SQLITE_MISUSE)
}

unsafe extern "C" fn write(file: *mut sqlite3_file, data: *const c_void, length: c_int, at: i64) -> c_int {
    let ((block, _, write), bytes) =
        unsafe { (parts(file), slice::from_raw_parts(data.cast(), length as usize)) };
    block.add(bytes, at, write).err().unwrap_or(SQLITE_OK)
}

unsafe extern "C" fn read(file: *mut sqlite3_file, data: *mut c_void, length: c_int, at: i64) -> c_int {
    unsafe { after_flush(file, |real| Some(real.xRead?(file, data, length, at))) }
}

unsafe extern "C" fn sync(file: *mut sqlite3_file, flags: c_int) -> c_int {
    unsafe { after_flush(file, |real| Some(real.xSync?(file, flags))) }
}

unsafe extern "C" fn size(file: *mut sqlite3_file, size: *mut i64) -> c_int {
    unsafe { after_flush(file, |real| Some(real.xFileSize?(file, size))) }
}

unsafe extern "C" fn truncate(file: *mut sqlite3_file, size: i64) -> c_int {
    unsafe { after_flush(file, |real| Some(real.xTruncate?(file, size))) }
}

/// What was never synced belongs to no commit, and is dropped.
unsafe extern "C" fn close(file: *mut sqlite3_file) -> c_int {
    unsafe {
        let Gatherer { real, .. } = *Box::from_raw((*file).pMethods.cast_mut().cast());
        (*file).pMethods = real;
        real.xClose.map_or(ffi::SQLITE_MISUSE, |close| close(file))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn the_file_ends_up_as_written_and_no_write_crosses_a_block(
            writes in vec((option::weighted(0.3, 0..200_000_usize), 1..70_000_usize, any::<u8>()), 1..12),
        ) {
            let (mut expected, mut file) = (vec![0; 1 << 21], vec![0; 1 << 21]);
            let mut write = |bytes: &[u8], at: i64| {
                assert!(at as usize % BLOCK_BYTES + bytes.len() <= BLOCK_BYTES);
                file[at as usize..][..bytes.len()].copy_from_slice(bytes);
                SQLITE_OK
            };
            let (mut block, mut end) = (Block::default(), 0);
            for (jump, length, filler) in writes {
                let at = jump.unwrap_or(end);
                end = at + length;
                expected[at..end].fill(filler);
                block.add(&expected[at..end], at as i64, &mut write).unwrap();
            }
            block.flush(&mut write).unwrap();
            prop_assert!(file == expected);
        }
    }

    #[test]
    fn a_write_that_fails_late_still_fails() {
        let (mut block, full) = (Block::default(), |_: &[u8], _| ffi::SQLITE_FULL);
        assert_eq!(block.add(b"frame", 0, full), Ok(()));
        assert_eq!(block.flush(full), Err(ffi::SQLITE_FULL));
    }
}
