//! Whom a transport trusts when it dials out, and how it proves itself.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, bail, ensure};
use rustls::{ClientConfig, RootCertStore};
use turnout_client::net::crypto_provider;
use turnout_model::SecretData;

use crate::tls;

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.into()
});

/// The entries of a Secret that [`client_config`] reads.
pub const ENTRIES: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

/// A Secret's entry, without the white space and byte order mark that editors leave around it.
pub fn text<'a>(secret: Option<&'a SecretData>, entry: &str) -> anyhow::Result<Option<&'a str>> {
    let Some(value) = secret.and_then(|secret| secret.get(entry)) else { return Ok(None) };
    let text = value.as_text().with_context(|| format!("{entry} in the Secret is not UTF-8 text"))?;
    Ok(Some(text.trim_start_matches('\u{feff}')))
}

/// Fails if the Secret is of no use, as a misspelt entry would otherwise go unnoticed.
pub fn require_any(secret: Option<&SecretData>, entries: &[&str]) -> anyhow::Result<()> {
    let is_useful = secret.is_none_or(|secret| entries.iter().any(|entry| secret.contains_key(*entry)));
    ensure!(is_useful, "the Secret has none of these entries: {}", entries.join(", "));
    Ok(())
}

/// Trusts the Secret's `ca.crt`, or else the system's authorities. Presents its `tls.crt`, if it has one.
pub fn client_config(secret: Option<&SecretData>) -> anyhow::Result<ClientConfig> {
    let [authority, chain, key] = ENTRIES.map(|entry| text(secret, entry));
    let roots = match authority? {
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            for certificate in tls::certificates(pem).context("cannot use ca.crt")? {
                roots.add(certificate).context("cannot use ca.crt")?;
            }
            roots.into()
        }
        None => SYSTEM_ROOTS.clone(),
    };
    let builder = trusting(roots)?;
    match (chain?, key?) {
        (None, None) => Ok(builder.with_no_client_auth()),
        (Some(chain), Some(key)) => tls::certificates(chain)
            .and_then(|chain| Ok(builder.with_client_auth_cert(chain, tls::private_key(key)?)?))
            .context("cannot use tls.crt and tls.key"),
        _ => bail!("the Secret needs both tls.crt and tls.key, or neither"),
    }
}

/// For a client that has to be given a TLS config, and will not use it.
pub fn trusting_nobody() -> anyhow::Result<ClientConfig> {
    Ok(trusting(RootCertStore::empty().into())?.with_no_client_auth())
}

fn trusting(
    roots: Arc<RootCertStore>,
) -> anyhow::Result<rustls::ConfigBuilder<ClientConfig, rustls::client::WantsClientCert>> {
    let builder = ClientConfig::builder_with_provider(crypto_provider());
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots))
}
