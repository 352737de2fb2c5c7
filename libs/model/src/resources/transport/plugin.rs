use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ResourceRequirements, SecurityContext};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{RUN_IT_ELSEWHERE, TransportClass, TransportKind};
use crate::{
    FarEnd, Secret, SecretError, Secrets, Span,
    resources::{
        MAX_CONCURRENCY, is_default,
        mistake::{Mistake, check_range, require},
    },
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.image) || has(self.command)", "message": "a plugin with an image needs a command"}
]))]
pub struct PluginSpec {
    /// The image that holds the plugin. Needed in a cluster, and unused outside one.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = 1024))]
    pub image: Option<String>,
    /// The program and its arguments, run without a shell. With none, the switch only listens for it.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = 256))]
    pub command: Vec<String>,
    /// Given to the plugin as JSON. A string that is exactly ${secret:NAME/KEY} stands for that entry of
    /// a Secret.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(schema_with = "any_object")]
    pub config: Map<String, Value>,
    /// Further environment variables.
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// State, files and devices for its container.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 16))]
    pub mounts: Vec<MountSpec>,
    /// The one user id that may connect to its socket. Defaults to the runAsUser of its container, or
    /// else the switch's own.
    #[serde(skip_serializing_if = "is_default")]
    pub peer_uid: Option<u32>,
    /// Pings the plugin, and drops it if it stays silent. Plugins built on SDK 0.4.0 cannot take this.
    #[serde(skip_serializing_if = "is_default")]
    pub ping: bool,
    /// A send that is not answered in this time, from when the one before it was, is a failed attempt.
    pub timeout: Span,
    /// The most sends that await an answer.
    #[schemars(range(min = 1, max = MAX_CONCURRENCY))]
    pub concurrency: u32,
    /// CPU, memory and devices for its container.
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Option<ResourceRequirements>,
    /// Replaces the restricted security context of its container, as a device may need.
    #[serde(skip_serializing_if = "is_default")]
    pub security_context: Option<SecurityContext>,
}

impl Default for PluginSpec {
    fn default() -> Self {
        Self {
            image: None,
            command: Vec::new(),
            config: Map::new(),
            env: BTreeMap::new(),
            mounts: Vec::new(),
            peer_uid: None,
            ping: false,
            timeout: Span::seconds(60),
            concurrency: 8,
            resources: None,
            security_context: None,
        }
    }
}

/// With none of claimName, configMapName, secretName and hostPath, it is a directory for the plugin's own
/// state, kept on the switch's volume.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.claimName), has(self.configMapName), has(self.secretName), has(self.hostPath)]\
             .filter(x, x).size() <= 1",
    "message": "set at most one of claimName, configMapName, secretName and hostPath"
}]))]
pub struct MountSpec {
    /// Where it appears in the container.
    #[schemars(length(max = 1024), pattern("^/"))]
    pub path: String,
    /// A PersistentVolumeClaim.
    #[serde(default, skip_serializing_if = "is_default")]
    pub claim_name: Option<String>,
    /// A ConfigMap.
    #[serde(default, skip_serializing_if = "is_default")]
    pub config_map_name: Option<String>,
    /// A Secret.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secret_name: Option<String>,
    /// A device of the node, such as /dev/ttyACM0. The namespace's Pod Security level must allow it.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 1024), pattern("^/dev/"))]
    pub host_path: Option<String>,
    /// If true, the plugin cannot write to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
}

impl PluginSpec {
    /// `config` with the Secrets' values in it, so not for logs.
    pub fn config_with(&self, secrets: &Secrets) -> Result<Value, SecretError> {
        let mut config = Value::Object(self.config.clone());
        for text in strings_in(&mut config) {
            let Some((name, entry)) = secret_reference(text) else { continue };
            let secret = Secret::find(secrets, Some(name))?;
            let value = secret.text(entry)?.filter(|value| !value.is_empty());
            *text =
                value.ok_or_else(|| secret.wrong(format_args!("there is no text under {entry:?}")))?.into();
        }
        Ok(config)
    }
}

impl TransportKind for PluginSpec {
    fn check(&self, replicas: u32) -> Result<(), Mistake> {
        let why = format_args!(
            "a plugin has to run once, and this Switch has several replicas: {RUN_IT_ELSEWHERE}"
        );
        require(replicas == 1, "", why)?;
        require(self.image.is_none() || !self.command.is_empty(), ".command", "an image needs one")?;
        check_range(".concurrency", self.concurrency, 1..=MAX_CONCURRENCY)?;
        let is_sound = |text: &&mut String| !text.contains("${secret:") || secret_reference(text).is_some();
        let are_sound = strings_in(&mut Value::Object(self.config.clone())).iter().all(is_sound);
        require(are_sound, ".config", "a Secret's value is a whole string: ${secret:NAME/KEY}")?;
        for (index, mount) in self.mounts.iter().enumerate() {
            let place = format!(".mounts[{index}]");
            let sources = [&mount.claim_name, &mount.config_map_name, &mount.secret_name, &mount.host_path];
            let rule = "set at most one of claimName, configMapName, secretName and hostPath";
            require(sources.into_iter().flatten().count() <= 1, &place, rule)?;
            require(mount.path.starts_with('/'), format_args!("{place}.path"), "must start with /")?;
            let is_device = |path: &String| path.starts_with("/dev/") && !path.contains("..");
            let place = format_args!("{place}.hostPath");
            require(mount.host_path.as_ref().is_none_or(is_device), place, "must be a device under /dev/")?;
        }
        Ok(())
    }

    fn secret_names(&self) -> Vec<&str> {
        let (mut names, mut values) = (Vec::new(), Vec::from_iter(self.config.values()));
        while let Some(value) = values.pop() {
            match value {
                Value::String(text) => names.extend(secret_reference(text).map(|(name, _)| name)),
                Value::Array(items) => values.extend(items),
                Value::Object(entries) => values.extend(entries.values()),
                _ => {}
            }
        }
        names
    }

    fn secret_errors(&self, secrets: &Secrets) -> Vec<SecretError> {
        Vec::from_iter(self.config_with(secrets).err())
    }

    fn far_ends(&self) -> Option<Vec<FarEnd>> {
        None
    }

    fn is_encrypted(&self, _endpoint: &str) -> bool {
        false
    }

    fn default_class(&self) -> Option<TransportClass> {
        Some(TransportClass::TerrestrialInternet)
    }

    /// A plugin's frame holds 16 MiB, and needs some room for the rest of the message.
    fn max_attachment_bytes(&self) -> usize {
        (16 << 20) - (64 << 10)
    }
}

fn secret_reference(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix("${secret:")?.strip_suffix('}')?.split_once('/')
}

/// Every string value in `value`, at any depth.
pub(crate) fn strings_in(value: &mut Value) -> Vec<&mut String> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter_mut().flat_map(strings_in).collect(),
        Value::Object(entries) => entries.values_mut().flat_map(strings_in).collect(),
        _ => Vec::new(),
    }
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true })
}
