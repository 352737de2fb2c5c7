//! One pass over a Switch: read, compile, apply, push, report.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use turnout_model::{Config, Resource, Resources, SwitchSpec, compile};

use super::{
    Worker,
    report::{Outcome, Report},
};
use crate::{
    index::{Member, Record},
    kubernetes::{ApiError, Kind, is_ours},
    plan::{names, plugins},
    status::Fault,
};

/// Well inside the 128 levels of the pod's parser, which would refuse the whole push.
const MAX_DEPTH: usize = 64;

impl Worker {
    pub(super) async fn pass(&mut self) -> Outcome {
        let mut report = Report::new(self.context.settings.resync_interval);
        let members = self.context.index.members(&self.switch);
        let owner = records(&members, Kind::Switch).next();
        if self.is_default() {
            match self.ensure_default().await {
                // The watch is about to show it.
                Ok(()) if owner.is_none() => {
                    self.objects.cache.invalidate(&self.switch, None);
                    return Outcome { failed: false, again: Duration::from_secs(1) };
                }
                Ok(()) => {}
                Err(error) => drop(report.written::<()>(&self.switch, Err(error))),
            }
        }
        let converged = match owner {
            Some(owner) => self.converge(owner, &members, &mut report).await,
            None => {
                self.forget_gauges();
                let (name, namespace) = (&self.switch.name, &self.switch.namespace);
                let message = format!(
                    "there is no Switch {name} in {namespace}: apply one, or name another in spec.switch"
                );
                report.not_live = Some(Fault::new("NoSwitch", message));
                Ok(())
            }
        };
        match converged {
            Ok(()) => {
                self.objects.cache.forget_unused();
                self.write_statuses(&members, &mut report).await;
            }
            // What could not be read may well exist, so the pods and the statuses stay as they are.
            Err(error) => {
                tracing::warn!(switch = %self.switch, "{error:#}");
                report.outcome.failed = true;
            }
        }
        report.outcome
    }

    /// A Switch named default that a user made is left alone.
    async fn ensure_default(&self) -> Result<(), ApiError> {
        if self.objects.get(&self.switch).await?.is_none_or(|live| is_ours(&live)) {
            self.objects.ensure(&self.switch, json!({"spec": self.context.settings.default_switch})).await?;
        }
        Ok(())
    }

    async fn converge(
        &mut self,
        owner: &Record,
        members: &[Member],
        report: &mut Report,
    ) -> anyhow::Result<()> {
        report.on(&owner.id).host = Some(names::host(&self.switch));
        let declared = valid_spec(owner);
        if let Err(mistake) = &declared {
            report.on(&owner.id).faults.push(Fault::new(Fault::INVALID, mistake));
        }
        let Some(mut state) = self.ensure_state(owner, declared.ok(), report).await? else {
            let message = format!("the Switch {} cannot run: see its status", self.switch.name);
            report.not_live = Some(Fault::new("SwitchNotReady", message));
            return Ok(());
        };
        let secrets = self.read_secrets(&mut state.spec, report).await?;
        let (spec, authority) = (&state.spec, &state.certificates.authority.certificate);
        for name in plugins::without_image(spec) {
            let message = format!("nothing runs the plugin {name}: set its image and command");
            report.on(&owner.id).warnings.push(Fault::new("Incomplete", message));
        }

        let mut clients = self.read_clients(members, authority, report).await?;
        let mut resources = Resources {
            switch: Resource {
                name: owner.id.name.clone(),
                generation: owner.generation,
                spec: Ok(spec.clone()),
            },
            routes: records(members, Kind::Route).map(decode).collect(),
            policies: records(members, Kind::Policy).map(decode).collect(),
            switch_secrets: clients.iter().map(|client| client.resource.clone()).collect(),
            keys: clients.iter().filter_map(|client| client.keys()).collect(),
            secrets,
            ..Resources::default()
        };
        let egress = self.resolve_traffic(spec, &mut resources, report).await?;
        self.compiled.get_or_insert_with(|| established_clients(members, &resources));
        self.check(&mut resources, report);
        // A rejected SwitchSecret is handed no key: it may be another's.
        clients.retain(|client| resources.keys.contains_key(&client.resource.name));

        // Before the push, so that a pod which restarts after it finds every key that it lists.
        let restartable = self.ensure_pod_secret(owner, &state, &resources, report).await?;
        let replicas = self.ensure_workload(owner, spec, egress, report).await?;
        let pods = self.push(replicas, &state, &resources, report).await?;
        let pods = pods.as_deref().filter(|_| restartable);
        self.advance_keys(&mut clients, pods, authority, report).await?;
        Ok(())
    }

    /// Compiles as the pods will, for the sake of the status.
    fn check(&mut self, resources: &mut Resources, report: &mut Report) {
        let config = compile(resources, self.compiled.as_ref());
        let id = |kind, name: &str| Kind::from(kind).id(&self.switch.namespace, name);
        for problem in config.problems() {
            let findings = report.on(&id(problem.kind, &problem.name));
            // A cause that the operator found itself is the more exact one.
            if findings.faults.is_empty() {
                findings.faults.push(Fault::new(Fault::INVALID, &problem.message));
            }
            // Of two that share a key the earlier keeps it, and a new pod cannot tell which that is.
            if problem.kind == turnout_model::Kind::SwitchSecret {
                resources.keys.remove(&problem.name);
            }
        }
        for warning in config.warnings() {
            let reason = if warning.kind == turnout_model::Kind::Route { "Unserved" } else { "Incomplete" };
            report.on(&id(warning.kind, &warning.name)).warnings.push(Fault::new(reason, &warning.message));
        }
        self.compiled = Some(config);
    }
}

/// For a new leader: the SwitchSecrets that its predecessor did not reject, and so had their keys first.
fn established_clients(members: &[Member], resources: &Resources) -> Config {
    let clients = members.iter().filter(|member| member.record.id.kind == Kind::SwitchSecret);
    let accepted =
        clients.filter(|member| member.status.ready_reason().is_some_and(|why| why != Fault::INVALID));
    let switch_secrets = accepted.map(|member| decode(&member.record)).collect();
    compile(&Resources { switch_secrets, keys: resources.keys.clone(), ..Resources::default() }, None)
}

fn valid_spec(switch: &Record) -> Result<SwitchSpec, String> {
    let alone = Resources { switch: decode(switch), ..Resources::default() };
    match compile(&alone, None).problems() {
        [] => alone.switch.spec,
        [problem, ..] => Err(problem.message.clone()),
    }
}

pub(super) fn records(members: &[Member], kind: Kind) -> impl Iterator<Item = &Record> {
    members.iter().map(|member| &*member.record).filter(move |record| record.id.kind == kind)
}

pub(super) fn decode<S: DeserializeOwned>(record: &Record) -> Resource<S> {
    let (name, generation) = (record.id.name.clone(), record.generation);
    match serde_json::from_str(&record.spec) {
        Ok(spec) if depth(&spec) <= MAX_DEPTH => Resource::from_json(name, generation, spec),
        // The API server sends well-formed JSON, so the parser too can only have objected to the depth.
        _ => Resource { name, generation, spec: Err(format!("spec: nested deeper than {MAX_DEPTH} levels")) },
    }
}

fn depth(value: &Value) -> usize {
    let inner = value
        .as_array()
        .into_iter()
        .flatten()
        .chain(value.as_object().into_iter().flat_map(|map| map.values()));
    1 + inner.map(depth).max().unwrap_or(0)
}
