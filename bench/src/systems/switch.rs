//! A Turnout switch as users run it: authenticated, checksummed, and synced before every acknowledgement.

use std::{fs, net::SocketAddr};

use anyhow::Result;
use serde_json::Value;
use turnout_client::{Authority, Options};
use turnout_workload::{
    Work,
    turnout::{Receiver, Sender},
};

use super::manifests;
use crate::{
    drivers::http,
    process::{Server, command, free_addresses, output},
    site::Site,
};

/// In a directory of its own, since the switch wakes for every change beside it.
pub const MANIFESTS: &str = "manifests/bench.yaml";
pub const DATA: &str = "data";

#[derive(Clone, Copy, PartialEq)]
pub enum Security {
    Plain,
    Tls,
}

pub struct Switch {
    pub server: Server,
    pub key: String,
    /// For the link protocol.
    pub options: Options,
    pub http: SocketAddr,
    pub edri: SocketAddr,
    pub status: SocketAddr,
}

impl Switch {
    pub async fn start(site: &Site, resources: &[Value], security: Security) -> Result<Self> {
        let (key, [link, http, edri, status]) = (hex::encode(rand::random::<[u8; 32]>()), free_addresses()?);
        let mut options = Options { key: Some(key.clone().into()), ..Options::new(link.to_string()) };
        let mut command = command(&site.programs.turnout()?);
        fs::create_dir(site.path("manifests"))?;
        site.write("keys", &key)?;
        command.args(["serve", "-f"]).arg(site.write(MANIFESTS, manifests::file(resources, &key))?);
        command.arg("--data-dir").arg(site.path(DATA)).args(["--edri-other-port", "0"]);
        for (name, address) in [("link", link), ("http", http), ("edri", edri), ("status", status)] {
            command.arg(format!("--{name}-port={}", address.port()));
        }
        if security == Security::Tls {
            let issued = rcgen::generate_simple_self_signed([link.ip().to_string()])?;
            command.arg("--tls-cert").arg(site.write("tls.crt", issued.cert.pem())?);
            command.arg("--tls-key").arg(site.write("tls.key", issued.signing_key.serialize_pem())?);
            options.authority = Some(Authority::from_pem(issued.cert.pem().as_bytes())?);
        }
        let mut switch =
            Self { server: Server::start(site, "turnout", command)?, key, options, http, edri, status };
        switch.ready(1).await?;
        Ok(switch)
    }

    /// Waits until it has started that many times, and says that it is ready.
    pub async fn ready(&mut self, starts: usize) -> Result<()> {
        self.server.logged("started", starts).await?;
        self.server.ready(async || http::get(self.status, "/readyz").await.map(drop)).await
    }

    pub async fn sender(&self, source: &str) -> Result<Sender> {
        Sender::connect(self.options.clone(), source).await
    }

    pub async fn receiver(&self, destination: &str, work: Work) -> Result<Receiver> {
        Receiver::connect(self.options.clone(), destination, work).await
    }
}

/// For the HTTP API of the site's switch.
pub async fn token(site: &Site) -> Result<String> {
    Ok(output(&site.programs.turnout()?, &["token", &site.path("keys").to_string_lossy()])
        .await?
        .trim()
        .to_owned())
}
