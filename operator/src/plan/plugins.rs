//! Plugins as containers of the switch pod, each under our own binary as its supervisor.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use turnout_model::{MountSpec, PluginSpec, SwitchSpec};

use super::{
    names::{DATA_VOLUME, PLUGIN_CONTAINER_PREFIX},
    without_blanks,
    workload::restricted,
};

pub const SOCKETS_DIR: &str = "/run/turnout/plugins";
const SUPERVISOR_DIR: &str = "/run/turnout/bin";
const SUPERVISOR_VOLUME: &str = "supervisor";

/// The plugins that run in the pod, with their transports' names.
pub fn with_image(spec: &SwitchSpec) -> impl Iterator<Item = (&str, &PluginSpec)> {
    all(spec).filter(|(_, plugin)| plugin.image.is_some())
}

pub fn without_image(spec: &SwitchSpec) -> impl Iterator<Item = &str> {
    all(spec).filter(|(_, plugin)| plugin.image.is_none()).map(|(name, _)| name)
}

pub fn mounted_secrets(spec: &SwitchSpec) -> impl Iterator<Item = &str> {
    all(spec).flat_map(|(_, plugin)| &plugin.mounts).filter_map(|mount| mount.secret_name.as_deref())
}

pub fn unmount(spec: &mut SwitchSpec, secrets: &BTreeSet<String>) {
    for plugin in spec.transports.iter_mut().filter_map(|transport| transport.plugin.as_mut()) {
        plugin.mounts.retain(|mount| mount.secret_name.as_ref().is_none_or(|name| !secrets.contains(name)));
    }
}

fn all(spec: &SwitchSpec) -> impl Iterator<Item = (&str, &PluginSpec)> {
    spec.transports.iter().filter_map(|transport| Some((transport.name.as_str(), transport.plugin.as_ref()?)))
}

#[derive(Default)]
pub struct PodParts {
    pub installer: Option<Value>,
    pub containers: Vec<Value>,
    pub volumes: Vec<Value>,
    pub switch_mounts: Vec<Value>,
}

impl PodParts {
    /// `own_image` is a container of Turnout's image, yet without name or command.
    pub fn new(spec: &SwitchSpec, own_image: &Value) -> Self {
        let mut parts = Self::default();
        for (name, plugin) in with_image(spec) {
            parts.add(name, plugin);
        }
        if !parts.containers.is_empty() {
            let mut installer = own_image.clone();
            installer["name"] = json!("install-supervisor");
            installer["command"] = json!(["turnout", "plugin-install", SUPERVISOR_DIR]);
            installer["volumeMounts"] = json!([{"name": SUPERVISOR_VOLUME, "mountPath": SUPERVISOR_DIR}]);
            parts.installer = Some(installer);
            parts.volumes.push(json!({"name": SUPERVISOR_VOLUME, "emptyDir": {}}));
        }
        parts
    }

    fn add(&mut self, name: &str, plugin: &PluginSpec) {
        let (socket_volume, socket_dir) = (format!("socket-{name}"), format!("{SOCKETS_DIR}/{name}"));
        let socket_mount = json!({"name": socket_volume, "mountPath": socket_dir});
        // In memory, because the plugin's config passes through it with its secrets filled in.
        self.volumes
            .push(json!({"name": socket_volume, "emptyDir": {"medium": "Memory", "sizeLimit": "4Mi"}}));
        self.switch_mounts.push(socket_mount.clone());

        let mut mounts = vec![
            json!({"name": SUPERVISOR_VOLUME, "mountPath": SUPERVISOR_DIR, "readOnly": true}),
            socket_mount,
        ];
        for (number, mount) in plugin.mounts.iter().enumerate() {
            let mut mounted = json!({"mountPath": mount.path, "readOnly": mount.read_only});
            if let Some(mut volume) = source(mount) {
                volume["name"] = json!(format!("mount-{number}-{name}"));
                mounted["name"] = volume["name"].clone();
                self.volumes.push(volume);
            } else {
                // Named after the path, so that reordering the mounts does not swap their state.
                let directory = mount.path.replace('%', "%25").replace('/', "%2F");
                mounted["name"] = json!(DATA_VOLUME);
                mounted["subPath"] = json!(format!("plugins/{name}/{directory}"));
            }
            mounts.push(mounted);
        }

        let (supervisor, socket) = (format!("{SUPERVISOR_DIR}/turnout"), format!("{socket_dir}/plugin.sock"));
        let run = [&supervisor, "plugin-run", "--name", name, "--socket", &socket, "--"];
        let command = run.into_iter().chain(plugin.command.iter().map(String::as_str));
        let env = plugin.env.iter().map(|(name, value)| {
            without_blanks(
                json!({"name": name, "value": Some(literal(value)).filter(|value| !value.is_empty())}),
            )
        });
        self.containers.push(without_blanks(json!({
            "name": format!("{PLUGIN_CONTAINER_PREFIX}{name}"),
            "image": plugin.image,
            "command": command.map(literal).collect::<Vec<_>>(),
            "env": env.collect::<Vec<_>>(),
            "resources": plugin.resources,
            "securityContext": plugin.security_context.as_ref().map_or_else(|| restricted(false), |own| json!(own)),
            "volumeMounts": mounts,
            "terminationMessagePolicy": "FallbackToLogsOnError",
        })));
    }
}

/// ConfigMaps and Secrets are optional, since a missing volume would keep the whole pod from starting.
fn source(mount: &MountSpec) -> Option<Value> {
    let claim = mount.claim_name.iter().map(|name| json!({"persistentVolumeClaim": {"claimName": name}}));
    claim
        .chain(
            mount.config_map_name.iter().map(|name| json!({"configMap": {"name": name, "optional": true}})),
        )
        .chain(mount.secret_name.iter().map(|name| json!({"secret": {"secretName": name, "optional": true}})))
        .chain(mount.host_path.iter().map(|path| json!({"hostPath": {"path": path}})))
        .next()
}

/// Kubernetes would expand `$(NAME)`; outside it, the same spec passes that on as written.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_withheld_secret_is_no_volume_of_the_pod_and_the_other_mounts_stay() {
        let mounts = json!([{"path": "/a", "secretName": "withheld"}, {"path": "/b", "secretName": "mine"}, {"path": "/c"}]);
        let plugin = json!({"image": "radio", "command": ["run"], "mounts": mounts});
        let mut spec =
            serde_json::from_value(json!({"transports": [{"name": "radio", "plugin": plugin}]})).unwrap();
        assert_eq!(mounted_secrets(&spec).collect::<Vec<_>>(), ["withheld", "mine"]);
        unmount(&mut spec, &BTreeSet::from(["withheld".to_owned()]));
        let parts = PodParts::new(&spec, &json!({}));
        let pod = json!([parts.volumes, parts.containers]).to_string();
        assert!(!pod.contains("withheld") && pod.contains("mine") && pod.contains(r#""/c""#), "{pod}");
    }
}
