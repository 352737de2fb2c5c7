//! A router whose sidecar carries it over the link port, and so over TLS. It speaks version 2.

use std::{net::SocketAddr, sync::Arc};

use turnout_client::net::Connection;
use turnout_wire::{
    Fault, Uuid,
    frame::Version,
    link::{Reply, Welcome},
};

use super::{
    Hub,
    hub::{Greeting, Seat},
    session,
};
use crate::{access::Credential, link::HEARTBEAT};

pub struct Carried {
    seat: Seat,
    greeting: Greeting,
    credential: Credential,
}

impl Carried {
    pub async fn join(
        hub: &Arc<Hub>,
        credential: Credential,
        router: Uuid,
        from: SocketAddr,
    ) -> Result<Self, Fault> {
        let from = SocketAddr::new(from.ip().to_canonical(), from.port());
        let (seat, greeting) = hub.join(credential.client.name.clone(), router, from).await?;
        Ok(Self { seat, greeting, credential })
    }

    pub async fn serve(self, mut connection: Connection) {
        let Self { seat, greeting, credential } = self;
        let (switch, router, peer) = (seat.hub.switch.clone(), seat.router.id, seat.line.peer);
        let max_message = switch.config().settings.max_message;
        connection.reader.set_limit(max_message);
        connection.writer.queue(&Reply::Welcome(Welcome::new(max_message, HEARTBEAT)));
        let name = format!("{} (edri router {router}, by sidecar)", peer.ip());
        let _in_use = switch.key_use.connect(&credential.key, peer.ip(), name);
        tracing::info!(%router, %peer, switch_secret = %credential.client.name, "router connected by sidecar");
        session::run(seat, greeting, credential, connection, Version::Edri2).await;
    }
}
