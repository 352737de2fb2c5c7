//! Writing runs, reading them back, and giving up their space.

use std::collections::BTreeMap;

use foldhash::HashMap;
use rangemap::RangeSet;
use rusqlite::{MAIN_DB, Row, params};

use super::{Result, Run, Seq, Store, open::PAGE_CACHE_BYTES};

const CACHE_BYTES: usize = 16 << 20;
/// What a cached run costs beside its data.
const CACHE_ENTRY_BYTES: usize = 160;
/// Below this, rewriting a run saves less than it costs.
const COMPACT_FROM_BYTES: u64 = 2048;

/// The runs written or read last, so that a receiver that keeps up never waits for the disk.
#[derive(Default)]
pub(super) struct Cache {
    runs: HashMap<Seq, (u64, Run)>,
    by_age: BTreeMap<u64, Seq>,
    inserted: u64,
    bytes: usize,
}

impl Cache {
    fn insert(&mut self, run: Run) {
        let cost = run.data.len() + CACHE_ENTRY_BYTES;
        while self.bytes + cost > CACHE_BYTES
            && let Some((_, &oldest)) = self.by_age.first_key_value()
        {
            self.remove(oldest);
        }
        if cost <= CACHE_BYTES {
            self.bytes += cost;
            self.inserted += 1;
            self.by_age.insert(self.inserted, run.first);
            self.runs.insert(run.first, (self.inserted, run));
        }
    }

    fn remove(&mut self, first: Seq) {
        if let Some((age, run)) = self.runs.remove(&first) {
            self.by_age.remove(&age);
            self.bytes -= run.data.len() + CACHE_ENTRY_BYTES;
        }
    }
}

impl Store {
    pub fn insert_run(&mut self, run: Run) -> Result<()> {
        // A parameter is copied twice more. But zeros that overflow the page cache go to the log first.
        if run.data.len() > PAGE_CACHE_BYTES / 2 {
            self.write("INSERT INTO runs VALUES (?, ?)", params![run.first, &run.data[..]])?;
        } else {
            self.write("INSERT INTO runs VALUES (?, zeroblob(?))", params![run.first, run.data.len()])?;
            let mut blob = self.db.blob_open(MAIN_DB, c"runs", c"data", run.first as i64, false)?;
            blob.write_all_at(&run.data, 0)?;
            blob.close()?;
        }
        self.recent_runs.insert(run);
        Ok(())
    }

    /// A missing run comes back empty, so that each of its messages reads as damaged.
    pub fn run(&mut self, first: Seq) -> Result<Run> {
        if let Some((_, run)) = self.recent_runs.runs.get(&first) {
            return Ok(run.clone());
        }
        let data: Option<Vec<u8>> = self.value("SELECT data FROM runs WHERE first = ?", [first])?;
        let run = Run { first, data: data.unwrap_or_default().into() };
        self.recent_runs.insert(run.clone());
        Ok(run)
    }

    /// About the highest number in use: a run counts as its first message.
    pub fn last_seq(&self) -> Result<Option<Seq>> {
        self.value(
            "SELECT max(seq) FROM (SELECT max(first) AS seq FROM runs UNION SELECT max(seq) FROM kept)",
            [],
        )
    }

    /// Deletes the run if no segment needs it, and says whether it did.
    pub fn release_run(&mut self, first: Seq) -> Result<bool> {
        if self.value::<bool>("SELECT 1 FROM segments WHERE run = ?", [first])?.is_some() {
            return Ok(false);
        }
        self.write("DELETE FROM runs WHERE first = ?", [first])?;
        self.recent_runs.remove(first);
        self.release_attachments(first)?;
        Ok(true)
    }

    /// Rewrites a run that is mostly settled, so that stragglers do not pin it. Returns the bytes read.
    /// Each rewrite at least halves the run, so all of them together write less than it first took.
    pub fn compact_run(&mut self, first: Seq) -> Result<u64> {
        let sizes = "SELECT length(data), (SELECT coalesce(sum(bytes), 0) FROM segments WHERE run = first)
                     FROM runs WHERE first = ?";
        let read = |row: &Row| Ok((row.get::<_, u64>(0)?, row.get::<_, u64>(1)?));
        let (size, needed) = self.row(sizes, [first], read)?.unwrap_or_default();
        if size < COMPACT_FROM_BYTES || needed > size / 2 {
            return Ok(0);
        }
        let segments = self.segments_of_run(first)?;
        let wanted: RangeSet<Seq> =
            segments.iter().flat_map(|segment| segment.open.iter().map(|(seqs, _)| seqs.clone())).collect();
        let smaller = self.run(first)?.retain(wanted.into_iter().flatten());
        if smaller.data.len() as u64 <= size / 2 {
            self.write("UPDATE runs SET data = ? WHERE first = ?", params![&smaller.data[..], first])?;
        }
        self.recent_runs.remove(first);
        Ok(size)
    }
}
