//! From this switch's queue for `NAME:X` to the far one's door, as `app:X`.

use futures_util::{FutureExt, StreamExt};
use turnout_client::Client;
use turnout_model::{APP, Capabilities};
use turnout_wire::{
    Address, Code, Credit, Delivery, Fault, Message, Outcome, Settlement, Text, link::Receipts,
};

use super::{
    Direction, Link, Role,
    pump::{Queue, Way},
};
use crate::{
    engine::{Engine, Selector, Subscribe, Subscription},
    memory::Charge,
    transports::{Runs, add_to_runs, lease_owner},
};

pub(super) struct Outbound<'a> {
    pub link: &'a Link,
    pub address: Address,
    pub client: Client,
}

pub(super) struct NearQueue {
    engine: Engine,
    owner: Text,
    subscription: Subscription,
    /// What was last taken counts as unsent until the pump asks for more.
    held: Vec<Charge>,
}

/// The message as the application published it. The switch keeps no application's id, so the outbox's
/// becomes the key that makes a resend harmless.
fn as_published(mut message: Message) -> Message {
    if let Some(id) = message.id.take().filter(|_| message.key.is_empty()) {
        message.key = id.to_string().into();
    }
    Message { hops: message.hops.saturating_sub(1), ..message }
}

impl Outbound<'_> {
    /// The messages in order, in runs with one source on the far side.
    fn runs(&self, deliveries: Vec<Delivery>) -> Result<Runs, Fault> {
        if let Role::Switch(_) = self.link.role {
            let source = Address::new(APP, self.address.endpoint())
                .map_err(|error| Fault::new(Code::BadRequest, error))?;
            return Ok(vec![(source, deliveries.into_iter().map(|delivery| delivery.message).collect())]);
        }
        let mut runs = Runs::new();
        for Delivery { source, message, .. } in deliveries {
            add_to_runs(&mut runs, source, as_published(message));
        }
        Ok(runs)
    }
}

impl Way for Outbound<'_> {
    const DIRECTION: Direction = Direction::Out;
    type Queue = NearQueue;

    fn address(&self) -> &Address {
        &self.address
    }

    async fn subscribe(&self) -> Result<NearQueue, Fault> {
        let (engine, owner) = (self.link.switch.engine.clone(), lease_owner(&self.link.name));
        let subscription = engine.subscribe(Subscribe {
            selector: Selector::Destination(self.address.clone()),
            owner: owner.clone(),
            // The heartbeat finds a dead connection, and an outage must not spend attempts.
            lease: None,
            capabilities: Capabilities::default(),
            credit: Credit::default(),
        });
        Ok(NearQueue { engine, owner, subscription, held: Vec::new() })
    }

    async fn publish(&self, deliveries: Vec<Delivery>) -> Result<Vec<Outcome>, Fault> {
        let broken = |error| Fault::new(Code::Unavailable, error);
        let (mut answers, mut outcomes) = (Vec::new(), Vec::new());
        for (source, messages) in self.runs(deliveries)? {
            answers.push(self.client.publish_all(&source, messages).await.map_err(broken)?);
        }
        for answer in answers {
            outcomes.append(&mut answer.await.map_err(broken)?);
        }
        Ok(outcomes)
    }
}

impl Queue for NearQueue {
    fn grant(&self, credit: Credit) {
        self.subscription.grant(credit);
    }

    async fn take(&mut self) -> Result<Vec<Delivery>, Fault> {
        self.held.clear();
        let first = self.subscription.next().await;
        self.held.push(self.subscription.take_charge());
        let mut deliveries =
            first.ok_or_else(|| Fault::new(Code::Unavailable, "the store is being reopened"))?;
        while let Some(Some(mut more)) = self.subscription.next().now_or_never() {
            self.held.push(self.subscription.take_charge());
            deliveries.append(&mut more);
        }
        Ok(deliveries)
    }

    fn settle(&self, receipts: Vec<u64>, settlement: Settlement) {
        self.engine.settle(self.owner.clone(), Receipts::from_iter(receipts).ranges().collect(), settlement);
    }
}
