//! The switch's own certificate, for the HTTP API and the link protocol.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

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

pub fn certificates(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let pem = pem.trim_start_matches('\u{feff}').as_bytes();
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    anyhow::ensure!(!certificates.is_empty(), "there is no PEM certificate");
    Ok(certificates)
}

pub fn private_key(pem: &str) -> anyhow::Result<PrivateKeyDer<'static>> {
    // The parser's own error could quote the key.
    let key = PrivateKeyDer::from_pem_slice(pem.trim_start_matches('\u{feff}').as_bytes());
    key.ok().context("there is no PEM private key")
}

pub fn server_config(chain_pem: &str, key_pem: &str) -> anyhow::Result<Arc<ServerConfig>> {
    let (chain, key) = (certificates(chain_pem)?, private_key(key_pem)?);
    let builder = ServerConfig::builder_with_provider(turnout_client::net::crypto_provider());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?
        .into())
}
