//! The webhook's certificate. The replicas share it through a Secret, and whichever finds it due renews it.
//!
//! The authority keeps its key when it is renewed, so the API server trusts old and new certificates
//! alike while the replicas catch up.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret},
};
use kube::{
    Api, Resource,
    api::{Patch, PatchParams, PostParams},
};
use rustls::ServerConfig;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{pki::Certificates, plan::names::OPERATOR};

const ENTRY: &str = "certificates.json";
const BETWEEN_CHECKS: Duration = Duration::from_secs(10);
const AFTER_A_FAILURE: Duration = Duration::from_secs(1);

pub struct Keeper {
    secrets: Api<Secret>,
    configurations: Api<MutatingWebhookConfiguration>,
    configuration: String,
    service: String,
    host: String,
    lifetime: Duration,
    /// In case the Secret is deleted.
    held: Option<Certificates>,
}

impl Keeper {
    pub fn new(client: kube::Client, configuration: &str, service: &str, lifetime: Duration) -> Self {
        Self {
            host: format!("{service}.{}.svc", client.default_namespace()),
            secrets: Api::default_namespaced(client.clone()),
            configurations: Api::all(client),
            configuration: configuration.to_owned(),
            service: service.to_owned(),
            lifetime,
            held: None,
        }
    }

    pub async fn run(mut self, tls: watch::Sender<Option<Arc<ServerConfig>>>) {
        let mut last_failure = String::new();
        loop {
            match timeout(BETWEEN_CHECKS, self.check()).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(config) => {
                    tls.send_replace(Some(config));
                    last_failure.clear();
                    sleep(BETWEEN_CHECKS).await;
                }
                Err(error) => {
                    let failure = format!("{error:#}");
                    if failure != last_failure {
                        tracing::warn!(
                            cause = failure,
                            "cannot keep the webhook's certificate; trying again"
                        );
                        last_failure = failure;
                    }
                    sleep(AFTER_A_FAILURE).await;
                }
            }
        }
    }

    /// A write of the Secret names the version that it read, so of two replicas that race, one fails and reads again.
    async fn check(&mut self) -> anyhow::Result<Arc<ServerConfig>> {
        let write = PostParams { field_manager: Some(OPERATOR.to_owned()), ..PostParams::default() };
        let configuration = self.configurations.get(&self.configuration).await?;
        let mut secret = self.secrets.get_opt(&self.service).await?.unwrap_or_default();
        let stored = secret.data.as_ref().and_then(|data| serde_json::from_slice(&data.get(ENTRY)?.0).ok());
        let (held, names) = (stored.clone().or_else(|| self.held.clone()), [self.host.clone()]);
        let current = Certificates::current(held, &self.service, &names, self.lifetime, Timestamp::now())?;
        // Also after a reinstall, lest the Secret go with the configuration that it belonged to.
        let owners = Some(Vec::from_iter(configuration.owner_ref(&())));
        if stored.as_ref() != Some(&current) || secret.metadata.owner_references != owners {
            secret.data = Some([(ENTRY.to_owned(), ByteString(serde_json::to_vec(&current)?))].into());
            secret.metadata.owner_references = owners;
            match secret.metadata.name.replace(self.service.clone()) {
                Some(name) => self.secrets.replace(&name, &write, &secret).await?,
                None => self.secrets.create(&write, &secret).await?,
            };
            tracing::info!(expires = %current.server.expires, "stored the webhook's certificate");
        }
        let bundle = Some(ByteString(current.authority.certificate.clone().into()));
        let webhooks = configuration.webhooks.iter().flatten();
        if webhooks.clone().any(|hook| hook.client_config.ca_bundle != bundle) {
            let webhooks =
                webhooks.map(|hook| json!({"name": hook.name, "clientConfig": {"caBundle": bundle}}));
            let patch = Patch::Strategic(json!({"webhooks": webhooks.collect::<Vec<_>>()}));
            let params = PatchParams { field_manager: write.field_manager, ..Default::default() };
            self.configurations.patch(&self.configuration, &params, &patch).await?;
        }
        let server = &self.held.insert(current).server;
        Ok(turnout_model::tls::server_config(&server.certificate, &server.key)?)
    }
}
