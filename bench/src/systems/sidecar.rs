//! The same clients on a switch that has TLS, and on a sidecar in front of it.

use anyhow::Result;
use turnout_workload::{
    Group, Work,
    turnout::{DESTINATION, SOURCE},
};

use super::{
    manifests::main_route,
    switch::{Security, Switch},
};
use crate::{
    drivers::edri,
    sample::{FAR_CPU, Measure, Sample, flow},
    site::Site,
};

pub const CPU: Measure = "Sidecar µs/message";

#[derive(Clone, Copy)]
pub enum Protocol {
    Link,
    Edri,
}

pub async fn measure(site: &Site, work: Work, protocol: Protocol, has_sidecar: bool) -> Result<Sample> {
    let switch = Switch::start(site, &[main_route()], Security::Tls).await?;
    let sidecar = if has_sidecar { Some(switch.sidecar(site).await?) } else { None };
    let (door, second) =
        (sidecar.as_ref().unwrap_or(&switch), sidecar.as_ref().map(|sidecar| &sidecar.server));
    let mut sample = match protocol {
        Protocol::Link => {
            let pair = Group::pair(door.sender(SOURCE).await?, door.receiver(DESTINATION, work).await?);
            flow(&switch.server, second, work, vec![pair]).await?
        }
        Protocol::Edri => {
            flow(&switch.server, second, work, vec![edri::connect(door.edri, &door.key).await?]).await?
        }
    };
    if let Some(cpu) = sample.remove(FAR_CPU) {
        sample.insert(CPU, cpu);
    }
    Ok(sample)
}
