//! The status port: read-only, without credentials, and free of bodies and keys.

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use tokio::net::TcpListener;

use crate::{edri, listen, metrics, switch::Switch};

pub fn start(switch: &Switch, listener: TcpListener, routers: Arc<edri::Hub>) {
    let status = get(move || edri::status(routers));
    let router = Router::new()
        .route("/", status.clone())
        .route("/status", status.clone())
        .route("/status/", status)
        .route("/metrics", get(scrape))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(switch.clone());
    listen::accept(switch, "status", listener, move |switch, tcp, peer| {
        listen::serve_http(switch, tcp, peer, router.clone())
    });
}

/// Prometheus metrics
#[utoipa::path(
    get,
    path = "/metrics",
    operation_id = "metrics",
    responses((status = 200, body = String, description = "Prometheus' text format"))
)]
pub async fn scrape(State(switch): State<Switch>) -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics::render(&switch).await)
}

async fn ready(State(switch): State<Switch>) -> impl IntoResponse {
    match switch.unready() {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n")),
    }
}
