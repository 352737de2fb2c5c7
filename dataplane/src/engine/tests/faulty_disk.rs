//! A disk that can lose power or fail, put under SQLite as its default VFS.
//!
//! Writes go on to the real files, which stand for the kernel's cache. Beside each file is an image of
//! what has been synced, and the writes since. At a cut, any sector of those may or may not have landed.
//! Files outside a `Disk`'s directory are not affected.

#![allow(unsafe_code, reason = "SQLite's VFS is a C interface")]

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char, c_int, c_void},
    fs,
    path::{Path, PathBuf},
    ptr,
    sync::{Arc, Mutex, MutexGuard, OnceLock},
};

use rand::{RngExt, rngs::StdRng};
use rusqlite::ffi::{self, sqlite3_file, sqlite3_io_methods, sqlite3_vfs};

const SECTOR: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Failure {
    /// This operation and all later ones fail.
    PowerCut,
    /// This one alone. As on Linux, what a failed sync was to write stays readable and is never written.
    Hiccup,
}

enum Change {
    Write { at: usize, bytes: Vec<u8> },
    Truncate(usize),
}

#[derive(Default)]
struct File {
    synced: Vec<u8>,
    unsynced: Vec<Change>,
}

impl File {
    /// `lands` is asked for each sector.
    fn settle(&mut self, mut lands: impl FnMut() -> bool) {
        for change in self.unsynced.drain(..) {
            match change {
                Change::Truncate(size) if lands() => self.synced.resize(size, 0),
                Change::Truncate(_) => {}
                Change::Write { mut at, bytes } => {
                    let (head, rest) = bytes.split_at(bytes.len().min(SECTOR - at % SECTOR));
                    for sector in [head].into_iter().chain(rest.chunks(SECTOR)) {
                        if lands() {
                            let missing = (at + sector.len()).saturating_sub(self.synced.len());
                            self.synced
                                .extend_from_slice(&[0; SECTOR].repeat(missing.div_ceil(SECTOR))[..missing]);
                            self.synced[at..at + sector.len()].copy_from_slice(sector);
                        }
                        at += sector.len();
                    }
                }
            }
        }
    }
}

#[derive(Default)]
struct State {
    files: BTreeMap<PathBuf, File>,
    /// How many more operations succeed, and what happens then.
    fuse: Option<(u32, Failure)>,
}

impl State {
    fn operate(&mut self) -> Result<(), Failure> {
        match &mut self.fuse {
            Some((0, Failure::PowerCut)) => return Err(Failure::PowerCut),
            Some((0, Failure::Hiccup)) => return Err(self.fuse.take().unwrap().1),
            Some((left, _)) => *left -= 1,
            None => {}
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct Disk(Arc<Mutex<State>>);

static DISKS: Mutex<BTreeMap<PathBuf, Disk>> = Mutex::new(BTreeMap::new());
/// By the address of SQLite's file object.
static OPEN: Mutex<BTreeMap<usize, (Disk, PathBuf, &sqlite3_io_methods)>> = Mutex::new(BTreeMap::new());
static REAL_VFS: OnceLock<usize> = OnceLock::new();
/// The real methods of a database or a journal, and ours.
static METHODS: Mutex<Vec<(usize, &sqlite3_io_methods)>> = Mutex::new(Vec::new());

impl Disk {
    pub fn under(dir: &Path) -> Self {
        REAL_VFS.get_or_init(|| unsafe {
            let real = ffi::sqlite3_vfs_find(ptr::null());
            let ours =
                sqlite3_vfs { zName: c"faulty".as_ptr(), xOpen: Some(open), xDelete: Some(delete), ..*real };
            ffi::sqlite3_vfs_register(Box::leak(Box::new(ours)), 1);
            real as usize
        });
        DISKS.lock().unwrap().entry(dir.canonicalize().unwrap()).or_default().clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn fail_after(&self, operations: u32, failure: Failure) {
        self.state().fuse = Some((operations, failure));
    }

    /// Leaves in the files what a machine would find after the cut. SQLite must have closed them.
    pub fn reboot(&self, random: &mut StdRng) {
        let mut state = self.state();
        state.fuse = None;
        for (path, file) in &mut state.files {
            let odds = [0.0, 0.5, 0.97, 1.0][random.random_range(0..4)];
            file.settle(|| random.random_bool(odds));
            fs::write(path, &file.synced).unwrap();
        }
    }

    pub fn discard(self) {
        *self.state() = State::default();
    }
}

unsafe fn find(name: *const c_char) -> Option<(Disk, PathBuf)> {
    let path = PathBuf::from((!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?.to_str().ok()?);
    Some((DISKS.lock().unwrap().get(path.parent()?)?.clone(), path))
}

fn real_vfs() -> *mut sqlite3_vfs {
    *REAL_VFS.wait() as _
}

unsafe extern "C" fn open(
    _: *mut sqlite3_vfs,
    name: *const c_char,
    file: *mut sqlite3_file,
    flags: c_int,
    out: *mut c_int,
) -> c_int {
    unsafe {
        let result = (*real_vfs()).xOpen.unwrap()(real_vfs(), name, file, flags, out);
        if let (ffi::SQLITE_OK, Some((disk, path))) = (result, find(name)) {
            disk.state().files.entry(path.clone()).or_default();
            OPEN.lock().unwrap().insert(file as usize, (disk, path, &*(*file).pMethods));
            let (real, mut known) = ((*file).pMethods, METHODS.lock().unwrap());
            if !known.iter().any(|(other, _)| *other == real as usize) {
                let ours = sqlite3_io_methods {
                    xWrite: Some(write),
                    xTruncate: Some(truncate),
                    xSync: Some(sync),
                    ..*real
                };
                known.push((real as usize, Box::leak(Box::new(ours))));
            }
            (*file).pMethods = known.iter().find(|(other, _)| *other == real as usize).unwrap().1;
        }
        result
    }
}

unsafe extern "C" fn delete(_: *mut sqlite3_vfs, name: *const c_char, sync_directory: c_int) -> c_int {
    if let Some((disk, path)) = unsafe { find(name) } {
        if disk.state().operate().is_err() {
            return ffi::SQLITE_IOERR_DELETE;
        }
        disk.state().files.remove(&path);
    }
    unsafe { (*real_vfs()).xDelete.unwrap()(real_vfs(), name, sync_directory) }
}

/// Notes a change to an open file, and returns the methods that really make it.
fn change(file: *mut sqlite3_file, change: Change) -> Result<&'static sqlite3_io_methods, Failure> {
    let (disk, path, real) = OPEN.lock().unwrap()[&(file as usize)].clone();
    disk.state().operate()?;
    disk.state().files.entry(path).or_default().unsynced.push(change);
    Ok(real)
}

unsafe extern "C" fn write(file: *mut sqlite3_file, data: *const c_void, length: c_int, at: i64) -> c_int {
    unsafe {
        let bytes = std::slice::from_raw_parts(data.cast(), length as usize).to_vec();
        let real = change(file, Change::Write { at: at as usize, bytes });
        real.map_or(ffi::SQLITE_IOERR_WRITE, |real| real.xWrite.unwrap()(file, data, length, at))
    }
}

unsafe extern "C" fn truncate(file: *mut sqlite3_file, size: i64) -> c_int {
    unsafe {
        change(file, Change::Truncate(size as usize))
            .map_or(ffi::SQLITE_IOERR_TRUNCATE, |real| real.xTruncate.unwrap()(file, size))
    }
}

extern "C" fn sync(file: *mut sqlite3_file, _flags: c_int) -> c_int {
    let (disk, path, _) = OPEN.lock().unwrap()[&(file as usize)].clone();
    let mut state = disk.state();
    let result = state.operate();
    if result != Err(Failure::PowerCut) {
        state.files.entry(path).or_default().settle(|| result.is_ok());
    }
    result.map_or(ffi::SQLITE_IOERR_FSYNC, |()| ffi::SQLITE_OK)
}
