use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{
    core::v1::{Affinity, LocalObjectReference, ResourceRequirements, Toleration},
    networking::v1::NetworkPolicyPeer,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ByteSize, Dialling, MAX_CONCURRENCY, MAX_REPLICAS, NAME_PATTERN, Span, StoreSpec, TransportSpec,
    is_default,
};

pub(crate) const MAX_TRANSPORTS: usize = 64;

/// One data plane: its pods, their volumes and its Service.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct SwitchSpec {
    /// How many pods serve it. More than one needs store.jetstream.
    #[schemars(range(min = 1, max = MAX_REPLICAS))]
    pub replicas: u32,
    /// Where the queue is kept. By default that is the pod's volume.
    #[serde(skip_serializing_if = "is_default")]
    pub store: StoreSpec,
    /// Each pod's volume, which holds the queue unless store names another place.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(extend("default" = {}))]
    pub storage: StorageSpec,
    /// How long a delivery may wait, unless its Route says otherwise.
    pub ttl: Span,
    /// How long a message's duplicate key is remembered.
    pub dedup_ttl: Span,
    /// How long dead letters and expired deliveries are kept.
    pub dead_letter_ttl: Span,
    /// A message that has left this many switches goes no further.
    #[schemars(range(min = 1))]
    pub hop_limit: u8,
    /// The largest message, body and attachments together. At most 512Mi.
    pub max_message: ByteSize,
    /// A larger attachment is not stored.
    pub max_attachment_bytes: ByteSize,
    /// The listeners and mailboxes for EDRI routers.
    #[serde(skip_serializing_if = "is_default")]
    pub edri: EdriSpec,
    /// Limits on rates and counts. By default there are none.
    #[serde(skip_serializing_if = "is_default")]
    pub limits: LimitsSpec,
    /// Connections to other systems. A transport's name is the protocol in an address.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = MAX_TRANSPORTS))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub transports: Vec<TransportSpec>,
    /// How messages are posted to service: destinations.
    #[serde(skip_serializing_if = "is_default")]
    pub service_delivery: ServiceDeliverySpec,
    /// The switch's own Service.
    #[serde(skip_serializing_if = "is_default")]
    pub service: ServiceSpec,
    /// The switch's certificate.
    #[serde(skip_serializing_if = "is_default")]
    pub tls: TlsSpec,
    /// Who may read the status and metrics port.
    #[serde(skip_serializing_if = "is_default")]
    pub metrics: MetricsSpec,
    /// CPU and memory for the switch's container.
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Option<ResourceRequirements>,
    /// Where the pod may run.
    #[serde(skip_serializing_if = "is_default")]
    pub scheduling: SchedulingSpec,
    /// Further labels for the pod.
    #[serde(skip_serializing_if = "is_default")]
    pub pod_labels: BTreeMap<String, String>,
    /// Further annotations for the pod.
    #[serde(skip_serializing_if = "is_default")]
    pub pod_annotations: BTreeMap<String, String>,
    /// Credentials for pulling the images of the switch and its plugins.
    #[serde(skip_serializing_if = "is_default")]
    pub image_pull_secrets: Vec<LocalObjectReference>,
}

impl Default for SwitchSpec {
    fn default() -> Self {
        Self {
            replicas: 1,
            store: StoreSpec::default(),
            storage: StorageSpec::default(),
            ttl: Span::hours(24),
            dedup_ttl: Span::hours(24),
            dead_letter_ttl: Span::hours(7 * 24),
            hop_limit: 8,
            max_message: ByteSize::mebibytes(64),
            max_attachment_bytes: ByteSize::mebibytes(8),
            edri: EdriSpec::default(),
            limits: LimitsSpec::default(),
            transports: Vec::new(),
            service_delivery: ServiceDeliverySpec::default(),
            service: ServiceSpec::default(),
            tls: TlsSpec::default(),
            metrics: MetricsSpec::default(),
            resources: None,
            scheduling: SchedulingSpec::default(),
            pod_labels: BTreeMap::new(),
            pod_annotations: BTreeMap::new(),
            image_pull_secrets: Vec::new(),
        }
    }
}

impl SwitchSpec {
    pub fn transport(&self, name: &str) -> Option<&TransportSpec> {
        self.transports.iter().find(|transport| transport.name == name)
    }

    /// The Secrets whose values the data plane needs.
    pub fn secret_names(&self) -> BTreeSet<&str> {
        let of_transports = self.transports.iter().flat_map(TransportSpec::secret_names);
        let of_store = self.store.jetstream.iter().filter_map(|jetstream| jetstream.secret_name.as_deref());
        of_transports.chain(of_store).chain(self.service_delivery.secret_name.as_deref()).collect()
    }

    /// Those of its transports and its store.
    pub fn connections(&self) -> impl Iterator<Item = Dialling<'_>> {
        let of_transports = self.transports.iter().filter_map(|transport| {
            Some(Dialling { far_ends: transport.kind()?.far_ends(), egress: transport.egress.as_ref() })
        });
        let of_store = self.store.jetstream.iter();
        of_transports.chain(
            of_store.map(|nats| Dialling { far_ends: Some(nats.servers()), egress: nats.egress.as_ref() }),
        )
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct StorageSpec {
    /// The size of the volume. It can grow, but not shrink.
    // Only the API server fills this in: outside Kubernetes the disk is the limit.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(extend("default" = StorageSpec::DEFAULT_SIZE))]
    pub size: Option<ByteSize>,
    /// Defaults to the cluster's default StorageClass. Read only when the volume is made.
    #[serde(skip_serializing_if = "is_default")]
    pub storage_class_name: Option<String>,
}

impl StorageSpec {
    pub const DEFAULT_SIZE: ByteSize = ByteSize::mebibytes(8 * 1024);
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct EdriSpec {
    /// The wire version on port 8899. The other one is on port 8896.
    #[schemars(range(min = 1, max = 2))]
    pub version: u8,
    /// The most events that may wait for one router.
    #[schemars(range(min = 1))]
    pub mailbox_max: u64,
    /// How long an event waits for a router that is away.
    pub mailbox_ttl: Span,
}

impl Default for EdriSpec {
    fn default() -> Self {
        Self { version: 2, mailbox_max: 100_000, mailbox_ttl: Span::hours(1) }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct LimitsSpec {
    /// For each SwitchSecret, and for each sender on a transport.
    #[serde(skip_serializing_if = "is_default")]
    pub per_sender: SenderLimits,
    /// For each Route that sets none of its own.
    #[serde(skip_serializing_if = "is_default")]
    pub per_route: RouteLimits,
    /// For the whole switch.
    #[serde(skip_serializing_if = "is_default")]
    pub global: GlobalLimits,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct SenderLimits {
    /// The most messages accepted in any minute.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 1))]
    pub messages_per_minute: Option<u32>,
    /// The most bytes of bodies and attachments accepted in any hour.
    #[serde(skip_serializing_if = "is_default")]
    pub bytes_per_hour: Option<ByteSize>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct RouteLimits {
    /// The most deliveries that may wait on one Route. Emergency messages are exempt.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 1))]
    pub queue_max: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct GlobalLimits {
    /// The most deliveries that may wait on all Routes together. Emergency messages are exempt.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 1))]
    pub queue_max: Option<u64>,
    /// The most bytes of stored attachments. Equal content counts once.
    #[serde(skip_serializing_if = "is_default")]
    pub attachment_bytes: Option<ByteSize>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct ServiceDeliverySpec {
    /// A request that takes longer is a failed attempt.
    pub timeout: Span,
    /// The most requests in flight to one destination.
    #[schemars(range(min = 1, max = MAX_CONCURRENCY))]
    pub concurrency: u32,
    /// A Secret whose signingKey entry signs requests, as Standard Webhooks defines.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub secret_name: Option<String>,
}

impl Default for ServiceDeliverySpec {
    fn default() -> Self {
        Self { timeout: super::http_timeout(), concurrency: super::http_concurrency(), secret_name: None }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct ServiceSpec {
    /// NodePort or LoadBalancer lets switches in other clusters link to this one.
    #[serde(rename = "type")]
    pub type_: ServiceType,
    /// Annotations for the Service, such as a cloud's load balancer settings.
    #[serde(skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    /// The CIDR ranges that a load balancer admits.
    #[serde(skip_serializing_if = "is_default")]
    pub load_balancer_source_ranges: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct TlsSpec {
    /// Host names and IP addresses for the certificate, besides those of the Service.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 32), inner(length(max = 253), pattern(r"^(\*\.)?[-.:A-Za-z0-9]+$")))]
    pub extra_names: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct MetricsSpec {
    /// Defaults to the scrapers that the chart names. An empty list admits nobody.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub scrapers: Option<Vec<NetworkPolicyPeer>>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct SchedulingSpec {
    /// Labels that the node must have.
    #[serde(skip_serializing_if = "is_default")]
    pub node_selector: BTreeMap<String, String>,
    /// The pod's affinity rules.
    #[serde(skip_serializing_if = "is_default")]
    pub affinity: Option<Affinity>,
    /// The taints that the pod tolerates.
    #[serde(skip_serializing_if = "is_default")]
    pub tolerations: Vec<Toleration>,
    /// The pod's PriorityClass.
    #[serde(skip_serializing_if = "is_default")]
    pub priority_class_name: Option<String>,
}
