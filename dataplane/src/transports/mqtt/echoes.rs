//! On MQTT 3.1.1 a broker sends our own publishes back, and nothing marks them. So a digest of each is
//! stored before it is sent, and cancels one arrival with the same topic and body.
//!
//! A digest must outlive the acknowledgement of its echo, which the broker may otherwise send again. It
//! must not outlive the chance of an echo, or it would cancel someone else's equal message. A ping
//! settles both: its answer shows that the broker has taken in all that we sent before it.

use std::{collections::VecDeque, time::Duration};

use mqtt_proto::v5::Publish;
use prometheus::IntCounter;
use tokio::time::Instant;
use turnout_wire::Fault;
use twox_hash::XxHash3_64;

use crate::{engine::Engine, switch::Switch};

const MAX_EXPECTED: usize = 8192;
/// How long an echo may lag once the broker has nothing more for us, and while it always has more.
const PATIENCE_WHEN_QUIET: Duration = Duration::from_secs(5);
const PATIENCE_WHEN_BUSY: Duration = Duration::from_secs(120);
/// Echoes share the broker's bounded queue with real messages, so we publish no further ahead of them
/// than this, or, when they do not come, no more than this in `AHEAD_TIME`.
const AHEAD: usize = 256;
const AHEAD_TIME: Duration = Duration::from_secs(1);

fn digest(publish: &Publish) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(publish.topic_name.as_bytes()), &publish.payload)
}

/// What a ping that is under way will prove.
struct Ping {
    sent: Instant,
    acknowledged: usize,
    /// Nothing was waiting for our acknowledgement, and nothing has arrived since.
    is_quiet: bool,
}

pub struct Echoes {
    engine: Engine,
    key: String,
    evicted: IntCounter,
    /// With the time from which each is awaited, oldest first.
    expected: VecDeque<(u64, Instant)>,
    /// Those that have arrived, of which the first `acknowledged` have been acknowledged.
    heard: VecDeque<u64>,
    acknowledged: usize,
    ping: Option<Ping>,
}

impl Echoes {
    pub async fn load(switch: &Switch, key: String) -> Result<Self, Fault> {
        let (_, kept) = switch.stores.local.state_under(key.clone()).await?.pop().unwrap_or_default();
        let now = Instant::now();
        Ok(Self {
            engine: switch.stores.local.clone(),
            key,
            evicted: switch.metrics.evicted("mqtt_echoes"),
            expected: kept.as_chunks().0.iter().map(|bytes| (u64::from_be_bytes(*bytes), now)).collect(),
            heard: VecDeque::new(),
            acknowledged: 0,
            ping: None,
        })
    }

    fn save(&self) -> impl Future<Output = Result<(), Fault>> + use<> {
        let digests = self.heard.iter().chain(self.expected.iter().map(|(digest, _)| digest));
        let bytes: Vec<_> = digests.flat_map(|digest| digest.to_be_bytes()).collect();
        self.engine.set_state(self.key.clone(), (!bytes.is_empty()).then_some(bytes))
    }

    /// Returns once they may be sent.
    pub async fn expect(&mut self, publishes: &[&Publish]) -> Result<(), Fault> {
        if publishes.is_empty() {
            return Ok(());
        }
        let now = Instant::now();
        self.expected.extend(publishes.iter().map(|publish| (digest(publish), now)));
        let excess = self.expected.len().saturating_sub(MAX_EXPECTED);
        self.evicted.inc_by(self.expected.drain(..excess).len() as u64);
        self.save().await
    }

    pub fn are_lagging(&self) -> bool {
        self.expected.iter().nth_back(AHEAD).is_some_and(|(_, since)| since.elapsed() < AHEAD_TIME)
    }

    /// Whether this arrival is one of ours.
    pub fn cancel(&mut self, publish: &Publish) -> bool {
        if self.expected.is_empty() {
            return false;
        }
        let arrived = digest(publish);
        let position = self.expected.iter().position(|(digest, _)| *digest == arrived);
        self.heard
            .extend(position.and_then(|position| self.expected.remove(position)).map(|(digest, _)| digest));
        position.is_some()
    }

    /// The broker had something for us, so an echo may be behind it.
    pub fn note_arrival(&mut self) {
        self.ping.iter_mut().for_each(|ping| ping.is_quiet = false);
    }

    /// We are not taking messages, so no echo can be late.
    pub fn restart_clocks(&mut self) {
        let from = Instant::now().checked_sub(AHEAD_TIME).unwrap_or_else(Instant::now);
        self.expected.iter_mut().for_each(|(_, since)| *since = from.max(*since));
    }

    pub fn note_acknowledged(&mut self, count: usize) {
        self.acknowledged += count;
    }

    pub fn are_expected(&self) -> bool {
        !self.expected.is_empty()
    }

    pub fn are_unconfirmed(&self) -> bool {
        self.acknowledged > 0
    }

    pub fn are_late(&self) -> bool {
        self.expected.front().is_some_and(|(_, since)| since.elapsed() >= PATIENCE_WHEN_QUIET)
    }

    /// For a ping that is sent while no other is unanswered.
    pub fn note_ping(&mut self, is_quiet: bool) {
        self.ping = Some(Ping { sent: Instant::now(), acknowledged: self.acknowledged, is_quiet });
    }

    pub fn note_pong(&mut self) {
        let Some(Ping { sent, acknowledged, is_quiet }) = self.ping.take() else { return };
        let patience = if is_quiet { PATIENCE_WHEN_QUIET } else { PATIENCE_WHEN_BUSY };
        let lapsed = self.expected.partition_point(|(_, since)| sent.duration_since(*since) >= patience);
        self.expected.drain(..lapsed);
        self.heard.drain(..acknowledged);
        self.acknowledged -= acknowledged;
        if lapsed + acknowledged > 0 {
            // If this is lost, they lapse on the next connection.
            drop(self.save());
        }
    }
}
