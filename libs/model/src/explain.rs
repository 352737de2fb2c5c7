//! What would become of a message, worked out by the code that decides it for real.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use turnout_wire::{Address, Code, Fault, Message, Priority};

use crate::{
    APP, Admission, Capabilities, Changes, Config, DROPPED_HEADER, DestinationState, Facts, Target,
    edri_secret, oversize_note,
};

const PREVIEW_CHARS: usize = 1000;

#[derive(Clone, Copy)]
pub struct Sample<'a> {
    pub source: &'a Address,
    pub message: &'a Message,
    pub now_ms: i64,
    pub alias_key: &'a [u8; 32],
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Explanation {
    pub source: Address,
    /// Why the publisher would be turned away.
    pub refused: Option<Fault>,
    /// One for each destination of each Route that has this source.
    pub deliveries: Vec<ExplainedDelivery>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ExplainedDelivery {
    pub route: String,
    pub destination: Address,
    /// Those that match this message.
    pub policies: Vec<String>,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(tag = "verdict", rename_all = "snake_case")]
pub enum Verdict {
    /// The Route's `when` is false.
    Skipped {
        when: String,
    },
    /// Queued, but not sent until a resource is repaired.
    Held {
        reason: String,
    },
    DeadLetter(Fault),
    Sent {
        priority: Priority,
        ttl_ms: u64,
        body_bytes: usize,
        attachments: usize,
        changes: Changes,
        /// The start of the body, if it was changed.
        text: Option<String>,
    },
}

/// `destination` gives the state of each target; with no running switch, [`idle_destination`].
pub fn explain(
    config: &Config,
    sample: &Sample,
    destination: impl Fn(&Target) -> (DestinationState, Capabilities),
) -> Explanation {
    let source = sample.source.clone();
    let message = &match as_stored(config, sample) {
        Ok(message) => message,
        Err(fault) => return Explanation { source, refused: Some(fault), deliveries: Vec::new() },
    };
    let explain_one = |target: &Arc<Target>| {
        let (state, capabilities) = destination(target);
        let Sample { source, now_ms, alias_key, .. } = *sample;
        let facts = Facts { source, message, now_ms, destination: state, alias_key };
        let policies = target.policies().filter(|policy| target.is_under(policy, &facts) != Ok(false));
        ExplainedDelivery {
            route: target.route.name.to_string(),
            destination: target.destination.clone(),
            policies: policies.map(|policy| policy.name.clone()).collect(),
            verdict: verdict(config, target, &facts, capabilities),
        }
    };
    let deliveries: Vec<_> = targets(config, &source).iter().map(explain_one).collect();
    let goes_nowhere = deliveries.iter().all(|delivery| matches!(delivery.verdict, Verdict::Skipped { .. }));
    let refused =
        goes_nowhere.then(|| Fault::new(Code::NoRoute, format!("no Route takes this from {source}")));
    Explanation { source, refused, deliveries }
}

/// Connected, with nothing waiting, and able to take anything.
pub fn idle_destination(_: &Target) -> (DestinationState, Capabilities) {
    (DestinationState { connected: true, ..DestinationState::default() }, Capabilities::default())
}

/// An oversize attachment is refused, unless it comes from a transport, which cannot be told.
fn as_stored(config: &Config, sample: &Sample) -> Result<Message, Fault> {
    let settings = &config.settings;
    sample.message.check(settings.max_message)?;
    let (mut message, mut notes) = (sample.message.clone(), String::new());
    for file in std::mem::take(&mut message.attachments) {
        match settings.check_attachment(&file) {
            Ok(()) => message.attachments.push(file),
            Err(fault) if sample.source.protocol() == APP => return Err(fault),
            Err(_) => notes += &oversize_note(&file.filename, file.data.len(), settings.max_attachment_bytes),
        }
    }
    message.headers.extend((!notes.is_empty()).then(|| (DROPPED_HEADER.into(), notes.into())));
    Ok(message)
}

/// For an EDRI router, one target for each SwitchSecret that it may address.
fn targets(config: &Config, source: &Address) -> Vec<Arc<Target>> {
    let Some(secret) = edri_secret(source) else { return config.targets(source) };
    let named = config.routes().flat_map(|route| &route.spec.destinations).map(|address| &address.0);
    let others: BTreeSet<_> = named.filter(|to| edri_secret(to) != Some(secret)).collect();
    [source].into_iter().chain(others).filter_map(|to| config.mailbox_target(source, to)).collect()
}

fn verdict(config: &Config, target: &Target, facts: &Facts, capabilities: Capabilities) -> Verdict {
    let (priority, ttl) = match target.admit(facts) {
        Admission::Skip => {
            return Verdict::Skipped { when: target.route.spec.when.clone().unwrap_or_default() };
        }
        Admission::Dead(fault) => return Verdict::DeadLetter(fault),
        Admission::Queue { priority, ttl } => (priority, ttl),
    };
    if let Err(fault) = config.settings.check_hops(facts.message) {
        return Verdict::DeadLetter(fault);
    }
    if let Some(reason) = &target.hold {
        return Verdict::Held { reason: reason.clone() };
    }
    let (sent, changes) = match target.egress(facts, Duration::ZERO, capabilities) {
        Ok(altered) => altered.unwrap_or_else(|| (facts.message.clone(), Changes::default())),
        Err(fault) => return Verdict::DeadLetter(fault),
    };
    let preview = || String::from_utf8_lossy(&sent.body).chars().take(PREVIEW_CHARS).collect();
    Verdict::Sent {
        priority,
        ttl_ms: ttl.as_millis().try_into().unwrap_or(u64::MAX),
        body_bytes: sent.body.len(),
        attachments: sent.attachments.len(),
        changes,
        text: (sent.body != facts.message.body).then(preview),
    }
}
