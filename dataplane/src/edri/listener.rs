//! The two EDRI ports: the handshake, and whom to admit.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use foldhash::HashMap;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpStream},
    time::Instant,
};
use turnout_client::net::{self, Hello, NetError};
use turnout_wire::{Code, Fault, frame::Version, handshake::Proven};

use super::{Hub, session};
use crate::{
    access::Credential,
    listen,
    switch::{Mode, Switch},
};

/// The protocol has no heartbeat, and a router that vanished must not count as connected for ever.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

pub struct Port {
    switch: Switch,
    is_main: bool,
    /// The version on the main port, if the command line chose it.
    chosen: Option<u8>,
    failures: Mutex<Failures>,
}

/// Serves the chosen version on the main port, or the other version on the other.
pub fn listen(hub: &Arc<Hub>, listener: TcpListener, is_main: bool, chosen: Option<u8>) {
    let (port, shared) = (Arc::new(Port::new(&hub.switch, is_main, chosen)), hub.clone());
    listen::accept(&hub.switch, "edri", listener, move |_, tcp, peer| {
        port.clone().serve(shared.clone(), tcp, SocketAddr::new(peer.ip().to_canonical(), peer.port()))
    });
}

pub fn keep_alive(tcp: &TcpStream) {
    if let Err(error) = SockRef::from(tcp).set_tcp_keepalive(&KEEPALIVE) {
        tracing::debug!(%error, "cannot turn keepalive on");
    }
}

impl Port {
    pub fn new(switch: &Switch, is_main: bool, chosen: Option<u8>) -> Self {
        Self { switch: switch.clone(), is_main, chosen, failures: Mutex::default() }
    }

    pub fn version(&self) -> Version {
        let on_main = self.chosen.unwrap_or_else(|| self.switch.config().settings.edri_version);
        if (on_main == 1) == self.is_main { Version::Edri1 } else { Version::Edri2 }
    }

    /// The handshake, as far as HELLO_ACCEPT. A client that fails it is counted and logged.
    pub async fn greet(
        &self,
        tcp: TcpStream,
        peer: SocketAddr,
        version: Version,
    ) -> Option<(Hello, Credential, Proven)> {
        keep_alive(&tcp);
        let hello = self.switch.stopping.run_until_cancelled(net::accept_edri(tcp, version)).await?;
        let hello = hello.inspect_err(|error| self.note_failed_hello(peer, version, error)).ok()?;
        let Some((credential, proven)) = hello.identify(self.switch.credentials(&self.switch.config()))
        else {
            let cause = match self.switch.mode {
                Mode::Development => "it has a key, and none is needed here: unset its EDRI_SWITCH_SECRET",
                Mode::Authenticated => "its key is not one of this switch's",
            };
            self.refuse(peer, &Fault::new(Code::Unauthenticated, cause));
            return None;
        };
        Some((hello, credential, proven))
    }

    async fn serve(self: Arc<Self>, hub: Arc<Hub>, tcp: TcpStream, peer: SocketAddr) {
        let (switch, version) = (&self.switch, self.version());
        let Some((hello, credential, proven)) = self.greet(tcp, peer, version).await else { return };
        let (router, owner, max_payload) =
            (proven.router, credential.client.name.clone(), switch.config().settings.max_message);
        // Every refusal comes before HELLO_ACCEPT: a Connector survives none that comes after.
        let (seat, greeting) = match hub.join(owner.clone(), router, peer).await {
            Ok(joined) => joined,
            Err(fault) => return self.refuse(peer, &fault),
        };
        let connection = match Box::pin(hello.admit(proven, max_payload)).await {
            Ok(connection) => connection,
            Err(error) => return self.note_failed_hello(peer, version, &error),
        };
        let name = format!("{} (edri router {router})", peer.ip());
        let _in_use = switch.key_use.connect(&credential.key, peer.ip(), name);
        tracing::info!(%router, %peer, switch_secret = %owner, version = version as u8, "router connected");
        Box::pin(session::run(seat, greeting, credential, connection, version)).await;
    }

    fn count_failure(&self, peer: SocketAddr, code: Option<Code>) -> u32 {
        let mut failures = self.failures.lock().unwrap_or_else(PoisonError::into_inner);
        failures.count(peer.ip(), code, Instant::now())
    }

    fn refuse(&self, peer: SocketAddr, fault: &Fault) {
        self.switch.metrics.count_refused_request("edri", fault.code);
        if self.count_failure(peer, Some(fault.code)) == 1 {
            tracing::warn!(%peer, cause = fault.message, "refused an EDRI router");
        }
    }

    fn note_failed_hello(&self, peer: SocketAddr, version: Version, error: &NetError) {
        let left_silently = match error {
            NetError::Io(error) => matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe),
            error => matches!(error, NetError::Closed),
        };
        if !left_silently {
            return self.refuse(peer, &Fault::new(Code::BadRequest, error));
        }
        if self.count_failure(peer, None) == Failures::SILENT_BEFORE_HINT {
            let (other, releases) = if version == Version::Edri1 { (2, "2026.10") } else { (1, "2026.9") };
            let hint = format!(
                "this port speaks {version}, and a Connector of edri {releases} leaves like this, blaming its \
                 secret: give it the port of version {other}, or swap the ports with --edri-version"
            );
            tracing::warn!(%peer, hint, "a client keeps leaving without a hello");
        }
    }
}

/// Recent failed handshakes by address and cause, so that a client that retries for ever is logged
/// only now and then.
#[derive(Default)]
struct Failures {
    since: Option<Instant>,
    counts: HashMap<(IpAddr, Option<Code>), u32>,
}

impl Failures {
    const SILENT_BEFORE_HINT: u32 = 3;
    const PERIOD: Duration = Duration::from_secs(600);
    const MAX_ENTRIES: usize = 1024;

    /// How many there have been in this period; 0 if there is no room to keep count.
    fn count(&mut self, from: IpAddr, code: Option<Code>, now: Instant) -> u32 {
        if self.since.is_none_or(|since| now.duration_since(since) >= Self::PERIOD) {
            *self = Self { since: Some(now), ..Self::default() };
        }
        if self.counts.len() >= Self::MAX_ENTRIES && !self.counts.contains_key(&(from, code)) {
            return 0;
        }
        let count = self.counts.entry((from, code)).or_default();
        *count = count.saturating_add(1);
        *count
    }
}
