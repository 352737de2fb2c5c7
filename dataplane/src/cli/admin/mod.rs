//! The commands that look into a switch, repair its queue, and work on manifests.

mod backup;
mod check;
mod client;
mod dlq;
mod events;
mod explain;
mod import;
mod overview;
mod queue;
mod trace;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::CommandFactory;
use serde::Serialize;
use turnout_model::parse_keys;

use super::{Cli, DataDirOption, output};
use crate::admin::{filter::Filter, overview::Routes};
use client::Client;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a running switch at a glance
    Status(Common),
    /// List the Routes in force
    Routes(Common),
    /// Show what waits for each destination, or with --state list deliveries
    Queue(Box<queue::Options>),
    /// Show what became of one message
    Trace(trace::Options),
    /// Follow what the switch does, as it happens
    Events(events::Options),
    /// List, show, replay and purge dead letters
    #[command(subcommand)]
    Dlq(Box<dlq::Command>),
    /// Check manifests, with no switch running
    Check(check::Options),
    /// Show what would become of a message, on a running switch or under manifests
    Explain(Box<explain::Explain>),
    /// Draw the Routes as Mermaid or DOT, from a running switch or from manifests
    Graph(explain::Graph),
    /// Print a RelayFabric config as manifests
    Import(import::Options),
    /// Copy the queue as of one moment, while the switch runs or not
    Backup(backup::Options),
    /// Print the HTTP bearer token that goes with a key
    Token {
        /// A SwitchSecret's keys, of which the first is used; - is standard input
        #[arg(env = "TURNOUT_KEY_FILE")]
        key_file: PathBuf,
    },
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Status(common) => overview::status(&common).await,
            Self::Routes(common) => overview::routes(&common).await,
            Self::Queue(options) => options.run().await,
            Self::Trace(options) => options.run().await,
            Self::Events(options) => options.run().await,
            Self::Dlq(command) => command.run().await,
            Self::Check(options) => options.run(),
            Self::Explain(options) => options.run().await,
            Self::Graph(options) => options.run().await,
            Self::Import(options) => options.run(),
            Self::Backup(options) => options.run().await,
            Self::Token { key_file } => token(key_file),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "turnout", &mut script);
                output::write(&script)
            }
        }
    }
}

#[derive(clap::Args)]
pub struct Common {
    #[command(flatten)]
    data_dir: DataDirOption,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Common {
    async fn connect(&self) -> Result<Client> {
        Client::connect(&self.data_dir.path()?).await
    }

    /// Points out names that the config lacks, since a misspelt one would look like an empty queue.
    async fn connect_for(&self, filter: &Filter) -> Result<Client> {
        let client = self.connect().await?;
        // EDRI's own Routes and its mailboxes are in no manifest.
        let name = filter.route.as_ref().filter(|name| !name.starts_with('@'));
        let address = filter.destination.as_ref().filter(|address| address.protocol() != "edri");
        if name.is_none() && address.is_none() {
            return Ok(client);
        }
        let Routes { routes } = client.get(&["routes"], &()).await?;
        if let Some(name) = name.filter(|name| !routes.iter().any(|route| route.name == **name)) {
            output::remark(format_args!("note: there is no Route {name} in force"));
        }
        if let Some(address) =
            address.filter(|address| !routes.iter().any(|route| route.destinations.contains(address)))
        {
            output::remark(format_args!("note: no Route in force has the destination {address}"));
        }
        Ok(client)
    }

    fn report<T: Serialize>(&self, report: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
        if self.json { output::print_json(report) } else { output::print(for_people(report)) }
    }
}

fn or_standard_input(path: PathBuf) -> PathBuf {
    if path.as_os_str() == "-" { "/dev/stdin".into() } else { path }
}

fn token(key_file: PathBuf) -> Result<()> {
    let path = or_standard_input(key_file);
    let read = || anyhow::Ok(parse_keys(fs::read(&path)?)?);
    let keys = read().with_context(|| format!("cannot use the key file {}", path.display()))?;
    output::print(keys[0].token())
}
