use std::time::Duration;

use turnout_wire::{Attachment, Code, Fault, Message};

use super::{
    problem::Findings,
    store::{self, JetStream},
    transport,
};
use crate::{
    ByteSize, Kind, Resources, Secret, SecretError, ServiceDeliverySpec, SwitchSpec, WebhookCredentials,
    resources::{
        MAX_CONCURRENCY, SIGNING_KEY,
        mistake::{Mistake, check_limit, check_name, check_range, require},
    },
};

/// SQLite refuses a value of a billion bytes.
pub const LARGEST_MESSAGE: ByteSize = ByteSize::mebibytes(512);

/// The Switch's values that the data plane uses.
#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub replicas: u32,
    /// Without it the queue is in the data directory.
    pub jetstream: Option<JetStream>,
    pub ttl: Duration,
    pub dedup_ttl: Duration,
    pub dead_letter_ttl: Duration,
    pub hop_limit: u8,
    pub max_message: usize,
    pub max_attachment_bytes: usize,
    pub attachment_budget: Option<u64>,
    pub storage_size: Option<u64>,
    /// Over all Routes together.
    pub queue_max: Option<u64>,
    /// For a Route that sets none.
    pub route_queue_max: Option<u64>,
    pub sender_messages_per_minute: Option<u32>,
    pub sender_bytes_per_hour: Option<u64>,
    pub mailbox_max: u64,
    pub mailbox_ttl: Duration,
    pub edri_version: u8,
    pub service_delivery: ServiceDeliverySpec,
    /// The Secret that `service_delivery` names. A Service gets the signature, and nothing else of it.
    pub service_secret: Result<Secret, SecretError>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::new(&SwitchSpec::default())
    }
}

impl Settings {
    #[inline]
    pub fn check_hops(&self, message: &Message) -> Result<(), Fault> {
        let (hops, limit) = (message.hops, self.hop_limit);
        if hops < limit {
            return Ok(());
        }
        Err(Fault::new(Code::HopLimit, format!("the message has made {hops} hops, and the limit is {limit}")))
    }

    pub fn check_attachment(&self, attachment: &Attachment) -> Result<(), Fault> {
        let (name, size, limit) = (&attachment.filename, attachment.data.len(), self.max_attachment_bytes);
        if size <= limit {
            return Ok(());
        }
        let cause = format!("the attachment {name:?} has {size} bytes, and the limit is {limit}");
        Err(Fault::new(Code::PayloadTooLarge, cause))
    }

    fn new(spec: &SwitchSpec) -> Self {
        let limits = &spec.limits;
        Self {
            replicas: spec.replicas,
            jetstream: None,
            ttl: spec.ttl.0,
            dedup_ttl: spec.dedup_ttl.0,
            dead_letter_ttl: spec.dead_letter_ttl.0,
            hop_limit: spec.hop_limit,
            max_message: spec.max_message.as_usize(),
            max_attachment_bytes: spec.max_attachment_bytes.as_usize(),
            attachment_budget: limits.global.attachment_bytes.map(|size| size.0),
            storage_size: spec.storage.size.map(|size| size.0),
            queue_max: limits.global.queue_max,
            route_queue_max: limits.per_route.queue_max,
            sender_messages_per_minute: limits.per_sender.messages_per_minute,
            sender_bytes_per_hour: limits.per_sender.bytes_per_hour.map(|size| size.0),
            mailbox_max: spec.edri.mailbox_max,
            mailbox_ttl: spec.edri.mailbox_ttl.0,
            edri_version: spec.edri.version,
            service_delivery: spec.service_delivery.clone(),
            service_secret: Ok(Secret::default()),
        }
    }

    pub(super) fn resolve(spec: &SwitchSpec, resources: &Resources, findings: &mut Findings) -> Self {
        let service_secret = Secret::find(&resources.secrets, spec.service_delivery.secret_name.as_deref())
            .and_then(|secret| secret.only(SIGNING_KEY));
        let usable =
            service_secret.clone().and_then(|secret| WebhookCredentials::read(&secret, false).map(drop));
        if let Err(error) = usable {
            let message = format!("spec.serviceDelivery.secretName: {error}");
            findings.warn(Kind::Switch, &resources.switch.name, message);
        }
        Self { service_secret, jetstream: store::resolve(spec, resources, findings), ..Self::new(spec) }
    }
}

pub(super) fn check(spec: &SwitchSpec) -> Result<(), Mistake> {
    check_range("spec.hopLimit", spec.hop_limit, 1..=u8::MAX)?;
    check_range("spec.maxMessage", spec.max_message, ByteSize(1)..=LARGEST_MESSAGE)?;
    check_range("spec.edri.version", spec.edri.version, 1..=2)?;
    require(spec.edri.mailbox_max > 0, "spec.edri.mailboxMax", "must be at least 1")?;
    let is_usable = spec.storage.size.is_none_or(|size| size >= ByteSize::mebibytes(1));
    require(is_usable, "spec.storage.size", "must be at least 1Mi; a bare number is in bytes")?;

    let (sender, global) = (&spec.limits.per_sender, &spec.limits.global);
    check_limit("spec.limits.perSender.messagesPerMinute", sender.messages_per_minute.map(u64::from))?;
    check_limit("spec.limits.perSender.bytesPerHour", sender.bytes_per_hour.map(|size| size.0))?;
    check_limit("spec.limits.perRoute.queueMax", spec.limits.per_route.queue_max)?;
    check_limit("spec.limits.global.queueMax", global.queue_max)?;
    check_limit("spec.limits.global.attachmentBytes", global.attachment_bytes.map(|size| size.0))?;

    check_range("spec.serviceDelivery.concurrency", spec.service_delivery.concurrency, 1..=MAX_CONCURRENCY)?;
    if let Some(name) = &spec.service_delivery.secret_name {
        check_name("spec.serviceDelivery.secretName", name)?;
    }
    store::check(spec)?;
    transport::check_all(spec)
}
