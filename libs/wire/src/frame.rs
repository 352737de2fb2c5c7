//! The 48-byte frame that EDRI versions 1 and 2 and the link protocol share.
//!
//! Each direction of a connection has a [`Sealer`] at one end and an [`Opener`] at the other; the
//! [handshake](crate::handshake) makes them.

use std::fmt;

use bytes::{BufMut, Bytes, BytesMut};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use uuid::Uuid;

pub const HEADER_BYTES: usize = 48;
/// No configuration allows a longer payload.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 30;

// Where the fields of a header start, after the version, the type and two bytes of flags.
const SEQ: usize = 4;
const LENGTH: usize = 12;
const TARGET: usize = 16;
const MAC: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Version {
    Edri1 = 1,
    Edri2 = 2,
    Link = 3,
}

impl Version {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Edri1, Self::Edri2, Self::Link].into_iter().find(|version| *version as u8 == byte)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Edri1 => "EDRI version 1",
            Self::Edri2 => "EDRI version 2",
            Self::Link => "the link protocol",
        })
    }
}

macro_rules! frame_types {
    ($($name:ident = $code:literal in $versions:pat,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum FrameType {
            $($name = $code,)*
        }

        impl FrameType {
            pub fn from_code(code: u8, version: Version) -> Option<Self> {
                match (code, version as u8) {
                    $(($code, $versions) => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

frame_types! {
    HelloServer = 0x01 in 1..=3,
    HelloClient = 0x02 in 1..=3,
    HelloAccept = 0x03 in 1..=3,
    Rekey = 0x04 in 1..=2,
    Event = 0x10 in 1..=3,
    Demands = 0x11 in 1..=3,
    LastEvents = 0x12 in 1..=3,
    Ack = 0x13 in 2..=3,
    Error = 0x20 in 1..=3,
    Open = 0x30 in 3,
    Welcome = 0x31 in 3,
    Heartbeat = 0x32 in 3,
    Publish = 0x33 in 3,
    Outcomes = 0x34 in 3,
    Subscribe = 0x35 in 3,
    Subscribed = 0x36 in 3,
    Unsubscribe = 0x37 in 3,
    Unsubscribed = 0x38 in 3,
    Credit = 0x39 in 3,
    Deliveries = 0x3a in 3,
    Settle = 0x3b in 3,
    Settled = 0x3c in 3,
}

/// Any of these ends the connection.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame starts with the byte {found:#04x}, which is not {expected}")]
    Version { expected: Version, found: u8 },
    #[error("{version} has no frame type {code:#04x}")]
    UnknownType { version: Version, code: u8 },
    #[error("a frame of {length} bytes is over the limit of {limit}")]
    TooLarge { length: usize, limit: usize },
    #[error("a frame fails its authentication code")]
    Mac,
    #[error("frame {found} came when frame {expected} was due")]
    Sequence { expected: u64, found: u64 },
}

/// A header whose version, type and length are acceptable. It is not yet authenticated.
#[derive(Debug, Clone, Copy)]
pub struct Header {
    kind: FrameType,
    bytes: [u8; HEADER_BYTES],
}

impl Header {
    #[inline]
    pub fn kind(&self) -> FrameType {
        self.kind
    }

    /// How many bytes of payload follow.
    #[inline]
    pub fn length(&self) -> usize {
        u32::from_be_bytes(self.field(LENGTH)) as usize
    }

    #[inline]
    fn field<const N: usize>(&self, start: usize) -> [u8; N] {
        *self.bytes[start..].first_chunk().expect("fields lie within the header")
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    pub kind: FrameType,
    pub target: Uuid,
    pub payload: Bytes,
}

/// An HMAC-SHA256 key, with its setup done once.
#[derive(Clone)]
pub(crate) struct MacKey(Hmac<Sha256>);

impl MacKey {
    pub(crate) fn new(key: &[u8]) -> Self {
        Self(Hmac::new_from_slice(key).expect("HMAC takes a key of any length"))
    }

    pub(crate) fn sign(&self, parts: &[&[u8]]) -> [u8; 32] {
        self.over(parts).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub(crate) fn verify(&self, parts: &[&[u8]], tag: &[u8; 16]) -> bool {
        self.over(parts).verify_truncated_left(tag).is_ok()
    }

    fn over(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        parts.iter().fold(self.0.clone(), Mac::chain_update)
    }
}

/// Numbers and signs outgoing frames, which must be sent in the order they were sealed.
pub struct Sealer {
    pub(crate) version: Version,
    pub(crate) seq: u64,
    /// None before a key is agreed, and under TLS.
    pub(crate) key: Option<MacKey>,
}

impl Sealer {
    /// Appends a frame to `out`, with whatever `payload` appends as its payload.
    pub fn seal(
        &mut self,
        kind: FrameType,
        target: Uuid,
        out: &mut BytesMut,
        payload: impl FnOnce(&mut BytesMut),
    ) {
        let start = out.len();
        out.put_bytes(0, HEADER_BYTES);
        payload(out);
        let (header, payload) = out[start..].split_at_mut(HEADER_BYTES);
        // Every opener refuses the largest length, so a payload that does not fit is never misread.
        let length = u32::try_from(payload.len()).unwrap_or(u32::MAX);
        header[..2].copy_from_slice(&[self.version as u8, kind as u8]);
        header[SEQ..LENGTH].copy_from_slice(&self.seq.to_be_bytes());
        header[LENGTH..TARGET].copy_from_slice(&length.to_be_bytes());
        header[TARGET..MAC].copy_from_slice(target.as_bytes());
        if let Some(key) = &self.key {
            let mac = key.sign(&[&header[..MAC], payload]);
            header[MAC..].copy_from_slice(&mac[..HEADER_BYTES - MAC]);
        }
        self.seq += 1;
    }
}

/// Checks incoming frames: [`Opener::header`] first, so that no payload is read past the limit.
pub struct Opener {
    pub(crate) version: Version,
    pub(crate) seq: u64,
    pub(crate) key: Option<MacKey>,
    pub(crate) limit: usize,
}

impl Opener {
    /// Sets the longest payload. Until this is called it is that of the handshake.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit.min(MAX_PAYLOAD_BYTES);
    }

    #[inline]
    pub fn header(&self, bytes: [u8; HEADER_BYTES]) -> Result<Header, FrameError> {
        let (version, [found, code, ..]) = (self.version, bytes);
        if found != version as u8 {
            return Err(FrameError::Version { expected: version, found });
        }
        let kind = FrameType::from_code(code, version).ok_or(FrameError::UnknownType { version, code })?;
        let header = Header { kind, bytes };
        if header.length() > self.limit {
            return Err(FrameError::TooLarge { length: header.length(), limit: self.limit });
        }
        Ok(header)
    }

    /// `payload` is the [`Header::length`] bytes that followed the header.
    pub fn open(&mut self, header: &Header, payload: Bytes) -> Result<Frame, FrameError> {
        if let Some(key) = &self.key
            && !key.verify(&[&header.bytes[..MAC], &payload], &header.field(MAC))
        {
            return Err(FrameError::Mac);
        }
        let found = u64::from_be_bytes(header.field(SEQ));
        if found != self.seq {
            return Err(FrameError::Sequence { expected: self.seq, found });
        }
        self.seq += 1;
        Ok(Frame { kind: header.kind, target: Uuid::from_bytes(header.field(TARGET)), payload })
    }
}
