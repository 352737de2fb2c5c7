//! One router's connection to the switch's link port, dialled again whenever it ends.

use std::{fmt::Display, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use turnout_client::{
    Error, Options,
    net::{Connection, Heartbeat, NetError},
};
use turnout_wire::{
    Uuid,
    frame::{Frame, FrameType},
    link::{Peer, Request, Welcome},
};

use crate::transports::presence::Backoff;

const GOODBYE_TIME: Duration = Duration::from_secs(1);
/// EDRI applications time their requests, so a switch that is back should be found soon.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Line {
    pub connection: Connection,
    pub max_message: usize,
    heartbeat: Heartbeat,
    since: Instant,
}

enum State {
    Dialling(BoxFuture<'static, Result<(Connection, Welcome), Error>>),
    Up(Box<Line>),
}

pub enum Step {
    Frames(Vec<Frame>),
    /// What was sent on it may not have arrived.
    Lost,
    Other,
}

pub struct Uplink {
    router: Uuid,
    options: watch::Receiver<Options>,
    state: State,
    backoff: Backoff,
    last_cause: String,
}

fn dial(router: Uuid, mut options: watch::Receiver<Options>, before: impl Future + Send + 'static) -> State {
    State::Dialling(Box::pin(async move {
        before.await;
        let options = Options { peer: Peer::Router, ..options.borrow_and_update().clone() };
        options.open(router).await
    }))
}

/// The first frame, and those that are there already. With the error, if reading them met one.
pub fn with_those_waiting(first: Frame, connection: &mut Connection) -> (Vec<Frame>, Option<NetError>) {
    const AT_ONCE_BYTES: usize = 64 * 1024;
    let (mut bytes, mut frames) = (first.payload.len(), vec![first]);
    while bytes < AT_ONCE_BYTES {
        match connection.reader.frame().now_or_never() {
            Some(Ok(frame)) => {
                bytes += frame.payload.len() + size_of::<Frame>();
                frames.push(frame);
            }
            Some(Err(error)) => return (frames, Some(error)),
            None => break,
        }
    }
    (frames, None)
}

impl Uplink {
    pub fn new(router: Uuid, options: watch::Receiver<Options>) -> Self {
        let state = dial(router, options.clone(), async {});
        Self { router, options, state, backoff: Backoff::default(), last_cause: String::new() }
    }

    pub fn line(&mut self) -> Option<&mut Line> {
        if let State::Up(line) = &mut self.state { Some(line) } else { None }
    }

    /// It can be cancelled.
    pub async fn step(&mut self, may_read: bool) -> Step {
        let line = match &mut self.state {
            State::Up(line) => line,
            State::Dialling(dialling) => {
                match dialling.await {
                    Ok((connection, welcome)) => self.connect(connection, welcome),
                    Err(error) => self.redial(error),
                }
                return Step::Other;
            }
        };
        let Connection { reader, writer } = &mut line.connection;
        let step = tokio::select! {
            frame = reader.frame(), if may_read => frame.and_then(|frame| {
                let (mut frames, error) = with_those_waiting(frame, &mut line.connection);
                frames.retain(|frame| frame.kind != FrameType::Heartbeat);
                // The end of input is found again by the next read, after these are handled.
                error.filter(|error| !matches!(error, NetError::Closed)).map_or(Ok(Step::Frames(frames)), Err)
            }),
            flushed = writer.flush(), if !writer.is_flushed() => flushed.map(|()| Step::Other),
            () = line.heartbeat.tick() => {
                if writer.is_flushed() {
                    writer.queue(&Request::Heartbeat);
                }
                // Unread, the switch cannot show that it is alive.
                if may_read { line.heartbeat.check(reader.bytes_read()) } else { Ok(()) }.map(|()| Step::Other)
            }
            Ok(()) = self.options.changed() => {
                let old = std::mem::replace(&mut self.state, State::Dialling(Box::pin(std::future::pending())));
                self.state = dial(self.router, self.options.clone(), hang_up(old));
                return Step::Lost;
            }
        };
        step.unwrap_or_else(|error| {
            self.redial(error);
            Step::Lost
        })
    }

    pub async fn close(self) {
        hang_up(self.state).await;
    }

    fn connect(&mut self, connection: Connection, welcome: Welcome) {
        let (heartbeat, since) = (Heartbeat::new(welcome.heartbeat), Instant::now());
        self.state =
            State::Up(Box::new(Line { connection, max_message: welcome.max_message, heartbeat, since }));
        self.last_cause.clear();
        tracing::info!(router = %self.router, "router carried to the switch");
    }

    fn redial(&mut self, cause: impl Display) {
        if self.line().is_some_and(|line| line.since.elapsed() >= LONGEST_PAUSE) {
            self.backoff = Backoff::default();
        }
        let cause = cause.to_string();
        if cause != self.last_cause {
            tracing::warn!(router = %self.router, cause, "a router's events wait for the switch");
            self.last_cause = cause;
        }
        self.state =
            dial(self.router, self.options.clone(), sleep(self.backoff.next_wait().min(LONGEST_PAUSE)));
    }
}

/// Lets the last ACKs leave.
async fn hang_up(state: State) {
    if let State::Up(mut line) = state {
        timeout(GOODBYE_TIME, line.connection.close()).await.ok();
    }
}
