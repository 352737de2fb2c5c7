//! What all parts of a running switch share.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::{Mutex, watch},
    task::JoinHandle,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use turnout_model::Config;
use turnout_wire::Fault;

use crate::{
    access::KeyUse,
    engine::{Engine, Event},
    followers::Followers,
    memory::Memory,
    metrics::Metrics,
    stores::Stores,
    transports::plugin::Plugins,
};

/// A far end that is slow must not hold up the next config, which may revoke a key.
const WAIT_FOR_FOLLOWERS: Duration = Duration::from_secs(3);

/// Chosen once, at start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// No credentials, and loopback only.
    Development,
    Authenticated,
}

#[derive(Clone)]
pub struct Switch(Arc<Shared>);

pub struct Shared {
    pub engine: Engine,
    pub stores: Arc<Stores>,
    pub metrics: Arc<Metrics>,
    pub mode: Mode,
    pub memory: Memory,
    pub key_use: KeyUse,
    pub plugins: Plugins,
    /// Why the files, as they are now, were not applied.
    pub refused_files: watch::Sender<Option<String>>,
    pub followers: Followers,
    /// Cancelled when the drain begins: take no new work, and finish what was begun.
    pub stopping: CancellationToken,
    tasks: TaskTracker,
    config: watch::Sender<Arc<Config>>,
    configured: AtomicBool,
    applying: Mutex<()>,
    tls: watch::Sender<Option<Arc<rustls::ServerConfig>>>,
}

impl Deref for Switch {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Switch {
    pub fn new(engine: Engine, metrics: Arc<Metrics>, mode: Mode, plugins: Plugins) -> Self {
        Self(Arc::new(Shared {
            stores: Stores::new(engine.clone(), metrics.clone()),
            engine,
            metrics,
            mode,
            memory: Memory::default(),
            key_use: KeyUse::default(),
            plugins,
            refused_files: watch::Sender::new(None),
            followers: Followers::default(),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
            config: watch::Sender::new(Arc::default()),
            configured: AtomicBool::new(false),
            applying: Mutex::new(()),
            tls: watch::Sender::new(None),
        }))
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub fn watch_config(&self) -> watch::Receiver<Arc<Config>> {
        self.config.subscribe()
    }

    /// Returns once every later message and request meets this config, and the transports have taken it up.
    pub async fn apply(&self, config: Arc<Config>) -> Result<(), Fault> {
        let _one_at_a_time = self.applying.lock().await;
        self.stores.configure(config.clone()).await?;
        self.key_use.forget_withdrawn(&config);
        self.config.send_replace(config.clone());
        self.configured.store(true, Ordering::Relaxed);
        if tokio::time::timeout(WAIT_FOR_FOLLOWERS, self.followers.all_caught_up_with(&config)).await.is_err()
        {
            tracing::warn!("a transport is still taking up the new config");
        }
        self.engine
            .announce(Event::ConfigApplied { restart_required: Vec::new(), ts: jiff::Timestamp::now() });
        Ok(())
    }

    /// Why the switch should get no traffic now, if it should not.
    pub fn unready(&self) -> Option<&'static str> {
        let causes = [
            (self.stopping.is_cancelled(), "draining"),
            (self.metrics.store_up.get() == 0, "the store cannot be opened"),
            (!self.configured.load(Ordering::Relaxed), "waiting for a config"),
        ];
        causes.into_iter().find_map(|(holds, cause)| holds.then_some(cause))
    }

    /// What new HTTP and link connections are secured with.
    pub fn tls(&self) -> Option<Arc<rustls::ServerConfig>> {
        self.tls.borrow().clone()
    }

    pub fn set_tls(&self, tls: Arc<rustls::ServerConfig>) {
        self.tls.send_replace(Some(tls));
    }

    /// Runs a task that the drain waits for. It must end by itself soon after `stopping`.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        self.tasks.spawn(task)
    }

    /// Runs a task that is simply dropped when the drain begins.
    pub fn spawn_until_stopping(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }

    pub async fn drain(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
