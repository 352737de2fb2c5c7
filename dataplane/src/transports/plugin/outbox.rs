//! The sending side of a session: deliveries from the queue, frames to the socket, and their results.

use std::{
    collections::VecDeque,
    future::pending,
    io::{self, IoSlice},
    sync::Arc,
    time::Duration,
};

use bytes::Buf;
use futures_util::StreamExt;
use tokio::{
    io::AsyncWriteExt,
    net::unix::OwnedWriteHalf,
    time::{Instant, sleep, sleep_until},
};
use turnout_model::Capabilities;
use turnout_wire::{
    Bytes, Credit, Delivery, Settlement,
    plugin::{DeliveryResult, Frame},
};

use super::{Host, translate, unanswered::Unanswered};
use crate::{
    engine::{Selector, Settler, Subscribe, Subscription},
    transports::lease_owner,
};

/// Of messages not yet written. The last may overdraw it.
const UNWRITTEN_BYTES: u64 = 1 << 20;
const FRAMES_PER_WRITE: usize = 256;
const PAUSE_BEFORE_RESUBSCRIBING: Duration = Duration::from_secs(1);

pub(super) enum Progress {
    Wrote(io::Result<usize>),
    Deliveries(Vec<Delivery>),
    StoreReopened,
    TimedOut,
}

pub(super) struct Outbox {
    host: Arc<Host>,
    settler: Settler,
    capabilities: Capabilities,
    socket: OwnedWriteHalf,
    unwritten: VecDeque<Bytes>,
    subscription: Option<Subscription>,
    unanswered: Unanswered,
    /// Granted once all is written, so a plugin that does not read is given no more, and costs no attempts.
    credit_due: Credit,
}

impl Outbox {
    pub fn new(host: Arc<Host>, socket: OwnedWriteHalf, capabilities: Capabilities) -> Self {
        Self {
            settler: Settler::new(&host.switch.engine, lease_owner(&host.plugin.name)),
            unanswered: Unanswered::new(host.spec.timeout.0),
            unwritten: VecDeque::new(),
            subscription: None,
            credit_due: Credit::default(),
            host,
            socket,
            capabilities,
        }
    }

    /// For the small frames that carry no message.
    pub fn queue(&mut self, frame: &Frame) {
        self.unwritten.extend(frame.encode());
    }

    pub fn is_written(&self) -> bool {
        self.unwritten.is_empty()
    }

    pub fn is_answered(&self) -> bool {
        self.unanswered.is_empty()
    }

    pub fn take_deliveries(&mut self) {
        if self.subscription.is_some() {
            return;
        }
        let messages = self.host.spec.concurrency.saturating_sub(self.unanswered.len() as u32);
        self.credit_due = Credit { messages, bytes: UNWRITTEN_BYTES };
        self.subscription = Some(self.host.switch.engine.subscribe(Subscribe {
            selector: Selector::Protocol(self.host.plugin.name.clone()),
            owner: self.settler.owner(),
            lease: None,
            capabilities: self.capabilities,
            credit: Credit::default(),
        }));
    }

    /// What has been sent can still be answered.
    pub async fn take_no_more(&mut self) {
        self.settler.flush();
        if let Some(subscription) = self.subscription.take() {
            for unsent in subscription.finish().await {
                self.settle(unsent.receipt, Settlement::Released);
            }
        }
    }

    /// Waits for something to `advance` by, and is cancel-safe. No send times out while we do not read.
    pub async fn progress(&mut self, is_reading: bool) -> Progress {
        let Self { socket, unwritten, subscription, .. } = self;
        let write = async {
            if unwritten.is_empty() {
                return pending().await;
            }
            let frames = unwritten.iter().take(FRAMES_PER_WRITE).map(|frame| IoSlice::new(frame));
            socket.write_vectored(&Vec::from_iter(frames)).await
        };
        let deliveries = async {
            let Some(subscription) = subscription else { return pending().await };
            subscription.next().await
        };
        let deadline = self.unanswered.deadline().filter(|_| is_reading);
        tokio::select! {
            written = write => Progress::Wrote(written),
            deliveries = deliveries => deliveries.map_or(Progress::StoreReopened, Progress::Deliveries),
            () = until(deadline) => Progress::TimedOut,
        }
    }

    /// Fails if the plugin can no longer be written to.
    pub async fn advance(&mut self, progress: Progress) -> io::Result<()> {
        match progress {
            Progress::Wrote(written) => {
                let mut written = written?;
                while let Some(frame) = self.unwritten.pop_front_if(|frame| frame.len() <= written) {
                    written -= frame.len();
                }
                self.unwritten.iter_mut().take(1).for_each(|frame| frame.advance(written));
            }
            Progress::Deliveries(deliveries) => {
                deliveries.into_iter().for_each(|delivery| self.send(delivery))
            }
            Progress::TimedOut => {
                let detail = format!("the plugin did not answer within {}", self.host.spec.timeout);
                self.give_up_oldest(translate::failure(detail));
            }
            Progress::StoreReopened => {
                (self.subscription, self.unanswered) = (None, Unanswered::new(self.host.spec.timeout.0));
                sleep(PAUSE_BEFORE_RESUBSCRIBING).await;
                self.take_deliveries();
            }
        }
        Ok(())
    }

    fn send(&mut self, delivery: Delivery) {
        let (corr, receipt) = (self.host.switch.plugins.number(), delivery.receipt);
        self.credit_due.bytes += delivery.message.size() as u64;
        match translate::outbound(corr, delivery) {
            Ok(frame) => {
                self.unwritten.push_back(frame);
                self.unanswered.sent(corr, receipt, Instant::now());
            }
            Err(detail) => self.settle(receipt, Settlement::Rejected { detail }),
        }
    }

    pub fn hear(&mut self, result: DeliveryResult) {
        match self.unanswered.answered(result.corr, Instant::now()) {
            Some(receipt) => self.settle(receipt, translate::settlement(result)),
            None => self.host.plugin.count(|counts| &mut counts.stray_results),
        }
    }

    pub fn reading_resumed(&mut self) {
        self.unanswered.restart(Instant::now());
    }

    /// The oldest send may be what ended the plugin, and must not do so for ever, so a `fault` is its
    /// failed attempt. The others go back as they were.
    pub fn close(mut self, fault: Option<&str>) {
        self.give_up_oldest(fault.map_or(Settlement::Released, translate::failure));
        while !self.is_answered() {
            self.give_up_oldest(Settlement::Released);
        }
    }

    fn give_up_oldest(&mut self, settlement: Settlement) {
        if let Some(receipt) = self.unanswered.give_up_oldest() {
            self.settle(receipt, settlement);
        }
    }

    fn settle(&mut self, receipt: u64, settlement: Settlement) {
        self.settler.settle(receipt, settlement);
        self.credit_due.messages += 1;
    }

    /// Tells the engine what has been delivered, and asks for more.
    pub fn report(&mut self) {
        self.settler.flush();
        if let Some(subscription) = &self.subscription
            && self.is_written()
            && self.credit_due != Credit::default()
        {
            subscription.grant(std::mem::take(&mut self.credit_due));
        }
    }
}

pub(super) async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
