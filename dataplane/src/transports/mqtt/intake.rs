//! What the broker sends, from its arrival to the commit that lets us acknowledge it.
//!
//! While the store is full we must go on reading, since PUBACKs come on the same connection and they
//! are what drains the store. So past the bound, messages are left unacknowledged with the broker,
//! which sends them again on the next connection.

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use mqtt_proto::Pid;
use tokio::time::Instant;
use turnout_wire::{Address, Message};

use crate::{
    engine::Engine,
    transports::{Runs, add_to_runs},
};

/// For the batch that waits; another may be committing.
const MAX_BATCH_BYTES: usize = 4 << 20;
const ARRIVAL_OVERHEAD_BYTES: usize = 512;
const STALLED_AFTER: Duration = Duration::from_secs(3);

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one, and none is stored")]
pub enum Arrival {
    Message(Address, Message),
    Echo,
    /// Retained or refused: it only needs its acknowledgement, in its turn.
    Skipped,
}

/// What may be acknowledged once a batch is on disk.
#[derive(Default)]
pub struct Committed {
    /// In the order of arrival, as MQTT requires.
    pub pids: Vec<Pid>,
    pub echoes: usize,
}

#[derive(Default)]
struct Batch {
    runs: Runs,
    /// Which of the messages in `runs` are QoS 0, so that nobody else holds them.
    only_copies: Vec<bool>,
    committed: Committed,
    bytes: usize,
}

pub struct Intake {
    engine: Engine,
    waiting: Batch,
    committing: Option<(Instant, BoxFuture<'static, Committed>)>,
    /// After one message was left with the broker, all later ones are too, to keep their order.
    is_closed: bool,
}

impl Intake {
    pub fn new(engine: Engine) -> Self {
        Self { engine, waiting: Batch::default(), committing: None, is_closed: false }
    }

    pub fn is_idle(&self) -> bool {
        self.committing.is_none() && self.waiting.bytes == 0
    }

    pub fn is_full(&self) -> bool {
        self.waiting.bytes >= MAX_BATCH_BYTES
    }

    pub fn is_stalled(&self) -> bool {
        self.committing.as_ref().is_some_and(|(since, _)| since.elapsed() >= STALLED_AFTER)
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// From now on, all that the broker would send again is left with it.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// Whether the next arrival can be pushed. `pid` is `None` at QoS 0.
    pub fn admits(&mut self, pid: Option<Pid>) -> bool {
        let has_room = !(self.is_full() && self.is_stalled());
        self.is_closed |= !has_room && pid.is_some();
        if pid.is_some() { !self.is_closed } else { has_room }
    }

    pub fn push(&mut self, pid: Option<Pid>, arrival: Arrival) {
        let batch = &mut self.waiting;
        batch.committed.pids.extend(pid);
        batch.bytes += ARRIVAL_OVERHEAD_BYTES;
        match arrival {
            Arrival::Message(source, message) => {
                batch.bytes += message.size() + message.metadata_size();
                batch.only_copies.push(pid.is_none());
                add_to_runs(&mut batch.runs, source, message);
            }
            Arrival::Echo => batch.committed.echoes += 1,
            Arrival::Skipped => {}
        }
    }

    /// Commits all that waits, or waits for ever if nothing does. It is cancel-safe.
    pub async fn commit(&mut self) -> Committed {
        if self.committing.is_none() && self.waiting.bytes > 0 {
            let Batch { runs, committed, .. } = std::mem::take(&mut self.waiting);
            let engine = self.engine.clone();
            let storing = async move {
                engine.publish_patiently(runs).await;
                committed
            };
            self.committing = Some((Instant::now(), storing.boxed()));
        }
        let Some((_, committing)) = &mut self.committing else { return std::future::pending().await };
        let committed = committing.await;
        self.committing = None;
        committed
    }

    /// When the connection is gone: stores what the broker will not send again.
    pub async fn salvage(mut self) {
        let mut only_copies = self.waiting.only_copies.into_iter();
        self.waiting.runs.retain_mut(|(_, run)| {
            run.retain(|_| only_copies.next() == Some(true));
            !run.is_empty()
        });
        let _ = tokio::time::timeout(STALLED_AFTER, self.engine.publish_patiently(self.waiting.runs)).await;
    }
}
