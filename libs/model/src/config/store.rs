//! Where the queue is kept, and what a Switch with several replicas cannot do.

use super::{
    problem::{Findings, check_count, check_name, check_range, require},
    transport::check_url,
};
use crate::{
    ByteSize, JetStreamSpec, Kind, MAX_NATS_URLS, MAX_REPLICAS, MAX_STREAM_NAME, Resources, SecretData,
    SwitchSpec, TransportSpec, resources::Mistake,
};

pub(super) const RUN_IT_ELSEWHERE: &str =
    "put it on a Switch with one replica, and join that to this one with a link transport";

#[derive(Debug, Clone, PartialEq)]
pub struct JetStream {
    pub spec: JetStreamSpec,
    pub stream: String,
    /// The Secret that `spec` names, if it exists.
    pub secret: Option<SecretData>,
}

pub(super) fn resolve(
    switch: &SwitchSpec,
    resources: &Resources,
    findings: &mut Findings,
) -> Option<JetStream> {
    let (spec, name) = (switch.store.jetstream.clone()?, &resources.switch.name);
    let secret = spec.secret_name.as_ref().and_then(|secret| {
        let found = resources.secrets.get(secret).cloned();
        if found.is_none() {
            findings.warn(
                Kind::Switch,
                name,
                format!("spec.store.jetstream.secretName: there is no Secret {secret}"),
            );
        }
        found
    });
    let stream = spec.stream.clone().unwrap_or_else(|| JetStreamSpec::default_stream(&[name]));
    Some(JetStream { spec, stream, secret })
}

pub(super) fn check(switch: &SwitchSpec) -> Result<(), Mistake> {
    check_range("spec.replicas", switch.replicas, 1..=MAX_REPLICAS)?;
    let has_store = switch.replicas == 1 || switch.store.jetstream.is_some();
    require(
        has_store,
        "spec.replicas",
        "more than one needs spec.store.jetstream, for a queue that they share",
    )?;
    if let Some(index) = switch.transports.iter().position(|transport| transport.plugin.is_some()) {
        let why = format_args!(
            "a plugin has to run once, and this Switch has several replicas: {RUN_IT_ELSEWHERE}"
        );
        require(switch.replicas == 1, format_args!("spec.transports[{index}].plugin"), why)?;
    }
    let has_client_id =
        |transport: &TransportSpec| transport.mqtt.as_ref().is_some_and(|mqtt| mqtt.client_id.is_some());
    if let Some(index) = switch.transports.iter().position(has_client_id) {
        let why = "replicas with the same id would push each other off the broker: remove it, and each makes its own";
        require(switch.replicas == 1, format_args!("spec.transports[{index}].mqtt.clientId"), why)?;
    }
    switch.store.jetstream.as_ref().map_or(Ok(()), |spec| {
        check_jetstream(spec, switch.max_message).map_err(|mistake| Mistake {
            place: format!("spec.store.jetstream.{}", mistake.place),
            ..mistake
        })
    })
}

fn check_jetstream(spec: &JetStreamSpec, max_message: ByteSize) -> Result<(), Mistake> {
    require(!spec.urls.is_empty(), "urls", "name at least one server")?;
    check_count("urls", spec.urls.len(), MAX_NATS_URLS)?;
    for (index, url) in spec.urls.iter().enumerate() {
        let place = format!("urls[{index}]");
        let url = check_url(&place, url, ["nats", "tls"])?;
        require(
            matches!(url.path(), "" | "/") && url.query().is_none(),
            place,
            "write only the host and port",
        )?;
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
