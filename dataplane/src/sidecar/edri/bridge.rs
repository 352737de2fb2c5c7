//! One Connector's connection, joined to its uplink.
//!
//! A Connector can die, or go mute, if its connection is closed under it. So the bridge only ever closes
//! its own direction, and reads on until the Connector has closed the other.

use std::{collections::VecDeque, fmt::Display, time::Duration};

use bytes::{Buf, BufMut};
use foldhash::HashSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use turnout_client::net::{Connection, FrameWriter, NetError};
use turnout_wire::{
    Uuid,
    frame::{Frame, FrameType},
};

use super::{
    backlog::{Backlog, Due},
    uplink::{Line, Step, Uplink, with_those_waiting},
};
use crate::{
    edri::{DELIVERY_ID_BYTES, TIME_TO_CLOSE},
    switch::Switch,
};

/// More is put on a connection only while less than this waits for its socket.
const MAX_OUTPUT_BYTES: usize = 256 * 1024;
/// Several times what the switch has under way to one router, which is what it could deliver twice.
const REMEMBERED_IDS: usize = 16 * 1024;

/// The latest delivery ids, since a version 1 Connector drops no duplicates itself.
#[derive(Default)]
struct Seen(HashSet<Uuid>, VecDeque<Uuid>);

impl Seen {
    fn is_new(&mut self, id: Uuid) -> bool {
        let is_new = self.0.insert(id);
        self.1.extend(is_new.then_some(id));
        if self.1.len() > REMEMBERED_IDS {
            self.1.pop_front().map(|oldest| self.0.remove(&oldest));
        }
        is_new
    }
}

pub struct Bridge<'a> {
    router: Uuid,
    connector: Connection,
    uplink: Uplink,
    backlog: &'a mut Backlog,
    seen: Seen,
    /// For version 1: deliveries to acknowledge once they have reached the Connector's socket.
    written: Vec<Uuid>,
    is_reading: bool,
    is_writing: bool,
    /// Since when the Connector's connection is ending.
    ending: Option<Instant>,
}

async fn write(writer: &mut FrameWriter, is_last: bool) -> Result<(), NetError> {
    if is_last { writer.shutdown().await } else { writer.flush().await }
}

impl<'a> Bridge<'a> {
    pub fn new(router: Uuid, connector: Connection, uplink: Uplink, backlog: &'a mut Backlog) -> Self {
        let (seen, written) = Default::default();
        Self {
            router,
            connector,
            uplink,
            backlog,
            seen,
            written,
            is_reading: true,
            is_writing: true,
            ending: None,
        }
    }

    /// Once the Connector has left, its last events have `patience` to reach the switch.
    pub async fn run(mut self, front: &Switch, replaced: &CancellationToken, patience: Duration) {
        let mut is_replaced = false;
        loop {
            self.send_up();
            let is_gone = !self.is_reading && !self.is_writing;
            if is_gone && (is_replaced || self.backlog.is_empty()) {
                break;
            }
            let deadline = self
                .ending
                .and_then(|since| since.checked_add(if is_gone { patience } else { TIME_TO_CLOSE }));
            let (Connection { reader, writer }, is_ending) = (&mut self.connector, self.ending.is_some());
            let may_read_uplink = is_ending || writer.backlog() < MAX_OUTPUT_BYTES;
            tokio::select! {
                frame = reader.frame(), if self.is_reading && !self.backlog.is_full() => self.read(frame),
                step = self.uplink.step(may_read_uplink) => match step {
                    Step::Frames(frames) => frames.into_iter().for_each(|frame| self.pass_down(frame)),
                    Step::Lost => self.backlog.rewind(),
                    Step::Other => {}
                },
                written = write(writer, is_ending), if self.is_writing && (is_ending || !writer.is_flushed()) => {
                    self.is_writing = written.is_ok() && !is_ending;
                    written.unwrap_or_else(|error| self.end(error));
                }
                () = front.stopping.cancelled(), if !is_ending => self.end("the sidecar is stopping"),
                () = replaced.cancelled(), if !is_replaced => {
                    is_replaced = true;
                    self.end("a newer connection has its router id");
                }
                Some(()) = async { sleep_until(deadline?).await; Some(()) } => {
                    if is_gone {
                        break;
                    }
                    (self.is_reading, self.is_writing) = (false, false);
                }
            }
        }
        self.uplink.close().await;
    }

    fn read(&mut self, first: Result<Frame, NetError>) {
        let (frames, error) = match first {
            Ok(first) => with_those_waiting(first, &mut self.connector),
            Err(error) => (Vec::new(), Some(error)),
        };
        let broken = frames.into_iter().try_for_each(|frame| self.take(frame)).err();
        if let Some(cause) = broken.map(str::to_owned).or(error.map(|error| error.to_string())) {
            self.is_reading = false;
            self.end(cause);
        }
    }

    fn take(&mut self, Frame { kind, target, payload: mut body }: Frame) -> Result<(), &'static str> {
        match kind {
            FrameType::Event if !self.backlog.can_resend => {
                self.backlog.push(Uuid::from_u128(rand::random()), target, body)
            }
            FrameType::Event if body.len() < DELIVERY_ID_BYTES => return Err("an EVENT has no delivery id"),
            FrameType::Event => self.backlog.push(Uuid::from_u128(body.get_u128()), target, body),
            FrameType::Demands => self.backlog.set_demands(body),
            FrameType::LastEvents => self.backlog.set_last_events(body),
            // Without an uplink the delivery comes again, and is acknowledged again.
            FrameType::Ack if body.is_empty() => {
                let has_room = |line: &&mut Line| {
                    line.connection.writer.backlog() < line.max_message + 8 * MAX_OUTPUT_BYTES
                };
                if let Some(line) = self.uplink.line().filter(has_room) {
                    line.connection.writer.queue_with(FrameType::Ack, target, |_| {});
                }
            }
            _ => return Err("it sent a frame that a router may not send"),
        }
        Ok(())
    }

    fn pass_down(&mut self, Frame { kind, target, mut payload }: Frame) {
        match kind {
            FrameType::Ack => self.acknowledge(target),
            // What is not passed on is not acknowledged, and stays in the mailbox.
            FrameType::Event if self.ending.is_none() && payload.len() >= DELIVERY_ID_BYTES => {
                if !self.backlog.can_resend {
                    let id = Uuid::from_u128(payload.get_u128());
                    self.written.push(id);
                    if !self.seen.is_new(id) {
                        return;
                    }
                }
                self.connector
                    .writer
                    .queue_with(FrameType::Event, Uuid::nil(), |out| out.put_slice(&payload));
            }
            _ => {}
        }
    }

    fn acknowledge(&mut self, id: Uuid) {
        self.backlog.acknowledge(id);
        if self.backlog.can_resend && self.ending.is_none() {
            self.connector.writer.queue_with(FrameType::Ack, id, |_| {});
        }
    }

    /// Queues for the switch all that is due, as far as there is room.
    fn send_up(&mut self) {
        let (now, mut too_large) = (Instant::now(), Vec::new());
        if let Some(line) = self.uplink.line() {
            let writer = &mut line.connection.writer;
            if self.connector.writer.is_flushed() {
                self.written.drain(..).for_each(|id| writer.queue_with(FrameType::Ack, id, |_| {}));
            }
            while writer.backlog() < MAX_OUTPUT_BYTES
                && let Some(due) = self.backlog.next_due(now)
            {
                let (kind, target, id, body) = match due {
                    Due::Demands(body) => (FrameType::Demands, Uuid::nil(), None, body),
                    Due::LastEvents(body) => (FrameType::LastEvents, Uuid::nil(), None, body),
                    Due::Event { id, target, body } => (FrameType::Event, target, Some(id), body),
                };
                // The switch would end the connection, and get the same frame on the next.
                if body.len() + DELIVERY_ID_BYTES > line.max_message {
                    tracing::warn!(router = %self.router, bytes = body.len(), "dropped a frame that is over the switch's maxMessage");
                    self.backlog.counters.lost.inc();
                    too_large.extend(id);
                    continue;
                }
                writer.queue_with(kind, target, |out| {
                    id.inspect(|id| out.put_slice(id.as_bytes()));
                    out.put_slice(&body);
                });
            }
        }
        too_large.into_iter().for_each(|id| self.acknowledge(id));
        let has_uplink = self.uplink.line().is_some();
        self.backlog.make_room(has_uplink, now);
        if self.backlog.needs_resend && has_uplink && self.ending.is_none() {
            self.backlog.counters.resends.inc();
            self.end("it has to resend more than the sidecar could hold");
        }
    }

    fn end(&mut self, cause: impl Display) {
        if self.ending.is_none() {
            tracing::info!(router = %self.router, %cause, "router leaving");
            self.ending = Some(Instant::now());
        }
    }
}
