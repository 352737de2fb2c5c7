//! The primitives of every binary format of ours: LEB128 numbers and length-prefixed bytes.

use bytes::{BufMut, Bytes};
use uuid::Uuid;

use crate::{Address, AddressError, Text};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the data ends in the middle of a field")]
    Truncated,
    #[error("{0} bytes follow the last field")]
    Trailing(usize),
    #[error("invalid {0}")]
    Invalid(&'static str),
    #[error("{count} {what} are over the limit of {limit}")]
    TooMany { what: &'static str, count: u64, limit: usize },
    #[error(transparent)]
    Address(#[from] AddressError),
}

pub trait Put: BufMut {
    #[inline]
    fn put_number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.put_u8(number as u8 | 0x80);
            number >>= 7;
        }
        self.put_u8(number as u8);
    }

    #[inline]
    fn put_sized(&mut self, bytes: &[u8]) {
        self.put_number(bytes.len() as u64);
        self.put_slice(bytes);
    }

    #[inline]
    fn put_text(&mut self, text: &str) {
        self.put_sized(text.as_bytes());
    }
}

impl<B: BufMut> Put for B {}

/// Reads fields from the front of a buffer. The bytes that it returns share that buffer.
pub struct Reader<'a> {
    buffer: &'a Bytes,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(buffer: &'a Bytes) -> Self {
        Self { buffer, rest: buffer }
    }

    /// Reads `part`, which must lie within `buffer`.
    pub fn within(buffer: &'a Bytes, part: &'a [u8]) -> Self {
        Self { buffer, rest: part }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    #[inline]
    pub fn finish(self) -> Result<(), DecodeError> {
        if self.is_empty() { Ok(()) } else { Err(DecodeError::Trailing(self.rest.len())) }
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (array, rest) = self.rest.split_first_chunk().ok_or(DecodeError::Truncated)?;
        self.rest = rest;
        Ok(*array)
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8, DecodeError> {
        self.array().map(|[byte]| byte)
    }

    #[inline]
    pub fn number<T: TryFrom<u64>>(&mut self) -> Result<T, DecodeError> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            if shift == 63 && byte > 1 {
                break;
            }
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return T::try_from(number).map_err(|_| DecodeError::Invalid("number"));
            }
        }
        Err(DecodeError::Invalid("number"))
    }

    /// The length of a list, refused before anything is allocated for it.
    pub fn count(&mut self, what: &'static str, limit: usize) -> Result<usize, DecodeError> {
        let count: u64 = self.number()?;
        if count > limit as u64 {
            Err(DecodeError::TooMany { what, count, limit })
        } else {
            Ok(count as usize)
        }
    }

    #[inline]
    pub fn slice(&mut self) -> Result<&'a [u8], DecodeError> {
        let length = self.number()?;
        let (slice, rest) = self.rest.split_at_checked(length).ok_or(DecodeError::Truncated)?;
        self.rest = rest;
        Ok(slice)
    }

    #[inline]
    pub fn bytes(&mut self) -> Result<Bytes, DecodeError> {
        Ok(self.buffer.slice_ref(self.slice()?))
    }

    #[inline]
    pub fn text(&mut self) -> Result<Text, DecodeError> {
        str::from_utf8(self.slice()?).map(Text::new).map_err(|_| DecodeError::Invalid("UTF-8"))
    }

    pub fn address(&mut self) -> Result<Address, DecodeError> {
        Ok(self.text()?.try_into()?)
    }

    #[inline]
    pub fn uuid(&mut self) -> Result<Uuid, DecodeError> {
        self.array().map(Uuid::from_bytes)
    }
}
