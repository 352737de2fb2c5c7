//! From a pod to the patch that gives it a sidecar, or the reason why it cannot have one.

use serde_json::{Value, json};
use turnout_model::{KEYS_ENTRY, SwitchSecretSpec};

use crate::{
    kubernetes::Kind,
    plan::{
        names::{self, CLIENT_LABEL, DATA_PORTS, METRICS_PORT},
        workload::{probe, restricted},
    },
    settings::PodSettings,
};

/// Of the container, and of the volume with its key.
const NAME: &str = "turnout-sidecar";
const OUTBOX_ANNOTATION: &str = "turnout.dev/outbox";
const EDRI_VERSION_ANNOTATION: &str = "turnout.dev/edri-version";
const GIVE_UP_ANNOTATION: &str = "turnout.dev/give-up-after";
const CREDENTIALS_MOUNT: &str = "/etc/turnout";
const OUTBOX_MOUNT: &str = "/var/lib/turnout";
/// Beside whatever else the volume holds.
const OUTBOX_DIR: &str = "/var/lib/turnout/turnout-outbox";
const IMAGE_USER: u32 = 65532;
/// Of the pod's grace period, for closing the outbox.
const SECONDS_TO_CLOSE: u64 = 5;

/// The SwitchSecret that a pod names. It is of the pod's own namespace.
pub struct Identity<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub spec: &'a SwitchSecretSpec,
    /// Its Switch's.
    pub edri_version: u8,
}

#[derive(Debug, Default)]
pub struct Injection {
    /// The operations of a JSON Patch.
    pub patch: Vec<Value>,
    pub warnings: Vec<String>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn annotation<'a>(pod: &'a Value, name: &str) -> Option<&'a str> {
    pod["metadata"]["annotations"][name].as_str()
}

/// A pod that has a sidecar already, such as a copy of a running one, gets the current one in its place.
pub fn inject(pod: &Value, identity: &Identity, settings: &PodSettings) -> Result<Injection, String> {
    let spec = &pod["spec"];
    check(spec)?;
    let outbox = annotation(pod, OUTBOX_ANNOTATION).map(|name| check_outbox(spec, name)).transpose()?;
    // First, so that the pod's own init containers can use it, and so that it stops last.
    let with_ours = |list: &str, ours| {
        [ours].into_iter().chain(items(&spec[list]).filter(|item| item["name"] != NAME).cloned()).collect()
    };
    let mut pull_secrets: Vec<_> = items(&spec["imagePullSecrets"]).cloned().collect();
    for secret in settings.image_pull_secrets.iter().map(|secret| json!(secret)) {
        pull_secrets.extend((!pull_secrets.contains(&secret)).then_some(secret));
    }
    let wanted: [(_, Vec<Value>); 3] = [
        ("initContainers", with_ours("initContainers", container(pod, identity, outbox, settings)?)),
        ("volumes", with_ours("volumes", credentials(identity))),
        ("imagePullSecrets", pull_secrets),
    ];
    let add = |path: String, value: Value| json!({"op": "add", "path": path, "value": value});
    let changed = wanted.into_iter().filter(|(list, wanted)| !items(&spec[list]).eq(wanted));
    let mut patch: Vec<_> =
        changed.map(|(list, wanted)| add(format!("/spec/{list}"), wanted.into())).collect();
    if pod["metadata"]["labels"][CLIENT_LABEL].is_null() {
        patch
            .push(add(format!("/metadata/labels/{}", CLIENT_LABEL.replace('/', "~1")), identity.name.into()));
    }
    Ok(Injection { patch, warnings: warnings(spec, outbox) })
}

fn check(spec: &Value) -> Result<(), String> {
    if spec["hostNetwork"] == true {
        return Err(
            "the sidecar asks for no credentials on loopback, and with hostNetwork that is the whole node's"
                .into(),
        );
    }
    let theirs =
        items(&spec["containers"]).chain(items(&spec["initContainers"]).filter(|each| each["name"] != NAME));
    for container in theirs {
        let name = &container["name"];
        if name == NAME {
            return Err(format!("the container name {NAME} is the sidecar's: choose another"));
        }
        if items(&container["volumeMounts"]).any(|mount| mount["name"] == NAME) {
            return Err(format!(
                "container {name} mounts the volume {NAME}, which holds the key for the sidecar alone"
            ));
        }
        let mut tcp = items(&container["ports"])
            .filter(|port| port["protocol"].as_str().is_none_or(|kind| kind == "TCP"));
        let is_ours = |port: &&Value| {
            DATA_PORTS.iter().chain([&METRICS_PORT]).any(|(_, ours)| port["containerPort"] == *ours)
        };
        if let Some(port) = tcp.find(is_ours) {
            return Err(format!(
                "container {name} uses port {}, which the sidecar listens on",
                port["containerPort"]
            ));
        }
    }
    Ok(())
}

fn check_outbox<'a>(spec: &Value, name: &'a str) -> Result<&'a str, String> {
    let wrong =
        |why: &str| Err(format!("the annotation {OUTBOX_ANNOTATION} names the volume {name:?}, {why}"));
    let Some(volume) = items(&spec["volumes"]).find(|volume| volume["name"] == name) else {
        return wrong("which the pod does not have");
    };
    let is_given = |kind: &str| volume[kind].is_object();
    if ["emptyDir", "ephemeral", "csi"].into_iter().any(is_given) {
        wrong(
            "which dies with the pod, and acknowledged messages would die with it: use a persistentVolumeClaim",
        )
    } else if !["persistentVolumeClaim", "hostPath"].into_iter().any(is_given) {
        wrong("which cannot hold a queue: use a persistentVolumeClaim")
    } else if volume["persistentVolumeClaim"]["readOnly"] == true {
        wrong("which is read-only")
    } else {
        Ok(name)
    }
}

fn warnings(spec: &Value, outbox: Option<&str>) -> Vec<String> {
    let all = [
        (
            outbox.is_some() && spec["securityContext"]["fsGroup"].is_null(),
            "without securityContext.fsGroup, the sidecar may be unable to write to its outbox",
        ),
        (
            spec["shareProcessNamespace"] == true || spec["hostPID"] == true,
            "with a shared process namespace, other containers may be able to read the sidecar's key",
        ),
    ];
    all.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.to_owned()).collect()
}

/// A volume can name only Secrets of the pod's own namespace.
fn credentials(Identity { name, spec, .. }: &Identity) -> Value {
    let file = |secret: &str, entry: &str, path| json!({"secret": {"name": secret, "items": [{"key": entry, "path": path}]}});
    let (keys, generated) = (spec.key_source(name), SwitchSecretSpec::generated_secret_name(name));
    json!({"name": NAME, "projected": {"sources": [file(&keys.name, &keys.key, KEYS_ENTRY), file(&generated, "ca.crt", "ca.crt")]}})
}

fn command(pod: &Value, identity: &Identity) -> Result<Vec<String>, String> {
    let edri_version = match annotation(pod, EDRI_VERSION_ANNOTATION) {
        None => identity.edri_version.to_string(),
        Some(version @ ("1" | "2")) => version.to_owned(),
        Some(other) => {
            return Err(format!("the annotation {EDRI_VERSION_ANNOTATION} is 1 or 2, not {other:?}"));
        }
    };
    let patience = annotation(pod, GIVE_UP_ANNOTATION).unwrap_or("60s").parse::<turnout_model::Span>();
    let patience = patience.map_err(|why| format!("the annotation {GIVE_UP_ANNOTATION}: {why}"))?;
    let grace = pod["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(30);
    let [http, link, edri, edri_other] = DATA_PORTS.map(|(_, port)| port);
    let host = names::host(&Kind::Switch.id(identity.namespace, &identity.spec.switch));
    Ok(vec![
        "turnout".into(),
        "sidecar".into(),
        format!("--server={host}:{link}"),
        format!("--key-file={CREDENTIALS_MOUNT}/{KEYS_ENTRY}"),
        format!("--ca-file={CREDENTIALS_MOUNT}/ca.crt"),
        format!("--give-up-after={}ms", patience.0.as_millis()),
        format!("--drain-time={}s", grace.saturating_sub(SECONDS_TO_CLOSE).max(grace / 2)),
        format!("--edri-version={edri_version}"),
        // Given, since a Service called turnout-http would set TURNOUT_HTTP_PORT.
        format!("--http-port={http}"),
        format!("--link-port={link}"),
        format!("--edri-port={edri}"),
        format!("--edri-other-port={edri_other}"),
        format!("--status-port={}", METRICS_PORT.1),
        "--expose-status".into(),
    ])
}

fn container(
    pod: &Value,
    identity: &Identity,
    outbox: Option<&str>,
    settings: &PodSettings,
) -> Result<Value, String> {
    let port = json!(METRICS_PORT.1);
    let mut mounts = vec![json!({"name": NAME, "mountPath": CREDENTIALS_MOUNT, "readOnly": true})];
    mounts.extend(outbox.map(|volume| json!({"name": volume, "mountPath": OUTBOX_MOUNT})));
    // No readiness probe: a restart of the switch must not take the application out of its Services.
    let mut container = json!({
        "name": NAME,
        "image": settings.image,
        "imagePullPolicy": settings.image_pull_policy,
        "restartPolicy": "Always",
        "command": command(pod, identity)?,
        "ports": [{"name": "turnout-metrics", "containerPort": METRICS_PORT.1, "protocol": "TCP"}],
        "resources": settings.resources,
        "securityContext": restricted(true),
        "volumeMounts": mounts,
        "startupProbe": probe(&port, "/readyz", 1, 600),
        "livenessProbe": probe(&port, "/healthz", 10, 6),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    if outbox.is_some() {
        // The second is for commands run with `kubectl exec`.
        container["env"] = ["TURNOUT_OUTBOX", "TURNOUT_DATA_DIR"]
            .map(|name| json!({"name": name, "value": OUTBOX_DIR}))
            .into();
    }
    if pod["spec"]["securityContext"]["runAsUser"] == 0 {
        container["securityContext"]["runAsUser"] = IMAGE_USER.into();
    }
    Ok(container)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(annotations: Value, mut spec: Value) -> Value {
        if spec["containers"].is_null() {
            spec["containers"] = json!([{"name": "app"}]);
        }
        json!({"metadata": {"labels": {names::SIDECAR_LABEL: "shop"}, "annotations": annotations}, "spec": spec})
    }

    fn injection(pod: &Value, spec: Value) -> Result<Injection, String> {
        let spec = serde_json::from_value(spec).unwrap();
        inject(
            pod,
            &Identity { namespace: "store", name: "shop", spec: &spec, edri_version: 2 },
            &PodSettings::default(),
        )
    }

    fn injected(mut pod: Value, spec: Value) -> Value {
        for operation in injection(&pod, spec).unwrap().patch {
            let (parent, key) = operation["path"].as_str().unwrap().rsplit_once('/').unwrap();
            pod.pointer_mut(parent).unwrap()[key.replace("~1", "/")] = operation["value"].clone();
        }
        pod
    }

    #[test]
    fn the_sidecar_comes_first_and_a_second_pass_changes_nothing() {
        let once = injected(pod(json!({}), json!({"initContainers": [{"name": "migrate"}]})), json!({}));
        let names: Vec<_> = items(&once["spec"]["initContainers"]).map(|each| &each["name"]).collect();
        assert_eq!(names, [NAME, "migrate"]);
        assert_eq!(once["metadata"]["labels"][CLIENT_LABEL], "shop");
        assert!(injection(&once, json!({})).unwrap().patch.is_empty());
    }

    #[test]
    fn a_copied_pod_gets_the_switch_and_the_key_of_today() {
        let spec = json!({"switch": "west", "existingSecret": {"name": "mine", "key": "lines"}});
        let again = injected(injected(pod(json!({}), json!({})), json!({})), spec);
        let [containers, volumes] =
            ["initContainers", "volumes"].map(|list| again["spec"][list].as_array().unwrap());
        assert_eq!((containers.len(), volumes.len()), (1, 1));
        assert_eq!(containers[0]["command"][2], "--server=turnout-west.store.svc:8900");
        let keys = json!({"name": "mine", "items": [{"key": "lines", "path": "keys"}]});
        assert_eq!(volumes[0]["projected"]["sources"][0]["secret"], keys);
    }

    #[test]
    fn each_denial_names_its_cause() {
        let outbox = || json!({OUTBOX_ANNOTATION: "box"});
        let volume = |kind: &str, source| json!({"volumes": [{"name": "box", kind: source}]});
        let app = |field: &str, item| json!({"containers": [{"name": "app", field: [item]}]});
        for (annotations, spec, cause) in [
            (outbox(), json!({}), "does not have"),
            (outbox(), volume("emptyDir", json!({})), "dies with the pod"),
            (outbox(), volume("ephemeral", json!({})), "dies with the pod"),
            (outbox(), volume("configMap", json!({})), "cannot hold a queue"),
            (outbox(), volume("persistentVolumeClaim", json!({"readOnly": true})), "read-only"),
            (json!({EDRI_VERSION_ANNOTATION: "3"}), json!({}), "is 1 or 2"),
            (json!({GIVE_UP_ANNOTATION: "$(SOON)"}), json!({}), GIVE_UP_ANNOTATION),
            (json!({}), json!({"hostNetwork": true}), "hostNetwork"),
            (json!({}), app("ports", json!({"containerPort": 8880})), "port 8880"),
            (json!({}), app("volumeMounts", json!({"name": NAME})), "for the sidecar alone"),
        ] {
            let denial = injection(&pod(annotations, spec), json!({})).unwrap_err();
            assert!(denial.contains(cause), "{denial}");
        }
    }
}
