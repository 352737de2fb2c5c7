//! The objects that a Switch owns, and its claim, which nothing owns so that it outlives the Switch.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use turnout_model::{ByteSize, JetStreamSpec, Resources, SecretData, SwitchSpec, push};

use super::{Worker, report::Report};
use crate::{
    index::Record,
    kubernetes::{ApiError, Kind, ObjectId, is_ours, secret_data},
    pki::Certificates,
    plan::{self, names, network, plugins, service, workload},
    status::Fault,
};

const CERTIFICATES_ENTRY: &str = "certificates.json";
const SPEC_ENTRY: &str = "spec.json";

/// What the operator remembers of a Switch.
pub struct State {
    /// The last valid one, which the switch runs on while the resource is invalid.
    pub spec: SwitchSpec,
    pub certificates: Certificates,
}

impl Worker {
    /// None if the Switch has never had a usable spec and certificates.
    pub(super) async fn ensure_state(
        &self,
        owner: &Record,
        declared: Option<SwitchSpec>,
        report: &mut Report,
    ) -> anyhow::Result<Option<State>> {
        let (id, settings) = (names::state_secret(&self.switch), &self.context.settings);
        let stored = self.objects.get(&id).await?.map(|secret| secret_data(&secret)).unwrap_or_default();
        let held: Option<Certificates> = entry(&stored, CERTIFICATES_ENTRY);
        let Some(mut spec) = declared.or_else(|| entry(&stored, SPEC_ENTRY)) else { return Ok(None) };
        if let Some(jetstream) = &mut spec.store.jetstream {
            let names = [self.switch.namespace.as_str(), &self.switch.name];
            jetstream.stream.get_or_insert_with(|| JetStreamSpec::default_stream(&names));
        }

        let hosts = names::certificate_names(&self.switch, &settings.cluster_domain, &spec.tls.extra_names);
        let subject = format!("Turnout {}", self.switch.name);
        let current =
            Certificates::current(held.clone(), &subject, &hosts, settings.certificate_lifetime, report.now)?;
        let wanted = plan::secret([(CERTIFICATES_ENTRY, to_json(&current)), (SPEC_ENTRY, to_json(&spec))]);
        let saved = self.ensure_owned(owner, &id, wanted, report).await?;
        let Some(certificates) = saved.map(|_| current).or(held) else { return Ok(None) };

        if certificates.server.renew_at > report.now {
            report.again_at(certificates.server.renew_at);
        }
        let expiry = self.context.metrics.certificate_expiry.with_label_values(&self.gauge_labels());
        expiry.set(certificates.server.expires.as_second());
        Ok(Some(State { spec, certificates }))
    }

    /// Those that the spec refers to, and that exist. The operator's own are withheld, from mounts too.
    pub(super) async fn read_secrets(
        &self,
        spec: &mut SwitchSpec,
        report: &mut Report,
    ) -> Result<BTreeMap<String, SecretData>, ApiError> {
        let (mut secrets, mut withheld) = (BTreeMap::new(), BTreeSet::new());
        let pushed = spec.secret_names();
        for name in pushed.iter().copied().chain(plugins::mounted_secrets(spec)) {
            match self.objects.get(&Kind::Secret.id(&self.switch.namespace, name)).await? {
                Some(secret) if is_ours(&secret) => {
                    withheld.insert(name.to_owned());
                }
                Some(secret) if pushed.contains(name) => {
                    secrets.insert(
                        name.to_owned(),
                        SecretData::deserialize(&secret["data"]).unwrap_or_default(),
                    );
                }
                _ => {}
            }
        }
        plugins::unmount(spec, &withheld);
        let faults = withheld.iter().map(|name| Fault::new("SecretRefused", not_for_reference(name)));
        report.on(&self.switch).faults.extend(faults);
        Ok(secrets)
    }

    pub(super) async fn ensure_pod_secret(
        &self,
        owner: &Record,
        State { certificates, .. }: &State,
        resources: &Resources,
        report: &mut Report,
    ) -> Result<bool, ApiError> {
        let credentials =
            push::Credentials { keys: resources.keys.clone(), secrets: resources.secrets.clone() };
        let wanted = plan::secret([
            (push::AUTHORITY_ENTRY, certificates.authority.certificate.clone()),
            (push::CERTIFICATE_ENTRY, certificates.server.certificate.clone()),
            (push::PRIVATE_KEY_ENTRY, certificates.server.key.clone()),
            (push::CREDENTIALS_ENTRY, to_json(&credentials)),
        ]);
        Ok(self.ensure_owned(owner, &names::pod_secret(&self.switch), wanted, report).await?.is_some())
    }

    /// Returns how many pods there may be.
    pub(super) async fn ensure_workload(
        &self,
        owner: &Record,
        spec: &SwitchSpec,
        egress: Vec<Value>,
        report: &mut Report,
    ) -> Result<u64, ApiError> {
        let (switch, settings) = (&self.switch, &self.context.settings);
        let part = |kind| names::part_of(switch, kind);
        let policy = network::switch_policy(switch, spec, &settings.network_policy, egress);
        let fenced = self.ensure_owned(owner, &part(Kind::NetworkPolicy), policy, report).await?.is_some();
        self.ensure_owned(owner, &part(Kind::Service), service::service(switch, spec), report).await?;

        self.ensure_owned(
            owner,
            &part(Kind::PodDisruptionBudget),
            workload::disruption_budget(switch),
            report,
        )
        .await?;

        let live = self.objects.get(&part(Kind::StatefulSet)).await?;
        let replicas = workload::replicas(spec, live.as_deref(), self.store_in_use.as_ref());
        // No first pod without its NetworkPolicy.
        if fenced || live.is_some() {
            let wanted = workload::stateful_set(
                switch,
                spec,
                replicas,
                &settings.pods,
                &settings.cluster_domain,
                live.as_deref(),
            );
            self.ensure_owned(owner, &part(Kind::StatefulSet), wanted, report).await?;
        }
        self.grow_claim(workload::storage_size(&spec.storage), report).await?;
        let present = live.and_then(|live| live["status"]["replicas"].as_u64()).unwrap_or(0);
        report.on(switch).scale = Some((present, names::pod_selector(switch)));
        Ok(present.max(replicas))
    }

    async fn grow_claim(&self, wanted: ByteSize, report: &mut Report) -> Result<(), ApiError> {
        let id = names::claim(&self.switch);
        // Only a bound claim can grow.
        let Some(claim) = self.objects.get(&id).await?.filter(|claim| claim["status"]["phase"] == "Bound")
        else {
            return Ok(());
        };
        let Ok(size) = ByteSize::deserialize(&claim["spec"]["resources"]["requests"]["storage"]) else {
            return Ok(());
        };
        let refusal = if wanted > size {
            let request = json!({"spec": {"resources": {"requests": {"storage": wanted.to_string()}}}});
            self.objects.merge(&id, request).await.err().map(|error| error.to_string())
        } else {
            (wanted < size).then(|| format!("a volume cannot shrink: set storage.size to {size} or more"))
        };
        report.on(&self.switch).warnings.extend(refusal.map(|message| Fault::new("NotResized", message)));
        Ok(())
    }

    /// None if the write was refused, which is then a fault of `owner`.
    pub(super) async fn ensure_owned(
        &self,
        owner: &Record,
        id: &ObjectId,
        wanted: Value,
        report: &mut Report,
    ) -> Result<Option<()>, ApiError> {
        report.written(&owner.id, self.objects.ensure(id, plan::owned_by(owner, wanted)).await.map(drop))
    }
}

pub(super) fn not_for_reference(secret: &str) -> String {
    format!(
        "the Secret {secret} is the operator's own: name a Secret of yours, without the operator's labels and annotations"
    )
}

fn entry<T: for<'de> Deserialize<'de>>(stored: &BTreeMap<String, String>, name: &str) -> Option<T> {
    serde_json::from_str(stored.get(name)?).ok()
}

fn to_json(value: &impl Serialize) -> String {
    json!(value).to_string()
}
