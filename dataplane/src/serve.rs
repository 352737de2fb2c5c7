//! `turnout serve`: from flags to a running switch, and back to a closed store.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::ensure;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    admin,
    cli::DataDirOption,
    cluster, edri,
    engine::Worker,
    http, link, listen,
    manifests::Manifests,
    metrics::Metrics,
    status,
    switch::{Mode, Switch},
    tls::CertificateFiles,
    transports::{self, plugin},
};

/// Within Kubernetes' default grace period of 30 s, with time left to close the store.
const DRAIN_TIME: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    /// A manifest, or a directory of them; may be repeated. Changes apply while running
    #[arg(short, long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    data_dir: DataDirOption,
    /// The address to listen on. Without a certificate, HTTP and the link protocol stay on loopback
    #[arg(long, env = "TURNOUT_HOST", default_value = "127.0.0.1", value_name = "IP")]
    host: IpAddr,
    #[command(flatten)]
    ports: listen::Ports,
    /// The port of /status, /metrics, /healthz and /readyz [default: 8898]
    #[arg(long, env = "TURNOUT_STATUS_PORT", value_name = "PORT")]
    status_port: Option<u16>,
    #[command(flatten)]
    certificate: CertificateFiles,
    #[command(flatten)]
    services: transports::webhook::ServiceOptions,
    #[command(flatten)]
    cluster: cluster::Options,
    #[command(flatten)]
    plugins: plugin::Options,
    #[command(flatten)]
    edri: edri::Options,
}

pub async fn run(mut options: Options) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    listen::raise_descriptor_limit();
    let variables = std::env::vars_os().filter(|_| !options.cluster.is_on());
    let environment = edri::Environment::read(variables)?;
    let manifests = Manifests::open(options.files.clone(), environment.clone())?;
    if options.cluster.is_on() {
        options.host = cluster::every_address();
    }
    let has_credentials = options.cluster.is_on() || manifests.has_switch_secrets();
    let mode = if has_credentials { Mode::Authenticated } else { Mode::Development };
    ensure!(
        mode == Mode::Authenticated || options.host.is_loopback(),
        "with no SwitchSecret the switch runs in development mode, without credentials, so it will not \
         listen on {}: add a SwitchSecret, or use a loopback address",
        options.host
    );
    if mode == Mode::Development {
        environment.require_loopback()?;
    }
    let plugins = options.plugins.open(&options.data_dir.path()?, options.cluster.is_on())?;
    let metrics = Arc::new(Metrics::new());
    let (engine, worker) = Worker::start(&options.data_dir.path()?, metrics.clone()).await?;
    let switch = Switch::new(engine, metrics, mode, plugins);
    switch.stores.choose_at_first_config().await;
    let started = start(&switch, &options, manifests, &environment).await;
    if started.is_ok() {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("draining");
    }
    tokio::select! {
        () = switch.drain() => {}
        () = tokio::time::sleep(DRAIN_TIME) => tracing::warn!("some connections did not finish in time"),
        _ = interrupt.recv() => {}
    }
    switch.stores.stop().await;
    let stopped = worker.stop().await;
    started.and(stopped).inspect(|()| tracing::info!("stopped"))
}

async fn start(
    switch: &Switch,
    options: &Options,
    manifests: Manifests,
    environment: &edri::Environment,
) -> anyhow::Result<()> {
    if !options.cluster.follow(switch, options.host).await? {
        options.certificate.follow(switch)?;
        manifests.follow(switch).await?;
    }
    // From here a push may come, and must not be confirmed before the transports have taken it up.
    let follower = switch.followers.join();
    let secure_host = if switch.tls().is_some() || options.host.is_loopback() {
        options.host
    } else {
        tracing::warn!("HTTP and the link protocol stay on loopback, since they need --tls-cert elsewhere");
        Ipv4Addr::LOCALHOST.into()
    };
    // The ports that EDRI's switch has come first, since its stand-in does without any other that is taken.
    let (routers, edri) = (edri::Hub::start(switch).await, &options.edri);
    let main_address = environment.main_address(options.host, edri.edri_port)?;
    edri::listen(&routers, listen::bind("edri", main_address)?, true, edri.edri_version);
    if let Some(listener) = environment.bind_status(options.host, options.status_port)? {
        status::start(switch, listener, routers.clone());
    }
    if let Some(listener) =
        environment.bind_extra("edri-other", (main_address.ip(), edri.edri_other_port).into())?
    {
        edri::listen(&routers, listener, false, edri.edri_version);
    }
    if let Some(listener) = environment.bind_extra("http", (secure_host, options.ports.http_port).into())? {
        http::start(switch, listener);
    }
    if let Some(listener) = environment.bind_extra("link", (secure_host, options.ports.link_port).into())? {
        link::start(switch, listener, Some(routers.clone()));
    }
    admin::start(switch, &options.data_dir.path()?, Some(routers)).await?;
    transports::start(switch, follower);
    options.services.start(switch, options.cluster.is_on());
    if switch.mode == Mode::Development {
        tracing::warn!("development mode: any program on this machine may publish and receive");
    }
    tracing::info!("started");
    Ok(())
}
