//! Gathering a commit's writes to the log into few large ones.
//!
//! SQLite writes each frame in two calls that straddle pages, and Linux then caches the file in its
//! smallest pieces. In aligned blocks, a commit of a few hundred KiB takes half the time. Nothing is held
//! back past a sync, and SQLite shows a commit to nobody before that.
//!
//! A write may so fail late, in a read. That is safe because any error reopens the store. It also takes
//! SQLite's default of powersafe overwrite, without which a commit writes padding after its sync.

#![allow(unsafe_code, reason = "SQLite's file methods are a C interface")]

use std::{
    ffi::{c_int, c_void},
    ptr, slice,
};

use rusqlite::{
    Connection,
    ffi::{self, SQLITE_OK, sqlite3_file, sqlite3_io_methods},
};

use super::log::{FRAME_HEADER_BYTES, ends_commit};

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

/// SQLite writes a frame's page, and then the header that lies before it. This puts them in the file's order.
#[derive(Default)]
struct Frames {
    block: Block,
    /// The last write, which may be a page.
    page: Vec<u8>,
    page_at: i64,
}

impl Frames {
    fn add(
        &mut self,
        bytes: &[u8],
        at: i64,
        mut write: impl FnMut(&[u8], i64) -> c_int,
    ) -> Result<(), c_int> {
        if bytes.len() != FRAME_HEADER_BYTES || at + FRAME_HEADER_BYTES as i64 != self.page_at {
            self.pass_page(write)?;
            self.page_at = at;
            self.page.extend_from_slice(bytes);
            return Ok(());
        }
        // The header that ends a commit still goes last, so a process that dies cannot leave it over a stale page.
        let is_last = ends_commit(bytes);
        self.block.add(if is_last { &[0; FRAME_HEADER_BYTES] } else { bytes }, at, &mut write)?;
        self.pass_page(&mut write)?;
        if is_last { self.block.add(bytes, at, write) } else { Ok(()) }
    }

    fn pass_page(&mut self, write: impl FnMut(&[u8], i64) -> c_int) -> Result<(), c_int> {
        let passed =
            if self.page.is_empty() { Ok(()) } else { self.block.add(&self.page, self.page_at, write) };
        self.page.clear();
        passed
    }

    fn flush(&mut self, mut write: impl FnMut(&[u8], i64) -> c_int) -> Result<(), c_int> {
        self.pass_page(&mut write)?;
        self.block.flush(write)
    }
}

/// The log's file object points at `ours`, and so at all of this, until the file is closed.
#[repr(C)]
struct Gatherer {
    ours: sqlite3_io_methods,
    real: &'static sqlite3_io_methods,
    frames: Frames,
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
        (*log).pMethods = Box::into_raw(Box::new(Gatherer { ours, real, frames: Frames::default() })).cast();
    }
}

// SAFETY of all below: SQLite calls them one at a time, on the file of `install`, with the arguments that
// the real methods expect. Every VFS has these six.

unsafe fn parts<'a>(
    file: *mut sqlite3_file,
) -> (&'a mut Frames, &'static sqlite3_io_methods, impl FnMut(&[u8], i64) -> c_int) {
    let Gatherer { frames, real, .. } = unsafe { &mut *(*file).pMethods.cast_mut().cast() };
    let write = real.xWrite.expect("a file can be written");
    (frames, real, move |bytes: &[u8], at| unsafe {
        write(file, bytes.as_ptr().cast(), bytes.len() as c_int, at)
    })
}

unsafe fn after_flush(
    file: *mut sqlite3_file,
    call: impl FnOnce(&sqlite3_io_methods) -> Option<c_int>,
) -> c_int {
    let (frames, real, write) = unsafe { parts(file) };
    frames.flush(write).err().or_else(|| call(real)).unwrap_or(ffi::SQLITE_MISUSE)
}

unsafe extern "C" fn write(file: *mut sqlite3_file, data: *const c_void, length: c_int, at: i64) -> c_int {
    let ((frames, _, write), bytes) =
        unsafe { (parts(file), slice::from_raw_parts(data.cast(), length as usize)) };
    frames.add(bytes, at, write).err().unwrap_or(SQLITE_OK)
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
            writes in vec((option::weighted(0.3, 0..200_000_usize), 1..70_000_usize, 1..=255_u8, option::of(0..2_u8)), 1..12),
        ) {
            let (mut expected, mut file) = (vec![0; 1 << 21], vec![0; 1 << 21]);
            let mut write = |bytes: &[u8], at: i64| {
                assert!(at as usize % BLOCK_BYTES + bytes.len() <= BLOCK_BYTES);
                file[at as usize..][..bytes.len()].copy_from_slice(bytes);
                SQLITE_OK
            };
            let (mut frames, mut end) = (Frames::default(), 0);
            for (jump, length, filler, header) in writes {
                let at = jump.unwrap_or(end) + header.map_or(0, |_| FRAME_HEADER_BYTES);
                end = at + length;
                let header = header.map(|filler| (at - FRAME_HEADER_BYTES..at, filler));
                for (place, filler) in [(at..end, filler)].into_iter().chain(header) {
                    expected[place.clone()].fill(filler);
                    frames.add(&expected[place.clone()], place.start as i64, &mut write).unwrap();
                }
            }
            frames.flush(&mut write).unwrap();
            prop_assert!(file == expected);
        }
    }

    #[test]
    fn the_header_that_ends_a_commit_is_written_after_all_its_pages() {
        let (mut frames, mut writes) = (Frames::default(), Vec::new());
        let mut write = |bytes: &[u8], at| {
            writes.push((at, bytes.to_vec()));
            SQLITE_OK
        };
        let (page, plain, last) = ([7; 100], [0; FRAME_HEADER_BYTES], [1; FRAME_HEADER_BYTES]);
        for (bytes, at) in [(&page[..], 24), (&plain, 0), (&page, 148), (&last, 124)] {
            frames.add(bytes, at, &mut write).unwrap();
        }
        frames.flush(&mut write).unwrap();
        assert_eq!(writes, [(0, [&plain[..], &page, &plain, &page].concat()), (124, last.into())]);
    }

    #[test]
    fn a_write_that_fails_late_still_fails() {
        let (mut frames, full) = (Frames::default(), |_: &[u8], _| ffi::SQLITE_FULL);
        assert_eq!(frames.add(b"frame", 0, full), Ok(()));
        assert_eq!(frames.flush(full), Err(ffi::SQLITE_FULL));
    }
}
