//! CloudEvents 1.0 over HTTP: binary, structured and batched on the way in, and binary on the way out.
//!
//! An event is a message whose body is the event's data, and whose `ce-NAME` headers are its attributes.

use std::fmt;

use axum::http::HeaderMap;
use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use percent_encoding::{percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, value::RawValue};
use turnout_wire::{Bytes, Fault, Message, Text};

use super::{error::bad_request, fields::UNSAFE_IN_VALUES};

const PREFIX: &str = "ce-";
const SPEC_VERSION: &str = "ce-specversion";
const REQUIRED: [&str; 4] = [SPEC_VERSION, "ce-id", "ce-source", "ce-type"];
/// The attributes that become headers, the content type, and both spellings of the data.
const MAX_MEMBERS: usize = Message::MAX_HEADERS + 3;

type Header = (Text, Text);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Binary,
    Structured,
    Batch,
}

impl Mode {
    /// `None` if the request holds no CloudEvent.
    pub fn of(headers: &HeaderMap, content_type: &str) -> Option<Self> {
        let is = |wanted: &str| media_type(content_type).eq_ignore_ascii_case(wanted);
        if is("application/cloudevents+json") {
            Some(Self::Structured)
        } else if is("application/cloudevents-batch+json") {
            Some(Self::Batch)
        } else {
            headers.contains_key(SPEC_VERSION).then_some(Self::Binary)
        }
    }
}

fn media_type(content_type: &str) -> &str {
    content_type.split(';').next().unwrap_or_default().trim()
}

fn wrong(cause: impl fmt::Display) -> Fault {
    bad_request(format!("not a CloudEvents 1.0 event: {cause}"))
}

fn is_attribute(header: &str) -> bool {
    header.strip_prefix(PREFIX).is_some_and(|name| {
        !name.is_empty() && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
    })
}

fn add_attribute(message: &mut Message, name: &str, value: &str) -> Result<(), Fault> {
    let header = format!("{PREFIX}{name}");
    if !is_attribute(&header) {
        return Err(wrong(format_args!(
            "the attribute name {name:.40?} is not lower-case letters and digits"
        )));
    }
    if message.header(&header).is_some() {
        return Err(wrong(format_args!("the attribute {name:.40} is given twice")));
    }
    message.headers.push((header.into(), value.into()));
    Ok(())
}

/// Checks the attributes, and takes the duplicate key, the kind and the time from them.
fn completed(mut message: Message) -> Result<Message, Fault> {
    let [version, id, source, kind] = REQUIRED.map(|header| {
        let value = message.header(header).filter(|value| !value.is_empty()).cloned();
        value.ok_or_else(|| wrong(format_args!("it has no {}", header.trim_start_matches(PREFIX))))
    });
    let (version, id, source, kind) = (version?, id?, source?, kind?);
    if version != "1.0" {
        return Err(wrong(format_args!("its specversion is {:.20?}", &*version)));
    }
    // With no space left in the source, two different pairs never give one key.
    message.key = format!("{} {id}", utf8_percent_encode(&source, UNSAFE_IN_VALUES)).into();
    if message.kind.is_empty() {
        message.kind = kind;
    }
    if let Some(time) = message.header("ce-time") {
        let time: Timestamp = time.parse().map_err(|_| wrong("its time is not an RFC 3339 timestamp"))?;
        message.created_at = time.as_nanosecond().try_into().ok();
    }
    Ok(message)
}

/// `message` has the request's body, and what its other headers said.
pub fn from_binary(mut message: Message, headers: &HeaderMap) -> Result<Message, Fault> {
    for (header, value) in headers {
        let Some(name) = header.as_str().strip_prefix(PREFIX) else { continue };
        let text = str::from_utf8(value.as_bytes()).ok().map(unquoted);
        let text = text.as_deref().and_then(|text| percent_decode_str(text).decode_utf8().ok());
        let text = text.ok_or_else(|| wrong(format_args!("{:.40} is not UTF-8", header.as_str())))?;
        add_attribute(&mut message, name, &text)?;
    }
    completed(message)
}

/// Older senders write a value as an HTTP quoted string.
fn unquoted(value: &str) -> String {
    let Some(inner) = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) else {
        return value.to_owned();
    };
    let mut letters = inner.chars();
    std::iter::from_fn(|| letters.next().and_then(|c| if c == '\\' { letters.next() } else { Some(c) }))
        .collect()
}

/// An event in the JSON format. Its data stays as it was written.
pub struct JsonEvent(Vec<(String, Box<RawValue>)>);

impl<'de> Deserialize<'de> for JsonEvent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = JsonEvent;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a CloudEvent")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<JsonEvent, A::Error> {
                super::message::entries_up_to(MAX_MEMBERS, "attributes", map).map(JsonEvent)
            }
        }

        deserializer.deserialize_map(Visitor)
    }
}

impl JsonEvent {
    /// `request` is what the request's headers said, which holds for every event in it.
    pub fn into_message(self, request: &Message) -> Result<Message, Fault> {
        let mut message = Message { content_type: Text::default(), ..request.clone() };
        let (mut data, mut binary) = (None, None);
        for (name, value) in self.0 {
            match name.as_str() {
                "data" => data = Some(value),
                _ if value.get() == "null" => {}
                "data_base64" => binary = Some(text_of(&name, &value)?),
                "datacontenttype" => message.content_type = text_of(&name, &value)?.into(),
                _ => add_attribute(&mut message, &name, &text_of(&name, &value)?)?,
            }
        }
        message.body = match (data, binary) {
            (Some(data), Some(_)) if data.get() != "null" => {
                return Err(wrong("it has both data and data_base64"));
            }
            (_, Some(binary)) => STANDARD
                .decode(binary)
                .map_err(|error| wrong(format_args!("in data_base64, {error}")))?
                .into(),
            (Some(data), None) => body_of(data, &message.content_type)?,
            (None, None) => Bytes::new(),
        };
        completed(message)
    }
}

/// An attribute's canonical string, which is all that the binary mode can carry.
fn text_of(name: &str, json: &RawValue) -> Result<String, Fault> {
    let is_scalar = !json.get().starts_with(['{', '[']);
    match is_scalar.then(|| serde_json::from_str(json.get())) {
        Some(Ok(Value::String(text))) => Ok(text),
        Some(Ok(_)) => Ok(json.get().to_owned()),
        _ => Err(wrong(format_args!("{name:.40?} is not a string, a number or a boolean"))),
    }
}

/// Data that is not JSON travels in a JSON string.
fn body_of(data: Box<RawValue>, content_type: &str) -> Result<Bytes, Fault> {
    let media_type = media_type(content_type).to_ascii_lowercase();
    let is_json = media_type.is_empty() || media_type.ends_with("/json") || media_type.ends_with("+json");
    Ok(match data.get() {
        "null" if !is_json => Bytes::new(),
        json if !is_json && json.starts_with('"') => text_of("data", &data)?.into(),
        _ => String::from(Box::<str>::from(data)).into(),
    })
}

/// The headers of the binary mode, and the message's other headers. A plain message has only the latter.
pub fn to_binary(message: &Message) -> (Vec<(&str, String)>, Vec<&Header>) {
    let is_event = REQUIRED.iter().all(|header| message.header(header).is_some());
    let (attributes, others): (Vec<_>, _) =
        message.headers.iter().partition(|(name, _)| is_event && is_attribute(name));
    let attributes = attributes
        .into_iter()
        .map(|(name, value)| (&**name, utf8_percent_encode(value, UNSAFE_IN_VALUES).to_string()));
    (attributes.collect(), others)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn structured(members: &str) -> Result<Message, Fault> {
        let json = format!(r#"{{"specversion": "1.0", "type": "t", {members}}}"#);
        serde_json::from_str::<JsonEvent>(&json).map_err(bad_request)?.into_message(&Message::default())
    }

    fn event(members: &str) -> Result<Message, Fault> {
        structured(&format!(r#""source": "/s", "id": "1", {members}"#))
    }

    #[test]
    fn data_becomes_the_body_without_being_rewritten() {
        for (members, body) in [
            (
                r#""data": {"b": 1.10,  "a": 12345678901234567890123}"#,
                &br#"{"b": 1.10,  "a": 12345678901234567890123}"#[..],
            ),
            (r#""data": "a\nb", "datacontenttype": "Application/Geo+JSON; v=1""#, br#""a\nb""#),
            (r#""data": "a\nb", "datacontenttype": "text/plain""#, b"a\nb"),
            (r#""data": null, "data_base64": "AP8=""#, b"\0\xff"),
            (r#""subject": null"#, b""),
        ] {
            assert_eq!(event(members).unwrap().body, body, "{members}");
        }
    }

    #[test]
    fn what_is_not_an_event_is_refused_with_its_cause() {
        let many: Vec<_> = (0..MAX_MEMBERS).map(|n| format!(r#""x{n}": 1"#)).collect();
        for (refused, cause) in [
            (structured(r#""source": "/s""#), "it has no id"),
            (structured(r#""source": "", "id": "1""#), "it has no source"),
            (event(r#""id": "2""#), "id is given twice"),
            (event(r#""time": "noon""#), "RFC 3339"),
            (event(r#""Bad Name": "x""#), "lower-case"),
            (event(r#""nested": {}"#), "not a string"),
            (event(r#""data": 1, "data_base64": "AA==""#), "both"),
            (event(r#""data_base64": "!""#), "data_base64"),
            (event(&many.join(",")), "attributes"),
        ] {
            let message = refused.unwrap_err().message;
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn different_sources_and_ids_never_share_a_key() {
        let key = |source, id| structured(&format!(r#""source": "{source}", "id": "{id}""#)).unwrap().key;
        assert_ne!(key("a b", "c"), key("a", "b c"));
        assert_ne!(key("a b", "c"), key("a%20b", "c"));
    }

    #[test]
    fn binary_values_are_unquoted_decoded_and_encoded_again() {
        let mut headers = HeaderMap::new();
        for (name, value) in REQUIRED.into_iter().zip(["1.0", r#""a \"b\"""#, "/%E2%82%AC", "100%"]) {
            headers.insert(name, value.parse().unwrap());
        }
        let message = from_binary(Message::default(), &headers).unwrap();
        assert_eq!(REQUIRED.map(|name| &**message.header(name).unwrap()), ["1.0", "a \"b\"", "/€", "100%"]);
        let values: Vec<_> = to_binary(&message).0.into_iter().map(|(_, value)| value).collect();
        assert_eq!(values, ["1.0", "a%20%22b%22", "/%E2%82%AC", "100%25"]);

        headers.insert("ce-subject", "%C0%A0".parse().unwrap());
        assert!(from_binary(Message::default(), &headers).unwrap_err().message.contains("not UTF-8"));
    }
}
