//! Prometheus metrics. No label takes its value from a client.
//!
//! Counters live here. What describes the queue or a Route is made afresh at each `scrape`, so the
//! series of a deleted Route go away.

mod family;
mod scrape;

pub use family::Family;
use prometheus::{Histogram, IntCounter, IntCounterVec, IntGauge, IntGaugeVec};
pub use scrape::{encode, gather, render};
use turnout_model::Changes;
use turnout_wire::Code;

pub struct Metrics {
    /// For an interface to add metrics of its own to, once.
    pub family: Family,
    pub ingress: IntCounter,
    pub egress: IntCounter,
    pub duplicates: IntCounter,
    pub retries: IntCounter,
    pub stale_receipts: IntCounter,
    pub replayed: IntCounter,
    pub budget_deferred: IntCounter,
    pub attachments_removed: IntCounter,
    pub mailbox_expired: IntCounter,
    pub evicted_keys: IntCounter,
    pub reload_failures: IntCounter,
    pub store_failures: IntCounter,
    pub store_damage: IntCounter,
    pub store_up: IntGauge,
    pub replicas: IntGauge,
    pub connections: IntGaugeVec,
    pub transport_up: IntGaugeVec,
    pub link_messages: IntCounterVec,
    pub link_paused: IntGaugeVec,
    pub commit_latency: Histogram,
    pub delivery_latency: Histogram,
    unrouted: IntCounter,
    rate_limited: IntCounter,
    policy_denials: IntCounter,
    queue_rejected: IntCounter,
    pub expired: IntCounter,
    pub retries_exhausted: IntCounter,
    pub truncated: IntCounter,
    demoted: IntCounter,
    refused_messages: IntCounterVec,
    refused_requests: IntCounterVec,
    dead_letters: IntCounterVec,
    evictions: IntCounterVec,
}

const DEAD_LETTER_REASONS: [Code; 11] = [
    Code::QueueFull,
    Code::PayloadTooLarge,
    Code::PolicyDenied,
    Code::UnsupportedCapability,
    Code::ExpressionError,
    Code::HopLimit,
    Code::RetryExhausted,
    Code::DestinationRefused,
    Code::TtlExpired,
    Code::RouteConfigMissing,
    Code::MessageDamaged,
];
const REFUSAL_REASONS: [Code; 5] =
    [Code::NoRoute, Code::RateLimited, Code::QueueFull, Code::StoreFull, Code::PayloadTooLarge];

/// Starts each series at zero, or `increase` would miss its first step.
fn from_zero<'a>(counters: IntCounterVec, values: impl IntoIterator<Item = &'a str>) -> IntCounterVec {
    values.into_iter().for_each(|value| drop(counters.with_label_values(&[value])));
    counters
}

impl Metrics {
    pub fn new() -> Self {
        let new = Family::new();
        let replicas = new.gauge("replicas", "Running switches that share the store, this one included");
        replicas.set(1);
        let evictions = from_zero(
            new.counters("evictions_total", "Entries given up because their bound was reached", &["what"]),
            ["dead_letters", "producer_answers", "sender_windows", "stalled_receivers"],
        );
        Self {
            ingress: new.counter("messages_ingress_total", "Messages published, before any check"),
            egress: new.counter("messages_egress_total", "Deliveries that their destination confirmed"),
            unrouted: new.counter("messages_dropped_total", "Messages that no Route took"),
            duplicates: new.counter("duplicate_messages_total", "Messages that had been accepted before"),
            rate_limited: new.counter("ratelimited_total", "Messages refused by a sender limit"),
            policy_denials: new.counter("policy_denials_total", "Deliveries that a Policy denied"),
            queue_rejected: new
                .counter("queue_rejected_total", "Messages and deliveries refused by a queueMax"),
            budget_deferred: new
                .counter("budget_deferred_total", "Times that a transport's budget held a delivery back"),
            demoted: new
                .counter("transport_demoted_total", "Images and videos that a transport class removed"),
            truncated: new.counter("truncated_total", "Bodies that rendering shortened"),
            attachments_removed: new
                .counter("attachments_removed_total", "Attachments removed from a message"),
            stale_receipts: new.counter(
                "stale_receipts_total",
                "Receipts that settled nothing: used, ended or another client's",
            ),
            retries: new.counter("retries_total", "Failed attempts that will be tried again"),
            retries_exhausted: new.counter("retries_exhausted_total", "Deliveries whose last attempt failed"),
            expired: new.counter("expired_total", "Deliveries whose TTL ran out"),
            mailbox_expired: new
                .counter("mailbox_expired_total", "EDRI events dropped because their router never came back"),
            replayed: new.counter("replayed_total", "Dead letters queued again"),
            reload_failures: new
                .counter("config_reload_failures_total", "Config changes that were not applied"),
            store_failures: new
                .counter("store_failures_total", "Times that the store failed and was reopened"),
            store_damage: new
                .counter("store_damage_total", "Damaged messages found, and salvages of a damaged store"),
            store_up: new.gauge("store_up", "1 while the store is open"),
            replicas,
            connections: new.gauges("connections", "Open connections", &["interface"]),
            transport_up: new.gauges(
                "transport_up",
                "1 while a transport's far end is there",
                &["transport"],
            ),
            link_messages: new.counters(
                "link_messages_total",
                "Messages offered across a link, by what the receiving switch said",
                &["transport", "direction", "outcome"],
            ),
            link_paused: new.gauges(
                "link_paused_endpoints",
                "Endpoints of a link that wait for room, or for permission",
                &["transport", "direction"],
            ),
            refused_messages: from_zero(
                new.counters("messages_refused_total", "Messages refused with nothing stored", &["reason"]),
                REFUSAL_REASONS.map(Code::as_str),
            ),
            refused_requests: new.counters(
                "requests_refused_total",
                "Connections, frames and requests refused before they reached the queue",
                &["interface", "reason"],
            ),
            dead_letters: from_zero(
                new.counters("dead_letters_total", "Deliveries that ended without arriving", &["reason"]),
                DEAD_LETTER_REASONS.map(Code::as_str),
            ),
            commit_latency: new.histogram(
                "commit_duration_seconds",
                "Time to write and fsync one commit",
                &[0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0],
            ),
            delivery_latency: new.histogram(
                "delivery_latency_seconds",
                "Time from queueing to the destination's confirmation",
                &[
                    0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, 120.0, 600.0, 3600.0,
                    21600.0,
                ],
            ),
            evicted_keys: evictions.with_label_values(&["duplicate_keys"]),
            evictions,
            family: new,
        }
    }

    pub fn evicted(&self, what: &'static str) -> IntCounter {
        self.evictions.with_label_values(&[what])
    }

    pub fn count_refused_request(&self, interface: &'static str, reason: Code) {
        self.refused_requests.with_label_values(&[interface, reason.as_str()]).inc();
    }

    pub fn count_stalled(&self, peer: impl std::fmt::Display) {
        self.evicted("stalled_receivers").inc();
        tracing::warn!(%peer, "cut a receiver that read nothing while the switch was short of memory");
    }

    pub fn count_refused_publish(&self, reason: Code) {
        self.refused_messages.with_label_values(&[reason.as_str()]).inc();
        self.count_reason(reason);
    }

    pub fn count_dead_letter(&self, reason: Code) {
        self.dead_letters.with_label_values(&[reason.as_str()]).inc();
        self.count_reason(reason);
    }

    fn count_reason(&self, reason: Code) {
        match reason {
            Code::NoRoute => self.unrouted.inc(),
            Code::RateLimited => self.rate_limited.inc(),
            Code::QueueFull => self.queue_rejected.inc(),
            Code::PolicyDenied => self.policy_denials.inc(),
            Code::RetryExhausted => self.retries_exhausted.inc(),
            Code::TtlExpired => self.expired.inc(),
            _ => {}
        }
    }

    pub fn count_changes(&self, changes: &Changes) {
        self.truncated.inc_by(changes.truncated.into());
        self.demoted.inc_by(changes.demoted.into());
        self.attachments_removed.inc_by(changes.attachments_removed.into());
    }
}
