//! Listening sockets, and HTTP on a connection.

use std::{convert::Infallible, error::Error, net::SocketAddr, pin::pin, time::Duration};

use anyhow::Context;
use axum::{Router, extract::ConnectInfo, response::Response, serve::Listener};
use hyper::{
    Request,
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket},
};

use crate::{memory::Stalled, switch::Switch};

const BACKLOG: u32 = 4096;
/// For a request's head, and so also for an idle connection. Longer than common clients keep one.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HEAD_BYTES: usize = 64 * 1024;
const MAX_HEADERS: usize = 100;

#[derive(clap::Args)]
pub struct Ports {
    /// The port of the HTTP API
    #[arg(long, env = "TURNOUT_HTTP_PORT", default_value_t = 8880, value_name = "PORT")]
    pub http_port: u16,
    /// The port of the link protocol
    #[arg(long, env = "TURNOUT_LINK_PORT", default_value_t = 8900, value_name = "PORT")]
    pub link_port: u16,
}

/// The usual soft limit of 1,024 would be the limit on connections.
pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

/// `interface` names the listener in logs, in metrics and in its flag.
pub fn bind(interface: &'static str, address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let listener = listen().with_context(|| format!("cannot listen on {address} (--{interface}-port)"))?;
    tracing::info!(interface, address = %listener.local_addr()?, "listening");
    Ok(listener)
}

/// Runs `serve` for each connection, until the drain begins. A failed accept is waited out.
pub fn accept<L: Listener, F: Future<Output = ()> + Send + 'static>(
    switch: &Switch,
    interface: &'static str,
    mut listener: L,
    serve: impl Fn(Switch, L::Io, L::Addr) -> F + Send + 'static,
) {
    let (open, shared) = (switch.metrics.connections.with_label_values(&[interface]), switch.clone());
    switch.spawn_until_stopping(async move {
        loop {
            let (stream, peer) = listener.accept().await;
            let (open, serving) = (open.clone(), Box::pin(serve(shared.clone(), stream, peer)));
            shared.spawn(async move {
                open.inc();
                serving.await;
                open.dec();
            });
        }
    });
}

/// Serves HTTP/1.1 until the peer leaves, or the drain begins and the request under way is answered.
/// Handlers can extract `ConnectInfo<Peer>`.
pub async fn serve_http<Peer: Clone + Send + Sync + 'static>(
    switch: Switch,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    router: Router,
) {
    let router = TowerToHyperService::new(router);
    serve_requests(&switch, stream, move |mut request| {
        request.extensions_mut().insert(ConnectInfo(peer.clone()));
        router.call(request)
    })
    .await;
}

/// As [`serve_http`], with any handler.
pub async fn serve_requests<F: Future<Output = Result<Response, Infallible>>>(
    switch: &Switch,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    handle: impl Fn(Request<Incoming>) -> F,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .max_headers(MAX_HEADERS);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service_fn(handle)));
    let ended = match switch.stopping.run_until_cancelled(connection.as_mut()).await {
        Some(ended) => ended,
        None => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    let Err(error) = ended else { return };
    tracing::debug!(%error, "an HTTP connection failed");
    if error.source().and_then(|cause| cause.downcast_ref()).is_some_and(Stalled::caused) {
        switch.metrics.count_stalled("an HTTP client");
    }
}
