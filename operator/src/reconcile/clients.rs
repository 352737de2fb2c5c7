//! SwitchSecrets: their keys, their Secrets and their NetworkPolicies.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use turnout_model::{
    ExistingSecret, Key, Resource, SwitchSecretSpec, parse_keys,
    push::{KeyUse, MAX_PEERS, PodState},
};

use super::{
    CONCURRENCY, Worker,
    infrastructure::not_for_reference,
    pass::{decode, records},
    report::Report,
};
use crate::{
    index::{Member, Record},
    kubernetes::{ApiError, Kind, ObjectId, is_ours, secret_data},
    plan::{
        keys::{self, Ring, Stage},
        names, network,
    },
    status::{Fault, KeyStage, KeyStatus, as_stored},
};

pub struct Client<'a> {
    record: &'a Record,
    pub resource: Resource<SwitchSecretSpec>,
    keys: Keys,
}

enum Keys {
    None,
    External {
        source: String,
        keys: Vec<Key>,
    },
    /// `changed` in this pass. One step a pass lets status show every stage.
    Generated {
        ring: Ring,
        changed: bool,
    },
}

impl Client<'_> {
    /// Its name and what the pods are to accept for it.
    pub fn keys(&self) -> Option<(String, Vec<Key>)> {
        let keys = match &self.keys {
            Keys::None => return None,
            Keys::External { keys, .. } => keys.clone(),
            Keys::Generated { ring, .. } => ring.accepted(),
        };
        Some((self.resource.name.clone(), keys))
    }
}

fn secret_of(record: &Record) -> ObjectId {
    names::client_part_of(&record.id, Kind::Secret)
}

impl Worker {
    /// Finds every SwitchSecret's keys, making those that are missing or due.
    pub(super) async fn read_clients<'a>(
        &self,
        members: &'a [Member],
        authority: &str,
        report: &mut Report,
    ) -> Result<Vec<Client<'a>>, ApiError> {
        let parts = |record: &Record| {
            [Kind::Secret, Kind::NetworkPolicy].map(|kind| names::client_part_of(&record.id, kind))
        };
        let parts: Vec<_> = records(members, Kind::SwitchSecret).flat_map(parts).collect();
        let reads = stream::iter(parts).map(|id| async move { self.objects.get(&id).await.map(drop) });
        reads.buffer_unordered(CONCURRENCY).try_collect::<()>().await?;

        let mut clients = Vec::new();
        for record in records(members, Kind::SwitchSecret) {
            let resource = decode::<SwitchSecretSpec>(record);
            let policy = network::client_policy(&self.switch, &record.id.name, resource.spec.as_ref().ok());
            self.ensure_owned(
                record,
                &names::client_part_of(&record.id, Kind::NetworkPolicy),
                policy,
                report,
            )
            .await?;
            let keys = match &resource.spec {
                Ok(SwitchSecretSpec { existing_secret: Some(source), .. }) => {
                    self.external_keys(record, source, authority, report).await?
                }
                Ok(spec) => self.generated_keys(record, spec, authority, report).await?,
                Err(_) => Keys::None,
            };
            clients.push(Client { record, resource, keys });
        }
        Ok(clients)
    }

    async fn external_keys(
        &self,
        record: &Record,
        source: &ExistingSecret,
        authority: &str,
        report: &mut Report,
    ) -> Result<Keys, ApiError> {
        let secret = self.objects.get(&Kind::Secret.id(&record.id.namespace, &source.name)).await?;
        let found = keys_in(secret.as_deref(), source);
        // At once, and even if the source is unusable: changing back must not revive a generated key.
        let own = self.objects.get(&secret_of(record)).await?.filter(|own| is_ours(own));
        let accepted = found.as_deref().unwrap_or_default();
        if let Some(wanted) = own.and_then(|own| keys::handed_over(&own, &source.name, accepted, authority)) {
            self.ensure_owned(record, &secret_of(record), wanted, report).await?;
        }
        Ok(match found {
            Ok(keys) => Keys::External { source: source.name.clone(), keys },
            Err(message) => {
                report.on(&record.id).faults.push(Fault::new("NoKey", message));
                Keys::None
            }
        })
    }

    async fn generated_keys(
        &self,
        record: &Record,
        spec: &SwitchSecretSpec,
        authority: &str,
        report: &mut Report,
    ) -> Result<Keys, ApiError> {
        let secret = self.objects.get(&secret_of(record)).await?.filter(|secret| is_ours(secret));
        let held = secret.and_then(|secret| Ring::read(record, &secret, report.now));
        let wanted = held.clone().unwrap_or_else(|| Ring::fresh(record, report.now)).started(
            record,
            &spec.rotation,
            report.now,
        );
        let saved = self.ensure_owned(record, &secret_of(record), wanted.secret(authority), report).await?;
        let changed = saved.is_some() && held.as_ref() != Some(&wanted);
        // A key that could not be saved is not used, and a revoked one is not `held`.
        Ok(saved.map(|()| wanted).or(held).map_or(Keys::None, |ring| Keys::Generated { ring, changed }))
    }

    /// The steps that wait for the pods. `pods` is None unless every one accepts the keys that were read.
    pub(super) async fn advance_keys(
        &self,
        clients: &mut [Client<'_>],
        pods: Option<&[PodState]>,
        authority: &str,
        report: &mut Report,
    ) -> Result<(), ApiError> {
        let mut retiring = 0;
        for client in clients {
            let (record, Ok(spec)) = (client.record, &client.resource.spec) else { continue };
            let (id, overlap) = (secret_of(record), spec.rotation.overlap.0);
            let (stage, next_rotation) = match &mut client.keys {
                Keys::None => continue,
                Keys::External { source, keys } => {
                    // Clients get a changed key only after the pods, but need not wait for their first.
                    if pods.is_some() || self.objects.get(&id).await?.is_none() {
                        self.ensure_owned(record, &id, keys::copied_secret(source, keys, authority), report)
                            .await?;
                    }
                    (KeyStage::External, None)
                }
                Keys::Generated { ring, changed } => {
                    if let Some(pods) = pods.filter(|_| !*changed) {
                        let next = ring.clone().advanced(|key| usage(pods, key), overlap, report.now);
                        if next != *ring
                            && self.ensure_owned(record, &id, next.secret(authority), report).await?.is_some()
                        {
                            // A retired key is reported as such only once the next pass has pushed that.
                            if next.stage != Stage::Stable {
                                *ring = next;
                            }
                            *changed = true;
                        }
                    }
                    if *changed {
                        report.again_in(Duration::ZERO);
                    }
                    match ring.stage {
                        Stage::Stable => (KeyStage::Stable, ring.next_rotation(&spec.rotation)),
                        Stage::Distributing { .. } => (KeyStage::Distributing, None),
                        Stage::Retiring { .. } => (KeyStage::Retiring, None),
                    }
                }
            };
            let keys = client.keys().map(|(_, keys)| keys).unwrap_or_default();
            let Some((current, old)) = keys.split_first() else { continue };
            if !old.is_empty() {
                retiring += old.len();
                report.again_in((overlap / 4).clamp(Duration::from_millis(500), Duration::from_secs(30)));
            }
            next_rotation.filter(|due| *due > report.now).into_iter().for_each(|due| report.again_at(due));
            report.on(&record.id).keys = Some(KeyStatus {
                secret_name: id.name,
                stage,
                fingerprint: current.fingerprint(),
                next_rotation: next_rotation.map(as_stored),
                old_key_peers: recent_peers(pods.unwrap_or_default(), old, overlap),
            });
        }
        let gauge = self.context.metrics.retiring_keys.with_label_values(&self.gauge_labels());
        gauge.set(retiring.try_into().unwrap_or(i64::MAX));
        Ok(())
    }
}

fn keys_in(
    secret: Option<&Value>,
    ExistingSecret { name, key }: &ExistingSecret,
) -> Result<Vec<Key>, String> {
    if secret.is_some_and(is_ours) {
        return Err(not_for_reference(name));
    }
    let data =
        secret_data(secret.ok_or_else(|| {
            format!("there is no Secret {name}: create it, with the keys in its entry {key}")
        })?);
    let text = data.get(key).ok_or_else(|| {
        format!("the Secret {name} has no text entry {key}: add it, or set existingSecret.key")
    })?;
    parse_keys(text).map_err(|error| format!("in the Secret {name}, {error}"))
}

/// Over all pods. One that does not report on the key counts as using it.
fn usage(pods: &[PodState], key: &Key) -> KeyUse {
    let uses: Vec<_> =
        pods.iter().map(|pod| pod.old_keys.get(&key.fingerprint()).cloned().unwrap_or_default()).collect();
    KeyUse {
        idle: uses.iter().map(|used| used.idle).min().unwrap_or_default(),
        peers: uses.into_iter().flat_map(|used| used.peers).collect(),
    }
}

fn recent_peers(pods: &[PodState], keys: &[Key], overlap: Duration) -> Vec<String> {
    let peers = keys.iter().flat_map(|key| usage(pods, key).peers).filter(|(_, idle)| *idle < overlap);
    peers.map(|(peer, _)| peer).collect::<BTreeSet<_>>().into_iter().take(MAX_PEERS).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_key_is_taken_from_a_secret_that_the_operator_made() {
        let source = ExistingSecret { name: "billing-turnout".to_owned(), key: "keys".to_owned() };
        let mut secret = crate::plan::secret([("keys", "k".repeat(32))]);
        assert_eq!(keys_in(Some(&secret), &source).unwrap().len(), 1);
        secret["metadata"]["labels"][names::MANAGED_BY_LABEL] = json!(names::OPERATOR);
        assert_eq!(keys_in(Some(&secret), &source).unwrap_err(), not_for_reference("billing-turnout"));
    }
}
