use std::ops::{Range, RangeInclusive};

use bytes::BytesMut;

use crate::codec::{DecodeError, Put, Reader};

/// Receipts as ranges, since those handed over together mostly count up by one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Receipts {
    ranges: Vec<RangeInclusive<u64>>,
    count: usize,
}

impl Receipts {
    /// In one frame. It bounds the work that a few bytes can ask for.
    pub const MAX: usize = 16 * 1024;

    /// Half-open, so without `u64::MAX`, which a switch never issues.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.ranges.iter().map(|range| *range.start()..range.end().saturating_add(1))
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn push(&mut self, receipt: u64) {
        self.count += 1;
        match self.ranges.last_mut() {
            Some(last) if last.end().checked_add(1) == Some(receipt) => *last = *last.start()..=receipt,
            _ => self.ranges.push(receipt..=receipt),
        }
    }

    pub(super) fn encode(&self, out: &mut BytesMut) {
        out.put_number(self.ranges.len() as u64);
        for range in &self.ranges {
            out.put_number(*range.start());
            out.put_number(range.end() - range.start() + 1);
        }
    }

    pub(super) fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        let mut receipts = Self::default();
        for _ in 0..reader.count("ranges of receipts", Self::MAX)? {
            let first: u64 = reader.number()?;
            let count = reader.count("further receipts", Self::MAX - receipts.count)?;
            let last = (count as u64).checked_sub(1).and_then(|further| first.checked_add(further));
            receipts.ranges.push(first..=last.ok_or(DecodeError::Invalid("range of receipts"))?);
            receipts.count += count;
        }
        Ok(receipts)
    }
}

impl FromIterator<u64> for Receipts {
    fn from_iter<I: IntoIterator<Item = u64>>(receipts: I) -> Self {
        let mut all = Self::default();
        receipts.into_iter().for_each(|receipt| all.push(receipt));
        all
    }
}
