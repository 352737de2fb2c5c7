use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ByteSize, LABEL_PATTERN, MAX_EXPRESSION_BYTES, NAME_PATTERN, Span, default_switch, is_default};

/// Restricts the deliveries that it matches, as each is sent. Of several Policies, the tightest rule wins.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PolicySpec {
    /// The Switch of this namespace that enforces the Policy.
    #[serde(default = "default_switch")]
    #[schemars(length(max = 63), pattern(LABEL_PATTERN))]
    pub switch: String,
    /// Which deliveries the rules apply to. Every selector given must match; with none, all deliveries do.
    #[serde(rename = "match", default, skip_serializing_if = "is_default")]
    pub selector: PolicyMatch,
    /// What happens to them.
    pub rules: PolicyRules,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct PolicyMatch {
    /// Names of Routes. "@edri" is the traffic among the EDRI routers of one SwitchSecret.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 256), inner(length(max = 253), pattern(format!("^@edri$|{NAME_PATTERN}"))))]
    pub routes: Vec<String>,
    /// Protocols of the source: app, edri, or a transport's name.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 256), inner(length(max = 63), pattern(LABEL_PATTERN)))]
    pub source_protocol: Vec<String>,
    /// Protocols of the destination: app, edri, service, or a transport's name.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 256), inner(length(max = 63), pattern(LABEL_PATTERN)))]
    pub destination_protocol: Vec<String>,
    /// A CEL condition, with the same variables as a Route's.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = MAX_EXPRESSION_BYTES))]
    pub when: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct PolicyRules {
    /// If true, the delivery is a dead letter, POLICY_DENIED.
    #[serde(skip_serializing_if = "is_default")]
    pub deny: bool,
    /// A message of one of these kinds is a dead letter, POLICY_DENIED.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 256))]
    pub drop_kinds: Vec<String>,
    /// The largest body, in bytes. A Route with render truncates a larger one; on any other it is a dead
    /// letter, PAYLOAD_TOO_LARGE.
    #[serde(skip_serializing_if = "is_default")]
    pub max_payload: Option<ByteSize>,
    /// With reject, attachments are removed and the body is still sent.
    #[serde(skip_serializing_if = "is_default")]
    pub attachments: AttachmentRule,
    /// Each attachment larger than this is removed.
    #[serde(skip_serializing_if = "is_default")]
    pub max_attachment_bytes: Option<ByteSize>,
    /// Shortens the time that the delivery may wait, such as 5m.
    #[serde(skip_serializing_if = "is_default")]
    pub ttl: Option<Span>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum AttachmentRule {
    #[default]
    Allow,
    Reject,
}
