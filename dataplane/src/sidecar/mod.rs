//! `turnout sidecar`: the switch's interfaces on loopback, without credentials, carried to the switch.
//!
//! The HTTP and link listeners are the switch's own, in development mode. Behind them the `relay` answers
//! the engine's commands over the `upstream` connection: `publish` passes messages on, and `feed` and
//! `leases` bring deliveries back. With an `outbox`, publishes go to a real engine instead. `edri` gives
//! each Connector a connection of its own to the switch.

mod edri;
mod feed;
mod leases;
mod outbox;
mod publish;
mod relay;
mod status;
mod upstream;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::ensure;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{Instant, timeout_at},
};
use turnout_model::{ByteSize, LARGEST_MESSAGE, Resource, Resources, SwitchSpec, compile};

use self::{outbox::Outbox, upstream::Upstream};
use crate::{
    cli::connect::Connect,
    cluster,
    engine::Engine,
    http, link, listen,
    metrics::Metrics,
    switch::{Mode, Switch},
    transports::plugin::Plugins,
};

#[derive(clap::Args)]
#[command(mut_arg("server", |server| server.default_value(None).required(true)))]
#[command(mut_arg("give_up_after", |wait| wait.help("How long a request waits for a switch that is out of reach")))]
pub struct Options {
    /// Answer a publish once it is in a queue in this directory, and forward it when the switch is there
    #[arg(long, env = "TURNOUT_OUTBOX", value_name = "DIR")]
    outbox: Option<PathBuf>,
    /// How long to go on after SIGTERM, to answer requests and empty the outbox
    #[arg(long, env = "TURNOUT_DRAIN_TIME", value_name = "DURATION", default_value = "20s", value_parser = humantime::parse_duration)]
    drain_time: Duration,
    /// The loopback address to listen on
    #[arg(long, env = "TURNOUT_HOST", default_value = "127.0.0.1", value_name = "IP")]
    host: IpAddr,
    #[command(flatten)]
    ports: listen::Ports,
    /// The port of /metrics, /healthz and /readyz
    #[arg(long, env = "TURNOUT_STATUS_PORT", default_value_t = 8898, value_name = "PORT")]
    status_port: u16,
    /// Serve that port on every address, for probes and scrapes from outside
    #[arg(long, env = "TURNOUT_EXPOSE_STATUS")]
    expose_status: bool,
    #[command(flatten)]
    edri: edri::Options,
    #[command(flatten)]
    connect: Connect,
}

/// The limits of a sidecar's own listeners and outbox: the switch decides all but the largest message.
fn lenient(max_message: Option<usize>) -> SwitchSpec {
    let default = SwitchSpec::default();
    let max_message = max_message.map_or(default.max_message, |bytes| ByteSize(bytes as u64));
    SwitchSpec {
        max_message: max_message.clamp(ByteSize(1), LARGEST_MESSAGE),
        max_attachment_bytes: LARGEST_MESSAGE,
        hop_limit: u8::MAX,
        ..default
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    ensure!(
        options.host.is_loopback(),
        "the sidecar asks for no credentials, so it will not listen on {}: use a loopback address",
        options.host
    );
    listen::raise_descriptor_limit();
    let (metrics, (engine, commands)) = (Arc::new(Metrics::new()), Engine::channel());
    let front = Switch::new(engine, metrics.clone(), Mode::Development, Plugins::none());
    let upstream = Upstream::start(&options.connect, &metrics)?;
    let outbox = match &options.outbox {
        Some(directory) => Some(Outbox::open(directory, metrics, &upstream).await?),
        None => None,
    };
    tokio::spawn(relay::answer(commands, front.clone(), upstream.clone(), outbox.as_ref().map(Outbox::door)));
    let started = start(&options, &front, &upstream, outbox.as_ref()).await;
    if started.is_ok() {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("draining");
        let drain = async {
            front.drain().await;
            if let Some(outbox) = &outbox {
                outbox.flush().await;
            }
            upstream.close().await;
        };
        let deadline = Instant::now() + options.drain_time.min(Duration::from_hours(24));
        tokio::select! {
            drained = timeout_at(deadline, drain) => if drained.is_err() {
                tracing::warn!("not all was finished in time");
            },
            _ = interrupt.recv() => {}
        }
    }
    let closed = match outbox {
        Some(outbox) => outbox.close().await,
        None => Ok(()),
    };
    started.and(closed).inspect(|()| tracing::info!("stopped"))
}

async fn start(
    options: &Options,
    front: &Switch,
    upstream: &Arc<Upstream>,
    outbox: Option<&Outbox>,
) -> anyhow::Result<()> {
    let link_port = listen::bind("link", (options.host, options.ports.link_port).into())?;
    let (own, server) = (link_port.local_addr()?, upstream.options().borrow().server.clone());
    ensure!(
        server != own.to_string()
            && (own.ip() != Ipv4Addr::LOCALHOST || server != format!("localhost:{}", own.port())),
        "--server {server} is this sidecar's own link port: give the switch's, or change --link-port"
    );
    follow_limits(front, upstream).await?;
    let http_port = listen::bind("http", (options.host, options.ports.http_port).into())?;
    for listener in with_ipv6("link-ipv6", link_port) {
        link::start(front, listener, None);
    }
    for listener in with_ipv6("http-ipv6", http_port) {
        http::start(front, listener);
    }
    edri::start(front, upstream, options.host, &options.edri)?;
    let status_host = if options.expose_status { cluster::every_address() } else { options.host };
    let status_port = listen::bind("status", (status_host, options.status_port).into())?;
    status::start(front, status_port, upstream.clone(), outbox.map(|outbox| outbox.switch.clone()));
    tracing::info!("started");
    Ok(())
}

/// To some programs `localhost` is `::1`. A machine without IPv6 does without.
fn with_ipv6(interface: &'static str, listener: TcpListener) -> impl Iterator<Item = TcpListener> {
    let address = listener.local_addr().ok().filter(|address| address.ip() == Ipv4Addr::LOCALHOST);
    let twin = address
        .and_then(|address| listen::bind(interface, (Ipv6Addr::LOCALHOST, address.port()).into()).ok());
    [listener].into_iter().chain(twin)
}

/// Keeps the listeners at the switch's `maxMessage`, so that what is too large is refused before it is read.
async fn follow_limits(front: &Switch, upstream: &Upstream) -> anyhow::Result<()> {
    let config = |max_message| {
        let switch = Resource::new("sidecar", lenient(max_message));
        Arc::new(compile(&Resources { switch, ..Resources::default() }, None))
    };
    let (mut limit, shared) = (upstream.max_message(), front.clone());
    front.apply(config(None)).await?;
    limit.mark_changed();
    front.spawn_until_stopping(async move {
        while limit.changed().await.is_ok() {
            let max_message = *limit.borrow_and_update();
            shared.apply(config(max_message)).await.ok();
        }
    });
    Ok(())
}
