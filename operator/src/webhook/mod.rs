//! The admission webhook that adds `turnout sidecar` to the pods that ask for it.
//!
//! Every replica serves it, leader or not. `inject` decides, `certificate` keeps the API server's trust,
//! and `server` is the HTTPS around them.

mod certificate;
mod inject;
mod server;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{Json, Router, extract::State, routing::post};
use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::api::core::v1::ResourceRequirements;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, time::timeout};
use turnout_model::{Resource, SwitchSecretSpec, SwitchSpec};

use self::{
    certificate::Keeper,
    inject::{Identity, Injection, inject},
};
use crate::{
    kubernetes::{Api, Kind},
    metrics::Metrics,
    plan::names::SIDECAR_LABEL,
    settings::{PodSettings, Settings, json},
};

/// The switches must not wait longer for a webhook that cannot start.
const TIME_TO_START: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[group(id = "injection")]
pub struct Options {
    /// The MutatingWebhookConfiguration for sidecars [default: inject none]
    #[arg(long, requires = "webhook_service")]
    webhook: Option<String>,
    /// Its Service, in the operator's own namespace. A Secret of the same name holds its certificate
    #[arg(long)]
    webhook_service: Option<String>,
    /// Where it is served: the first of these that can be bound
    #[arg(long, value_delimiter = ',', default_value = "[::]:8443,0.0.0.0:8443")]
    webhook_listen: Vec<SocketAddr>,
    /// The sidecar's resources, as JSON
    #[arg(long, default_value = "{}", value_parser = json::<ResourceRequirements>)]
    sidecar_resources: ResourceRequirements,
}

struct Injector {
    api: Api,
    metrics: Metrics,
    pods: PodSettings,
}

/// Returns once the API server can call it, or that has taken too long.
pub async fn start(client: kube::Client, settings: &Settings, metrics: Metrics) -> anyhow::Result<()> {
    let options = &settings.injection;
    let (Some(configuration), Some(service)) = (&options.webhook, &options.webhook_service) else {
        return Ok(());
    };
    let listener = TcpListener::bind(&*options.webhook_listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {:?}", options.webhook_listen))?;
    let (tls, mut current) = watch::channel(None);
    let keeper = Keeper::new(client.clone(), configuration, service, settings.certificate_lifetime);
    tokio::spawn(keeper.run(tls));
    let pods = PodSettings { resources: options.sidecar_resources.clone(), ..settings.pods.clone() };
    let injector = Injector { api: Api::new(client, &settings.identity, metrics.clone()), metrics, pods };
    let router = Router::new().route("/inject", post(review)).with_state(Arc::new(injector));
    tokio::spawn(server::serve(listener, current.clone(), router));
    timeout(TIME_TO_START, current.wait_for(Option::is_some)).await.ok();
    Ok(())
}

async fn review(State(injector): State<Arc<Injector>>, Json(review): Json<Value>) -> Json<Value> {
    let request = &review["request"];
    // The request's own namespace, whatever the pod says of itself.
    let decision =
        injector.decide(request["namespace"].as_str().unwrap_or_default(), &request["object"]).await;
    injector.metrics.injections.with_label_values(&[if decision.is_ok() { "ok" } else { "error" }]).inc();
    let mut response = match decision {
        Ok(Injection { patch, warnings }) if patch.is_empty() => {
            json!({"allowed": true, "warnings": warnings})
        }
        Ok(Injection { patch, warnings }) => {
            let patch = STANDARD.encode(json!(patch).to_string());
            json!({"allowed": true, "warnings": warnings, "patchType": "JSONPatch", "patch": patch})
        }
        Err(cause) => json!({"allowed": false, "status": {"code": 403, "message": cause}}),
    };
    response["uid"] = request["uid"].clone();
    Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

impl Injector {
    async fn decide(&self, namespace: &str, pod: &Value) -> Result<Injection, String> {
        let Some(name) = pod["metadata"]["labels"][SIDECAR_LABEL].as_str() else {
            return Ok(Injection::default());
        };
        let Some(spec) = self.spec::<SwitchSecretSpec>(Kind::SwitchSecret, namespace, name).await? else {
            return Err(format!(
                "the label {SIDECAR_LABEL} names a SwitchSecret, and namespace {namespace} has none called {name:?}"
            ));
        };
        let spec = spec.map_err(|why| format!("SwitchSecret {name} is invalid: {why}"))?;
        // A Switch that is missing or invalid now may be there by the time the pod runs.
        let switch = self.spec::<SwitchSpec>(Kind::Switch, namespace, &spec.switch).await?;
        let edri_version = switch.and_then(Result::ok).unwrap_or_default().edri.version;
        inject(pod, &Identity { namespace, name, spec: &spec, edri_version }, &self.pods)
    }

    async fn spec<S: serde::de::DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: &str,
        name: &str,
    ) -> Result<Option<Result<S, String>>, String> {
        let object = self.api.get(&kind.id(namespace, name)).await.map_err(|error| error.to_string())?;
        Ok(object.map(|object| Resource::from_json(name, 0, object["spec"].clone()).spec))
    }
}
