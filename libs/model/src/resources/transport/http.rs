use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Side, TransportKind};
use crate::{
    FarEnd, Secret, SecretError, Secrets, Span, Trust,
    resources::{
        MAX_CONCURRENCY, NAME_PATTERN, is_default,
        mistake::{Mistake, check_range, check_url, require},
    },
};

pub(crate) const SIGNING_KEY: &str = "signingKey";
const AUTHORIZATION: &str = "authorization";
/// The least that Standard Webhooks allows.
const MIN_SIGNING_KEY_BYTES: usize = 24;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HttpSpec {
    /// The targets, by the name that follows the colon in an address.
    #[schemars(extend("minProperties" = 1, "maxProperties" = 256))]
    pub endpoints: BTreeMap<String, HttpEndpointSpec>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HttpEndpointSpec {
    /// Where messages are posted. Redirects are not followed. Credentials go in the Secret.
    #[schemars(length(max = 2048), pattern("^https?://[^@/?# ]+([/?][^ ]*)?$"))]
    pub url: String,
    /// A request that takes longer is a failed attempt.
    #[serde(default = "http_timeout")]
    pub timeout: Span,
    /// The most requests in flight.
    #[serde(default = "http_concurrency")]
    #[schemars(range(min = 1, max = MAX_CONCURRENCY))]
    pub concurrency: u32,
    /// A Secret with any of signingKey (Standard Webhooks), authorization (that header's value) and ca.crt.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub secret_name: Option<String>,
}

pub(crate) fn http_timeout() -> Span {
    Span::seconds(30)
}

pub(crate) fn http_concurrency() -> u32 {
    16
}

impl HttpEndpointSpec {
    fn has_tls(&self) -> bool {
        self.url.starts_with("https:")
    }

    pub fn secret(&self, secrets: &Secrets) -> Result<Secret, SecretError> {
        Secret::find(secrets, self.secret_name.as_deref())
    }
}

/// What the requests to one endpoint, or to a Service, carry.
pub struct WebhookCredentials<'a> {
    /// Requests are signed with each, so that a receiver can move from one to the next.
    pub signing_keys: Vec<Vec<u8>>,
    /// The same keys as the Secret spells them.
    pub signing_text: Option<&'a str>,
    pub authorization: Option<&'a str>,
    /// `None` without TLS.
    pub trust: Option<Trust>,
}

impl<'a> WebhookCredentials<'a> {
    pub fn read(secret: &'a Secret, has_tls: bool) -> Result<Self, SecretError> {
        secret.require_any(&[&[SIGNING_KEY, AUTHORIZATION][..], &Trust::ENTRIES].concat())?;
        let (signing_text, authorization) = (secret.text(SIGNING_KEY)?, secret.text(AUTHORIZATION)?);
        let signing_keys = signing_text.map_or(Some(Vec::new()), signing_keys).ok_or_else(|| {
            let least = MIN_SIGNING_KEY_BYTES;
            secret.wrong(format_args!("{SIGNING_KEY} is not whsec_ and the base64 of {least} or more bytes"))
        })?;
        if authorization.is_some_and(|value| value.contains(char::is_control)) {
            return Err(secret.wrong(format_args!("{AUTHORIZATION} is not one line of text")));
        }
        let trust = has_tls.then(|| secret.trust()).transpose()?;
        Ok(Self { signing_keys, signing_text, authorization, trust })
    }
}

fn signing_keys(text: &str) -> Option<Vec<Vec<u8>>> {
    let keys = text.split_whitespace().map(|key| {
        let encoded = key.strip_prefix("whsec_").unwrap_or(key).trim_end_matches('=');
        STANDARD_NO_PAD.decode(encoded).ok().filter(|key| key.len() >= MIN_SIGNING_KEY_BYTES)
    });
    keys.collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty())
}

impl TransportKind for HttpSpec {
    fn check(&self, _replicas: u32) -> Result<(), Mistake> {
        require(!self.endpoints.is_empty(), ".endpoints", "name at least one")?;
        self.endpoints.iter().try_for_each(|(name, endpoint)| {
            check_url(".url", &endpoint.url, ["http", "https"])
                .and_then(|_| check_range(".concurrency", endpoint.concurrency, 1..=MAX_CONCURRENCY))
                .map_err(|mistake| mistake.under(format_args!(".endpoints.{}", name.escape_debug())))
        })
    }

    fn check_endpoint(&self, endpoint: &str, side: Side, _replicas: u32) -> Result<(), String> {
        if side == Side::Source {
            Err("a webhook can only be a destination".to_owned())
        } else if !self.endpoints.contains_key(endpoint) {
            Err("add this endpoint to the transport's http.endpoints".to_owned())
        } else {
            Ok(())
        }
    }

    fn secret_names(&self) -> Vec<&str> {
        self.endpoints.values().filter_map(|endpoint| endpoint.secret_name.as_deref()).collect()
    }

    fn secret_errors(&self, secrets: &Secrets) -> Vec<SecretError> {
        let read = |endpoint: &HttpEndpointSpec| {
            WebhookCredentials::read(&endpoint.secret(secrets)?, endpoint.has_tls()).map(drop)
        };
        self.endpoints.values().filter_map(|endpoint| read(endpoint).err()).collect()
    }

    fn far_ends(&self) -> Option<Vec<FarEnd>> {
        Some(self.endpoints.values().filter_map(|endpoint| FarEnd::of(&endpoint.url, None)).collect())
    }

    fn is_encrypted(&self, endpoint: &str) -> bool {
        self.endpoints.get(endpoint).is_some_and(HttpEndpointSpec::has_tls)
    }
}
