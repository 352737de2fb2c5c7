//! The daemon's own settings, and its plugins.

use std::time::Duration;

use serde_json::{Map, Value};

use super::{Importer, source};
use crate::{
    BudgetSpec, ByteSize, GlobalLimits, LimitsSpec, PluginSpec, RouteLimits, SenderLimits, Span, SwitchSpec,
    TransportClass, TransportSpec,
    resources::{Mistake, strings_in},
};

impl Importer<'_> {
    pub(super) fn switch(&mut self) -> Result<SwitchSpec, Mistake> {
        let (config, defaults) = (self.config, SwitchSpec::default());
        if config.hop_limit == Some(0) {
            self.note("hop_limit", "left out: Turnout enforces it, and 0 would stop every message");
        }
        Ok(SwitchSpec {
            ttl: self.span("ttl_default_secs", config.ttl_default_secs).unwrap_or(defaults.ttl),
            dedup_ttl: self.span("dedup_ttl_secs", config.dedup_ttl_secs).unwrap_or(defaults.dedup_ttl),
            hop_limit: config.hop_limit.and_then(nonzero).unwrap_or(defaults.hop_limit),
            max_attachment_bytes: config.max_attachment_bytes.map_or(defaults.max_attachment_bytes, ByteSize),
            limits: limits(&config.limits),
            transports: self.transports()?,
            ..defaults
        })
    }

    fn span(&mut self, place: &str, seconds: Option<u64>) -> Option<Span> {
        let wanted = Duration::from_secs(seconds?);
        let span = Span(wanted.clamp(Duration::from_millis(1), Span::MAX));
        if span.0 != wanted {
            self.note(place, format!("becomes {span}, the nearest that Turnout allows"));
        }
        Some(span)
    }

    fn transports(&mut self) -> Result<Vec<TransportSpec>, Mistake> {
        let config = self.config;
        let classed = config.transports.keys().map(|plugin| ("transports", plugin));
        let mut named =
            classed.chain(config.transport_budgets.keys().map(|plugin| ("transport_budgets", plugin)));
        if let Some((section, plugin)) = named.find(|(_, plugin)| !self.is_enabled(plugin)) {
            return Err(Mistake::new(format!("{section}.{plugin}"), "this is not an enabled plugin"));
        }
        let mut transports = Vec::new();
        for (original, plugin) in &config.plugins {
            if plugin.enabled {
                transports.push(self.transport(original, plugin)?);
            } else {
                self.note(format!("plugins.{original}"), "left out: it is disabled");
            }
        }
        Ok(transports)
    }

    fn transport(&mut self, original: &str, plugin: &source::Plugin) -> Result<TransportSpec, Mistake> {
        let place = format!("plugins.{original}");
        let name = self.protocols[original].clone();
        self.note_renaming(&place, original, &name);
        let missing =
            if plugin.command.is_some() { "plugin.image" } else { "plugin.image and plugin.command" };
        self.note(&place, format!("in a cluster, add {missing}, and plugin.mounts for any state or device"));

        let medium = self.config.transports.get(original);
        if medium.is_some_and(|medium| medium.compress.is_some() || medium.batch_telemetry.is_some()) {
            self.note(format!("transports.{original}"), "compress and batch_telemetry do nothing: left out");
        }
        // A new name must not bring another default class with it.
        let unnamed_class = (name != original).then_some(TransportClass::TerrestrialInternet);
        let budget = self.config.transport_budgets.get(original);
        Ok(TransportSpec {
            class: medium.map(|medium| medium.class).or(unnamed_class),
            max_payload_bytes: medium.and_then(|medium| medium.max_payload_bytes).map(ByteSize),
            allow_images: medium.and_then(|medium| medium.allow_images),
            allow_video: medium.and_then(|medium| medium.allow_video),
            budget: budget.map(|budget| BudgetSpec { messages_per_minute: budget.messages_per_minute }),
            plugin: Some(PluginSpec {
                command: plugin.command.as_deref().map(command).unwrap_or_default(),
                config: self.plugin_config(&format!("{place}.config"), &name, plugin.config.clone())?,
                peer_uid: plugin.peer_uid,
                ..PluginSpec::default()
            }),
            name,
            ..TransportSpec::default()
        })
    }

    /// Each `${env:NAME}` and `${file:PATH}` becomes an entry of the Secret `TRANSPORT-plugin`.
    fn plugin_config(
        &mut self,
        place: &str,
        transport: &str,
        mut config: Value,
    ) -> Result<Map<String, Value>, Mistake> {
        let mut origins: Vec<String> = Vec::new();
        for text in strings_in(&mut config) {
            if text.contains("${secret:") {
                return Err(Mistake::new(place, "Turnout would read ${secret:…} as naming a Secret"));
            }
            let reference = text.strip_prefix("${").and_then(|rest| rest.strip_suffix('}')?.split_once(':'));
            let Some((origin @ ("env" | "file"), path)) = reference else { continue };
            let is_new = !origins.contains(text);
            origins.extend(is_new.then(|| text.clone()));
            let number = origins.iter().take_while(|earlier| *earlier != text).count() + 1;
            let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
            let entry = match origin {
                "env" if !path.is_empty() && path.chars().all(is_plain) => path.to_owned(),
                _ => format!("{origin}-{number}"),
            };
            if is_new {
                self.note(
                    place,
                    format!("put the value of {text} under {entry} in a Secret {transport}-plugin"),
                );
            }
            *text = format!("${{secret:{transport}-plugin/{entry}}}");
        }
        match config {
            Value::Object(entries) => Ok(entries),
            Value::Null => Ok(Map::new()),
            _ => Err(Mistake::new(place, "a plugin's config must be a mapping")),
        }
    }
}

/// RelayFabric always uses a shell. An image may have none, so plain words do without.
fn command(line: &str) -> Vec<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || " -_./:,+@".contains(c);
    let words: Vec<_> = line.split_whitespace().map(str::to_owned).collect();
    match words.first().map(String::as_str) {
        Some(program) if line.chars().all(is_plain) && !["exec", "."].contains(&program) => words,
        _ => ["sh", "-c", line].map(str::to_owned).into(),
    }
}

fn limits(source::Limits { per_sender, per_route, global }: &source::Limits) -> LimitsSpec {
    LimitsSpec {
        per_sender: SenderLimits {
            messages_per_minute: nonzero(per_sender.messages_per_minute),
            bytes_per_hour: nonzero(per_sender.bytes_per_hour).map(ByteSize),
        },
        per_route: RouteLimits { queue_max: nonzero(per_route.queue_max) },
        global: GlobalLimits {
            queue_max: nonzero(global.queue_max),
            attachment_bytes: nonzero(global.cas_max_bytes).map(ByteSize),
        },
    }
}

fn nonzero<T: Default + PartialEq>(number: T) -> Option<T> {
    (number != T::default()).then_some(number)
}
