//! One run of a plugin's command, in a process group of its own that outlives neither it nor us.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::PathBuf,
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::Context;
use rustix::process::{Pid, Signal, WaitOptions, getpgid, kill_process, kill_process_group, wait, waitpid};
use tokio::signal::unix::{SignalKind, signal};

use crate::admin::socket::ShortPath;

/// All that a plugin gets of the switch's environment, where keys may be under any name.
const INHERITED: &[&str] = &[
    "HOME",
    "LANG",
    "LD_LIBRARY_PATH",
    "LOGNAME",
    "PATH",
    "PYTHONPATH",
    "RUST_LOG",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "TMPDIR",
    "TZ",
    "USER",
    "VIRTUAL_ENV",
];
const INHERITED_PREFIXES: &[&str] = &["LC_", "XDG_"];

/// Waits for the end of a pipe that only we hold, which comes however we die, then kills its group.
const GUARD_SCRIPT: &str = "trap '' HUP INT TERM; read -r _; kill -s KILL 0";

/// What the supervising process is.
pub enum Role {
    /// The switch. The plugin gets these variables, and few of the switch's own.
    Switch(BTreeMap<String, String>),
    /// `turnout plugin-run`. Its environment is meant for the plugin, and every child is its to reap.
    Init,
}

pub struct Program {
    pub name: String,
    pub socket: PathBuf,
    pub command: Vec<OsString>,
    pub role: Role,
}

fn is_inherited(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| {
        INHERITED.contains(&name) || INHERITED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    })
}

impl Program {
    /// Not tokio's `Command`, which could not share the reaping with an init.
    pub(super) fn start(&self, config: &str) -> anyhow::Result<Process> {
        let (program, arguments) = self.command.split_first().context("the command is empty")?;
        let mut command = Command::new(program);
        if let Role::Switch(variables) = &self.role {
            command
                .env_clear()
                .envs(std::env::vars_os().filter(|(name, _)| is_inherited(name)))
                .envs(variables);
        }
        let socket =
            ShortPath::new(&self.socket).context("cannot open the directory of the plugin's socket")?;
        command
            .args(arguments)
            .env("RELAYFABRIC_SOCKET", &socket.path)
            .env("RELAYFABRIC_PLUGIN_NAME", &self.name)
            .env("RELAYFABRIC_PLUGIN_CONFIG", config)
            .env("PYTHONUNBUFFERED", "1")
            .stdin(Stdio::null());
        let child_ended = signal(SignalKind::child())?;
        let is_init = matches!(self.role, Role::Init);
        // A plugin's image may have no shell, but there the end of the container does the guard's work.
        let guard = guard().map(Some).or_else(|error| if is_init { Ok(None) } else { Err(error) });
        let guard = guard.context("cannot run /bin/sh to guard the plugin's processes")?;
        let group = guard.as_ref().and_then(|guard| Pid::from_raw(guard.id()? as i32));
        let child = command.process_group(Pid::as_raw(group)).spawn();
        let pid = Pid::from_child(&child.with_context(|| format!("cannot run {program:?}"))?);
        Ok(Process {
            pid,
            group: group.unwrap_or(pid),
            is_init,
            child_ended,
            status: None,
            _guard: guard,
            _socket: socket,
        })
    }
}

/// The leader of a new process group.
fn guard() -> io::Result<tokio::process::Child> {
    let mut shell = tokio::process::Command::new("/bin/sh");
    shell.args(["-c", GUARD_SCRIPT]).env_clear().stdin(Stdio::piped()).process_group(0).spawn()
}

/// Dropping it kills what is left of its group.
pub(super) struct Process {
    pub pid: Pid,
    group: Pid,
    is_init: bool,
    child_ended: tokio::signal::unix::Signal,
    status: Option<ExitStatus>,
    _guard: Option<tokio::process::Child>,
    _socket: ShortPath,
}

impl Process {
    /// Cancel-safe.
    pub async fn exited(&mut self) -> ExitStatus {
        loop {
            self.reap();
            if let Some(status) = self.status {
                return status;
            }
            self.child_ended.recv().await;
        }
    }

    fn reap(&mut self) {
        let (only, now) = (Some(self.pid), WaitOptions::NOHANG);
        while self.status.is_none()
            && let Ok(Some((pid, status))) = if self.is_init { wait(now) } else { waitpid(only, now) }
        {
            self.status = (pid == self.pid).then(|| ExitStatus::from_raw(status.as_raw()));
        }
    }

    /// Asks with SIGTERM, and after `grace` no longer asks.
    pub async fn end(&mut self, grace: Duration) -> ExitStatus {
        self.signal(Signal::TERM);
        if tokio::time::timeout(grace, self.exited()).await.is_err() {
            self.signal(Signal::KILL);
        }
        self.exited().await
    }

    fn signal(&self, signal: Signal) {
        let _ = kill_process_group(self.group, signal);
        if self.status.is_none() && getpgid(Some(self.pid)) != Ok(self.group) {
            let _ = kill_process(self.pid, signal);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
