use std::{sync::Arc, time::Duration};

use kube::{
    Client, Resource,
    api::{DynamicObject, GetParams, Patch, PatchParams},
    core::Request,
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use turnout_model::is_name;

use super::ObjectId;
use crate::{metrics::Metrics, plan::names::OPERATOR};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Over all Switches. Each request in flight takes a connection.
const MAX_REQUESTS: usize = 32;
const MAX_EVENT_NOTE_BYTES: usize = 1024;

#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot {verb} {object}: {cause}")]
pub struct ApiError {
    pub verb: &'static str,
    pub object: ObjectId,
    pub cause: String,
    /// The HTTP status, if the API server answered.
    pub code: Option<u16>,
}

impl ApiError {
    /// Another writer came first, so reading again is all that is needed.
    pub fn is_race(&self) -> bool {
        self.code == Some(409)
    }
}

/// The verbs that the operator uses, on plain JSON. Every write is counted.
#[derive(Clone)]
pub struct Api {
    client: Client,
    recorder: Recorder,
    slots: Arc<Semaphore>,
    metrics: Metrics,
}

impl Api {
    pub fn new(client: Client, identity: &str, metrics: Metrics) -> Self {
        let reporter = Reporter { controller: OPERATOR.to_owned(), instance: Some(identity.to_owned()) };
        let recorder = Recorder::new(client.clone(), reporter);
        Self { client, recorder, slots: Arc::new(Semaphore::new(MAX_REQUESTS)), metrics }
    }

    pub async fn get(&self, id: &ObjectId) -> Result<Option<Value>, ApiError> {
        // Names come from users' specs, and must not steer the request.
        if !is_name(&id.namespace) || !is_name(&id.name) {
            return Ok(None);
        }
        match self.send("read", id, requests(id).get(&id.name, &GetParams::default())).await {
            Err(ApiError { code: Some(404), .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn apply(&self, id: &ObjectId, object: &Value) -> Result<Value, ApiError> {
        let params = PatchParams::apply(OPERATOR).force();
        self.write("apply", id, requests(id).patch(&id.name, &params, &Patch::Apply(object))).await
    }

    pub async fn merge(&self, id: &ObjectId, patch: &Value) -> Result<Value, ApiError> {
        self.write("change", id, requests(id).patch(&id.name, &patch_params(), &Patch::Merge(patch))).await
    }

    /// Fails if the object was made again meanwhile, since its generations then start over.
    pub async fn set_status(&self, id: &ObjectId, uid: &str, status: Value) -> Result<(), ApiError> {
        let operations = json!([
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(operations).expect("a valid JSON patch"));
        let request = requests(id).patch_subresource("status", &id.name, &patch_params(), &patch);
        self.write::<IgnoredAny>("write the status of", id, request).await.map(drop)
    }

    /// Events are a courtesy: one that cannot be written is only logged.
    pub async fn announce(&self, id: &ObjectId, uid: &str, warning: bool, reason: &str, note: &str) {
        let resource = id.kind.resource();
        let mut regarding =
            DynamicObject::new(&id.name, &resource).within(&id.namespace).object_ref(&resource);
        regarding.uid = Some(uid.to_owned());
        let event = Event {
            type_: if warning { EventType::Warning } else { EventType::Normal },
            reason: reason.to_owned(),
            note: Some(note[..note.floor_char_boundary(MAX_EVENT_NOTE_BYTES)].to_owned()),
            action: "Reconcile".to_owned(),
            secondary: None,
        };
        self.metrics.api_writes.with_label_values(&["Event"]).inc();
        if let Err(error) = self.limited(self.recorder.publish(&event, &regarding)).await {
            tracing::debug!(%id, %error, "cannot record an Event");
        }
    }

    async fn write<T: DeserializeOwned>(
        &self,
        verb: &'static str,
        id: &ObjectId,
        request: Built,
    ) -> Result<T, ApiError> {
        self.metrics.api_writes.with_label_values(&[id.kind.to_string()]).inc();
        self.send(verb, id, request).await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        verb: &'static str,
        id: &ObjectId,
        request: Built,
    ) -> Result<T, ApiError> {
        // Decoded here, because kube would log a body that it cannot decode, and that may be a Secret.
        let exchange = async {
            let text = self.client.request_text(request.map_err(kube::Error::BuildRequest)?).await?;
            serde_json::from_str(&text).map_err(kube::Error::SerdeError)
        };
        self.limited(exchange).await.map_err(|error| {
            let (cause, code) = match error {
                kube::Error::Api(status) => (status.message, Some(status.code)),
                other => (other.to_string(), None),
            };
            ApiError { verb, object: id.clone(), cause, code }
        })
    }

    async fn limited<T>(&self, exchange: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
        let _slot = self.slots.acquire().await;
        tokio::time::timeout(REQUEST_TIMEOUT, exchange)
            .await
            .unwrap_or_else(|elapsed| Err(kube::Error::Service(elapsed.into())))
    }
}

type Built = Result<axum::http::Request<Vec<u8>>, kube::core::request::Error>;

fn requests(id: &ObjectId) -> Request {
    Request::new(DynamicObject::url_path(&id.kind.resource(), Some(&id.namespace)))
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(OPERATOR.to_owned()), ..PatchParams::default() }
}
