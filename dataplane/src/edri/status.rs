//! `/status`, in the shape that EDRI's switch gives it.

use std::{fs, sync::Arc};

use axum::Json;
use foldhash::HashMap;
use serde_json::{Value, json};

use super::Hub;

/// The unit of CPU time in `/proc`, on every architecture that we run on.
const TICKS_PER_SECOND: f64 = 100.0;

pub async fn status(hub: Arc<Hub>) -> Json<Value> {
    let mut depths = HashMap::<_, u64>::default();
    for lane in hub.switch.engine.snapshot().await.map(|snapshot| snapshot.lanes).unwrap_or_default() {
        *depths.entry(lane.key.destination.clone()).or_default() += lane.pending + lane.attempting;
    }
    let mut routers: Vec<_> = (hub.registry().entries())
        .map(|entry| {
            (
                entry.router.clone(),
                entry.line().map(|line| line.peer),
                entry.demands.as_ref().map(|body| body.len()),
            )
        })
        .collect();
    routers.sort_by_key(|(router, ..)| (router.first_seen, router.id));
    let connections = routers.iter().map(|(router, peer, demands_bytes)| {
        json!({
            "router_id": router.id,
            "peer": peer,
            "queue_depth": depths.get(&router.mailbox).unwrap_or(&0),
            "has_demands": demands_bytes.is_some(),
            "demands_bytes": demands_bytes.unwrap_or(0),
        })
    });
    Json(json!({
        "connections": connections.collect::<Vec<_>>(),
        "connections_total": routers.len(),
        "forwarder_queue_depth": hub.counters.held.get(),
        "vitals": vitals(hub.started.elapsed().as_secs_f64()),
    }))
}

fn vitals(uptime_seconds: f64) -> Value {
    let [status, stat] =
        ["/proc/self/status", "/proc/self/stat"].map(|path| fs::read_to_string(path).unwrap_or_default());
    let field = |name: &str| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    // User and system time are the 12th and 13th fields after the program's name.
    let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks: u64 = after_name.skip(11).take(2).filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
    json!({
        "rss_bytes": field("VmRSS:").map(|kibibytes| kibibytes * 1024),
        "rss_peak_bytes": field("VmHWM:").map(|kibibytes| kibibytes * 1024),
        "cpu_seconds": ticks as f64 / TICKS_PER_SECOND,
        "threads": field("Threads:").unwrap_or(0),
        "open_fds": fs::read_dir("/proc/self/fd").ok().map(Iterator::count),
        "pid": std::process::id(),
        "uptime_seconds": uptime_seconds,
    })
}
