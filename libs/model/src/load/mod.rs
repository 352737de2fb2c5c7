//! Manifests in files, read into the resources that the operator would build from them.

mod manifest;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use manifest::{Content, Document, Manifest};
use serde_json::Value;

use crate::{
    LoadError, Resource, Resources, SecretData, SwitchSpec, parse_keys,
    resources::Mistake,
    yaml::{File, Version},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Manifests {
    /// One for each Switch that a manifest defines or belongs to.
    pub switches: Vec<SwitchManifests>,
    /// A line for each object that is not Turnout's, such as a Deployment.
    pub skipped: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SwitchManifests {
    pub namespace: Option<String>,
    pub resources: Resources,
}

/// Reads the manifests of one Switch from files, each given as its name and content. If they hold none,
/// the result [is empty](Resources::is_empty).
pub fn load(files: &[(String, Vec<u8>)]) -> Result<Resources, Vec<LoadError>> {
    read(files, true).map(|mut all| all.switches.pop().map(|one| one.resources).unwrap_or_default())
}

/// Like [`load`], for files that may span several Switches and namespaces.
pub fn load_all(files: &[(String, Vec<u8>)]) -> Result<Manifests, Vec<LoadError>> {
    read(files, false)
}

fn read(files: &[(String, Vec<u8>)], only_one_switch: bool) -> Result<Manifests, Vec<LoadError>> {
    let files: Vec<_> = files.iter().map(|(name, bytes)| File::new(name, bytes, Version::Yaml11)).collect();
    let mut reader = Reader::default();
    for file in &files {
        match file.parse() {
            Ok(documents) => documents.into_iter().enumerate().for_each(|(document, value)| {
                reader.read(Origin { file, document, within: String::new() }, value);
            }),
            Err(error) => reader.errors.push(error),
        }
    }
    reader.share_the_only_namespace();
    reader.refuse_duplicates();
    if only_one_switch {
        reader.refuse_other_switches();
    }
    let switches = reader.group_by_switch();
    if reader.errors.is_empty() {
        Ok(Manifests { switches, skipped: reader.skipped })
    } else {
        Err(reader.errors)
    }
}

struct Origin<'a> {
    file: &'a File<'a>,
    document: usize,
    /// `items[3].` for an item of a List.
    within: String,
}

impl Origin<'_> {
    fn error(&self, place: &str, message: impl ToString) -> LoadError {
        self.file.error(self.document, &Mistake::new(format!("{}{place}", self.within), message))
    }

    fn describe(&self) -> String {
        let line = self.file.line(self.document, &format!("{}metadata.name", self.within));
        format!("{}:{}", self.file.name, line.unwrap_or(1))
    }
}

#[derive(Default)]
struct Reader<'a> {
    manifests: Vec<(Origin<'a>, Manifest)>,
    skipped: Vec<String>,
    errors: Vec<LoadError>,
}

impl<'a> Reader<'a> {
    fn read(&mut self, origin: Origin<'a>, document: Value) {
        match manifest::read(document) {
            Ok(Document::Manifest(manifest)) => self.manifests.push((origin, *manifest)),
            Ok(Document::List(items)) => {
                for (index, item) in items.into_iter().enumerate() {
                    self.read(Origin { within: format!("{}items[{index}].", origin.within), ..origin }, item);
                }
            }
            Ok(Document::Foreign(kind)) => {
                self.skipped
                    .push(origin.error("kind", format!("{kind} is not Turnout's: skipped")).to_string());
            }
            Err(mistake) => self.errors.push(origin.error(&mistake.place, mistake.message)),
        }
    }

    /// Manifests that name no namespace are applied to the one that the others name.
    fn share_the_only_namespace(&mut self) {
        let named: BTreeSet<_> = self.manifests.iter().filter_map(|(_, one)| one.namespace.clone()).collect();
        if named.len() == 1 {
            self.manifests.iter_mut().for_each(|(_, one)| one.namespace = named.first().cloned());
        }
    }

    fn refuse_duplicates(&mut self) {
        let mut seen = HashMap::new();
        for (origin, manifest) in &self.manifests {
            let (kind, name) = (manifest.kind(), &manifest.name);
            if let Some(first) = seen.insert((&manifest.namespace, kind, name), origin) {
                let message = format!("{kind} {name} is also at {}", first.describe());
                self.errors.push(origin.error("metadata.name", message));
            }
        }
    }

    fn refuse_other_switches(&mut self) {
        let mut members =
            self.manifests.iter().filter_map(|(origin, one)| Some((origin, one, one.switch()?)));
        let Some((first_origin, first, switch)) = members.next() else { return };
        let Some((origin, other, other_switch)) =
            members.find(|(_, other, name)| (*name, &other.namespace) != (switch, &first.namespace))
        else {
            return;
        };
        let (place, difference) = match (&other.content, other.namespace == first.namespace) {
            (_, false) => ("metadata.namespace", "is in another namespace".to_owned()),
            (Content::Switch(_), _) => ("metadata.name", format!("belongs to Switch {switch}")),
            _ => ("spec.switch", format!("belongs to Switch {switch}, not {other_switch}")),
        };
        let first = format!("{} {} at {}", first.kind(), first.name, first_origin.describe());
        self.errors.push(origin.error(place, format!("{first} {difference}; give the files of one Switch")));
    }

    fn group_by_switch(&mut self) -> Vec<SwitchManifests> {
        let mut groups: BTreeMap<_, Resources> = BTreeMap::new();
        let mut secrets = Secrets::new();
        for (origin, manifest) in self.manifests.drain(..) {
            let switch = manifest.switch().unwrap_or_default().to_owned();
            let Manifest { name, namespace, generation, content } = manifest;
            if let Content::Secret(data) = content {
                secrets.insert((namespace, name), (origin, data));
                continue;
            }
            let resources = groups.entry((namespace, switch.clone())).or_default();
            resources.switch.name = switch;
            match content {
                Content::Switch(spec) => resources.switch = Resource { name, generation, spec: Ok(*spec) },
                Content::Route(spec) => resources.routes.push(Resource { name, generation, spec: Ok(spec) }),
                Content::Policy(spec) => {
                    resources.policies.push(Resource { name, generation, spec: Ok(spec) })
                }
                Content::SwitchSecret(spec) => {
                    resources.switch_secrets.push(Resource { name, generation, spec: Ok(spec) });
                }
                Content::Secret(_) => {}
            }
        }
        let groups = groups.into_iter().map(|((namespace, _), resources)| {
            let mut group = SwitchManifests { namespace, resources };
            attach_secrets(&mut group, &secrets, &mut self.errors);
            group
        });
        groups.collect()
    }
}

/// By namespace and name.
type Secrets<'a> = HashMap<(Option<String>, String), (Origin<'a>, SecretData)>;

fn attach_secrets(group: &mut SwitchManifests, secrets: &Secrets, errors: &mut Vec<LoadError>) {
    let SwitchManifests { namespace, resources } = group;
    let secret = |name: &str| secrets.get(&(namespace.clone(), name.to_owned()));
    for name in resources.switch.spec.iter().flat_map(SwitchSpec::secret_names) {
        resources.secrets.extend(secret(name).map(|(_, data)| (name.to_owned(), data.clone())));
    }
    for Resource { name, spec, .. } in &resources.switch_secrets {
        let Ok(source) = spec.as_ref().map(|spec| spec.key_source(name)) else { continue };
        let Some((origin, data)) = secret(&source.name) else { continue };
        match parse_keys(data.get(&source.key).map_or(&[][..], |keys| keys.as_bytes())) {
            Ok(keys) => drop(resources.keys.insert(name.clone(), keys)),
            Err(error) => {
                let message =
                    format!("SwitchSecret {name} reads this Secret's {:?}, but {error}", source.key);
                errors.push(origin.error("metadata.name", message));
            }
        }
    }
}
