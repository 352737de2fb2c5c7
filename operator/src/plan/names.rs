//! The names, labels and ports that users and the chart rely on.

use serde_json::{Value, json};

use crate::kubernetes::{Kind, ObjectId};

/// The field manager, the reporter of Events, and the value of `MANAGED_BY_LABEL`.
pub const OPERATOR: &str = "turnout-operator";

pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
pub const SWITCH_LABEL: &str = "turnout.dev/switch";
pub const CLIENT_LABEL: &str = "turnout.dev/client";
pub const SIDECAR_LABEL: &str = "turnout.dev/sidecar";

pub const APPLIED_ANNOTATION: &str = "turnout.dev/applied";
pub const ROTATE_ANNOTATION: &str = "turnout.dev/rotate";
pub const REVOKE_ANNOTATION: &str = "turnout.dev/revoke";

pub const SWITCH_CONTAINER: &str = "switch";
pub const PLUGIN_CONTAINER_PREFIX: &str = "plugin-";
pub const DATA_VOLUME: &str = "data";

/// Leaves room in the 63 characters of a label for the prefix and a StatefulSet's revision hash.
pub const MAX_SWITCH_NAME: usize = 44;

pub type Port = (&'static str, u16);

pub const DATA_PORTS: [Port; 4] = [("https", 8880), ("link", 8900), ("edri", 8899), ("edri-other", 8896)];
pub const METRICS_PORT: Port = ("metrics", 8898);
pub const PUSH_PORT: Port = ("push", turnout_model::push::PORT);

/// The StatefulSet, Service or NetworkPolicy of a Switch.
pub fn part_of(switch: &ObjectId, kind: Kind) -> ObjectId {
    kind.id(&switch.namespace, &workload(switch))
}

/// What the pod mounts: its certificate, and the keys for a restart without the operator.
/// No Switch has a dot in its name, so this cannot be another Switch's.
pub fn pod_secret(switch: &ObjectId) -> ObjectId {
    Kind::Secret.id(&switch.namespace, &format!("{}.pod", workload(switch)))
}

/// What only the operator reads: the certificate authority and the last valid spec.
pub fn state_secret(switch: &ObjectId) -> ObjectId {
    Kind::Secret.id(&switch.namespace, &format!("{}.state", workload(switch)))
}

pub fn pod(switch: &ObjectId, ordinal: u64) -> ObjectId {
    Kind::Pod.id(&switch.namespace, &format!("{}-{ordinal}", workload(switch)))
}

pub fn claim(switch: &ObjectId) -> ObjectId {
    Kind::PersistentVolumeClaim.id(&switch.namespace, &format!("{DATA_VOLUME}-{}", pod(switch, 0).name))
}

/// The Secret or NetworkPolicy of a SwitchSecret.
pub fn client_part_of(switch_secret: &ObjectId, kind: Kind) -> ObjectId {
    kind.id(
        &switch_secret.namespace,
        &turnout_model::SwitchSecretSpec::generated_secret_name(&switch_secret.name),
    )
}

/// The name under which the operator, and clients in any namespace, reach a Switch.
pub fn host(switch: &ObjectId) -> String {
    format!("{}.{}.svc", workload(switch), switch.namespace)
}

/// Every name of the Service, and loopback for `kubectl port-forward`.
pub fn certificate_names(switch: &ObjectId, cluster_domain: &str, extra: &[String]) -> Vec<String> {
    let (name, host) = (workload(switch), host(switch));
    let qualified = [format!("{name}.{}", switch.namespace), format!("{host}.{cluster_domain}"), host, name];
    let loopback = ["localhost", "127.0.0.1"].map(str::to_owned);
    qualified.into_iter().chain(loopback).chain(extra.iter().cloned()).collect()
}

/// Selects a Switch's pods, and no pod of a user's.
pub fn pod_labels(switch: &ObjectId) -> Value {
    json!({MANAGED_BY_LABEL: OPERATOR, SWITCH_LABEL: switch.name})
}

/// The same as a string.
pub fn pod_selector(switch: &ObjectId) -> String {
    format!("{MANAGED_BY_LABEL}={OPERATOR},{SWITCH_LABEL}={}", switch.name)
}

fn workload(switch: &ObjectId) -> String {
    format!("turnout-{}", switch.name)
}
