//! Lanes: what is open for one Route and one destination, and the totals over them.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    ops::{Index, IndexMut},
    rc::Rc,
    sync::Arc,
};

use foldhash::HashMap;
use rangemap::RangeMap;
use turnout_model::{Config, Target};
use turnout_wire::{Code, Priority, Text};

use super::RouteCounts;
use crate::store::{LaneId, LaneKey, Millis, Result, Segment, Seq, Store, StoreError, is_mailbox};

/// Where a waiting message is stored, and when it expires.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub run: Seq,
    pub expires: Millis,
}

/// One priority of a lane. Its front is `loaded`; all that is `paged` comes after.
#[derive(Default)]
pub(super) struct Class {
    pub loaded: BTreeMap<Seq, Segment>,
    /// The messages of loaded segments that are not leased.
    pub waiting: RangeMap<Seq, Place>,
    /// How many messages are in segments that are only on disk.
    pub paged: u64,
    pub retries: u64,
}

pub(super) struct Lane {
    pub key: Arc<LaneKey>,
    /// `Err` since the time at which the config stopped having this Route or destination.
    pub target: std::result::Result<Arc<Target>, Millis>,
    pub route: Rc<RefCell<RouteCounts>>,
    pub classes: [Class; 5],
    /// Open deliveries: waiting, leased or to be retried.
    pub depth: u64,
    pub leased: u64,
    pub bytes: u64,
    pub letters: BTreeMap<Code, u64>,
    pub letter_bytes: u64,
    /// Set while there is no room to record how its next delivery ends.
    pub paused_until: Millis,
}

impl Lane {
    pub fn class(&mut self, priority: Priority) -> &mut Class {
        &mut self.classes[priority as usize]
    }

    /// What counts against it when the volume fills.
    pub fn stored_bytes(&self) -> u64 {
        self.bytes + self.letter_bytes
    }

    pub fn retrying(&self) -> u64 {
        self.classes.iter().map(|class| class.retries).sum()
    }

    pub fn is_mailbox(&self) -> bool {
        is_mailbox(&self.key.destination)
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    by_id: HashMap<LaneId, Lane>,
    by_key: HashMap<Arc<LaneKey>, LaneId>,
    /// The lanes with open deliveries, by destination.
    backlogged: BTreeSet<(Text, LaneId)>,
    pub routes: HashMap<Text, Rc<RefCell<RouteCounts>>>,
    pub depth: u64,
    next_id: LaneId,
}

impl Lanes {
    pub fn load(store: &Store, now: Millis) -> Result<Self> {
        let mut lanes = Self::default();
        for (id, key) in store.lanes()? {
            lanes.insert(id, key, Err(now));
        }
        for total in store.page_out_all()? {
            lanes.stored(total.lane)?.class(total.priority).paged = total.count;
            lanes.add(total.lane, total.count, total.bytes);
        }
        for total in store.release_all_retries()? {
            lanes.stored(total.lane)?.class(total.priority).retries = total.count;
            lanes.add(total.lane, total.count, total.bytes);
        }
        for (lane, reason, count, bytes) in store.letter_totals()? {
            let lane = lanes.stored(lane)?;
            lane.letters.insert(reason, count);
            lane.letter_bytes += bytes;
        }
        Ok(lanes)
    }

    fn insert(&mut self, id: LaneId, key: LaneKey, target: std::result::Result<Arc<Target>, Millis>) {
        let (route, key) = (self.routes.entry(key.route.clone()).or_default().clone(), Arc::new(key));
        self.by_key.insert(key.clone(), id);
        let (classes, letters) = Default::default();
        self.by_id.insert(
            id,
            Lane {
                key,
                target,
                route,
                classes,
                depth: 0,
                leased: 0,
                bytes: 0,
                letters,
                letter_bytes: 0,
                paused_until: Millis::MIN,
            },
        );
        self.next_id = self.next_id.max(id + 1);
    }

    pub fn open(&mut self, store: &Store, target: &Arc<Target>) -> Result<LaneId> {
        let key = LaneKey::of(target);
        if let Some(id) = self.by_key.get(&key) {
            return Ok(*id);
        }
        let id = self.next_id;
        store.insert_lane(id, &key)?;
        self.insert(id, key, Ok(target.clone()));
        Ok(id)
    }

    pub fn find(&self, target: &Target) -> Option<LaneId> {
        self.by_key.get(&LaneKey::of(target)).copied()
    }

    pub fn get(&self, id: LaneId) -> Option<&Lane> {
        self.by_id.get(&id)
    }

    /// For an id that was read from disk, and so cannot be trusted to exist.
    pub fn stored(&mut self, id: LaneId) -> Result<&mut Lane> {
        self.by_id.get_mut(&id).ok_or_else(|| StoreError::Damaged(format!("lane {id} is missing")))
    }

    pub fn iter(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        self.by_id.iter().map(|(id, lane)| (*id, lane))
    }

    /// `selector` is a whole destination, or a prefix: a protocol with its colon, or nothing.
    pub fn with_backlog(&self, selector: impl Into<Text>) -> impl Iterator<Item = LaneId> {
        let selector: Text = selector.into();
        let is_prefix = selector.split_once(':').is_none_or(|(_, endpoint)| endpoint.is_empty());
        let from = self.backlogged.range((selector.clone(), 0)..);
        from.take_while(move |(destination, _)| {
            if is_prefix { destination.starts_with(&*selector) } else { *destination == selector }
        })
        .map(|(_, id)| *id)
    }

    pub fn add(&mut self, id: LaneId, count: u64, bytes: u64) {
        self.resize(id, self[id].depth + count);
        self[id].bytes += bytes;
    }

    pub fn remove(&mut self, id: LaneId, count: u64, bytes: u64) {
        self.resize(id, self[id].depth.saturating_sub(count));
        self[id].bytes = self[id].bytes.saturating_sub(bytes);
    }

    fn resize(&mut self, id: LaneId, depth: u64) {
        let lane = &mut self[id];
        let before = std::mem::replace(&mut lane.depth, depth);
        let total = lane.route.borrow().depth;
        lane.route.borrow_mut().depth = total + depth - before;
        if (before == 0) != (depth == 0) {
            let entry = (lane.key.destination.clone().into(), id);
            if depth == 0 {
                self.backlogged.remove(&entry)
            } else {
                self.backlogged.insert(entry)
            };
        }
        self.depth = self.depth + depth - before;
    }

    pub fn retarget(&mut self, config: &Config, now: Millis) {
        for lane in self.by_id.values_mut() {
            let missing_since = lane.target.as_ref().err().map_or(now, |since| *since);
            lane.target =
                config.target(&lane.key.route, &lane.key.destination, lane.key.copy).ok_or(missing_since);
        }
    }

    /// Forgets empty lanes that the config does not name, and the counts of Routes that are gone.
    pub fn sweep(&mut self, store: &Store, config: &Config) -> Result<()> {
        let unused = |lane: &Lane| {
            lane.depth == 0 && lane.letters.is_empty() && (lane.target.is_err() || lane.is_mailbox())
        };
        for (id, lane) in self.by_id.extract_if(|_, lane| unused(lane)) {
            self.by_key.remove(&lane.key);
            store.delete_lane(id)?;
        }
        self.routes.retain(|name, counts| {
            Rc::strong_count(counts) > 1 || name.starts_with('@') || config.route(name).is_some()
        });
        Ok(())
    }
}

impl Index<LaneId> for Lanes {
    type Output = Lane;

    fn index(&self, id: LaneId) -> &Lane {
        &self.by_id[&id]
    }
}

impl IndexMut<LaneId> for Lanes {
    fn index_mut(&mut self, id: LaneId) -> &mut Lane {
        self.by_id.get_mut(&id).expect("a lane in use is never swept")
    }
}
