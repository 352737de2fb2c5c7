//! TLS for a transport, or the store, that dials out.

use std::sync::{Arc, LazyLock};

use rustls::{ClientConfig, RootCertStore, sign::SingleCertAndKey};
use turnout_client::net::crypto_provider;
use turnout_model::Trust;

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.into()
});

pub fn client_config(Trust { authorities, identity }: Trust) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(authorities.unwrap_or_else(|| SYSTEM_ROOTS.clone()));
    Ok(match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    })
}

/// For a client that has to be given a TLS config, and will not use it.
pub fn nobody() -> Trust {
    Trust { authorities: Some(RootCertStore::empty().into()), identity: None }
}
