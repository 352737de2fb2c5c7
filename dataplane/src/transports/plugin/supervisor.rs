//! Keeping a plugin running. Plugins connect once and exit on any trouble, so each exit is a restart.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::process::Program;

/// RelayFabric's. The last repeats.
const WAITS_IN_SECONDS: [u64; 4] = [1, 5, 30, 120];
/// A run longer than this starts the waits again.
const HEALTHY_RUN: Duration = Duration::from_secs(60);
/// A plugin that obeys `shutdown` closes its socket before its exit handlers run, and SIGTERM would cut
/// those short.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

pub struct Supervisor<'a> {
    pub program: &'a Program,
    /// JSON, with secrets in it.
    pub config: &'a str,
    /// From SIGTERM to SIGKILL.
    pub grace: Duration,
}

impl Supervisor<'_> {
    /// Returns after `stop`, once the plugin has ended. A change of `given_up` ends the present run.
    pub async fn run(&self, mut given_up: watch::Receiver<()>, stop: &CancellationToken) {
        let mut restarts = Restarts::default();
        while !stop.is_cancelled() {
            let started = Instant::now();
            let cause = self.run_once(&mut given_up, stop).await.unwrap_or_else(|error| format!("{error:#}"));
            if stop.is_cancelled() {
                return tracing::info!(cause, "plugin stopped");
            }
            let wait = restarts.wait_after(started.elapsed());
            tracing::warn!(cause, seconds = wait.as_secs(), "the plugin is not running; starting it again");
            stop.run_until_cancelled(sleep(wait)).await;
        }
    }

    /// Returns how it ended.
    async fn run_once(
        &self,
        given_up: &mut watch::Receiver<()>,
        stop: &CancellationToken,
    ) -> anyhow::Result<String> {
        given_up.mark_unchanged();
        let mut process = self.program.start(self.config)?;
        tracing::info!(pid = process.pid.as_raw_pid(), "plugin started");
        let status = tokio::select! {
            status = process.exited() => status,
            Ok(()) = given_up.changed() => process.end(self.grace).await,
            () = stop.cancelled() => match timeout(TIME_TO_EXIT, process.exited()).await {
                Ok(status) => status,
                Err(_) => process.end(self.grace).await,
            },
        };
        Ok(status.to_string())
    }
}

#[derive(Default)]
struct Restarts {
    in_a_row: usize,
}

impl Restarts {
    fn wait_after(&mut self, run: Duration) -> Duration {
        let step = if run > HEALTHY_RUN { 0 } else { self.in_a_row.min(WAITS_IN_SECONDS.len() - 1) };
        self.in_a_row = step + 1;
        Duration::from_secs(WAITS_IN_SECONDS[step])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_to_two_minutes_and_a_long_run_starts_them_again() {
        let mut restarts = Restarts::default();
        let waits =
            [0, 2, 60, 0, 0, 61, 0].map(|run| restarts.wait_after(Duration::from_secs(run)).as_secs());
        assert_eq!(waits, [1, 5, 30, 120, 120, 1, 5]);
    }
}
