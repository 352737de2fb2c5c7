//! What a switch or a sidecar uses when nothing happens.

use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;
use turnout_client::{Client, Flow, wire::Credit};
use turnout_workload::{Work, turnout};

use crate::{
    process::Server,
    sample::{Measure, Sample},
    site::Site,
    systems::{
        manifests::main_route,
        switch::{Security, Switch},
    },
};

pub const RESIDENT: Measure = "Resident MiB, idle";
pub const CPU: Measure = "CPU ms/s, idle";
pub const CONNECTIONS: Measure = "Connections";
pub const EACH: Measure = "KiB a connection";
pub const EACH_SUBSCRIBED: Measure = "KiB a connection that has subscribed";
pub const CPU_CONNECTED: Measure = "CPU ms/s with them all";
pub const MEASURES: [Measure; 6] = [RESIDENT, CPU, CONNECTIONS, EACH, EACH_SUBSCRIBED, CPU_CONNECTED];

const AT_ONCE: usize = 32;
/// The link protocol's period between heartbeats.
const HEARTBEAT_SECONDS: f64 = 10.0;

/// The work's count is that of the connections.
pub async fn measure(site: &Site, work: Work) -> Result<Sample> {
    let switch = Switch::start(site, &[main_route()], Security::Plain).await?;
    sleep(site.seconds(0.5)).await;
    let (cpu, resident) = (cpu_over(&switch.server, site.seconds(5.0)).await?, switch.server.resident_mib()?);
    let each = || anyhow::Ok((switch.server.resident_mib()? - resident) * 1024.0 / f64::from(work.count));

    let connecting = stream::iter(0..work.count).map(|_| Client::connect(switch.options.clone()));
    let clients: Vec<_> = connecting.buffer_unordered(AT_ONCE).try_collect().await?;
    let connected = each()?;
    let subscribing = stream::iter(&clients).enumerate().map(async |(index, client)| {
        let (address, credit) = (format!("app:bench/idle-{index}"), Credit { messages: 100, bytes: 1 << 20 });
        anyhow::Ok(client.subscribe(address.parse()?, Duration::from_secs(30), Flow::Prefetch(credit)).await?)
    });
    let _subscriptions: Vec<_> = subscribing.buffer_unordered(AT_ONCE).try_collect().await?;
    Ok(Sample::from([
        (RESIDENT, resident),
        (CPU, cpu),
        (CONNECTIONS, work.count.into()),
        (EACH, connected),
        (CPU_CONNECTED, cpu_over(&switch.server, site.seconds(HEARTBEAT_SECONDS)).await?),
        (EACH_SUBSCRIBED, each()?),
    ]))
}

pub async fn sidecar(site: &Site, work: Work) -> Result<Sample> {
    let switch = Switch::start(site, &[main_route()], Security::Tls).await?;
    let sidecar = switch.sidecar(site).await?;
    let (sender, receiver) = turnout::connect(sidecar.options.clone(), work).await?;
    turnout_workload::run(work, sender, receiver, |_| {}).await?;
    sleep(site.seconds(0.5)).await;
    let cpu = cpu_over(&sidecar.server, site.seconds(5.0)).await?;
    Ok(Sample::from([(RESIDENT, sidecar.server.resident_mib()?), (CPU, cpu)]))
}

async fn cpu_over(server: &Server, period: Duration) -> Result<f64> {
    let before = server.cpu_seconds()?;
    sleep(period).await;
    Ok((server.cpu_seconds()? - before) * 1e3 / period.as_secs_f64())
}
