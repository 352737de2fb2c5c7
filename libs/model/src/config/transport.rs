//! What makes a transport valid whatever its kind, and the Secrets that go with it.

use std::collections::BTreeSet;

use turnout_wire::Text;

use super::problem::Findings;
use crate::{
    Dedup, Kind, MAX_TRANSPORT_NAME, MAX_TRANSPORTS, Resources, Secrets, SwitchSpec, TransportSpec,
    address::{BUILT_IN, is_label},
    resources::mistake::{Mistake, check_count, check_limit, check_name, require},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Transport {
    pub name: Text,
    pub spec: TransportSpec,
    pub messages_per_minute: Option<u32>,
    pub dedup_content: bool,
    /// Those that `spec` names, and that exist.
    pub secrets: Secrets,
}

pub(super) fn resolve_all(
    switch: &SwitchSpec,
    resources: &Resources,
    findings: &mut Findings,
) -> Vec<Transport> {
    let resolve = |spec: &TransportSpec| {
        let named = spec.secret_names().into_iter().filter_map(|name| resources.secrets.get_key_value(name));
        let secrets = named.map(|(name, data)| (name.clone(), data.clone())).collect();
        let errors = spec.kind().map(|kind| kind.secret_errors(&secrets)).unwrap_or_default();
        // Endpoints may share a Secret.
        for error in errors.iter().map(ToString::to_string).collect::<BTreeSet<_>>() {
            let message = format!("deliveries on transport {} wait: {error}", spec.name);
            findings.warn(Kind::Switch, &resources.switch.name, message);
        }
        Transport {
            name: spec.name.as_str().into(),
            spec: spec.clone(),
            messages_per_minute: spec.budget.map(|budget| budget.messages_per_minute),
            dedup_content: spec.dedup == Dedup::Content,
            secrets,
        }
    };
    switch.transports.iter().map(resolve).collect()
}

pub(super) fn check_all(SwitchSpec { transports, replicas, .. }: &SwitchSpec) -> Result<(), Mistake> {
    check_count("spec.transports", transports.len(), MAX_TRANSPORTS)?;
    transports.iter().enumerate().try_for_each(|(index, transport)| {
        let is_first = transports.iter().take(index).all(|earlier| earlier.name != transport.name);
        require(is_first, ".name", "another transport has this name")
            .and_then(|()| check(transport, *replicas))
            .map_err(|mistake| mistake.under(format_args!("spec.transports[{index}]")))
    })
}

fn check(spec: &TransportSpec, replicas: u32) -> Result<(), Mistake> {
    let name = spec.name.as_str();
    let rule = format_args!("use up to {MAX_TRANSPORT_NAME} lower-case letters, digits and -");
    require(is_label(name) && name.len() <= MAX_TRANSPORT_NAME, ".name", rule)?;
    require(!BUILT_IN.contains(&name), ".name", format_args!("{name} is built in: choose another name"))?;
    let (key, kind) = spec.keyed_kind().ok_or_else(|| Mistake::new("", TransportSpec::one_kind_advice()))?;
    require(spec.max_payload_bytes.is_none_or(|cap| cap.0 >= 64), ".maxPayloadBytes", "must be at least 64")?;
    check_limit(".budget.messagesPerMinute", spec.budget.map(|budget| budget.messages_per_minute.into()))?;
    kind.secret_names().into_iter().try_for_each(|secret| check_name("", secret))?;
    kind.check(replicas).map_err(|mistake| mistake.under(format_args!(".{key}")))
}
