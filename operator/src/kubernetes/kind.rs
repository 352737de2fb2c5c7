use std::fmt;

use kube::core::{ApiResource, GroupVersionKind};
use turnout_model::{GROUP, VERSION};

/// The kinds that the operator reads or writes. The variants are spelled as the API spells them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Switch,
    SwitchSecret,
    Policy,
    Route,
    Secret,
    Service,
    StatefulSet,
    NetworkPolicy,
    PodDisruptionBudget,
    PersistentVolumeClaim,
    Pod,
}

impl Kind {
    pub const CUSTOM: [Self; 4] = [Self::Switch, Self::SwitchSecret, Self::Policy, Self::Route];
    pub const BUILT_IN: [Self; 7] = [
        Self::Secret,
        Self::Service,
        Self::StatefulSet,
        Self::NetworkPolicy,
        Self::PodDisruptionBudget,
        Self::PersistentVolumeClaim,
        Self::Pod,
    ];

    pub fn resource(self) -> ApiResource {
        let (group, version, plural) = match self {
            Self::Switch => (GROUP, VERSION, "switches"),
            Self::SwitchSecret => (GROUP, VERSION, "switchsecrets"),
            Self::Policy => (GROUP, VERSION, "policies"),
            Self::Route => (GROUP, VERSION, "routes"),
            Self::Secret => ("", "v1", "secrets"),
            Self::Service => ("", "v1", "services"),
            Self::StatefulSet => ("apps", "v1", "statefulsets"),
            Self::NetworkPolicy => ("networking.k8s.io", "v1", "networkpolicies"),
            Self::PodDisruptionBudget => ("policy", "v1", "poddisruptionbudgets"),
            Self::PersistentVolumeClaim => ("", "v1", "persistentvolumeclaims"),
            Self::Pod => ("", "v1", "pods"),
        };
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, &self.to_string()), plural)
    }

    pub fn id(self, namespace: &str, name: &str) -> ObjectId {
        ObjectId { kind: self, namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

impl From<turnout_model::Kind> for Kind {
    fn from(kind: turnout_model::Kind) -> Self {
        match kind {
            turnout_model::Kind::Switch => Self::Switch,
            turnout_model::Kind::SwitchSecret => Self::SwitchSecret,
            turnout_model::Kind::Policy => Self::Policy,
            turnout_model::Kind::Route => Self::Route,
        }
    }
}
