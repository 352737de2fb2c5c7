//! Leader election on a Lease.
//!
//! Expiry is judged by how long this process has seen the Lease unchanged, never by comparing clocks,
//! and a leader that cannot renew gives up before any other may take over. kube-lease-manager does neither.

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub struct Election {
    leases: Api<Lease>,
    name: String,
    identity: String,
    duration: Duration,
    /// The Lease's resourceVersion as last read, and since when it has been that.
    observed: Option<(Option<String>, Instant)>,
    renewed: Instant,
}

impl Election {
    pub fn new(client: Client, name: &str, identity: &str, duration: Duration) -> Self {
        Self {
            leases: Api::default_namespaced(client),
            name: name.to_owned(),
            identity: identity.to_owned(),
            duration,
            observed: None,
            renewed: Instant::now(),
        }
    }

    /// Returns as the leader. `standing_by` is called whenever another holds the Lease.
    pub async fn win(&mut self, standing_by: impl Fn()) {
        loop {
            match self.claim_before(Instant::now() + self.renew_deadline()).await {
                Ok(true) => return,
                Ok(false) => standing_by(),
                Err(error) => tracing::warn!("{error:#}"),
            }
            sleep(self.period()).await;
        }
    }

    /// Renews the Lease, and returns once this process may no longer act as the leader.
    pub async fn hold(&mut self) {
        loop {
            sleep(self.period()).await;
            let deadline = self.renewed + self.renew_deadline();
            match self.claim_before(deadline).await {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) if Instant::now() + self.period() < deadline => tracing::warn!("{error:#}"),
                Err(error) => return tracing::warn!("{error:#}"),
            }
        }
    }

    /// Lets a standby take over without waiting for the Lease to run out.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = self.leases.get(&self.name).await?;
            let spec = lease.spec.get_or_insert_default();
            if spec.holder_identity.take().as_ref() == Some(&self.identity) {
                self.leases.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            kube::Result::<()>::Ok(())
        };
        if !matches!(timeout(self.renew_deadline(), release).await, Ok(Ok(()))) {
            tracing::warn!("cannot release the Lease {}; it will run out", self.name);
        }
    }

    async fn claim_before(&mut self, deadline: Instant) -> anyhow::Result<bool> {
        let started = Instant::now();
        let claim = async { anyhow::Ok(timeout_at(deadline, self.claim()).await??) };
        let won = claim.await.with_context(|| format!("cannot claim the Lease {}", self.name))?;
        if won {
            self.renewed = started;
        }
        Ok(won)
    }

    async fn claim(&mut self) -> kube::Result<bool> {
        let mut lease = self.leases.get_opt(&self.name).await?.unwrap_or_else(|| Lease {
            metadata: ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() },
            spec: None,
        });
        let version = lease.metadata.resource_version.clone();
        let since =
            self.observed.take().filter(|(seen, _)| *seen == version).map_or_else(Instant::now, |(_, at)| at);
        self.observed = Some((version.clone(), since));

        let held = lease.spec.take().unwrap_or_default();
        lease.spec = claimed(held, &self.identity, self.duration, since.elapsed(), Timestamp::now());
        let written = match (&lease.spec, version) {
            (None, _) => return Ok(false),
            (_, None) => self.leases.create(&PostParams::default(), &lease).await,
            (_, Some(_)) => self.leases.replace(&self.name, &PostParams::default(), &lease).await,
        };
        written.map(|_| true)
    }

    fn period(&self) -> Duration {
        self.duration / 8
    }

    fn renew_deadline(&self) -> Duration {
        self.duration * 2 / 3
    }
}

/// The Lease as `identity` would write it, or None while it is another's.
fn claimed(
    held: LeaseSpec,
    identity: &str,
    duration: Duration,
    unchanged: Duration,
    now: Timestamp,
) -> Option<LeaseSpec> {
    let holder = held.holder_identity.as_deref().unwrap_or_default();
    let term = Duration::from_secs(held.lease_duration_seconds.unwrap_or(0).try_into().unwrap_or(0));
    let ours = holder == identity;
    (ours || holder.is_empty() || unchanged >= term).then(|| LeaseSpec {
        holder_identity: Some(identity.to_owned()),
        lease_duration_seconds: Some(duration.as_secs().try_into().unwrap_or(i32::MAX)),
        acquire_time: if ours { held.acquire_time.clone() } else { Some(MicroTime(now)) },
        renew_time: Some(MicroTime(now)),
        lease_transitions: Some(held.lease_transitions.map_or(0, |n| n.saturating_add((!ours).into()))),
        ..LeaseSpec::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERM: Duration = Duration::from_secs(15);

    fn claim(held: &LeaseSpec, identity: &str, unchanged: u64) -> Option<LeaseSpec> {
        claimed(held.clone(), identity, TERM, Duration::from_secs(unchanged), Timestamp::UNIX_EPOCH)
    }

    #[test]
    fn a_lease_passes_on_only_when_released_or_unchanged_for_its_term() {
        let held = claim(&LeaseSpec::default(), "a", 0).unwrap();
        assert_eq!(claim(&held, "a", 1).unwrap().lease_transitions, Some(0));
        assert_eq!(claim(&held, "b", 14), None);
        assert_eq!(claim(&held, "b", 15).unwrap().lease_transitions, Some(1));
        assert!(claim(&LeaseSpec { holder_identity: None, ..held }, "b", 0).is_some());
    }
}
