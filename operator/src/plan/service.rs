use serde_json::{Value, json};
use turnout_model::{ServiceType, SwitchSpec};

use super::{names, plugins, without_blanks};
use crate::kubernetes::ObjectId;

pub fn service(switch: &ObjectId, spec: &SwitchSpec) -> Value {
    // The metrics port asks for no credentials, so it never leaves the cluster.
    let metrics = (spec.service.type_ == ServiceType::ClusterIP).then_some(names::METRICS_PORT);
    let ports = names::DATA_PORTS.into_iter().chain(metrics);
    let ports: Vec<_> = ports
        .map(|(name, port)| json!({"name": name, "port": port, "protocol": "TCP", "targetPort": port}))
        .collect();
    json!({
        "metadata": {"labels": names::pod_labels(switch), "annotations": spec.service.annotations},
        "spec": without_blanks(json!({
            "type": spec.service.type_,
            "selector": names::pod_labels(switch),
            "ports": ports,
            "loadBalancerSourceRanges": spec.service.load_balancer_source_ranges,
            // A pod is unready while any container is, and a broken plugin must not hide the switch.
            "publishNotReadyAddresses": plugins::with_image(spec).next().is_some(),
        })),
    })
}
