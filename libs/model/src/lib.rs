//! Turnout's resources, and the routing, policy and rendering they compile to. No I/O.
//!
//! [`load`] reads manifests into [`Resources`], which the operator builds from the API server instead.
//! [`compile`] turns those into a [`Config`]. A config gives the [`Target`]s of a source, and a target
//! decides whether a message is queued ([`Target::admit`]) and what is sent ([`Target::egress`]).

mod address;
mod condition;
mod config;
mod content_key;
mod egress;
mod explain;
mod graph;
mod import;
mod key;
mod load;
pub mod push;
mod render;
pub mod resources;
mod secret;
mod target;
pub mod tls;
mod yaml;

pub use address::{
    APP, EDRI, SERVICE, ServiceAddress, SourcePattern, edri_notices_of, edri_secret, is_edri_notices,
    is_label, is_name,
};
pub use config::{
    Client, Config, EDRI_ROUTE, JetStream, LARGEST_MESSAGE, NatsLogin, Problem, Retry, Route, Settings,
    Transport, compile,
};
pub use content_key::content_key;
pub use egress::{Capabilities, Changes};
pub use explain::{ExplainedDelivery, Explanation, Sample, Verdict, explain, idle_destination};
pub use graph::{GraphFormat, graph};
pub use import::{Import, import};
pub use key::{Key, KeyError, SecretBytes, parse_keys};
pub use load::{Manifests, SwitchManifests, load, load_all};
pub use render::{DROPPED_HEADER, alias, budget_note, oversize_note};
pub use resources::*;
pub use secret::{Secret, SecretData, SecretError, Secrets, Trust};
pub use target::{Admission, DestinationState, Facts, Target};
pub use yaml::LoadError;
