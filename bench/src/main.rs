//! Runs the same work against Turnout and other brokers, each started afresh on loopback.
//!
//! [`catalogue`] lists the scenarios. A [`Scenario`] has entrants and targets. Each run of an entrant
//! gives a [`Sample`](sample::Sample), and their medians make a [`Table`], which [`markdown`] and
//! [`chart`] show. An entrant starts servers from [`systems`] and works them through [`drivers`].
//! [`studies`] are the entrants that measure something other than a flow of messages.

mod catalogue;
mod chart;
mod drivers;
mod markdown;
mod process;
mod sample;
mod scenario;
mod site;
mod studies;
mod systems;
mod table;

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    scenario::Scenario,
    site::{Programs, Site},
    table::Table,
};

/// Compare Turnout with other brokers on this machine. Prints Markdown.
#[derive(Parser)]
#[command(args_override_self = true)]
struct Arguments {
    /// Run only these scenarios
    #[arg(long = "scenario", value_name = "NAME", value_delimiter = ',', value_parser = catalogue::names())]
    scenarios: Vec<String>,
    /// Run only the systems whose name holds one of these words, in any case
    #[arg(long = "system", value_name = "WORD", value_delimiter = ',')]
    systems: Vec<String>,
    /// How many times each system does each scenario. The slow ones run once
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// Multiplies every count and wait
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Also write every sample, median and verdict to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also draw the rates in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Where the systems keep their data. On a file system in memory, fsync costs nothing
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    data_dir: PathBuf,
    #[command(flatten)]
    programs: Programs,
    /// Be the bare HTTP server, as the benchmark asks of a copy of itself
    #[arg(long, hide = true)]
    serve_bare: Option<SocketAddr>,
}

#[derive(serde::Serialize)]
struct Results {
    machine: String,
    versions: Vec<String>,
    repeats: u32,
    scale: f64,
    /// What the installed peers cannot do.
    remarks: Vec<&'static str>,
    scenarios: Vec<Table>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let Some(address) = arguments.serve_bare {
        return systems::bare::serve(address).await;
    }
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Returning, unlike being killed, stops the servers and removes their data.
    tokio::select! {
        result = compare(&arguments) => result,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
}

async fn compare(arguments: &Arguments) -> Result<()> {
    let Arguments { repeats, scale, .. } = *arguments;
    ensure!(scale > 0.0 && scale <= 100.0, "--scale must be above 0 and at most 100");
    // Asked first, so that a missing program shows before anything is measured.
    let versions = arguments.programs.versions().await?;
    let can_sync = systems::jetstream::can_sync_always(&arguments.programs).await?;
    let remarks = Vec::from_iter((!can_sync).then_some(systems::jetstream::CANNOT_SYNC));
    let mut scenarios = catalogue::all(can_sync);
    scenarios.retain_mut(|scenario| scenario.narrow(&arguments.scenarios, &arguments.systems));
    ensure!(!scenarios.is_empty(), "none of those scenarios runs any of those systems");

    let mut results =
        Results { machine: process::machine()?, versions, repeats, scale, remarks, scenarios: Vec::new() };
    // One failure does not cost the other measurements.
    let mut failed = Vec::new();
    for scenario in &scenarios {
        match measure(scenario, arguments).await {
            Ok(table) => results.scenarios.push(table),
            Err(error) => {
                eprintln!("error: {}: {error:#}", scenario.name);
                failed.push(scenario.name);
            }
        }
    }
    print!("{results}");
    save(arguments.json.as_deref(), serde_json::to_string_pretty(&results)? + "\n")?;
    save(arguments.svg.as_deref(), chart::draw(&results.scenarios))?;
    ensure!(failed.is_empty(), "these scenarios failed: {}", failed.join(", "));
    Ok(())
}

/// The entrants take turns, so that a slow spell of the machine falls on all of them.
async fn measure(scenario: &Scenario, arguments: &Arguments) -> Result<Table> {
    let mut samples = vec![Vec::new(); scenario.entrants.len()];
    for repeat in 1..=if scenario.is_slow { 1 } else { arguments.repeats } {
        for (entrant, samples) in scenario.entrants.iter().zip(&mut samples) {
            let (site, start) =
                (Site::new(&arguments.programs, &arguments.data_dir, arguments.scale)?, Instant::now());
            samples.push(entrant.run(&site).await.context(entrant.name)?);
            eprintln!("{} #{repeat}, {}: took {:.1?}", scenario.name, entrant.name, start.elapsed());
        }
    }
    Ok(Table::new(scenario, samples))
}

fn save(path: Option<&Path>, text: String) -> Result<()> {
    path.map_or(Ok(()), |path| {
        fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    })
}
