//! `turnout check`.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Result, ensure};
use serde::Serialize;
use turnout_model::{
    PolicySpec, Problem, Resource, Resources, RouteSpec, SwitchManifests, SwitchSecretSpec, SwitchSpec,
    compile, load_all,
};

use super::or_standard_input;
use crate::{
    cli::output::{self, counted},
    manifests,
};

#[derive(clap::Args)]
pub struct Options {
    /// A manifest, a directory of them, or - for standard input; may be repeated
    #[arg(short, long = "filename", value_name = "PATH", required = true)]
    files: Vec<PathBuf>,
    /// Print JSON, with every resource as it was understood
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Verdict {
    valid: bool,
    errors: Vec<String>,
    warnings: Vec<String>,
    notes: Vec<String>,
    switches: Vec<Understood>,
}

/// The resources of one Switch, by name and with their defaults, and none of their Secrets.
#[derive(Serialize)]
struct Understood {
    namespace: Option<String>,
    name: String,
    switch: Option<SwitchSpec>,
    routes: BTreeMap<String, RouteSpec>,
    policies: BTreeMap<String, PolicySpec>,
    switch_secrets: BTreeMap<String, SwitchSecretSpec>,
}

impl Options {
    pub fn run(self) -> Result<()> {
        let verdict = judge(&self.files.into_iter().map(or_standard_input).collect::<Vec<_>>());
        let printed = if self.json { output::print_json(&verdict) } else { describe(&verdict) };
        ensure!(
            verdict.valid,
            verdict.errors.iter().map(|error| output::escape(error)).collect::<Vec<_>>().join("\nerror: ")
        );
        printed
    }
}

fn judge(paths: &[PathBuf]) -> Verdict {
    let loaded = manifests::read(paths).map_err(|error| vec![format!("{error:#}")]).and_then(|files| {
        load_all(&files).map_err(|errors| errors.iter().map(ToString::to_string).collect())
    });
    let mut verdict = Verdict::default();
    match loaded {
        Err(errors) => verdict.errors = errors,
        Ok(loaded) => {
            verdict.notes = loaded.skipped;
            let is_alone = loaded.switches.len() == 1;
            match loaded.switches.len() {
                0 => verdict.errors.push(manifests::NOTHING.to_owned()),
                1 => {}
                many => {
                    verdict.notes.push(format!("these are {many} Switches, and `turnout serve` takes one"))
                }
            }
            loaded.switches.into_iter().for_each(|switch| verdict.add(switch, is_alone));
        }
    }
    Verdict { valid: verdict.errors.is_empty(), ..verdict }
}

fn by_name<S>(resources: Vec<Resource<S>>) -> BTreeMap<String, S> {
    resources.into_iter().filter_map(|resource| Some((resource.name, resource.spec.ok()?))).collect()
}

fn title(namespace: Option<&String>, name: &str) -> String {
    format!("Switch {name}{}", output::or_empty(namespace.map(|namespace| format!(" in {namespace}"))))
}

impl Verdict {
    fn add(&mut self, SwitchManifests { namespace, resources }: SwitchManifests, is_alone: bool) {
        let config = compile(&resources, None);
        let Resources { switch, routes, policies, switch_secrets, .. } = resources;
        let place =
            if is_alone { String::new() } else { format!("[{}] ", title(namespace.as_ref(), &switch.name)) };
        let placed = |problem: &Problem| format!("{place}{problem}");
        let (unserved, warnings): (Vec<_>, _) = config
            .warnings()
            .iter()
            .partition(|warning| switch_secrets.is_empty() && warning.is_about_clients());
        self.errors.extend(config.problems().iter().map(placed));
        self.warnings.extend(warnings.into_iter().map(placed));
        if !unserved.is_empty() {
            self.notes.push(format!(
                "{place}there is no SwitchSecret: `turnout serve` runs in development mode, and a Switch in a \
                 cluster refuses every client"
            ));
        }
        self.switches.push(Understood {
            namespace,
            name: switch.name,
            switch: switch.spec.ok(),
            routes: by_name(routes),
            policies: by_name(policies),
            switch_secrets: by_name(switch_secrets),
        });
    }
}

fn describe(verdict: &Verdict) -> Result<()> {
    for (level, lines) in [("note", &verdict.notes), ("warning", &verdict.warnings)] {
        lines.iter().for_each(|line| output::remark(format_args!("{level}: {line}")));
    }
    verdict.switches.iter().filter(|_| verdict.valid).try_for_each(|one| {
        let counts = [
            (one.routes.len(), "Route"),
            (one.policies.len(), "Policy"),
            (one.switch_secrets.len(), "SwitchSecret"),
            (one.switch.as_ref().map_or(0, |spec| spec.transports.len()), "transport"),
        ];
        let counts = output::joined(counts.map(|(count, noun)| counted(count as u64, noun)));
        output::print(output::escape(&format!(
            "{} is valid: {counts}.",
            title(one.namespace.as_ref(), &one.name)
        )))
    })
}
