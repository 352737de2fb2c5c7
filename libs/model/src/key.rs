//! Client keys and other secret values. None of them shows in `Debug`.

use std::fmt;

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use sha2::Sha256;

/// One value of a Secret. Serialized as base64, as Kubernetes does.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct SecretBytes(Bytes);

impl SecretBytes {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        Self(bytes.into())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The value as text, without the white space that editors and `echo` leave around it.
    pub fn as_text(&self) -> Option<&str> {
        str::from_utf8(&self.0).ok().map(str::trim)
    }
}

impl fmt::Debug for SecretBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

impl Serialize for SecretBytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for SecretBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // The usual errors would quote the value.
        let text = String::deserialize(deserializer).ok();
        let bytes = text.and_then(|text| STANDARD.decode(text.replace(['\r', '\n'], "")).ok());
        bytes.map(Self::new).ok_or_else(|| D::Error::custom("the value is not base64 text"))
    }
}

/// What a client proves that it knows.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "SecretBytes")]
pub struct Key(SecretBytes);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("the key has {0} bytes, and needs at least {min}", min = Key::MIN_BYTES)]
    TooShort(usize),
    #[error("the key on line {line} has {bytes} bytes, and needs at least {min}", min = Key::MIN_BYTES)]
    LineTooShort { line: usize, bytes: usize },
    #[error("there is no key: write one on each line, of at least {min} bytes", min = Key::MIN_BYTES)]
    NoKey,
    #[error("the keys are not UTF-8 text")]
    NotText,
}

impl Key {
    pub const MIN_BYTES: usize = 32;

    pub fn new(bytes: impl Into<Bytes>) -> Result<Self, KeyError> {
        SecretBytes::new(bytes).try_into()
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// The HTTP bearer token. The key cannot be worked out from it.
    pub fn token(&self) -> String {
        hex::encode(hmac(self.as_bytes(), &[b"turnout http token"]))
    }

    /// Names the key in status, logs and on disk. It gives away neither the key nor the token.
    pub fn fingerprint(&self) -> String {
        hex::encode(&hmac(self.as_bytes(), &[b"turnout key fingerprint"])[..16])
    }
}

impl TryFrom<SecretBytes> for Key {
    type Error = KeyError;

    fn try_from(bytes: SecretBytes) -> Result<Self, KeyError> {
        match bytes.as_bytes().len() {
            length @ ..Self::MIN_BYTES => Err(KeyError::TooShort(length)),
            _ => Ok(Self(bytes)),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({})", self.fingerprint())
    }
}

/// Reads EDRI's key file: a key on each line, trimmed; blank lines and `#` lines are skipped.
pub fn parse_keys(text: impl AsRef<[u8]>) -> Result<Vec<Key>, KeyError> {
    let text = str::from_utf8(text.as_ref()).map_err(|_| KeyError::NotText)?;
    let keys = (1..)
        .zip(text.trim_start_matches('\u{feff}').lines().map(str::trim))
        .filter(|(_, key)| !key.is_empty() && !key.starts_with('#'))
        .map(|(line, key)| {
            Key::new(key.to_owned()).map_err(|_| KeyError::LineTooShort { line, bytes: key.len() })
        })
        .collect::<Result<Vec<_>, _>>()?;
    if keys.is_empty() { Err(KeyError::NoKey) } else { Ok(keys) }
}

pub(crate) fn hmac(key: &[u8], parts: &[&[u8]]) -> [u8; 32] {
    let mut mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    for part in parts {
        mac.update(part);
    }
    mac.finalize().into_bytes().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "0123456789abcdef#0123456789abcdef";

    #[test]
    fn a_key_file_as_users_save_it_gives_the_same_keys() {
        let saved = format!("\u{feff}# current\r\n\r\n  {KEY}\t\r\n  # old\r\n");
        assert_eq!(parse_keys(saved), Ok(vec![Key::new(KEY).unwrap()]));
    }

    #[test]
    fn short_and_missing_keys_are_refused() {
        assert_eq!(parse_keys(format!("{KEY}\nshort")), Err(KeyError::LineTooShort { line: 2, bytes: 5 }));
        assert_eq!(parse_keys("# nothing\n"), Err(KeyError::NoKey));
        assert!(serde_json::from_str::<Key>("\"c2hvcnQ=\"").is_err());
    }

    #[test]
    fn a_key_survives_serialization_and_never_shows() {
        let key = Key::new(KEY).unwrap();
        assert_eq!(serde_json::from_str::<Key>(&serde_json::to_string(&key).unwrap()).unwrap(), key);
        let shown = format!("{key:?} {:?}", SecretBytes::new(KEY));
        assert!(!shown.contains(KEY) && !shown.contains(&key.token()));
        assert!(!key.token().contains(&key.fingerprint()));
    }
}
