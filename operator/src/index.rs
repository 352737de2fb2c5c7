//! The custom resources, grouped by the Switch they belong to. A change wakes only that Switch's worker.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use serde::Deserialize;
use tokio::sync::{Notify, mpsc};
use turnout_model::DEFAULT_SWITCH;

use crate::{
    kubernetes::{Cache, Kind, ObjectId},
    status::Status,
};

/// What the operator acts on in a custom resource.
#[derive(Debug, Clone, PartialEq)]
pub struct Record {
    pub id: ObjectId,
    pub uid: String,
    pub generation: i64,
    /// JSON, which may not decode.
    pub spec: Box<str>,
    pub rotate: Option<String>,
    pub revoke: Option<String>,
}

impl Record {
    /// Read apart from the rest of the spec, so that a broken Policy still reaches its Switch.
    fn switch(&self) -> ObjectId {
        #[derive(Deserialize)]
        struct Membership {
            switch: String,
        }
        if self.id.kind == Kind::Switch {
            return self.id.clone();
        }
        let named = serde_json::from_str::<Membership>(&self.spec);
        Kind::Switch.id(&self.id.namespace, named.as_ref().map_or(DEFAULT_SWITCH, |spec| &spec.switch))
    }
}

#[derive(Clone)]
pub struct Member {
    pub record: Arc<Record>,
    pub status: Arc<Status>,
    /// Which listing of its watch last showed it.
    listing: u64,
}

/// A worker's end of the index.
#[derive(Clone)]
pub struct Assignment {
    pub switch: ObjectId,
    pub wake: Arc<Notify>,
    pub cache: Arc<Cache>,
}

struct Group {
    assignment: Assignment,
    members: BTreeMap<ObjectId, Member>,
}

pub struct Index {
    groups: Mutex<BTreeMap<ObjectId, Group>>,
    assignments: mpsc::UnboundedSender<Assignment>,
}

impl Index {
    /// The receiver gets one assignment for each Switch that exists or is named by another resource.
    pub fn new() -> (Arc<Self>, mpsc::UnboundedReceiver<Assignment>) {
        let (assignments, receiver) = mpsc::unbounded_channel();
        (Arc::new(Self { groups: Mutex::default(), assignments }), receiver)
    }

    /// Has a worker look after a Switch that may not exist yet.
    pub fn expect(&self, switch: ObjectId) {
        self.group(&mut self.groups(), switch);
    }

    pub fn upsert(&self, record: Record, status: Status, listing: u64) {
        let switch = record.switch();
        let mut groups = self.groups();
        remove_from(&mut groups, &record.id, Some(&switch));
        let group = self.group(&mut groups, switch);
        let member = Member { record: Arc::new(record), status: Arc::new(status), listing };
        let old = group.members.insert(member.record.id.clone(), member.clone());
        if old.is_none_or(|old| old.record != member.record || old.status != member.status) {
            // The default Switch is also read as an object that the operator applies.
            group.assignment.cache.invalidate(&member.record.id, None);
            group.assignment.wake.notify_one();
        }
    }

    pub fn remove(&self, id: &ObjectId) {
        remove_from(&mut self.groups(), id, None);
    }

    /// Removes what a fresh listing did not show: it was deleted while the watch was down.
    pub fn sweep(&self, kind: Kind, namespace: Option<&str>, listing: u64) {
        let mut groups = self.groups();
        for (_, group) in
            groups.iter_mut().filter(|(id, _)| namespace.is_none_or(|name| name == id.namespace))
        {
            let gone = |id: &ObjectId, member: &mut Member| id.kind == kind && member.listing != listing;
            for (id, _) in group.members.extract_if(.., gone) {
                group.assignment.cache.invalidate(&id, None);
                group.assignment.wake.notify_one();
            }
        }
    }

    /// Notes a change to a built-in object.
    pub fn invalidate(&self, id: &ObjectId, version: Option<&str>) {
        for Group { assignment, .. } in self.groups().values() {
            if assignment.cache.invalidate(id, version) {
                assignment.wake.notify_one();
            }
        }
    }

    /// Has every Switch read the objects of one kind, or of all, again.
    pub fn invalidate_all(&self, kind: Option<Kind>) {
        for Group { assignment, .. } in self.groups().values() {
            assignment.cache.invalidate_all(kind);
            assignment.wake.notify_one();
        }
    }

    /// In the order of `Kind`, then by name.
    pub fn members(&self, switch: &ObjectId) -> Vec<Member> {
        self.groups().get(switch).map(|group| group.members.values().cloned().collect()).unwrap_or_default()
    }

    /// Called before a status is written, so that the watch's echo of it is no news.
    pub fn note_status(&self, switch: &ObjectId, record: &Record, status: Arc<Status>) {
        let mut groups = self.groups();
        let member = groups.get_mut(switch).and_then(|group| group.members.get_mut(&record.id));
        if let Some(member) = member.filter(|member| member.record.uid == record.uid) {
            member.status = status;
        }
    }

    /// Ends an assignment if nothing is left of it.
    pub fn release(&self, switch: &ObjectId) -> bool {
        let mut groups = self.groups();
        groups.get(switch).is_some_and(|group| group.members.is_empty()) && groups.remove(switch).is_some()
    }

    /// How many resources there are of each kind, Ready and not.
    pub fn census(&self) -> BTreeMap<(Kind, bool), i64> {
        let mut counts: BTreeMap<_, _> =
            Kind::CUSTOM.into_iter().flat_map(|kind| [((kind, false), 0), ((kind, true), 0)]).collect();
        for Member { record, status, .. } in self.groups().values().flat_map(|group| group.members.values()) {
            *counts.entry((record.id.kind, status.is_ready_at(record.generation))).or_default() += 1;
        }
        counts
    }

    fn group<'a>(&self, groups: &'a mut BTreeMap<ObjectId, Group>, switch: ObjectId) -> &'a mut Group {
        groups.entry(switch).or_insert_with_key(|switch| {
            let assignment =
                Assignment { switch: switch.clone(), wake: Arc::default(), cache: Arc::default() };
            self.assignments.send(assignment.clone()).ok();
            Group { assignment, members: BTreeMap::new() }
        })
    }

    fn groups(&self) -> MutexGuard<'_, BTreeMap<ObjectId, Group>> {
        self.groups.lock().expect("no panic under the index's lock")
    }
}

fn remove_from(groups: &mut BTreeMap<ObjectId, Group>, id: &ObjectId, except: Option<&ObjectId>) {
    let namespace = groups.range_mut(Kind::Switch.id(&id.namespace, "")..);
    for (switch, group) in namespace.take_while(|(switch, _)| switch.namespace == id.namespace) {
        if Some(switch) != except && group.members.remove(id).is_some() {
            group.assignment.cache.invalidate(id, None);
            group.assignment.wake.notify_one();
        }
    }
}

#[cfg(test)]
pub mod tests {
    use futures_util::FutureExt;

    use super::*;

    pub fn record(kind: Kind, name: &str, spec: &str) -> Record {
        let id = kind.id("shop", name);
        Record {
            id,
            uid: format!("uid-{name}"),
            generation: 1,
            spec: spec.into(),
            rotate: None,
            revoke: None,
        }
    }

    fn woken(assignment: &Assignment) -> bool {
        assignment.wake.notified().now_or_never().is_some()
    }

    #[test]
    fn a_resource_that_moves_wakes_both_switches_and_a_repeat_wakes_none() {
        let (index, mut assignments) = Index::new();
        let put = |spec| index.upsert(record(Kind::Route, "orders", spec), Status::default(), 1);
        put("{}");
        let old = assignments.try_recv().unwrap();
        assert!(woken(&old));
        put("{}");
        assert!(!woken(&old));

        put(r#"{"switch": "west", "sources": 7}"#);
        let new = assignments.try_recv().unwrap();
        assert!(woken(&old) && woken(&new));
        assert_eq!(index.members(&new.switch).len(), 1);
        assert!(index.release(&old.switch) && !index.release(&new.switch));
    }

    #[test]
    fn what_a_new_listing_lacks_is_removed() {
        let (index, _assignments) = Index::new();
        index.upsert(record(Kind::Route, "gone", "{}"), Status::default(), 1);
        index.upsert(record(Kind::Policy, "other-kind", "{}"), Status::default(), 1);
        index.upsert(record(Kind::Route, "kept", "{}"), Status::default(), 2);
        index.sweep(Kind::Route, None, 2);
        let members = index.members(&Kind::Switch.id("shop", "default"));
        assert_eq!(
            members.iter().map(|m| m.record.id.name.as_str()).collect::<Vec<_>>(),
            ["other-kind", "kept"]
        );
    }
}
