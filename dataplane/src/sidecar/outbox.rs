//! The outbox: a small switch of the sidecar's own, whose only destination is a link to the real one.
//!
//! It has a Route for each name that the application publishes under, `app:NAME` and `app:NAME/*` to
//! `switch:NAME`, so that a full queue behind one name delays no other. What the switch refuses for good
//! becomes a dead letter here, which the admin commands find by `--data-dir`.

use std::{collections::BTreeSet, path::Path, sync::Arc, time::Duration};

use sha2::{Digest, Sha256};
use tokio::sync::oneshot;
use turnout_model::{
    APP, AddressSpec, Config, LinkSpec, Resource, Resources, RouteSpec, Span, SwitchSpec, TransportSpec,
    compile,
};
use turnout_wire::{Address, Code, Fault, Outcome};

use super::{lenient, upstream::Upstream};
use crate::{
    admin,
    engine::{Command, Publish, Snapshot, Worker},
    metrics::Metrics,
    switch::{Mode, Switch},
    transports::{
        link::{Link, Role},
        plugin::Plugins,
    },
};

const LINK: &str = "switch";
const MAX_NAMES: usize = 256;
const BETWEEN_LOOKS: Duration = Duration::from_millis(20);

pub struct Outbox {
    pub switch: Switch,
    worker: Worker,
    door: Door,
}

/// Where publishes go in.
#[derive(Clone)]
pub struct Door {
    switch: Switch,
    names: BTreeSet<String>,
    max_message: Option<usize>,
}

fn route(name: &str) -> Option<Resource<RouteSpec>> {
    let address = |protocol, endpoint: &str| Address::new(protocol, endpoint).ok().map(AddressSpec);
    let sources = vec![address(APP, name)?, address(APP, &format!("{name}/*"))?];
    // A name that Kubernetes would refuse for a Route is still a good address.
    let title =
        if turnout_model::is_name(name) { name.to_owned() } else { hex::encode(&Sha256::digest(name)[..16]) };
    let is_plain = !name.contains('*') && name.trim() == name;
    is_plain.then_some(Resource::new(title, RouteSpec::new(sources, vec![address(LINK, name)?])))
}

fn config(names: &BTreeSet<String>, max_message: Option<usize>) -> Config {
    // Declared only so that the Routes are valid: the sidecar runs the link itself.
    let link = LinkSpec {
        address: "switch:1".into(),
        secret_name: LINK.into(),
        server_name: None,
        max_hops: 1,
        allow_emergency: false,
    };
    let transport = serde_json::json!({"name": LINK, "link": link});
    let transports = serde_json::from_value::<TransportSpec>(transport).into_iter().collect();
    // Only the message's own TTL applies here. The Route's starts at the switch.
    let switch =
        Resource::new("outbox", SwitchSpec { ttl: Span(Span::MAX), transports, ..lenient(max_message) });
    let routes = names.iter().filter_map(|name| route(name)).collect();
    compile(&Resources { switch, routes, ..Resources::default() }, None)
}

fn waiting(snapshot: &Snapshot) -> u64 {
    snapshot.lanes.iter().map(|lane| lane.pending + lane.attempting).sum()
}

impl Outbox {
    pub async fn open(directory: &Path, metrics: Arc<Metrics>, upstream: &Upstream) -> anyhow::Result<Self> {
        let (engine, worker) = Worker::start(directory, metrics.clone()).await?;
        let switch = Switch::new(engine, metrics, Mode::Development, Plugins::none());
        let lanes = switch.engine.snapshot().await?.lanes;
        if let Some(lane) = lanes.iter().find(|lane| lane.key.destination.protocol() != LINK) {
            worker.stop().await?;
            anyhow::bail!(
                "{} is a switch's data directory, not an outbox: it holds messages for {}",
                directory.display(),
                lane.key.destination
            );
        }
        let names = lanes.iter().map(|lane| lane.key.destination.endpoint().to_owned()).collect();
        switch.apply(config(&names, None).into()).await?;
        let door = Door { switch: switch.clone(), names, max_message: None };
        admin::start(&switch, directory, None).await?;
        let link = Link::new(switch.clone(), LINK.into(), Role::Outbox);
        switch.spawn(link.keep_up(upstream.options(), switch.stopping.clone()));
        Ok(Self { switch, worker, door })
    }

    pub fn door(&self) -> Door {
        self.door.clone()
    }

    /// Returns once all is forwarded.
    pub async fn flush(&self) {
        while self.switch.engine.snapshot().await.is_ok_and(|snapshot| waiting(&snapshot) > 0) {
            tokio::time::sleep(BETWEEN_LOOKS).await;
        }
    }

    pub async fn close(self) -> anyhow::Result<()> {
        self.switch.drain().await;
        if let Ok(snapshot) = self.switch.engine.snapshot().await {
            let (waiting, dead_letters) = (
                waiting(&snapshot),
                snapshot.lanes.iter().flat_map(|lane| lane.letters.values()).sum::<u64>(),
            );
            if waiting + dead_letters > 0 {
                tracing::warn!(
                    waiting,
                    dead_letters,
                    "messages stay in the outbox, for the next sidecar on this volume"
                );
            }
        }
        self.worker.stop().await
    }
}

impl Door {
    pub async fn set_max_message(&mut self, bytes: usize) {
        self.max_message = Some(bytes);
        self.configure().await.ok();
    }

    pub async fn publish(&mut self, publish: Publish, done: oneshot::Sender<Vec<Outcome>>) {
        match self.make_way(&publish.source).await {
            Ok(()) => self.switch.engine.send(Command::Publish(publish, done)),
            Err(fault) => drop(done.send(vec![Outcome::Refused(fault); publish.messages.len()])),
        }
    }

    async fn make_way(&mut self, source: &Address) -> Result<(), Fault> {
        let name = source.endpoint().split('/').next().unwrap_or_default();
        if self.names.contains(name) {
            return Ok(());
        }
        let cause = if route(name).is_none() {
            format!(
                "an outbox cannot take {source}: before any slash it needs a name, with no * and no space around it"
            )
        } else if self.names.len() >= MAX_NAMES {
            format!("an outbox takes {MAX_NAMES} names, and has no room for {source}: use app:NAME/MORE")
        } else {
            self.names.insert(name.to_owned());
            return self.configure().await.inspect_err(|_| drop(self.names.take(name)));
        };
        self.switch.metrics.count_refused_publish(Code::BadRequest);
        Err(Fault::new(Code::BadRequest, cause))
    }

    async fn configure(&self) -> Result<(), Fault> {
        self.switch.apply(config(&self.names, self.max_message).into()).await
    }
}
