//! A RelayFabric config as Turnout manifests, with a note on all that does not carry over.

mod names;
mod routing;
mod source;
mod switch;

use std::collections::{BTreeMap, BTreeSet};

use names::Names;
use serde::Serialize;
use source::Source;

use crate::{
    API_VERSION, Kind, LoadError, MAX_TRANSPORT_NAME, Resource, Resources,
    address::BUILT_IN,
    compile,
    resources::Mistake,
    yaml::{File, Version},
};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Import {
    /// YAML documents: a Switch, its Routes and its Policies.
    pub manifests: String,
    /// What was left out, changed, or still has to be supplied, in the order of the file.
    pub notes: Vec<LoadError>,
}

/// Fails on a file that RelayFabric would refuse, and on one whose manifests would not be valid.
pub fn import(file_name: &str, bytes: &[u8]) -> Result<Import, LoadError> {
    let file = File::new(file_name, bytes, Version::Yaml12);
    let failure = |message: String| LoadError { file: file_name.to_owned(), line: None, message };
    let documents = file.parse().map_err(|error| {
        if holds_manifests(&file) {
            failure("this holds manifests, not a RelayFabric config: try it with `turnout check -f`".into())
        } else {
            error
        }
    })?;
    let [Source { config, unknown_keys }] = <[Source; 1]>::try_from(documents).map_err(|documents| {
        failure(format!("a RelayFabric config is one YAML document, and this has {}", documents.len()))
    })?;

    let mut importer = Importer::new(&config);
    for place in unknown_keys {
        importer.note(place, "left out: RelayFabric ignores this key too; is it misspelt?");
    }
    importer.note_features_left_out();
    let resources = importer.resources().map_err(|mistake| file.error(0, &mistake))?;
    if let Some(problem) = compile(&resources, None).problems().first() {
        return Err(failure(format!("the manifests would not be valid: {problem}")));
    }

    let mut notes: Vec<_> = importer.notes.iter().map(|note| file.error(0, note)).collect();
    notes.sort_by_key(|note| note.line);
    Ok(Import { manifests: manifests(&resources).map_err(|error| failure(error.to_string()))?, notes })
}

fn holds_manifests(file: &File) -> bool {
    let documents = file.parse::<serde_json::Value>().unwrap_or_default();
    documents.iter().any(|document| document.get("apiVersion").is_some())
}

struct Importer<'a> {
    config: &'a source::Config,
    /// The transport's name for each plugin, and for each other protocol that a policy names.
    protocols: BTreeMap<&'a str, String>,
    notes: Vec<Mistake>,
}

impl<'a> Importer<'a> {
    fn new(config: &'a source::Config) -> Self {
        let selected = config.policies.iter().flat_map(|policy| &policy.selector.destination_protocol);
        let originals: BTreeSet<_> = config.plugins.keys().chain(selected).collect();
        let mut names = Names::new(originals.iter().copied(), &BUILT_IN, MAX_TRANSPORT_NAME);
        let protocols = originals.into_iter().map(|name| (name.as_str(), names.give(name))).collect();
        Self { config, protocols, notes: Vec::new() }
    }

    fn resources(&mut self) -> Result<Resources, Mistake> {
        let mut resources =
            Resources { routes: self.routes()?, policies: self.policies(), ..Resources::default() };
        resources.switch.spec = Ok(self.switch()?);
        Ok(resources)
    }

    fn note(&mut self, place: impl ToString, message: impl ToString) {
        self.notes.push(Mistake::new(place, message));
    }

    fn note_renaming(&mut self, place: impl ToString, original: &str, name: &str) {
        if name != original {
            self.note(
                place,
                format!("{original:?} becomes {name}, since its name is taken or not a DNS label"),
            );
        }
    }

    fn note_features_left_out(&mut self) {
        let config = self.config;
        self.note("node.name", format!("{:?} is left out: the Switch is called default", config.node.name));
        let features = [
            (
                config.node.data_dir.is_some(),
                "node.data_dir",
                "its queue and alias key are not moved: drain the queue first; senders get new aliases",
            ),
            (config.node.public, "node.public", "left out: it has no effect on routing"),
            (config.public_services.is_some(), "public_services", "left out: it has no effect on routing"),
            (config.federation.is_some(), "federation", "left out: join switches with a link transport"),
            (config.discovery.is_some(), "discovery", "left out: a link transport names its peer"),
            (config.privacy.is_some(), "privacy", "left out: Turnout has no sealed routing"),
            (
                config.plugins.values().any(|plugin| plugin.enabled),
                "plugins",
                "the same text sent twice with no timestamp now arrives twice; to discard the second, as \
                 RelayFabric does, give the transport `dedup: content`",
            ),
        ];
        for (_, place, message) in features.into_iter().filter(|(is_used, ..)| *is_used) {
            self.note(place, message);
        }
    }

    fn is_enabled(&self, plugin: &str) -> bool {
        self.config.plugins.get(plugin).is_some_and(|plugin| plugin.enabled)
    }
}

fn manifests(resources: &Resources) -> Result<String, serde_saphyr::SerializeError> {
    let routes = resources.routes.iter().map(|route| manifest(Kind::Route, route));
    let policies = resources.policies.iter().map(|policy| manifest(Kind::Policy, policy));
    let documents = [manifest(Kind::Switch, &resources.switch)].into_iter().chain(routes).chain(policies);
    Ok(documents.collect::<Result<Vec<_>, _>>()?.join("---\n"))
}

fn manifest<S: Serialize>(
    kind: Kind,
    resource: &Resource<S>,
) -> Result<String, serde_saphyr::SerializeError> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Manifest<'a, S> {
        api_version: &'a str,
        kind: Kind,
        metadata: BTreeMap<&'a str, &'a str>,
        spec: Option<&'a S>,
    }

    let metadata = BTreeMap::from([("name", resource.name.as_str())]);
    serde_saphyr::to_string(&Manifest {
        api_version: API_VERSION,
        kind,
        metadata,
        spec: resource.spec.as_ref().ok(),
    })
}
