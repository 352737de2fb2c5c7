//! Three NATS servers that fsync before they acknowledge, used directly and as the store of two replicas.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use serde_json::json;
use turnout_workload::{
    Group, Work,
    turnout::{DESTINATION, SOURCE},
};

use super::{
    Shape, jetstream,
    manifests::{main_route, resource},
    switch::{Security, Switch},
};
use crate::{
    process::{Server, command, free_addresses},
    sample::{Sample, flow},
    site::Site,
};

const SERVERS: usize = 3;
const CONFIG: &str = include_str!("../../../examples/replicas/nats.conf");

async fn start_nats(site: &Site) -> Result<(Vec<Server>, Vec<SocketAddr>)> {
    ensure!(jetstream::can_sync_always(&site.programs).await?, jetstream::CANNOT_SYNC);
    let (addresses, config) = (free_addresses::<{ 2 * SERVERS }>()?, site.write("nats.conf", CONFIG)?);
    let (clients, peers) = addresses.split_at(SERVERS);
    let mut servers = Vec::new();
    for (index, (client, peer)) in clients.iter().zip(peers).enumerate() {
        let (name, mut command) = (format!("nats-{index}"), command(&site.programs.nats_server));
        let variables = [
            ("NATS_NAME", json!(name)),
            ("NATS_LISTEN", json!(client)),
            ("NATS_DATA", json!(site.path(&name))),
            ("NATS_CLUSTER_LISTEN", json!(peer)),
            (
                "NATS_ROUTES",
                peers.iter().filter(|other| *other != peer).map(|other| format!("nats://{other}")).collect(),
            ),
        ];
        command.arg("--config").arg(&config).envs(variables.map(|(name, value)| (name, value.to_string())));
        // Started at the same instant, they now and then never form a cluster.
        servers.push(Server::start(site, &name, command)?);
        servers[index].logged("Server is ready", 1).await?;
    }
    for server in &mut servers {
        server.logged("metadata leader", 1).await?;
    }
    Ok((servers, clients.into()))
}

pub async fn direct(site: &Site, work: Work) -> Result<Sample> {
    let (mut servers, addresses) = start_nats(site).await?;
    let groups =
        servers[0].ready(async || jetstream::groups(addresses[0], work, Shape::PAIR, SERVERS).await).await?;
    flow(&servers[0], None, work, groups).await
}

/// The publisher is at one replica, and the consumer at the other.
pub async fn turnout(site: &Site, work: Work) -> Result<Sample> {
    let (_servers, addresses) = start_nats(site).await?;
    let urls: Vec<_> = addresses.iter().map(|address| format!("nats://{address}")).collect();
    let spec = json!({"replicas": 2, "store": {"jetstream": {"urls": urls, "replication": SERVERS}}});
    let resources = [resource("Switch", "default", spec), main_route()];
    let other_site = Site::new(&site.programs, &site.path(""), 1.0)?;
    let near = Switch::start(site, &resources, Security::Plain).await?;
    let far = Switch::start(&other_site, &resources, Security::Plain).await?;
    let group = Group::pair(near.sender(SOURCE).await?, far.receiver(DESTINATION, work).await?);
    flow(&near.server, Some(&far.server), work, vec![group]).await
}
