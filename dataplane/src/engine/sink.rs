//! The way from the engine to one consumer. What is on it counts as unsent.

use std::sync::{Arc, OnceLock};

use tokio::sync::mpsc;
use turnout_wire::{Delivery, Fault};

use crate::memory::{Charge, Tally, Unsent};

/// While memory is short, a consumer with this much waiting for it is given no more.
const WAITING_WHEN_SHORT: usize = 64 * 1024;

pub struct Handover {
    pub deliveries: Vec<Delivery>,
    pub charge: Charge,
    _untaken: Charge,
}

/// Where a consumer's deliveries go. Dropping it ends the subscription.
pub struct Sink {
    handovers: mpsc::UnboundedSender<Handover>,
    unsent: Unsent,
    untaken: Tally,
    /// Read from the store for the next handover.
    pub(super) promised: Charge,
    pub(super) refusal: Arc<OnceLock<Fault>>,
}

impl Sink {
    pub fn channel(unsent: &Unsent) -> (Self, mpsc::UnboundedReceiver<Handover>) {
        let ((handovers, receiver), (untaken, refusal)) = (mpsc::unbounded_channel(), Default::default());
        (Self { handovers, unsent: unsent.clone(), untaken, promised: unsent.charge(0), refusal }, receiver)
    }

    pub fn has_room_for_any(&self) -> bool {
        !self.unsent.is_short()
    }

    pub fn has_room_for_small(&self) -> bool {
        self.unsent.has_room_for_small() && self.untaken.total() + self.promised.bytes() < WAITING_WHEN_SHORT
    }

    /// False if the consumer is gone.
    pub fn send(&self, deliveries: Vec<Delivery>) -> bool {
        let cost = Unsent::cost_of(&deliveries);
        let (charge, _untaken) = (self.unsent.charge(cost), self.untaken.charge(cost));
        self.handovers.send(Handover { deliveries, charge, _untaken }).is_ok()
    }

    /// Ends the subscription, and tells the consumer why.
    pub fn refuse(self, fault: Fault) {
        self.refusal.get_or_init(|| fault);
    }
}
