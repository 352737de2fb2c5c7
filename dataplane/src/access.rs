//! Who a peer is, what it may do, and which keys are in use.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use turnout_model::{Client, Config, Key, push::MAX_PEERS};
use turnout_wire::{Address, Code, Fault, Message, Priority, handshake::DEVELOPMENT_KEY};

use crate::switch::{Mode, Switch};

/// The one identity of development mode.
pub const DEVELOPER_NAME: &str = "development";

static DEVELOPER: LazyLock<Arc<Client>> = LazyLock::new(|| {
    let key = Key::new(DEVELOPMENT_KEY).expect("the development key is long enough");
    Client::unrestricted(DEVELOPER_NAME, vec![key]).into()
});

/// A SwitchSecret, and the key of it that a peer proved.
#[derive(Clone)]
pub struct Credential {
    pub client: Arc<Client>,
    pub key: Key,
}

impl Credential {
    pub fn check(&self, address: &Address) -> Result<(), Fault> {
        if self.client.may_act_as(address) {
            return Ok(());
        }
        let cause = if Arc::ptr_eq(&self.client, &DEVELOPER) {
            format!("a program can act only as an app: address, not as {address}")
        } else {
            format!("{address} is not among the endpoints of SwitchSecret {}", self.client.name)
        };
        Err(Fault::new(Code::Forbidden, cause))
    }

    /// Holds a message to what this client may claim. `relayed` is true if the client is another switch.
    pub fn vet(&self, message: &mut Message, relayed: bool) -> Result<(), Fault> {
        let Client { name, max_hops, .. } = &*self.client;
        if !relayed {
            message.id = None;
        } else if message.hops > *max_hops {
            let cause = format!(
                "the message has made {} hops, and SwitchSecret {name} allows {max_hops}",
                message.hops
            );
            return Err(Fault::new(Code::HopLimit, cause));
        }
        if message.priority == Priority::Emergency && !self.client.may_claim_emergency(relayed) {
            message.priority = Priority::High;
        }
        Ok(())
    }
}

impl Switch {
    /// Every key that opens a connection under this config, as `Hello::identify` takes them.
    pub fn credentials<'a>(
        &self,
        config: &'a Config,
    ) -> impl Iterator<Item = (Credential, &'a [u8])> + use<'a> {
        let is_open = self.mode == Mode::Development;
        let clients = config.clients().filter(move |_| !is_open).chain(is_open.then_some(&*DEVELOPER));
        clients.flat_map(|client| {
            client
                .keys
                .iter()
                .map(|key| (Credential { client: client.clone(), key: key.clone() }, key.as_bytes()))
        })
    }

    pub fn credential_for_token(&self, token: Option<&str>) -> Result<Credential, Fault> {
        let config = self.config();
        let (client, key) = match (self.mode, token) {
            (Mode::Development, _) => Ok((&*DEVELOPER, &DEVELOPER.keys[0])),
            (_, Some(token)) => {
                config.client_by_token(token).ok_or("the token is not that of any SwitchSecret's key")
            }
            (_, None) => Err("send the header `Authorization: Bearer TOKEN`"),
        }
        .map_err(|cause| Fault::new(Code::Unauthenticated, cause))?;
        Ok(Credential { client: client.clone(), key: key.clone() })
    }

    /// The credential as the current config has it. A connection asks again whenever the config changes.
    pub fn renew(&self, credential: &Credential) -> Result<Credential, Fault> {
        if self.mode == Mode::Development {
            return Ok(credential.clone());
        }
        let Credential { client, key } = credential;
        match self.config().client(&client.name).filter(|client| client.keys.contains(key)) {
            Some(client) => Ok(Credential { client: client.clone(), key: key.clone() }),
            None => Err(Fault::new(
                Code::Unauthenticated,
                format!("this key of SwitchSecret {} was withdrawn", client.name),
            )),
        }
    }
}

/// Who uses each key, so that a rotation can wait for them.
#[derive(Clone, Default)]
pub struct KeyUse(Arc<Mutex<Ledger>>);

#[derive(Default)]
struct Ledger {
    by_key: HashMap<Key, Usage>,
    connections_seen: u64,
}

#[derive(Debug, Clone, Default)]
pub struct Usage {
    /// The peers of the open connections.
    pub connected: BTreeMap<u64, String>,
    /// For the latest peers: the last request with its token, or the last start or end of a connection.
    pub recent: BTreeMap<IpAddr, Instant>,
}

/// Counts as a use of the key until it is dropped.
pub struct Connected {
    record: KeyUse,
    key: Key,
    from: IpAddr,
    number: u64,
}

impl KeyUse {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn touch(&self, key: &Key, from: IpAddr) {
        let mut ledger = self.ledger();
        let recent = &mut ledger.by_key.entry(key.clone()).or_default().recent;
        recent.insert(from, Instant::now());
        if recent.len() > MAX_PEERS
            && let Some((&stalest, _)) = recent.iter().min_by_key(|(_, at)| **at)
        {
            recent.remove(&stalest);
        }
    }

    /// `peer` is how status names it.
    pub fn connect(&self, key: &Key, from: IpAddr, peer: String) -> Connected {
        self.touch(key, from);
        let mut ledger = self.ledger();
        ledger.connections_seen += 1;
        let number = ledger.connections_seen;
        ledger.by_key.entry(key.clone()).or_default().connected.insert(number, peer);
        Connected { record: self.clone(), key: key.clone(), from, number }
    }

    pub fn usage(&self, key: &Key) -> Usage {
        self.ledger().by_key.get(key).cloned().unwrap_or_default()
    }

    pub fn forget_withdrawn(&self, config: &Config) {
        let current: foldhash::HashSet<_> = config.clients().flat_map(|client| &client.keys).collect();
        self.ledger().by_key.retain(|key, usage| current.contains(key) || !usage.connected.is_empty());
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.record.touch(&self.key, self.from);
        self.record.ledger().by_key.get_mut(&self.key).map(|usage| usage.connected.remove(&self.number));
    }
}
