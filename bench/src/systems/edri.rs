//! EDRI's events, through its own switch and through Turnout.

use anyhow::Result;
use turnout_workload::Work;

use super::switch::{Security, Switch};
use crate::{
    drivers::edri::connect,
    process::{Server, command, free_address},
    sample::{Sample, flow},
    site::Site,
};

pub async fn own_switch(site: &Site, work: Work) -> Result<Sample> {
    let (key, address) = (hex::encode(rand::random::<[u8; 32]>()), free_address()?);
    let mut command = command(&site.programs.edri_python);
    // Run as a module, it would log every frame.
    command.current_dir(site.path("")).args(["-c", "from edri.switch import Switch; Switch().run()"]);
    command
        .env("EDRI_SWITCH_HOST", address.ip().to_string())
        .env("EDRI_SWITCH_PORT", address.port().to_string());
    command.env("EDRI_SWITCH_SECRET", &key).env("EDRI_SWITCH_STATUS_ENABLED", "false");
    let mut server = Server::start(site, "edri", command)?;
    let routers = server.ready(async || connect(address, &key).await).await?;
    flow(&server, None, work, vec![routers]).await
}

pub async fn turnout(site: &Site, work: Work) -> Result<Sample> {
    let switch = Switch::start(site, &[], Security::Plain).await?;
    flow(&switch.server, None, work, vec![connect(switch.edri, &switch.key).await?]).await
}
