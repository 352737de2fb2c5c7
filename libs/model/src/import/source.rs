//! RelayFabric's config file, as its daemon reads it.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::Value;

use crate::{AddressSpec, AttachmentRule, Tag, TransportClass, resources::place_of};

/// The config, and the place of each key that means nothing to the daemon.
pub(super) struct Source {
    pub config: Config,
    pub unknown_keys: Vec<String>,
}

impl<'de> Deserialize<'de> for Source {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut unknown_keys = Vec::new();
        let config = serde_ignored::deserialize(deserializer, |path| {
            unknown_keys.push(place_of("", &path).trim_start_matches('.').to_owned());
        })?;
        Ok(Self { config, unknown_keys })
    }
}

/// A block with nothing in it, as when all its keys are commented out.
fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(block: D) -> Result<T, D::Error> {
    Option::deserialize(block).map(Option::unwrap_or_default)
}

/// A key that is there, but whose value is not carried over.
type Present = Option<Value>;

#[derive(Deserialize)]
pub(super) struct Config {
    pub node: Node,
    #[serde(default)]
    pub plugins: BTreeMap<String, Plugin>,
    #[serde(default)]
    pub routes: Vec<Route>,
    #[serde(default)]
    pub policies: Vec<Policy>,
    #[serde(default)]
    pub transports: BTreeMap<String, Transport>,
    #[serde(default)]
    pub transport_budgets: BTreeMap<String, Budget>,
    #[serde(default, deserialize_with = "or_default")]
    pub limits: Limits,
    pub ttl_default_secs: Option<u64>,
    pub dedup_ttl_secs: Option<u64>,
    pub hop_limit: Option<u8>,
    pub max_attachment_bytes: Option<u64>,
    pub public_services: Present,
    pub federation: Present,
    pub discovery: Present,
    pub privacy: Option<Privacy>,
}

#[derive(Deserialize)]
pub(super) struct Node {
    pub name: String,
    pub data_dir: Option<String>,
    #[serde(default)]
    pub public: bool,
}

#[derive(Deserialize)]
pub(super) struct Privacy {
    pub minimum_security: Option<String>,
    #[serde(flatten)]
    _rest: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
pub(super) struct Plugin {
    pub enabled: bool,
    pub command: Option<String>,
    #[serde(default)]
    pub config: Value,
    pub peer_uid: Option<u32>,
}

#[derive(Deserialize)]
pub(super) struct Route {
    pub name: String,
    pub sources: Vec<AddressSpec>,
    pub destinations: Vec<AddressSpec>,
    #[serde(default, deserialize_with = "or_default")]
    pub render: Render,
    pub security_mode: Option<String>,
    pub allow_gateway_decryption: Present,
    pub identity_mode: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Render {
    pub tag: Tag,
    pub max_chars: u32,
}

#[derive(Deserialize)]
pub(super) struct Policy {
    pub name: String,
    #[serde(rename = "match", deserialize_with = "or_default")]
    pub selector: Match,
    #[serde(deserialize_with = "or_default")]
    pub rules: Rules,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Match {
    pub destination_protocol: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Rules {
    pub deny: bool,
    pub drop_kinds: Vec<String>,
    pub max_payload: Option<u64>,
    pub attachments: Option<AttachmentRule>,
    pub max_attachment_bytes: Option<u64>,
}

#[derive(Deserialize)]
pub(super) struct Transport {
    pub class: TransportClass,
    pub max_payload_bytes: Option<u64>,
    pub allow_images: Option<bool>,
    pub allow_video: Option<bool>,
    pub compress: Present,
    pub batch_telemetry: Present,
}

#[derive(Deserialize)]
pub(super) struct Budget {
    pub messages_per_minute: u32,
}

/// 0 is no limit.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Limits {
    #[serde(deserialize_with = "or_default")]
    pub per_sender: SenderLimits,
    #[serde(deserialize_with = "or_default")]
    pub per_route: RouteLimits,
    #[serde(deserialize_with = "or_default")]
    pub global: GlobalLimits,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct SenderLimits {
    pub messages_per_minute: u32,
    pub bytes_per_hour: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct RouteLimits {
    pub queue_max: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct GlobalLimits {
    pub queue_max: u64,
    pub cas_max_bytes: u64,
}
