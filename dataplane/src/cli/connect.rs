//! The options by which a command reaches a switch's link port.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use bytes::Bytes;
use turnout_client::{Authority, Client, Options, Status};
use turnout_model::parse_keys;

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connect {
    /// The switch's link port
    #[arg(long, env = "TURNOUT_SERVER", value_name = "HOST:PORT", default_value = "localhost:8900")]
    server: String,
    /// A SwitchSecret's keys, of which the first is used [default: the development key, on loopback only]
    #[arg(long, env = "TURNOUT_KEY_FILE", value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The switch's CA certificate. It turns on TLS, which is required off loopback
    #[arg(long, env = "TURNOUT_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// What the switch's certificate must name [default: the host of --server]
    #[arg(long, env = "TURNOUT_SERVER_NAME", value_name = "NAME", requires = "ca_file")]
    server_name: Option<String>,
    /// How long to keep reconnecting after the connection is lost
    #[arg(long, env = "TURNOUT_GIVE_UP_AFTER", value_name = "DURATION", default_value = "60s", value_parser = humantime::parse_duration)]
    give_up_after: Duration,
}

impl Connect {
    pub fn options(&self) -> Result<Options> {
        Ok(Options {
            key: load(&self.key_file, "key", |text| {
                Ok(Bytes::copy_from_slice(parse_keys(text)?[0].as_bytes()))
            })?,
            authority: load(&self.ca_file, "CA", |pem| Ok(Authority::from_pem(pem)?))?,
            server_name: self.server_name.clone(),
            give_up_after: self.give_up_after,
            ..Options::new(&self.server)
        })
    }

    /// Those that `options` reads.
    pub fn files(&self) -> Vec<PathBuf> {
        self.key_file.iter().chain(&self.ca_file).cloned().collect()
    }

    pub async fn client(&self) -> Result<Client> {
        let client = Client::connect(self.options()?).await?;
        tokio::spawn(self.clone().follow_rotations(client.clone()));
        Ok(client)
    }

    /// Reads the files again whenever the client has to reconnect, until it is closed.
    pub async fn follow_rotations(self, client: Client) {
        let mut status = client.status();
        loop {
            let current = status.borrow_and_update().clone();
            match current {
                Status::Closed(_) => return,
                Status::Connected => {}
                Status::Connecting(_) => match self.options() {
                    Ok(Options { key, authority, .. }) => {
                        key.into_iter().for_each(|key| client.set_key(key));
                        authority.into_iter().for_each(|authority| client.set_authority(authority));
                    }
                    Err(error) => tracing::warn!("keeping the old credentials: {error:#}"),
                },
            }
            if status.changed().await.is_err() {
                return;
            }
        }
    }
}

fn load<T>(path: &Option<PathBuf>, what: &str, parse: impl Fn(&[u8]) -> Result<T>) -> Result<Option<T>> {
    let read = |path: &Path| parse(&fs::read(path)?);
    path.as_deref()
        .map(|path| read(path).with_context(|| format!("cannot use the {what} file {}", path.display())))
        .transpose()
}
