//! NetworkPolicies. All of them select the switch's pods alone, and Kubernetes adds them up.
//!
//! Each SwitchSecret has its own, so that a selector which the API server refuses stops no other client.

use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use serde_json::{Value, json};
use turnout_model::{SwitchSecretSpec, SwitchSpec};

use super::names::{self, CLIENT_LABEL, Port, SIDECAR_LABEL};
use crate::{kubernetes::ObjectId, settings::NetworkSettings};

/// Closes the pods both ways, but for the operator, scrapers, sidecars, DNS and `egress`.
pub fn switch_policy(
    switch: &ObjectId,
    spec: &SwitchSpec,
    settings: &NetworkSettings,
    mut egress: Vec<Value>,
) -> Value {
    let sidecars =
        json!({"podSelector": {"matchExpressions": [{"key": SIDECAR_LABEL, "operator": "Exists"}]}});
    let scrapers = spec.metrics.scrapers.as_ref().unwrap_or(&settings.scrapers);
    let ingress = [
        admit(peers(&settings.operator), &[names::PUSH_PORT]),
        admit(peers(scrapers), &[names::METRICS_PORT]),
        admit(vec![sidecars], &names::DATA_PORTS),
    ];
    egress.extend(settings.dns.iter().map(|rule| json!(rule)));
    egress.sort_by_cached_key(Value::to_string);
    egress.dedup();
    json!({"spec": {
        "podSelector": {"matchLabels": names::pod_labels(switch)},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": ingress.into_iter().flatten().collect::<Vec<_>>(),
        "egress": egress,
    }})
}

/// Opens the data ports to one SwitchSecret's clients. With no valid `spec`, to nobody.
pub fn client_policy(switch: &ObjectId, name: &str, spec: Option<&SwitchSecretSpec>) -> Value {
    let labelled = || vec![json!({"podSelector": {"matchLabels": {CLIENT_LABEL: name}}})];
    let clients = spec.map(|spec| spec.clients.as_deref().map_or_else(labelled, peers)).unwrap_or_default();
    json!({"spec": {
        "podSelector": {"matchLabels": names::pod_labels(switch)},
        "policyTypes": ["Ingress"],
        "ingress": admit(clients, &names::DATA_PORTS).as_slice(),
    }})
}

pub(super) fn peers(peers: &[NetworkPolicyPeer]) -> Vec<Value> {
    peers.iter().map(|peer| json!(peer)).collect()
}

/// To Kubernetes a rule with no peers admits everybody, so then there is no rule.
fn admit(from: Vec<Value>, ports: &[Port]) -> Option<Value> {
    let ports: Vec<_> = ports.iter().map(|(_, port)| json!({"port": port, "protocol": "TCP"})).collect();
    (!from.is_empty()).then(|| json!({"from": from, "ports": ports}))
}
