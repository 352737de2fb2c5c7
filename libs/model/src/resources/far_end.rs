//! Where a switch connects to, which is all that its NetworkPolicy has to know of a transport.

use url::Url;

use super::EgressSpec;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FarEnd {
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

impl FarEnd {
    /// `usual_port` is for a scheme other than HTTP's.
    pub(crate) fn of(url: &str, usual_port: Option<u16>) -> Option<Self> {
        let url = Url::parse(url).ok()?;
        let host = url.host_str()?.trim_matches(['[', ']']).to_owned();
        Some(Self { host, port: url.port_or_known_default().or(usual_port)? })
    }
}

/// The connections of one transport, or of the store.
pub struct Dialling<'a> {
    /// `None` if the spec cannot say, as for a plugin.
    pub far_ends: Option<Vec<FarEnd>>,
    pub egress: Option<&'a EgressSpec>,
}
