//! EDRI's two ports on loopback, carried to the switch over TLS.
//!
//! Each Connector gets a `bridge`, which keeps the Connector's connection open whatever becomes of its
//! `uplink` to the switch. Upstream it always speaks version 2, and its `backlog` holds what the switch
//! has not acknowledged, to send again on the next uplink.

mod backlog;
mod bridge;
mod uplink;

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use foldhash::HashMap;
use prometheus::{IntCounter, IntGauge};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use turnout_model::LARGEST_MESSAGE;
use turnout_wire::Uuid;

use self::{backlog::Backlog, bridge::Bridge, uplink::Uplink};
use super::upstream::Upstream;
use crate::{edri::Port, listen, metrics::Metrics, switch::Switch};

#[derive(clap::Args)]
#[group(id = "edri")]
#[command(next_help_heading = "EDRI")]
pub struct Options {
    /// The EDRI wire version on the main port
    #[arg(long, env = "TURNOUT_EDRI_VERSION", value_name = "1|2", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=2))]
    edri_version: u8,
    /// The main EDRI port
    #[arg(long, env = "TURNOUT_EDRI_PORT", default_value_t = 8899, value_name = "PORT")]
    edri_port: u16,
    /// The port of the other EDRI wire version
    #[arg(long, env = "TURNOUT_EDRI_OTHER_PORT", default_value_t = 8896, value_name = "PORT")]
    edri_other_port: u16,
}

#[derive(Clone)]
struct Counters {
    held_bytes: IntGauge,
    lost: IntCounter,
    resends: IntCounter,
}

impl Counters {
    fn new(Metrics { family: new, .. }: &Metrics) -> Self {
        Self {
            held_bytes: new.gauge(
                "sidecar_edri_held_bytes",
                "Memory for EDRI events that the switch has not acknowledged",
            ),
            lost: new.counter(
                "sidecar_edri_lost_total",
                "EDRI events given up without the switch's acknowledgement",
            ),
            resends: new.counter(
                "sidecar_edri_resends_total",
                "Times that a version 2 Connector was made to reconnect and resend",
            ),
        }
    }
}

/// What outlives one connection of a router. Two uplinks with one id would keep replacing each other.
struct Router {
    /// Held by the connection whose turn it is.
    backlog: tokio::sync::Mutex<Backlog>,
    /// Tells the latest connection that a newer one is waiting.
    replaced: Mutex<CancellationToken>,
}

struct Routers {
    front: Switch,
    upstream: Arc<Upstream>,
    counters: Counters,
    by_id: Mutex<HashMap<Uuid, Weak<Router>>>,
}

pub fn start(
    front: &Switch,
    upstream: &Arc<Upstream>,
    host: IpAddr,
    options: &Options,
) -> anyhow::Result<()> {
    let counters = Counters::new(&front.metrics);
    let routers = Arc::new(Routers {
        front: front.clone(),
        upstream: upstream.clone(),
        counters,
        by_id: Mutex::default(),
    });
    for (name, number, is_main) in
        [("edri", options.edri_port, true), ("edri-other", options.edri_other_port, false)]
    {
        let (port, routers) =
            (Arc::new(Port::new(front, is_main, Some(options.edri_version))), routers.clone());
        listen::accept(front, "edri", listen::bind(name, (host, number).into())?, move |_, tcp, peer| {
            routers.clone().serve(port.clone(), tcp, peer)
        });
    }
    Ok(())
}

impl Routers {
    /// A Connector is admitted whether or not the switch is there, since it backs off for long if it is not.
    async fn serve(self: Arc<Self>, port: Arc<Port>, tcp: TcpStream, peer: SocketAddr) {
        let version = port.version();
        let Some((hello, _, proven)) = port.greet(tcp, peer, version).await else { return };
        let id = proven.router;
        // What is too large for the switch is read and dropped, since a closed connection can break a Connector.
        let Ok(connector) = hello.admit(proven, LARGEST_MESSAGE.as_usize()).await else { return };
        tracing::info!(router = %id, version = version as u8, "router connected");
        let (router, replaced) = (self.router(id), CancellationToken::new());
        std::mem::replace(
            &mut *router.replaced.lock().unwrap_or_else(PoisonError::into_inner),
            replaced.clone(),
        )
        .cancel();
        let mut backlog = router.backlog.lock().await;
        backlog.begin(version);
        let bridge = Bridge::new(id, connector, Uplink::new(id, self.upstream.options()), &mut backlog);
        bridge.run(&self.front, &replaced, self.upstream.patience).await;
    }

    fn router(&self, id: Uuid) -> Arc<Router> {
        let mut by_id = self.by_id.lock().unwrap_or_else(PoisonError::into_inner);
        by_id.retain(|_, router| router.strong_count() > 0);
        let new =
            || Router { backlog: Backlog::new(self.counters.clone()).into(), replaced: Mutex::default() };
        let router = by_id.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| new().into());
        by_id.insert(id, Arc::downgrade(&router));
        router
    }
}
