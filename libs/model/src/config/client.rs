//! SwitchSecrets compiled into the clients that the switch admits.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    ops::Bound,
    sync::Arc,
};

use sha2::{Digest, Sha256};
use turnout_wire::{Address, Text};

use super::problem::Findings;
use crate::{
    APP, DEFAULT_MAX_HOPS, Key, Kind, MAX_ADDRESSES, Resources, SourcePattern, SwitchSecretSpec,
    address::stems,
    resources::mistake::{Mistake, check_count, check_name, check_range, require},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Client {
    pub name: Text,
    pub keys: Vec<Key>,
    /// All `app:` addresses; a trailing `*` matches any rest.
    pub endpoints: Vec<Address>,
    /// When it is another switch, the most links that its messages may have crossed.
    pub max_hops: u8,
    allow_emergency: Option<bool>,
}

impl Client {
    /// May act as any `app:` address.
    pub fn unrestricted(name: impl Into<Text>, keys: Vec<Key>) -> Self {
        let endpoints = Address::new(APP, "*").into_iter().collect();
        Self { name: name.into(), keys, endpoints, max_hops: DEFAULT_MAX_HOPS, allow_emergency: None }
    }

    pub fn may_act_as(&self, address: &Address) -> bool {
        self.endpoints.iter().any(|endpoint| SourcePattern::of(endpoint).matches(address))
    }

    /// `relayed` is true of a message that another switch passes on.
    pub fn may_claim_emergency(&self, relayed: bool) -> bool {
        self.allow_emergency.unwrap_or(!relayed)
    }

    fn new(name: &str, spec: &SwitchSecretSpec, keys: Vec<Key>) -> Self {
        let endpoints = match &spec.endpoints {
            Some(endpoints) => endpoints.iter().map(|endpoint| endpoint.0.clone()).collect(),
            None => [name, &format!("{name}/*")].iter().flat_map(|own| Address::new(APP, own)).collect(),
        };
        Self {
            name: name.into(),
            keys,
            endpoints,
            max_hops: spec.max_hops,
            allow_emergency: spec.allow_emergency,
        }
    }
}

fn check(spec: &SwitchSecretSpec) -> Result<(), Mistake> {
    let endpoints = spec.endpoints.as_deref().unwrap_or_default();
    check_count("spec.endpoints", endpoints.len(), MAX_ADDRESSES)?;
    for (index, endpoint) in endpoints.iter().enumerate() {
        let place = format!("spec.endpoints[{index}]");
        let why = "a client acts only as app: addresses, and EDRI routers need no entry";
        require(endpoint.protocol() == APP, &place, format_args!("{:?}: {why}", endpoint.0))?;
        SourcePattern::check(endpoint).map_err(|why| Mistake::new(&place, why))?;
    }
    if let Some(existing) = &spec.existing_secret {
        check_name("spec.existingSecret.name", &existing.name)?;
    }
    check_range("spec.maxHops", spec.max_hops, 1..=u8::MAX)
}

#[derive(Debug)]
pub(super) struct Clients {
    by_name: BTreeMap<String, Arc<Client>>,
    /// By the token's hash, so that the time a look-up takes says nothing about any token.
    by_token: HashMap<[u8; 32], (Arc<Client>, Key)>,
    endpoints: BTreeSet<String>,
}

impl Clients {
    pub fn compile(resources: &Resources, previous: Option<&Self>, findings: &mut Findings) -> Self {
        let mut by_name = BTreeMap::new();
        for resource in findings.distinct(Kind::SwitchSecret, &resources.switch_secrets) {
            let Some((spec, ())) = findings.validate(Kind::SwitchSecret, resource, check) else { continue };
            let name = &resource.name;
            let client = Client::new(name, spec, resources.keys.get(name).cloned().unwrap_or_default());
            if client.keys.is_empty() {
                let source = spec.key_source(name);
                let place = format!("under {:?} in Secret {}", source.key, source.name);
                findings.warn(
                    Kind::SwitchSecret,
                    name,
                    format!("it admits nobody until there is a key {place}"),
                );
            }
            if spec.existing_secret.is_some() && spec.rotation.every.is_some() {
                let message =
                    "spec.rotation.every has no effect: the keys of an existingSecret are yours to rotate";
                findings.warn(Kind::SwitchSecret, name, message);
            }
            let unchanged = previous.and_then(|old| old.get(name)).filter(|old| ***old == client);
            by_name.insert(name.clone(), unchanged.cloned().unwrap_or_else(|| Arc::new(client)));
        }
        for (name, other) in key_borrowers(&by_name, previous) {
            by_name.remove(&name);
            let message = format!("SwitchSecret {other} has the same key: give each a key of its own");
            findings.problem(Kind::SwitchSecret, &name, message);
        }

        let keys = by_name.values().flat_map(|client| client.keys.iter().map(move |key| (client, key)));
        let by_token =
            keys.map(|(client, key)| (hash(&key.token()), (client.clone(), key.clone()))).collect();
        let endpoints =
            by_name.values().flat_map(|client| &client.endpoints).map(Address::to_string).collect();
        Self { by_name, by_token, endpoints }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Client>> {
        self.by_name.values()
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Client>> {
        self.by_name.get(name)
    }

    pub fn by_token(&self, token: &str) -> Option<(&Arc<Client>, &Key)> {
        self.by_token.get(&hash(token)).map(|(client, key)| (client, key))
    }

    /// Whether any client may act as `address`, or as an address that it matches.
    pub fn serve(&self, address: &Address) -> bool {
        let is_named = match SourcePattern::of(address) {
            SourcePattern::Exact(exact) => self.endpoints.contains(exact),
            SourcePattern::Prefix(stem) => {
                let mut later = self.endpoints.range::<str, _>((Bound::Included(stem), Bound::Unbounded));
                later.next().is_some_and(|endpoint| endpoint.starts_with(stem))
            }
        };
        is_named || stems(address.as_str()).any(|stem| self.endpoints.contains(&format!("{stem}*")))
    }
}

fn hash(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}

/// Each client that shares a key and is not known to have had it first, with one that it shares with.
fn key_borrowers(
    clients: &BTreeMap<String, Arc<Client>>,
    previous: Option<&Clients>,
) -> BTreeMap<String, String> {
    let mut holders: HashMap<&Key, Vec<&String>> = HashMap::new();
    for (name, client) in clients {
        for key in client.keys.iter().collect::<HashSet<_>>() {
            holders.entry(key).or_default().push(name);
        }
    }
    let mut borrowers = BTreeMap::new();
    for (key, names) in holders.into_iter().filter(|(_, names)| names.len() > 1) {
        let owner = previous.and_then(|old| old.by_token(&key.token())).map(|(owner, _)| &*owner.name);
        for name in names.iter().filter(|name| Some(name.as_str()) != owner) {
            let Some(other) = names.iter().find(|other| *other != name) else { continue };
            // The least, so that the message does not depend on the order of a hash map.
            let least = borrowers.entry(name.to_string()).or_insert_with(|| other.to_string());
            *least = other.to_string().min(least.clone());
        }
    }
    borrowers
}
