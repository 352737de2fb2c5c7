//! All that a client remembers across connections. Commands and replies go in; requests come out.

use std::collections::{HashMap, HashSet, VecDeque};

use tokio::sync::oneshot;
use turnout_wire::{
    Code, Credit, Delivery, Fault, Settlement, Uuid,
    frame::FrameType,
    link::{Load, Receipts, Reply, Request, Welcome},
};

use crate::{
    Error,
    inbox::{Inbox, Taken},
    net::FrameWriter,
    outbox::{Outbox, Parcel},
};

pub(crate) enum Command {
    Publish(Parcel),
    Subscribe(u32, Box<Inbox>),
    Unsubscribe(u32),
    Finish(u32),
    Grant(u32, Credit),
    Take(u32, oneshot::Sender<Taken>),
    Settle {
        connection: u64,
        receipts: Vec<u64>,
        settlement: Settlement,
    },
    /// Answered only if the settlements made on that connection reach the disk.
    Confirm {
        connection: u64,
        confirmed: oneshot::Sender<()>,
    },
    Close,
}

#[derive(Default)]
pub(crate) struct Session {
    /// Present while connected.
    welcome: Option<Welcome>,
    /// Goes up at each loss. A receipt means nothing, or something else, on a later connection.
    connection: u64,
    /// For this connection, and not yet written.
    requests: Vec<Request>,
    outbox: Outbox,
    inboxes: HashMap<u32, Inbox>,
    /// Subscriptions that are gone, for which deliveries may still be on their way.
    leaving: HashSet<u32>,
    /// The number of settlements made, which also serves as the token of a confirmation.
    settled: u64,
    confirmed: u64,
    confirming: VecDeque<(u64, Option<oneshot::Sender<()>>)>,
    /// The latest settlement went to a connection that broke.
    settlement_lost: bool,
    closing: bool,
}

impl Session {
    pub fn connect(&mut self, welcome: Welcome) {
        self.welcome = Some(welcome);
        self.requests.clear();
        self.inboxes.values().for_each(|inbox| inbox.open(&mut self.requests));
    }

    pub fn disconnect(&mut self) {
        self.welcome = None;
        self.connection += 1;
        self.outbox.resend_all();
        self.inboxes.values_mut().for_each(|inbox| drop(inbox.recall()));
        self.leaving.clear();
        self.confirming.clear();
        self.settlement_lost |= self.confirmed < self.settled;
        self.confirmed = self.settled;
    }

    pub fn command(&mut self, command: Command) {
        match command {
            Command::Publish(parcel) => self.outbox.push(parcel),
            Command::Subscribe(_, _) if self.closing => {}
            Command::Subscribe(id, inbox) => {
                inbox.open(&mut self.requests);
                self.inboxes.insert(id, *inbox);
            }
            Command::Unsubscribe(id) => self.unsubscribe(id),
            Command::Finish(id) => {
                if let Some(inbox) = self.inboxes.get_mut(&id).filter(|inbox| !inbox.is_ended()) {
                    inbox.is_finishing = true;
                    self.requests.push(Request::Unsubscribe { subscription: id });
                }
            }
            Command::Grant(id, credit) => {
                self.requests.extend(self.inboxes.get_mut(&id).map(|inbox| inbox.grant(credit)));
            }
            Command::Take(id, taker) => {
                if let Some(inbox) = self.inboxes.get_mut(&id) {
                    inbox.taker = Some(taker);
                    self.requests.extend(inbox.hand_over(self.connection));
                }
            }
            Command::Settle { connection, receipts, settlement } => {
                let valid = connection == self.connection;
                if settlement != Settlement::Released {
                    self.settlement_lost = !valid;
                }
                if valid {
                    self.settle(&receipts, &settlement);
                }
            }
            Command::Confirm { connection, confirmed } if connection == self.connection => {
                self.confirm(Some(confirmed))
            }
            Command::Confirm { .. } => {}
            Command::Close => {
                self.closing = true;
                self.inboxes
                    .keys()
                    .copied()
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|id| self.unsubscribe(id));
            }
        }
    }

    pub fn reply(&mut self, reply: Reply) -> Result<(), Error> {
        match reply {
            Reply::Welcome(welcome) => self.welcome = Some(welcome),
            Reply::Heartbeat => {}
            Reply::Outcomes { seq, outcomes } => self.outbox.answer(seq, outcomes)?,
            Reply::Subscribed { subscription } => {
                if let Some(caller) =
                    self.inboxes.get_mut(&subscription).and_then(|inbox| inbox.subscribing.take())
                {
                    caller.send(Ok(())).ok();
                }
            }
            Reply::Unsubscribed { subscription, fault } => {
                self.leaving.remove(&subscription);
                if let Some(inbox) = self.inboxes.get_mut(&subscription) {
                    inbox.end(fault.unwrap_or_else(|| {
                        Fault::new(Code::Unavailable, "the switch ended the subscription")
                    }));
                    self.requests.extend(inbox.hand_over(self.connection));
                }
            }
            Reply::Deliveries { subscription, deliveries } => match self.inboxes.get_mut(&subscription) {
                Some(inbox) => {
                    inbox.arrive(deliveries)?;
                    self.requests.extend(inbox.hand_over(self.connection));
                }
                None => self.release(&deliveries),
            },
            Reply::Settled { confirm } => {
                self.confirmed = self.confirmed.max(confirm.min(self.settled));
                while let Some((_, caller)) = self.confirming.pop_front_if(|(token, _)| *token <= confirm) {
                    caller.and_then(|caller| caller.send(()).ok());
                }
            }
            Reply::Error(fault) => return Err(Error::Refused(fault)),
        }
        Ok(())
    }

    /// Queues what is due. Batches wait for room, so that settlements never sit behind many of them.
    pub fn write(&mut self, writer: &mut FrameWriter) {
        let Some(welcome) = self.welcome else { return };
        while writer.backlog() < Load::BATCH_BYTES
            && let Some(publish) = self.outbox.next(welcome.max_message)
        {
            writer.queue_with(FrameType::Publish, Uuid::nil(), |out| publish.encode(out));
        }
        if self.is_winding_up() && self.confirming.is_empty() && self.confirmed < self.settled {
            self.confirm(None);
        }
        self.requests.drain(..).for_each(|request| writer.queue(&request));
    }

    /// Whether a batch waits for its outcomes.
    pub fn is_publishing(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// The result of closing, once nothing is left to wait for.
    pub fn closed(&self) -> Option<Result<(), Error>> {
        let done = self.is_winding_up() && self.confirming.is_empty() && self.confirmed == self.settled;
        done.then_some(if self.settlement_lost { Err(Error::SettlementLost) } else { Ok(()) })
    }

    fn is_winding_up(&self) -> bool {
        self.closing && self.outbox.is_empty() && self.leaving.is_empty()
    }

    fn unsubscribe(&mut self, id: u32) {
        let Some(mut inbox) = self.inboxes.remove(&id) else { return };
        if self.welcome.is_some() && !inbox.is_ended() {
            self.requests.push(Request::Unsubscribe { subscription: id });
            self.leaving.insert(id);
        }
        self.release(&inbox.recall());
    }

    fn release(&mut self, unseen: &[Delivery]) {
        self.settle(
            &unseen.iter().map(|delivery| delivery.receipt).collect::<Vec<_>>(),
            &Settlement::Released,
        );
    }

    fn settle(&mut self, receipts: &[u64], settlement: &Settlement) {
        for receipts in receipts.chunks(Receipts::MAX) {
            let receipts = receipts.iter().copied().collect();
            self.requests.push(Request::Settle { receipts, settlement: settlement.clone(), confirm: None });
            self.settled += 1;
        }
    }

    fn confirm(&mut self, caller: Option<oneshot::Sender<()>>) {
        let (receipts, confirm) = (Receipts::default(), Some(self.settled));
        self.requests.push(Request::Settle { receipts, settlement: Settlement::Delivered, confirm });
        self.confirming.push_back((self.settled, caller));
    }
}
