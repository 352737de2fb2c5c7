//! The `turnout` command.

mod admin;
mod advice;
mod bench;
pub(crate) mod connect;
mod output;
mod plugin;
mod recv;
mod send;

use std::{io::IsTerminal, path::PathBuf, process::ExitCode};

use anyhow::Context;
use clap::{Args, Parser, Subcommand, ValueEnum};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{serve, sidecar};

/// A store-and-forward message switch that never loses an acknowledged message.
#[derive(Parser)]
#[command(name = "turnout", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How log lines are written to standard error. TURNOUT_LOG sets their level, such as `debug`.
    #[arg(long, global = true, env = "TURNOUT_LOG_FORMAT", default_value = "text", help_heading = "Logging")]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Run the switch
    #[command(override_usage = "turnout serve [-f <PATH>]... [OPTIONS]")]
    Serve(Box<serve::Options>),
    /// Offer a switch's interfaces on loopback, for programs that have no key and no TLS
    Sidecar(Box<sidecar::Options>),
    /// Publish a message, and wait until it is on the switch's disk
    Send(Box<send::Send>),
    /// Receive messages, and acknowledge each once it is written out
    Recv(Box<recv::Recv>),
    /// Measure a running switch, by way of a Route from app:bench-in to app:bench-out
    Bench(Box<bench::Bench>),
    #[command(flatten)]
    Admin(admin::Command),
    /// Copy this program to where a plugin's container can run it
    PluginInstall(plugin::Install),
    /// Keep a RelayFabric plugin running for a switch that was started with --plugin-dir
    PluginRun(plugin::Run),
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Args, Clone)]
pub(crate) struct DataDirOption {
    /// Where the switch keeps its queue and admin socket [default: `turnout` in the user's data directory]
    #[arg(long, env = "TURNOUT_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

impl DataDirOption {
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        let default = || Some(dirs::data_dir()?.join("turnout"));
        self.data_dir.clone().or_else(default).context("this user has no data directory: pass --data-dir")
    }
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    start_logging(cli.log_format);
    crate::memory::allocator::keep_batch_buffers();
    let mut runtime = match cli.command {
        // There is one in every pod, and each thread costs memory.
        Command::Sidecar(_) => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = runtime.enable_all().build().context("cannot start");
    let result = runtime.and_then(|runtime| {
        let result = runtime.block_on(run(cli.command));
        // A read of standard input would otherwise keep the process waiting.
        runtime.shutdown_background();
        result
    });
    result.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        if error.is::<output::PipeClosed>() {
            return ExitCode::SUCCESS;
        }
        output::remark(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(options) => serve::run(*options).await,
        Command::Sidecar(options) => sidecar::run(*options).await,
        Command::Send(send) => send.run().await.map_err(advice::add),
        Command::Recv(recv) => recv.run().await.map_err(advice::add),
        Command::PluginInstall(install) => install.run(),
        Command::PluginRun(plugin) => plugin.run().await,
        Command::Bench(bench) => bench.run().await.map_err(advice::add),
        Command::Admin(command) => command.run().await,
    }
}

fn start_logging(format: LogFormat) {
    let asked = std::env::var("TURNOUT_LOG").ok().and_then(|levels| levels.parse::<Targets>().ok());
    let usual = || Targets::new().with_default(Level::INFO).with_target("async_nats", Level::WARN);
    let logs = tracing_subscriber::registry().with(asked.unwrap_or_else(usual));
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    match format {
        LogFormat::Text => logs.with(lines.with_ansi(std::io::stderr().is_terminal())).init(),
        LogFormat::Json => logs.with(lines.json().flatten_event(true)).init(),
    }
}
