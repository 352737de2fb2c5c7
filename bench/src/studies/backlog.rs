//! What a large queue costs: in memory, on disk, at a restart, and to messages that are not in it.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::sleep;
use turnout_workload::{
    Run, Work, probe,
    turnout::{DESTINATION, SOURCE},
};

use crate::{
    sample::{MESSAGES, Measure, PEAK, RECEIVE_MAX, RECEIVE_P50, RECEIVE_P99, Sample},
    site::Site,
    systems::{
        manifests::{main_route, route},
        switch::{DATA, Security, Switch},
    },
};

pub const FILL: Measure = "Filled, messages/s";
pub const DRAIN: Measure = "Drained, messages/s";
pub const READY: Measure = "Seconds to ready after a kill";
pub const BODIES: Measure = "Bodies, MiB";
pub const DISK: Measure = "Disk when full, MiB";
pub const DISK_LEFT: Measure = "Disk afterwards, MiB";
pub const GIVING_BACK: Measure = "Seconds waited for that";
pub const MEASURES: [Measure; 9] = [MESSAGES, PEAK, READY, FILL, DRAIN, BODIES, DISK, DISK_LEFT, GIVING_BACK];
/// The share of the full queue's disk that may stay in use.
pub const MOST_LEFT: f64 = 0.1;

/// The switch starts to give disk back within 30 s.
const PATIENCE_SECONDS: f64 = 60.0;
const MIB: f64 = (1 << 20) as f64;

pub async fn fill_and_drain(site: &Site, work: Work) -> Result<Sample> {
    let mut switch = Switch::start(site, &[main_route()], Security::Plain).await?;
    let (run, count) = (Run::new(work)?, f64::from(work.count));
    let filling = seconds(run.fill(switch.sender(SOURCE).await?)).await?;
    let (disk, first_peak) = (disk_mib(site)?, switch.server.peak_mib()?);

    switch.server.kill();
    switch.server.start_again()?;
    let ready = seconds(switch.ready(2)).await?;
    let draining = seconds(async { run.drain(switch.receiver(DESTINATION, work).await?).await }).await?;

    let drained = Instant::now();
    while disk_mib(site)? > disk * MOST_LEFT && drained.elapsed() < site.seconds(PATIENCE_SECONDS) {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(Sample::from([
        (MESSAGES, count),
        (PEAK, switch.server.peak_mib()?.max(first_peak)),
        (READY, ready),
        (FILL, count / filling),
        (DRAIN, count / draining),
        (BODIES, count * work.size as f64 / MIB),
        (DISK, disk),
        (DISK_LEFT, disk_mib(site)?),
        (GIVING_BACK, drained.elapsed().as_secs_f64()),
    ]))
}

/// Times single messages on one Route, while the work's messages wait on another for an absent receiver.
pub async fn beside(site: &Site, work: Work) -> Result<Sample> {
    let waiting = route("waiting", "app:bench/waiting", "app:bench/absent");
    let switch = Switch::start(site, &[main_route(), waiting], Security::Plain).await?;
    if work.count > 0 {
        Run::new(work)?.fill(switch.sender("app:bench/waiting").await?).await?;
    }
    let (mut sender, mut receiver) =
        (switch.sender(SOURCE).await?, switch.receiver(DESTINATION, work).await?);
    let pause = async {
        sleep(site.seconds(1.0)).await;
        Ok(())
    };
    let ((), latency) = probe(&mut sender, &mut receiver, pause).await?;
    Ok(Sample::from([
        (MESSAGES, work.count.into()),
        (RECEIVE_P50, latency.p50),
        (RECEIVE_P99, latency.p99),
        (RECEIVE_MAX, latency.max),
    ]))
}

pub async fn seconds<T>(step: impl Future<Output = Result<T>>) -> Result<f64> {
    let start = Instant::now();
    step.await?;
    Ok(start.elapsed().as_secs_f64())
}

/// The blocks that the switch's files take, its log and reserve included.
fn disk_mib(site: &Site) -> Result<f64> {
    let files = fs::read_dir(site.path(DATA))?.filter_map(|entry| entry.ok()?.metadata().ok());
    Ok(files.map(|file| file.blocks() * 512).sum::<u64>() as f64 / MIB)
}
