//! The transports that a Switch declares. Each runs as a task, restarted when its own spec changes.

pub mod link;
mod mqtt;
pub mod plugin;
pub mod presence;
pub mod trust;
pub mod webhook;

use std::collections::HashMap;

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use turnout_model::Transport;
use turnout_wire::Text;

use crate::switch::Switch;

/// The one place that knows every kind of transport. Each keeps trying until `stop`, then finishes
/// what it has begun and returns.
async fn run(switch: Switch, transport: Transport, stop: CancellationToken) {
    if transport.spec.plugin.is_some() {
        plugin::run(switch, transport, stop).await;
    } else if transport.spec.http.is_some() {
        webhook::run(switch, transport, stop).await;
    } else if transport.spec.mqtt.is_some() {
        mqtt::run(switch, transport, stop).await;
    } else if transport.spec.link.is_some() {
        link::run(switch, transport, stop).await;
    }
}

struct Running {
    transport: Transport,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

pub fn start(switch: &Switch) {
    switch.spawn(supervise(switch.clone()));
}

async fn supervise(switch: Switch) {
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
            running.entry(transport.name.clone()).or_insert_with(|| {
                let stop = switch.stopping.child_token();
                let task = switch.spawn(run(switch.clone(), transport.clone(), stop.clone()));
                Running { transport: transport.clone(), stop, task }
            });
        }
        if switch.stopping.run_until_cancelled(configs.changed()).await.is_none() {
            return;
        }
    }
}
