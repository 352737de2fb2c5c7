//! Where plugins' sockets are, and who may connect to them.

use std::{
    fs::{self, DirBuilder, Permissions},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::Context;
use axum::serve::Listener;
use tokio::net::{UnixListener, UnixStream};
use turnout_model::PluginSpec;
use turnout_wire::Code;

use super::{Host, Plugins};
use crate::admin::socket::ShortPath;

#[derive(clap::Args)]
#[group(id = "plugins")]
pub struct Options {
    /// Launch no plugin: listen on DIR/NAME/plugin.sock for each, and leave it to `turnout plugin-run`
    #[arg(long, env = "TURNOUT_PLUGIN_DIR", value_name = "DIR")]
    plugin_dir: Option<PathBuf>,
}

impl Options {
    pub fn open(&self, data_dir: &Path, is_in_cluster: bool) -> anyhow::Result<Plugins> {
        let (directory, launcher) = match &self.plugin_dir {
            Some(directory) => (directory.clone(), Launcher::PluginRun),
            // The switch's container holds the keys and the queue, so no resource may run a command in it.
            None if is_in_cluster => (data_dir.join("plugins.d"), Launcher::Nobody),
            None => (data_dir.join("plugins.d"), Launcher::Switch),
        };
        Ok(Plugins::new(Placement { directory: std::path::absolute(directory)?, launcher }))
    }
}

impl Plugins {
    /// For a switch that has no transports of its own.
    pub fn none() -> Self {
        Self::new(Placement { directory: PathBuf::new(), launcher: Launcher::Nobody })
    }
}

/// Who runs a plugin's `command`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Launcher {
    Switch,
    PluginRun,
    Nobody,
}

pub(super) struct Placement {
    directory: PathBuf,
    pub launcher: Launcher,
}

fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

impl Placement {
    pub fn socket(&self, name: &str) -> PathBuf {
        match self.launcher {
            Launcher::PluginRun => self.directory.join(name).join("plugin.sock"),
            Launcher::Switch | Launcher::Nobody => self.directory.join(format!("{name}.sock")),
        }
    }

    pub fn peer_uid(&self, spec: &PluginSpec) -> u32 {
        let container = spec.security_context.as_ref().filter(|_| self.launcher == Launcher::PluginRun);
        spec.peer_uid.or_else(|| container?.run_as_user?.try_into().ok()).unwrap_or_else(own_uid)
    }
}

/// A listening socket for one user. Its file goes when it is dropped.
pub(super) struct Socket {
    pub path: PathBuf,
    listener: UnixListener,
    peer_uid: u32,
}

impl Socket {
    pub fn bind(path: &Path, peer_uid: u32) -> anyhow::Result<Self> {
        let bind = || {
            if let Some(directory) = path.parent() {
                DirBuilder::new().recursive(true).mode(0o711).create(directory)?;
            }
            // Left by a crash. If it is there and cannot be removed, binding says so.
            let _ = fs::remove_file(path);
            let listener = UnixListener::bind(&ShortPath::new(path)?.path)?;
            let mode = if peer_uid == own_uid() { 0o600 } else { 0o666 };
            fs::set_permissions(path, Permissions::from_mode(mode)).map(|()| listener)
        };
        let listener = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self { path: path.to_owned(), listener, peer_uid })
    }

    /// Any other user is disconnected before a byte is read or written.
    pub async fn accept(&mut self, host: &Host) -> UnixStream {
        loop {
            let (stream, _) = Listener::accept(&mut self.listener).await;
            let uid = stream.peer_cred().ok().map(|peer| peer.uid());
            if uid == Some(self.peer_uid) {
                return stream;
            }
            host.count_refusal(Code::Unauthenticated);
            tracing::warn!(uid, expected = self.peer_uid, "refused a user that is not the plugin's peerUid");
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
