//! One subscription: its credit, and the deliveries that its owner has not taken yet.

use std::{collections::VecDeque, time::Duration};

use tokio::sync::oneshot;
use turnout_wire::{Address, Credit, Delivery, Fault, link::Request};

use crate::{Error, Flow};

/// Deliveries, and the number of the connection on which their receipts are valid.
pub(crate) type Taken = Result<(u64, Vec<Delivery>), Fault>;

pub(crate) struct Inbox {
    id: u32,
    destination: Address,
    lease: Duration,
    refills: bool,
    /// Credit that the switch has not used. Bytes go below zero when a message overdraws them.
    messages: u32,
    bytes: i64,
    arrived: VecDeque<Vec<Delivery>>,
    ended: Option<Fault>,
    /// The switch is asked to end it, and what arrives until then is still wanted.
    pub is_finishing: bool,
    pub subscribing: Option<oneshot::Sender<Result<(), Fault>>>,
    pub taker: Option<oneshot::Sender<Taken>>,
}

impl Inbox {
    pub fn new(id: u32, destination: Address, lease: Duration, flow: Flow) -> Self {
        let mut inbox = Self {
            id,
            destination,
            lease,
            refills: flow != Flow::Manual,
            messages: 0,
            bytes: 0,
            arrived: VecDeque::new(),
            ended: None,
            is_finishing: false,
            subscribing: None,
            taker: None,
        };
        if let Flow::Prefetch(credit) = flow {
            inbox.grant(credit);
        }
        inbox
    }

    pub fn is_ended(&self) -> bool {
        self.ended.is_some()
    }

    /// What a new connection must be told.
    pub fn open(&self, requests: &mut Vec<Request>) {
        if !self.is_ended() {
            let (subscription, destination) = (self.id, self.destination.clone());
            let credit = Credit { messages: self.messages, bytes: self.bytes.try_into().unwrap_or(0) };
            requests.push(Request::Subscribe { subscription, destination, lease: self.lease });
            requests.push(Request::Credit { subscription, credit });
            requests.extend(self.is_finishing.then_some(Request::Unsubscribe { subscription }));
        }
    }

    pub fn grant(&mut self, credit: Credit) -> Request {
        self.messages = self.messages.saturating_add(credit.messages);
        self.bytes = self.bytes.saturating_add_unsigned(credit.bytes);
        Request::Credit { subscription: self.id, credit }
    }

    pub fn arrive(&mut self, deliveries: Vec<Delivery>) -> Result<(), Error> {
        let cost = Credit::cost_of(&deliveries);
        let left = self.messages.checked_sub(cost.messages);
        self.messages = left.ok_or(Error::Protocol("it delivered more than its credit"))?;
        self.bytes = self.bytes.saturating_sub_unsigned(cost.bytes);
        self.arrived.extend(Some(deliveries).filter(|deliveries| !deliveries.is_empty()));
        Ok(())
    }

    pub fn end(&mut self, fault: Fault) {
        if let Some(subscribing) = self.subscribing.take() {
            subscribing.send(Err(fault.clone())).ok();
        }
        self.ended = Some(fault);
    }

    /// Hands the next batch to an owner who waits for one, and returns the credit that this frees.
    pub fn hand_over(&mut self, connection: u64) -> Option<Request> {
        let next = || self.arrived.pop_front().map(Ok).or_else(|| self.ended.clone().map(Err));
        let next = self.taker.is_some().then(next)??;
        let freed = next.as_deref().map(Credit::cost_of).ok().filter(|_| self.refills);
        if let Err(Ok((_, refused))) =
            self.taker.take()?.send(next.map(|deliveries| (connection, deliveries)))
        {
            self.arrived.push_front(refused);
            return None;
        }
        freed.map(|credit| self.grant(credit))
    }

    /// Takes back what the owner has not seen, with the credit it used.
    pub fn recall(&mut self) -> Vec<Delivery> {
        let unseen: Vec<_> = self.arrived.drain(..).flatten().collect();
        self.grant(Credit::cost_of(&unseen));
        unseen
    }
}
