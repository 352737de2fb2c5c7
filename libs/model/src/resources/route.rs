use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use turnout_wire::Priority;

use super::{
    AddressSpec, LABEL_PATTERN, MAX_EXPRESSION_BYTES, Span, default_switch, is_default,
    values::{ANY_PROTOCOL, ENDPOINT_OR_WILDCARD, EXACT_ENDPOINT, address_schema, priority_schema},
};

/// The most sources or destinations of one Route, and the most endpoints of one SwitchSecret.
pub(crate) const MAX_ADDRESSES: usize = 256;

/// Carries each message from one of its sources to all of its destinations, except the source itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RouteSpec {
    /// The Switch of this namespace that carries the Route.
    #[serde(default = "default_switch")]
    #[schemars(length(max = 63), pattern(LABEL_PATTERN))]
    pub switch: String,
    /// Where messages come from: "app:shop", or {protocol: app, endpoint: shop}. A trailing * matches any
    /// rest, and stands alone ("app:*") or after a slash ("app:shop/*").
    #[schemars(length(min = 1, max = MAX_ADDRESSES))]
    #[schemars(extend("items" = address_schema(ANY_PROTOCOL, ENDPOINT_OR_WILDCARD)))]
    pub sources: Vec<AddressSpec>,
    /// Where they go: "app:NAME", "service:NAME:PORT/PATH", "edri:SECRET", or "TRANSPORT:ENDPOINT".
    #[schemars(length(min = 1, max = MAX_ADDRESSES))]
    #[schemars(extend("items" = address_schema(ANY_PROTOCOL, EXACT_ENDPOINT)))]
    pub destinations: Vec<AddressSpec>,
    /// A CEL condition, such as `kind == "order" && size < 65536`. Only messages that meet it are carried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = MAX_EXPRESSION_BYTES))]
    pub when: Option<String>,
    /// Overrides the message's own priority.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "priority_schema")]
    pub priority: Option<Priority>,
    /// How long a delivery may wait, such as 6h. Defaults to the Switch's ttl.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Span>,
    /// How often, and how soon, a failed delivery is tried again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retry: RetrySpec,
    /// If true, nothing overtakes a delivery that is being retried.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ordered: bool,
    /// The most deliveries that may wait on this Route. Defaults to the Switch's limits.perRoute.queueMax.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub queue_max: Option<u64>,
    /// Treats bodies as text: tags them, truncates them to fit, and notes removed attachments. Without
    /// this block a body is never changed.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub render: Option<RenderSpec>,
}

/// `render:` with nothing after it may mean either "with the defaults" or "not at all".
fn present<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<RenderSpec>, D::Error> {
    let render = Option::deserialize(deserializer)?;
    render.map(Some).ok_or_else(|| serde::de::Error::custom("write {} for the defaults, or remove the key"))
}

impl RouteSpec {
    pub fn new(sources: Vec<AddressSpec>, destinations: Vec<AddressSpec>) -> Self {
        Self {
            switch: default_switch(),
            sources,
            destinations,
            when: None,
            priority: None,
            ttl: None,
            retry: RetrySpec::default(),
            ordered: false,
            queue_max: None,
            render: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct RetrySpec {
    /// After this many failed attempts the delivery is a dead letter.
    #[schemars(range(min = 1))]
    pub max_attempts: u32,
    /// The wait after the first failed attempt, after the second, and so on. The last one repeats.
    #[schemars(length(min = 1, max = 32))]
    pub backoff: Vec<Span>,
}

impl Default for RetrySpec {
    fn default() -> Self {
        Self { max_attempts: 8, backoff: [5, 30, 120, 600, 3600].map(Span::seconds).into() }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct RenderSpec {
    /// With alias, the first line is a pseudonym of the sender, in brackets.
    pub tag: Tag,
    /// Longer text is cut to this many characters, the last of them an ellipsis. 0 is no limit.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "self == 0 || self >= 16", "message": "must be at least 16, or 0 for no limit"}
    ]))]
    pub max_chars: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Tag {
    #[default]
    Alias,
    None,
}
