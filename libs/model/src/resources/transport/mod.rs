//! A transport's spec: what all have in common, and a module for each kind.

mod http;
mod link;
mod mqtt;
mod plugin;

pub use http::*;
use k8s_openapi::api::networking::v1::{NetworkPolicyPeer, NetworkPolicyPort};
pub use link::*;
pub use mqtt::*;
pub use plugin::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ByteSize, FarEnd, LABEL_PATTERN, Mistake, is_default};
use crate::{SecretError, Secrets};

/// Advice for what a Switch with several replicas cannot do.
const RUN_IT_ELSEWHERE: &str =
    "put it on a Switch with one replica, and join that to this one with a link transport";

/// Leaves room for a prefix in a container's name, and for a directory in a socket's path.
pub(crate) const MAX_TRANSPORT_NAME: usize = 40;

/// A connection to another system: exactly one of mqtt, http, plugin and link.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": TransportSpec::one_kind_rule(),
        "message": TransportSpec::one_kind_advice()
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
    /// Every kind, by its key. All else that the model and the operator know of one is its [`TransportKind`].
    fn kinds(&self) -> impl Iterator<Item = (&'static str, Option<&dyn TransportKind>)> {
        fn given(spec: &Option<impl TransportKind>) -> Option<&dyn TransportKind> {
            Some(spec.as_ref()?)
        }
        [
            ("mqtt", given(&self.mqtt)),
            ("http", given(&self.http)),
            ("plugin", given(&self.plugin)),
            ("link", given(&self.link)),
        ]
        .into_iter()
    }

    /// With its key. `None` unless exactly one is set.
    pub(crate) fn keyed_kind(&self) -> Option<(&'static str, &dyn TransportKind)> {
        let mut given = self.kinds().filter_map(|(key, kind)| Some((key, kind?)));
        given.next().filter(|_| given.next().is_none())
    }

    pub(crate) fn kind(&self) -> Option<&dyn TransportKind> {
        self.keyed_kind().map(|(_, kind)| kind)
    }

    /// The Secrets whose values it needs. A name may repeat.
    pub(crate) fn secret_names(&self) -> Vec<&str> {
        self.kind().map(TransportKind::secret_names).unwrap_or_default()
    }

    fn one_kind_rule() -> String {
        let tests: Vec<_> = Self::default().kinds().map(|(key, _)| format!("has(self.{key})")).collect();
        format!("[{}].exists_one(x, x)", tests.join(", "))
    }

    pub(crate) fn one_kind_advice() -> String {
        let mut keys: Vec<_> = Self::default().kinds().map(|(key, _)| key).collect();
        let last = keys.pop().unwrap_or_default();
        format!("set exactly one of {} and {last}", keys.join(", "))
    }
}

/// What differs between the kinds of transport, short of running them.
pub(crate) trait TransportKind {
    /// A mistake's place starts after the kind's key, as `.url` does.
    fn check(&self, replicas: u32) -> Result<(), Mistake>;

    /// Whether a Route may have this endpoint on this side.
    fn check_endpoint(&self, _endpoint: &str, _side: Side, _replicas: u32) -> Result<(), String> {
        Ok(())
    }

    fn secret_names(&self) -> Vec<&str>;

    /// What is missing from those Secrets, or unusable.
    fn secret_errors(&self, secrets: &Secrets) -> Vec<SecretError>;

    /// `None` if the spec cannot say.
    fn far_ends(&self) -> Option<Vec<FarEnd>>;

    /// Whether what is sent to this endpoint is under TLS whenever it leaves the machine.
    fn is_encrypted(&self, endpoint: &str) -> bool;

    /// Whether a source with a wildcard brings in endpoints that no Route names in full.
    fn follows_wildcards(&self) -> bool {
        true
    }

    /// For a transport that has no `class`, and no name that implies one.
    fn default_class(&self) -> Option<TransportClass> {
        None
    }

    /// For all of a message's attachments together.
    fn max_attachment_bytes(&self) -> usize {
        usize::MAX
    }
}

/// Where an address stands in a Route.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Source,
    Destination,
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
