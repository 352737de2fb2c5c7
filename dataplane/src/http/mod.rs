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

use std::{convert::Infallible, net::SocketAddr};

use axum::{Router, response::Response, routing::post};
use futures_util::TryFutureExt;
use hyper::{Request, body::Incoming, service::Service};
use hyper_util::service::TowerToHyperService;
pub use receive::JsonDelivery;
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
    let router = error::with_json_fallbacks(routes).with_state(switch.clone());
    listen::accept(switch, INTERFACE, listener, move |switch, tcp, address| {
        serve(switch, tcp, address, router.clone())
    });
}

/// What middleware would do, at a tenth of its cost.
fn handle<'a>(
    switch: &'a Switch,
    router: &TowerToHyperService<Router>,
    peer: Peer,
    mut request: Request<Incoming>,
) -> impl Future<Output = Result<Response, Infallible>> + use<'a> {
    request.extensions_mut().insert(peer);
    let (request, body) = unread::watch(request);
    router.call(request).map_ok(move |mut response| {
        if let Some(code) = response.extensions().get::<Code>() {
            switch.metrics.count_refused_request(INTERFACE, *code);
        }
        body.announce_close(&mut response);
        response
    })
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
            let router = TowerToHyperService::new(router);
            listen::serve_requests(&switch, stream, |request| handle(&switch, &router, peer, request)).await;
        }
        Some(Ok(Err(error))) => {
            switch.metrics.count_refused_request(INTERFACE, Code::BadRequest);
            tracing::debug!(peer = %address, %error, "a TLS handshake failed");
        }
        Some(Err(_)) | None => {}
    }
}
