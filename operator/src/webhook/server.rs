//! HTTPS, with whichever certificate is current.

use std::{sync::Arc, time::Duration};

use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use rustls::ServerConfig;
use tokio::{
    net::TcpListener,
    sync::{Semaphore, watch},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

/// Any more wait to be accepted.
const MAX_CONNECTIONS: usize = 256;
/// The API server gives a webhook no longer.
const TIME_FOR_A_REVIEW: Duration = Duration::from_secs(10);

/// One review on each connection, so that the API server keeps none to a replica that has gone.
pub async fn serve(
    mut listener: TcpListener,
    tls: watch::Receiver<Option<Arc<ServerConfig>>>,
    router: Router,
) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let (tcp, peer) = Listener::accept(&mut listener).await;
        let Some(tls) = tls.borrow().clone() else { continue };
        let service = TowerToHyperService::new(router.clone());
        let exchange = async move {
            let stream = TokioIo::new(TlsAcceptor::from(tls).accept(tcp).await?);
            anyhow::Ok(http1::Builder::new().keep_alive(false).serve_connection(stream, service).await?)
        };
        tokio::spawn(async move {
            if let Ok(Err(error)) = timeout(TIME_FOR_A_REVIEW, exchange).await {
                tracing::debug!(%peer, %error, "a connection to the webhook failed");
            }
            drop(slot);
        });
    }
}
