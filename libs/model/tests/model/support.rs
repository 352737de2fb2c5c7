use std::{sync::Arc, time::Duration};

use turnout_model::*;
use turnout_wire::{Address, Attachment, Fault, Message};

pub fn manifest(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "apiVersion: turnout.dev/v1alpha1\nkind: {kind}\nmetadata: {{name: '{name}'}}\nspec: {{{spec}}}\n---\n"
    )
}

pub fn switch(spec: &str) -> String {
    manifest("Switch", "default", spec)
}

pub fn policy(name: &str, spec: &str) -> String {
    manifest("Policy", name, spec)
}

pub fn route(name: &str, sources: &str, destinations: &str, rest: &str) -> String {
    manifest("Route", name, &format!("sources: [{sources}], destinations: [{destinations}], {rest}"))
}

/// Route `r`, from `app:a` to `app:b`.
pub fn simple_route(rest: &str) -> String {
    route("r", "app:a", "app:b", rest)
}

pub fn secret(name: &str, entries: &str) -> String {
    format!("apiVersion: v1\nkind: Secret\nmetadata: {{name: {name}}}\nstringData: {{{entries}}}\n---\n")
}

pub fn try_load(yaml: impl Into<Vec<u8>>) -> Result<Resources, String> {
    load(&[("f.yaml".to_owned(), yaml.into())])
        .map_err(|errors| errors.iter().map(LoadError::to_string).collect::<Vec<_>>().join("\n"))
}

pub fn resources(manifests: &[String]) -> Resources {
    try_load(manifests.concat()).unwrap_or_else(|errors| panic!("{errors}"))
}

pub fn compiled(manifests: &[String]) -> Config {
    compile(&resources(manifests), None)
}

#[track_caller]
pub fn valid(manifests: &[String]) -> Config {
    let config = compiled(manifests);
    assert_eq!(config.problems(), []);
    config
}

pub fn lines(problems: &[Problem]) -> String {
    problems.iter().map(|problem| format!("{problem}\n")).collect()
}

#[track_caller]
pub fn assert_mentions(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
}

pub fn plugin_config(transport: &Transport) -> serde_json::Value {
    let spec = transport.spec.plugin.as_ref().expect("a plugin");
    spec.config_with(&transport.secrets).expect("its Secrets are there")
}

pub fn address(text: &str) -> Address {
    text.parse().expect("a valid address")
}

pub fn file(name: &str, mime: &str, size: usize) -> Attachment {
    Attachment { filename: name.into(), mime: mime.into(), data: vec![7; size].into() }
}

pub fn text(body: &str) -> Message {
    Message::new(body.to_owned())
}

/// A message on its way to the first target of a source.
pub struct Trip {
    pub source: Address,
    pub target: Arc<Target>,
    pub now_ms: i64,
    pub state: DestinationState,
    pub age: Duration,
    pub capabilities: Capabilities,
}

impl Trip {
    pub fn from(config: &Config, source: &str) -> Self {
        let source = address(source);
        Self {
            target: config.targets(&source).remove(0),
            source,
            now_ms: 0,
            state: DestinationState::default(),
            age: Duration::ZERO,
            capabilities: Capabilities::default(),
        }
    }

    /// From `app:a`, under valid manifests.
    #[track_caller]
    pub fn under(manifests: &[String]) -> Self {
        Self::from(&valid(manifests), "app:a")
    }

    fn facts<'a>(&'a self, message: &'a Message) -> Facts<'a> {
        Facts {
            source: &self.source,
            message,
            now_ms: self.now_ms,
            destination: self.state,
            alias_key: &[0; 32],
        }
    }

    pub fn admit(&self, message: &Message) -> Admission {
        self.target.admit(&self.facts(message))
    }

    pub fn egress(&self, message: &Message) -> Result<Option<(Message, Changes)>, Fault> {
        self.target.egress(&self.facts(message), self.age, self.capabilities)
    }

    /// The body that is sent, or else the dead letter's code.
    pub fn outcome(&self, message: &Message) -> String {
        match self.egress(message) {
            Ok(altered) => {
                let body = altered.map_or(message.body.clone(), |(sent, _)| sent.body);
                String::from_utf8(body.into()).expect("text stays text")
            }
            Err(fault) => fault.code.to_string(),
        }
    }
}
