//! The switch's own certificate, for the HTTP API and the link protocol.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use rustls::ServerConfig;
use turnout_model::tls::server_config;

use crate::{switch::Switch, watch::FileWatch};

#[derive(clap::Args)]
pub struct CertificateFiles {
    /// The PEM certificate chain for HTTP and the link protocol. A renewed one applies while running
    #[arg(long, env = "TURNOUT_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, env = "TURNOUT_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl CertificateFiles {
    pub fn follow(&self, switch: &Switch) -> anyhow::Result<()> {
        let (Some(chain), Some(key)) = (self.tls_cert.clone(), self.tls_key.clone()) else { return Ok(()) };
        let mut watch = FileWatch::new(&[chain.clone(), key.clone()])?;
        switch.set_tls(load(&chain, &key)?);
        let shared = switch.clone();
        switch.spawn_until_stopping(async move {
            loop {
                watch.changed().await;
                match load(&chain, &key) {
                    Ok(tls) => shared.set_tls(tls),
                    Err(error) => {
                        tracing::error!(error = format!("{error:#}"), "keeping the old certificate")
                    }
                }
            }
        });
        Ok(())
    }
}

fn load(chain: &Path, key: &Path) -> anyhow::Result<Arc<ServerConfig>> {
    let read = |path: &Path| {
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
    };
    server_config(&read(chain)?, &read(key)?)
        .with_context(|| format!("cannot use {} and {}", chain.display(), key.display()))
}
