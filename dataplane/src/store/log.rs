//! Noticing damage in the write-ahead log, which SQLite silently takes for the end of it.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

const HEADER_BYTES: usize = 32;
pub(super) const FRAME_HEADER_BYTES: usize = 24;

/// Only such a frame's header gives the size of the database.
pub(super) fn ends_commit(frame_header: &[u8]) -> bool {
    frame_header[4..8] != [0; 4]
}

/// The frames that say they end a commit, counted from 1, whether or not their checksums hold.
pub(super) struct Commits(Vec<u64>);

impl Commits {
    /// Read it before SQLite opens the database. The layout is that of sqlite.org/fileformat.html.
    pub fn of(database: &Path) -> io::Result<Self> {
        let (mut header, mut frame, mut commits) = ([0; HEADER_BYTES], [0; FRAME_HEADER_BYTES], Vec::new());
        let log = match File::open(database.with_extension("db-wal")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self(commits)),
            log => log?,
        };
        let frame_bytes = FRAME_HEADER_BYTES as u64 + super::open::PAGE_BYTES;
        for index in 0..log.metadata()?.len().saturating_sub(HEADER_BYTES as u64) / frame_bytes {
            if index == 0 {
                log.read_exact_at(&mut header, 0)?;
            }
            log.read_exact_at(&mut frame, HEADER_BYTES as u64 + index * frame_bytes)?;
            // A frame with other salts is left over from an earlier round of the log.
            if frame[8..16] == header[16..24] && ends_commit(&frame) {
                commits.push(index + 1);
            }
        }
        Ok(Self(commits))
    }

    /// How many were lost, given the frames that SQLite accepted. One alone is what a power cut leaves,
    /// and was never acknowledged; a second was begun only after the first had been synced.
    pub fn lost_beyond(&self, accepted_frames: u64) -> usize {
        Some(self.0.iter().filter(|frame| **frame > accepted_frames).count())
            .filter(|lost| *lost > 1)
            .unwrap_or(0)
    }
}
