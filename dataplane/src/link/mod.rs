//! The link listener: the link protocol, translated onto the engine.
//!
//! Each connection is one task, a `Session`. Its `Intake` reads frames as the memory budget allows,
//! `publish` turns a batch into the future of its answer, and `Feeds` holds the subscriptions.

mod feeds;
mod intake;
mod publish;
mod session;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    time::{timeout, timeout_at},
};
use turnout_client::net::{Connection, NetError, accept_link};
use turnout_wire::{
    Code, Fault, Uuid,
    handshake::MAX_HELLO_BYTES,
    link::{Peer, Reply, Request},
};

use self::session::Session;
pub use self::{publish::merged, session::HEARTBEAT};
use crate::{
    access::Credential,
    edri, listen,
    memory::{Output, Stalled},
    switch::Switch,
};

const INTERFACE: &str = "link";
/// For the last frames to leave, and the client to close its side.
const GOODBYE_TIME: Duration = Duration::from_secs(2);

/// Who is at the other end of a connection.
struct Caller {
    credential: Credential,
    producer: Uuid,
    peer: Peer,
}

/// Why a connection ends.
enum End {
    /// The client left, or the network failed.
    Gone(NetError),
    /// It was cut, maybe in the middle of a frame.
    Stalled,
    /// For something that the client did or lacks. It is counted.
    Refused(Fault),
    /// The switch is stopping or cannot write. The client should come back.
    Unavailable(Fault),
}

impl From<NetError> for End {
    fn from(error: NetError) -> Self {
        match error {
            NetError::Io(error) if Stalled::caused(&error) => Self::Stalled,
            NetError::Closed | NetError::Io(_) | NetError::Silent(_) => Self::Gone(error),
            _ => Self::Refused(Fault::new(Code::BadRequest, error)),
        }
    }
}

/// `routers` is where the EDRI routers go that sidecars carry here.
pub fn start(switch: &Switch, listener: TcpListener, routers: Option<Arc<edri::Hub>>) {
    listen::accept(switch, INTERFACE, listener, move |switch, tcp, from| {
        serve(switch, tcp, from, routers.clone())
    });
}

async fn serve(switch: Switch, tcp: TcpStream, from: SocketAddr, routers: Option<Arc<edri::Hub>>) {
    edri::keep_alive(&tcp);
    let (mut connection, caller) =
        match switch.stopping.run_until_cancelled(Box::pin(admit(&switch, tcp))).await {
            Some(Ok(admitted)) => admitted,
            Some(Err(end)) => return record(&switch, &end, from),
            None => return,
        };
    let mut output = Output::new(&switch.engine.unsent);
    let end = if caller.peer == Peer::Router {
        let joined = match &routers {
            Some(hub) => edri::Carried::join(hub, caller.credential, caller.producer, from).await,
            None => {
                Err(Fault::new(Code::BadRequest, "this is a sidecar, and it carries only its own routers"))
            }
        };
        match joined {
            Ok(router) => return Box::pin(router.serve(connection)).await,
            Err(fault) => End::Refused(fault),
        }
    } else {
        let _in_use = switch.key_use.connect(
            &caller.credential.key,
            from.ip().to_canonical(),
            format!("{from} (link)"),
        );
        Session::new(&switch, caller, &mut connection, &mut output).run().await
    };
    record(&switch, &end, from);
    if let End::Refused(fault) | End::Unavailable(fault) = end {
        connection.writer.queue(&Reply::Error(fault));
    }
    timeout(GOODBYE_TIME, Box::pin(connection.close())).await.ok();
}

async fn admit(switch: &Switch, tcp: TcpStream) -> Result<(Connection, Caller), End> {
    let hello = accept_link(tcp, switch.tls()).await?;
    let identified = hello.identify(switch.credentials(&switch.config()));
    let Some((credential, proven)) = identified else {
        let fault = Fault::new(Code::Unauthenticated, "the key is not that of any SwitchSecret");
        hello.refuse(&fault).await;
        return Err(End::Refused(fault));
    };
    let (producer, deadline) = (proven.router, hello.deadline());
    let mut connection = hello.admit(proven, MAX_HELLO_BYTES).await?;
    match timeout_at(deadline, connection.reader.receive())
        .await
        .map_err(|_| NetError::HandshakeTimeout)??
    {
        Request::Open(peer) => Ok((connection, Caller { credential, producer, peer })),
        _ => Err(End::Refused(Fault::new(Code::BadRequest, "the first frame must be Open"))),
    }
}

fn record(switch: &Switch, end: &End, from: SocketAddr) {
    match end {
        End::Gone(error) => tracing::debug!(%from, %error, "a link connection ended"),
        End::Stalled => switch.metrics.count_stalled(from),
        End::Unavailable(fault) => tracing::debug!(%from, %fault, "ended a link connection"),
        End::Refused(fault) => {
            switch.metrics.count_refused_request(INTERFACE, fault.code);
            tracing::info!(%from, %fault, "refused a link connection");
        }
    }
}
