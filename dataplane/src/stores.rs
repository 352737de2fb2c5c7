//! Which store stands behind the engine, and moving from one to another without stranding a backlog.
//!
//! The data directory is always open. It holds what belongs to this process alone, which includes a note
//! of the stream that the queue is in, if it is in one.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Mutex, watch},
    task::JoinHandle,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use turnout_model::{Config, JetStream};
use turnout_wire::Fault;

use crate::{
    engine::{Engine, desk::Desk, wall_clock, windows::Windows},
    jetstream::{Follower, Replica},
    metrics::Metrics,
    store::STREAM_NOTE,
};

const BETWEEN_TRIES: Duration = Duration::from_secs(1);
/// How long a new config waits to say whether its store is in use.
const WAIT_FOR_THE_MOVE: Duration = Duration::from_secs(3);
const MOVING: &str = "moving to the store that spec.store names";

#[derive(Clone, Serialize, Deserialize)]
struct Note {
    stream: String,
    urls: Vec<String>,
    store_id: u64,
}

enum Current {
    Local,
    JetStream(Box<Running>),
    /// None is in use: the queue is in the stream noted, or there is no queue yet.
    Absent(Option<Note>),
}

struct Running {
    settings: JetStream,
    note: Note,
    engine: Engine,
    stop: CancellationToken,
    task: JoinHandle<()>,
    _noting: AbortOnDropHandle<()>,
}

struct State {
    config: Arc<Config>,
    /// `None` while the first config is to decide.
    current: Option<Current>,
    mover: Option<AbortOnDropHandle<()>>,
}

pub struct Stores {
    /// The data directory, whichever store has the queue.
    pub local: Engine,
    /// What the rest of the switch uses.
    front: Engine,
    metrics: Arc<Metrics>,
    state: Mutex<State>,
    /// Why the store in use is not the one that the config names.
    problem: watch::Sender<Option<String>>,
}

impl State {
    fn is_settled(&self) -> bool {
        match (&self.current, &self.config.settings.jetstream) {
            (Some(Current::Local), None) => true,
            (Some(Current::JetStream(running)), Some(wanted)) => running.settings == *wanted,
            _ => false,
        }
    }
}

/// A store that a move would leave.
struct Behind {
    engine: Engine,
    name: String,
}

impl Behind {
    async fn ensure_empty(self) -> anyhow::Result<Self> {
        let name = &self.name;
        let lanes = self.engine.snapshot().await.with_context(|| format!("cannot look into {name}"))?.lanes;
        let open: u64 = lanes.iter().map(|lane| lane.pending + lane.attempting).sum();
        let letters: u64 = lanes.iter().flat_map(|lane| lane.letters.values()).sum();
        ensure!(
            open + letters == 0,
            "{name} stays in use while it holds {open} deliveries and {letters} dead letters: let the \
             deliveries drain, and replay or purge the dead letters"
        );
        Ok(self)
    }
}

impl Stores {
    /// `front` must so far lead to the data directory.
    pub fn new(front: Engine, metrics: Arc<Metrics>) -> Arc<Self> {
        let state = Mutex::new(State { config: Arc::default(), current: Some(Current::Local), mover: None });
        Arc::new(Self { local: front.pinned(), front, metrics, state, problem: watch::Sender::new(None) })
    }

    /// For a switch that may have left its queue in a stream when it last ran.
    pub async fn choose_at_first_config(&self) {
        self.state.lock().await.current = None;
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().clone()
    }

    /// The config applies at once, on the store in use. If it names another, the move follows when it can.
    pub async fn configure(self: &Arc<Self>, config: Arc<Config>) -> Result<(), Fault> {
        let mut state = self.state.lock().await;
        state.mover = None;
        self.local.configure(config.clone()).await?;
        match &state.current {
            Some(Current::JetStream(running)) => running.engine.configure(config.clone()).await?,
            Some(_) => {}
            None => state.current = Some(self.at_start(&config).await?),
        }
        state.config = config;
        if state.is_settled() {
            self.problem.send_replace(None);
            return Ok(());
        }
        self.problem.send_replace(Some(MOVING.into()));
        let mut problem = self.problem.subscribe();
        state.mover = Some(AbortOnDropHandle::new(tokio::spawn(self.clone().keep_trying())));
        drop(state);
        let _ = tokio::time::timeout(WAIT_FOR_THE_MOVE, problem.changed()).await;
        Ok(())
    }

    async fn at_start(&self, config: &Config) -> Result<Current, Fault> {
        let note = self.local.state_under(STREAM_NOTE.into()).await?.pop();
        let note: Option<Note> = note.and_then(|(_, json)| serde_json::from_slice(&json).ok());
        if note.is_none()
            && (config.settings.jetstream.is_none() || !self.local.snapshot().await?.lanes.is_empty())
        {
            return Ok(Current::Local);
        }
        self.metrics.store_up.set(0);
        self.front.lead_to(&self.front.sibling().0);
        self.local.dismiss();
        Ok(Current::Absent(note))
    }

    async fn keep_trying(self: Arc<Self>) {
        while let Err(error) = self.try_moving().await {
            let problem = Some(format!("spec.store: {error:#}"));
            if self.problem.send_replace(problem.clone()) != problem {
                tracing::error!(error = format!("{error:#}"), "cannot use the store that the config names");
            }
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
        self.problem.send_replace(None);
    }

    /// It may be cancelled only by one who holds the state, so never in the middle of the swap.
    async fn try_moving(self: &Arc<Self>) -> anyhow::Result<()> {
        let config = self.state.lock().await.config.clone();
        let Some(settings) = config.settings.jetstream.clone() else {
            return self.move_to_local(&mut *self.state.lock().await).await;
        };
        if matches!(self.state.lock().await.current, Some(Current::Local)) {
            self.leaving_local().await?;
        }
        let follower = Follower::open(&settings).await?;
        let note = Note {
            stream: settings.stream.clone(),
            urls: settings.spec.urls.clone(),
            store_id: follower.store_id(),
        };
        let mut state = self.state.lock().await;
        let behind = self.left_behind(&state, &note).await?;
        let (metrics, events) = (self.metrics.clone(), self.front.announcer());
        let desk = Desk {
            config,
            now: wall_clock(),
            alias_key: [0; 32],
            windows: Windows::default(),
            metrics,
            events,
        };
        let mut replica = Replica::new(settings.clone(), follower, desk);
        replica.greet().await?;
        let (engine, commands) = self.front.sibling();
        self.swap(behind, &engine, Some(&note)).await?;
        self.retire(&mut state).await;
        self.metrics.store_up.set(1);
        let stop = CancellationToken::new();
        let _noting = AbortOnDropHandle::new(tokio::spawn(self.clone().keep_note_true(replica.store_id())));
        let task = tokio::spawn(replica.run(commands, stop.clone()));
        tracing::info!(stream = settings.stream, "the queue is in JetStream");
        state.current =
            Some(Current::JetStream(Running { settings, note, engine, stop, task, _noting }.into()));
        Ok(())
    }

    /// The store that a move to `new` leaves, if it leaves one.
    async fn left_behind(&self, state: &State, new: &Note) -> anyhow::Result<Option<Behind>> {
        match &state.current {
            Some(Current::Local) => self.leaving_local().await.map(Some),
            Some(Current::JetStream(running)) if running.note.store_id != new.store_id => {
                self.leaving_stream(running).await.map(Some)
            }
            Some(Current::Absent(Some(old))) if old.store_id != new.store_id => {
                ensure!((&old.stream, &old.urls) == (&new.stream, &new.urls), elsewhere(old));
                self.metrics.store_damage.inc();
                tracing::error!(stream = old.stream, "the stream was deleted or emptied; its queue is lost");
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    /// Fails unless it may be left.
    async fn leaving_local(&self) -> anyhow::Result<Behind> {
        Behind { engine: self.local.clone(), name: "the data directory".to_owned() }.ensure_empty().await
    }

    /// Fails unless it may be left.
    async fn leaving_stream(&self, running: &Running) -> anyhow::Result<Behind> {
        let name = format!("the stream {}", running.note.stream);
        let behind = Behind { engine: running.engine.clone(), name }.ensure_empty().await?;
        // Another replica could take a message just as this one leaves, and be left alone with it.
        let is_alone = self.metrics.replicas.get() <= 1;
        ensure!(is_alone, "{} stays in use until its other replicas have stopped", behind.name);
        Ok(behind)
    }

    async fn move_to_local(&self, state: &mut State) -> anyhow::Result<()> {
        let behind = match &state.current {
            Some(Current::Absent(Some(old))) => bail!(elsewhere(old)),
            Some(Current::JetStream(running)) => Some(self.leaving_stream(running).await?),
            _ => None,
        };
        // The data directory takes nothing before the move is certain, or both stores could end up with a backlog.
        self.swap(behind, &self.front.sibling().0, None).await?;
        self.retire(state).await;
        self.front.lead_to(&self.local);
        self.metrics.store_up.set(1);
        self.metrics.replicas.set(1);
        state.current = Some(Current::Local);
        tracing::info!("the queue is in the data directory");
        Ok(())
    }

    /// Turns the front to `new`, and back if the store left behind took a message at the last moment.
    async fn swap(&self, behind: Option<Behind>, new: &Engine, note: Option<&Note>) -> anyhow::Result<()> {
        let before = self.front.pinned();
        self.front.lead_to(new);
        before.dismiss();
        let finish = async {
            if let Some(behind) = behind {
                behind.ensure_empty().await?;
            }
            self.write_note(note).await
        };
        finish.await.inspect_err(|_| self.front.lead_to(&before))
    }

    async fn write_note(&self, note: Option<&Note>) -> anyhow::Result<()> {
        Ok(self.local.set_state(STREAM_NOTE.into(), note.map(serde_json::to_vec).transpose()?).await?)
    }

    /// A stream that is deleted while in use is made again, and is then another store under the same name.
    async fn keep_note_true(self: Arc<Self>, mut store_id: watch::Receiver<u64>) {
        while store_id.changed().await.is_ok() {
            let mut state = self.state.lock().await;
            let Some(Current::JetStream(running)) = &mut state.current else { return };
            running.note.store_id = *store_id.borrow_and_update();
            if let Err(error) = self.write_note(Some(&running.note)).await {
                tracing::warn!(%error, "cannot note that the stream was made again");
            }
        }
    }

    async fn retire(&self, state: &mut State) {
        if let Some(Current::JetStream(running)) = state.current.replace(Current::Absent(None)) {
            running.stop.cancel();
            let _ = running.task.await;
        }
    }

    /// Finishes the commands already sent to a stream, and ends this replica's session in it.
    pub async fn stop(&self) {
        let mut state = self.state.lock().await;
        state.mover = None;
        self.retire(&mut state).await;
    }
}

fn elsewhere(old: &Note) -> String {
    format!(
        "the queue is in the stream {} at {}: go back to that, and make the change while the switch runs, so \
         that it can check for a backlog; to abandon the queue, delete the data directory",
        old.stream,
        old.urls.join(", ")
    )
}
