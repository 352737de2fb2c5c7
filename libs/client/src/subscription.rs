use std::{sync::Arc, time::Duration};

use tokio::sync::oneshot;
use turnout_wire::{Credit, Delivery, Settlement};

use crate::{Client, Error, inbox::Taken, session::Command};

/// How a subscription's credit is granted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    /// Keep up to this much waiting to be taken. Leases run meanwhile, so choose an amount that can be
    /// handled in well under half a lease.
    Prefetch(Credit),
    /// Only what [`Subscription::grant`] gives.
    Manual,
}

/// Dropping it unsubscribes, and releases the deliveries that were never taken.
pub struct Subscription {
    client: Client,
    id: u32,
    taking: Option<oneshot::Receiver<Taken>>,
}

impl Subscription {
    pub(crate) fn new(client: Client, id: u32) -> Self {
        Self { client, id, taking: None }
    }

    /// Adds to the credit. What is unused carries over to a new connection.
    pub fn grant(&self, credit: Credit) {
        self.client.send(Command::Grant(self.id, credit));
    }

    /// Asks the switch for what is ready now, and no more. Once that is taken, [`Subscription::next`]
    /// fails with [`Error::Refused`].
    pub fn finish(&self) {
        self.client.send(Command::Finish(self.id));
    }

    /// Waits for one or more deliveries. Cancelling it loses none.
    pub async fn next(&mut self) -> Result<Batch, Error> {
        let taking = self.taking.get_or_insert_with(|| {
            let (taker, taking) = oneshot::channel();
            self.client.send(Command::Take(self.id, taker));
            taking
        });
        let taken = taking.await;
        self.taking = None;
        Ok(self.batch(taken.map_err(|_| self.client.shared.failure())?.map_err(Error::Refused)?))
    }

    fn batch(&self, (connection, deliveries): (u64, Vec<Delivery>)) -> Batch {
        Batch { deliveries, settler: Settler { client: self.client.clone(), connection } }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.client.send(Command::Unsubscribe(self.id));
        if let Some(mut taking) = self.taking.take() {
            taking.close();
            if let Ok(Ok(unseen)) = taking.try_recv() {
                self.batch(unseen).release();
            }
        }
    }
}

/// Deliveries that came together. The methods settle all of them; `settler` can settle each its own way.
#[must_use = "deliveries that are not settled come again when their lease ends"]
pub struct Batch {
    pub deliveries: Vec<Delivery>,
    pub settler: Settler,
}

impl Batch {
    pub fn ack(self) {
        self.settle(Settlement::Delivered);
    }

    /// The attempt failed. The next follows the Route's backoff, and waits at least `after`.
    pub fn nack(self, detail: impl Into<String>, after: Duration) {
        self.settle(Settlement::Failed { detail: detail.into(), after });
    }

    /// Makes dead letters of them.
    pub fn reject(self, detail: impl Into<String>) {
        self.settle(Settlement::Rejected { detail: detail.into() });
    }

    /// Gives them back untouched, with no attempt spent.
    pub fn release(self) {
        self.settle(Settlement::Released);
    }

    fn settle(self, settlement: Settlement) {
        self.settler.settle(self.deliveries.iter().map(|delivery| delivery.receipt), settlement);
    }
}

/// Settles the receipts of one connection. If that has broken, the deliveries come again instead.
#[derive(Clone)]
pub struct Settler {
    client: Client,
    connection: u64,
}

/// Equal if they settle on the same connection.
impl PartialEq for Settler {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.client.shared, &other.client.shared) && self.connection == other.connection
    }
}

impl Settler {
    pub fn settle(&self, receipts: impl IntoIterator<Item = u64>, settlement: Settlement) {
        let receipts = receipts.into_iter().collect();
        self.client.send(Command::Settle { connection: self.connection, receipts, settlement });
    }

    /// Waits until all that was settled on this connection is on the switch's disk.
    pub async fn confirm(&self) -> Result<(), Error> {
        let (confirmed, confirmation) = oneshot::channel();
        self.client.send(Command::Confirm { connection: self.connection, confirmed });
        confirmation.await.map_err(|_| Error::SettlementLost)
    }
}
