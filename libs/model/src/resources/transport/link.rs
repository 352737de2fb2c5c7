use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::TransportKind;
use crate::{
    FarEnd, KEYS_ENTRY, Key, Secret, SecretError, Secrets, parse_keys,
    resources::{
        NAME_PATTERN, is_default,
        mistake::{Mistake, check_range, require},
    },
};

/// How many links a message may cross, unless a link or a SwitchSecret says otherwise.
pub(crate) const DEFAULT_MAX_HOPS: u8 = 4;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LinkSpec {
    /// The far switch's link port, as HOST:PORT.
    #[schemars(length(max = 260), pattern("^[^/@ ]+:[0-9]{1,5}$"))]
    pub address: String,
    /// A Secret with the keys and ca.crt of one of the far switch's SwitchSecrets.
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub secret_name: String,
    /// The name to expect in the far switch's certificate. Defaults to the host of the address.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = 253))]
    pub server_name: Option<String>,
    /// Refuses a message from the far side that has crossed more links than this.
    #[serde(default = "default_max_hops")]
    #[schemars(range(min = 1))]
    pub max_hops: u8,
    /// Whether messages from the far side may have emergency priority; if not, they become high.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_emergency: bool,
}

fn default_max_hops() -> u8 {
    DEFAULT_MAX_HOPS
}

/// Who we are to the far switch.
pub struct LinkLogin {
    /// At least one.
    pub keys: Vec<Key>,
    /// As PEM.
    pub authority: Option<String>,
}

impl LinkSpec {
    fn far_switch(&self) -> Option<FarEnd> {
        FarEnd::of(&format!("link://{}", self.address), None)
    }

    pub fn login(&self, secrets: &Secrets) -> Result<LinkLogin, SecretError> {
        let secret = Secret::find(secrets, Some(&self.secret_name))?;
        let keys = parse_keys(secret.bytes(KEYS_ENTRY))
            .map_err(|error| secret.wrong(format_args!("under {KEYS_ENTRY:?}, {error}")))?;
        secret.authorities()?;
        Ok(LinkLogin { keys, authority: secret.text(Secret::AUTHORITY_ENTRY)?.map(str::to_owned) })
    }
}

impl TransportKind for LinkSpec {
    fn check(&self, _replicas: u32) -> Result<(), Mistake> {
        let is_bare = !self.address.contains(['/', '@', '?', '#']);
        let has_port = self.far_switch().is_some_and(|far| far.port != 0);
        require(is_bare && has_port, ".address", "write HOST:PORT, such as west.example.org:8900")?;
        check_range(".maxHops", self.max_hops, 1..=u8::MAX)
    }

    fn secret_names(&self) -> Vec<&str> {
        vec![&self.secret_name]
    }

    fn secret_errors(&self, secrets: &Secrets) -> Vec<SecretError> {
        Vec::from_iter(self.login(secrets).err())
    }

    fn far_ends(&self) -> Option<Vec<FarEnd>> {
        Some(Vec::from_iter(self.far_switch()))
    }

    fn is_encrypted(&self, _endpoint: &str) -> bool {
        true
    }

    /// A wildcard names no queue that could be fetched.
    fn follows_wildcards(&self) -> bool {
        false
    }
}
