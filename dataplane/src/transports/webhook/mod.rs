//! Deliveries as HTTP requests: the endpoints of `http` transports, and `service:` destinations.
//!
//! Each destination has a `courier` of its own, so none delays another. `endpoint` is where it posts
//! and `poster` how; `request` turns a delivery into headers, and `response` the answer into a settlement.

mod courier;
mod endpoint;
mod poster;
mod request;
mod response;

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use turnout_model::{Config, HttpSpec, SERVICE, Transport};
use turnout_wire::Address;

use self::endpoint::{Endpoint, ServiceNames};
use super::presence::TransportUp;
use crate::switch::Switch;

pub async fn run(
    switch: Switch,
    transport: Transport,
    spec: HttpSpec,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let endpoints = endpoint::of_transport(&transport, &spec);
    follow(&switch, &transport.name, &stop, |_| endpoints.clone()).await;
    Ok(())
}

#[derive(clap::Args)]
pub struct ServiceOptions {
    /// Look for service:NAME only at NAME.DOMAIN. Without it, NAME is a host name
    #[arg(long, env = "TURNOUT_SERVICE_DOMAIN", value_name = "DOMAIN")]
    service_domain: Option<String>,
}

impl ServiceOptions {
    /// `service:` is built in, so it runs whatever transports are declared.
    pub fn start(&self, switch: &Switch, in_cluster: bool) {
        let names = match self.service_domain.clone().filter(|domain| !domain.is_empty()) {
            Some(domain) => ServiceNames::Under(domain),
            None if in_cluster => ServiceNames::Unknown,
            None => ServiceNames::Hosts,
        };
        let shared = switch.clone();
        switch.spawn(async move {
            follow(&shared, SERVICE, &shared.stopping, |config| endpoint::of_services(config, &names)).await;
        });
    }
}

/// Keeps a courier running for each endpoint that the config wants. The transport is up while none of
/// them is absent. It returns at once on `stop`, and its couriers finish their requests by themselves.
async fn follow(
    switch: &Switch,
    name: &str,
    stop: &CancellationToken,
    wanted: impl Fn(&Config) -> BTreeMap<Address, Endpoint>,
) {
    let (mut configs, (absent, mut absences)) = (switch.watch_config(), watch::channel(BTreeSet::new()));
    let (mut running, mut gauge) = (BTreeMap::<Address, (Endpoint, DropGuard)>::new(), None);
    loop {
        let wanted = wanted(&configs.borrow_and_update().clone());
        running.retain(|destination, (endpoint, _)| wanted.get(destination) == Some(endpoint));
        for (destination, endpoint) in wanted {
            running.entry(destination).or_insert_with_key(|destination| {
                let stop = stop.child_token();
                let presence = courier::Presence::new(destination.clone(), absent.clone());
                switch.spawn(courier::run(switch.clone(), endpoint.clone(), presence, stop.clone()));
                (endpoint, stop.drop_guard())
            });
        }
        gauge =
            (!running.is_empty()).then(|| gauge.unwrap_or_else(|| TransportUp::new(&switch.metrics, name)));
        loop {
            let all_present = absences.borrow_and_update().is_empty();
            gauge.iter().for_each(|gauge| gauge.set(all_present));
            tokio::select! {
                _ = absences.changed() => {}
                _ = configs.changed() => break,
                () = stop.cancelled() => return,
            }
        }
    }
}
