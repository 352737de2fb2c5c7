use std::ops::{Add, Sub};

use crate::{Address, Delivery, Message, codec::DecodeError};

/// What a run of messages weighs against the limits of one frame.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Load {
    pub messages: usize,
    /// Headers and attachments, which take far more memory than their few bytes on the wire.
    pub parts: usize,
    /// No less than the encoded size.
    pub bytes: usize,
}

impl Load {
    pub const MAX_MESSAGES: usize = 4096;
    pub const MAX_PARTS: usize = 16 * 1024;
    /// Senders fill a frame to this size. Only a message that travels alone makes a larger one.
    pub const BATCH_BYTES: usize = 512 * 1024;

    // The most that lengths, flags and fixed-size fields can add.
    const MESSAGE_OVERHEAD: usize = 64;
    const PART_OVERHEAD: usize = 12;
    const DELIVERY_OVERHEAD: usize = 24;

    #[inline]
    pub fn of(message: &Message) -> Self {
        let parts = message.headers.len() + message.attachments.len();
        let overhead = Self::MESSAGE_OVERHEAD + parts * Self::PART_OVERHEAD;
        Self { messages: 1, parts, bytes: message.size() + message.metadata_size() + overhead }
    }

    pub fn of_all(messages: &[Message]) -> Self {
        messages.iter().map(Self::of).fold(Self::default(), Add::add)
    }

    #[inline]
    pub fn of_delivery(delivery: &Delivery) -> Self {
        let names =
            delivery.source.as_str().len() + delivery.route.len() + delivery.destination.as_str().len();
        Self::of(&delivery.message) + Self { bytes: names + Self::DELIVERY_OVERHEAD, ..Self::default() }
    }

    #[inline]
    pub fn fits_a_frame(self) -> bool {
        self.messages <= Self::MAX_MESSAGES
            && self.parts <= Self::MAX_PARTS
            && self.bytes <= Self::BATCH_BYTES
    }

    /// Splits `items` into the runs that go in one frame each.
    pub fn split<T>(items: Vec<T>, weigh: impl Fn(&T) -> Self) -> Vec<(Vec<T>, Self)> {
        let mut runs: Vec<Self> = Vec::new();
        for load in items.iter().map(weigh) {
            match runs.last_mut() {
                Some(run) if (*run + load).fits_a_frame() => *run = *run + load,
                _ => runs.push(load),
            }
        }
        if let [only] = runs[..] {
            return vec![(items, only)];
        }
        let mut items = items.into_iter();
        runs.into_iter().map(|run| (items.by_ref().take(run.messages).collect(), run)).collect()
    }

    /// The longest payload that a switch must take to admit any message of `max_message` bytes.
    pub fn max_frame(max_message: usize) -> usize {
        max_message
            .max(Self::BATCH_BYTES)
            .saturating_add(Message::MAX_METADATA_BYTES + 32 * Address::MAX_BYTES)
    }

    /// Counts a message that was just decoded.
    #[inline]
    pub(super) fn admit(&mut self, message: &Message) -> Result<(), DecodeError> {
        self.parts += message.headers.len() + message.attachments.len();
        if self.parts > Self::MAX_PARTS {
            let (what, count) = ("headers and attachments in a frame", self.parts as u64);
            return Err(DecodeError::TooMany { what, count, limit: Self::MAX_PARTS });
        }
        Ok(())
    }
}

impl Add for Load {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            messages: self.messages + other.messages,
            parts: self.parts + other.parts,
            bytes: self.bytes + other.bytes,
        }
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, part: Self) -> Self {
        Self {
            messages: self.messages - part.messages,
            parts: self.parts - part.parts,
            bytes: self.bytes - part.bytes,
        }
    }
}
