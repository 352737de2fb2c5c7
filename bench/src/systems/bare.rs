//! A bare axum handler in a process of its own: the baseline for the HTTP API, and a webhook receiver.
//! It only keeps the bodies in memory, until the driver collects them to verify them.

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
    serve::ListenerExt,
};
use bytes::Bytes;
use serde_json::json;
use tokio::{net::TcpListener, time::sleep};
use turnout_workload::{Consumer, Group, Work, turnout::SOURCE};

use super::{
    manifests::{route, transport},
    switch::{Security, Switch},
};
use crate::{
    drivers::http::{self, Call, Form},
    process::{Server, command, free_address},
    sample::{Sample, flow},
    site::Site,
};

const COLLECT_EVERY: Duration = Duration::from_millis(5);
const UNPOISONED: &str = "nothing panics while it holds the lock";

type Kept = State<Arc<Mutex<Vec<u8>>>>;

pub async fn serve(address: SocketAddr) -> Result<()> {
    let keep = async |State(kept): Kept, body: Bytes| {
        kept.lock().expect(UNPOISONED).extend_from_slice(&body);
        (StatusCode::ACCEPTED, "{}")
    };
    let hand_over = async |State(kept): Kept| mem::take(&mut *kept.lock().expect(UNPOISONED));
    let router = Router::new().route("/v1/publish/{address}", post(keep)).route("/kept", get(hand_over));
    let listener = TcpListener::bind(address).await?.tap_io(|socket| drop(socket.set_nodelay(true)));
    axum::serve(listener, router.with_state(Arc::default())).await.context("the bare server failed")
}

struct Collector {
    call: Call,
    size: usize,
}

impl Consumer for Collector {
    async fn consume(&mut self, inspect: impl FnMut(&[u8]) -> Result<()> + Send) -> Result<()> {
        loop {
            sleep(COLLECT_EVERY).await;
            let bodies = self.call.send(b"").await?;
            if !bodies.is_empty() {
                return bodies.chunks(self.size).try_for_each(inspect);
            }
        }
    }

    async fn finish(self) -> Result<()> {
        Ok(())
    }
}

async fn start(site: &Site, work: Work) -> Result<(Server, SocketAddr, Collector)> {
    let (address, mut command) = (free_address()?, command(&std::env::current_exe()?));
    command.arg(format!("--serve-bare={address}"));
    let mut server = Server::start(site, "bare", command)?;
    let call = server.ready(async || Call::connect(address, "GET /kept", "").await).await?;
    Ok((server, address, Collector { call, size: work.size }))
}

pub async fn alone(site: &Site, work: Work, connections: u32) -> Result<Sample> {
    let (server, address, collector) = start(site, work).await?;
    let publishers = http::senders(address, "unused", Form::Single, connections).await?;
    flow(&server, None, work, vec![Group { publishers, consumers: vec![collector] }]).await
}

/// As the target of Turnout's webhooks.
pub async fn from_turnout(site: &Site, work: Work) -> Result<Sample> {
    let (receiver, address, collector) = start(site, work).await?;
    let endpoints = json!({"bare": {"url": format!("http://{address}/v1/publish/hook")}});
    let resources = [
        transport(json!({"name": "hooks", "http": {"endpoints": endpoints}})),
        route("bench", SOURCE, "hooks:bare"),
    ];
    let switch = Switch::start(site, &resources, Security::Plain).await?;
    flow(&switch.server, Some(&receiver), work, vec![Group::pair(switch.sender(SOURCE).await?, collector)])
        .await
}
