//! The HTTP API for applications: publish, receive, ack and nack.

mod answer;
pub mod body;
mod caller;
pub mod cloudevents;
pub mod error;
pub mod fields;
pub mod message;
mod publish;
mod receive;
mod unread;

pub use receive::JsonDelivery;
use std::net::SocketAddr;

use axum::{
    Router,
    extract::State,
    middleware::{from_fn, map_response_with_state},
    response::Response,
    routing::post,
};
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use turnout_client::net::HANDSHAKE_TIMEOUT;
use turnout_wire::Code;

use crate::{listen, memory::Watched, switch::Switch};

const INTERFACE: &str = "http";
/// The first byte of a TLS handshake, and of no HTTP request.
const TLS_RECORD: u8 = 0x16;

#[derive(Clone, Copy)]
struct Peer {
    address: SocketAddr,
    uses_tls: bool,
}

/// This API's part of the OpenAPI document.
#[derive(utoipa::OpenApi)]
#[openapi(paths(publish::one, publish::batch, receive::receive, receive::ack, receive::nack))]
pub struct Description;

pub fn start(switch: &Switch, listener: TcpListener) {
    let routes = Router::new()
        .route("/v1/publish/{*address}", post(publish::one))
        .route("/v1/batch/{*address}", post(publish::batch))
        .route("/v1/receive/{*address}", post(receive::receive))
        .route("/v1/ack", post(receive::ack))
        .route("/v1/nack", post(receive::nack));
    let router = error::with_json_fallbacks(routes)
        .layer(map_response_with_state(switch.clone(), count_refusal))
        .layer(from_fn(unread::announce_close))
        .with_state(switch.clone());
    listen::accept(switch, INTERFACE, listener, move |switch, tcp, address| {
        serve(switch, tcp, address, router.clone())
    });
}

async fn count_refusal(State(switch): State<Switch>, response: Response) -> Response {
    if let Some(code) = response.extensions().get::<Code>() {
        switch.metrics.count_refused_request(INTERFACE, *code);
    }
    response
}

/// One port serves both, since loopback may do without TLS.
async fn serve(switch: Switch, tcp: TcpStream, address: SocketAddr, router: Router) {
    let secure = async {
        tcp.set_nodelay(true)?;
        let mut first = [0];
        tcp.peek(&mut first).await?;
        match switch.tls().filter(|_| first == [TLS_RECORD]) {
            Some(tls) => TlsAcceptor::from(tls).accept(tcp).await.map(|tls| Either::Left(Box::new(tls))),
            None => Ok(Either::Right(tcp)),
        }
    };
    match switch.stopping.run_until_cancelled(timeout(HANDSHAKE_TIMEOUT, Box::pin(secure))).await {
        Some(Ok(Ok(stream))) => {
            let peer = Peer { address, uses_tls: matches!(stream, Either::Left(_)) };
            let stream = Watched::new(stream, &switch.engine.unsent);
            listen::serve_http(switch, stream, peer, router).await;
        }
        Some(Ok(Err(error))) => {
            switch.metrics.count_refused_request(INTERFACE, Code::BadRequest);
            tracing::debug!(peer = %address, %error, "a TLS handshake failed");
        }
        Some(Err(_)) | None => {}
    }
}
