//! A message as JSON.

use std::{fmt::Display, time::Duration};

use base64::{Engine, display::Base64Display, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use turnout_wire::{Attachment, Bytes, Fault, Message, Priority, Text};
use utoipa::{IntoParams, ToSchema};

use super::{body::at_most, error::bad_request};

/// A message's own fields. The same shape is published in a batch, and received.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct JsonMessage {
    #[serde(skip_serializing_if = "str::is_empty")]
    #[schema(value_type = String)]
    key: Text,
    #[schema(value_type = String)]
    kind: Text,
    priority: Priority,
    #[schema(value_type = String)]
    content_type: Text,
    #[serde(skip_serializing_if = "str::is_empty")]
    #[schema(value_type = String)]
    sender: Text,
    /// Only when publishing.
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<String>,
    hops: u8,
    #[serde(skip_serializing_if = "Option::is_none")]
    created_at: Option<Timestamp>,
    #[serde(
        skip_serializing_if = "Vec::is_empty",
        serialize_with = "write_headers",
        deserialize_with = "read_headers"
    )]
    #[schema(value_type = HashMap<String, String>, default = json!({}))]
    headers: Vec<(Text, Text)>,
    #[serde(
        skip_serializing_if = "Vec::is_empty",
        deserialize_with = "at_most::<{ Message::MAX_ATTACHMENTS }, _, _>"
    )]
    attachments: Vec<JsonAttachment>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<Base64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct JsonAttachment {
    #[schema(value_type = String)]
    filename: Text,
    #[schema(value_type = String)]
    mime: Text,
    data_base64: Base64,
}

#[derive(ToSchema)]
#[schema(value_type = String, format = Byte)]
struct Base64(Bytes);

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&Base64Display::new(&self.0, &STANDARD))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let decoded = STANDARD.decode(String::deserialize(deserializer)?);
        decoded
            .map(|bytes| Self(bytes.into()))
            .map_err(|error| de::Error::custom(format!("invalid base64: {error}")))
    }
}

fn write_headers<S: Serializer>(headers: &[(Text, Text)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(headers.iter().map(|(name, value)| (name, value)))
}

fn read_headers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(Text, Text)>, D::Error> {
    struct Visitor;

    impl<'de> de::Visitor<'de> for Visitor {
        type Value = Vec<(Text, Text)>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an object of strings")
        }

        fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
            entries_up_to(Message::MAX_HEADERS, "headers", map)
        }
    }

    deserializer.deserialize_map(Visitor)
}

/// An object's entries, in order. It gives up as soon as there are more than `limit`.
pub fn entries_up_to<'de, A: de::MapAccess<'de>, K: Deserialize<'de>, V: Deserialize<'de>>(
    limit: usize,
    what: &str,
    mut map: A,
) -> Result<Vec<(K, V)>, A::Error> {
    let entries = std::iter::from_fn(|| map.next_entry().transpose());
    match entries.take(limit + 1).collect::<Result<Vec<_>, _>>()? {
        entries if entries.len() <= limit => Ok(entries),
        _ => Err(de::Error::custom(format!("there are over {limit} {what}"))),
    }
}

impl From<Message> for JsonMessage {
    fn from(message: Message) -> Self {
        let Message { key, kind, sender, content_type, priority, hops, headers, .. } = message;
        let body = str::from_utf8(&message.body).ok().map(str::to_owned);
        let attachments = message.attachments.into_iter().map(|Attachment { filename, mime, data }| {
            JsonAttachment { filename, mime, data_base64: Base64(data) }
        });
        Self {
            key,
            kind,
            priority,
            content_type,
            sender,
            ttl: None,
            hops,
            created_at: message.created_at.and_then(|nanos| Timestamp::from_nanosecond(nanos.into()).ok()),
            headers,
            attachments: attachments.collect(),
            body_base64: body.is_none().then_some(Base64(message.body)),
            body,
        }
    }
}

impl TryFrom<JsonMessage> for Message {
    type Error = Fault;

    fn try_from(json: JsonMessage) -> Result<Self, Fault> {
        let JsonMessage { key, kind, sender, content_type, priority, hops, headers, .. } = json;
        let attachments =
            json.attachments.into_iter().map(|JsonAttachment { filename, mime, data_base64 }| Attachment {
                filename,
                mime,
                data: data_base64.0,
            });
        Ok(Self {
            id: None,
            key,
            kind,
            sender,
            content_type,
            priority,
            ttl: json.ttl.map(|ttl| positive_duration("ttl", &ttl)).transpose()?,
            hops,
            created_at: json.created_at.map(|at| nanoseconds("createdAt", at)).transpose()?,
            headers,
            attachments: attachments.collect(),
            body: match (json.body, json.body_base64) {
                (Some(_), Some(_)) => return Err(bad_request("a message has both body and bodyBase64")),
                (text, binary) => text.map(Bytes::from).or(binary.map(|binary| binary.0)).unwrap_or_default(),
            },
        })
    }
}

pub fn invalid(name: &str, cause: impl Display) -> Fault {
    bad_request(format!("{name} is invalid: {cause}"))
}

pub fn duration(name: &str, text: &str) -> Result<Duration, Fault> {
    humantime::parse_duration(text)
        .map_err(|_| invalid(name, format!("{text:?} is not a duration such as 30s or 6h")))
}

pub fn positive_duration(name: &str, text: &str) -> Result<Duration, Fault> {
    Some(duration(name, text)?)
        .filter(|duration| duration.as_millis() > 0)
        .ok_or_else(|| invalid(name, "it is under 1ms"))
}

pub fn nanoseconds(name: &str, at: Timestamp) -> Result<i64, Fault> {
    at.as_nanosecond().try_into().map_err(|_| invalid(name, "the year is not between 1678 and 2261"))
}

/// What [`super::fields::from_headers`] reads.
#[derive(IntoParams)]
#[into_params(parameter_in = Header, rename_all = "kebab-case")]
#[expect(dead_code, reason = "it only describes the headers for OpenAPI")]
pub struct Headers {
    /// A second message with this key from the same address is a duplicate.
    idempotency_key: Option<String>,
    /// What Routes and Policies see as `kind`.
    turnout_kind: Option<String>,
    turnout_priority: Option<Priority>,
    /// A limit below the Route's, such as `10m`.
    turnout_ttl: Option<String>,
    /// The person or device behind the address.
    turnout_sender: Option<String>,
    /// How many switches the message has already left.
    turnout_hops: Option<u8>,
    /// When the message was made.
    turnout_created_at: Option<Timestamp>,
}
