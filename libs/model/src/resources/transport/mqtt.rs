use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::Value;

use super::{RUN_IT_ELSEWHERE, Side, TransportKind};
use crate::{
    FarEnd, Secret, SecretError, Secrets, Trust,
    resources::{
        NAME_PATTERN, is_default,
        mistake::{Mistake, check_server_url, require},
        values::inline_schema,
    },
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct MqttSpec {
    /// mqtt://HOST:1883, or mqtts://HOST:8883 for TLS. Credentials go in the Secret.
    #[schemars(length(max = 1024), pattern("^mqtts?://[^@/ ]+/?$"))]
    pub url: String,
    /// The protocol version: 5 or 3.1.1.
    #[serde(default)]
    pub version: MqttVersion,
    /// The broker keeps a session under this id. Defaults to one that is stable for this switch.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = 256))]
    pub client_id: Option<String>,
    /// A Secret with any of username, password, ca.crt, and tls.crt with tls.key.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub secret_name: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub enum MqttVersion {
    #[serde(rename = "3.1.1")]
    V311,
    #[default]
    #[serde(rename = "5")]
    V5,
}

impl<'de> Deserialize<'de> for MqttVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            version if version == 5 || version == "5" => Ok(Self::V5),
            version if version == "3.1.1" => Ok(Self::V311),
            other => Err(D::Error::custom(format!("{other} is not 5 or 3.1.1"))),
        }
    }
}

inline_schema!(MqttVersion, {
    "x-kubernetes-int-or-string": true,
    "minimum": 5,
    "maximum": 5,
    "pattern": r"^(5|3\.1\.1)$",
});

/// Who we are to the broker.
pub struct MqttLogin {
    pub username: Option<String>,
    pub password: Option<String>,
    /// `None` without TLS.
    pub trust: Option<Trust>,
}

/// Brokers drop a client that sends a control character or a noncharacter in any string.
pub fn mqtt_can_carry(text: &str) -> bool {
    let is_noncharacter = |c: char| matches!(c, '\u{fdd0}'..='\u{fdef}') || u32::from(c) & 0xfffe == 0xfffe;
    text.len() <= usize::from(u16::MAX) && !text.chars().any(|c| c.is_control() || is_noncharacter(c))
}

impl MqttSpec {
    fn has_tls(&self) -> bool {
        self.url.starts_with("mqtts:")
    }

    pub fn broker(&self) -> Option<FarEnd> {
        FarEnd::of(&self.url, Some(if self.has_tls() { 8883 } else { 1883 }))
    }

    pub fn login(&self, secrets: &Secrets) -> Result<MqttLogin, SecretError> {
        let secret = Secret::find(secrets, self.secret_name.as_deref())?;
        secret.require_any(&[&["username", "password"][..], &Trust::ENTRIES].concat())?;
        let text = |entry| match secret.text(entry)? {
            Some(text) if !mqtt_can_carry(text) => {
                Err(secret.wrong(format_args!("MQTT cannot carry this {entry}")))
            }
            text => Ok(text.map(str::to_owned)),
        };
        let (username, password) = (text("username")?, text("password")?);
        if username.is_none() && password.is_some() && self.version == MqttVersion::V311 {
            return Err(secret.wrong("a password needs a username on MQTT 3.1.1"));
        }
        Ok(MqttLogin { username, password, trust: self.has_tls().then(|| secret.trust()).transpose()? })
    }
}

impl TransportKind for MqttSpec {
    fn check(&self, replicas: u32) -> Result<(), Mistake> {
        check_server_url(".url", &self.url, ["mqtt", "mqtts"])?;
        let Some(id) = &self.client_id else { return Ok(()) };
        require(
            !id.is_empty() && mqtt_can_carry(id),
            ".clientId",
            "must be one line of text, and not empty",
        )?;
        let why = "replicas with the same id would push each other off the broker: remove it, and each makes its own";
        require(replicas == 1, ".clientId", why)
    }

    fn check_endpoint(&self, topic: &str, side: Side, replicas: u32) -> Result<(), String> {
        if topic.contains(['+', '#']) {
            Err("MQTT's + and # are not used here; a source may end in /*".to_owned())
        } else if topic.starts_with("$share/") {
            Err("shared subscriptions are not supported; name the topic itself".to_owned())
        } else if side == Side::Source && replicas > 1 {
            Err(format!(
                "an MQTT subscription has to run once, and this Switch has several replicas: {RUN_IT_ELSEWHERE}"
            ))
        } else {
            Ok(())
        }
    }

    fn secret_names(&self) -> Vec<&str> {
        Vec::from_iter(self.secret_name.as_deref())
    }

    fn secret_errors(&self, secrets: &Secrets) -> Vec<SecretError> {
        Vec::from_iter(self.login(secrets).err())
    }

    fn far_ends(&self) -> Option<Vec<FarEnd>> {
        Some(Vec::from_iter(self.broker()))
    }

    fn is_encrypted(&self, _topic: &str) -> bool {
        self.has_tls()
    }
}
