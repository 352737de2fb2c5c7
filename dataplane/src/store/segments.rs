//! Lanes, and which messages are open in each.

use std::ops::Range;

use bytes::{BufMut, Bytes};
use rangemap::RangeMap;
use rusqlite::{Row, params};
use turnout_model::Target;
use turnout_wire::{
    Address, Priority, Text,
    codec::{Put, Reader},
};

use super::{
    LaneId, Millis, Result, Seq, Store, bad_checksum, parsed, priority,
    record::{checksum, checksum_of_numbers, seal, unseal},
    verify,
};

/// One Route's way to one destination. `copy` tells apart a destination that a Route lists twice.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct LaneKey {
    pub route: Text,
    pub destination: Address,
    pub copy: u8,
}

/// Whether it is the mailbox of an EDRI router.
pub fn is_mailbox(destination: &Address) -> bool {
    destination.as_str().starts_with("edri:")
}

impl LaneKey {
    pub fn of(target: &Target) -> Self {
        Self { route: target.route.name.clone(), destination: target.destination.clone(), copy: target.copy }
    }

    fn checksum(&self, id: LaneId) -> u32 {
        checksum(format!("{}\n{}\n{}", self.route, self.destination, self.copy).as_bytes(), id)
    }

    pub(super) fn read(row: &Row) -> rusqlite::Result<(LaneId, Self)> {
        let (id, route) = (row.get(0)?, row.get::<_, String>(1)?.into());
        let key = Self { route, destination: parsed(row, 2)?, copy: row.get(3)? };
        verify(row, 4, key.checksum(id))?;
        Ok((id, key))
    }
}

/// The messages of one run that are open in one lane at one priority.
#[derive(Debug, Clone)]
pub struct Segment {
    pub run: Seq,
    pub lane: LaneId,
    pub priority: Priority,
    pub queued: Millis,
    /// Each open message, and when it expires.
    pub open: RangeMap<Seq, Millis>,
    pub count: u64,
    /// Exact when it is written, then reduced in proportion to what is settled.
    pub bytes: u64,
}

impl Segment {
    /// Takes out open messages, and returns their share of the bytes.
    pub fn close(&mut self, seqs: Range<Seq>) -> u64 {
        let closed = (seqs.end - seqs.start).min(self.count);
        let share = self.share(closed);
        self.open.remove(seqs);
        self.count -= closed;
        self.bytes -= share;
        share
    }

    /// About how many bytes `count` of its messages take.
    pub fn share(&self, count: u64) -> u64 {
        self.bytes.saturating_mul(count).checked_div(self.count).unwrap_or(0)
    }

    pub fn next_expiry(&self) -> Option<Millis> {
        self.open.iter().map(|(_, expires)| *expires).min()
    }

    /// Covers the rest of the row, so that damage cannot send messages down another lane.
    fn seed(&self) -> u64 {
        checksum_of_numbers(&[self.run, self.lane, self.priority as u64, self.queued as u64, self.count])
            .into()
    }

    fn encode_open(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for (seqs, expires) in self.open.iter() {
            out.put_number(seqs.start - self.run);
            out.put_number(seqs.end - seqs.start);
            out.put_i64(*expires);
        }
        seal(&mut out, 0, self.seed());
        out
    }

    fn decode_open(&self, sealed: &Bytes) -> Option<RangeMap<Seq, Millis>> {
        let mut reader = Reader::within(sealed, unseal(sealed, self.seed())?);
        let mut open = RangeMap::new();
        while !reader.is_empty() {
            let start = self.run + u64::from(reader.number::<u16>().ok()?);
            let count = reader.number::<u16>().ok().filter(|count| *count > 0)?;
            open.insert(start..start + u64::from(count), Millis::from_be_bytes(reader.array().ok()?));
        }
        Some(open)
    }

    pub(super) fn read(row: &Row) -> rusqlite::Result<Self> {
        let mut segment = Self {
            run: row.get(0)?,
            lane: row.get(1)?,
            priority: priority(row, 2)?,
            queued: row.get(4)?,
            open: RangeMap::new(),
            count: row.get(6)?,
            bytes: row.get(7)?,
        };
        segment.open =
            segment.decode_open(&row.get::<_, Vec<u8>>(8)?.into()).ok_or_else(|| bad_checksum(8))?;
        Ok(segment)
    }
}

/// What is open in one lane at one priority.
pub struct Total {
    pub lane: LaneId,
    pub priority: Priority,
    pub count: u64,
    pub bytes: u64,
}

impl Total {
    pub(super) fn read(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self { lane: row.get(0)?, priority: priority(row, 1)?, count: row.get(2)?, bytes: row.get(3)? })
    }
}

impl Store {
    pub fn lanes(&self) -> Result<Vec<(LaneId, LaneKey)>> {
        self.rows("SELECT * FROM lanes", [], LaneKey::read)
    }

    pub fn insert_lane(&self, id: LaneId, key: &LaneKey) -> Result<()> {
        let values = params![id, &*key.route, key.destination.as_str(), key.copy, key.checksum(id)];
        self.write("INSERT INTO lanes VALUES (?, ?, ?, ?, ?)", values).map(drop)
    }

    pub fn delete_lane(&self, id: LaneId) -> Result<()> {
        self.write("DELETE FROM lanes WHERE id = ?", [id]).map(drop)
    }

    /// At start nothing is in memory, so every segment becomes paged. Returns what each lane holds.
    pub fn page_out_all(&self) -> Result<Vec<Total>> {
        self.write("UPDATE segments SET paged = 1 WHERE NOT paged", [])?;
        let totals =
            "SELECT lane, rank, sum(count), sum(bytes) FROM segments WHERE paged GROUP BY lane, rank";
        self.rows(totals, [], Total::read)
    }

    /// Writes a segment, or deletes it if nothing in it is open.
    pub fn save_segment(&self, segment: &Segment, paged: bool) -> Result<()> {
        let Segment { run, lane, queued, count, bytes, .. } = segment;
        let rank = segment.priority.rank();
        match segment.next_expiry() {
            None => self
                .write("DELETE FROM segments WHERE (run, lane, rank) = (?, ?, ?)", params![run, lane, rank]),
            Some(expires) => self.write(
                "INSERT OR REPLACE INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![run, lane, rank, paged, queued, expires, count, bytes, segment.encode_open()],
            ),
        }
        .map(drop)
    }

    pub fn first_paged(&self, lane: LaneId, priority: Priority, limit: usize) -> Result<Vec<Segment>> {
        let sql = "SELECT * FROM segments WHERE paged AND lane = ? AND rank = ? ORDER BY run LIMIT ?";
        self.rows(sql, params![lane, priority.rank(), limit], Segment::read)
    }

    /// The paged segment that expires first, and when.
    pub fn first_paged_to_expire(&self) -> Result<Option<(Millis, Segment)>> {
        let sql = "SELECT * FROM segments WHERE paged ORDER BY expires LIMIT 1";
        self.row(sql, [], |row: &Row| Ok((row.get(5)?, Segment::read(row)?)))
    }

    pub fn segments_of_run(&self, run: Seq) -> Result<Vec<Segment>> {
        self.rows("SELECT * FROM segments WHERE run = ?", [run], Segment::read)
    }

    /// The last run with open messages that starts at or before `seq`.
    pub fn open_run_at(&self, seq: Seq) -> Result<Option<Seq>> {
        self.value("SELECT max(run) FROM segments WHERE run <= ?", [seq])
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn open_messages_are_read_back_only_whole_and_in_their_own_row(
            run in 0..1_u64 << 48,
            spans in vec((0..1024_u64, 1..64_u64, any::<Millis>()), 0..20),
            bit: Index,
        ) {
            let spans = spans.into_iter().map(|(at, count, expires)| (run + at..run + at + count, expires));
            let segment =
                Segment { run, lane: 1, priority: Priority::Normal, queued: 5, open: spans.collect(), count: 1, bytes: 0 };
            let mut sealed = segment.encode_open();
            prop_assert_eq!(segment.decode_open(&sealed.clone().into()), Some(segment.open.clone()));
            prop_assert_eq!(Segment { lane: 3, ..segment.clone() }.decode_open(&sealed.clone().into()), None);
            let bit = bit.index(sealed.len() * 8);
            sealed[bit / 8] ^= 1 << (bit % 8);
            prop_assert_eq!(segment.decode_open(&sealed.into()), None);
        }
    }
}
