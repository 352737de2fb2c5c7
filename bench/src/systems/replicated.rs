//! Three NATS servers that fsync before they acknowledge, used directly and as the store of two replicas.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Result, bail, ensure};
use async_nats::jetstream::{ContextBuilder, stream};
use serde_json::json;
use tokio::time::timeout;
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
const TRIES_TO_FORM: usize = 5;
const TIME_TO_FORM: Duration = Duration::from_secs(12);
const CONFIG: &str = include_str!("../../../examples/replicas/nats.conf");

/// Now and then the first election of new servers never ends, or leaves one out for good.
async fn start_nats(site: &Site) -> Result<(Vec<Server>, Vec<SocketAddr>)> {
    ensure!(jetstream::can_sync_always(&site.programs).await?, jetstream::CANNOT_SYNC);
    for attempt in 0..TRIES_TO_FORM {
        let (mut servers, addresses) = start_servers(site, attempt).await?;
        let forming = servers[0].ready(async || place_a_stream_on_all(addresses[0]).await);
        if timeout(TIME_TO_FORM, forming).await.ok().transpose()?.is_some() {
            return Ok((servers, addresses));
        }
    }
    bail!("NATS formed no cluster in {TRIES_TO_FORM} tries")
}

async fn place_a_stream_on_all(address: SocketAddr) -> Result<()> {
    let client = async_nats::connect(address.to_string()).await?;
    let context = ContextBuilder::new().timeout(Duration::from_secs(1)).build(client);
    let probe = stream::Config { name: "probe".into(), num_replicas: SERVERS, ..Default::default() };
    Ok(context.create_stream(probe).await.map(drop)?)
}

async fn start_servers(site: &Site, attempt: usize) -> Result<(Vec<Server>, Vec<SocketAddr>)> {
    let (addresses, config) = (free_addresses::<{ 2 * SERVERS }>()?, site.write("nats.conf", CONFIG)?);
    let (clients, peers) = addresses.split_at(SERVERS);
    let mut servers = Vec::new();
    for (index, (client, peer)) in clients.iter().zip(peers).enumerate() {
        let (name, mut command) = (format!("nats-{attempt}-{index}"), command(&site.programs.nats_server));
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
        servers.push(Server::start(site, &name, command)?);
        servers[index].logged("Server is ready", 1).await?;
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
