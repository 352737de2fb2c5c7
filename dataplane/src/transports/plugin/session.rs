//! One connection of a plugin, from its hello until all that it wrote has been read.

use std::{fmt::Display, io, net::Shutdown, ops::ControlFlow, os::fd::AsFd, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt};
use tokio::{
    io::AsyncWriteExt,
    net::{UnixStream, unix::OwnedWriteHalf},
    sync::watch,
    time::{Instant, timeout},
};
use turnout_wire::{
    Code,
    plugin::{Capabilities, Frame, HelloAck, VERSION},
};

use super::{
    Host,
    frames::{self, Arrival, Frames, ReadError},
    inbox::Received,
    outbox::{Outbox, until},
    translate,
};

/// Of one plugin. One more closes the oldest.
pub(super) const MAX_SESSIONS: usize = 4;
const HELLO_TIME: Duration = Duration::from_secs(10);
/// When stopping: for the results of what was sent, and then for the plugin to obey `shutdown`.
const RESULTS_TIME: Duration = Duration::from_secs(4);
const GOODBYE_TIME: Duration = Duration::from_secs(4);

pub(super) async fn run(host: Arc<Host>, stream: UnixStream) {
    // Tokio can shut down only the writing side.
    let socket = match stream.as_fd().try_clone_to_owned() {
        Ok(socket) => std::os::unix::net::UnixStream::from(socket),
        Err(error) => return tracing::warn!(%error, "cannot serve a connection"),
    };
    let (reader, mut writer) = stream.into_split();
    let mut frames = frames::from(host.switch.clone(), reader);
    match host.stop.run_until_cancelled(hello(&host, &mut frames)).await.transpose().map(Option::flatten) {
        Ok(Some(capabilities)) => Session::new(host, frames, writer, capabilities).serve(socket).await,
        Ok(None) => {}
        Err(refusal) => refusal.report(&host, &mut writer).await,
    }
}

enum Refusal {
    /// The plugin is told, in RelayFabric's words.
    Told(&'static str),
    Silent(String),
}

impl Refusal {
    async fn report(self, host: &Host, writer: &mut OwnedWriteHalf) {
        host.count_refusal(Code::BadRequest);
        let cause = match &self {
            Self::Told(cause) => *cause,
            Self::Silent(cause) => cause,
        };
        tracing::warn!(cause, "refused a plugin's connection");
        if let Self::Told(error) = self
            && let Ok(frame) = hello_ack(Some(error)).encode()
        {
            let _ = writer.write_all(&frame).await;
        }
    }
}

fn hello_ack(error: Option<&str>) -> Frame {
    Frame::HelloAck(HelloAck { protocol_version: VERSION, error: error.map(Into::into) })
}

/// Nothing if the peer leaves without a word.
async fn hello(host: &Host, frames: &mut Frames) -> Result<Option<Capabilities>, Refusal> {
    let silent = |cause: &dyn Display| Refusal::Silent(cause.to_string());
    let patience = HELLO_TIME.min(host.spec.timeout.0);
    let first = timeout(patience, frames.next()).await;
    let first = first.map_err(|_| silent(&format_args!("no hello within {patience:?}")))?;
    let Some(first) = first.transpose().map_err(|error| silent(&error))? else { return Ok(None) };
    match first.frame.map_err(|error| silent(&error))? {
        Frame::Hello(hello) if hello.plugin != host.plugin.name => {
            Err(Refusal::Told("plugin name does not match socket"))
        }
        Frame::Hello(hello) if hello.protocol_version != VERSION => {
            Err(Refusal::Told("unsupported protocol version"))
        }
        Frame::Hello(hello) => Ok(Some(hello.capabilities)),
        _ => Err(silent(&"the first frame is not hello")),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open,
    AwaitingResults(Instant),
    AwaitingGoodbye(Instant),
}

enum End {
    /// By the plugin.
    Closed,
    /// By us, for this fault of the plugin's.
    Dropped(String),
    /// By us, through no fault of its own.
    Dismissed,
}

struct Session {
    host: Arc<Host>,
    number: i64,
    sessions: watch::Receiver<Vec<i64>>,
    frames: Frames,
    outbox: Outbox,
    phase: Phase,
    /// A message that the inbox has no room for. No more is read until it has.
    held: Option<Received>,
    last_heard: Instant,
    last_pinged: Instant,
    has_warned: bool,
}

impl Session {
    fn new(host: Arc<Host>, frames: Frames, writer: OwnedWriteHalf, capabilities: Capabilities) -> Self {
        let (number, now) = (host.switch.plugins.number(), Instant::now());
        let mut outbox = Outbox::new(host.clone(), writer, translate::capabilities(&capabilities));
        outbox.queue(&hello_ack(None));
        let mut sessions = host.plugin.join(number, capabilities);
        sessions.mark_changed();
        Self {
            host,
            number,
            sessions,
            frames,
            outbox,
            phase: Phase::Open,
            held: None,
            last_heard: now,
            last_pinged: now,
            has_warned: false,
        }
    }

    async fn serve(mut self, socket: std::os::unix::net::UnixStream) {
        let end = loop {
            if let ControlFlow::Break(end) = self.step().await {
                break end;
            }
            self.outbox.report();
        };
        // From here a write fails for the plugin, rather than seem to succeed and never be read.
        let _: io::Result<()> = socket.shutdown(Shutdown::Both);
        let fault = match &end {
            _ if self.host.stop.is_cancelled() => None,
            End::Closed => Some("the plugin closed its connection"),
            End::Dropped(cause) => Some(cause.as_str()),
            End::Dismissed => None,
        };
        self.host.plugin.leave(self.number, fault);
        if matches!(end, End::Dropped(_)) && !self.host.plugin.is_connected() {
            self.host.given_up.send_replace(());
        }
        self.outbox.take_no_more().await;
        self.read_the_rest().await;
        self.outbox.close(fault);
    }

    async fn step(&mut self) -> ControlFlow<End> {
        let (host, is_reading) = (&*self.host, self.held.is_none());
        let pings = host.spec.ping && is_reading && self.phase == Phase::Open;
        // With the default timeout these are RelayFabric's 20 s and 90 s.
        let (ping_every, longest_silence) = (host.spec.timeout.0 / 3, host.spec.timeout.0 * 3 / 2);
        let phase_ends = match self.phase {
            Phase::Open => None,
            Phase::AwaitingResults(_) if self.outbox.is_answered() => Some(Instant::now()),
            Phase::AwaitingResults(deadline) | Phase::AwaitingGoodbye(deadline) => Some(deadline),
        };
        tokio::select! {
            arrival = self.frames.next(), if is_reading => return self.hear_all(arrival),
            room = host.inbox.room(self.held.as_ref().map_or(0, |held| held.bytes)), if !is_reading => {
                host.inbox.put(self.held.take().expect("it is why we are not reading"), room);
                self.last_heard = Instant::now();
                self.outbox.reading_resumed();
            }
            progress = self.outbox.progress(is_reading) => if self.outbox.advance(progress).await.is_err() {
                return ControlFlow::Break(End::Closed);
            },
            _ = self.sessions.changed(), if self.phase == Phase::Open => return self.take_place().await,
            () = until(Some(self.last_pinged + ping_every)), if pings && self.outbox.is_written() => {
                self.outbox.queue(&Frame::Ping);
                self.last_pinged = Instant::now();
            }
            () = until(Some(self.last_heard + longest_silence)), if pings => {
                let cause = format!("the plugin has been silent for {longest_silence:?}");
                return ControlFlow::Break(End::Dropped(cause));
            }
            () = host.stop.cancelled(), if self.phase == Phase::Open => {
                self.outbox.take_no_more().await;
                self.phase = Phase::AwaitingResults(Instant::now() + RESULTS_TIME);
            }
            () = until(phase_ends) => {
                let Phase::AwaitingResults(_) = self.phase else { return ControlFlow::Break(End::Dismissed) };
                self.outbox.queue(&Frame::Shutdown);
                self.phase = Phase::AwaitingGoodbye(Instant::now() + GOODBYE_TIME);
            }
        }
        ControlFlow::Continue(())
    }

    /// The newest session gets the sends. An older one is still heard, and is the newest again if it lasts.
    async fn take_place(&mut self) -> ControlFlow<End> {
        let newer = self.sessions.borrow_and_update().iter().rev().position(|open| *open == self.number);
        match newer {
            Some(0) => self.outbox.take_deliveries(),
            Some(1..MAX_SESSIONS) => self.outbox.take_no_more().await,
            _ => return ControlFlow::Break(End::Dismissed),
        }
        ControlFlow::Continue(())
    }

    /// With those that have come with it. Tokio's budget for a task ends a long row of them.
    fn hear_all(&mut self, first: Option<Result<Arrival, ReadError>>) -> ControlFlow<End> {
        let mut next = Some(first);
        while let Some(arrival) = next {
            match arrival {
                Some(Ok(arrival)) => self.hear(arrival),
                Some(Err(error)) => return ControlFlow::Break(self.unreadable(&error)),
                None => return ControlFlow::Break(End::Closed),
            }
            next = self.held.is_none().then(|| self.frames.next().now_or_never()).flatten();
        }
        ControlFlow::Continue(())
    }

    fn hear(&mut self, Arrival { frame, bytes, memory }: Arrival) {
        self.last_heard = Instant::now();
        match frame {
            Ok(Frame::Inbound(inbound)) => match translate::inbound(&self.host.plugin.name, inbound) {
                Ok((source, message)) => self.keep(Received { source, message, bytes, memory }),
                Err(error) => self.skip(&error),
            },
            Ok(Frame::DeliveryResult(result)) => self.outbox.hear(result),
            Ok(Frame::Gauges(reported)) => self.host.plugin.set_gauges(&reported.gauges),
            Ok(_) => {}
            Err(error) => self.skip(&error),
        }
    }

    fn keep(&mut self, received: Received) {
        match self.host.inbox.room_now(received.bytes) {
            Some(room) => self.host.inbox.put(received, room),
            None => {
                self.host.plugin.count(|counts| &mut counts.pauses);
                self.held = Some(received);
            }
        }
    }

    /// Closing the connection, as RelayFabric does, would lose the good frames behind the bad one.
    fn skip(&mut self, error: &dyn Display) {
        self.host.count_refusal(Code::BadRequest);
        if std::mem::replace(&mut self.has_warned, true) {
            tracing::debug!(%error, "skipped a plugin's frame");
        } else {
            tracing::warn!(%error, "skipped a plugin's frame");
        }
    }

    fn unreadable(&self, error: &ReadError) -> End {
        self.host.count_refusal(match error {
            ReadError::TooLarge(_) => Code::PayloadTooLarge,
            ReadError::TooSlow(_) => Code::BadRequest,
        });
        End::Dropped(error.to_string())
    }

    /// The plugin believes that all it wrote has arrived.
    async fn read_the_rest(&mut self) {
        loop {
            if let Some(held) = self.held.take() {
                let room = self.host.inbox.room(held.bytes).await;
                self.host.inbox.put(held, room);
            }
            let Some(Ok(arrival)) = self.frames.next().await else { return };
            self.hear(arrival);
            self.outbox.report();
        }
    }
}
