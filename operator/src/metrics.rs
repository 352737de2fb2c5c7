//! The operator's metrics, and the port that serves them with the health probes.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TEXT_FORMAT,
    TextEncoder, core::Collector, exponential_buckets,
};

use crate::{index::Index, kubernetes::Kind};

#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    resources: IntGaugeVec,
    resident_memory: IntGauge,
    pub leader: IntGauge,
    pub reconciles: IntCounterVec,
    pub reconcile_duration: Histogram,
    pub pushes: IntCounterVec,
    pub injections: IntCounterVec,
    pub api_writes: IntCounterVec,
    pub watch_errors: IntCounterVec,
    pub resyncs: IntCounter,
    pub certificate_expiry: IntGaugeVec,
    pub retiring_keys: IntGaugeVec,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("turnout_operator".to_owned()), None)?;
        let gauges = |name, help, labels: &[&str]| {
            registered(&registry, IntGaugeVec::new(Opts::new(name, help), labels))
        };
        // Every series starts at zero, so that a rate sees its first increment.
        let counters = |name, help, label, values: &[String]| {
            let counters = registered(&registry, IntCounterVec::new(Opts::new(name, help), &[label]))?;
            values.iter().for_each(|value| drop(counters.with_label_values(&[value])));
            prometheus::Result::Ok(counters)
        };
        let results = ["ok", "error"].map(str::to_owned);
        let kinds: Vec<_> = Kind::CUSTOM.iter().chain(&Kind::BUILT_IN).map(Kind::to_string).collect();
        let duration =
            HistogramOpts::new("reconcile_duration_seconds", "How long a pass over one Switch took.");
        let switch = ["switch_namespace", "switch"];
        Ok(Self {
            resources: gauges("resources", "Custom resources, as the leader sees them.", &["kind", "ready"])?,
            resident_memory: registered(
                &registry,
                IntGauge::new("resident_memory_bytes", "The process's resident set."),
            )?,
            leader: registered(&registry, IntGauge::new("leader", "1 on the replica that holds the Lease."))?,
            reconciles: counters("reconciles_total", "Passes over one Switch.", "result", &results)?,
            reconcile_duration: registered(
                &registry,
                Histogram::with_opts(duration.buckets(exponential_buckets(0.004, 2.0, 13)?)),
            )?,
            injections: counters(
                "injections_total",
                "Pods that asked for a sidecar. An error is a denial.",
                "result",
                &results,
            )?,
            pushes: counters("pushes_total", "Configs sent to a pod.", "result", &results)?,
            api_writes: counters(
                "api_writes_total",
                "Writes to the API server, apart from the Lease.",
                "kind",
                &kinds,
            )?,
            watch_errors: counters("watch_errors_total", "Failed listings and watches.", "kind", &kinds)?,
            resyncs: registered(
                &registry,
                IntCounter::new("resyncs_total", "Times that every object was read again."),
            )?,
            certificate_expiry: gauges(
                "certificate_expiry_timestamp_seconds",
                "When a switch's certificate runs out.",
                &switch,
            )?,
            retiring_keys: gauges("retiring_keys", "Old keys that a switch still accepts.", &switch)?,
            registry,
        })
    }

    fn render(&self, index: &Index) -> String {
        for ((kind, ready), count) in index.census() {
            self.resources.with_label_values(&[kind.to_string(), ready.to_string()]).set(count);
        }
        self.resident_memory.set(resident_bytes().unwrap_or(0));
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}

fn resident_bytes() -> Option<i64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    kibibytes.parse::<i64>().ok()?.checked_mul(1024)
}

fn registered<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> prometheus::Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

/// `ready` is set once the replica stands by behind a leader, or leads with all its watches synced.
pub fn router(metrics: Metrics, index: Arc<Index>, ready: Arc<AtomicBool>) -> Router {
    let readiness =
        move || if ready.load(Ordering::Relaxed) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    Router::new()
        .route("/healthz", get(StatusCode::OK))
        .route("/readyz", get(move || std::future::ready(readiness())))
        .route(
            "/metrics",
            get(move || std::future::ready(([(CONTENT_TYPE, TEXT_FORMAT)], metrics.render(&index)))),
        )
}
