//! Mosquitto alone, and with Turnout in place of its publisher or its subscriber.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::json;
use tokio::net::TcpStream;
use turnout_workload::{
    Group, Work,
    turnout::{DESTINATION, SOURCE},
};

use super::{
    manifests::{route, transport},
    switch::{Security, Switch},
};
use crate::{
    drivers::mqtt::{Receiver, Sender},
    process::{Server, command, free_address},
    sample::{Sample, flow},
    site::Site,
};

const TOPIC: &str = "bench/topic";
/// By default it drops what is past 1,000 waiting messages, and keeps only 20 in flight.
const SETTINGS: &str = "allow_anonymous true
max_queued_messages 0
max_inflight_messages 1000
set_tcp_nodelay true
log_type error
log_type notice
log_type subscribe
";

async fn start(site: &Site) -> Result<(Server, SocketAddr)> {
    let (address, mut command) = (free_address()?, command(&site.programs.mosquitto));
    let config = format!("listener {} {}\n{SETTINGS}", address.port(), address.ip());
    command.arg("-c").arg(site.write("mosquitto.conf", config)?);
    let mut broker = Server::start(site, "mosquitto", command)?;
    broker.ready(async || Ok(TcpStream::connect(address).await?)).await?;
    Ok((broker, address))
}

async fn bridge(site: &Site, address: SocketAddr, source: &str, destination: &str) -> Result<Switch> {
    let mqtt =
        json!({"name": "mqtt", "mqtt": {"url": format!("mqtt://{address}"), "clientId": "bench-switch"}});
    Switch::start(site, &[transport(mqtt), route("bench", source, destination)], Security::Plain).await
}

pub async fn alone(site: &Site, work: Work) -> Result<Sample> {
    let (broker, address) = start(site).await?;
    let group = Group::pair(Sender::connect(address, TOPIC).await?, Receiver::connect(address, TOPIC).await?);
    flow(&broker, None, work, vec![group]).await
}

pub async fn from_turnout(site: &Site, work: Work) -> Result<Sample> {
    let (mut broker, address) = start(site).await?;
    let switch = bridge(site, address, SOURCE, &format!("mqtt:{TOPIC}")).await?;
    broker.logged("bench-switch", 1).await?;
    let group = Group::pair(switch.sender(SOURCE).await?, Receiver::connect(address, TOPIC).await?);
    flow(&switch.server, Some(&broker), work, vec![group]).await
}

pub async fn to_turnout(site: &Site, work: Work) -> Result<Sample> {
    let (mut broker, address) = start(site).await?;
    let switch = bridge(site, address, &format!("mqtt:{TOPIC}"), DESTINATION).await?;
    broker.logged(TOPIC, 1).await?;
    let group =
        Group::pair(Sender::connect(address, TOPIC).await?, switch.receiver(DESTINATION, work).await?);
    flow(&switch.server, Some(&broker), work, vec![group]).await
}
