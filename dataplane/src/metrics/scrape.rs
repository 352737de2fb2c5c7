//! The metrics that describe this moment.

use prometheus::{GaugeVec, Opts, TextEncoder, proto::MetricFamily};

use super::Family;
use crate::{
    engine::{Snapshot, State},
    switch::Switch,
};

/// Prometheus' text format.
pub async fn render(switch: &Switch) -> String {
    encode(&gather(switch).await)
}

/// While the store is down, the metrics of the queue are left out.
pub async fn gather(switch: &Switch) -> Vec<MetricFamily> {
    let now = Family::new();
    if let Ok(snapshot) = switch.engine.snapshot().await {
        describe_store(&now, &snapshot);
        describe_routes(&now, &snapshot);
    }
    switch.plugins.describe(&now);
    now.gauge("ingress_buffer_bytes", "Memory reserved for what is being received")
        .set(switch.memory.reserved() as i64);
    now.gauge("egress_buffer_bytes", "Memory that holds what waits to be sent")
        .set(switch.engine.unsent.total() as i64);
    now.gauge("config_problems", "Resources that are invalid").set(switch.config().problems().len() as i64);
    [switch.metrics.family.0.gather(), now.0.gather()].concat()
}

pub fn encode(families: &[MetricFamily]) -> String {
    TextEncoder::new().encode_to_string(families).expect("gathered families are not empty")
}

fn describe_store(now: &Family, snapshot: &Snapshot) {
    let gauges = [
        ("store_size_bytes", "Size of the database", snapshot.space.size),
        ("store_free_bytes", "What the store can still take", snapshot.space.free),
        (
            "store_capacity_bytes",
            "Size of the volume, or storage.size if that is less",
            snapshot.space.capacity,
        ),
        ("attachment_bytes", "Size of the stored attachments", snapshot.attachment_bytes),
        ("duplicate_keys", "Keys in the duplicate index", snapshot.duplicate_keys as u64),
        ("receivers", "Subscriptions, and HTTP receives that are waiting", snapshot.receivers as u64),
    ];
    for (name, help, value) in gauges {
        now.gauge(name, help).set(value as i64);
    }
    let (depth, by_state) = (now.gauges("queue_depth", "Stored deliveries", &["state"]), snapshot.by_state());
    for state in [State::Pending, State::Attempting, State::Expired, State::DeadLetter] {
        depth.with_label_values(&[state.as_str()]).set(by_state.get(&state).map_or(0, |count| *count as i64));
    }
}

fn describe_routes(now: &Family, snapshot: &Snapshot) {
    let queued = now.counters("route_queued_total", "Deliveries queued", &["route"]);
    let delivered =
        now.counters("route_messages_total", "Deliveries that their destination confirmed", &["route"]);
    let depth = now.gauges("route_queue_depth", "Open deliveries", &["route"]);
    let age = Opts::new("route_oldest_age_seconds", "Age of the oldest open delivery");
    let age = now.add(GaugeVec::new(age, &["route"]));
    let letters =
        now.gauges("route_dead_letters", "Stored dead letters and expired deliveries", &["route", "reason"]);
    for (route, counts) in &snapshot.routes {
        queued.with_label_values(&[route]).inc_by(counts.queued);
        delivered.with_label_values(&[route]).inc_by(counts.delivered);
        depth.with_label_values(&[route]).set(counts.depth as i64);
        age.with_label_values(&[route]).set(0.0);
    }
    for lane in snapshot.lanes.iter().filter(|lane| snapshot.routes.contains_key(&lane.key.route)) {
        let (route, seconds) =
            (&*lane.key.route, lane.oldest.map_or(0.0, |oldest| (snapshot.now - oldest) as f64 / 1e3));
        let age = age.with_label_values(&[route]);
        age.set(age.get().max(seconds));
        for (reason, count) in &lane.letters {
            letters.with_label_values(&[route, reason.as_str()]).add(*count as i64);
        }
    }
}
