//! From the far switch's queue for `app:X` to this one's door, as `NAME:X`.

use std::time::Duration;

use turnout_client::{Client, Error, Flow, Settler, Subscription};
use turnout_model::APP;
use turnout_wire::{Address, Code, Credit, Delivery, Fault, Message, Outcome, Priority, Settlement};

use super::{
    Direction, Link, Role,
    pump::{Queue, Way},
};
use crate::{engine::Publish, link::merged};

/// Far longer than the heartbeat needs to find a dead connection, so that an outage spends no attempt.
const LEASE: Duration = Duration::from_hours(1);

pub(super) struct Inbound<'a> {
    pub link: &'a Link,
    pub address: Address,
    pub client: Client,
}

pub(super) struct FarQueue {
    subscription: Subscription,
    settler: Option<Settler>,
}

fn fault(error: Error) -> Fault {
    match error {
        Error::Refused(fault) => fault,
        error => Fault::new(Code::Unavailable, error),
    }
}

impl Inbound<'_> {
    /// Holds a message to what the far side may claim.
    fn vet(&self, message: &mut Message) -> Result<(), Fault> {
        let Link { role: Role::Switch(spec), name, .. } = self.link else { return Ok(()) };
        if message.hops > spec.max_hops {
            let cause = format!(
                "the message has made {} hops, and link {name} allows {}",
                message.hops, spec.max_hops
            );
            self.link.switch.metrics.count_refused_request("link", Code::HopLimit);
            return Err(Fault::new(Code::HopLimit, cause));
        }
        if message.priority == Priority::Emergency && !spec.allow_emergency {
            message.priority = Priority::High;
        }
        Ok(())
    }
}

impl Way for Inbound<'_> {
    const DIRECTION: Direction = Direction::In;
    type Queue = FarQueue;

    fn address(&self) -> &Address {
        &self.address
    }

    async fn subscribe(&self) -> Result<FarQueue, Fault> {
        let far = Address::new(APP, self.address.endpoint())
            .map_err(|error| Fault::new(Code::BadRequest, error))?;
        let subscription = self.client.subscribe(far, LEASE, Flow::Manual).await.map_err(fault)?;
        Ok(FarQueue { subscription, settler: None })
    }

    async fn publish(&self, deliveries: Vec<Delivery>) -> Result<Vec<Outcome>, Fault> {
        let (mut messages, mut refused) = (Vec::with_capacity(deliveries.len()), Vec::new());
        for (place, Delivery { mut message, .. }) in deliveries.into_iter().enumerate() {
            match self.vet(&mut message) {
                Ok(()) => messages.push(message),
                Err(fault) => refused.push((place, fault)),
            }
        }
        let publish =
            Publish { can_be_told: true, ..Publish::from_transport(self.address.clone(), messages) };
        Ok(merged(self.link.switch.engine.try_publish(publish).await?, refused))
    }
}

impl Queue for FarQueue {
    fn grant(&self, credit: Credit) {
        self.subscription.grant(credit);
    }

    async fn take(&mut self) -> Result<Vec<Delivery>, Fault> {
        let batch = self.subscription.next().await.map_err(fault)?;
        self.settler = Some(batch.settler);
        Ok(batch.deliveries)
    }

    fn settle(&self, receipts: Vec<u64>, settlement: Settlement) {
        if let Some(settler) = &self.settler {
            settler.settle(receipts, settlement);
        }
    }
}
