//! The engine's thread: it feeds the core commands and the time, and reopens the store after a failure.

use std::{
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use tokio::sync::{broadcast, mpsc};
use tokio_util::sync::CancellationToken;
use turnout_model::Config;

use super::{Command, Engine, Event, between, core::Core, wall_clock};
use crate::{
    metrics::Metrics,
    store::{self, DataDir, StoreError},
};

const COMMANDS_PER_TURN: usize = 4096;
const PAUSE_BEFORE_REOPENING: Duration = Duration::from_secs(1);
const BETWEEN_SALVAGES: Duration = Duration::from_secs(60);
/// Bounds how late an alarm is when the wall clock jumps during the sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

pub struct Worker {
    stop: CancellationToken,
    thread: thread::JoinHandle<store::Result<()>>,
}

impl Worker {
    /// Opens the queue in `data_dir`. It routes nothing until it is configured.
    pub async fn start(data_dir: &Path, metrics: Arc<Metrics>) -> anyhow::Result<(Engine, Self)> {
        let (engine, commands) = Engine::channel();
        let stop = CancellationToken::new();
        let (dir, events) = (DataDir::lock(data_dir)?, engine.events.clone());
        let mut thread =
            Thread { salvaged: None, dir, commands, events, metrics, stop: stop.clone(), config: None };
        let (opened, opening) = tokio::sync::oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            let core = thread
                .open()
                .or_else(|error| if thread.salvage(&error)? { thread.open() } else { Err(error) })?;
            let _ = opened.send(());
            runtime.block_on(thread.run(core))
        })?;
        let worker = Self { stop, thread };
        if opening.await.is_err() {
            worker
                .stop()
                .await
                .with_context(|| format!("cannot open the queue in {}", data_dir.display()))?;
            anyhow::bail!("the engine ended as it started");
        }
        Ok((engine, worker))
    }

    /// Finishes the commands already sent, commits, and closes the store.
    pub async fn stop(self) -> anyhow::Result<()> {
        self.stop.cancel();
        let ended = tokio::task::spawn_blocking(move || self.thread.join()).await?;
        Ok(ended.ok().context("the engine panicked")??)
    }
}

struct Thread {
    dir: DataDir,
    commands: mpsc::UnboundedReceiver<Command>,
    events: broadcast::Sender<Event>,
    metrics: Arc<Metrics>,
    stop: CancellationToken,
    /// The latest one asked for, which a reopened core starts on.
    config: Option<Arc<Config>>,
    salvaged: Option<Instant>,
}

impl Thread {
    fn open(&self) -> store::Result<Core> {
        let mut core = Core::load(self.dir.open()?, wall_clock(), self.metrics.clone(), self.events.clone())?;
        if let Some(config) = &self.config {
            core.configure(config.clone());
        }
        self.metrics.store_up.set(1);
        Ok(core)
    }

    /// Rebuilds the store if that is what the error calls for, and says whether it did.
    fn salvage(&mut self, error: &StoreError) -> store::Result<bool> {
        let StoreError::Damaged(damage) = error else { return Ok(false) };
        if self.salvaged.is_some_and(|at| at.elapsed() < BETWEEN_SALVAGES) {
            return Ok(false);
        }
        self.salvaged = Some(Instant::now());
        self.metrics.store_damage.inc();
        let report = self.dir.salvage().map_err(|cause| {
            StoreError::Damaged(format!(
                "{damage}; it cannot be salvaged either, so restore a backup ({cause})"
            ))
        })?;
        tracing::error!(%error, %report, "salvaged what could be read of the store; messages may be lost");
        Ok(true)
    }

    async fn run(mut self, core: Core) -> store::Result<()> {
        let mut opened = Ok(core);
        loop {
            let served = match opened {
                Ok(core) => self.serve(core).await,
                Err(error) => Err(error),
            };
            let Err(error) = served else { return Ok(()) };
            self.metrics.store_up.set(0);
            self.metrics.store_failures.inc();
            tracing::error!(%error, "the store failed; refusing all work until it opens again");
            self.refuse_for(PAUSE_BEFORE_REOPENING).await;
            if self.stop.is_cancelled() {
                return Err(error);
            }
            opened = self.salvage(&error).and_then(|_| self.open());
        }
    }

    async fn serve(&mut self, mut core: Core) -> store::Result<()> {
        let mut commands = Vec::new();
        loop {
            let idle =
                core.next_turn().map_or(LONGEST_SLEEP, |at| between(wall_clock(), at).min(LONGEST_SLEEP));
            if self.stop.is_cancelled() {
                self.commands.close();
            }
            tokio::select! {
                biased;
                count = self.commands.recv_many(&mut commands, COMMANDS_PER_TURN) => if count == 0 {
                    return core.commit();
                },
                () = tokio::task::yield_now(), if idle.is_zero() => {}
                () = tokio::time::sleep(idle) => {}
                () = self.stop.cancelled() => {}
            }
            commands.iter().for_each(|command| self.note_config(command));
            core.turn(wall_clock(), commands.drain(..))?;
        }
    }

    /// Dropping a command tells its sender that the switch is unavailable.
    async fn refuse_for(&mut self, pause: Duration) {
        let refuse = async {
            while let Some(command) = self.commands.recv().await {
                self.note_config(&command);
                if let Command::Configure(_, done) = command {
                    let _ = done.send(());
                }
            }
            self.stop.cancel();
        };
        let _ = tokio::time::timeout(pause, refuse).await;
    }

    fn note_config(&mut self, command: &Command) {
        if let Command::Configure(config, _) = command {
            self.config = Some(config.clone());
        }
    }
}
