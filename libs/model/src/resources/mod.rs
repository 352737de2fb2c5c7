//! What users write: the specs of the four kinds. Their doc comments are the CRDs' descriptions.
//!
//! Decoding checks shape alone. What the values must satisfy together is checked when they compile.

mod policy;
mod route;
mod store;
mod switch;
mod switch_secret;
mod transport;
mod values;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

pub use policy::*;
pub use route::*;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
pub use store::*;
pub use switch::*;
pub use switch_secret::*;
pub use transport::*;
pub use values::{AddressSpec, ByteSize, Span};

use crate::{Key, SecretBytes};

pub const GROUP: &str = "turnout.dev";
pub const VERSION: &str = "v1alpha1";
pub const API_VERSION: &str = "turnout.dev/v1alpha1";
/// The Switch that a resource belongs to unless `spec.switch` names another.
pub const DEFAULT_SWITCH: &str = "default";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Switch,
    Route,
    Policy,
    SwitchSecret,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Switch, Self::Route, Self::Policy, Self::SwitchSecret];

    pub fn as_str(self) -> &'static str {
        ["Switch", "Route", "Policy", "SwitchSecret"][self as usize]
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Resource<S> {
    pub name: String,
    pub generation: i64,
    /// `Err` says why the spec could not be decoded.
    pub spec: Result<S, String>,
}

impl<S> Resource<S> {
    pub fn new(name: impl Into<String>, spec: S) -> Self {
        Self { name: name.into(), generation: 1, spec: Ok(spec) }
    }
}

impl<S: DeserializeOwned> Resource<S> {
    /// Decodes the value of `spec`. Null stands for a resource that has none.
    pub fn from_json(name: impl Into<String>, generation: i64, spec: serde_json::Value) -> Self {
        Self { name: name.into(), generation, spec: decode("spec", spec).map_err(|error| error.to_string()) }
    }
}

/// The data of one Secret, by key.
pub type SecretData = BTreeMap<String, SecretBytes>;

/// All that belongs to one Switch. This is what the operator pushes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Resources {
    pub switch: Resource<SwitchSpec>,
    pub routes: Vec<Resource<RouteSpec>>,
    pub policies: Vec<Resource<PolicySpec>>,
    pub switch_secrets: Vec<Resource<SwitchSecretSpec>>,
    /// By the name of the SwitchSecret.
    pub keys: BTreeMap<String, Vec<Key>>,
    /// Those of [`SwitchSpec::secret_names`] that exist.
    pub secrets: BTreeMap<String, SecretData>,
    /// What a Route that is now invalid keeps queueing under.
    pub last_valid_routes: BTreeMap<String, RouteSpec>,
    /// The `service:` addresses behind which the operator found no usable Service.
    pub blocked_services: BTreeSet<String>,
}

impl Resources {
    /// True if there is no resource at all, not even a Switch.
    pub fn is_empty(&self) -> bool {
        self.switch.generation == 0
            && self.routes.is_empty()
            && self.policies.is_empty()
            && self.switch_secrets.is_empty()
    }
}

impl Default for Resources {
    fn default() -> Self {
        Self {
            switch: Resource { name: default_switch(), generation: 0, spec: Ok(SwitchSpec::default()) },
            routes: Vec::new(),
            policies: Vec::new(),
            switch_secrets: Vec::new(),
            keys: BTreeMap::new(),
            secrets: BTreeMap::new(),
            last_valid_routes: BTreeMap::new(),
            blocked_services: BTreeSet::new(),
        }
    }
}

/// What is wrong, and at which key: `spec.transports[0].mqtt.url`.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {message}")]
pub(crate) struct Mistake {
    pub place: String,
    pub message: String,
}

impl Mistake {
    pub fn new(place: impl ToString, message: impl ToString) -> Self {
        Self { place: place.to_string(), message: message.to_string() }
    }
}

/// Decodes the value at `root`, refusing unknown keys even in Kubernetes' own types, which skip them.
pub(crate) fn decode<T: DeserializeOwned>(root: &str, value: serde_json::Value) -> Result<T, Mistake> {
    let value = if value.is_null() { serde_json::json!({}) } else { value };
    let mut unknown = None;
    let mut skipped = |path: serde_ignored::Path| {
        unknown.get_or_insert_with(|| place_of(root, &path));
    };
    let decoded = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut skipped));
    let decoded = decoded.map_err(|error| match error.path().iter().len() {
        0 => Mistake::new(root, error.inner()),
        _ => Mistake::new(format!("{root}.{}", error.path()), in_plain_words(error.inner())),
    })?;
    unknown.map_or(Ok(decoded), |place| Err(Mistake::new(place, "unknown field")))
}

/// Serde names the Rust type of a number, and does not know that YAML reads `no` as false.
fn in_plain_words(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let (found, most) = match message.rsplit_once("expected ") {
        Some((found, "u8")) => (found, u8::MAX.into()),
        Some((found, "u16")) => (found, u16::MAX.into()),
        Some((found, "u32")) => (found, u32::MAX.into()),
        Some((found, "u64")) => (found, u64::MAX),
        Some((found, "a string")) if found.contains("boolean") || found.contains("integer") => {
            return message + ": put it in quotes";
        }
        _ => return message,
    };
    let range = if found.contains("integer") {
        format!(" from 0 to {most}")
    } else {
        ", in digits and without quotes".into()
    };
    format!("{found}expected a whole number{range}")
}

pub(crate) fn place_of(root: &str, path: &serde_ignored::Path) -> String {
    use serde_ignored::Path;
    match path {
        Path::Root => root.to_owned(),
        Path::Seq { parent, index } => format!("{}[{index}]", place_of(root, parent)),
        Path::Map { parent, key } => format!("{}.{key}", place_of(root, parent)),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => {
            place_of(root, parent)
        }
    }
}

fn default_switch() -> String {
    DEFAULT_SWITCH.to_owned()
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A DNS label, as Kubernetes asks of most names.
const LABEL_PATTERN: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
/// A DNS subdomain, as Kubernetes asks of a Secret's name.
const NAME_PATTERN: &str = "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$";
/// The longest `when`, in bytes.
pub const MAX_EXPRESSION_BYTES: usize = 2048;
