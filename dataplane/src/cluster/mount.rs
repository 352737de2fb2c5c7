//! The Secret that the operator keeps for the pod.

use std::{path::Path, sync::Arc};

use anyhow::Context;
use rustls::{ServerConfig, server::WebPkiClientVerifier};
use turnout_client::net::crypto_provider;
use turnout_model::{
    push::{self, Credentials},
    tls,
};

pub struct Mount {
    /// For clients.
    pub tls: Arc<ServerConfig>,
    /// The same certificate, asking for one in return. The Switch's authority gives a certificate for
    /// client authentication to the operator alone.
    pub push_tls: Arc<ServerConfig>,
    pub credentials: Credentials,
}

impl Mount {
    pub fn read(directory: &Path) -> anyhow::Result<Self> {
        Self::parse(|entry| std::fs::read_to_string(directory.join(entry)).context(entry))
            .with_context(|| format!("cannot use the Secret mounted at {}", directory.display()))
    }

    fn parse(read: impl Fn(&'static str) -> anyhow::Result<String>) -> anyhow::Result<Self> {
        let tls = tls::server_config(&read(push::CERTIFICATE_ENTRY)?, &read(push::PRIVATE_KEY_ENTRY)?)?;
        let authority = tls::authorities(&read(push::AUTHORITY_ENTRY)?)?;
        let operator_only =
            WebPkiClientVerifier::builder_with_provider(authority, crypto_provider()).build()?;
        let push_tls = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(operator_only)
            .with_cert_resolver(tls.cert_resolver.clone());
        // The parser's own error could quote a key.
        let credentials = serde_json::from_str(&read(push::CREDENTIALS_ENTRY)?).ok();
        let credentials = credentials.with_context(|| format!("{} is malformed", push::CREDENTIALS_ENTRY))?;
        Ok(Self { tls, push_tls: push_tls.into(), credentials })
    }
}
