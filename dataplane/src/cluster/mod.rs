//! A switch in a pod: it takes its config from the operator, and can restart without it.
//!
//! `listener` takes pushes over mutual TLS, `saved` is what the volume keeps of the last one, and `mount`
//! is the Secret that supplies the certificates and, until the first push, the keys.

mod listener;
mod mount;
mod saved;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{net::TcpListener, sync::Mutex, task::block_in_place};
use turnout_model::{
    Config, Key, Resources, compile,
    push::{self, Credentials, KeyUse, MAX_PEERS, PodState, Push},
};
use turnout_wire::Fault;

use self::{mount::Mount, saved::Saved};
use crate::{listen, switch::Switch, watch::FileWatch};

const STATE_KEY: &str = "cluster/config";

#[derive(clap::Args)]
#[group(id = "in_cluster")]
pub struct Options {
    /// Run as a pod of the operator's, with its Secret mounted here, and listen on every address
    #[arg(long, value_name = "DIR", conflicts_with_all = ["files", "tls_cert", "host"], help_heading = "In a cluster")]
    cluster: Option<PathBuf>,
    /// The port on which the operator pushes the config
    #[arg(long, env = "TURNOUT_PUSH_PORT", default_value_t = push::PORT, value_name = "PORT", help_heading = "In a cluster")]
    push_port: u16,
}

impl Options {
    pub fn is_on(&self) -> bool {
        self.cluster.is_some()
    }

    /// False if the switch is not in a cluster, and so needs another source of config.
    pub async fn follow(&self, switch: &Switch, host: IpAddr) -> anyhow::Result<bool> {
        let Some(directory) = self.cluster.clone() else { return Ok(false) };
        start(switch, directory, listen::bind("push", (host, self.push_port).into())?).await?;
        Ok(true)
    }
}

/// Both families, where the kernel has IPv6: a cluster may use either.
pub fn every_address() -> IpAddr {
    let has_ipv6 = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
    if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

/// Applies the last config, if there is one, and then follows the mounted Secret and the operator.
async fn start(switch: &Switch, directory: PathBuf, push_port: TcpListener) -> anyhow::Result<()> {
    let mut watch = FileWatch::new(std::slice::from_ref(&directory))?;
    let mount = Mount::read(&directory)?;
    let saved = Saved::load(switch).await?;
    let version = saved.as_ref().map_or(0, |saved| saved.version);
    let pod = Arc::new(Pod {
        switch: switch.clone(),
        started: Instant::now(),
        push_tls: tokio::sync::watch::Sender::new(mount.push_tls.clone()),
        held: Mutex::new(Held { version, digest: None, restored: saved }),
    });
    pod.mounted(mount).await?;
    listener::start(pod.clone(), push_port);

    switch.spawn_until_stopping(async move {
        loop {
            watch.changed().await;
            let refresh = async { anyhow::Ok(pod.mounted(Mount::read(&directory)?).await?) };
            if let Err(error) = refresh.await {
                pod.switch.metrics.reload_failures.inc();
                tracing::error!(error = format!("{error:#}"), "keeping the old certificates and keys");
            }
        }
    });
    Ok(())
}

struct Pod {
    switch: Switch,
    started: Instant,
    push_tls: tokio::sync::watch::Sender<Arc<rustls::ServerConfig>>,
    held: Mutex<Held>,
}

struct Held {
    version: u64,
    digest: Option<String>,
    /// The config from the volume, until a push replaces it.
    restored: Option<Saved>,
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("the push replaces version {replaces}, but the pod has {version}")]
    Overtaken { replaces: u64, version: u64 },
    #[error("{0}")]
    Failed(#[from] Fault),
}

impl Pod {
    async fn mounted(&self, Mount { tls, push_tls, credentials }: Mount) -> Result<(), Fault> {
        self.switch.set_tls(tls);
        self.push_tls.send_replace(push_tls);
        self.restore(&credentials).await
    }

    /// Again for each refresh of the mount, which after a restart may lag behind the volume.
    async fn restore(&self, credentials: &Credentials) -> Result<(), Fault> {
        let held = self.held.lock().await;
        let Some(saved) = &held.restored else { return Ok(()) };
        self.switch.apply(self.compile(&saved.with(credentials))).await?;
        tracing::info!(version = saved.version, "running on the config from the volume");
        Ok(())
    }

    async fn push(&self, Push { replaces, digest, resources }: Push<Resources>) -> Result<PodState, Refusal> {
        let mut held = self.held.lock().await;
        if replaces != held.version {
            return Err(Refusal::Overtaken { replaces, version: held.version });
        }
        // From here on the old digest is untrue, even if this fails or the operator hangs up.
        *held = Held { version: replaces.wrapping_add(1), digest: None, restored: None };
        let config = self.compile(&resources);
        let saved = Saved::new(held.version, resources, &config).store(&self.switch).await;
        // A revocation takes effect even when the volume cannot be written.
        self.switch.apply(config.clone()).await?;
        saved?;
        held.digest = Some(digest);
        tracing::info!(version = held.version, routes = config.routes().count(), "config applied");
        Ok(self.describe(&held))
    }

    async fn state(&self) -> PodState {
        self.describe(&*self.held.lock().await)
    }

    fn compile(&self, resources: &Resources) -> Arc<Config> {
        block_in_place(|| compile(resources, Some(&self.switch.config()))).into()
    }

    fn describe(&self, held: &Held) -> PodState {
        let config = self.switch.config();
        let old_keys = config.clients().flat_map(|client| client.keys.iter().skip(1));
        PodState {
            version: held.version,
            digest: held.digest.clone(),
            store_problem: self.switch.stores.problem(),
            old_keys: old_keys.map(|key| (key.fingerprint(), self.use_of(key))).collect(),
        }
    }

    fn use_of(&self, key: &Key) -> KeyUse {
        let usage = self.switch.key_use.usage(key);
        let connected = usage.connected.into_values().map(|peer| (peer, Duration::ZERO));
        let recent =
            usage.recent.into_iter().map(|(from, at)| (from.to_canonical().to_string(), at.elapsed()));
        let mut peers: Vec<_> = connected.chain(recent).collect();
        peers.sort_by_key(|(_, idle)| *idle);
        peers.truncate(MAX_PEERS);
        KeyUse {
            // Nothing is known of the time before this process.
            idle: peers.first().map_or(self.started.elapsed(), |(_, idle)| *idle),
            // Of two entries for one peer, the less idle comes last and stays.
            peers: peers.into_iter().rev().collect(),
        }
    }
}
