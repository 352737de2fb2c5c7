//! What the chart tells the operator.

use std::{net::SocketAddr, time::Duration};

use clap::Args;
use k8s_openapi::api::{
    core::v1::{LocalObjectReference, PodSecurityContext, ResourceRequirements},
    networking::v1::{NetworkPolicyEgressRule, NetworkPolicyPeer},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use turnout_model::{Resource, Span, SwitchSpec};

#[derive(Args)]
pub struct Settings {
    /// This replica's name in the Lease
    #[arg(long, env = "POD_NAME")]
    pub identity: String,
    /// The Lease, in the operator's own namespace
    #[arg(long, default_value = "turnout-operator")]
    pub lease: String,
    /// How long a standby waits for a leader that has gone silent
    #[arg(long, default_value = "15s", value_parser = at_least::<3>)]
    pub lease_duration: Duration,
    /// Where /healthz, /readyz and /metrics are served: the first of these that can be bound
    #[arg(long, value_delimiter = ',', default_value = "[::]:8080,0.0.0.0:8080")]
    pub listen: Vec<SocketAddr>,
    /// The namespaces to look after [default: all]
    #[arg(long, value_delimiter = ',')]
    pub namespaces: Vec<String>,
    /// The namespaces that get a Switch named default
    #[arg(long, value_delimiter = ',')]
    pub default_switch_namespaces: Vec<String>,
    /// Its spec, as JSON
    #[arg(long, default_value = "{}", value_parser = switch_spec)]
    pub default_switch: Value,
    /// The switch pods' image and defaults, as JSON
    #[arg(long, value_parser = json::<PodSettings>)]
    pub pods: PodSettings,
    /// The peers of every switch, as JSON
    #[arg(long, value_parser = json::<NetworkSettings>)]
    pub network_policy: NetworkSettings,
    /// The cluster's DNS domain
    #[arg(long, default_value = "cluster.local")]
    pub cluster_domain: String,
    /// How long a switch's certificate is valid; it is renewed after two thirds of that
    #[arg(long, default_value = "2160h", value_parser = at_least::<600>)]
    pub certificate_lifetime: Duration,
    /// How often every object is read again, in case a change went unseen
    #[arg(long, default_value = "10m", value_parser = at_least::<1>)]
    pub resync_interval: Duration,
    #[command(flatten)]
    pub injection: crate::webhook::Options,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PodSettings {
    pub image: String,
    pub image_pull_policy: String,
    pub image_pull_secrets: Vec<LocalObjectReference>,
    pub resources: ResourceRequirements,
    pub security_context: PodSecurityContext,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkSettings {
    pub operator: Vec<NetworkPolicyPeer>,
    pub scrapers: Vec<NetworkPolicyPeer>,
    pub dns: Vec<NetworkPolicyEgressRule>,
}

pub fn json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

/// Kept as written, so that the operator claims only the fields that the chart's values set.
fn switch_spec(text: &str) -> Result<Value, String> {
    let spec: Value = json(text).map_err(|error| error.to_string())?;
    Resource::<SwitchSpec>::from_json("", 0, spec.clone()).spec.map(|_| spec)
}

fn at_least<const SECONDS: u64>(text: &str) -> Result<Duration, String> {
    let (span, least) = (text.parse::<Span>()?, Span::seconds(SECONDS));
    if span >= least { Ok(span.0) } else { Err(format!("must be at least {least}")) }
}
