//! The Secrets that a Switch names.
//!
//! `compile` reads each with the same code as the transport that uses it, so that `turnout check` and a
//! resource's status report what would otherwise show only in a log. No error quotes a value.

use std::{collections::BTreeMap, fmt::Display, sync::Arc};

use rustls::{RootCertStore, sign::CertifiedKey};

use crate::{SecretBytes, tls};

/// The data of one Secret, by entry.
pub type SecretData = BTreeMap<String, SecretBytes>;
/// By name.
pub type Secrets = BTreeMap<String, SecretData>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SecretError(String);

/// The default stands in where a spec names none, and has no entries.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Secret {
    name: String,
    data: SecretData,
}

/// Whom a client trusts, and how it proves itself.
#[derive(Debug, Clone)]
pub struct Trust {
    /// In place of the system's.
    pub authorities: Option<Arc<RootCertStore>>,
    pub identity: Option<Arc<CertifiedKey>>,
}

impl Trust {
    pub(crate) const ENTRIES: [&str; 3] = [Secret::AUTHORITY_ENTRY, "tls.crt", "tls.key"];
}

impl Secret {
    pub(crate) const AUTHORITY_ENTRY: &str = "ca.crt";

    pub fn find(secrets: &Secrets, name: Option<&str>) -> Result<Self, SecretError> {
        let Some(name) = name else { return Ok(Self::default()) };
        let data = secrets.get(name).ok_or_else(|| SecretError(format!("there is no Secret {name}")))?;
        Ok(Self { name: name.to_owned(), data: data.clone() })
    }

    pub(crate) fn wrong(&self, why: impl Display) -> SecretError {
        SecretError(format!("in Secret {}, {why}", self.name))
    }

    /// Empty if there is no such entry.
    pub(crate) fn bytes(&self, entry: &str) -> &[u8] {
        self.data.get(entry).map_or(&[], SecretBytes::as_bytes)
    }

    /// Without the white space and byte order mark that editors leave around it.
    pub(crate) fn text(&self, entry: &str) -> Result<Option<&str>, SecretError> {
        let Some(value) = self.data.get(entry) else { return Ok(None) };
        let text = value.as_text().ok_or_else(|| self.wrong(format_args!("{entry} is not UTF-8 text")))?;
        Ok(Some(text.trim_start_matches('\u{feff}')))
    }

    pub(crate) fn has_any(&self, entries: &[&str]) -> bool {
        entries.iter().any(|entry| self.data.contains_key(*entry))
    }

    /// Fails if it is of no use, as a misspelt entry would otherwise go unnoticed.
    pub(crate) fn require_any(&self, entries: &[&str]) -> Result<(), SecretError> {
        if self.name.is_empty() || self.has_any(entries) {
            return Ok(());
        }
        Err(self.wrong(format_args!("there is no {}", entries.join(" or "))))
    }

    /// With nothing but this entry, which it must have.
    pub(crate) fn only(mut self, entry: &str) -> Result<Self, SecretError> {
        self.data.retain(|name, _| name == entry);
        self.require_any(&[entry]).map(|()| self)
    }

    pub(crate) fn authorities(&self) -> Result<Option<Arc<RootCertStore>>, SecretError> {
        let authorities = self.text(Self::AUTHORITY_ENTRY)?.map(tls::authorities).transpose();
        authorities.map_err(|why| self.wrong(format_args!("cannot use ca.crt: {why}")))
    }

    pub(crate) fn trust(&self) -> Result<Trust, SecretError> {
        let [_, chain, key] = Trust::ENTRIES.map(|entry| self.text(entry));
        let identity = match (chain?, key?) {
            (None, None) => None,
            (Some(chain), Some(key)) => Some(
                tls::identity(chain, key)
                    .map_err(|why| self.wrong(format_args!("cannot use tls.crt and tls.key: {why}")))?,
            ),
            _ => return Err(self.wrong("tls.crt and tls.key go together: give both, or neither")),
        };
        Ok(Trust { authorities: self.authorities()?, identity })
    }
}
