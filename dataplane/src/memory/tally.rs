//! Counting bytes that are already in memory, where a semaphore would have to ask beforehand.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use turnout_wire::{Attachment, Message};

#[derive(Debug, Clone, Default)]
pub struct Tally(Arc<AtomicUsize>);

/// Counts until it is dropped.
#[derive(Debug)]
pub struct Charge {
    tally: Tally,
    bytes: usize,
}

impl Tally {
    pub fn total(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        let mut charge = Charge { tally: self.clone(), bytes: 0 };
        charge.set(bytes);
        charge
    }
}

impl Charge {
    /// The default `maxMessage`. A larger message counts as this, so that it cannot stop small ones.
    pub const MAX_BYTES: usize = 64 << 20;

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set(&mut self, bytes: usize) {
        let bytes = bytes.min(Self::MAX_BYTES);
        if bytes != self.bytes {
            // A wrapped difference subtracts.
            self.tally.0.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            self.bytes = bytes;
        }
    }

    pub fn add(&mut self, bytes: usize) {
        self.set(self.bytes.saturating_add(bytes));
    }

    /// Moves it all to a new charge.
    pub fn take(&mut self) -> Self {
        Self { tally: self.tally.clone(), bytes: std::mem::take(&mut self.bytes) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// About what a decoded message takes, beside its body and the data of its attachments.
#[inline]
pub fn overhead(message: &Message) -> usize {
    let parts = message.headers.len() + message.attachments.len();
    size_of::<Message>() + parts * size_of::<Attachment>() + message.metadata_size()
}
