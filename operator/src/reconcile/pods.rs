//! Pushes the config to a Switch's pods, and judges from their answers whether it is live.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use anyhow::Context;
use jiff::Timestamp;
use reqwest::{Certificate, Identity, RequestBuilder};
use serde_json::value::RawValue;
use turnout_model::{
    Resources,
    push::{self, PodState, Push},
};

use super::{
    Worker,
    health::{is_serving, is_up_to_date, running_at, troubles},
    infrastructure::State,
    report::Report,
};
use crate::{
    digest,
    kubernetes::Kind,
    pki::Certificates,
    plan::names::{self, OPERATOR},
    status::Fault,
};

const READ_TIMEOUT: Duration = Duration::from_secs(5);
const STARTING_RETRY: Duration = Duration::from_secs(2);
const PUSH_TIMEOUT: Duration = Duration::from_secs(60);
/// A pod moves to the new store by itself, and tells nobody.
const WHILE_THE_STORE_CHANGES: Duration = Duration::from_secs(2);

/// A kept connection to each pod.
#[derive(Default)]
pub struct Links(HashMap<SocketAddr, Link>);

struct Link {
    client: reqwest::Client,
    url: String,
    authority: String,
    renew_at: Timestamp,
}

impl Link {
    /// Dials the pod's address, and expects the certificate of the Switch's `host`.
    fn new(
        host: &str,
        address: SocketAddr,
        certificates: &Certificates,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let (own, authority) =
            (certificates.client(OPERATOR, now)?, certificates.authority.certificate.clone());
        let client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .resolve(host, address)
            .connect_timeout(READ_TIMEOUT)
            .tls_certs_only([Certificate::from_pem(authority.as_bytes())?])
            .identity(Identity::from_pem(format!("{}{}", own.key, own.certificate).as_bytes())?)
            .build()?;
        Ok(Self {
            client,
            url: format!("https://{host}:{}{}", push::PORT, push::PATH),
            authority,
            renew_at: own.renew_at,
        })
    }
}

async fn answer(request: RequestBuilder) -> anyhow::Result<PodState> {
    let response = request.send().await.map_err(reqwest::Error::without_url)?;
    let status = response.status();
    anyhow::ensure!(status.is_success(), "{status}: {}", response.text().await?);
    Ok(response.json().await?)
}

impl Worker {
    /// The states of the running pods, if there is one and all have this config.
    pub(super) async fn push(
        &mut self,
        replicas: u64,
        state: &State,
        resources: &Resources,
        report: &mut Report,
    ) -> anyhow::Result<Option<Vec<PodState>>> {
        let resources = serde_json::value::to_raw_value(resources)?;
        let mut links = std::mem::take(&mut self.links.0);
        let (mut confirmed, mut serving, mut failure) = (Vec::new(), false, None);
        let stateful_set = self.objects.get(&names::part_of(&self.switch, Kind::StatefulSet)).await?;
        let mut rolling = false;
        for ordinal in 0..replicas {
            let id = names::pod(&self.switch, ordinal);
            let Some(pod) = self.objects.get(&id).await? else { continue };
            rolling |= !stateful_set.as_ref().is_some_and(|set| is_up_to_date(&pod, set));
            let (own, plugins) = troubles(&pod);
            report.on(&self.switch).faults.extend(own);
            report.on(&self.switch).warnings.extend(plugins);
            let Some(address) = running_at(&pod) else { continue };
            serving |= is_serving(&pod);

            let authority = &state.certificates.authority.certificate;
            let link = match links.remove(&address) {
                Some(link) if link.authority == *authority && report.now < link.renew_at => link,
                _ => Link::new(&names::host(&self.switch), address, &state.certificates, report.now)?,
            };
            match self
                .confirm(&link, &resources)
                .await
                .with_context(|| format!("cannot configure the pod {}", id.name))
            {
                Ok(state) => {
                    if let Some(problem) = &state.store_problem {
                        let fault = Fault::new("StoreNotInUse", format!("in the pod {}, {problem}", id.name));
                        report.on(&self.switch).faults.push(fault);
                        report.again_in(WHILE_THE_STORE_CHANGES);
                    }
                    confirmed.push(state);
                }
                Err(error) => failure = Some(format!("{error:#}")),
            }
            self.links.0.insert(address, link);
        }

        // A pod that cannot be asked counts for nothing: replacing those is what replicas are for.
        let is_in_use = !confirmed.is_empty() && confirmed.iter().all(|pod| pod.store_problem.is_none());
        if is_in_use
            && self.store_in_use.replace(state.spec.store.clone()).as_ref() != Some(&state.spec.store)
            && replicas < state.spec.replicas.into()
        {
            report.again_in(Duration::ZERO);
        }
        if let Some(failure) = &failure {
            tracing::warn!(switch = %self.switch, "{failure}");
            report.outcome.failed = true;
            // A new pod waits for this, and must not sit out a backoff that some other fault has run up.
            if !serving {
                report.again_in(STARTING_RETRY);
            }
            let reason = if serving { "PushFailed" } else { Fault::PENDING };
            report.on(&self.switch).faults.push(Fault::new(reason, failure));
        }
        if failure.is_some() || !serving {
            let pod = names::pod(&self.switch, 0).name;
            let message =
                format!("waiting for the pod {pod}; if this lasts, describe the Switch and its StatefulSet");
            report.not_live = Some(Fault::new(Fault::PENDING, message));
            report.earlier_stands = serving;
        } else if rolling {
            // Of the Switch alone: the old pods have the other resources.
            let message =
                "waiting for the StatefulSet to bring its pods up to date; if this lasts, describe it";
            report.on(&self.switch).faults.push(Fault::new(Fault::PENDING, message));
        }
        Ok((failure.is_none() && !confirmed.is_empty()).then_some(confirmed))
    }

    async fn confirm(&self, link: &Link, resources: &RawValue) -> anyhow::Result<PodState> {
        let digest = digest(resources.get().as_bytes());
        let state = answer(link.client.get(&link.url).timeout(READ_TIMEOUT)).await?;
        if state.digest.as_ref() == Some(&digest) {
            return Ok(state);
        }
        let push = Push { replaces: state.version, digest, resources };
        let pushed = answer(link.client.put(&link.url).timeout(PUSH_TIMEOUT).json(&push)).await;
        self.context.metrics.pushes.with_label_values(&[if pushed.is_ok() { "ok" } else { "error" }]).inc();
        pushed
    }
}
