//! Feeds the index from the API server.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared, join_all, select_all},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{
    Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject},
    core::{DynamicResourceScope, PartialObjectMeta},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::value::RawValue;
use tokio::{sync::oneshot, task::JoinSet};

use super::Kind;
use crate::{
    index::{Index, Record},
    metrics::Metrics,
    plan::names::{MANAGED_BY_LABEL, OPERATOR, REVOKE_ANNOTATION, ROTATE_ANNOTATION},
};

/// Small pages bound the memory of a listing: `kubectl apply` copies a whole Secret into its metadata.
const METADATA_PAGE: u32 = 25;
const CUSTOM_PAGE: u32 = 250;

/// The first listings, by namespace or, under None, of the whole cluster.
/// Those of a namespace that was deleted never end, and must hold up no other.
#[derive(Default)]
pub struct Listings(BTreeMap<Option<String>, Shared<BoxFuture<'static, ()>>>);

impl Listings {
    fn expect(&mut self, scope: Option<String>, listings: Vec<oneshot::Receiver<()>>) {
        self.0.insert(scope, join_all(listings).map(drop).boxed().shared());
    }

    /// Returns when every kind has been listed in `namespace`.
    pub async fn of(&self, namespace: &str) {
        if let Some(listed) = self.0.get(&Some(namespace.to_owned())).or(self.0.get(&None)) {
            listed.clone().await;
        }
    }

    pub async fn of_any_namespace(&self) {
        select_all(self.0.values().cloned()).await;
    }
}

/// Starts every watch in `tasks`. With no `namespaces`, they span the cluster.
pub fn start(
    client: &Client,
    namespaces: &[String],
    index: &Arc<Index>,
    metrics: &Metrics,
    tasks: &mut JoinSet<()>,
) -> Listings {
    let scopes: Vec<_> =
        if namespaces.is_empty() { vec![None] } else { namespaces.iter().cloned().map(Some).collect() };
    let mut all = Listings::default();
    for scope in scopes {
        let mut listings = Vec::new();
        for kind in Kind::CUSTOM.into_iter().chain(Kind::BUILT_IN) {
            let (listed, listing) = oneshot::channel();
            listings.push(listing);
            let watch = Watch {
                client: client.clone(),
                kind,
                scope: scope.clone(),
                metrics: metrics.clone(),
                listed,
            };
            if Kind::CUSTOM.contains(&kind) {
                tasks.spawn(watch.custom(index.clone()));
            } else {
                tasks.spawn(watch.built_in(index.clone()));
            }
        }
        all.expect(scope, listings);
    }
    all
}

struct Watch {
    client: Client,
    kind: Kind,
    scope: Option<String>,
    metrics: Metrics,
    listed: oneshot::Sender<()>,
}

impl Watch {
    async fn custom(self, index: Arc<Index>) {
        let (kind, scope) = (self.kind, self.scope.clone());
        let mut listing = 0;
        self.run(watcher::Config::default().page_size(CUSTOM_PAGE), |event: Event<Undecoded>| match event {
            Event::Init => listing += 1,
            Event::InitDone => index.sweep(kind, scope.as_deref(), listing),
            // Acting on an object that is being deleted would remake what the garbage collector removes.
            Event::InitApply(object) | Event::Apply(object)
                if object.metadata.deletion_timestamp.is_none() =>
            {
                let status =
                    object.status.as_ref().and_then(|status| serde_json::from_str(status.get()).ok());
                index.upsert(object.into_record(kind), status.unwrap_or_default(), listing);
            }
            Event::InitApply(object) | Event::Apply(object) | Event::Delete(object) => {
                index.remove(&object.into_record(kind).id);
            }
        })
        .await;
    }

    async fn built_in(self, index: Arc<Index>) {
        let kind = self.kind;
        let mut config = watcher::Config::default().page_size(METADATA_PAGE);
        // Users' own Secrets and Services matter too: resources refer to them.
        if !matches!(kind, Kind::Secret | Kind::Service) {
            config = config.labels(&format!("{MANAGED_BY_LABEL}={OPERATOR}"));
        }
        let id =
            |object: &PartialObjectMeta| kind.id(&object.namespace().unwrap_or_default(), &object.name_any());
        self.run(config, |event: Event<PartialObjectMeta>| match event {
            Event::Init | Event::InitApply(_) => {}
            Event::InitDone => index.invalidate_all(Some(kind)),
            Event::Apply(object) => {
                index.invalidate(&id(&object), object.metadata.resource_version.as_deref())
            }
            Event::Delete(object) => index.invalidate(&id(&object), None),
        })
        .await;
    }

    async fn run<K>(self, config: watcher::Config, mut handle: impl FnMut(Event<K>))
    where
        K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
        K: Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
    {
        let resource = self.kind.resource();
        let api = match &self.scope {
            Some(namespace) => kube::Api::<K>::namespaced_with(self.client, namespace, &resource),
            None => kube::Api::all_with(self.client, &resource),
        };
        let errors = self.metrics.watch_errors.with_label_values(&[resource.kind]);
        let mut listed = Some(self.listed);
        let mut events = watcher::watcher(api, config).default_backoff().boxed();
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => {
                    let done = matches!(event, Event::InitDone);
                    handle(event);
                    if let Some(listed) = listed.take_if(|_| done) {
                        listed.send(()).ok();
                    }
                }
                // The routine end of a watch that fell behind; a new listing follows.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => {
                    errors.inc();
                    tracing::warn!(kind = %self.kind, namespace = self.scope, %error, "a watch failed and will be retried");
                }
            }
        }
    }
}

/// A custom resource with its spec still as text, so that no content, however odd or deeply nested,
/// can fail the listing that it is part of.
#[derive(Debug, Clone, Deserialize)]
struct Undecoded {
    #[serde(deserialize_with = "without_managed_fields")]
    metadata: ObjectMeta,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

impl Undecoded {
    fn into_record(self, kind: Kind) -> Record {
        let annotation = |name| self.annotations().get(name).cloned();
        Record {
            id: kind.id(&self.namespace().unwrap_or_default(), &self.name_any()),
            uid: self.uid().unwrap_or_default(),
            generation: self.metadata.generation.unwrap_or_default(),
            spec: self.spec.as_ref().map_or("{}", |spec| spec.get()).into(),
            rotate: annotation(ROTATE_ANNOTATION),
            revoke: annotation(REVOKE_ANNOTATION),
        }
    }
}

/// `managedFields` nests as deeply as the spec does.
fn without_managed_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    struct Metadata {
        #[serde(rename = "managedFields")]
        _skipped: Option<IgnoredAny>,
        #[serde(flatten)]
        rest: ObjectMeta,
    }
    Metadata::deserialize(deserializer).map(|metadata| metadata.rest)
}

impl Resource for Undecoded {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use kube::api::WatchEvent;

    use super::*;

    #[test]
    fn an_object_nested_past_the_parser_s_limit_still_arrives() {
        let deep = format!("{}1{}", r#"{"a":"#.repeat(500), "}".repeat(500));
        let metadata = format!(r#"{{"name":"deep","generation":3,"managedFields":[{{"fieldsV1":{deep}}}]}}"#);
        let event = format!(r#"{{"type":"ADDED","object":{{"metadata":{metadata},"spec":{deep}}}}}"#);
        let WatchEvent::Added(object) = serde_json::from_str::<WatchEvent<Undecoded>>(&event).unwrap() else {
            panic!("not an addition");
        };
        let record = object.into_record(Kind::Switch);
        assert_eq!((record.id.name.as_str(), record.generation, &*record.spec), ("deep", 3, deep.as_str()));
    }

    #[test]
    fn a_namespace_waits_for_all_its_own_listings_and_no_others() {
        let [(first, a1), (second, a2), (_forbidden, b)] = [(); 3].map(|()| oneshot::channel());
        let mut listings = Listings::default();
        listings.expect(Some("a".to_owned()), vec![a1, a2]);
        listings.expect(Some("b".to_owned()), vec![b]);
        let listed = |namespace| listings.of(namespace).now_or_never().is_some();
        first.send(()).unwrap();
        assert!(!listed("a") && listings.of_any_namespace().now_or_never().is_none());
        second.send(()).unwrap();
        assert!(listed("a") && !listed("b") && listings.of_any_namespace().now_or_never().is_some());
    }
}
