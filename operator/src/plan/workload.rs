//! The StatefulSet. Nothing in it depends on a Route, a Policy or a key, so those never restart a pod.

use serde_json::{Value, json};
use turnout_model::{ByteSize, StorageSpec, StoreSpec, SwitchSpec};

use super::{
    names::{self, DATA_VOLUME, SWITCH_CONTAINER},
    plugins, without_blanks,
};
use crate::{
    kubernetes::{Kind, ObjectId},
    settings::PodSettings,
};

const DATA_MOUNT: &str = "/data";
/// Beside the plugins' state and the filesystem's `lost+found`.
const DATA_DIR: &str = "/data/switch";
const CREDENTIALS_MOUNT: &str = "/etc/turnout";

/// A new pod would start on the store in the spec, so none is added until those that run are on it too.
pub fn replicas(spec: &SwitchSpec, live: Option<&Value>, store_in_use: Option<&StoreSpec>) -> u64 {
    let present = live.and_then(|live| live["spec"]["replicas"].as_u64()).unwrap_or(0).max(1);
    if store_in_use == Some(&spec.store) { spec.replicas.into() } else { present.min(spec.replicas.into()) }
}

/// With one replica it holds up no drain of a node.
pub fn disruption_budget(switch: &ObjectId) -> Value {
    json!({
        "metadata": {"labels": names::pod_labels(switch)},
        "spec": {"maxUnavailable": 1, "selector": {"matchLabels": names::pod_labels(switch)}},
    })
}

/// `live` is the StatefulSet as it exists, if it does.
pub fn stateful_set(
    switch: &ObjectId,
    spec: &SwitchSpec,
    replicas: u64,
    settings: &PodSettings,
    cluster_domain: &str,
    live: Option<&Value>,
) -> Value {
    // Kubernetes forbids changing the template; a larger size goes to the claim itself.
    let claims = live.map_or_else(
        || json!([claim_template(&spec.storage)]),
        |live| live["spec"]["volumeClaimTemplates"].clone(),
    );
    // Then no volume holds a queue, and one that was kept would bring back a config that is long out of date.
    let is_replicated =
        replicas > 1 || live.is_some_and(|live| live["status"]["replicas"].as_u64() > Some(1));
    let pod = pod_spec(switch, spec, settings, &format!("{}.svc.{cluster_domain}", switch.namespace));
    json!({
        "metadata": {"labels": names::pod_labels(switch)},
        "spec": {
            "replicas": replicas,
            "serviceName": names::part_of(switch, Kind::Service).name,
            "selector": {"matchLabels": names::pod_labels(switch)},
            // The ordered policy would never replace a pod that a broken plugin keeps unready.
            "podManagementPolicy": "Parallel",
            "updateStrategy": {"type": "RollingUpdate"},
            "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": if is_replicated { "Delete" } else { "Retain" }},
            "volumeClaimTemplates": claims,
            "template": {"metadata": pod_metadata(switch, spec), "spec": pod},
        },
    })
}

pub fn storage_size(storage: &StorageSpec) -> ByteSize {
    storage.size.unwrap_or(StorageSpec::DEFAULT_SIZE)
}

fn claim_template(storage: &StorageSpec) -> Value {
    json!({
        "metadata": {"name": DATA_VOLUME},
        "spec": without_blanks(json!({
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": storage.storage_class_name,
            "resources": {"requests": {"storage": storage_size(storage).to_string()}},
        })),
    })
}

fn pod_metadata(switch: &ObjectId, spec: &SwitchSpec) -> Value {
    let mut metadata = json!({"labels": spec.pod_labels, "annotations": spec.pod_annotations});
    metadata["annotations"]["kubectl.kubernetes.io/default-container"] = json!(SWITCH_CONTAINER);
    metadata["labels"]["app.kubernetes.io/name"] = json!("turnout");
    for (label, value) in names::pod_labels(switch).as_object().into_iter().flatten() {
        metadata["labels"][label] = value.clone();
    }
    metadata
}

fn pod_spec(switch: &ObjectId, spec: &SwitchSpec, settings: &PodSettings, service_domain: &str) -> Value {
    let own_image = json!({
        "image": settings.image,
        "imagePullPolicy": settings.image_pull_policy,
        "resources": spec.resources.as_ref().unwrap_or(&settings.resources),
        "securityContext": restricted(true),
    });
    let plugins = plugins::PodParts::new(spec, &own_image);
    let mut volumes = vec![
        json!({"name": "credentials", "secret": {"secretName": names::pod_secret(switch).name}}),
        json!({"name": "tmp", "emptyDir": {}}),
    ];
    volumes.extend(plugins.volumes);
    // The switch comes first: the kubelet pulls and starts containers in order.
    let mut containers = vec![switch_container(own_image, plugins.switch_mounts, service_domain)];
    containers.extend(plugins.containers);
    let pull_secrets = if spec.image_pull_secrets.is_empty() {
        &settings.image_pull_secrets
    } else {
        &spec.image_pull_secrets
    };
    // Also for one replica, so that scaling restarts no pod.
    let spread = ["kubernetes.io/hostname", "topology.kubernetes.io/zone"].map(|domain| {
        json!({
            "topologyKey": domain,
            "maxSkew": 1,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": names::pod_labels(switch)},
        })
    });

    without_blanks(json!({
        "automountServiceAccountToken": false,
        // They would set TURNOUT_* variables after the Services' names.
        "enableServiceLinks": false,
        "securityContext": settings.security_context,
        "imagePullSecrets": pull_secrets,
        "nodeSelector": Some(&spec.scheduling.node_selector).filter(|labels| !labels.is_empty()),
        "affinity": spec.scheduling.affinity,
        "topologySpreadConstraints": spread,
        "tolerations": spec.scheduling.tolerations,
        "priorityClassName": spec.scheduling.priority_class_name,
        "initContainers": plugins.installer.as_slice(),
        "containers": containers,
        "volumes": volumes,
    }))
}

fn switch_container(mut container: Value, plugin_mounts: Vec<Value>, service_domain: &str) -> Value {
    let mut command = vec!["turnout", "serve", "--cluster", CREDENTIALS_MOUNT];
    if !plugin_mounts.is_empty() {
        command.extend(["--plugin-dir", plugins::SOCKETS_DIR]);
    }
    let mut mounts = vec![
        json!({"name": DATA_VOLUME, "mountPath": DATA_MOUNT}),
        json!({"name": "credentials", "mountPath": CREDENTIALS_MOUNT, "readOnly": true}),
        json!({"name": "tmp", "mountPath": "/tmp"}),
    ];
    mounts.extend(plugin_mounts);
    let ports = names::DATA_PORTS.into_iter().chain([names::METRICS_PORT, names::PUSH_PORT]);
    let port = json!(names::METRICS_PORT.0);

    container["name"] = json!(SWITCH_CONTAINER);
    container["command"] = json!(command);
    // A variable, so that commands run with `kubectl exec` find the switch too.
    container["env"] = json!([
        {"name": "TURNOUT_DATA_DIR", "value": DATA_DIR},
        {"name": "TURNOUT_SERVICE_DOMAIN", "value": service_domain},
    ]);
    container["ports"] =
        ports.map(|(name, port)| json!({"name": name, "containerPort": port, "protocol": "TCP"})).collect();
    container["volumeMounts"] = json!(mounts);
    container["startupProbe"] = probe(&port, "/healthz", 1, 600);
    container["readinessProbe"] = probe(&port, "/readyz", 2, 5);
    container["livenessProbe"] = probe(&port, "/healthz", 10, 6);
    container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
    container
}

/// `port` is a name or a number.
pub fn probe(port: &Value, path: &str, period: u32, failures: u32) -> Value {
    let get = json!({"path": path, "port": port});
    json!({"httpGet": get, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures})
}

/// A container's share of the `restricted` Pod Security level.
pub fn restricted(read_only_root: bool) -> Value {
    json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": read_only_root,
        "runAsNonRoot": true,
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(spec: Value, live: Option<&Value>) -> Value {
        let spec = serde_json::from_value(spec).unwrap();
        stateful_set(
            &Kind::Switch.id("shop", "default"),
            &spec,
            1,
            &PodSettings::default(),
            "cluster.local",
            live,
        )
    }

    #[test]
    fn pods_are_added_only_once_the_first_is_on_the_shared_store() {
        let spec = json!({"replicas": 3, "store": {"jetstream": {"urls": ["nats://nats"]}}});
        let spec: SwitchSpec = serde_json::from_value(spec).unwrap();
        let count = |present: u64, in_use: Option<&StoreSpec>| {
            replicas(&spec, Some(&json!({"spec": {"replicas": present}})), in_use)
        };
        assert_eq!([count(1, Some(&StoreSpec::default())), count(2, None), count(5, None)], [1, 2, 3]);
        assert_eq!([replicas(&spec, None, None), count(1, Some(&spec.store))], [1, 3]);
    }

    #[test]
    fn what_the_pod_can_take_live_leaves_the_stateful_set_alone() {
        let first = planned(json!({}), None);
        let mqtt = json!({"name": "mqtt", "mqtt": {"url": "mqtt://broker:1883"}});
        let changed = json!({"ttl": "1h", "storage": {"size": "20Gi"}, "transports": [mqtt], "tls": {"extraNames": ["a"]}});
        assert_eq!(planned(changed, Some(&first)), first);
    }

    #[test]
    fn a_user_s_labels_cannot_move_the_pod_to_another_switch() {
        let set = planned(json!({"podLabels": {"turnout.dev/switch": "west", "team": "a"}}), None);
        let labels = &set["spec"]["template"]["metadata"]["labels"];
        assert_eq!((&labels["turnout.dev/switch"], &labels["team"]), (&json!("default"), &json!("a")));
    }

    #[test]
    fn a_plugin_sees_its_own_socket_and_state_and_nothing_of_the_switch_s() {
        let plugin = |name| json!({"name": name, "plugin": {"image": "i", "command": ["$(run)"], "mounts": [{"path": "/state"}]}});
        let set = planned(json!({"transports": [plugin("a"), plugin("b")]}), None);
        let container = &set["spec"]["template"]["spec"]["containers"][2];
        let mounts = container["volumeMounts"].as_array().unwrap();
        assert_eq!(
            mounts.iter().map(|mount| &mount["name"]).collect::<Vec<_>>(),
            ["supervisor", "socket-b", "data"]
        );
        assert_eq!(mounts[2]["subPath"], "plugins/b/%2Fstate");
        assert_eq!(container["command"].as_array().unwrap().last().unwrap(), "$$(run)");
    }
}
