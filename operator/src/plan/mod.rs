//! Plain functions from resources to the objects that should exist.

pub mod egress;
pub mod keys;
pub mod names;
pub mod network;
pub mod plugins;
pub mod service;
pub mod workload;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Map, Value, json};
use turnout_model::API_VERSION;

use crate::index::Record;

/// Has the garbage collector delete `object` with `owner`.
pub fn owned_by(owner: &Record, mut object: Value) -> Value {
    object["metadata"]["ownerReferences"] = json!([{
        "apiVersion": API_VERSION,
        "kind": owner.id.kind.to_string(),
        "name": owner.id.name,
        "uid": owner.uid,
        "controller": true,
    }]);
    object
}

pub fn secret<'a>(entries: impl IntoIterator<Item = (&'a str, String)>) -> Value {
    let encoded = entries.into_iter().map(|(name, text)| (name.to_owned(), STANDARD.encode(text).into()));
    json!({"data": encoded.collect::<Map<_, _>>()})
}

/// Drops what `None` and empty lists left in an object. Applying them would claim those fields.
fn without_blanks(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty()));
    }
    object
}
