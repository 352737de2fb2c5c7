//! Certificates. Each Switch has an authority of its own, so that no tenant can pass for another's.
//!
//! An authority keeps its key and name when it is renewed, so a client's copy of `ca.crt` stays good
//! until its own expiry. Only the operator's certificate is valid for client authentication.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SerialNumber,
};
use serde::{Deserialize, Serialize};

const AUTHORITY_LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// Certificates are backdated by this much, for peers whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// A certificate and its key in PEM, with the terms it was issued on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issued {
    pub certificate: String,
    pub key: String,
    pub expires: Timestamp,
    /// After two thirds of its lifetime.
    pub renew_at: Timestamp,
    names: Vec<String>,
    lifetime: Duration,
}

/// An authority and the one server certificate under it: all that has to be kept between passes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Certificates {
    pub authority: Issued,
    pub server: Issued,
}

impl Certificates {
    /// `held` if that is still good for `names`, and otherwise with what is due issued anew.
    pub fn current(
        held: Option<Self>,
        subject: &str,
        names: &[String],
        lifetime: Duration,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let held = held.filter(|held| held.authority.issuer().is_ok());
        let (authority, server) = held.map(|held| (held.authority, held.server)).unzip();
        let authority = match authority {
            Some(authority) if now < authority.renew_at => authority,
            due => Issued::authority(subject, due.as_ref(), now)?,
        };
        let server = match server {
            Some(server) if now < server.renew_at && server.names == names && server.lifetime == lifetime => {
                server
            }
            _ => authority.issue(names, ExtendedKeyUsagePurpose::ServerAuth, lifetime, now)?,
        };
        Ok(Self { authority, server })
    }

    /// The operator's certificate towards the pods. It is never stored.
    pub fn client(&self, name: &str, now: Timestamp) -> anyhow::Result<Issued> {
        self.authority.issue(
            &[name.to_owned()],
            ExtendedKeyUsagePurpose::ClientAuth,
            self.server.lifetime,
            now,
        )
    }
}

impl Issued {
    fn authority(subject: &str, previous: Option<&Self>, now: Timestamp) -> anyhow::Result<Self> {
        let (key, subject) = match previous {
            Some(previous) => (KeyPair::from_pem(&previous.key)?, previous.subject()),
            None => (KeyPair::generate()?, subject),
        };
        Self::new(authority_params(subject), key, None, &[subject.to_owned()], AUTHORITY_LIFETIME, now)
    }

    fn issue(
        &self,
        names: &[String],
        usage: ExtendedKeyUsagePurpose,
        lifetime: Duration,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let mut params = CertificateParams::new(names).context("a name cannot go into a certificate")?;
        params.distinguished_name.push(DnType::CommonName, "turnout");
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![usage];
        params.use_authority_key_identifier_extension = true;
        Self::new(params, KeyPair::generate()?, Some(&self.issuer()?), names, lifetime, now)
    }

    fn new(
        mut params: CertificateParams,
        key: KeyPair,
        issuer: Option<&Issuer<KeyPair>>,
        names: &[String],
        lifetime: Duration,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let expires = now.checked_add(lifetime)?;
        params.not_before = SystemTime::from(now.checked_sub(CLOCK_SKEW)?).into();
        params.not_after = SystemTime::from(expires).into();
        params.serial_number = Some(SerialNumber::from_slice(&rand::random::<[u8; 16]>()));
        let certificate = match issuer {
            Some(issuer) => params.signed_by(&key, issuer)?,
            None => params.self_signed(&key)?,
        };
        Ok(Self {
            certificate: certificate.pem(),
            key: key.serialize_pem(),
            expires,
            renew_at: expires.checked_sub(lifetime / 3)?,
            names: names.to_vec(),
            lifetime,
        })
    }

    fn issuer(&self) -> anyhow::Result<Issuer<'static, KeyPair>> {
        Ok(Issuer::new(authority_params(self.subject()), KeyPair::from_pem(&self.key)?))
    }

    fn subject(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }
}

fn authority_params(subject: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, subject);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::{
        RootCertStore,
        client::{WebPkiServerVerifier, danger::ServerCertVerifier},
        pki_types::{CertificateDer, UnixTime, pem::PemObject},
        server::WebPkiClientVerifier,
    };

    use turnout_model::tls::provider;

    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 3600);

    fn day(number: u32) -> Timestamp {
        Timestamp::from_second(1_800_000_000).unwrap() + DAY * number
    }

    fn on(number: u32, held: Option<&Certificates>, name: &str) -> Certificates {
        Certificates::current(held.cloned(), "test", &[name.to_owned()], DAY * 90, day(number)).unwrap()
    }

    fn der(issued: &Issued) -> CertificateDer<'static> {
        CertificateDer::from_pem_slice(issued.certificate.as_bytes()).unwrap()
    }

    fn roots(certificates: &Certificates) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(der(&certificates.authority)).unwrap();
        roots.into()
    }

    fn unix(number: u32) -> UnixTime {
        UnixTime::since_unix_epoch(day(number).as_duration().unsigned_abs())
    }

    fn serves(trusted: &Certificates, served: &Certificates, name: &str, number: u32) -> bool {
        let verifier = WebPkiServerVerifier::builder_with_provider(roots(trusted), provider().into());
        let name = name.try_into().unwrap();
        verifier
            .build()
            .unwrap()
            .verify_server_cert(&der(&served.server), &[], &name, &[], unix(number))
            .is_ok()
    }

    #[test]
    fn a_certificate_is_kept_until_two_thirds_of_its_life_or_a_new_name() {
        let first = on(0, None, "a.example");
        assert!(on(59, Some(&first), "a.example") == first);
        assert!(!serves(&first, &first, "a.example", 91));
        assert!(serves(&first, &on(60, Some(&first), "a.example"), "a.example", 91));
        assert!(serves(&first, &on(1, Some(&first), "10.0.0.1"), "10.0.0.1", 1));
    }

    #[test]
    fn clients_with_the_old_authority_trust_what_the_renewed_one_issues() {
        let first = on(0, None, "a.example");
        let renewed = on(2500, Some(&first), "a.example");
        assert!(renewed.authority.expires > first.authority.expires);
        assert!(serves(&first, &renewed, "a.example", 2500));
        assert!(!serves(&on(2500, None, "a.example"), &renewed, "a.example", 2500));
    }

    #[test]
    fn only_the_operator_s_certificate_passes_as_a_client() {
        let certificates = on(0, None, "a.example");
        let verifier = WebPkiClientVerifier::builder_with_provider(roots(&certificates), provider().into());
        let verifier = verifier.build().unwrap();
        let passes = |issued| verifier.verify_client_cert(&der(issued), &[], unix(0)).is_ok();
        let operator = certificates.client("operator", day(0)).unwrap();
        assert!(passes(&operator));
        assert!(!passes(&certificates.server));
    }
}
