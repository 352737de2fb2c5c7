//! What the operator reports on a resource. The doc comments are the CRDs' descriptions.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const READY: &str = "Ready";
const DEGRADED: &str = "Degraded";
/// Keeps a status small, whatever a message quotes.
const MAX_MESSAGE_BYTES: usize = 4096;

/// What the operator last observed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready is true once every running pod, and at least one, has confirmed this generation. Degraded is
    /// true while something is wrong that does not stop it from being live.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The host name of the switch's Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// How many pods there are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u64>,
    /// The label selector of those pods, for autoscalers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
    /// The key, and how far a rotation has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<KeyStatus>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyStatus {
    /// The Secret for clients, with keys, token and ca.crt.
    pub secret_name: String,
    /// Distributing while the pods learn a new key; Retiring while clients have it and the old one is still
    /// accepted; External for an existingSecret; otherwise Stable.
    pub stage: KeyStage,
    /// The fingerprint of the key that clients are given.
    pub fingerprint: String,
    /// When the schedule next replaces it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_rotation: Option<Time>,
    /// The peers that are connected with an older key, or used it within the overlap. At most 32.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub old_key_peers: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum KeyStage {
    Stable,
    Distributing,
    Retiring,
    External,
}

/// Something that is wrong, and how to put it right.
#[derive(Debug, Clone, PartialEq)]
pub struct Fault {
    pub reason: &'static str,
    pub message: String,
}

impl Fault {
    /// The reason while a pod starts or a push is under way. It is no cause for an Event.
    pub const PENDING: &str = "Pending";
    pub const INVALID: &str = "Invalid";

    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason, message: message.to_string() }
    }
}

/// What one pass found out about one resource.
#[derive(Debug, Clone, Default)]
pub struct Findings {
    /// Why it is not Ready.
    pub faults: Vec<Fault>,
    pub warnings: Vec<Fault>,
    pub host: Option<String>,
    /// How many pods there are, and their selector.
    pub scale: Option<(u64, String)>,
    pub keys: Option<KeyStatus>,
}

/// An Event.
#[derive(Debug, PartialEq)]
pub struct News<'a> {
    pub warning: bool,
    pub reason: &'a str,
    pub note: &'a str,
}

/// Whole seconds, so that a status compares equal when it is read back.
pub fn as_stored(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

impl Status {
    pub fn is_ready_at(&self, generation: i64) -> bool {
        self.observed_generation == Some(generation)
            && self.condition(READY).is_some_and(|ready| ready.status == "True")
    }

    pub fn ready_reason(&self) -> Option<&str> {
        self.condition(READY).map(|ready| ready.reason.as_str())
    }

    /// Equal to `self` if nothing changed: a transition time moves only with its condition's status.
    pub fn updated(&self, findings: Findings, generation: i64, now: Timestamp) -> Self {
        let condition = |type_: &str, holds: bool, faults: &[Fault], otherwise: &str| {
            let status = if holds { "True" } else { "False" };
            let unchanged = self.condition(type_).filter(|old| old.status == status);
            let mut message =
                faults.iter().map(|fault| fault.message.as_str()).collect::<Vec<_>>().join("; ");
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            Condition {
                type_: type_.to_owned(),
                status: status.to_owned(),
                reason: faults.first().map_or(otherwise, |fault| fault.reason).to_owned(),
                message,
                observed_generation: Some(generation),
                last_transition_time: unchanged
                    .map_or(as_stored(now), |old| old.last_transition_time.clone()),
            }
        };
        let conditions = vec![
            condition(READY, findings.faults.is_empty(), &findings.faults, "Live"),
            condition(DEGRADED, !findings.warnings.is_empty(), &findings.warnings, "None"),
        ];
        Self {
            observed_generation: Some(generation),
            conditions,
            host: findings.host,
            replicas: findings.scale.as_ref().map(|(replicas, _)| *replicas),
            selector: findings.scale.map(|(_, selector)| selector),
            keys: findings.keys,
        }
    }

    /// What deserves an Event in the step from `old`.
    pub fn news<'a>(&'a self, old: &Self) -> Vec<News<'a>> {
        let troubles = self.conditions.iter().filter(|new| {
            let known = old.condition(&new.type_).is_some_and(|old| old.message == new.message);
            !known && !new.message.is_empty() && new.reason != Fault::PENDING
        });
        let mut news: Vec<_> =
            troubles.map(|new| News { warning: true, reason: &new.reason, note: &new.message }).collect();
        if let (Some(old), Some(new)) = (&old.keys, &self.keys)
            && (old.stage, &old.fingerprint) != (new.stage, &new.fingerprint)
        {
            let (reason, note) = match new.stage {
                KeyStage::Distributing => ("KeyDistributing", "The switch is being given a new key"),
                KeyStage::Retiring => {
                    ("KeyIssued", "Clients have the new key; the old one is accepted until it is idle")
                }
                _ if old.fingerprint == new.fingerprint => {
                    ("KeyRetired", "The old key is no longer accepted")
                }
                _ => ("KeyReplaced", "Clients have a new key"),
            };
            news.push(News { warning: false, reason, note });
        }
        news
    }

    fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(old: &Status, second: i64, fault: Option<&'static str>) -> Status {
        let findings = Findings {
            faults: fault.iter().map(|reason| Fault::new(reason, reason)).collect(),
            ..Findings::default()
        };
        old.updated(findings, 1, Timestamp::new(second, 123).unwrap())
    }

    #[test]
    fn the_same_findings_later_give_the_same_status_and_no_event() {
        let first = at(&Status::default(), 1, Some("Invalid"));
        assert_eq!(
            first.news(&Status::default()),
            [News { warning: true, reason: "Invalid", note: "Invalid" }]
        );
        let stored: Status = serde_json::from_value(serde_json::to_value(&first).unwrap()).unwrap();
        assert_eq!(stored, first);
        assert_eq!(at(&stored, 2, Some("Invalid")), stored);
        assert_eq!(first.news(&stored), []);
    }

    #[test]
    fn ready_holds_for_one_generation_and_waiting_is_no_event() {
        let waiting = at(&Status::default(), 1, Some(Fault::PENDING));
        let ready = at(&waiting, 2, None);
        assert!(ready.is_ready_at(1) && !ready.is_ready_at(2) && !waiting.is_ready_at(1));
        assert!(waiting.news(&Status::default()).is_empty() && ready.news(&waiting).is_empty());
    }
}
