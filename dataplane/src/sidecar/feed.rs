//! One local subscription, kept fed from the switch across connections and rotations.

use std::{sync::Arc, time::Duration};

use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use turnout_client::{Batch, Client, Error, Flow, Subscription};
use turnout_wire::{Address, Credit, Fault};

use super::{leases::Leases, upstream::Upstream};
use crate::engine::{ConsumerId, MAX_LEASE, Selector, Sink, Subscribe};

/// For a last look at the queue while the sidecar stops.
const LAST_LOOK: Duration = Duration::from_secs(2);

pub enum Order {
    Grant(Credit),
    Finish,
}

pub struct Shared {
    pub upstream: Arc<Upstream>,
    pub leases: Leases,
    pub stopping: CancellationToken,
}

struct Feed<'a> {
    leases: &'a Leases,
    id: ConsumerId,
    destination: Address,
    lease: Duration,
    sink: &'a Sink,
    /// Credit that is not used yet, for the next client. Bytes go below zero when a message overdraws them.
    messages: u32,
    bytes: i64,
    is_finishing: bool,
}

/// Ends when the consumer has finished, or `orders` closes because it is gone.
pub async fn run(
    shared: Shared,
    id: ConsumerId,
    subscribe: Subscribe,
    sink: Sink,
    mut orders: mpsc::UnboundedReceiver<Order>,
) {
    let Shared { upstream, leases, stopping } = shared;
    let Selector::Destination(destination) = subscribe.selector else { return };
    let lease = subscribe.lease.unwrap_or(MAX_LEASE);
    let mut feed = Feed {
        leases: &leases,
        id,
        destination,
        lease,
        sink: &sink,
        messages: 0,
        bytes: 0,
        is_finishing: false,
    };
    feed.obey(Order::Grant(subscribe.credit), None);
    let (finishing, mut clients) = (CancellationToken::new(), upstream.clients());
    let ended = tokio::select! {
        ended = feed.follow(&mut clients, &mut orders, &finishing) => ended,
        () = async { finishing.cancelled().await; tokio::time::sleep(upstream.patience).await } => {
            Err(upstream.time_out("try again"))
        }
        () = async { stopping.cancelled().await; tokio::time::sleep(LAST_LOOK).await } => Ok(()),
    };
    if let Err(fault) = ended {
        sink.refuse(fault);
    }
}

impl Feed<'_> {
    async fn follow(
        &mut self,
        clients: &mut watch::Receiver<Client>,
        orders: &mut mpsc::UnboundedReceiver<Order>,
        finishing: &CancellationToken,
    ) -> Result<(), Fault> {
        loop {
            let (client, destination) = (clients.borrow_and_update().clone(), self.destination.clone());
            let mut subscribing = std::pin::pin!(client.subscribe(destination, self.lease, Flow::Manual));
            let (mut subscription, mut is_closed) = (None, false);
            loop {
                tokio::select! {
                    subscribed = &mut subscribing, if subscription.is_none() && !is_closed => match subscribed {
                        Ok(subscribed) => subscription = Some(self.resume(subscribed)),
                        Err(Error::Refused(fault)) => return Err(fault),
                        Err(_) => is_closed = true,
                    },
                    Some(batch) = next(&mut subscription), if !is_closed => match batch {
                        Ok(batch) => self.hand_over(batch),
                        Err(Error::Refused(fault)) if self.is_finishing && fault.code.may_pass() => return Ok(()),
                        Err(Error::Refused(fault)) => return Err(fault),
                        Err(_) => is_closed = true,
                    },
                    order = orders.recv(), if !self.is_finishing => {
                        let Some(order) = order else { return Ok(()) };
                        self.obey(order, subscription.as_ref());
                        if self.is_finishing {
                            finishing.cancel();
                        }
                    }
                    _ = clients.changed() => break,
                }
            }
        }
    }

    fn resume(&self, subscription: Subscription) -> Subscription {
        subscription.grant(Credit { messages: self.messages, bytes: self.bytes.try_into().unwrap_or(0) });
        if self.is_finishing {
            subscription.finish();
        }
        subscription
    }

    fn obey(&mut self, order: Order, subscription: Option<&Subscription>) {
        match order {
            Order::Grant(credit) => {
                self.messages = self.messages.saturating_add(credit.messages);
                self.bytes = self.bytes.saturating_add_unsigned(credit.bytes);
                subscription.inspect(|subscription| subscription.grant(credit));
            }
            Order::Finish => {
                self.is_finishing = true;
                subscription.inspect(|subscription| subscription.finish());
            }
        }
    }

    fn hand_over(&mut self, batch: Batch) {
        let cost = Credit::cost_of(&batch.deliveries);
        self.messages = self.messages.saturating_sub(cost.messages);
        self.bytes = self.bytes.saturating_sub_unsigned(cost.bytes);
        if !self.sink.send(self.leases.lend(self.id, self.lease, batch)) {
            self.leases.release(self.id);
        }
    }
}

async fn next(subscription: &mut Option<Subscription>) -> Option<Result<Batch, Error>> {
    Some(subscription.as_mut()?.next().await)
}
