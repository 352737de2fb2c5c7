//! One authenticated connection, from its welcome to the reason why it ends.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesOrdered};
use rangemap::RangeSet;
use tokio::{sync::watch, time::sleep};
use turnout_client::net::{Connection, FrameReader, FrameWriter, Heartbeat};
use turnout_model::{Capabilities, Config};
use turnout_wire::{
    Address, Code, Delivery, Fault, Settlement, Text,
    link::{Load, MAX_SUBSCRIPTIONS, Peer, Receipts, Reply, Request, Welcome},
};

use super::{Caller, End, INTERFACE, feeds::Feeds, intake::Intake, publish};
use crate::{
    engine::{MAX_LEASE, Selector, Subscribe, Subscription},
    memory::{Output, Reservation},
    switch::{Mode, Switch},
};

pub const HEARTBEAT: Duration = Duration::from_secs(10);
/// With this much output unsent, no more deliveries are taken from the engine.
const OUTPUT_FOR_DELIVERIES: usize = Load::BATCH_BYTES;
/// With this much, no more requests are read.
const OUTPUT_FOR_REQUESTS: usize = 8 << 20;
/// No more requests are read while the engine has this much of the connection's work. A unit is a
/// message, a header, a range of receipts or the like, which the memory budget does not see.
const MAX_WORK: usize = 32 * 1024;
/// The work of a request, beside its units.
const REQUEST_WORK: usize = 32;
/// The engine does not answer credit or plain settlements. After this much of such work it is asked to.
const UNANSWERED_WORK: usize = MAX_WORK / 4;
const MAX_UNSETTLED_RANGES: usize = 4096;
/// How long a stopping switch waits for receivers to settle what they hold.
const SETTLING_TIME: Duration = Duration::from_secs(3);

/// What the engine has yet to finish: its amount of work, and then what to tell the client.
type Pending = BoxFuture<'static, (usize, Result<Answer, Fault>)>;

enum Answer {
    Nothing,
    Reply(Reply),
    /// A subscription has ended, with these deliveries not yet sent. `tell` is its number, if the client asked.
    Finished {
        rest: Vec<Delivery>,
        refusal: Option<Fault>,
        tell: Option<u32>,
    },
}

pub struct Session<'a> {
    switch: &'a Switch,
    config: watch::Receiver<Arc<Config>>,
    caller: Caller,
    reader: &'a mut FrameReader,
    writer: &'a mut FrameWriter,
    output: &'a mut Output,
    intake: Intake,
    feeds: Feeds,
    welcome: Option<Welcome>,
    pending: FuturesOrdered<Pending>,
    pending_work: usize,
    unanswered_work: usize,
    /// Delivered and not settled since. The engine may have ended some of these leases.
    unsettled: RangeSet<u64>,
    draining: bool,
}

impl<'a> Session<'a> {
    pub fn new(
        switch: &'a Switch,
        caller: Caller,
        connection: &'a mut Connection,
        output: &'a mut Output,
    ) -> Self {
        Self {
            switch,
            config: switch.watch_config(),
            caller,
            reader: &mut connection.reader,
            writer: &mut connection.writer,
            output,
            intake: Intake::default(),
            feeds: Feeds::default(),
            welcome: None,
            pending: FuturesOrdered::new(),
            pending_work: 0,
            unanswered_work: 0,
            unsettled: RangeSet::new(),
            draining: false,
        }
    }

    /// When it returns, the engine takes back what the client had not settled.
    pub async fn run(mut self) -> End {
        let stopping = || End::Unavailable(Fault::new(Code::Unavailable, "the switch is stopping"));
        let end = self.serve().await.err().unwrap_or_else(stopping);
        // The oldest may be what crashed the receiver, and must not come straight back for ever.
        if let (End::Gone(_), Peer::Application, Some(oldest)) =
            (&end, self.caller.peer, self.unsettled.first())
        {
            let detail = "the receiver disconnected while it held this delivery".to_owned();
            let receipts = Vec::from_iter(Some(oldest.start..oldest.start + 1));
            self.switch.engine.settle(
                self.owner(),
                receipts,
                Settlement::Failed { detail, after: Duration::ZERO },
            );
        }
        end
    }

    /// Returns `Ok` once it has drained.
    async fn serve(&mut self) -> Result<(), End> {
        let switch = self.switch;
        let mut heartbeat = Heartbeat::new(HEARTBEAT);
        let mut stopping = std::pin::pin!(switch.stopping.cancelled());
        let mut settling = std::pin::pin!(async { sleep(SETTLING_TIME).await });
        self.follow_config()?;
        while !(self.draining && self.pending.is_empty() && self.unsettled.is_empty()) {
            let (backlog, engine_is_behind) = (self.writer.backlog(), self.pending_work >= MAX_WORK);
            let client_is_behind = backlog >= OUTPUT_FOR_REQUESTS;
            tokio::select! {
                request = self.intake.next(self.reader, &switch.memory), if !engine_is_behind && !client_is_behind => {
                    let (request, reservation) = request?;
                    // Nothing that arrives after a key is withdrawn may be done under it.
                    if self.config.has_changed().unwrap_or(false) {
                        self.follow_config()?;
                    }
                    self.handle(request, reservation)?;
                }
                Some((work, answer)) = self.pending.next() => {
                    self.pending_work -= work;
                    self.answer(answer.map_err(End::Unavailable)?)?;
                }
                (subscription, deliveries) = self.feeds.next(), if backlog < OUTPUT_FOR_DELIVERIES => match deliveries {
                    Some((deliveries, _until_queued)) => self.deliver(subscription, deliveries)?,
                    None => self.lose(subscription)?,
                },
                flushed = self.output.flush(self.writer), if !self.writer.is_flushed() => flushed?,
                Ok(()) = self.config.changed() => self.follow_config()?,
                () = heartbeat.tick() => {
                    // While we do not read, only reading our output can show that the client is alive.
                    if client_is_behind {
                        heartbeat.check(self.writer.bytes_written())?;
                    } else if !engine_is_behind && !self.intake.is_waiting_for_memory() {
                        heartbeat.check(self.reader.bytes_read())?;
                    }
                    if self.writer.is_flushed() {
                        self.writer.queue(&Reply::Heartbeat);
                    }
                }
                () = &mut stopping, if !self.draining => {
                    self.draining = true;
                    self.feeds.remove_all().into_iter().for_each(|subscription| self.finish(Some(subscription), None));
                }
                () = &mut settling, if self.draining && !self.unsettled.is_empty() => self.unsettled.clear(),
            }
        }
        Ok(())
    }

    fn follow_config(&mut self) -> Result<(), End> {
        let welcome = Welcome::new(self.config.borrow_and_update().settings.max_message, HEARTBEAT);
        let credential = self.switch.renew(&self.caller.credential).map_err(End::Refused)?;
        self.feeds
            .destinations()
            .try_for_each(|destination| credential.check(destination))
            .map_err(End::Refused)?;
        self.caller.credential = credential;
        // A frame may be on its way under the old limit, so that of a connection never falls.
        let max_frame = welcome.max_frame.max(self.welcome.map_or(0, |earlier| earlier.max_frame));
        let welcome = Welcome { max_frame, ..welcome };
        if self.welcome.replace(welcome) != Some(welcome) {
            self.reader.set_limit(max_frame);
            self.writer.queue(&Reply::Welcome(welcome));
        }
        Ok(())
    }

    fn handle(&mut self, request: Request, reservation: Option<Reservation>) -> Result<(), End> {
        match request {
            Request::Open(_) => {
                return Err(End::Refused(Fault::new(Code::BadRequest, "a second Open frame")));
            }
            Request::Heartbeat => {}
            // The client sends these again on its next connection.
            Request::Publish(_) | Request::Subscribe { .. } if self.draining => {}
            Request::Publish(batch) => {
                let Load { messages, parts, .. } = Load::of_all(&batch.messages);
                let answer = publish::submit(self.switch, &self.caller, batch, reservation);
                self.expect(messages + parts, answer.map(|answer| answer.map(Answer::Reply)));
            }
            Request::Subscribe { subscription, .. } if self.feeds.contains(subscription) => {
                return Err(End::Refused(Fault::new(
                    Code::BadRequest,
                    format!("subscription {subscription} is in use"),
                )));
            }
            Request::Subscribe { subscription, destination, lease } => {
                let reply = match self.subscribe(subscription, destination, lease) {
                    Ok(()) => Reply::Subscribed { subscription },
                    Err(fault) => {
                        self.switch.metrics.count_refused_request(INTERFACE, fault.code);
                        Reply::Unsubscribed { subscription, fault: Some(fault) }
                    }
                };
                self.writer.queue(&reply);
            }
            Request::Unsubscribe { subscription } => {
                let feed = self.feeds.remove(subscription);
                self.finish(feed, Some(subscription));
            }
            Request::Credit { subscription, credit } => {
                self.feeds.grant(subscription, credit);
                self.note_unanswered(0);
            }
            Request::Settle { receipts, settlement, confirm } => self.settle(&receipts, settlement, confirm),
        }
        Ok(())
    }

    fn subscribe(&mut self, id: u32, destination: Address, lease: Duration) -> Result<(), Fault> {
        self.caller.credential.check(&destination)?;
        if lease.is_zero() || lease > MAX_LEASE {
            let longest = humantime::format_duration(MAX_LEASE);
            return Err(Fault::new(Code::BadRequest, format!("a lease must be from 1ms to {longest}")));
        }
        if self.feeds.len() >= MAX_SUBSCRIPTIONS {
            let cause = format!("a connection can have {MAX_SUBSCRIPTIONS} subscriptions");
            return Err(Fault::new(Code::BadRequest, cause));
        }
        if self.looks_misspelt(&destination) {
            tracing::warn!(address = destination.as_str(), "a receiver waits where no Route delivers");
        }
        let subscription = self.switch.engine.subscribe(Subscribe {
            selector: Selector::Destination(destination.clone()),
            owner: self.owner(),
            lease: Some(lease),
            capabilities: Capabilities::default(),
            credit: Default::default(),
        });
        self.feeds.add(id, destination, subscription);
        Ok(())
    }

    /// With credentials, such an address is refused instead. A sidecar knows no Routes.
    fn looks_misspelt(&self, destination: &Address) -> bool {
        let config = self.switch.config();
        let mut known = config.routes().flat_map(|route| &route.spec.destinations).peekable();
        self.switch.mode == Mode::Development
            && known.peek().is_some()
            && known.all(|to| to.0 != *destination)
    }

    fn deliver(&mut self, subscription: u32, deliveries: Vec<Delivery>) -> Result<(), End> {
        if self.config.has_changed().unwrap_or(false) {
            self.follow_config()?;
        }
        for run in deliveries.chunk_by(|a, b| a.receipt + 1 == b.receipt) {
            self.unsettled.insert(run[0].receipt..run[0].receipt + run.len() as u64);
        }
        while self.unsettled.len() > MAX_UNSETTLED_RANGES
            && let Some(oldest) = self.unsettled.first().cloned()
        {
            self.unsettled.remove(oldest);
        }
        for (deliveries, _) in Load::split(deliveries, Load::of_delivery) {
            self.writer.queue(&Reply::Deliveries { subscription, deliveries });
        }
        self.output.count(self.writer);
        Ok(())
    }

    fn settle(&mut self, receipts: &Receipts, settlement: Settlement, confirm: Option<u64>) {
        receipts.ranges().filter(|range| !range.is_empty()).for_each(|range| self.unsettled.remove(range));
        let (ranges, work) = (receipts.ranges().collect(), receipts.ranges().count());
        if let Some(confirm) = confirm {
            let settled = self.switch.engine.settle_durably(self.owner(), ranges, settlement);
            self.expect(
                work,
                settled.map(move |settled| settled.map(|_| Answer::Reply(Reply::Settled { confirm }))),
            );
        } else {
            self.switch.engine.settle(self.owner(), ranges, settlement);
            self.note_unanswered(work);
        }
    }

    /// Ends a subscription. What the client holds stays leased.
    fn finish(&mut self, subscription: Option<Subscription>, tell: Option<u32>) {
        self.expect(0, async move {
            let rest = match subscription {
                Some(mut subscription) => subscription.try_finish().await,
                None => Ok(Vec::new()),
            };
            Ok(Answer::Finished {
                refusal: rest.as_ref().err().cloned(),
                rest: rest.unwrap_or_default(),
                tell,
            })
        });
    }

    fn answer(&mut self, answer: Answer) -> Result<(), End> {
        match answer {
            Answer::Nothing => {}
            Answer::Reply(reply) => self.writer.queue(&reply),
            Answer::Finished { rest, refusal, tell } => {
                match tell.filter(|_| self.writer.backlog() < OUTPUT_FOR_REQUESTS && !self.draining) {
                    Some(subscription) if !rest.is_empty() => self.deliver(subscription, rest)?,
                    _ if rest.is_empty() => {}
                    _ => {
                        let unsent: Receipts = rest.iter().map(|delivery| delivery.receipt).collect();
                        self.switch.engine.settle(
                            self.owner(),
                            unsent.ranges().collect(),
                            Settlement::Released,
                        );
                    }
                }
                if let Some(subscription) = tell {
                    self.writer.queue(&Reply::Unsubscribed { subscription, fault: refusal });
                }
            }
        }
        Ok(())
    }

    /// The engine has ended a subscription. Unless that is for good, the client should come back.
    fn lose(&mut self, subscription: u32) -> Result<(), End> {
        let refusal = self.feeds.remove(subscription).and_then(|feed| feed.refusal());
        match refusal.unwrap_or_else(|| Fault::new(Code::Unavailable, "the switch cannot use its store")) {
            fault if fault.code.may_pass() => return Err(End::Unavailable(fault)),
            fault => self.writer.queue(&Reply::Unsubscribed { subscription, fault: Some(fault) }),
        }
        Ok(())
    }

    fn note_unanswered(&mut self, work: usize) {
        self.unanswered_work += work + REQUEST_WORK;
        if self.unanswered_work >= UNANSWERED_WORK {
            let caught_up =
                self.switch.engine.settle_durably(self.owner(), Vec::new(), Settlement::Delivered);
            let work = std::mem::take(&mut self.unanswered_work);
            self.expect(work, caught_up.map(|caught_up| caught_up.map(|_| Answer::Nothing)));
        }
    }

    fn expect(&mut self, work: usize, answer: impl Future<Output = Result<Answer, Fault>> + Send + 'static) {
        let work = work + REQUEST_WORK;
        self.pending_work += work;
        self.pending.push_back(answer.map(move |answer| (work, answer)).boxed());
    }

    fn owner(&self) -> Text {
        self.caller.credential.client.name.clone()
    }
}
