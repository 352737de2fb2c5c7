use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ByteSize, EgressSpec, FarEnd, NAME_PATTERN, is_default};

pub(crate) const MAX_REPLICAS: u32 = 32;
pub(crate) const MAX_NATS_URLS: usize = 16;
pub(crate) const MAX_STREAM_NAME: usize = 160;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct StoreSpec {
    /// Keeps the queue in a NATS JetStream cluster, 2.10 or later, which all replicas share.
    #[serde(skip_serializing_if = "is_default")]
    pub jetstream: Option<JetStreamSpec>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct JetStreamSpec {
    /// nats://HOST:4222, or tls://HOST:4222, for each server or for a name that leads to all of them.
    #[schemars(length(min = 1, max = MAX_NATS_URLS), inner(length(max = 1024), pattern("^(nats|tls)://[^@/ ]+/?$")))]
    pub urls: Vec<String>,
    /// A Secret with username and password, token, nkey or creds; and any of ca.crt, and tls.crt with tls.key.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub secret_name: Option<String>,
    /// How many NATS servers keep the queue. A write needs more than half of them.
    #[serde(default = "JetStreamSpec::default_replication")]
    #[schemars(range(min = 1, max = 5))]
    pub replication: u8,
    /// The stream, which Turnout makes. Defaults to turnout_NAMESPACE_NAME, or turnout_NAME outside Kubernetes.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = MAX_STREAM_NAME), pattern("^[-_A-Za-z0-9]+$"))]
    pub stream: Option<String>,
    /// What the stream reserves on each of its servers, at least 1Gi. The backlog may fill a third of it.
    #[serde(default = "JetStreamSpec::default_size")]
    pub size: ByteSize,
    /// Where the NetworkPolicy lets the switch connect. By default: the pods of an in-cluster Service, or
    /// the port of another host.
    #[serde(default, skip_serializing_if = "is_default")]
    pub egress: Option<EgressSpec>,
}

impl JetStreamSpec {
    fn default_replication() -> u8 {
        3
    }

    fn default_size() -> ByteSize {
        ByteSize::mebibytes(4 * 1024)
    }

    pub(super) fn servers(&self) -> Vec<FarEnd> {
        self.urls.iter().filter_map(|url| FarEnd::of(url, Some(4222))).collect()
    }

    /// `names` tell the Switch from all others that may use the same NATS account.
    pub fn default_stream(names: &[&str]) -> String {
        format!("turnout_{}", names.join("_").replace('.', "_"))
    }
}
