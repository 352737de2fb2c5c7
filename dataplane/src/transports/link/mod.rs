//! A link to another switch: `NAME:X` here is `app:X` there, both ways over one connection that we dial.
//!
//! Each endpoint that the Routes name has a `pump` of its own, `outbound` or `inbound`, so that one
//! endpoint's trouble delays no other. Nothing is kept across connections: when one breaks, both switches
//! take back what was not settled, and the message ids make the resend harmless.

mod inbound;
mod outbound;
mod pump;

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use turnout_client::{Authority, Client, Error, Options, Status};
use turnout_model::{Config, LinkLogin, LinkSpec, SourcePattern, Transport};
use turnout_wire::{Address, Bytes, Text, link::Peer};

use self::{inbound::Inbound, outbound::Outbound, pump::pump};
use super::presence::{Backoff, TransportUp};
use crate::switch::Switch;

/// For what is under way to be answered, and again for the settlements to be confirmed.
const TIME_TO_FINISH: Duration = Duration::from_secs(3);
/// A connection that ends sooner does not shorten the wait before the next.
const STEADY: Duration = Duration::from_secs(5);

/// What this end is to the far switch.
pub enum Role {
    Switch(LinkSpec),
    /// A sidecar's outbox, which publishes as the application would have.
    Outbox,
}

pub struct Link {
    switch: Switch,
    name: Text,
    role: Role,
    /// How many pumps share the link's memory.
    pumps: AtomicUsize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Direction {
    Out,
    In,
}

impl Direction {
    fn label(self) -> &'static str {
        if self == Self::Out { "out" } else { "in" }
    }
}

pub async fn run(
    switch: Switch,
    transport: Transport,
    spec: LinkSpec,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let LinkLogin { keys, authority } = spec.login(&transport.secrets)?;
    let options = watch::Sender::new(Options {
        key: keys.first().map(|key| Bytes::copy_from_slice(key.as_bytes())),
        authority: authority.map(|pem| Authority::from_pem(pem.as_bytes())).transpose()?,
        server_name: spec.server_name.clone(),
        peer: Peer::Switch,
        ..Options::new(&spec.address)
    });
    Link::new(switch, transport.name, Role::Switch(spec)).keep_up(options.subscribe(), stop).await;
    Ok(())
}

/// The link's addresses in the Routes. A wildcard source names no queue that could be fetched.
fn endpoints(config: &Config, link: &str) -> HashSet<(Direction, Address)> {
    let named = config.routes().flat_map(|route| {
        let sources = route.spec.sources.iter().map(|source| (Direction::In, &source.0));
        sources.chain(route.spec.destinations.iter().map(|destination| (Direction::Out, &destination.0)))
    });
    named
        .filter(|(_, address)| address.protocol() == link)
        .filter(|(_, address)| matches!(SourcePattern::of(address), SourcePattern::Exact(_)))
        .map(|(direction, address)| (direction, address.clone()))
        .collect()
}

impl Link {
    pub fn new(switch: Switch, name: Text, role: Role) -> Arc<Self> {
        Arc::new(Self { switch, name, role, pumps: AtomicUsize::new(1) })
    }

    /// Stays connected until `stop`. New options get a new connection.
    pub async fn keep_up(self: Arc<Self>, mut options: watch::Receiver<Options>, stop: CancellationToken) {
        let (mut presence, mut backoff) =
            (TransportUp::new(&self.switch.metrics, &self.name), Backoff::default());
        loop {
            let current = Options { give_up_after: Duration::ZERO, ..options.borrow_and_update().clone() };
            let Some(connected) = stop.run_until_cancelled(Client::connect(current)).await else { return };
            let ended = match connected {
                Ok(client) => {
                    presence.up();
                    let (since, leave) = (Instant::now(), stop.run_until_cancelled(options.changed()));
                    let ended = self.carry(client, leave).await;
                    if since.elapsed() >= STEADY {
                        backoff = Backoff::default();
                    }
                    ended
                }
                Err(error) => Err(error),
            };
            if let Err(error) = ended {
                presence.down(error);
                stop.run_until_cancelled(sleep(backoff.next_wait())).await;
            }
        }
    }

    /// Runs a pump for each endpoint, until the connection breaks or it is time to `leave`.
    async fn carry(self: &Arc<Self>, client: Client, leave: impl Future) -> Result<(), Error> {
        let (tasks, abandon) = (TaskTracker::new(), CancellationToken::new());
        let (mut configs, mut status) = (self.switch.watch_config(), client.status());
        let (mut running, mut leave) = (HashMap::new(), std::pin::pin!(leave));
        let broken = loop {
            let wanted = endpoints(&configs.borrow_and_update(), &self.name);
            self.pumps.store(wanted.len().max(1), Ordering::Relaxed);
            running.retain(|endpoint, _| wanted.contains(endpoint));
            for endpoint in wanted {
                running.entry(endpoint).or_insert_with_key(|(direction, address)| {
                    let stop = CancellationToken::new();
                    let pump = self.clone().pump(*direction, address.clone(), client.clone(), stop.clone());
                    tasks.spawn(abandon.clone().run_until_cancelled_owned(pump));
                    stop.drop_guard()
                });
            }
            tokio::select! {
                _ = configs.changed() => {}
                _ = &mut leave => break None,
                error = failure(&mut status) => break Some(error),
            }
        };
        drop(running);
        tasks.close();
        timeout(TIME_TO_FINISH, tasks.wait()).await.ok();
        abandon.cancel();
        timeout(TIME_TO_FINISH, client.close()).await.ok();
        broken.map_or(Ok(()), Err)
    }

    async fn pump(
        self: Arc<Self>,
        direction: Direction,
        address: Address,
        client: Client,
        stop: CancellationToken,
    ) {
        match direction {
            Direction::Out => pump(&self, Outbound { link: &self, address, client }, &stop).await,
            Direction::In => pump(&self, Inbound { link: &self, address, client }, &stop).await,
        }
    }
}

async fn failure(status: &mut watch::Receiver<Status>) -> Error {
    match status.wait_for(|status| matches!(status, Status::Closed(_))).await.as_deref() {
        Ok(Status::Closed(Err(Error::GaveUp { cause, .. }))) => (**cause).clone(),
        Ok(Status::Closed(Err(error))) => error.clone(),
        _ => Error::Closed,
    }
}
