//! Runs the same work against Turnout and other brokers, each started afresh on loopback.
//!
//! A [`Scenario`] is some work and the [`System`]s that do it. Each run gives a sample, and the
//! samples of a scenario become one table.

mod process;
mod scenario;
mod summary;
mod systems;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::{
    scenario::Scenario,
    summary::Table,
    systems::{Programs, System},
};

/// Compare Turnout with other brokers on this machine. Prints Markdown.
#[derive(Parser)]
struct Arguments {
    /// Run only these scenarios
    #[arg(long = "scenario", value_name = "NAME", value_delimiter = ',', value_parser = Scenario::names())]
    scenarios: Vec<String>,
    /// Run only these systems
    #[arg(long = "system", value_name = "NAME", value_delimiter = ',')]
    systems: Vec<System>,
    /// How many times each system does each scenario
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// Multiplies every message count; 0.01 only shows that everything works
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Also write every sample and summary to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Where the systems keep their data. On a file system in memory, fsync costs nothing
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    data_dir: PathBuf,
    #[command(flatten)]
    programs: Programs,
}

#[derive(serde::Serialize)]
struct Results {
    machine: String,
    versions: Vec<String>,
    repeats: u32,
    scenarios: Vec<Table>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    ensure!(arguments.scale > 0.0, "--scale must be above 0");
    let scenarios = Scenario::select(&arguments.scenarios, &arguments.systems, arguments.scale);
    ensure!(!scenarios.is_empty(), "none of those scenarios runs any of those systems");
    // Asked first, so that a missing program shows before anything is measured.
    let mut versions = Vec::new();
    for system in scenarios.iter().flat_map(|scenario| &scenario.systems) {
        let version = system.version(&arguments.programs)?;
        if !versions.contains(&version) {
            versions.push(version);
        }
    }
    let mut results =
        Results { machine: process::machine()?, versions, repeats: arguments.repeats, scenarios: Vec::new() };
    println!("Medians of {} on {}.\n{}.", results.repeats, results.machine, results.versions.join("; "));
    for scenario in scenarios {
        let table = tokio::select! {
            table = measure(scenario, &arguments) => table?,
            // Returning, unlike being killed, stops the server and removes its data.
            _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
        };
        println!("\n{table}");
        results.scenarios.push(table);
    }
    if let Some(path) = &arguments.json {
        let json = serde_json::to_string_pretty(&results)?;
        std::fs::write(path, json + "\n").with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// The systems take turns, so that a slow spell of the machine falls on all of them.
async fn measure(scenario: Scenario, arguments: &Arguments) -> Result<Table> {
    let mut samples = vec![Vec::new(); scenario.systems.len()];
    for repeat in 1..=arguments.repeats {
        for (system, samples) in scenario.systems.iter().zip(&mut samples) {
            let directory =
                tempfile::Builder::new().prefix("turnout-bench-").tempdir_in(&arguments.data_dir)?;
            let sample = system.measure(scenario.work, &arguments.programs, directory.path()).await;
            let sample = sample.with_context(|| format!("{} failed at {}", system.title(), scenario.name))?;
            eprintln!(
                "{} #{repeat}, {}: {:.0} a second",
                scenario.name,
                system.title(),
                sample.report.messages_per_second
            );
            samples.push(sample);
        }
    }
    Ok(Table::new(&scenario, samples))
}
