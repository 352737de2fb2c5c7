//! A Turnout switch as users run it: authenticated, checksummed, and synced before every acknowledgement.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    process::Command,
};

use anyhow::Result;
use serde_json::Value;
use turnout_client::{Authority, Options, wire::handshake::DEVELOPMENT_KEY};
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
const KEYS: &str = "keys";
const CERTIFICATE: &str = "tls.crt";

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
        let (key, mut command) =
            (hex::encode(rand::random::<[u8; 32]>()), command(&site.programs.turnout()?));
        fs::create_dir(site.path("manifests"))?;
        site.write(KEYS, &key)?;
        command.args(["serve", "-f"]).arg(site.write(MANIFESTS, manifests::file(resources, &key))?);
        command.arg("--data-dir").arg(site.path(DATA));
        let mut authority = None;
        if security == Security::Tls {
            let issued = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()])?;
            command.arg("--tls-cert").arg(site.write(CERTIFICATE, issued.cert.pem())?);
            command.arg("--tls-key").arg(site.write("tls.key", issued.signing_key.serialize_pem())?);
            authority = Some(Authority::from_pem(issued.cert.pem().as_bytes())?);
        }
        Self::launch(site, "turnout", command, key, authority).await
    }

    /// A sidecar for this switch, which must have TLS. To its clients it is a switch without credentials.
    pub async fn sidecar(&self, site: &Site) -> Result<Self> {
        let mut command = command(&site.programs.turnout()?);
        command.args(["sidecar", "--server", &self.options.server]);
        command.arg("--key-file").arg(site.path(KEYS)).arg("--ca-file").arg(site.path(CERTIFICATE));
        Self::launch(site, "sidecar", command, str::from_utf8(DEVELOPMENT_KEY)?.to_owned(), None).await
    }

    async fn launch(
        site: &Site,
        name: &str,
        mut command: Command,
        key: String,
        authority: Option<Authority>,
    ) -> Result<Self> {
        let [link, http, edri, other, status] = free_addresses()?;
        let ports =
            [("LINK", link), ("HTTP", http), ("EDRI", edri), ("EDRI_OTHER", other), ("STATUS", status)];
        command
            .envs(ports.map(|(name, address)| (format!("TURNOUT_{name}_PORT"), address.port().to_string())));
        let options = Options { key: Some(key.clone().into()), authority, ..Options::new(link.to_string()) };
        let mut switch =
            Self { server: Server::start(site, name, command)?, key, options, http, edri, status };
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
    Ok(output(&site.programs.turnout()?, &["token", &site.path(KEYS).to_string_lossy()])
        .await?
        .trim()
        .to_owned())
}
