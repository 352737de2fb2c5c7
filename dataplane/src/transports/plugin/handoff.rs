//! How a plugin's config gets from the switch to `turnout plugin-run`.
//!
//! Beside the plugin's socket is a second one, for the same user, so the secrets are never in a file.
//! The switch writes the config as one line of JSON, and then an empty line each time it gives up on the
//! running plugin. The config holds for as long as the connection does.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::Context;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::watch,
};
use tokio_util::codec::{FramedRead, LinesCodec};

use super::{Host, MAX_CONNECTIONS, socket::Socket};
use crate::admin::socket::ShortPath;

/// More than an environment can hold.
const MAX_CONFIG_BYTES: usize = 4 << 20;

pub(super) fn path(plugin_socket: &Path) -> PathBuf {
    plugin_socket.with_file_name("config.sock")
}

/// The switch's side. Dropping it withdraws the config.
pub(super) async fn offer(host: &Host, mut socket: Socket, config: &str) {
    let mut takers = FuturesUnordered::new();
    loop {
        tokio::select! {
            stream = socket.accept(host), if takers.len() < MAX_CONNECTIONS => {
                takers.push(inform(stream, config, host.given_up.subscribe()));
            }
            Some(_) = takers.next() => {}
        }
    }
}

async fn inform(mut stream: UnixStream, config: &str, mut given_up: watch::Receiver<()>) -> io::Result<()> {
    stream.write_all(config.as_bytes()).await?;
    loop {
        stream.write_all(b"\n").await?;
        tokio::select! {
            Ok(()) = given_up.changed() => {}
            // The other side has nothing to say, so it has gone.
            _ = stream.read_u8() => return Ok(()),
        }
    }
}

/// The side of `turnout plugin-run`.
pub struct Handoff(FramedRead<UnixStream, LinesCodec>);

impl Handoff {
    /// Returns the config too. The plugin's socket is listening by now.
    pub async fn take(plugin_socket: &Path) -> anyhow::Result<(Self, String)> {
        let path = path(plugin_socket);
        let stream = async { UnixStream::connect(&ShortPath::new(&path)?.path).await }.await;
        let stream = stream.with_context(|| format!("cannot connect to {}", path.display()))?;
        let mut lines = FramedRead::new(stream, LinesCodec::new_with_max_length(MAX_CONFIG_BYTES));
        let uid = rustix::process::geteuid().as_raw();
        let config = lines.next().await;
        let config =
            config.with_context(|| format!("the switch hung up: is the plugin's peerUid {uid}?"))??;
        Ok((Self(lines), config))
    }

    /// Returns when the config no longer holds: it has changed, or the switch has gone.
    pub async fn follow(mut self, given_up: watch::Sender<()>) {
        while let Some(Ok(_)) = self.0.next().await {
            given_up.send_replace(());
        }
    }
}
