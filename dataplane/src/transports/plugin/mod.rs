//! A host for RelayFabric's plugins, each a process of its own on a Unix `socket` of its own.
//!
//! A `session` serves one connection: what the plugin received goes through its `inbox` to the queue,
//! and deliveries leave by the `outbox`, `unanswered` until their result comes. The `registry` knows who is
//! connected. The `supervisor` keeps the plugin's `process` running: here, or under `turnout plugin-run`
//! in another container, which gets the plugin's config by `handoff`.

mod frames;
pub mod handoff;
mod inbox;
mod outbox;
pub mod process;
mod registry;
mod session;
mod socket;
pub mod supervisor;
mod translate;
mod unanswered;

use std::{sync::Arc, time::Duration};

pub use registry::{PluginReport, Plugins};
pub use socket::Options;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use turnout_model::{PluginSpec, Transport};
use turnout_wire::Code;

use self::{
    inbox::Inbox,
    process::{Program, Role},
    registry::Plugin,
    socket::{Launcher, Socket},
    supervisor::Supervisor,
};
use super::presence::Backoff;
use crate::switch::Switch;

const INTERFACE: &str = "plugin";
/// Those that have yet to say hello included. Any more wait to be accepted.
const MAX_CONNECTIONS: usize = 2 * session::MAX_SESSIONS;
/// After the session's own goodbye, and within the time that the switch has to drain.
const GRACE: Duration = Duration::from_secs(5);

/// What the connections of one plugin share.
struct Host {
    switch: Switch,
    spec: PluginSpec,
    plugin: Arc<Plugin>,
    inbox: Inbox,
    /// Tells the supervisor that the plugin is of no more use, though it may be running.
    given_up: watch::Sender<()>,
    stop: CancellationToken,
}

impl Host {
    fn count_refusal(&self, code: Code) {
        self.switch.metrics.count_refused_request(INTERFACE, code);
    }
}

pub async fn run(
    switch: Switch,
    transport: Transport,
    spec: PluginSpec,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let config = spec.config_with(&transport.secrets)?.to_string();
    let plugin = switch.plugins.add(&switch, &transport.name);
    let inbox = Inbox::open(&switch);
    let host = Arc::new(Host { switch, spec, plugin, inbox, given_up: watch::Sender::new(()), stop });
    let hosting = async {
        if let Some(sockets) = host.stop.run_until_cancelled(listen(&host)).await {
            serve(&host, sockets, &config).await;
        }
    };
    hosting.instrument(tracing::info_span!("plugin", transport = &*transport.name)).await;
    host.switch.plugins.remove(&transport.name);
    Ok(())
}

/// The plugin's socket, and the one for its handoff if it has one. In a cluster their directory comes
/// only with the next pod.
async fn listen(host: &Host) -> (Socket, Option<Socket>) {
    let (placement, mut backoff) = (&host.switch.plugins.placement, Backoff::default());
    let (path, uid) = (placement.socket(&host.plugin.name), placement.peer_uid(&host.spec));
    let bind = || {
        let is_handed_off = placement.launcher == Launcher::PluginRun;
        let socket = Socket::bind(&path, uid)?;
        anyhow::Ok((socket, is_handed_off.then(|| Socket::bind(&handoff::path(&path), uid)).transpose()?))
    };
    loop {
        match bind() {
            Ok(sockets) => return sockets,
            Err(error) => host.plugin.cannot_listen(error),
        }
        tokio::time::sleep(backoff.next_wait()).await;
    }
}

async fn serve(host: &Arc<Host>, (socket, handoff): (Socket, Option<Socket>), config: &str) {
    let program = Program {
        name: host.plugin.name.to_string(),
        socket: socket.path.clone(),
        command: host.spec.command.iter().map(Into::into).collect(),
        role: Role::Switch(host.spec.env.clone()),
    };
    tracing::info!(socket = %socket.path.display(), "waiting for the plugin");
    let done = CancellationToken::new();
    let sessions = async {
        host.stop.run_until_cancelled(accept(host, socket)).await;
        host.plugin.disconnected().await;
        done.cancel();
    };
    let launches = async {
        if let Some(handoff) = handoff {
            done.run_until_cancelled(handoff::offer(host, handoff, config)).await;
        } else if host.switch.plugins.placement.launcher == Launcher::Switch && !program.command.is_empty() {
            let supervisor = Supervisor { program: &program, config, grace: GRACE };
            supervisor.run(host.given_up.subscribe(), &done).await;
        }
    };
    tokio::join!(sessions, launches);
}

async fn accept(host: &Arc<Host>, mut socket: Socket) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let session = session::run(host.clone(), socket.accept(host).await);
        let open = host.switch.metrics.connections.with_label_values(&[INTERFACE]);
        let counted = async move {
            open.inc();
            session.await;
            open.dec();
            drop(place);
        };
        // A task of its own: it may still be waiting for room in the store when the transport has stopped.
        host.switch.spawn(counted.in_current_span());
    }
}
