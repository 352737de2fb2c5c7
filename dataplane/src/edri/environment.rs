//! The EDRI flags, and the `EDRI_SWITCH_*` variables that let `turnout serve` stand in for EDRI's switch.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs},
    os::unix::ffi::OsStringExt,
    path::PathBuf,
};

use anyhow::{Context, ensure};
use tokio::net::TcpListener;
use turnout_model::{ByteSize, Key, Resource, Resources, SwitchSecretSpec, parse_keys};

use crate::{listen, manifests};

const PREFIX: &str = "EDRI_SWITCH_";
/// The SwitchSecret that holds the keys from the environment.
const SWITCH_SECRET: &str = "edri";

#[derive(clap::Args)]
#[group(id = "edri")]
#[command(next_help_heading = "EDRI")]
pub struct Options {
    /// The EDRI wire version on the main port [default: the Switch's edri.version, or 2]
    #[arg(long, env = "TURNOUT_EDRI_VERSION", value_name = "1|2", value_parser = clap::value_parser!(u8).range(1..=2))]
    pub edri_version: Option<u8>,
    /// The main EDRI port [default: EDRI_SWITCH_PORT, or 8899]
    #[arg(long, env = "TURNOUT_EDRI_PORT", value_name = "PORT")]
    pub edri_port: Option<u16>,
    /// The port of the other EDRI wire version
    #[arg(long, env = "TURNOUT_EDRI_OTHER_PORT", default_value_t = 8896, value_name = "PORT")]
    pub edri_other_port: u16,
}

/// The default has no variable set.
#[derive(Clone, Default)]
pub struct Environment {
    /// Some variable is set, so this process stands in for EDRI's switch.
    is_stand_in: bool,
    host: Option<String>,
    port: Option<u16>,
    is_status_off: bool,
    status_host: Option<String>,
    status_port: Option<u16>,
    max_message: Option<u64>,
    key: Option<Key>,
    pub key_file: Option<PathBuf>,
}

/// As Python's `int` reads it: white space around it, a sign, and `_` between digits.
fn integer<T: TryFrom<i128>>(text: &str) -> Option<T> {
    let text = text.trim();
    let is_grouped = text.split('_').enumerate().all(|(index, group)| {
        let digits = if index == 0 { group.strip_prefix(['+', '-']).unwrap_or(group) } else { group };
        !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())
    });
    text.replace('_', "").parse::<i128>().ok().filter(|_| is_grouped)?.try_into().ok()
}

/// The addresses of a host, IPv4 first, since a Connector dials no other.
fn resolve(variable: &str, host: &str) -> anyhow::Result<Vec<IpAddr>> {
    if host.is_empty() {
        return Ok(vec![Ipv4Addr::UNSPECIFIED.into()]);
    }
    let found = (host, 0)
        .to_socket_addrs()
        .with_context(|| format!("{PREFIX}{variable}: cannot resolve {host:?}"))?;
    let mut addresses: Vec<_> = found.map(|address| address.ip()).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    Ok(addresses)
}

fn address(variable: &str, host: Option<&str>, default: IpAddr) -> anyhow::Result<IpAddr> {
    let Some(host) = host else { return Ok(default) };
    resolve(variable, host)?
        .first()
        .copied()
        .with_context(|| format!("{PREFIX}{variable}: {host:?} has no address"))
}

impl Environment {
    pub fn read(variables: impl Iterator<Item = (OsString, OsString)>) -> anyhow::Result<Self> {
        let ours = variables
            .filter_map(|(name, value)| Some((name.to_str()?.strip_prefix(PREFIX)?.to_owned(), value)));
        let ours: BTreeMap<_, _> = ours.collect();
        let text = |name: &str| ours.get(name).map(|value| value.to_string_lossy().into_owned());
        let filled = |name: &str| ours.get(name).filter(|value| !value.is_empty()).cloned();
        let wrong = |name: &str, value: &str, what: &str| format!("{PREFIX}{name}: {value:?} is not {what}");
        let port = |name: &str| {
            text(name)
                .map(|value| integer(&value).with_context(|| wrong(name, &value, "a port number")))
                .transpose()
        };
        let max_message = text("MAX_MESSAGE").map(|value| {
            let bytes = integer::<u64>(&value).filter(|bytes| *bytes > 0);
            bytes.with_context(|| wrong("MAX_MESSAGE", &value, "a number of bytes"))
        });
        let key_file = filled("SECRET_FILE").map(PathBuf::from);
        let key = filled("SECRET").filter(|_| key_file.is_none()).map(|key| Key::new(key.into_vec()));
        Ok(Self {
            is_stand_in: !ours.is_empty(),
            host: text("HOST"),
            port: port("PORT")?,
            is_status_off: text("STATUS_ENABLED")
                .is_some_and(|value| !["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str())),
            status_host: text("STATUS_HOST"),
            status_port: port("STATUS_PORT")?,
            max_message: max_message.transpose()?,
            key: key.transpose().with_context(|| format!("{PREFIX}SECRET"))?,
            key_file,
        })
    }

    /// As they are now.
    pub fn keys(&self) -> anyhow::Result<Vec<Key>> {
        let Some(path) = &self.key_file else { return Ok(self.key.iter().cloned().collect()) };
        let keys = manifests::read_file(path)
            .and_then(|text| parse_keys(text).with_context(|| path.display().to_string()));
        keys.with_context(|| format!("{PREFIX}SECRET_FILE"))
    }

    /// Adds what the variables say to what the manifests say.
    pub fn amend(&self, resources: &mut Resources, keys: &[Key]) -> anyhow::Result<()> {
        if let (Some(bytes), Ok(spec)) = (self.max_message, &mut resources.switch.spec) {
            spec.max_message = ByteSize(bytes).min(turnout_model::LARGEST_MESSAGE);
        }
        if !keys.is_empty() {
            ensure!(
                resources.switch_secrets.iter().all(|secret| secret.name != SWITCH_SECRET),
                "the key in {PREFIX}SECRET or {PREFIX}SECRET_FILE is SwitchSecret {SWITCH_SECRET}, and the \
                 manifests have one of that name too: rename it, or unset the variable"
            );
            resources.switch_secrets.push(Resource::new(SWITCH_SECRET, SwitchSecretSpec::default()));
            resources.keys.insert(SWITCH_SECRET.to_owned(), keys.to_vec());
        }
        Ok(())
    }

    /// Development mode's condition.
    pub fn require_loopback(&self) -> anyhow::Result<()> {
        let status_host = self.status_host.as_ref().filter(|_| !self.is_status_off);
        for (variable, host) in [("HOST", self.host.as_ref()), ("STATUS_HOST", status_host)] {
            let Some(host) = host else { continue };
            ensure!(
                resolve(variable, host).is_ok_and(|addresses| addresses.iter().all(IpAddr::is_loopback)),
                "{PREFIX}{variable}: without a key the switch will not listen on {host:?}: set \
                 {PREFIX}SECRET or {PREFIX}SECRET_FILE, or use a loopback address"
            );
        }
        Ok(())
    }

    /// Of the main EDRI port. `host` is that of the switch's other ports.
    pub fn main_address(&self, host: IpAddr, port: Option<u16>) -> anyhow::Result<SocketAddr> {
        Ok((address("HOST", self.host.as_deref(), host)?, port.or(self.port).unwrap_or(8899)).into())
    }

    pub fn bind_status(&self, host: IpAddr, port: Option<u16>) -> anyhow::Result<Option<TcpListener>> {
        if self.is_status_off {
            return Ok(None);
        }
        let port = port.or(self.status_port).unwrap_or(8898);
        let host = address("STATUS_HOST", self.status_host.as_deref(), host);
        self.tolerate(host.and_then(|host| listen::bind("status", (host, port).into())))
    }

    /// Binds a port that EDRI's switch does without, and so its stand-in too if it has to.
    pub fn bind_extra(
        &self,
        interface: &'static str,
        address: SocketAddr,
    ) -> anyhow::Result<Option<TcpListener>> {
        self.tolerate(listen::bind(interface, address))
    }

    fn tolerate(&self, bound: anyhow::Result<TcpListener>) -> anyhow::Result<Option<TcpListener>> {
        match bound {
            Err(error) if self.is_stand_in => {
                tracing::warn!(error = format!("{error:#}"), "running on without a port");
                Ok(None)
            }
            bound => bound.map(Some),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> anyhow::Result<Environment> {
        Environment::read(
            variables.iter().map(|(name, value)| (format!("{PREFIX}{name}").into(), value.into())),
        )
    }

    #[test]
    fn integers_are_read_as_python_reads_them() {
        for text in ["8899", " 8899\n", "+8_899", "08899"] {
            assert_eq!(integer::<u16>(text), Some(8899), "{text:?}");
        }
        for text in ["", " ", "_1", "1_", "1__0", "+_1", "1_-0", "0x10", "1.0", "-1", "65536", "++1"] {
            assert_eq!(integer::<u16>(text), None, "{text:?}");
        }
    }

    #[test]
    fn a_key_is_taken_as_given_and_an_empty_one_is_none() {
        let spaced = " 0123456789abcdef0123456789abcdef ";
        assert_eq!(
            read(&[("SECRET", spaced), ("SECRET_FILE", "")]).unwrap().keys().unwrap(),
            [Key::new(spaced).unwrap()]
        );
        assert_eq!(read(&[("SECRET", "")]).unwrap().keys().unwrap(), []);
        assert!(read(&[("SECRET", "short"), ("SECRET_FILE", "keys")]).unwrap().key.is_none());
    }

    #[test]
    fn only_the_usual_words_leave_the_status_port_on() {
        for (value, is_off) in [("1", false), ("YES", false), ("On", false), ("", true), ("enabled", true)] {
            assert_eq!(read(&[("STATUS_ENABLED", value)]).unwrap().is_status_off, is_off, "{value:?}");
        }
    }

    #[test]
    fn the_defaults_are_those_of_edri() {
        let (unset, loopback) = (read(&[]).unwrap(), Ipv4Addr::LOCALHOST.into());
        assert_eq!(unset.main_address(loopback, None).unwrap().to_string(), "127.0.0.1:8899");
        let named = read(&[("HOST", "localhost"), ("PORT", "9")]).unwrap();
        assert_eq!(
            named.main_address(Ipv4Addr::UNSPECIFIED.into(), None).unwrap().to_string(),
            "127.0.0.1:9"
        );
    }
}
