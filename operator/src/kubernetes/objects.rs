//! One Switch's view of built-in objects.
//!
//! The watches carry metadata only, and nothing is kept of an object until a Switch reads it. From then
//! on a change drops the copy and wakes that Switch. So memory does not depend on what else the cluster holds.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{Api, ApiError, Kind, ObjectId, drift};
use crate::{
    digest,
    plan::names::{APPLIED_ANNOTATION, MANAGED_BY_LABEL, OPERATOR},
};

#[derive(Default)]
pub struct Cache(Mutex<HashMap<ObjectId, Entry>>);

#[derive(Default)]
struct Entry {
    copy: Held,
    /// The digest last applied and the resourceVersion that gave. While both stand there is no drift,
    /// even if the API server respelled a value (`0.5` as `500m`) or a webhook added to a list.
    applied: Option<(String, Value)>,
    used: bool,
}

#[derive(Default)]
enum Held {
    #[default]
    Stale,
    /// A change seen in this state discards the answer, which may be older than the change.
    Requested,
    Fresh(Option<Arc<Value>>),
}

impl Cache {
    /// Notes a new version of an object, or its deletion. True if the Switch has to look again.
    pub fn invalidate(&self, id: &ObjectId, version: Option<&str>) -> bool {
        let mut entries = self.entries();
        let Some(entry) = entries.get_mut(id) else { return false };
        if let Held::Fresh(object) = &entry.copy
            && object.as_ref().and_then(|object| object["metadata"]["resourceVersion"].as_str()) == version
        {
            return false;
        }
        entry.copy = Held::Stale;
        true
    }

    pub fn invalidate_all(&self, kind: Option<Kind>) {
        let mut entries = self.entries();
        for (_, entry) in entries.iter_mut().filter(|(id, _)| kind.is_none_or(|kind| kind == id.kind)) {
            entry.copy = Held::Stale;
        }
    }

    /// Forgets what was not read since the last call.
    pub fn forget_unused(&self) {
        self.entries().retain(|_, entry| std::mem::take(&mut entry.used));
    }

    fn with<T>(&self, id: &ObjectId, act: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entries = self.entries();
        let entry = entries.entry(id.clone()).or_default();
        entry.used = true;
        act(entry)
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<ObjectId, Entry>> {
        self.0.lock().expect("no panic under the cache's lock")
    }
}

pub struct Objects {
    pub api: Api,
    pub cache: Arc<Cache>,
}

impl Objects {
    pub async fn get(&self, id: &ObjectId) -> Result<Option<Arc<Value>>, ApiError> {
        let cached = self.cache.with(id, |entry| match &entry.copy {
            Held::Fresh(object) => Some(object.clone()),
            _ => None,
        });
        match cached {
            Some(object) => Ok(object),
            None => self.exchange(id, self.api.get(id)).await,
        }
    }

    /// As `get`, but an object that somebody else made under this name is an error.
    pub async fn get_own(&self, id: &ObjectId) -> Result<Option<Arc<Value>>, ApiError> {
        match self.get(id).await? {
            Some(object) if !is_ours(&object) => {
                Err(taken(id, "the operator did not make it; delete it, or choose another name".to_owned()))
            }
            own => Ok(own),
        }
    }

    /// Makes the object as `wanted` by server-side apply, unless it already is. Returns the live object.
    pub async fn ensure(&self, id: &ObjectId, mut wanted: Value) -> Result<Arc<Value>, ApiError> {
        let resource = id.kind.resource();
        wanted["apiVersion"] = json!(resource.api_version);
        wanted["kind"] = json!(resource.kind);
        wanted["metadata"]["name"] = json!(id.name);
        wanted["metadata"]["labels"][MANAGED_BY_LABEL] = json!(OPERATOR);
        // A field that is no longer wanted shows only in this digest.
        let digest = digest(wanted.to_string().as_bytes());
        wanted["metadata"]["annotations"][APPLIED_ANNOTATION] = json!(digest);

        if let Some(live) = self.get_own(id).await? {
            if let Some(rival) = rival_owner(&live, &wanted) {
                return Err(taken(id, format!("it belongs to {rival}; give one of the two another name")));
            }
            let version = live["metadata"]["resourceVersion"].clone();
            let as_applied = Some((digest.clone(), version.clone()));
            if self.cache.with(id, |entry| entry.applied == as_applied) || drift::covers(&live, &wanted) {
                return Ok(live);
            }
            if id.kind == Kind::Secret {
                // Keys and certificates are worked out from the Secret's own contents.
                wanted["metadata"]["resourceVersion"] = version;
            }
        }
        let live = self.write(id, self.api.apply(id, &wanted)).await?;
        let version = live["metadata"]["resourceVersion"].clone();
        self.cache.with(id, |entry| entry.applied = Some((digest, version)));
        Ok(live)
    }

    /// Changes part of an object that the operator does not own.
    pub async fn merge(&self, id: &ObjectId, patch: Value) -> Result<Arc<Value>, ApiError> {
        self.write(id, self.api.merge(id, &patch)).await
    }

    async fn write(
        &self,
        id: &ObjectId,
        request: impl Future<Output = Result<Value, ApiError>>,
    ) -> Result<Arc<Value>, ApiError> {
        Ok(self.exchange(id, async { request.await.map(Some) }).await?.unwrap_or_default())
    }

    async fn exchange(
        &self,
        id: &ObjectId,
        request: impl Future<Output = Result<Option<Value>, ApiError>>,
    ) -> Result<Option<Arc<Value>>, ApiError> {
        self.cache.with(id, |entry| entry.copy = Held::Requested);
        let object = request.await?.map(|mut object| {
            if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
                metadata.remove("managedFields");
            }
            Arc::new(object)
        });
        self.cache.with(id, |entry| {
            if matches!(entry.copy, Held::Requested) {
                entry.copy = Held::Fresh(object.clone());
            }
        });
        Ok(object)
    }
}

fn taken(id: &ObjectId, cause: String) -> ApiError {
    ApiError { verb: "take over", object: id.clone(), cause, code: None }
}

/// Two resources can ask for one name, and would overwrite each other for ever. A namesake is no rival.
fn rival_owner(live: &Value, wanted: &Value) -> Option<String> {
    let controller = |object: &Value| {
        let owners = object["metadata"]["ownerReferences"].as_array()?;
        let owner = owners.iter().find(|owner| owner["controller"] == true)?;
        Some(format!("the {} {}", owner["kind"].as_str()?, owner["name"].as_str()?))
    };
    let own = controller(wanted)?;
    controller(live).filter(|other| *other != own)
}

/// Either mark will do, so that losing one of them is drift to repair.
pub fn is_ours(object: &Value) -> bool {
    let metadata = &object["metadata"];
    metadata["labels"][MANAGED_BY_LABEL] == OPERATOR
        || metadata["annotations"][APPLIED_ANNOTATION].is_string()
}

/// The entries of a Secret that are text.
pub fn secret_data(secret: &Value) -> BTreeMap<String, String> {
    let text = |value: &Value| String::from_utf8(STANDARD.decode(value.as_str()?).ok()?).ok();
    let entries = secret["data"].as_object().into_iter().flatten();
    entries.filter_map(|(name, value)| Some((name.clone(), text(value)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{index::tests::record, plan::owned_by};

    #[test]
    fn only_a_new_version_of_an_object_that_was_read_wakes_the_switch() {
        let cache = Cache::default();
        let id = Kind::Secret.id("shop", "keys");
        assert!(!cache.invalidate(&id, Some("1")));
        assert!(cache.entries().is_empty());

        let object = Arc::new(json!({"metadata": {"resourceVersion": "1"}}));
        cache.with(&id, |entry| entry.copy = Held::Fresh(Some(object)));
        assert!(!cache.invalidate(&id, Some("1")));
        assert!(cache.invalidate(&id, Some("2")));

        cache.forget_unused();
        assert!(cache.invalidate(&id, None));
        cache.forget_unused();
        assert!(!cache.invalidate(&id, None));
    }

    #[test]
    fn an_object_stays_with_the_resource_that_has_it() {
        let of = |kind, name| owned_by(&record(kind, name, "{}"), json!({}));
        let live = of(Kind::Switch, "turnout");
        assert_eq!(rival_owner(&live, &of(Kind::SwitchSecret, "turnout")).unwrap(), "the Switch turnout");
        assert!(rival_owner(&live, &of(Kind::Switch, "other")).is_some());
        let mut namesake = live.clone();
        namesake["metadata"]["ownerReferences"][0]["uid"] = json!("new");
        assert_eq!(rival_owner(&live, &namesake), None);
        assert_eq!(rival_owner(&json!({}), &live), None);
    }
}
