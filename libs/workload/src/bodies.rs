//! Bodies that say which message they are, and in which any altered byte shows.

use std::{ops::Range, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut, Bytes};

/// The run's tag, the message's number, and when it was made.
pub(crate) const STAMP_BYTES: usize = 16;
/// How many different fillings there are. A prime, so that every bit of the stamp bears on the choice.
const FILLINGS: u64 = 4093;

pub(crate) struct Bodies {
    tag: u32,
    size: usize,
    /// Random, so that no system gains by compressing it.
    noise: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub number: u32,
    /// Since the start of the run.
    pub made: Duration,
}

impl Bodies {
    pub fn new(size: usize) -> Self {
        let mut noise = vec![0; size + FILLINGS as usize];
        rand::fill(&mut noise[..]);
        Self { tag: rand::random(), size, noise }
    }

    pub fn make(&self, numbers: Range<u32>, made: impl Fn(u32) -> Duration) -> Vec<Bytes> {
        let mut all = Vec::with_capacity(self.size * numbers.len());
        for number in numbers {
            let nanos = made(number).as_nanos() as u64;
            all.put_u32(self.tag);
            all.put_u32(number);
            all.put_u64(nanos);
            all.put_slice(self.filling(number, nanos));
        }
        let all = Bytes::from(all);
        all.chunks(self.size).map(|body| all.slice_ref(body)).collect()
    }

    /// `None` for a body that is not from this run.
    pub fn verify(&self, body: &[u8]) -> Result<Option<Stamp>> {
        let Some(rest) = body.strip_prefix(&self.tag.to_be_bytes()) else { return Ok(None) };
        let (mut stamp, filling) =
            rest.split_at_checked(STAMP_BYTES - 4).context("a message arrived cut short")?;
        let (number, nanos) = (stamp.get_u32(), stamp.get_u64());
        ensure!(filling == self.filling(number, nanos), "message {number} arrived altered");
        Ok(Some(Stamp { number, made: Duration::from_nanos(nanos) }))
    }

    fn filling(&self, number: u32, nanos: u64) -> &[u8] {
        let start = (nanos.wrapping_add(number.into()) % FILLINGS) as usize;
        &self.noise[start..][..self.size - STAMP_BYTES]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flipped_bit_or_lost_byte_passes_as_a_message_of_the_run() {
        let (bodies, made) = (Bodies::new(40), Duration::from_millis(3));
        let body = bodies.make(6..8, |_| made).remove(1);
        assert_eq!(bodies.verify(&body).unwrap(), Some(Stamp { number: 7, made }));
        for bit in 0..body.len() * 8 {
            let mut altered = body.to_vec();
            altered[bit / 8] ^= 1 << (bit % 8);
            assert!(!matches!(bodies.verify(&altered), Ok(Some(_))), "bit {bit}");
            assert!(!matches!(bodies.verify(&body[..bit / 8]), Ok(Some(_))));
        }
    }
}
