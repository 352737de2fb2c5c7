//! What can be wrong with a spec, and the checks that several kinds share.

use std::{fmt, ops::RangeInclusive};

use url::Url;

use crate::address::is_name;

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

    /// For one whose place was given from `parent` on.
    pub fn under(self, parent: impl fmt::Display) -> Self {
        Self { place: format!("{parent}{}", self.place), ..self }
    }
}

pub(crate) fn require(
    holds: bool,
    place: impl fmt::Display,
    message: impl fmt::Display,
) -> Result<(), Mistake> {
    if holds { Ok(()) } else { Err(Mistake::new(place, message)) }
}

pub(crate) fn check_name(place: impl fmt::Display, name: &str) -> Result<(), Mistake> {
    require(
        is_name(name),
        place,
        format_args!("{name:?} is not a name: use lower-case letters, digits and -"),
    )
}

pub(crate) fn check_range<T: PartialOrd + fmt::Display>(
    place: impl fmt::Display,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Mistake> {
    let (least, most) = (range.start(), range.end());
    require(range.contains(&value), place, format_args!("{value} is not between {least} and {most}"))
}

pub(crate) fn check_count(place: impl fmt::Display, count: usize, most: usize) -> Result<(), Mistake> {
    require(count <= most, place, format_args!("{count} entries are over the limit of {most}"))
}

/// Elsewhere 0 often means "no limit", and here it would mean "nothing passes".
pub(crate) fn check_limit(place: impl fmt::Display, limit: Option<u64>) -> Result<(), Mistake> {
    require(limit != Some(0), place, "must be at least 1; for no limit, remove the key")
}

/// No message quotes the URL, which may hold a password.
pub(crate) fn check_url(place: &str, url: &str, [plain, secure]: [&str; 2]) -> Result<Url, Mistake> {
    let expected = format!("write {plain}://HOST or {secure}://HOST");
    require([plain, secure].iter().any(|scheme| url.starts_with(&format!("{scheme}://"))), place, &expected)?;
    let url = Url::parse(url).map_err(|error| Mistake::new(place, format!("{error}: {expected}")))?;
    require(url.has_host(), place, expected)?;
    let is_anonymous = url.username().is_empty() && url.password().is_none();
    require(is_anonymous, place, "put the credentials in a Secret, and name it in secretName")?;
    Ok(url)
}

/// A URL that is only a host and a port.
pub(crate) fn check_server_url(place: &str, url: &str, schemes: [&str; 2]) -> Result<(), Mistake> {
    let url = check_url(place, url, schemes)?;
    require(matches!(url.path(), "" | "/") && url.query().is_none(), place, "write only the host and port")
}
