//! From samples to medians and ratios.

use std::fmt;

use serde::Serialize;
use turnout_workload::Work;

use crate::{process::Sample, scenario::Scenario, systems::System};

#[derive(Serialize)]
pub struct Table {
    name: &'static str,
    title: &'static str,
    work: Work,
    /// What the ratios are against: the fastest system that is not Turnout.
    baseline: Option<System>,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    system: System,
    messages_per_second: f64,
    slowest: f64,
    fastest: f64,
    ratio: Option<f64>,
    latency_p50_ms: f64,
    latency_p99_ms: f64,
    server_cpu_us_per_message: f64,
    client_cpu_us_per_message: f64,
    server_peak_mib: f64,
    samples: Vec<Sample>,
}

/// Of at least one value.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

impl Row {
    fn new(system: System, work: Work, samples: Vec<Sample>) -> Self {
        let middle = |measure: fn(&Sample) -> f64| median(samples.iter().map(measure));
        let rates = || samples.iter().map(|sample| sample.report.messages_per_second);
        let per_message = 1e6 / f64::from(work.count);
        Self {
            system,
            messages_per_second: median(rates()),
            slowest: rates().fold(f64::INFINITY, f64::min),
            fastest: rates().fold(0.0, f64::max),
            ratio: None,
            latency_p50_ms: middle(|sample| sample.report.latency_ms.p50),
            latency_p99_ms: middle(|sample| sample.report.latency_ms.p99),
            server_cpu_us_per_message: middle(|sample| sample.server_cpu_seconds) * per_message,
            client_cpu_us_per_message: middle(|sample| sample.client_cpu_seconds) * per_message,
            server_peak_mib: middle(|sample| sample.server_peak_bytes as f64) / f64::from(1 << 20),
            samples,
        }
    }
}

impl Table {
    /// `samples` has a list for each of the scenario's systems.
    pub fn new(scenario: &Scenario, samples: Vec<Vec<Sample>>) -> Self {
        let Scenario { name, title, work, .. } = *scenario;
        let mut rows: Vec<_> = scenario
            .systems
            .iter()
            .zip(samples)
            .map(|(system, samples)| Row::new(*system, work, samples))
            .collect();
        let peers =
            rows.iter().filter(|row| row.system.is_peer()).map(|row| (row.system, row.messages_per_second));
        let baseline = peers.max_by(|(_, one), (_, other)| one.total_cmp(other));
        for row in &mut rows {
            row.ratio = baseline.map(|(_, rate)| row.messages_per_second / rate);
        }
        Self { name, title, work, baseline: baseline.map(|(system, _)| system), rows }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "### {}\n\n{} messages, {} in flight.", self.title, self.work.count, self.work.window)?;
        if let Some(baseline) = self.baseline {
            write!(f, " Ratios are to the fastest peer: {}.", baseline.title())?;
        }
        write!(f, "\n\n| System | fsync before ack | Messages/s | Range | Ratio | p50 ms | p99 ms ")?;
        write!(
            f,
            "| Server CPU µs/message | Client CPU µs/message | Server peak MiB |\n| --- | --- |{}",
            " ---: |".repeat(8)
        )?;
        for row in &self.rows {
            let durable = if row.system.syncs_before_acknowledging() { "yes" } else { "no" };
            let ratio = row.ratio.map_or_else(String::new, |ratio| format!("{ratio:.2}x"));
            write!(f, "\n| {} | {durable} | {:.0} ", row.system.title(), row.messages_per_second)?;
            write!(f, "| {:.0}–{:.0} | {ratio} ", row.slowest, row.fastest)?;
            write!(f, "| {:.2} | {:.2} ", row.latency_p50_ms, row.latency_p99_ms)?;
            write!(f, "| {:.2} | {:.2} ", row.server_cpu_us_per_message, row.client_cpu_us_per_message)?;
            write!(f, "| {:.0} |", row.server_peak_mib)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_ignores_order_and_outliers() {
        assert_eq!(median([900.0, 1.0, 2.0].into_iter()), 2.0);
        assert_eq!(median([900.0, 1.0, 2.0, 3.0].into_iter()), 2.5);
    }
}
