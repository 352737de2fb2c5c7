//! Turnout as users run it: authenticated, checksummed, and synced before every acknowledgement.

use std::{fs, path::Path, process::Command};

use anyhow::Result;
use turnout_client::{Authority, Options};
use turnout_workload::{
    Work,
    turnout::{DESTINATION, SOURCE, connect},
};

use crate::process::{Sample, Server, free_address};

pub async fn measure(program: &Path, directory: &Path, work: Work, tls: bool) -> Result<Sample> {
    let (key, address) = (hex::encode(rand::random::<[u8; 32]>()), free_address()?);
    fs::write(directory.join("bench.yaml"), manifests(&key))?;
    let mut command = Command::new(std::path::absolute(program)?);
    command.current_dir(directory).args(["serve", "-f", "bench.yaml", "--data-dir", "data"]);
    command.args(["--link-port", &address.port().to_string()]);
    // Any free ones, so that a switch that is already running is no obstacle.
    command.envs(["HTTP", "STATUS", "EDRI", "EDRI_OTHER"].map(|port| (format!("TURNOUT_{port}_PORT"), "0")));
    let mut options = Options { key: Some(key.into()), ..Options::new(address.to_string()) };
    if tls {
        let issued = rcgen::generate_simple_self_signed([address.ip().to_string()])?;
        fs::write(directory.join("tls.crt"), issued.cert.pem())?;
        fs::write(directory.join("tls.key"), issued.signing_key.serialize_pem())?;
        command.args(["--tls-cert", "tls.crt", "--tls-key", "tls.key"]);
        options.authority = Some(Authority::from_pem(issued.cert.pem().as_bytes())?);
    }
    let mut server = Server::start(&mut command, directory)?;
    let (publisher, consumer) = server.ready(async || connect(options.clone(), work).await).await?;
    server.measure(work, publisher, consumer).await
}

fn manifests(key: &str) -> String {
    format!(
        r#"
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {{name: bench}}
spec: {{sources: ["{SOURCE}"], destinations: ["{DESTINATION}"]}}
---
apiVersion: turnout.dev/v1alpha1
kind: SwitchSecret
metadata: {{name: bench}}
spec: {{endpoints: ["{SOURCE}", "{DESTINATION}"], existingSecret: {{name: bench}}}}
---
apiVersion: v1
kind: Secret
metadata: {{name: bench}}
stringData: {{keys: "{key}"}}
"#
    )
}
