//! Out to a plugin on RelayFabric's SDK, and back from it.

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use turnout_client::wire::Message;
use turnout_workload::{
    Consumer, Group, Work,
    turnout::{DESTINATION, Receiver, SOURCE},
};

use super::{
    manifests::{route, transport},
    switch::{DATA, Security, Switch},
};
use crate::{
    drivers::http,
    process::{Server, command},
    sample::{Sample, flow},
    site::Site,
};

/// Plugins carry only text, so the bodies travel as base64.
pub async fn echo(site: &Site, work: Work, spec: Value) -> Result<Sample> {
    let resources = [
        transport(json!({"name": "echo", "plugin": spec})),
        route("out", SOURCE, "echo:out"),
        route("back", "echo:back", DESTINATION),
    ];
    let mut switch = Switch::start(site, &resources, Security::Plain).await?;
    switch.server.logged("waiting for the plugin", 1).await?;
    let mut command = command(&site.programs.relayfabric_python);
    command.current_dir(site.path(DATA)).args(["-c", include_str!("../../echo.py")]);
    command.env("RELAYFABRIC_SOCKET", "plugins.d/echo.sock").env("RELAYFABRIC_PLUGIN_NAME", "echo");
    let mut plugin = Server::start(site, "plugin", command)?;
    let is_up = async || {
        let metrics = http::get(switch.status, "/metrics").await?;
        ensure!(str::from_utf8(&metrics)?.contains(r#"plugin_up{plugin="echo"} 1"#), "it has not connected");
        Ok(())
    };
    plugin.ready(is_up).await?;
    let mut sender = switch.sender(SOURCE).await?;
    sender.envelope = |body| Message::new(BASE64_STANDARD.encode(body));
    let group = Group::pair(sender, Decoding(switch.receiver(DESTINATION, work).await?));
    flow(&switch.server, Some(&plugin), Work { size: work.size / 4 * 3, ..work }, vec![group]).await
}

struct Decoding(Receiver);

impl Consumer for Decoding {
    async fn consume(&mut self, mut inspect: impl FnMut(&[u8]) -> Result<()> + Send) -> Result<()> {
        self.0.consume(|text| inspect(&BASE64_STANDARD.decode(text)?)).await
    }

    async fn finish(self) -> Result<()> {
        self.0.finish().await
    }
}
