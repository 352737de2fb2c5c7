//! Which routers are known, whose they are, and which are connected. It is told the time.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use foldhash::HashMap;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;
use turnout_model::EDRI;
use turnout_wire::{Address, Bytes, Text, Uuid};

use crate::{engine::wall_clock, store::Millis};

/// For each SwitchSecret, so that none can push out another's routers.
pub const MAX_ROUTERS: usize = 16_384;

/// A router id, for as long as it is known.
pub struct Router {
    pub id: Uuid,
    /// The name of its SwitchSecret.
    pub owner: Text,
    pub mailbox: Address,
    pub first_seen: Millis,
    /// Held by the one connection that speaks for it, so that a successor overtakes nothing.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    pace: Mutex<Pace>,
}

/// How a router keeps up with its mailbox.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// How many deliveries it has taken.
    pub taken: u64,
    /// Since when it has been away, or has had deliveries and taken none.
    pub silent_since: Option<Instant>,
}

impl Router {
    pub fn new(id: Uuid, owner: Text, first_seen: Millis) -> Option<Self> {
        let mailbox = Address::new(EDRI, &format!("{owner}/{id}")).ok()?;
        let pace = Mutex::new(Pace { taken: 0, silent_since: Some(Instant::now()) });
        Some(Self { id, owner, mailbox, first_seen, turn: Arc::default(), pace })
    }

    pub fn pace(&self) -> MutexGuard<'_, Pace> {
        self.pace.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One connection of a router, as the other sessions see it.
pub struct Line {
    /// What notices for this connection are addressed to.
    pub name: Text,
    pub peer: SocketAddr,
    pub since: Millis,
    /// It is to another replica.
    pub is_remote: bool,
    /// A newer connection has the same router id, or this replica is cut off from its store.
    pub replaced: CancellationToken,
    /// A notice for it was lost, so it needs its peers' DEMANDS again.
    pub missed_notice: Notify,
}

impl Line {
    pub fn new(peer: SocketAddr) -> Self {
        let name = format!("{:x}", rand::random::<u64>()).into();
        let (replaced, missed_notice) = Default::default();
        Self { name, peer, since: wall_clock(), is_remote: false, replaced, missed_notice }
    }
}

pub struct Entry {
    pub router: Arc<Router>,
    /// The latest since the switch started, which may have ended.
    line: Option<Arc<Line>>,
    pub away_since: Option<Millis>,
    /// Only while it is connected: a peer that hears them sends to it for the rest of its life.
    pub demands: Option<Bytes>,
    /// The lines at other replicas than its own to which those were sent.
    pub told: Vec<Text>,
    /// Whether other replicas have been told that it takes nothing.
    pub is_stalled: bool,
}

impl Entry {
    fn new(router: Arc<Router>, line: Option<Arc<Line>>, away_since: Option<Millis>) -> Self {
        Self { router, line, away_since, demands: None, told: Vec::new(), is_stalled: false }
    }

    pub fn line(&self) -> Option<&Arc<Line>> {
        self.line.as_ref().filter(|_| self.away_since.is_none())
    }
}

/// The routers of one SwitchSecret.
#[derive(Default)]
struct Group {
    connected: BTreeSet<Uuid>,
    away: BTreeSet<(Millis, Uuid)>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("its router id belongs to SwitchSecret {0}")]
    Taken(Text),
    #[error("its SwitchSecret already has {MAX_ROUTERS} routers connected")]
    Crowded,
}

#[derive(Default)]
pub struct Registry {
    entries: HashMap<Uuid, Entry>,
    groups: HashMap<Text, Group>,
    connected: usize,
}

impl Registry {
    pub fn get(&self, id: Uuid) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn get_mut(&mut self, id: Uuid) -> Option<&mut Entry> {
        self.entries.get_mut(&id)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// How many are connected, and how many are away.
    pub fn counts(&self) -> (usize, usize) {
        (self.connected, self.entries.len() - self.connected)
    }

    /// The connected routers of the SwitchSecrets that `chosen` picks.
    pub fn connected(&self, chosen: impl Fn(&str) -> bool) -> impl Iterator<Item = &Entry> {
        let groups = self.groups.iter().filter(move |(owner, _)| chosen(owner));
        groups.flat_map(|(_, group)| &group.connected).filter_map(|id| self.entries.get(id))
    }

    pub fn insert(&mut self, entry: Entry) {
        let (id, group) = (entry.router.id, self.groups.entry(entry.router.owner.clone()).or_default());
        match entry.away_since {
            Some(since) => drop(group.away.insert((since, id))),
            None => self.connected += usize::from(group.connected.insert(id)),
        }
        self.entries.insert(id, entry);
    }

    pub fn remove(&mut self, id: Uuid) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        let group = self.groups.get_mut(&entry.router.owner)?;
        match entry.away_since {
            Some(since) => drop(group.away.remove(&(since, id))),
            None => self.connected -= usize::from(group.connected.remove(&id)),
        }
        if group.connected.is_empty() && group.away.is_empty() {
            self.groups.remove(&entry.router.owner);
        }
        Some(entry)
    }

    /// Adds a router that was known before the switch started.
    pub fn restore(&mut self, router: Router, away_since: Millis) {
        self.insert(Entry::new(router.into(), None, Some(away_since)));
    }

    /// Connects a router, in place of any older line. Also returns the router forgotten to make room.
    pub fn join(&mut self, router: Router, line: Arc<Line>) -> Result<(Arc<Router>, Option<Uuid>), Refusal> {
        let evicted = match self.get(router.id).map(|entry| &entry.router.owner) {
            Some(owner) if *owner != router.owner => return Err(Refusal::Taken(owner.clone())),
            Some(_) => None,
            None => self.make_room(&router.owner)?,
        };
        let (router, older) = match self.remove(router.id) {
            Some(known) => (known.router, known.line),
            None => (Arc::new(router), None),
        };
        older.inspect(|older| older.replaced.cancel());
        self.insert(Entry::new(router.clone(), Some(line), None));
        Ok((router, evicted))
    }

    fn make_room(&mut self, owner: &str) -> Result<Option<Uuid>, Refusal> {
        let is_full = |group: &&Group| group.connected.len() + group.away.len() >= MAX_ROUTERS;
        let Some(group) = self.groups.get(owner).filter(is_full) else { return Ok(None) };
        let (_, longest_away) = *group.away.first().ok_or(Refusal::Crowded)?;
        self.remove(longest_away);
        Ok(Some(longest_away))
    }

    /// The router's entry, if it is still connected on this line.
    pub fn on_line(&mut self, id: Uuid, line: &Arc<Line>) -> Option<&mut Entry> {
        self.entries.get_mut(&id).filter(|entry| entry.line().is_some_and(|own| Arc::ptr_eq(own, line)))
    }

    /// Says whether the router was connected on this line.
    pub fn leave(&mut self, id: Uuid, line: &Arc<Line>, now: Millis) -> bool {
        let is_current = self.on_line(id, line).is_some();
        if is_current && let Some(entry) = self.remove(id) {
            self.insert(Entry::new(entry.router, entry.line, Some(now)));
        }
        is_current
    }

    pub fn earliest_departure(&self) -> Option<Millis> {
        self.groups.values().filter_map(|group| Some(group.away.first()?.0)).min()
    }

    /// Forgets the routers that left at or before `cutoff`, and returns them.
    pub fn expire(&mut self, cutoff: Millis) -> Vec<Uuid> {
        let due = self.groups.values().flat_map(|group| group.away.range(..=(cutoff, Uuid::max())));
        let due: Vec<_> = due.map(|(_, id)| *id).collect();
        due.iter().for_each(|id| drop(self.remove(*id)));
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(number: usize) -> Uuid {
        Uuid::from_u128(number as u128)
    }

    fn join(
        registry: &mut Registry,
        owner: &str,
        number: usize,
    ) -> Result<(Arc<Line>, Option<Uuid>), Refusal> {
        let line = Arc::new(Line::new(([127, 0, 0, 1], 1).into()));
        let (_, evicted) = registry.join(Router::new(id(number), owner.into(), 0).unwrap(), line.clone())?;
        Ok((line, evicted))
    }

    #[test]
    fn a_replaced_line_cannot_take_its_successor_with_it() {
        let mut registry = Registry::default();
        let (older, _) = join(&mut registry, "a", 1).unwrap();
        let (newer, _) = join(&mut registry, "a", 1).unwrap();
        assert!(older.replaced.is_cancelled() && !newer.replaced.is_cancelled());
        assert!(!registry.leave(id(1), &older, 5));
        assert_eq!(registry.counts(), (1, 0));
    }

    #[test]
    fn an_id_is_its_owners_until_it_expires() {
        let mut registry = Registry::default();
        let (line, _) = join(&mut registry, "a", 1).unwrap();
        assert!(registry.expire(Millis::MAX).is_empty());
        assert!(registry.leave(id(1), &line, 5));
        assert!(registry.expire(4).is_empty());
        assert_eq!(join(&mut registry, "b", 1).err(), Some(Refusal::Taken("a".into())));
        assert_eq!(registry.expire(5), [id(1)]);
        assert!(join(&mut registry, "b", 1).is_ok());
    }

    #[test]
    fn at_the_bound_a_switch_secret_loses_only_its_own_longest_absentee() {
        let mut registry = Registry::default();
        registry.restore(Router::new(id(MAX_ROUTERS + 9), "other".into(), 0).unwrap(), 0);
        let lines: Vec<_> =
            (0..MAX_ROUTERS).map(|number| join(&mut registry, "a", number).unwrap().0).collect();
        assert_eq!(join(&mut registry, "a", MAX_ROUTERS).err(), Some(Refusal::Crowded));
        registry.leave(id(3), &lines[3], 20);
        registry.leave(id(7), &lines[7], 10);
        assert_eq!(join(&mut registry, "a", MAX_ROUTERS).unwrap().1, Some(id(7)));
        assert_eq!(registry.counts(), (MAX_ROUTERS - 1, 2));
    }
}
