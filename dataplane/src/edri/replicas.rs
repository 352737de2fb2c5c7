//! Routers that are connected to other replicas.
//!
//! Mailboxes are in the store, which replicas share, so any of them can send to any router that it knows
//! of. Each shares a [`Presence`] for each of its own routers, and enters the others' in its registry.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc::UnboundedReceiver, time::Instant};
use turnout_wire::{Bytes, Text, Uuid};

use super::{
    hub::{Hub, SAVED_PREFIX},
    registry::{Entry, Line, Registry, Router},
};
use crate::{
    engine::{Change, wall_clock},
    store::Millis,
};

const PREFIX: &str = "edri/";
const PRESENCE_PREFIX: &str = "edri/line/";
const PAUSE_WHILE_THE_STORE_IS_DOWN: Duration = Duration::from_millis(250);
/// Once the store has been down for longer than an election takes, routers may do better elsewhere.
const BEFORE_SENDING_ROUTERS_AWAY: Duration = Duration::from_secs(3);
/// How often, and after how long, the others are told that a router takes nothing.
const STALL: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Presence {
    owner: Text,
    first_seen: Millis,
    line: Text,
    peer: SocketAddr,
    since: Millis,
    demands: Option<Vec<u8>>,
    told: Vec<Text>,
    is_stalled: bool,
}

fn presence_key(id: Uuid) -> String {
    format!("{PRESENCE_PREFIX}{id}")
}

fn is_stalled(router: &Router) -> bool {
    router.pace().silent_since.is_some_and(|since| since.elapsed() >= STALL)
}

fn local_line(entry: &Entry) -> Option<&Arc<Line>> {
    entry.line().filter(|line| !line.is_remote)
}

impl Hub {
    fn is_shared(&self) -> bool {
        self.switch.config().settings.jetstream.is_some()
    }

    /// Tells the other replicas how a router of this one stands. Call it with the registry locked.
    pub(super) fn show(&self, registry: &Registry, id: Uuid) {
        if !self.is_shared() {
            return;
        }
        let presence = registry.get(id).and_then(|entry| {
            let (router, line) = (&entry.router, local_line(entry)?);
            let presence = Presence {
                owner: router.owner.clone(),
                first_seen: router.first_seen,
                line: line.name.clone(),
                peer: line.peer,
                since: line.since,
                demands: entry.demands.as_deref().map(<[u8]>::to_vec),
                told: entry.told.clone(),
                is_stalled: entry.is_stalled,
            };
            postcard::to_extend(&presence, Vec::new()).ok()
        });
        self.switch.engine.share(presence_key(id), presence);
    }

    /// A notice from router `from` did not get into the mailbox of `line`, which must hear its DEMANDS again.
    pub(super) fn lost_notice(&self, from: Uuid, line: &Line) {
        if !line.is_remote {
            return line.missed_notice.notify_one();
        }
        let mut registry = self.registry();
        if let Some(entry) = registry.get_mut(from).filter(|entry| local_line(entry).is_some()) {
            entry.told.retain(|name| *name != line.name);
            self.show(&registry, from);
        }
    }

    /// Takes in all that the store knows of routers, unless it is down. Returns the changes that follow.
    pub(super) async fn load(&self) -> Option<UnboundedReceiver<Vec<Change>>> {
        let mut changes = self.switch.engine.watch(PREFIX.into());
        let mut all = changes.recv().await?;
        let (mut registry, keys) =
            (self.registry(), HashSet::from_iter(all.iter().map(|(key, _)| key.clone())));
        for entry in registry.connected(|_| true) {
            let id = entry.router.id;
            all.extend((!keys.contains(&presence_key(id))).then(|| (presence_key(id), None)));
            if local_line(entry).is_some() && !keys.contains(&format!("{SAVED_PREFIX}{id}")) {
                drop(self.save(&entry.router, None));
            }
        }
        self.take(&mut registry, all);
        Some(changes)
    }

    pub(super) async fn follow(self: Arc<Self>, mut changes: Option<UnboundedReceiver<Vec<Change>>>) {
        let mut look = tokio::time::interval(STALL);
        loop {
            while let Some(feed) = &mut changes {
                tokio::select! {
                    next = feed.recv() => match next {
                        Some(next) => self.take(&mut self.registry(), next),
                        None => changes = None,
                    },
                    _ = look.tick(), if self.is_shared() => self.show_stalls(),
                }
            }
            let down_since = Instant::now();
            while changes.is_none() {
                if self.is_shared() && down_since.elapsed() >= BEFORE_SENDING_ROUTERS_AWAY {
                    self.registry()
                        .connected(|_| true)
                        .filter_map(local_line)
                        .for_each(|line| line.replaced.cancel());
                }
                tokio::time::sleep(PAUSE_WHILE_THE_STORE_IS_DOWN).await;
                changes = self.load().await;
            }
        }
    }

    fn show_stalls(&self) {
        let mut registry = self.registry();
        let own = registry.connected(|_| true).filter(|entry| local_line(entry).is_some());
        for id in Vec::from_iter(
            own.filter(|entry| entry.is_stalled != is_stalled(&entry.router)).map(|entry| entry.router.id),
        ) {
            registry.get_mut(id).into_iter().for_each(|entry| entry.is_stalled = !entry.is_stalled);
            self.show(&registry, id);
        }
    }

    fn take(&self, registry: &mut Registry, mut changes: Vec<Change>) {
        // Who is connected comes first, or they would be taken for away.
        changes.sort_by_key(|(key, _)| !key.starts_with(PRESENCE_PREFIX));
        for (key, value) in changes {
            match key.strip_prefix(PRESENCE_PREFIX).map(str::parse) {
                Some(Ok(id)) => {
                    self.meet(registry, id, value.and_then(|value| postcard::from_bytes(&value).ok()))
                }
                Some(Err(_)) => {}
                None => self.restore(registry, key, value),
            }
        }
        self.update_gauges(registry);
        self.departed.notify_one();
    }

    fn meet(&self, registry: &mut Registry, id: Uuid, presence: Option<Presence>) {
        let known = registry.get(id).and_then(Entry::line).cloned();
        let own = known.as_ref().filter(|line| !line.is_remote);
        let presence = match (presence, own) {
            (Some(presence), Some(own)) if presence.line == own.name => return,
            (Some(presence), own)
                if own.is_none_or(|own| (presence.since, &presence.line) > (own.since, &own.name)) =>
            {
                presence
            }
            // Ours is the newer connection, and its presence was overwritten or withdrawn.
            (_, Some(_)) => return self.show(registry, id),
            (_, None) => {
                if known.is_some_and(|line| registry.leave(id, &line, wall_clock())) {
                    registry.get(id).inspect(|entry| entry.router.pace().silent_since = Some(Instant::now()));
                }
                return;
            }
        };
        let Presence { owner, first_seen, line: name, peer, since, demands, told, is_stalled } = presence;
        if known.as_ref().is_none_or(|line| line.name != name) {
            let line = Arc::new(Line { name, since, is_remote: true, ..Line::new(peer) });
            if Router::new(id, owner, first_seen).is_none_or(|router| registry.join(router, line).is_err()) {
                return;
            }
            own.inspect(|_| self.show(registry, id));
        }
        let Some(entry) = registry.get_mut(id) else { return };
        {
            let mut pace = entry.router.pace();
            pace.silent_since = is_stalled.then(|| pace.silent_since.unwrap_or_else(Instant::now));
        }
        let demands = demands.map(Bytes::from);
        let is_news = demands.is_some() && (&demands, &told) != (&entry.demands, &entry.told);
        (entry.demands, entry.told) = (demands, told);
        if is_news {
            self.tell_the_untold(registry, id);
        }
    }

    /// Its own replica sends a router's DEMANDS only to the connections that it has heard of by then.
    fn tell_the_untold(&self, registry: &Registry, id: Uuid) {
        let (Some(source), config) = (registry.get(id), self.switch.config()) else { return };
        let told = HashSet::from_iter(&source.told);
        let audience = registry.connected(|other| config.edri_reaches(other, &source.router.owner));
        audience
            .filter_map(local_line)
            .filter(|line| !told.contains(&line.name))
            .for_each(|line| line.missed_notice.notify_one());
    }
}
