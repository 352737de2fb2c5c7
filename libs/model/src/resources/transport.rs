use std::{borrow::Cow, collections::BTreeMap};

use k8s_openapi::api::{
    core::v1::{ResourceRequirements, SecurityContext},
    networking::v1::{NetworkPolicyPeer, NetworkPolicyPort},
};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::{Map, Value};

use super::{ByteSize, LABEL_PATTERN, NAME_PATTERN, Span, is_default, values::inline_schema};

/// How many links a message may cross, unless a link or a SwitchSecret says otherwise.
pub const DEFAULT_MAX_HOPS: u8 = 4;
/// Leaves room for a prefix in a container's name, and for a directory in a socket's path.
pub const MAX_TRANSPORT_NAME: usize = 40;

/// A connection to another system: exactly one of mqtt, http, plugin and link.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "[has(self.mqtt), has(self.http), has(self.plugin), has(self.link)].exists_one(x, x)",
        "message": "set exactly one of mqtt, http, plugin and link"
    },
    {
        "rule": "!(self.name in ['app', 'edri', 'service'])",
        "message": "app, edri and service are built in: choose another name"
    }
]))]
pub struct TransportSpec {
    /// The protocol in this transport's addresses.
    #[schemars(length(max = MAX_TRANSPORT_NAME), pattern(LABEL_PATTERN))]
    pub name: String,
    /// The kind of network behind it, which caps bodies and may bar images and video. A transport named
    /// meshtastic, meshcore or lxmf defaults to its network's class.
    #[serde(default, skip_serializing_if = "is_default")]
    pub class: Option<TransportClass>,
    /// Overrides the class's cap on a body. At least 64.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_payload_bytes: Option<ByteSize>,
    /// Overrides whether the class carries image/ attachments.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_images: Option<bool>,
    /// Overrides whether the class carries video/ attachments.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_video: Option<bool>,
    /// Limits how fast messages are sent on it. Emergency messages are exempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub budget: Option<BudgetSpec>,
    /// With content, a message that has no id or timestamp is a duplicate if its content was seen before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dedup: Dedup,
    /// Where the NetworkPolicy lets it connect. By default: the pods of an in-cluster Service, the port of
    /// another host, or any port for a plugin.
    #[serde(default, skip_serializing_if = "is_default")]
    pub egress: Option<EgressSpec>,
    /// A client of an MQTT broker. Endpoints are topics.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mqtt: Option<MqttSpec>,
    /// Webhook targets. Destination only.
    #[serde(default, skip_serializing_if = "is_default")]
    pub http: Option<HttpSpec>,
    /// A RelayFabric plugin.
    #[serde(default, skip_serializing_if = "is_default")]
    pub plugin: Option<PluginSpec>,
    /// Another switch. NAME:X here is app:X there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub link: Option<LinkSpec>,
}

impl TransportSpec {
    /// The Secrets whose values it needs. A name may repeat.
    pub fn secret_names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        names.extend(self.mqtt.iter().filter_map(|mqtt| mqtt.secret_name.as_deref()));
        let endpoints = self.http.iter().flat_map(|http| http.endpoints.values());
        names.extend(endpoints.filter_map(|endpoint| endpoint.secret_name.as_deref()));
        names.extend(self.plugin.iter().flat_map(PluginSpec::secret_references).map(|(name, _)| name));
        names.extend(self.link.iter().map(|link| link.secret_name.as_str()));
        names
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TransportClass {
    TerrestrialInternet,
    LocalNetwork,
    Bluetooth,
    Reticulum,
    SatelliteInternet,
    Meshtastic,
    MeshCore,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BudgetSpec {
    /// The most sends in any minute, retries included.
    #[schemars(range(min = 1))]
    pub messages_per_minute: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Dedup {
    #[default]
    Id,
    Content,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct EgressSpec {
    /// The pods and address blocks that it may reach. Left out, they keep their default.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub peers: Option<Vec<NetworkPolicyPeer>>,
    /// The ports that it may reach. Left out, they keep their default.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub ports: Option<Vec<NetworkPolicyPort>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct MqttSpec {
    /// mqtt://HOST:1883, or mqtts://HOST:8883 for TLS. Credentials go in the Secret.
    #[schemars(length(max = 1024), pattern("^mqtts?://[^@/ ]+/?$"))]
    pub url: String,
    /// The protocol version: 5 or 3.1.1.
    #[serde(default)]
    pub version: MqttVersion,
    /// The broker keeps a session under this id. Defaults to one that is stable for this switch.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = 256))]
    pub client_id: Option<String>,
    /// A Secret with any of username, password, ca.crt, and tls.crt with tls.key.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub secret_name: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub enum MqttVersion {
    #[serde(rename = "3.1.1")]
    V311,
    #[default]
    #[serde(rename = "5")]
    V5,
}

impl<'de> Deserialize<'de> for MqttVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            version if version == 5 || version == "5" => Ok(Self::V5),
            version if version == "3.1.1" => Ok(Self::V311),
            other => Err(D::Error::custom(format!("{other} is not 5 or 3.1.1"))),
        }
    }
}

inline_schema!(MqttVersion, {
    "x-kubernetes-int-or-string": true,
    "minimum": 5,
    "maximum": 5,
    "pattern": r"^(5|3\.1\.1)$",
});

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HttpSpec {
    /// The targets, by the name that follows the colon in an address.
    #[schemars(extend("minProperties" = 1, "maxProperties" = 256))]
    pub endpoints: BTreeMap<String, HttpEndpointSpec>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HttpEndpointSpec {
    /// Where messages are posted. Redirects are not followed. Credentials go in the Secret.
    #[schemars(length(max = 2048), pattern("^https?://[^@/?# ]+([/?][^ ]*)?$"))]
    pub url: String,
    /// A request that takes longer is a failed attempt.
    #[serde(default = "http_timeout")]
    pub timeout: Span,
    /// The most requests in flight.
    #[serde(default = "http_concurrency")]
    #[schemars(range(min = 1, max = 1024))]
    pub concurrency: u32,
    /// A Secret with any of signingKey (Standard Webhooks), authorization (that header's value) and ca.crt.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub secret_name: Option<String>,
}

pub(super) fn http_timeout() -> Span {
    Span::seconds(30)
}

pub(super) fn http_concurrency() -> u32 {
    16
}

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
    #[schemars(range(min = 1, max = 1024))]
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

impl PluginSpec {
    /// The Secret and entry of each `${secret:NAME/KEY}` in `config`.
    pub fn secret_references(&self) -> Vec<(&str, &str)> {
        let mut references = Vec::new();
        let mut values: Vec<_> = self.config.values().collect();
        while let Some(value) = values.pop() {
            match value {
                Value::String(text) => references.extend(secret_reference(text)),
                Value::Array(items) => values.extend(items),
                Value::Object(entries) => values.extend(entries.values()),
                _ => {}
            }
        }
        references
    }
}

pub(crate) fn secret_reference(text: &str) -> Option<(&str, &str)> {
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LinkSpec {
    /// The far switch's link port, as HOST:PORT.
    #[schemars(length(max = 260), pattern("^[^/@ ]+:[0-9]{1,5}$"))]
    pub address: String,
    /// A Secret with the keys and ca.crt of one of the far switch's SwitchSecrets.
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub secret_name: String,
    /// The name to expect in the far switch's certificate. Defaults to the host of the address.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = 253))]
    pub server_name: Option<String>,
    /// Refuses a message from the far side that has crossed more links than this.
    #[serde(default = "default_max_hops")]
    #[schemars(range(min = 1))]
    pub max_hops: u8,
    /// Whether messages from the far side may have emergency priority; if not, they become high.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_emergency: bool,
}

fn default_max_hops() -> u8 {
    DEFAULT_MAX_HOPS
}
