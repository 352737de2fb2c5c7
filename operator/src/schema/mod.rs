//! The CRDs, their admission policies and docs/resources.md, all generated from the spec types.

mod reference;
mod structural;
mod unknown_keys;

use std::{fs, path::Path};

use anyhow::Context;
use serde_json::{Value, json};
use turnout_model::{GROUP, PolicySpec, RouteSpec, SwitchSecretSpec, SwitchSpec, VERSION};

use self::structural::schema_of;
use crate::{kubernetes::Kind, plan::names::MAX_SWITCH_NAME, status::Status};

const COMMAND: &str = "cargo run --bin turnout-operator generate";

struct Definition {
    kind: Kind,
    short_names: [&'static str; 2],
    spec: Value,
    status: Value,
    /// Printer columns besides the common ones: name, JSON path, and whether only `-o wide` shows it.
    columns: Vec<(&'static str, &'static str, bool)>,
    name_rule: Option<(String, String)>,
}

fn definitions() -> [Definition; 4] {
    let status = |own: &[&str]| {
        let mut status = schema_of::<Status>();
        if let Some(fields) = status["properties"].as_object_mut() {
            fields.retain(|name, _| {
                [&["observedGeneration", "conditions"], own].concat().contains(&name.as_str())
            });
        }
        status
    };
    let switch = ("Switch", ".spec.switch", false);
    [
        Definition {
            kind: Kind::Route,
            short_names: ["troute", "troutes"],
            spec: schema_of::<RouteSpec>(),
            status: status(&[]),
            columns: vec![
                switch,
                ("Sources", ".spec.sources", false),
                ("Destinations", ".spec.destinations", false),
            ],
            name_rule: None,
        },
        Definition {
            kind: Kind::Policy,
            short_names: ["tpolicy", "tpolicies"],
            spec: schema_of::<PolicySpec>(),
            status: status(&[]),
            columns: vec![switch, ("Match", ".spec.match", true), ("Rules", ".spec.rules", false)],
            name_rule: None,
        },
        Definition {
            kind: Kind::SwitchSecret,
            short_names: ["tsecret", "tsecrets"],
            spec: schema_of::<SwitchSecretSpec>(),
            status: status(&["keys"]),
            columns: vec![
                switch,
                ("Secret", ".status.keys.secretName", false),
                ("Key", ".status.keys.stage", false),
            ],
            name_rule: Some((
                "self.metadata.name.size() <= 63".to_owned(),
                "the name goes into a label, so it has at most 63 characters".to_owned(),
            )),
        },
        Definition {
            kind: Kind::Switch,
            short_names: ["tswitch", "tswitches"],
            spec: schema_of::<SwitchSpec>(),
            status: status(&["host", "replicas", "selector"]),
            columns: vec![("Host", ".status.host", false), ("Storage", ".spec.storage.size", false)],
            name_rule: Some((
                format!(
                    "self.metadata.name.size() <= {MAX_SWITCH_NAME} && !self.metadata.name.contains('.')"
                ),
                format!(
                    "the name goes into a Service's, so it has no dot and at most {MAX_SWITCH_NAME} characters"
                ),
            )),
        },
    ]
}

impl Definition {
    fn crd(&self) -> Value {
        let resource = self.kind.resource();
        let mut spec = self.spec.clone();
        unknown_keys::keep(&mut spec);
        let mut root = json!({
            "type": "object",
            "description": spec["description"],
            "properties": {"spec": spec, "status": self.status},
        });
        if spec.get("required").is_some() {
            root["required"] = json!(["spec"]);
        } else {
            root["properties"]["spec"]["default"] = json!({});
        }
        if let Some((rule, message)) = &self.name_rule {
            root["x-kubernetes-validations"] = json!([{"rule": rule, "message": message}]);
        }

        let mut subresources = json!({"status": {}});
        if self.kind == Kind::Switch {
            subresources["scale"] = json!({
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            });
        }
        let common = [
            ("Ready", r#".status.conditions[?(@.type=="Ready")].status"#, false),
            ("Reason", r#".status.conditions[?(@.type=="Ready")].reason"#, false),
            ("Warning", r#".status.conditions[?(@.type=="Degraded")].reason"#, false),
            ("Message", r#".status.conditions[?(@.type=="Ready")].message"#, true),
        ];
        let column = |(name, path, wide): &(_, _, bool)| json!({"name": name, "type": "string", "jsonPath": path, "priority": u8::from(*wide)});
        let mut columns: Vec<_> = self.columns.iter().chain(&common).map(column).collect();
        columns.push(json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}));

        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": self.metadata(),
            "spec": {
                "group": GROUP,
                "scope": "Namespaced",
                "names": {
                    "kind": resource.kind,
                    "plural": resource.plural,
                    "singular": resource.kind.to_lowercase(),
                    "shortNames": self.short_names,
                    "categories": ["turnout"],
                },
                "versions": [{
                    "name": VERSION,
                    "served": true,
                    "storage": true,
                    "subresources": subresources,
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": root},
                }],
            },
        })
    }

    /// Deleting a CRD deletes every resource of its kind, so uninstalling the chart must not.
    fn metadata(&self) -> Value {
        json!({
            "name": format!("{}.{GROUP}", self.kind.resource().plural),
            "annotations": {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Delete=false"},
        })
    }
}

/// Each generated file's path in the checkout, and its contents.
fn files() -> anyhow::Result<Vec<(String, String)>> {
    let definitions = definitions();
    let mut files = vec![("docs/resources.md".to_owned(), reference::page(&definitions))];
    for definition in &definitions {
        let [policy, binding] = unknown_keys::admission(definition);
        let yaml = serde_saphyr::to_string_multiple(&[definition.crd(), policy, binding])?;
        // A chart can read only its own files.
        for directory in ["crds", "charts/turnout/definitions"] {
            let path = format!("{directory}/{}.yaml", definition.kind.resource().plural);
            files.push((path, format!("# Generated by `{COMMAND}`. Do not edit.\n{yaml}")));
        }
    }
    Ok(files)
}

pub fn write(checkout: &Path) -> anyhow::Result<()> {
    for (path, contents) in files()? {
        let path = checkout.join(path);
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generated_files_are_up_to_date() {
        for (path, contents) in files().unwrap() {
            let committed = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(&path));
            assert!(committed.unwrap().lines().eq(contents.lines()), "{path} is stale: run `{COMMAND}`");
        }
    }
}
