//! One router's connection, from HELLO_ACCEPT to its end.
//!
//! A Connector can die, or go mute, if its connection is closed under it. So the switch only ever closes
//! its own direction, and reads on until the Connector has closed the other.

use std::{fmt::Display, sync::Arc, time::Duration};

use bytes::Buf;
use futures_util::FutureExt;
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use turnout_client::net::{Connection, FrameWriter, NetError};
use turnout_model::Config;
use turnout_wire::{
    Code, Delivery, Uuid,
    frame::{Frame, FrameType, HEADER_BYTES, Version},
    link::Reply,
};

use super::{
    DELIVERY_ID_BYTES,
    counters::Loss,
    forwarder::{Forwarder, Item, Kind},
    hub::{Greeting, Seat},
    intake::Intake,
    mailbox::Mailbox,
    overflow::Sender,
};
use crate::{
    access::Credential,
    memory::{Output, Reservation, Stalled},
    switch::Switch,
};

/// An idle version 1 Connector takes 5 s to notice that our side is closed.
pub const TIME_TO_CLOSE: Duration = Duration::from_secs(10);
/// A notice is copied for every peer, and the latest DEMANDS stay in memory. Real ones have a few KiB.
const MAX_NOTICE_BYTES: usize = 1 << 20;
/// A router that sends on and reads nothing is cut off here. To stop reading it could deadlock it.
const MAX_UNSENT_ACK_BYTES: usize = 8 << 20;
/// ACKs fill no buffer, so this is what gives the rest of the session its turn.
const MAX_FRAMES_AT_ONCE: usize = 8192;

type Incoming = Result<(Frame, Option<Arc<Reservation>>), NetError>;

pub struct Session {
    switch: Switch,
    seat: Seat,
    credential: Credential,
    config: Arc<Config>,
    connection: Connection,
    output: Output,
    has_acks: bool,
    intake: Intake,
    forwarder: Forwarder,
    /// Gone once no more of it can be settled, or a successor needs it.
    mailbox: Option<Mailbox>,
    turn: Option<OwnedMutexGuard<()>>,
    unsent_ack_bytes: usize,
    is_reading: bool,
    is_writing: bool,
    /// Whether events that are read are still published.
    is_forwarding: bool,
    /// Set once the connection is ending.
    deadline: Option<Instant>,
}

/// Serves an admitted router.
pub async fn run(
    seat: Seat,
    Greeting { demands, config }: Greeting,
    credential: Credential,
    connection: Connection,
    version: Version,
) {
    let turn = seat.router.turn.clone().lock_owned().await;
    let (switch, has_acks) = (seat.hub.switch.clone(), version == Version::Edri2);
    let sender = if has_acks { Sender::Version2 } else { Sender::Version1 };
    let mut session = Session {
        config,
        forwarder: Forwarder::new(seat.hub.clone(), seat.router.clone(), sender),
        mailbox: Some(Mailbox::new(&seat, has_acks, demands)),
        intake: Intake::default(),
        output: Output::new(&switch.engine.unsent),
        turn: Some(turn),
        unsent_ack_bytes: 0,
        is_reading: true,
        is_writing: true,
        is_forwarding: true,
        deadline: None,
        switch,
        seat,
        credential,
        connection,
        has_acks,
    };
    session.exchange().await;
    Box::pin(session.close()).await;
}

async fn deliveries(mailbox: &mut Option<Mailbox>) -> Option<Vec<Delivery>> {
    Some(mailbox.as_mut()?.next().await)
}

async fn write(writer: &mut FrameWriter, output: &mut Output, is_last: bool) -> Result<(), NetError> {
    output.flush(writer).await?;
    if is_last { writer.shutdown().await } else { Ok(()) }
}

async fn reached(deadline: Option<Instant>) -> Option<()> {
    Box::pin(sleep_until(deadline?)).map(Some).await
}

impl Session {
    async fn exchange(&mut self) {
        let (switch, line) = (self.switch.clone(), self.seat.line.clone());
        let mut configs = switch.watch_config();
        // The key or the Routes may have changed since the handshake began.
        configs.mark_changed();
        let (mut stopping, mut replaced) =
            (std::pin::pin!(switch.stopping.cancelled()), std::pin::pin!(line.replaced.cancelled()));
        let mut is_replaced = false;
        while self.is_reading || self.is_writing {
            let Connection { reader, writer } = &mut self.connection;
            let is_open = self.deadline.is_none();
            let is_last = !is_open && (!self.has_acks || self.forwarder.is_empty());
            let may_read = self.is_reading && !self.forwarder.is_full();
            let may_deliver = is_open && Mailbox::has_room(writer);
            let must_write = self.is_writing && (is_last || !writer.is_flushed());
            tokio::select! {
                incoming = self.intake.next(reader, &switch.memory), if may_read => self.gather(Some(incoming)),
                step = self.forwarder.next_step() => self.forwarder.take_steps(step),
                Some(deliveries) = deliveries(&mut self.mailbox), if may_deliver => {
                    if let Some(mailbox) = &mut self.mailbox {
                        mailbox.write(deliveries, &mut self.connection.writer, &mut self.output);
                    }
                }
                written = write(writer, &mut self.output, is_last), if must_write => self.wrote(written, is_last),
                () = line.missed_notice.notified(), if is_open => self.tell_demands(None),
                _ = configs.changed() => self.reconfigure(),
                () = &mut stopping, if is_open => self.end("the switch is stopping"),
                () = &mut replaced, if !is_replaced => {
                    is_replaced = true;
                    self.mailbox = None;
                    self.end("a newer connection has its router id, or the store is out of reach");
                }
                Some(()) = reached(self.deadline) => return,
            }
            if is_replaced {
                self.hand_over();
            }
            self.answer();
        }
    }

    /// Takes every frame that can be read without waiting, so that they share a commit.
    fn gather(&mut self, mut first: Option<Incoming>) {
        let now = Instant::now();
        for _ in 0..MAX_FRAMES_AT_ONCE {
            let may_read = self.is_reading && !self.forwarder.is_full();
            let (intake, reader, memory) =
                (&mut self.intake, &mut self.connection.reader, &self.switch.memory);
            match first.take().or_else(|| may_read.then(|| intake.next(reader, memory).now_or_never())?) {
                None => break,
                Some(Ok((frame, memory))) => self.receive(frame, memory, now),
                Some(Err(error @ (NetError::Closed | NetError::Io(_)))) => self.stop_reading(error),
                Some(Err(error)) => self.reject(error),
            }
        }
        self.intake.rest();
        self.forwarder.publish();
    }

    fn receive(&mut self, frame: Frame, memory: Option<Arc<Reservation>>, read_at: Instant) {
        let Frame { kind, target, payload: mut body } = frame;
        match kind {
            FrameType::Event if self.has_acks && body.len() < DELIVERY_ID_BYTES => {
                self.reject("an EVENT has no delivery id");
            }
            FrameType::Event => {
                let kind = Kind::Event(self.has_acks.then(|| Uuid::from_u128(body.get_u128())));
                let item = Item { kind, body, memory, read_at };
                if self.is_forwarding {
                    self.forwarder.push(target, item);
                } else {
                    self.forwarder.give_up(&item, Loss::Disconnected);
                }
            }
            FrameType::Ack if body.is_empty() => {
                self.mailbox.iter_mut().for_each(|mailbox| mailbox.acknowledged(target));
            }
            // From a sidecar, which takes silence for a dead switch.
            FrameType::Heartbeat if self.is_writing && self.connection.writer.is_flushed() => {
                self.connection.writer.queue(&Reply::Heartbeat);
            }
            FrameType::Heartbeat => {}
            FrameType::Ack => self.reject("an ACK has a payload"),
            FrameType::Demands | FrameType::LastEvents => {
                let limit = self.config.settings.max_message.saturating_sub(DELIVERY_ID_BYTES);
                if body.len() > limit.min(MAX_NOTICE_BYTES) {
                    let (router, bytes) = (self.seat.router.id, body.len());
                    tracing::warn!(%router, bytes, "dropped a {kind:?} frame that is too large to pass on");
                    return self.seat.hub.counters.lose(Loss::TooLarge, 1);
                }
                for (peer, line) in self.seat.audience((kind == FrameType::Demands).then(|| body.clone())) {
                    let (body, memory) = (body.clone(), memory.clone());
                    self.forwarder.push(peer, Item { kind: Kind::Notice(line), body, memory, read_at });
                }
            }
            _ => self.reject(format_args!("a router may not send a {kind:?} frame")),
        }
    }

    /// Passes on what the last step brought: settlements to the engine, and ACKs to the router.
    fn answer(&mut self) {
        self.mailbox.iter_mut().for_each(Mailbox::settle);
        let (acks, writer) = (std::mem::take(&mut self.forwarder.acks), &mut self.connection.writer);
        if self.is_writing {
            acks.iter().for_each(|id| writer.queue_with(FrameType::Ack, *id, |_| {}));
            self.unsent_ack_bytes = (self.unsent_ack_bytes + acks.len() * HEADER_BYTES).min(writer.backlog());
        }
        if self.unsent_ack_bytes > MAX_UNSENT_ACK_BYTES {
            self.end("it sends on and reads nothing");
        }
        if self.forwarder.wants_resend && self.deadline.is_none() {
            self.seat.hub.counters.resends.inc();
            self.end("there is room for the events that it has to resend");
        }
    }

    fn wrote(&mut self, written: Result<(), NetError>, was_last: bool) {
        self.is_writing = written.is_ok() && !was_last;
        match written {
            Ok(()) => self.mailbox.iter_mut().for_each(Mailbox::flushed),
            Err(NetError::Io(error)) if Stalled::caused(&error) => {
                self.switch.metrics.count_stalled(self.seat.line.peer);
                self.mailbox = None;
                self.end(error);
            }
            Err(error) => self.end(error),
        }
    }

    fn reconfigure(&mut self) {
        let old = std::mem::replace(&mut self.config, self.switch.config());
        self.connection.reader.set_limit(self.config.settings.max_message);
        match self.switch.renew(&self.credential) {
            Ok(_) => self.tell_demands(Some(&old)),
            Err(fault) => {
                if self.deadline.is_none() {
                    self.switch.metrics.count_refused_request("edri", fault.code);
                }
                self.is_forwarding = false;
                self.end(fault.message);
            }
        }
    }

    /// Sends the DEMANDS of the routers that this one may send to, except those it could under `old`.
    fn tell_demands(&mut self, old: Option<&Config>) {
        let reaches = |config: &Config, other: &str| config.edri_reaches(&self.seat.router.owner, other);
        let is_news =
            |other: &str| reaches(&self.config, other) && !old.is_some_and(|old| reaches(old, other));
        if let Some(mailbox) = &mut self.mailbox {
            mailbox.tell(self.seat.demands_of(is_news), old.is_none());
        }
    }

    /// Lets the newer connection begin, once all that came on this one is committed.
    fn hand_over(&mut self) {
        if self.turn.is_some() && self.forwarder.is_empty() {
            self.gather(None);
            self.turn.take_if(|_| self.forwarder.is_empty());
        }
    }

    fn reject(&mut self, cause: impl Display) {
        let (router, peer) = (self.seat.router.id, self.seat.line.peer);
        tracing::warn!(%router, %peer, %cause, "an EDRI router broke the protocol");
        self.switch.metrics.count_refused_request("edri", Code::BadRequest);
        self.stop_reading(cause);
    }

    fn stop_reading(&mut self, cause: impl Display) {
        // What is not yet written may find nobody there, so it goes back to the mailbox.
        (self.is_reading, self.intake, self.mailbox) = (false, Intake::default(), None);
        self.end(cause);
    }

    fn end(&mut self, cause: impl Display) {
        if self.deadline.is_some() {
            return;
        }
        tracing::info!(router = %self.seat.router.id, peer = %self.seat.line.peer, %cause, "router leaving");
        self.deadline = Some(Instant::now() + TIME_TO_CLOSE);
        self.seat.leave();
        // Version 2 sends the rest again. Version 1 cannot, so what it sends until it notices is routed.
        if self.has_acks {
            (self.is_forwarding, self.forwarder.sender) = (false, Sender::Leaving);
        }
    }

    async fn close(self) {
        let Self { switch, seat, mut connection, mut forwarder, mailbox, intake, turn, deadline, .. } = self;
        drop((mailbox, intake));
        let deadline = deadline.unwrap_or_else(Instant::now);
        let close = async move { timeout_at(deadline, connection.close()).await };
        // The last events of a version 1 router may still wait for room, unless that holds somebody up.
        let finish = async move {
            let commit = async {
                while !forwarder.is_empty() {
                    let step = forwarder.next_step().await;
                    forwarder.take_steps(step);
                }
            };
            let awaited = async {
                switch.stopping.run_until_cancelled(seat.line.replaced.cancelled()).await;
                sleep(TIME_TO_CLOSE / 2).await;
            };
            tokio::select! {
                () = commit => {}
                () = awaited => {}
            }
            drop(turn);
        };
        let (_closed, ()) = tokio::join!(close, finish);
    }
}
