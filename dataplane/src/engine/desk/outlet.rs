//! From a stored message to a delivery, and how many deliveries may be out.

use turnout_model::{Capabilities, Changes, DestinationState, Facts, Target};
use turnout_wire::{Address, Delivery, Fault, Message, Priority, Uuid};

use super::Desk;
use crate::{
    engine::between,
    store::{Millis, is_mailbox},
};

/// Bounds what a receiver that never settles can make the engine remember.
pub const MAX_LEASED_PER_LANE: u64 = 65_536;

/// An ordered lane has one delivery out at a time, since a second could arrive while the first fails.
/// A mailbox needs no such care: its deliveries never fail, and go back in order.
pub fn lease_limit(target: &Target) -> u64 {
    if target.route.ordered && !is_mailbox(&target.destination) { 1 } else { MAX_LEASED_PER_LANE }
}

/// What a hand-over to one consumer from one lane has in common.
pub struct Outlet<'a> {
    pub target: &'a Target,
    pub state: DestinationState,
    pub capabilities: Capabilities,
}

/// What the store knows of one open delivery.
pub struct Standing {
    /// For a message that came without one.
    pub id: Uuid,
    pub priority: Priority,
    pub failed_attempts: u32,
    pub queued: Millis,
    pub expires: Millis,
}

impl Outlet<'_> {
    /// A stored message, for [`Desk::prepare`].
    #[inline]
    pub fn delivery(&self, source: Address, message: Message) -> Delivery {
        let (route, destination) = (self.target.route.name.clone(), self.target.destination.clone());
        Delivery { receipt: 0, source, route, destination, attempt: 0, message }
    }
}

impl Desk {
    /// Makes the delivery as the current config would have it, without its receipt; or says why it ends here.
    #[inline]
    pub fn prepare(
        &self,
        outlet: &Outlet,
        standing: Standing,
        Delivery { source, message, attempt, .. }: &mut Delivery,
    ) -> Result<Option<Changes>, Fault> {
        let Outlet { target, state, capabilities } = *outlet;
        message.priority = standing.priority;
        let facts =
            Facts { source, message, now_ms: self.now, destination: state, alias_key: &self.alias_key };
        let altered = target.egress(&facts, between(standing.queued, self.now), capabilities)?;
        let changes = altered.map(|(altered, changes)| {
            *message = altered;
            self.metrics.count_changes(&changes);
            changes
        });
        message.id.get_or_insert(standing.id);
        message.ttl = Some(between(self.now, standing.expires));
        message.hops = message.hops.saturating_add(1);
        *attempt = standing.failed_attempts + 1;
        Ok(changes)
    }

    /// The window that sending to `destination` spends from, and the slots left in it.
    pub fn budget(&self, destination: &Address, priority: Priority) -> Option<(String, u64)> {
        let transport = self.config.transport(destination.protocol())?;
        let limit = transport.messages_per_minute.filter(|_| priority != Priority::Emergency)?;
        let window = format!("budget/{}", transport.name);
        let left = u64::from(limit).saturating_sub(self.windows.used(&window, self.now));
        Some((window, left))
    }
}
