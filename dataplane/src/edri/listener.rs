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
use turnout_client::net::{self, NetError};
use turnout_wire::{Code, Fault, frame::Version};

use super::{Hub, session};
use crate::listen;

/// The protocol has no heartbeat, and a router that vanished must not count as connected for ever.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

struct Port {
    hub: Arc<Hub>,
    is_main: bool,
    /// The version on the main port, if the command line chose it.
    chosen: Option<u8>,
    failures: Mutex<Failures>,
}

/// Serves the chosen version on the main port, or the other version on the other.
pub fn listen(hub: &Arc<Hub>, listener: TcpListener, is_main: bool, chosen: Option<u8>) {
    let port = Arc::new(Port { hub: hub.clone(), is_main, chosen, failures: Mutex::default() });
    listen::accept(&hub.switch, "edri", listener, move |_, tcp, peer| {
        port.clone().serve(tcp, SocketAddr::new(peer.ip().to_canonical(), peer.port()))
    });
}

impl Port {
    fn version(&self) -> Version {
        let on_main = self.chosen.unwrap_or_else(|| self.hub.switch.config().settings.edri_version);
        if (on_main == 1) == self.is_main { Version::Edri1 } else { Version::Edri2 }
    }

    async fn serve(self: Arc<Self>, tcp: TcpStream, peer: SocketAddr) {
        let (switch, version) = (&self.hub.switch, self.version());
        if let Err(error) = SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE) {
            tracing::debug!(%peer, %error, "cannot turn keepalive on");
        }
        let hello = match switch.stopping.run_until_cancelled(net::accept_edri(tcp, version)).await {
            None => return,
            Some(Ok(hello)) => hello,
            Some(Err(error)) => return self.note_failed_hello(peer, version, &error),
        };
        let config = switch.config();
        let Some((credential, proven)) = hello.identify(switch.credentials(&config)) else {
            return self
                .refuse(peer, &Fault::new(Code::Unauthenticated, "its key is not one of this switch's"));
        };
        let (router, owner, max_payload) =
            (proven.router, credential.client.name.clone(), config.settings.max_message);
        drop(config);
        // Every refusal comes before HELLO_ACCEPT: a Connector survives none that comes after.
        let (seat, greeting) = match self.hub.join(owner.clone(), router, peer).await {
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
        self.hub.switch.metrics.count_refused_request("edri", fault.code);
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
