//! What passes from the operator to a switch's pod.
//!
//! `GET` on [`PATH`] gives a [`PodState`], and `PUT` takes a [`Push`] and answers once the config is live
//! and on disk. Both run over mutual TLS. The pod also mounts a Secret with the entries named here.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Key, Secrets};

pub const PORT: u16 = 8897;
pub const PATH: &str = "/v1/config";

pub const AUTHORITY_ENTRY: &str = "ca.crt";
pub const CERTIFICATE_ENTRY: &str = "tls.crt";
pub const PRIVATE_KEY_ENTRY: &str = "tls.key";
/// [`Credentials`] as JSON.
pub const CREDENTIALS_ENTRY: &str = "credentials.json";

/// The most peers named for one key.
pub const MAX_PEERS: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct Push<R> {
    /// The pod's version as the operator last read it. A push that was overtaken is refused with 409.
    pub replaces: u64,
    /// Names the contents.
    pub digest: String,
    pub resources: R,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodState {
    /// Counts the pushes that the volume has taken. It owes nothing to the Switch's identity or
    /// generation, so a Switch that is made again can take the volume over.
    pub version: u64,
    /// That of the last push to this process. None after a restart, when keys may be missing.
    pub digest: Option<String>,
    /// Why the pod is not on the store that its config names.
    pub store_problem: Option<String>,
    /// By fingerprint, for every key but the first of each SwitchSecret.
    pub old_keys: BTreeMap<String, KeyUse>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyUse {
    /// Zero while a connection is open. Never longer than the process has run.
    pub idle: Duration,
    /// The latest users, and for how long each has been idle.
    pub peers: BTreeMap<String, Duration>,
}

/// The secret part of [`crate::Resources`], which is never written to the data volume.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Credentials {
    pub keys: BTreeMap<String, Vec<Key>>,
    pub secrets: Secrets,
}
