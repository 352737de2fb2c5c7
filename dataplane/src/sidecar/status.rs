//! The sidecar's probes and metrics.

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use tokio::net::TcpListener;

use super::upstream::Upstream;
use crate::{listen, metrics, switch::Switch};

/// What a sidecar has without an outbox. The rest would describe a store that is not there.
const OWN_METRICS: [&str; 5] = [
    "sidecar_",
    "connections",
    "requests_refused_total",
    "ingress_buffer_bytes",
    "config_reload_failures_total",
];

#[derive(Clone)]
struct Parts {
    front: Switch,
    upstream: Arc<Upstream>,
    outbox: Option<Switch>,
}

pub fn start(front: &Switch, listener: TcpListener, upstream: Arc<Upstream>, outbox: Option<Switch>) {
    let router = Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(Parts { front: front.clone(), upstream, outbox });
    listen::accept(front, "status", listener, move |front, tcp, peer| {
        listen::serve_http(front, tcp, peer, router.clone())
    });
}

async fn scrape(State(Parts { front, outbox, .. }): State<Parts>) -> impl IntoResponse {
    let mut families = metrics::gather(outbox.as_ref().unwrap_or(&front)).await;
    families.retain(|family| {
        let name = family.name().trim_start_matches("turnout_");
        outbox.is_some() || OWN_METRICS.iter().any(|own| name.starts_with(own))
    });
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics::encode(&families))
}

/// Ready means that a publish would be answered now.
async fn ready(State(Parts { upstream, outbox, .. }): State<Parts>) -> impl IntoResponse {
    match outbox.map_or_else(|| upstream.trouble(), |outbox| outbox.unready().map(str::to_owned)) {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n")),
    }
}
