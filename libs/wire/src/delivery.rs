use std::time::Duration;

use crate::{Address, Message, Text};

/// One message on its way to one destination, leased to a receiver until it is settled.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Delivery {
    /// Names this lease when settling. Deliveries handed over together mostly count up by one.
    pub receipt: u64,
    pub source: Address,
    pub route: Text,
    pub destination: Address,
    /// From 1.
    pub attempt: u32,
    /// With its id, the priority it was queued at, the TTL that is left, and this hop counted.
    pub message: Message,
}

/// How a receiver ends a lease.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Settlement {
    Delivered,
    /// The attempt failed. The next follows the Route's backoff, and waits at least `after`.
    Failed {
        detail: String,
        after: Duration,
    },
    /// No attempt can succeed: a dead letter at once.
    Rejected {
        detail: String,
    },
    /// Never reached the destination: back to its place in the queue, with no attempt spent.
    Released,
}

/// How much more a receiver will take. The last message handed over may overdraw `bytes`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Credit {
    pub messages: u32,
    /// Counted as [`Message::size`].
    pub bytes: u64,
}

impl Credit {
    pub fn cost_of(deliveries: &[Delivery]) -> Self {
        let bytes = deliveries.iter().map(|delivery| delivery.message.size() as u64).sum();
        Self { messages: deliveries.len().try_into().unwrap_or(u32::MAX), bytes }
    }
}
