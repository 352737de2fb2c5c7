//! The bytes of stored messages.
//!
//! A record is the arrival time, the source, the message as the link protocol writes it, and a
//! checksum seeded with the message's number. A run is its records, then the offset at which each
//! ends, last first. So a flipped bit costs one message, or two if it hits an offset.

use std::ops::Range;

use bytes::{BufMut, Bytes};
use turnout_wire::{
    Address, Message,
    codec::{Put, Reader},
};

use super::{Millis, Seq};

const OFFSET_BYTES: usize = 4;

#[inline]
pub(super) fn checksum(content: &[u8], seed: u64) -> u32 {
    twox_hash::XxHash3_64::oneshot_with_seed(seed, content) as u32
}

pub(super) fn checksum_of_numbers<const N: usize>(numbers: &[u64; N]) -> u32 {
    checksum(numbers.map(u64::to_le_bytes).as_flattened(), 0)
}

/// Appends the checksum of `out[start..]`.
pub(super) fn seal(out: &mut Vec<u8>, start: usize, seed: u64) {
    let sum = checksum(&out[start..], seed);
    out.put_u32_le(sum);
}

/// The content of `sealed`, unless it is damaged.
pub(super) fn unseal(sealed: &[u8], seed: u64) -> Option<&[u8]> {
    let (content, sum) = sealed.split_last_chunk()?;
    (checksum(content, seed) == u32::from_le_bytes(*sum)).then_some(content)
}

/// A stored message. The data of its attachments is a reference, until `Store::attach` fetches it.
#[derive(Debug, PartialEq)]
pub struct Record {
    pub received: Millis,
    pub source: Address,
    pub message: Message,
}

impl Record {
    /// `None` if it is damaged.
    pub fn decode(seq: Seq, bytes: &Bytes) -> Option<Self> {
        let Opened { received, source, mut message } = Opened::new(seq, bytes, bytes, None)?;
        Some(Self { received, source, message: Message::decode(&mut message).ok()? })
    }
}

/// A record whose checksum holds, read as far as its message.
pub struct Opened<'a> {
    pub received: Millis,
    pub source: Address,
    pub message: Reader<'a>,
}

impl<'a> Opened<'a> {
    #[inline]
    fn new(seq: Seq, buffer: &'a Bytes, record: &'a [u8], likely: Option<&Address>) -> Option<Self> {
        let mut reader = Reader::within(buffer, unseal(record, seq)?);
        let received = Millis::from_be_bytes(reader.array().ok()?);
        let source = match (reader.slice().ok()?, likely) {
            (text, Some(likely)) if text == likely.as_str().as_bytes() => likely.clone(),
            (text, _) => str::from_utf8(text).ok()?.parse().ok()?,
        };
        Some(Self { received, source, message: reader })
    }
}

pub struct RunBuilder {
    first: Seq,
    data: Vec<u8>,
    ends: Vec<u32>,
}

impl RunBuilder {
    pub fn with_capacity(first: Seq, bytes: usize) -> Self {
        Self { first, data: Vec::with_capacity(bytes), ends: Vec::new() }
    }

    pub fn seqs(&self) -> Range<Seq> {
        self.first..self.first + self.ends.len() as u64
    }

    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    /// Adds the next message, and returns its record.
    #[inline]
    pub fn push(&mut self, received: Millis, source: &Address, message: &Message) -> &[u8] {
        let (start, seq) = (self.data.len(), self.seqs().end);
        self.data.put_i64(received);
        self.data.put_text(source.as_str());
        message.encode(&mut self.data);
        seal(&mut self.data, start, seq);
        self.ends.push(self.data.len() as u32);
        &self.data[start..]
    }

    pub fn finish(mut self) -> Run {
        self.data.extend(self.ends.iter().rev().flat_map(|end| end.to_le_bytes()));
        self.data.shrink_to_fit();
        Run { first: self.first, data: self.data.into() }
    }
}

/// Messages with consecutive numbers, stored as one row.
#[derive(Clone)]
pub struct Run {
    pub first: Seq,
    pub(super) data: Bytes,
}

impl Run {
    pub fn of_one(seq: Seq, record: Bytes) -> Self {
        RunBuilder { first: seq, ends: vec![record.len() as u32], data: record.into() }.finish()
    }

    /// Empty if the run is too damaged to find it.
    pub fn record(&self, seq: Seq) -> Bytes {
        self.locate(seq).map_or_else(Bytes::new, |record| self.data.slice_ref(record))
    }

    /// `None` if it is damaged. Messages in a row mostly share a source, which `likely` saves parsing again.
    #[inline]
    pub fn open(&self, seq: Seq, likely: Option<&Address>) -> Option<Opened<'_>> {
        Opened::new(seq, &self.data, self.locate(seq)?, likely)
    }

    /// A run with the records of `seqs`. If they are a small part of this one, it does not keep the rest in memory.
    pub fn excerpt(self, seqs: &Range<Seq>) -> Self {
        if self.dwarfs(seqs) { self.copy(seqs.start, seqs.clone()) } else { self }
    }

    /// Whether the records of `seqs` are under an eighth of it.
    fn dwarfs(&self, seqs: &Range<Seq>) -> bool {
        let ends = self.start_of(seqs.start).zip(self.start_of(seqs.end));
        ends.is_some_and(|(start, end)| end.saturating_sub(start) < self.data.len() / 8)
    }

    #[inline]
    fn start_of(&self, seq: Seq) -> Option<usize> {
        let index = usize::try_from(seq.checked_sub(self.first)?).ok()?;
        let at = self.data.len().checked_sub(index.checked_mul(OFFSET_BYTES)?)?;
        if index == 0 { Some(0) } else { Some(u32::from_le_bytes(*self.data[at..].first_chunk()?) as usize) }
    }

    #[inline]
    fn locate(&self, seq: Seq) -> Option<&[u8]> {
        self.data.get(self.start_of(seq)?..self.start_of(seq.checked_add(1)?)?)
    }

    /// The same run with only the records of `wanted`, which ascends.
    pub(super) fn retain(&self, wanted: impl Iterator<Item = Seq>) -> Self {
        self.copy(self.first, wanted)
    }

    fn copy(&self, first: Seq, wanted: impl Iterator<Item = Seq>) -> Self {
        let mut smaller = RunBuilder::with_capacity(first, 0);
        for (seq, record) in wanted.filter_map(|seq| Some((seq, self.locate(seq)?))) {
            smaller.ends.resize((seq - first) as usize, smaller.data.len() as u32);
            smaller.data.extend_from_slice(record);
            smaller.ends.push(smaller.data.len() as u32);
        }
        smaller.finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn run_of(bodies: &[&'static str]) -> Run {
        let mut run = RunBuilder::with_capacity(10, 0);
        for body in bodies {
            run.push(5, &"app:shop".parse().unwrap(), &Message::new(*body));
        }
        run.finish()
    }

    fn body(run: &Run, seq: Seq) -> Option<Bytes> {
        Record::decode(seq, &run.record(seq)).map(|record| record.message.body)
    }

    #[test]
    fn a_flipped_bit_alters_nothing_and_costs_two_messages_at_most() {
        let bodies = ["zero", "one", "two", "three", "four"];
        let run = run_of(&bodies);
        for bit in 0..run.data.len() * 8 {
            let mut data = run.data.to_vec();
            data[bit / 8] ^= 1 << (bit % 8);
            let damaged = Run { first: 10, data: data.into() };
            let read: Vec<_> = (10..15).map(|seq| body(&damaged, seq)).collect();
            assert!(
                read.iter().zip(bodies).all(|(read, sent)| read.as_ref().is_none_or(|read| read == sent))
            );
            assert!((3..5).contains(&read.iter().flatten().count()), "bit {bit}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn what_is_stored_is_read_back(bodies in vec(vec(any::<u8>(), 0..300), 1..20), received: Millis, key in "\\PC{0,30}") {
            let (mut run, source) = (RunBuilder::with_capacity(10, 0), "app:shop".parse().unwrap());
            let messages = bodies.into_iter().map(|body| Message { key: key.as_str().into(), ..Message::new(body) });
            let messages: Vec<_> = messages.inspect(|message| _ = run.push(received, &source, message)).collect();
            let run = run.finish();
            for (seq, message) in (10..).zip(messages) {
                let expected = Record { received, source: source.clone(), message };
                prop_assert_eq!(Record::decode(seq, &run.record(seq)), Some(expected));
            }
        }

        #[test]
        fn noise_holds_no_record(data in vec(prop_oneof![Just(0), 0..40_u8, any::<u8>()], 0..200), seq in 0..70_u64) {
            let run = Run { first: 10, data: data.into() };
            prop_assert_eq!(body(&run, seq), None);
            prop_assert_eq!(body(&run.retain(seq..seq + 3), seq), None);
        }
    }

    #[test]
    fn a_record_does_not_pass_for_another_message() {
        assert_eq!(Record::decode(11, &run_of(&["zero"]).record(10)), None);
    }

    #[test]
    fn a_thinned_run_keeps_its_numbering() {
        let thinned = run_of(&["zero", "one", "two", "three", "four"]).retain([11, 13].into_iter());
        let read: Vec<_> = (10..15).map(|seq| body(&thinned, seq)).collect();
        assert_eq!(read, [None, Some("one".into()), None, Some("three".into()), None]);
    }
}
