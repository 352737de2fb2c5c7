//! `turnout plugin-install` and `turnout plugin-run`: a plugin's supervisor, outside the switch's process.

use std::{
    ffi::OsString,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use rustix::process::{getpid, set_child_subreaper};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tokio_util::sync::CancellationToken;

use crate::transports::{
    plugin::{
        handoff::Handoff,
        process::{Program, Role},
        supervisor::Supervisor,
    },
    presence::Backoff,
};

/// Within Kubernetes' default grace period of 30 s.
const GRACE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Install {
    /// The directory to copy it into
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

impl Install {
    pub fn run(self) -> anyhow::Result<()> {
        // By way of another name, since a copy that is running cannot be written to.
        let (partial, installed) = (self.directory.join(".turnout.partial"), self.directory.join("turnout"));
        let install = || {
            fs::create_dir_all(&self.directory)?;
            fs::copy(std::env::current_exe()?, &partial)?;
            fs::set_permissions(&partial, Permissions::from_mode(0o755))?;
            fs::rename(&partial, &installed)
        };
        install().with_context(|| format!("cannot install {}", installed.display()))
    }
}

#[derive(clap::Args)]
pub struct Run {
    /// The name of the plugin's transport
    #[arg(long)]
    name: String,
    /// DIR/NAME/plugin.sock, where DIR is the switch's --plugin-dir
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// The plugin's program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Run {
    pub async fn run(self) -> anyhow::Result<()> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        // As PID 1 it is already. In a pod that shares its process namespace it is not PID 1.
        set_child_subreaper(Some(getpid())).context("cannot adopt the plugin's orphans")?;
        let Self { name, socket, command } = self;
        let program = Program { name, socket: std::path::absolute(socket)?, command, role: Role::Init };
        let stop = CancellationToken::new();
        let signalled = async {
            tokio::select! {
                _ = terminate.recv() => stop.cancel(),
                _ = interrupt.recv() => stop.cancel(),
            }
        };
        tokio::join!(signalled, supervise(&program, &stop));
        Ok(())
    }
}

async fn supervise(program: &Program, stop: &CancellationToken) {
    while let Some((handoff, config)) = stop.run_until_cancelled(wait_for_switch(&program.socket)).await {
        let (outdated, (give_up, given_up)) = (stop.child_token(), watch::channel(()));
        let follow = async {
            outdated.run_until_cancelled(handoff.follow(give_up)).await;
            outdated.cancel();
        };
        let supervisor = Supervisor { program, config: &config, grace: GRACE };
        tokio::join!(follow, supervisor.run(given_up, &outdated));
    }
}

async fn wait_for_switch(socket: &Path) -> (Handoff, String) {
    let (mut backoff, mut last_cause) = (Backoff::default(), String::new());
    loop {
        let cause = match Handoff::take(socket).await {
            Ok(taken) => return taken,
            Err(error) => format!("{error:#}"),
        };
        if cause != last_cause {
            tracing::info!(cause, "waiting for the switch");
            last_cause = cause;
        }
        tokio::time::sleep(backoff.next_wait()).await;
    }
}
