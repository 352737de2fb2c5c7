use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AddressSpec, DEFAULT_MAX_HOPS, LABEL_PATTERN, MAX_ADDRESSES, NAME_PATTERN, Span, default_switch,
    is_default,
    values::{ENDPOINT_OR_WILDCARD, address_schema},
};

/// The entry of a SwitchSecret's Secret that holds its keys, one on each line.
pub const KEYS_ENTRY: &str = "keys";

/// One identity: its key, the addresses it may act as, and the pods that may connect with it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct SwitchSecretSpec {
    /// The Switch of this namespace that accepts the key.
    #[schemars(length(max = 63), pattern(LABEL_PATTERN))]
    pub switch: String,
    /// The app: addresses that it may publish and receive as. A trailing * matches any rest. Defaults to
    /// "app:NAME" and "app:NAME/*".
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = MAX_ADDRESSES))]
    #[schemars(extend("items" = address_schema(crate::APP, ENDPOINT_OR_WILDCARD)))]
    pub endpoints: Option<Vec<AddressSpec>>,
    /// Who may reach the switch's data ports. Defaults to the pods labelled turnout.dev/client=NAME. An
    /// empty list admits only injected sidecars.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub clients: Option<Vec<NetworkPolicyPeer>>,
    /// Takes the keys from a Secret of yours. By default the operator generates one.
    #[serde(skip_serializing_if = "is_default")]
    pub existing_secret: Option<ExistingSecret>,
    /// When a generated key is replaced. By default, only on request.
    #[serde(skip_serializing_if = "is_default")]
    pub rotation: RotationSpec,
    /// Whether its messages may have emergency priority; if not, they become high. By default an
    /// application's may, and those that another switch passes on may not.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_emergency: Option<bool>,
    /// When the peer is another switch: refuses a message that has crossed more links than this.
    #[schemars(range(min = 1))]
    pub max_hops: u8,
}

impl Default for SwitchSecretSpec {
    fn default() -> Self {
        Self {
            switch: default_switch(),
            endpoints: None,
            clients: None,
            existing_secret: None,
            rotation: RotationSpec::default(),
            allow_emergency: None,
            max_hops: DEFAULT_MAX_HOPS,
        }
    }
}

impl SwitchSecretSpec {
    /// The Secret that the operator keeps for the SwitchSecret called `name`.
    pub fn generated_secret_name(name: &str) -> String {
        format!("{name}-turnout")
    }

    /// The Secret, and the entry in it, where the SwitchSecret called `name` has its keys.
    pub fn key_source(&self, name: &str) -> ExistingSecret {
        let generated = || ExistingSecret { name: Self::generated_secret_name(name), key: keys_entry() };
        self.existing_secret.clone().unwrap_or_else(generated)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ExistingSecret {
    /// A Secret of this namespace.
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub name: String,
    /// Its entry that holds the keys: one on each line, of at least 32 bytes. Clients use the first.
    #[serde(default = "keys_entry")]
    #[schemars(length(min = 1, max = 253))]
    pub key: String,
}

fn keys_entry() -> String {
    KEYS_ENTRY.to_owned()
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct RotationSpec {
    /// Replaces the key this often, such as 720h.
    #[serde(skip_serializing_if = "is_default")]
    pub every: Option<Span>,
    /// The old key is retired once nothing has used it for this long.
    pub overlap: Span,
}

impl Default for RotationSpec {
    fn default() -> Self {
        Self { every: None, overlap: Span::hours(24) }
    }
}
