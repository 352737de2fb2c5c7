//! From PEM text to what rustls needs, for the switch and the operator alike.

use std::sync::Arc;

use rustls::{
    RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

/// The parser's own errors quote a line, which may be one of a key.
#[derive(Debug, thiserror::Error)]
pub enum PemError {
    #[error("there is no PEM certificate, or a damaged one")]
    NoCertificate,
    #[error("there is no PEM private key")]
    NoKey,
    #[error(transparent)]
    Unusable(#[from] rustls::Error),
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn server_config(chain: &str, key: &str) -> Result<Arc<ServerConfig>, PemError> {
    let identity = Arc::new(SingleCertAndKey::from(identity(chain, key)?));
    let builder =
        ServerConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions()?;
    Ok(builder.with_no_client_auth().with_cert_resolver(identity).into())
}

pub fn authorities(pem: &str) -> Result<Arc<RootCertStore>, PemError> {
    let mut roots = RootCertStore::empty();
    certificates(pem)?.into_iter().try_for_each(|certificate| roots.add(certificate))?;
    Ok(roots.into())
}

/// Fails unless the key is that of the chain's first certificate.
pub(crate) fn identity(chain: &str, key: &str) -> Result<Arc<CertifiedKey>, PemError> {
    let (chain, key) = (certificates(chain)?, PrivateKeyDer::from_pem_slice(without_mark(key)));
    Ok(CertifiedKey::from_der(chain, key.map_err(|_| PemError::NoKey)?, &provider())?.into())
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let certificates = CertificateDer::pem_slice_iter(without_mark(pem)).collect::<Result<Vec<_>, _>>();
    certificates.ok().filter(|found| !found.is_empty()).ok_or(PemError::NoCertificate)
}

fn without_mark(text: &str) -> &[u8] {
    text.trim_start_matches('\u{feff}').as_bytes()
}
