//! Where the queue is kept.

use super::problem::Findings;
use crate::{
    ByteSize, JetStreamSpec, Kind, MAX_NATS_URLS, MAX_REPLICAS, MAX_STREAM_NAME, Resources, Secret,
    SecretError, SwitchSpec, Trust,
    resources::mistake::{Mistake, check_count, check_name, check_range, check_server_url, require},
};

#[derive(Debug, Clone, PartialEq)]
pub struct JetStream {
    pub spec: JetStreamSpec,
    pub stream: String,
    secret: Result<Secret, SecretError>,
}

pub enum NatsLogin<'a> {
    Anonymous,
    Password { username: &'a str, password: &'a str },
    Token(&'a str),
    Nkey(&'a str),
    Creds(&'a str),
}

impl JetStream {
    /// Who we are to NATS, and whom we trust if there is TLS.
    pub fn login(&self) -> Result<(NatsLogin<'_>, Option<Trust>), SecretError> {
        const ENTRIES: [&str; 5] = ["username", "password", "token", "nkey", "creds"];
        let secret = self.secret.as_ref().map_err(Clone::clone)?;
        secret.require_any(&[&ENTRIES[..], &Trust::ENTRIES].concat())?;
        let [username, password, token, nkey, creds] = ENTRIES.map(|entry| secret.text(entry));
        let login = match (username?, password?, token?, nkey?, creds?) {
            (None, None, None, None, None) => NatsLogin::Anonymous,
            (Some(username), Some(password), None, None, None) => NatsLogin::Password { username, password },
            (None, None, Some(token), None, None) => NatsLogin::Token(token),
            (None, None, None, Some(seed), None) => NatsLogin::Nkey(seed),
            (None, None, None, None, Some(creds)) => NatsLogin::Creds(creds),
            _ => return Err(secret.wrong("give just one of: username with password, token, nkey and creds")),
        };
        let has_tls =
            secret.has_any(&Trust::ENTRIES) || self.spec.urls.iter().any(|url| url.starts_with("tls:"));
        Ok((login, has_tls.then(|| secret.trust()).transpose()?))
    }
}

pub(super) fn resolve(
    switch: &SwitchSpec,
    resources: &Resources,
    findings: &mut Findings,
) -> Option<JetStream> {
    let (spec, name) = (switch.store.jetstream.clone()?, &resources.switch.name);
    let jetstream = JetStream {
        stream: spec.stream.clone().unwrap_or_else(|| JetStreamSpec::default_stream(&[name])),
        secret: Secret::find(&resources.secrets, spec.secret_name.as_deref()),
        spec,
    };
    if let Err(error) = jetstream.login() {
        findings.warn(Kind::Switch, name, format!("spec.store.jetstream.secretName: {error}"));
    }
    Some(jetstream)
}

pub(super) fn check(switch: &SwitchSpec) -> Result<(), Mistake> {
    check_range("spec.replicas", switch.replicas, 1..=MAX_REPLICAS)?;
    let has_store = switch.replicas == 1 || switch.store.jetstream.is_some();
    require(
        has_store,
        "spec.replicas",
        "more than one needs spec.store.jetstream, for a queue that they share",
    )?;
    switch.store.jetstream.as_ref().map_or(Ok(()), |spec| {
        check_jetstream(spec, switch.max_message).map_err(|mistake| mistake.under("spec.store.jetstream."))
    })
}

fn check_jetstream(spec: &JetStreamSpec, max_message: ByteSize) -> Result<(), Mistake> {
    require(!spec.urls.is_empty(), "urls", "name at least one server")?;
    check_count("urls", spec.urls.len(), MAX_NATS_URLS)?;
    for (index, url) in spec.urls.iter().enumerate() {
        check_server_url(&format!("urls[{index}]"), url, ["nats", "tls"])?;
    }
    spec.secret_name.iter().try_for_each(|name| check_name("secretName", name))?;
    check_range("replication", spec.replication, 1..=5)?;
    require(
        spec.size >= ByteSize::mebibytes(1024),
        "size",
        "must be at least 1Gi; a bare number is in bytes",
    )?;
    require(spec.size.0 / 8 >= max_message.0, "size", "must be at least 8 times spec.maxMessage")?;
    let is_plain = |name: &String| {
        (1..=MAX_STREAM_NAME).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let rule = format_args!("use up to {MAX_STREAM_NAME} letters, digits, - and _");
    require(spec.stream.iter().all(is_plain), "stream", rule)
}
