//! The push port. Loopback is no exception to its mutual TLS: plugins share the pod's network.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    routing::get,
};
use tokio::{net::TcpListener, time::timeout};
use tokio_rustls::TlsAcceptor;
use turnout_model::{
    Resources,
    push::{self, PodState, Push},
};
use turnout_wire::Code;

use super::{Pod, Refusal};
use crate::listen;

const INTERFACE: &str = "push";
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Room for a few hundred thousand Routes.
const MAX_PUSH_BYTES: usize = 128 << 20;

pub fn start(pod: Arc<Pod>, listener: TcpListener) {
    let router = Router::new()
        .route(push::PATH, get(async |State(pod): State<Arc<Pod>>| Json(pod.state().await)).put(replace))
        .layer(DefaultBodyLimit::max(MAX_PUSH_BYTES))
        .with_state(pod.clone());
    let tls = pod.push_tls.subscribe();
    listen::accept(&pod.switch, INTERFACE, listener, move |switch, tcp, peer| {
        let (acceptor, router) = (TlsAcceptor::from(tls.borrow().clone()), router.clone());
        async move {
            tcp.set_nodelay(true).ok();
            match timeout(HANDSHAKE_TIME, acceptor.accept(tcp)).await.unwrap_or_else(|late| Err(late.into()))
            {
                Ok(stream) => listen::serve_http(switch, stream, peer, router).await,
                Err(error) => {
                    switch.metrics.count_refused_request(INTERFACE, Code::Unauthenticated);
                    tracing::debug!(%peer, %error, "refused a connection to the push port");
                }
            }
        }
    });
}

async fn replace(
    State(pod): State<Arc<Pod>>,
    Json(push): Json<Push<Resources>>,
) -> Result<Json<PodState>, (StatusCode, String)> {
    pod.push(push).await.map(Json).map_err(|refusal| match refusal {
        Refusal::Overtaken { .. } => {
            pod.switch.metrics.count_refused_request(INTERFACE, Code::BadRequest);
            (StatusCode::CONFLICT, refusal.to_string())
        }
        Refusal::Failed(_) => (StatusCode::SERVICE_UNAVAILABLE, refusal.to_string()),
    })
}
