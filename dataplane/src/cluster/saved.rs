//! The last config as the volume keeps it: with fingerprints in place of keys, and no Secret's values.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
};

use serde::{Deserialize, Serialize};
use turnout_model::{Config, Key, Resources, push::Credentials};
use turnout_wire::Fault;

use super::STATE_KEY;
use crate::switch::Switch;

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub version: u64,
    resources: Resources,
    /// By SwitchSecret, in the order of its keys.
    fingerprints: BTreeMap<String, Vec<String>>,
    secret_names: BTreeSet<String>,
}

impl Saved {
    /// `config` is what `resources` compiled to.
    pub fn new(version: u64, mut resources: Resources, config: &Config) -> Self {
        let keys = take(&mut resources.keys).into_iter();
        let fingerprints =
            keys.map(|(name, keys)| (name, keys.iter().map(Key::fingerprint).collect())).collect();
        let secret_names = take(&mut resources.secrets).into_keys().collect();
        resources.last_valid_routes = config.last_valid_routes();
        Self { version, resources, fingerprints, secret_names }
    }

    /// A mounted key counts only if it is listed, so a stale mount cannot bring back a revoked one.
    pub fn with(&self, mounted: &Credentials) -> Resources {
        let mut resources = self.resources.clone();
        for (name, listed) in &self.fingerprints {
            let offered = mounted.keys.get(name).map(Vec::as_slice).unwrap_or_default();
            let find =
                |fingerprint: &String| offered.iter().find(|key| key.fingerprint() == *fingerprint).cloned();
            resources.keys.insert(name.clone(), listed.iter().filter_map(find).collect());
        }
        resources.secrets = mounted.secrets.clone();
        resources.secrets.retain(|name, _| self.secret_names.contains(name));
        resources
    }

    /// None if there is none that this version can read. The switch then refuses everybody until a push.
    pub async fn load(switch: &Switch) -> Result<Option<Self>, Fault> {
        let Some((_, json)) = switch.stores.local.state_under(STATE_KEY.to_owned()).await?.pop() else {
            return Ok(None);
        };
        let unreadable =
            |error: &serde_json::Error| tracing::warn!(%error, "cannot read the config on the volume");
        Ok(serde_json::from_slice(&json).inspect_err(unreadable).ok())
    }

    pub async fn store(&self, switch: &Switch) -> Result<(), Fault> {
        let json = serde_json::to_vec(self).expect("resources have only text for keys");
        switch.stores.local.set_state(STATE_KEY.to_owned(), Some(json)).await
    }
}
