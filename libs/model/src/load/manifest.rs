//! One YAML document as a Kubernetes object.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    API_VERSION, Kind, PolicySpec, RouteSpec, SecretBytes, SecretData, SwitchSecretSpec, SwitchSpec,
    resources::{Mistake, decode},
};

pub(super) struct Manifest {
    pub name: String,
    pub namespace: Option<String>,
    pub generation: i64,
    pub content: Content,
}

pub(super) enum Content {
    Switch(Box<SwitchSpec>),
    Route(RouteSpec),
    Policy(PolicySpec),
    SwitchSecret(SwitchSecretSpec),
    Secret(SecretData),
}

impl Manifest {
    pub fn kind(&self) -> &'static str {
        match self.content {
            Content::Switch(_) => Kind::Switch.as_str(),
            Content::Route(_) => Kind::Route.as_str(),
            Content::Policy(_) => Kind::Policy.as_str(),
            Content::SwitchSecret(_) => Kind::SwitchSecret.as_str(),
            Content::Secret(_) => "Secret",
        }
    }

    /// The Switch that it belongs to. A Secret belongs to none.
    pub fn switch(&self) -> Option<&str> {
        match &self.content {
            Content::Switch(_) => Some(&self.name),
            Content::Route(spec) => Some(&spec.switch),
            Content::Policy(spec) => Some(&spec.switch),
            Content::SwitchSecret(spec) => Some(&spec.switch),
            Content::Secret(_) => None,
        }
    }
}

pub(super) enum Document {
    Manifest(Box<Manifest>),
    List(Vec<Value>),
    /// An object of this kind, such as a Deployment.
    Foreign(String),
}

pub(super) fn read(mut document: Value) -> Result<Document, Mistake> {
    prune_nulls(&mut document);
    let Value::Object(mut fields) = document else {
        return Err(Mistake::new("kind", "the document is not a mapping with apiVersion and kind"));
    };
    if fields.contains_key("node") && !fields.contains_key("kind") {
        return Err(Mistake::new("kind", "missing; convert a RelayFabric config with `turnout import`"));
    }
    let api_version = take_text(&mut fields, "apiVersion")?;
    let kind = take_text(&mut fields, "kind")?;
    if kind.ends_with("List") {
        return match fields.remove("items") {
            Some(Value::Array(items)) => Ok(Document::List(items)),
            _ => Err(Mistake::new("items", "a List needs its items")),
        };
    }

    // A near miss is an error, since to skip a Policy would let more through.
    let ours = Kind::ALL.into_iter().find(|ours| ours.as_str().eq_ignore_ascii_case(&kind));
    let (wanted_kind, wanted_version) = match ours {
        Some(ours) => (ours.as_str(), API_VERSION),
        None if kind.eq_ignore_ascii_case("Secret") => ("Secret", "v1"),
        None if api_version.to_lowercase().contains("turnout") => {
            return Err(Mistake::new(
                "kind",
                format!("{kind:?} is not Switch, Route, Policy or SwitchSecret"),
            ));
        }
        None => return Ok(Document::Foreign(kind)),
    };
    if kind != wanted_kind {
        return Err(Mistake::new("kind", format!("write {wanted_kind}, not {kind:?}")));
    }
    if api_version != wanted_version {
        return Err(Mistake::new(
            "apiVersion",
            format!("a {kind} has {wanted_version}, not {api_version:?}"),
        ));
    }

    let known: &[_] = match ours {
        Some(_) => &["metadata", "spec", "status"],
        None => &["metadata", "data", "stringData", "type", "immutable"],
    };
    if let Some(unknown) = fields.keys().find(|key| !known.contains(&key.as_str())) {
        return Err(Mistake::new(unknown, format!("unknown field, expected one of {}", known.join(", "))));
    }
    let mut take = |key| fields.remove(key).unwrap_or_default();
    let metadata: ObjectMeta = decode("metadata", take("metadata"))?;
    Ok(Document::Manifest(Box::new(Manifest {
        name: metadata.name.ok_or_else(|| Mistake::new("metadata.name", "missing"))?,
        namespace: metadata.namespace.filter(|namespace| !namespace.is_empty()),
        generation: metadata.generation.unwrap_or(1).max(1),
        content: match ours {
            Some(Kind::Switch) => Content::Switch(decode("spec", take("spec"))?),
            Some(Kind::Route) => Content::Route(decode("spec", take("spec"))?),
            Some(Kind::Policy) => Content::Policy(decode("spec", take("spec"))?),
            Some(Kind::SwitchSecret) => Content::SwitchSecret(decode("spec", take("spec"))?),
            None => Content::Secret(secret_data(take("data"), take("stringData"))?),
        },
    })))
}

fn take_text(fields: &mut Map<String, Value>, key: &str) -> Result<String, Mistake> {
    match fields.remove(key) {
        Some(Value::String(text)) => Ok(text),
        Some(_) => Err(Mistake::new(key, "must be text")),
        None => Err(Mistake::new(key, "missing; every manifest has apiVersion and kind")),
    }
}

/// To Kubernetes a key with no value is absent. A plugin's `config` is not ours to tidy, and a bare
/// `render` is refused later.
fn prune_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(prune_nulls),
        Value::Object(fields) => {
            fields.retain(|key, value| !value.is_null() || key == "render");
            fields.iter_mut().filter(|(key, _)| *key != "config").for_each(|(_, value)| prune_nulls(value));
        }
        _ => {}
    }
}

/// No error quotes a value.
fn secret_data(data: Value, string_data: Value) -> Result<SecretData, Mistake> {
    let mut secret = SecretData::new();
    for (field, entries) in [("data", data), ("stringData", string_data)] {
        let entries = match entries {
            Value::Null => continue,
            Value::Object(entries) => entries,
            _ => return Err(Mistake::new(field, "must be a mapping")),
        };
        for (key, value) in entries {
            let bytes = match value {
                Value::String(text) if field == "stringData" => Ok(SecretBytes::new(text)),
                text @ Value::String(_) => {
                    SecretBytes::deserialize(text).map_err(|_| "not base64; plain text goes under stringData")
                }
                _ => Err("must be text: put it in quotes"),
            };
            let bytes = bytes.map_err(|why| Mistake::new(format!("{field}.{key}"), why))?;
            secret.insert(key, bytes);
        }
    }
    Ok(secret)
}
