//! What all EDRI sessions share: the registry, kept on disk and rid of routers that stay away.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, time::Instant};
use turnout_model::Config;
use turnout_wire::{Bytes, Code, Fault, Text, Uuid};

use super::{
    counters::Counters,
    registry::{Line, Registry, Router},
};
use crate::{
    access::DEVELOPER_NAME,
    engine::wall_clock,
    store::Millis,
    switch::{Mode, Switch},
};

pub(super) const SAVED_PREFIX: &str = "edri/router/";
/// No router can come back while the switch is down, so after a start each has this long to redial.
const TIME_TO_REDIAL: Duration = Duration::from_secs(120);

/// A router on disk.
#[derive(Serialize, Deserialize)]
struct Saved {
    owner: Text,
    first_seen: Millis,
    /// `None` if it was connected when the switch last ran.
    away_since: Option<Millis>,
}

pub struct Hub {
    pub(super) switch: Switch,
    pub(super) counters: Counters,
    pub(super) started: Instant,
    registry: Mutex<Registry>,
    pub(super) departed: Notify,
}

/// A connection's place in the registry. Dropping it leaves.
pub(super) struct Seat {
    pub hub: Arc<Hub>,
    pub router: Arc<Router>,
    pub line: Arc<Line>,
}

/// The DEMANDS that a router hears first, and the config that chose them.
pub(super) struct Greeting {
    pub demands: Vec<Bytes>,
    pub config: Arc<Config>,
}

impl Hub {
    pub async fn start(switch: &Switch) -> Arc<Self> {
        let hub = Arc::new(Self {
            switch: switch.clone(),
            counters: Counters::new(&switch.metrics),
            started: Instant::now(),
            registry: Mutex::default(),
            departed: Notify::new(),
        });
        switch.spawn_until_stopping(hub.clone().follow(hub.load().await));
        switch.spawn_until_stopping(hub.clone().expire_routers());
        hub
    }

    /// Takes in a router that is on disk, or with `None` that another replica has forgotten.
    pub(super) fn restore(&self, registry: &mut Registry, key: String, value: Option<Vec<u8>>) {
        let Some(id) = key.strip_prefix(SAVED_PREFIX).and_then(|id| id.parse().ok()) else { return };
        match (registry.get(id).map(|entry| entry.line().is_some()), value) {
            (None, Some(value)) if self.restore_absentee(registry, id, &value).is_none() => self.erase(id),
            (Some(false), None) => drop(registry.remove(id)),
            _ => {}
        }
    }

    fn restore_absentee(&self, registry: &mut Registry, id: Uuid, value: &[u8]) -> Option<()> {
        let Saved { owner, first_seen, away_since } = serde_json::from_slice(value).ok()?;
        // After a change of mode no key could claim these ids, and they would be locked until they expire.
        let is_claimable = match self.switch.mode {
            Mode::Development => owner == DEVELOPER_NAME,
            Mode::Authenticated => owner != DEVELOPER_NAME || self.switch.config().client(&owner).is_some(),
        };
        let (router, now) = (Router::new(id, owner, first_seen).filter(|_| is_claimable)?, wall_clock());
        if away_since.is_none() {
            drop(self.save(&router, Some(now)));
        }
        registry.restore(router, away_since.unwrap_or(now).min(now));
        Some(())
    }

    pub(super) fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn update_gauges(&self, registry: &Registry) {
        let (connected, away) = registry.counts();
        self.counters.connected.set(connected as i64);
        self.counters.away.set(away as i64);
    }

    pub fn connected_routers(&self) -> u64 {
        self.counters.connected.get().unsigned_abs()
    }

    /// Call it with the registry locked, so that the disk sees changes in the registry's order.
    pub(super) fn save(
        &self,
        router: &Router,
        away_since: Option<Millis>,
    ) -> impl Future<Output = Result<(), Fault>> + use<> {
        let saved = Saved { owner: router.owner.clone(), first_seen: router.first_seen, away_since };
        self.switch.engine.set_state(format!("{SAVED_PREFIX}{}", router.id), serde_json::to_vec(&saved).ok())
    }

    fn erase(&self, id: Uuid) {
        drop(self.switch.engine.set_state(format!("{SAVED_PREFIX}{id}"), None));
    }

    /// Returns once the router is on disk.
    pub(super) async fn join(
        self: &Arc<Self>,
        owner: Text,
        id: Uuid,
        peer: SocketAddr,
    ) -> Result<(Seat, Greeting), Fault> {
        let router = Router::new(id, owner, wall_clock())
            .ok_or_else(|| Fault::new(Code::BadRequest, "its SwitchSecret's name makes no address"))?;
        let line = Arc::new(Line::new(peer));
        let (router, greeting, saved) = {
            let (mut registry, config) = (self.registry(), self.switch.config());
            let (router, evicted) =
                registry.join(router, line.clone()).map_err(|why| Fault::new(Code::Forbidden, why))?;
            if let Some(id) = evicted {
                self.counters.evicted_routers.inc();
                self.erase(id);
            }
            self.update_gauges(&registry);
            let demands = demands_of(&registry, id, |other| config.edri_reaches(&router.owner, other));
            self.show(&registry, id);
            let saved = self.save(&router, None);
            (router, Greeting { demands, config }, saved)
        };
        let seat = Seat { hub: self.clone(), router, line };
        saved.await?;
        Ok((seat, greeting))
    }

    async fn expire_routers(self: Arc<Self>) {
        let mut configs = self.switch.watch_config();
        loop {
            let ttl = configs.borrow_and_update().settings.mailbox_ttl;
            let wait = match ttl.min(TIME_TO_REDIAL).checked_sub(self.started.elapsed()) {
                Some(rest) => Some(rest),
                None => self.expire_due(ttl),
            };
            tokio::select! {
                () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => {}
                () = self.departed.notified(), if wait.is_none() => {}
                _ = configs.changed() => {}
            }
        }
    }

    /// Returns the time until the next router is due.
    fn expire_due(&self, ttl: Duration) -> Option<Duration> {
        let cutoff = wall_clock().saturating_sub(ttl.as_millis().try_into().unwrap_or(Millis::MAX));
        let mut registry = self.registry();
        for id in registry.expire(cutoff) {
            self.counters.expired_routers.inc();
            self.erase(id);
        }
        self.update_gauges(&registry);
        Some(Duration::from_millis(registry.earliest_departure()?.abs_diff(cutoff)))
    }
}

fn demands_of(registry: &Registry, except: Uuid, owners: impl Fn(&str) -> bool) -> Vec<Bytes> {
    let others = registry.connected(owners).filter(|entry| entry.router.id != except);
    others.filter_map(|entry| entry.demands.clone()).collect()
}

impl Seat {
    /// The DEMANDS of the other connected routers whose SwitchSecrets `owners` picks.
    pub fn demands_of(&self, owners: impl Fn(&str) -> bool) -> Vec<Bytes> {
        demands_of(&self.hub.registry(), self.router.id, owners)
    }

    /// Who should hear a notice from this router: the connected ones that may send it events. New
    /// `demands` are stored in the same step, so a router that joins meanwhile hears them just once.
    pub fn audience(&self, demands: Option<Bytes>) -> Vec<(Uuid, Arc<Line>)> {
        let (mut registry, config) = (self.hub.registry(), self.hub.switch.config());
        let Some(own) = registry.on_line(self.router.id, &self.line) else { return Vec::new() };
        let is_new = demands.is_some();
        own.demands = demands.or(own.demands.take());
        let senders = registry.connected(|other| config.edri_reaches(other, &self.router.owner));
        let others = senders.filter(|entry| entry.router.id != self.router.id);
        let audience: Vec<_> =
            others.filter_map(|entry| Some((entry.router.id, entry.line()?.clone()))).collect();
        if let Some(own) = registry.get_mut(self.router.id).filter(|_| is_new) {
            own.told = audience
                .iter()
                .filter(|(_, line)| line.is_remote)
                .map(|(_, line)| line.name.clone())
                .collect();
            self.hub.show(&registry, self.router.id);
        }
        audience
    }

    pub fn leave(&self) {
        let (hub, mut registry, now) = (&self.hub, self.hub.registry(), wall_clock());
        if !registry.leave(self.router.id, &self.line, now) {
            return;
        }
        self.router.pace().silent_since.get_or_insert_with(Instant::now);
        hub.show(&registry, self.router.id);
        // When it is the switch that leaves, the router's absence counts from the next start.
        if !hub.switch.stopping.is_cancelled() {
            drop(hub.save(&self.router, Some(now)));
        }
        hub.update_gauges(&registry);
        hub.departed.notify_one();
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.leave();
    }
}
