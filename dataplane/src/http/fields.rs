//! A message's fields as names and values: HTTP headers, and the user properties of MQTT 5.

use std::borrow::Cow;

use axum::http::{HeaderMap, header::CONTENT_TYPE};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use turnout_model::Config;
use turnout_wire::{Delivery, Fault, Message, Priority};

use super::message::{invalid, nanoseconds, positive_duration};

pub const HEADER_PREFIX: &str = "turnout-header-";
pub const TTL: &str = "turnout-ttl";
/// Says that the names and values of all our other fields are percent-encoded.
pub const ESCAPED: (&str, &str) = ("turnout-encoding", "percent");
const KEY: &str = "idempotency-key";
const KIND: &str = "turnout-kind";
const SENDER: &str = "turnout-sender";
const PRIORITY: &str = "turnout-priority";
const HOPS: &str = "turnout-hops";
const CREATED_AT: &str = "turnout-created-at";
const SOURCE: &str = "turnout-source";
const ROUTE: &str = "turnout-route";
const ATTEMPT: &str = "turnout-attempt";

const UNSAFE_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
pub const UNSAFE_IN_VALUES: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

pub type Fields = Vec<(Cow<'static, str>, String)>;

/// Whether a message's own header would be taken for one of our fields, unless it has [`HEADER_PREFIX`].
pub fn is_reserved(name: &str) -> bool {
    name == KEY || name.starts_with("turnout-")
}

/// All but the content type and the message's own headers, which each protocol carries in its own way.
pub fn describe(delivery: &Delivery, config: &Config) -> Fields {
    let Delivery { source, route, attempt, message, .. } = delivery;
    // Rendering has removed the sender, and outside the switch the source would say as much.
    let names_source = config.route(route).is_some_and(|route| route.spec.render.is_none());
    let created_at = message.created_at.and_then(|nanos| Timestamp::from_nanosecond(nanos.into()).ok());
    let fields = [
        (KEY, message.id.map(|id| id.to_string())),
        (HOPS, Some(message.hops.to_string())),
        (KIND, Some(message.kind.to_string())),
        (PRIORITY, (message.priority != Priority::Normal).then(|| message.priority.to_string())),
        (TTL, message.ttl.map(|ttl| format!("{}ms", ttl.as_millis().max(1)))),
        (CREATED_AT, created_at.map(|at| at.to_string())),
        (SENDER, Some(message.sender.to_string())),
        (SOURCE, names_source.then(|| source.to_string())),
        (ROUTE, Some(route.to_string())),
        (ATTEMPT, Some(attempt.to_string())),
    ];
    let given = |(name, value): (&'static str, Option<String>)| {
        Some((name.into(), value.filter(|value| !value.is_empty())?))
    };
    fields.into_iter().filter_map(given).collect()
}

/// Percent-encodes all the fields if the protocol cannot carry one of them as it is.
pub fn escape_unless(fields: &mut Fields, can_carry: impl Fn(&str, &str) -> bool) {
    if fields.iter().all(|(name, value)| can_carry(name, value)) {
        return;
    }
    for (name, value) in fields.iter_mut() {
        *name = utf8_percent_encode(name, UNSAFE_IN_NAMES).to_string().into();
        *value = utf8_percent_encode(value, UNSAFE_IN_VALUES).to_string();
    }
    fields.push((ESCAPED.0.into(), ESCAPED.1.to_owned()));
}

pub fn unescaped(text: &str, is_escaped: bool) -> Cow<'_, str> {
    if is_escaped { percent_decode_str(text).decode_utf8_lossy() } else { text.into() }
}

/// Puts a field into the message. Returns false if it is none of ours.
pub fn read(message: &mut Message, name: &str, value: &str) -> Result<bool, Fault> {
    match name {
        KEY => message.key = value.into(),
        KIND => message.kind = value.into(),
        SENDER => message.sender = value.into(),
        PRIORITY => message.priority = value.parse().map_err(|error| invalid(name, error))?,
        TTL => message.ttl = Some(positive_duration(name, value)?),
        HOPS => message.hops = value.parse().map_err(|_| invalid(name, "it is not from 0 to 255"))?,
        CREATED_AT => {
            let at = value.parse().map_err(|error| invalid(name, error))?;
            message.created_at = Some(nanoseconds(name, at)?);
        }
        SOURCE | ROUTE | ATTEMPT => {}
        _ if let Some(name) = name.strip_prefix(HEADER_PREFIX) => {
            message.headers.push((name.into(), value.into()));
        }
        _ => return Ok(name == ESCAPED.0),
    }
    Ok(true)
}

/// The message that these request headers describe, as yet without its body.
pub fn from_headers(headers: &HeaderMap) -> Result<Message, Fault> {
    let is_escaped = headers.get(ESCAPED.0).is_some_and(|encoding| encoding == ESCAPED.1);
    let mut message = Message::default();
    for (name, value) in headers {
        let name = name.as_str();
        let text = || str::from_utf8(value.as_bytes()).map_err(|_| invalid(name, "it is not UTF-8"));
        if name == CONTENT_TYPE {
            message.content_type = text()?.into();
        } else if is_reserved(name) {
            read(&mut message, &unescaped(name, is_escaped), &unescaped(text()?, is_escaped))?;
        }
    }
    Ok(message)
}
