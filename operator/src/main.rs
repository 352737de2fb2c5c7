//! The Kubernetes operator.
//!
//! `kubernetes::watch` fills the `index`, which wakes one worker for each Switch. A worker's pass
//! (`reconcile`) compiles the resources, applies what `plan` wants, pushes the config to the pods and
//! writes `status`. `schema` generates the CRDs and their reference from the same types. The `webhook`
//! adds sidecars to pods.

mod index;
mod kubernetes;
mod metrics;
mod pki;
mod plan;
mod reconcile;
mod schema;
mod settings;
mod status;
mod webhook;

use std::{
    io::IsTerminal,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context as _, anyhow};
use clap::Parser;
use sha2::{Digest, Sha256};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{
    index::Index,
    kubernetes::{Api, Election, watch},
    metrics::Metrics,
    settings::Settings,
};

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Look after the Switches of a cluster
    Run(Box<Settings>),
    /// Write the CRDs and their reference into a checkout
    Generate {
        #[arg(default_value = ".")]
        checkout: PathBuf,
    },
}

// The work is waiting on the network; a thread for each core of a large node would only cost memory.
#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Run(settings) => run(*settings).await,
        Command::Generate { checkout } => schema::write(&checkout),
    }
}

async fn run(settings: Settings) -> anyhow::Result<()> {
    let asked = std::env::var("RUST_LOG").ok().and_then(|levels| levels.parse::<Targets>().ok());
    tracing_subscriber::registry()
        .with(asked.unwrap_or_else(|| Targets::new().with_default(Level::INFO)))
        .with(tracing_subscriber::fmt::layer().with_ansi(std::io::stdout().is_terminal()))
        .init();
    turnout_model::tls::provider().install_default().ok();

    let client = kube::Client::try_default().await.context("cannot configure the Kubernetes client")?;
    let metrics = Metrics::new()?;
    let (index, assignments) = Index::new();
    let ready = Arc::new(AtomicBool::new(false));
    let listener = TcpListener::bind(&*settings.listen)
        .await
        .with_context(|| format!("cannot listen on {:?}", settings.listen))?;
    tokio::spawn(
        axum::serve(listener, metrics::router(metrics.clone(), index.clone(), ready.clone())).into_future(),
    );

    webhook::start(client.clone(), &settings, metrics.clone()).await?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut election =
        Election::new(client.clone(), &settings.lease, &settings.identity, settings.lease_duration);
    tokio::select! {
        () = election.win(|| ready.store(true, Ordering::Relaxed)) => {}
        _ = terminate.recv() => return Ok(()),
    }
    tracing::info!("leading");
    metrics.leader.set(1);

    let mut tasks = JoinSet::new();
    let lead = async {
        let listings = watch::start(&client, &settings.namespaces, &index, &metrics, &mut tasks);
        listings.of_any_namespace().await;
        tracing::info!("reconciling");
        ready.store(true, Ordering::Relaxed);
        let api = Api::new(client, &settings.identity, metrics.clone());
        reconcile::run(
            reconcile::Context { api, index, listings, metrics, settings },
            assignments,
            &mut tasks,
        )
        .await
    };
    let outcome = tokio::select! {
        error = lead => Err(error),
        () = election.hold() => return Err(anyhow!("lost the Lease; exiting, so that only the new leader acts")),
        _ = terminate.recv() => Ok(()),
    };
    tasks.shutdown().await;
    election.resign().await;
    outcome
}

/// Tells contents apart.
fn digest(bytes: &[u8]) -> String {
    hex::encode(&Sha256::digest(bytes)[..16])
}
