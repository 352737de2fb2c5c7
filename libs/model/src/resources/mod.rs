//! What users write: the specs of the four kinds. Their doc comments are the CRDs' descriptions.
//!
//! Decoding checks shape alone. What the values must satisfy together is checked when they compile.

mod decode;
mod far_end;
pub(crate) mod mistake;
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

pub(crate) use decode::{decode, place_of};
pub use far_end::{Dialling, FarEnd};
pub(crate) use mistake::Mistake;
pub use policy::*;
pub use route::*;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
pub use store::*;
pub use switch::*;
pub use switch_secret::*;
pub use transport::*;
pub use values::{AddressSpec, ByteSize, Span};

use crate::{Key, Secrets};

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
#[serde(bound(deserialize = "S: DeserializeOwned"))]
pub struct Resource<S> {
    pub name: String,
    pub generation: i64,
    /// `Err` says why the spec could not be decoded.
    #[serde(deserialize_with = "decode::spec")]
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
    pub secrets: Secrets,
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
/// The most requests or sends that may be in flight to one destination.
pub(crate) const MAX_CONCURRENCY: u32 = 1024;
/// The longest `when`, in bytes.
pub(crate) const MAX_EXPRESSION_BYTES: usize = 2048;
