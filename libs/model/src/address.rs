//! The built-in protocols, wildcards, and the shape of names.

use turnout_wire::Address;

pub const APP: &str = "app";
pub const EDRI: &str = "edri";
pub const SERVICE: &str = "service";
pub(crate) const BUILT_IN: [&str; 3] = [APP, EDRI, SERVICE];

/// A source or an `endpoints` entry: one address, or all that start with a stem.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourcePattern<'a> {
    Exact(&'a str),
    /// The text before the `*`, protocol included: `app:` or `app:shop/`.
    Prefix(&'a str),
}

impl<'a> SourcePattern<'a> {
    pub fn of(address: &'a Address) -> Self {
        address.as_str().strip_suffix('*').map_or(Self::Exact(address.as_str()), Self::Prefix)
    }

    pub fn matches(self, address: &Address) -> bool {
        match self {
            Self::Exact(exact) => address.as_str() == exact,
            Self::Prefix(stem) => address.as_str().starts_with(stem),
        }
    }

    pub(crate) fn check(address: &Address) -> Result<(), String> {
        let endpoint = address.endpoint();
        if endpoint == "*" || !endpoint.strip_suffix("/*").unwrap_or(endpoint).contains('*') {
            Ok(())
        } else {
            Err(format!("in {address:?}, * must come last, and alone (app:*) or after a slash (app:shop/*)"))
        }
    }
}

/// The stem of every wildcard that matches `address`.
pub(crate) fn stems(address: &str) -> impl Iterator<Item = &str> {
    let ends = address.find(':').into_iter().chain(address.match_indices('/').map(|(at, _)| at));
    ends.filter_map(|end| address.get(..=end))
}

/// The SwitchSecret of `edri:SECRET` or of a mailbox, `edri:SECRET/ROUTER`.
pub fn edri_secret(address: &Address) -> Option<&str> {
    address.as_str().strip_prefix("edri:")?.split('/').next()
}

const NOTICES: &str = "/notices";

/// The source of the DEMANDS and LAST_EVENTS of the router `edri:SECRET/ROUTER`.
pub fn edri_notices_of(router: &Address) -> Address {
    format!("{router}{NOTICES}").parse().expect("a router's address is far shorter than the limit")
}

pub fn is_edri_notices(source: &Address) -> bool {
    source.as_str().ends_with(NOTICES) && source.protocol() == EDRI
}

/// The parts of `service:NAME:PORT/PATH`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServiceAddress<'a> {
    /// One DNS label that starts with a letter, so it can be neither an IP address nor in another namespace.
    pub name: &'a str,
    pub port: u16,
    /// Starts with a slash, and may hold a query.
    pub path: &'a str,
}

impl<'a> ServiceAddress<'a> {
    pub fn parse(address: &'a Address) -> Result<Self, String> {
        let wrong = |why| format!("{address:?} is not service:NAME:PORT/PATH: {why}");
        let endpoint = address.as_str().strip_prefix("service:").ok_or_else(|| wrong("wrong protocol"))?;
        let (authority, path) = endpoint.find('/').map_or((endpoint, "/"), |at| endpoint.split_at(at));
        let (name, port) = authority.split_once(':').ok_or_else(|| wrong("the port is missing"))?;
        if !is_label(name) || name.starts_with(|first: char| first.is_ascii_digit()) {
            return Err(wrong(
                "NAME is a Service of this namespace; for another host, use an http transport",
            ));
        }
        let port = port.parse().ok().filter(|number| *number != 0 && !port.starts_with('+'));
        let port = port.ok_or_else(|| wrong("PORT is a number from 1 to 65535"))?;
        if !path.bytes().all(|byte| byte.is_ascii_graphic() && !b"#\\\"<>`".contains(&byte)) {
            return Err(wrong("percent-encode the path"));
        }
        Ok(Self { name, port, path })
    }
}

/// A DNS label.
pub fn is_label(name: &str) -> bool {
    name.len() <= 63 && is_word(name)
}

/// A DNS subdomain, which is what Kubernetes asks of a resource's name.
pub fn is_name(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_word)
}

fn is_word(word: &str) -> bool {
    !word.is_empty()
        && !word.starts_with('-')
        && !word.ends_with('-')
        && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}
