//! The transports that a Switch declares. Each runs as a task, restarted when its own spec changes.

pub mod link;
mod mqtt;
pub mod plugin;
pub mod presence;
pub mod trust;
pub mod webhook;

use std::collections::HashMap;

use anyhow::{Result, bail};
use futures_util::{FutureExt, future::BoxFuture};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use turnout_model::{Transport, TransportSpec};
use turnout_wire::{Address, Message, Text};

use self::presence::TransportUp;
use crate::{followers::Follower, switch::Switch};

/// The one place that knows every kind of transport. Each keeps trying until `stop`, then finishes what
/// it has begun and returns. An error is one that only a new spec or Secret can mend.
fn of_its_kind(
    switch: Switch,
    transport: Transport,
    stop: CancellationToken,
) -> BoxFuture<'static, Result<()>> {
    match transport.spec.clone() {
        TransportSpec { mqtt: Some(spec), .. } => mqtt::run(switch, transport, spec, stop).boxed(),
        TransportSpec { http: Some(spec), .. } => webhook::run(switch, transport, spec, stop).boxed(),
        TransportSpec { plugin: Some(spec), .. } => plugin::run(switch, transport, spec, stop).boxed(),
        TransportSpec { link: Some(spec), .. } => link::run(switch, transport, spec, stop).boxed(),
        _ => async { bail!("this switch cannot run its kind") }.boxed(),
    }
}

/// Who holds a transport's leases.
fn lease_owner(transport: &str) -> Text {
    format!("transport:{transport}").into()
}

/// Messages in order, those in a row from one source together, as the engine and a link take them.
type Runs = Vec<(Address, Vec<Message>)>;

fn add_to_runs(runs: &mut Runs, source: Address, message: Message) {
    match runs.last_mut() {
        Some((last, run)) if *last == source => run.push(message),
        _ => runs.push((source, vec![message])),
    }
}

struct Running {
    transport: Transport,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Running {
    fn start(switch: &Switch, transport: &Transport) -> Self {
        let stop = switch.stopping.child_token();
        let run = of_its_kind(switch.clone(), transport.clone(), stop.clone());
        let (metrics, name, stopped) = (switch.metrics.clone(), transport.name.clone(), stop.clone());
        let task = switch.spawn(async move {
            if let Err(error) = run.await {
                let mut up = TransportUp::new(&metrics, &name);
                up.down(error);
                stopped.cancelled().await;
            }
        });
        Self { transport: transport.clone(), stop, task }
    }
}

pub fn start(switch: &Switch, follower: Follower) {
    switch.spawn(supervise(switch.clone(), follower));
}

async fn supervise(switch: Switch, follower: Follower) {
    let (mut configs, mut running) = (switch.watch_config(), HashMap::<Text, Running>::new());
    loop {
        let config = configs.borrow_and_update().clone();
        let outdated: Vec<_> =
            running.extract_if(|name, old| config.transport(name) != Some(&old.transport)).collect();
        outdated.iter().for_each(|(_, old)| old.stop.cancel());
        // The successor may need the same socket or client id.
        for (_, old) in outdated {
            let _ = old.task.await;
        }
        for transport in config.transports() {
            running.entry(transport.name.clone()).or_insert_with(|| Running::start(&switch, transport));
        }
        follower.caught_up_with(&config);
        if switch.stopping.run_until_cancelled(configs.changed()).await.is_none() {
            return;
        }
    }
}
