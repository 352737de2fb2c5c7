//! Transports: what makes one valid, its Secrets, and what its network can carry.

use std::collections::BTreeMap;

use serde_json::Value;
use turnout_wire::{Address, Text};
use url::Url;

use super::{
    problem::{Findings, check_count, check_limit, check_name, check_range, require},
    settings::MAX_CONCURRENCY,
};
use crate::{
    APP, ByteSize, Dedup, KEYS_ENTRY, Key, Kind, MAX_TRANSPORT_NAME, MAX_TRANSPORTS, PluginSpec, Resources,
    SecretBytes, SecretData, SwitchSpec, TransportClass, TransportSpec,
    address::{BUILT_IN, is_label},
    parse_keys,
    resources::{Mistake, secret_reference, strings_in},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Transport {
    pub name: Text,
    pub spec: TransportSpec,
    pub messages_per_minute: Option<u32>,
    pub dedup_content: bool,
    /// Every Secret that `spec` names.
    pub secrets: BTreeMap<String, SecretData>,
    /// For a link, the keys in its Secret: at least one.
    pub link_keys: Vec<Key>,
}

impl Transport {
    pub fn secret_value(&self, secret: &str, entry: &str) -> Option<&SecretBytes> {
        self.secrets.get(secret)?.get(entry)
    }

    /// A plugin's config with the Secrets' values in it, so not for logs.
    pub fn plugin_config(&self) -> Value {
        let config = self.spec.plugin.as_ref().map(|plugin| plugin.config.clone());
        let mut config = Value::Object(config.unwrap_or_default());
        for text in strings_in(&mut config) {
            let value = secret_reference(text).and_then(|(name, entry)| self.secret_value(name, entry));
            if let Some(value) = value.and_then(SecretBytes::as_text) {
                *text = value.to_owned();
            }
        }
        config
    }

    fn resolve(spec: &TransportSpec, resources: &Resources) -> Result<Self, String> {
        let secrets = spec.secret_names().into_iter().map(|name| match resources.secrets.get(name) {
            Some(data) => Ok((name.to_owned(), data.clone())),
            None => Err(format!("there is no Secret {name}")),
        });
        let mut transport = Self {
            name: spec.name.as_str().into(),
            spec: spec.clone(),
            messages_per_minute: spec.budget.map(|budget| budget.messages_per_minute),
            dedup_content: spec.dedup == Dedup::Content,
            secrets: secrets.collect::<Result<_, _>>()?,
            link_keys: Vec::new(),
        };
        for (name, entry) in spec.plugin.iter().flat_map(PluginSpec::secret_references) {
            if transport.secret_value(name, entry).and_then(SecretBytes::as_text).is_none_or(str::is_empty) {
                return Err(format!("Secret {name} has no text under {entry:?}"));
            }
        }
        if let Some(link) = &spec.link {
            let keys = transport.secret_value(&link.secret_name, KEYS_ENTRY).map(SecretBytes::as_bytes);
            transport.link_keys = parse_keys(keys.unwrap_or_default())
                .map_err(|error| format!("under {KEYS_ENTRY:?} in Secret {}, {error}", link.secret_name))?;
        }
        Ok(transport)
    }
}

pub(super) fn resolve_all(
    switch: &SwitchSpec,
    resources: &Resources,
    findings: &mut Findings,
) -> Vec<Transport> {
    let resolve = |spec: &TransportSpec| {
        let warn = |why| {
            let message = format!("transport {} does not run, and its deliveries wait: {why}", spec.name);
            findings.warn(Kind::Switch, &resources.switch.name, message);
        };
        Transport::resolve(spec, resources).map_err(warn).ok()
    };
    switch.transports.iter().filter_map(resolve).collect()
}

pub(super) fn check_all(transports: &[TransportSpec]) -> Result<(), Mistake> {
    check_count("spec.transports", transports.len(), MAX_TRANSPORTS)?;
    transports.iter().enumerate().try_for_each(|(index, transport)| {
        let is_first = transports.iter().take(index).all(|earlier| earlier.name != transport.name);
        require(is_first, ".name", "another transport has this name").and_then(|()| check(transport)).map_err(
            |mistake| Mistake { place: format!("spec.transports[{index}]{}", mistake.place), ..mistake },
        )
    })
}

fn check(spec: &TransportSpec) -> Result<(), Mistake> {
    let name = spec.name.as_str();
    let rule = format_args!("use up to {MAX_TRANSPORT_NAME} lower-case letters, digits and -");
    require(is_label(name) && name.len() <= MAX_TRANSPORT_NAME, ".name", rule)?;
    require(!BUILT_IN.contains(&name), ".name", format_args!("{name} is built in: choose another name"))?;
    let kinds = [spec.mqtt.is_some(), spec.http.is_some(), spec.plugin.is_some(), spec.link.is_some()];
    let is_one_kind = kinds.into_iter().filter(|given| *given).count() == 1;
    require(is_one_kind, "", "set exactly one of mqtt, http, plugin and link")?;
    require(spec.max_payload_bytes.is_none_or(|cap| cap.0 >= 64), ".maxPayloadBytes", "must be at least 64")?;
    check_limit(".budget.messagesPerMinute", spec.budget.map(|budget| budget.messages_per_minute.into()))?;
    spec.secret_names().into_iter().try_for_each(|secret| check_name("", secret))?;

    if let Some(mqtt) = &spec.mqtt {
        let url = check_url(".mqtt.url", &mqtt.url, ["mqtt", "mqtts"])?;
        let is_bare = matches!(url.path(), "" | "/") && url.query().is_none();
        require(is_bare, ".mqtt.url", "write only the host and port; topics come from the Routes")?;
        require(mqtt.client_id.as_deref() != Some(""), ".mqtt.clientId", "must not be empty")?;
    }
    if let Some(http) = &spec.http {
        require(!http.endpoints.is_empty(), ".http.endpoints", "name at least one")?;
        for (name, endpoint) in &http.endpoints {
            let place = format!(".http.endpoints.{}", name.escape_debug());
            check_url(&format!("{place}.url"), &endpoint.url, ["http", "https"])?;
            check_range(format_args!("{place}.concurrency"), endpoint.concurrency, 1..=MAX_CONCURRENCY)?;
        }
    }
    if let Some(link) = &spec.link {
        let url = Url::parse(&format!("link://{}", link.address)).ok();
        let is_bare = !link.address.contains(['/', '@', '?', '#']);
        let has_port = url.and_then(|url| url.port()).is_some_and(|port| port != 0);
        require(is_bare && has_port, ".link.address", "write HOST:PORT, such as west.example.org:8900")?;
        check_range(".link.maxHops", link.max_hops, 1..=u8::MAX)?;
    }
    spec.plugin.as_ref().map_or(Ok(()), check_plugin)
}

/// No message quotes the URL, which may hold a password.
pub(super) fn check_url(place: &str, url: &str, [plain, secure]: [&str; 2]) -> Result<Url, Mistake> {
    let expected = format!("write {plain}://HOST or {secure}://HOST");
    require([plain, secure].iter().any(|scheme| url.starts_with(&format!("{scheme}://"))), place, &expected)?;
    let url = Url::parse(url).map_err(|error| Mistake::new(place, format!("{error}: {expected}")))?;
    require(url.has_host(), place, expected)?;
    let is_anonymous = url.username().is_empty() && url.password().is_none();
    require(is_anonymous, place, "put the credentials in a Secret, and name it in secretName")?;
    Ok(url)
}

fn check_plugin(plugin: &PluginSpec) -> Result<(), Mistake> {
    require(plugin.image.is_none() || !plugin.command.is_empty(), ".plugin.command", "an image needs one")?;
    check_range(".plugin.concurrency", plugin.concurrency, 1..=MAX_CONCURRENCY)?;
    let is_sound = |text: &&mut String| !text.contains("${secret:") || secret_reference(text).is_some();
    let are_sound = strings_in(&mut Value::Object(plugin.config.clone())).iter().all(is_sound);
    require(are_sound, ".plugin.config", "a Secret's value is a whole string: ${secret:NAME/KEY}")?;
    for (index, mount) in plugin.mounts.iter().enumerate() {
        let place = format!(".plugin.mounts[{index}]");
        let sources = [&mount.claim_name, &mount.config_map_name, &mount.secret_name, &mount.host_path];
        let rule = "set at most one of claimName, configMapName, secretName and hostPath";
        require(sources.into_iter().flatten().count() <= 1, &place, rule)?;
        require(mount.path.starts_with('/'), format_args!("{place}.path"), "must start with /")?;
        let is_device = |path: &String| path.starts_with("/dev/") && !path.contains("..");
        let place = format_args!("{place}.hostPath");
        require(mount.host_path.as_ref().is_none_or(is_device), place, "must be a device under /dev/")?;
    }
    Ok(())
}

/// What the way to one destination can carry.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Medium {
    pub body_bytes: usize,
    /// For all of a message's attachments together.
    pub attachment_bytes: usize,
    images: bool,
    video: bool,
    /// Whether the bytes are under TLS whenever they leave the machine.
    pub encrypted: bool,
}

impl Medium {
    /// A plugin's frame holds 16 MiB, and needs some room for the rest of the message.
    const PLUGIN_ATTACHMENT_BYTES: usize = (16 << 20) - (64 << 10);

    pub(super) fn to(destination: &Address, switch: &SwitchSpec) -> Self {
        let transport = switch.transport(destination.protocol());
        let (body_bytes, media) = transport.and_then(class).map_or((usize::MAX, true), |class| match class {
            TransportClass::TerrestrialInternet | TransportClass::LocalNetwork => (16 << 20, true),
            TransportClass::Bluetooth => (64 << 10, true),
            TransportClass::Reticulum => (32 << 10, true),
            TransportClass::SatelliteInternet => (32 << 10, false),
            TransportClass::Meshtastic | TransportClass::MeshCore => (237, false),
        });
        let is_plugin = transport.is_some_and(|spec| spec.plugin.is_some());
        Self {
            body_bytes: transport
                .and_then(|spec| spec.max_payload_bytes)
                .map_or(body_bytes, ByteSize::as_usize),
            attachment_bytes: if is_plugin { Self::PLUGIN_ATTACHMENT_BYTES } else { usize::MAX },
            images: transport.and_then(|spec| spec.allow_images).unwrap_or(media),
            video: transport.and_then(|spec| spec.allow_video).unwrap_or(media),
            encrypted: transport.map_or(destination.protocol() == APP, |spec| uses_tls(spec, destination)),
        }
    }

    /// `image` or `video`, if that is what `mime` is and the class bars it.
    pub fn bars(&self, mime: &str) -> Option<&'static str> {
        let (family, _) = mime.split_once('/')?;
        let mut media = [("image", self.images), ("video", self.video)].into_iter();
        media.find(|(name, allowed)| !allowed && family.eq_ignore_ascii_case(name)).map(|(name, _)| name)
    }
}

fn class(spec: &TransportSpec) -> Option<TransportClass> {
    spec.class.or(match spec.name.as_str() {
        "lxmf" => Some(TransportClass::Reticulum),
        "meshtastic" => Some(TransportClass::Meshtastic),
        "meshcore" => Some(TransportClass::MeshCore),
        _ => spec.plugin.is_some().then_some(TransportClass::TerrestrialInternet),
    })
}

fn uses_tls(spec: &TransportSpec, destination: &Address) -> bool {
    let webhook = spec.http.as_ref().and_then(|http| http.endpoints.get(destination.endpoint()));
    spec.link.is_some()
        || spec.mqtt.as_ref().is_some_and(|mqtt| mqtt.url.starts_with("mqtts:"))
        || webhook.is_some_and(|webhook| webhook.url.starts_with("https:"))
}
