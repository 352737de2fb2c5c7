//! Where a message goes: Routes, the hop limit and quotas, and what its publisher is told.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use turnout_model::{Admission, Capabilities, DestinationState, Explanation, Facts, Sample, Target};
use turnout_wire::{Address, Code, Fault, Message, Outcome, Priority, Refusal, Text, Uuid};

use super::{Desk, Outlet};
use crate::{
    engine::{Publish, after},
    store::{LaneKey, Millis, is_mailbox},
};

/// What becomes of one message at one target.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Verdict {
    Skip,
    Queue {
        priority: Priority,
        expires: Millis,
    },
    /// A dead letter from the start.
    Dead {
        priority: Priority,
        fault: Fault,
    },
    /// The store has no room for it.
    NoRoom,
}

impl Verdict {
    pub fn is_routed(&self) -> bool {
        !matches!(self, Self::Skip)
    }

    /// `NoRoom` if it would store something at a priority that `has_room` turns down.
    #[inline]
    pub fn if_room(self, has_room: impl Fn(Priority) -> bool) -> Self {
        match self {
            Self::Queue { priority, .. } | Self::Dead { priority, .. } if !has_room(priority) => Self::NoRoom,
            other => other,
        }
    }

    /// For a dead letter that is replayed: its new priority and expiry, or why it stays.
    pub fn second_chance(self) -> Result<(Priority, Millis), Fault> {
        match self {
            Self::Queue { priority, expires } => Ok((priority, expires)),
            Self::Dead { fault, .. } => Err(fault),
            _ => Err(Fault::new(Code::NoRoute, "its Route's `when` is false for it")),
        }
    }

    /// Why the publisher should not expect this delivery. A Policy's denial is not the publisher's business.
    fn refusal(&self) -> Option<Code> {
        match self {
            Self::Dead { fault, .. } if fault.code != Code::PolicyDenied => Some(fault.code),
            Self::NoRoom => Some(Code::StoreFull),
            _ => None,
        }
    }
}

/// Whether the message is refused whole, with nothing stored. A destination without room gets no dead
/// letter, so one with a duplicate key is: its resend could never make up for that. All that is relayed has one.
pub fn refusal_of(verdicts: &[Verdict], source: &Address, can_be_told: bool, has_key: bool) -> Option<Fault> {
    let mut routed = verdicts.iter().filter(|verdict| verdict.is_routed()).peekable();
    let Some(first) = routed.peek().copied() else {
        return Some(Fault::new(Code::NoRoute, format!("no Route takes this message from {source}")));
    };
    let all_full = routed.all(|verdict| matches!(verdict.refusal(), Some(Code::QueueFull | Code::StoreFull)));
    let no_room = verdicts.iter().any(|verdict| matches!(verdict, Verdict::NoRoom));
    if no_room && (all_full || has_key || !can_be_told) {
        let cause = "the switch's store is nearly full; drain its backlog or enlarge it";
        return Some(Fault::new(Code::StoreFull, cause));
    }
    match first {
        Verdict::Dead { fault, .. } if all_full && can_be_told => Some(fault.clone()),
        _ => None,
    }
}

/// Nothing for a mailbox may overtake what its sender will offer again.
#[inline]
pub fn refusal_behind(previous: Option<&Outcome>, is_for_mailbox: bool) -> Option<Fault> {
    match previous {
        Some(Outcome::Refused(fault)) if is_for_mailbox && fault.code.may_pass() => Some(fault.clone()),
        _ => None,
    }
}

/// The answer for a stored message. `ways` has the Route and destination of each verdict.
#[inline]
pub fn accepted<'a>(
    id: Uuid,
    ways: impl Iterator<Item = (&'a Text, &'a Address)>,
    verdicts: &[Verdict],
) -> Outcome {
    let refused = ways.zip(verdicts).filter_map(|((route, destination), verdict)| {
        verdict.refusal().map(|code| Refusal { route: route.clone(), destination: destination.clone(), code })
    });
    let refused: Vec<_> = refused.collect();
    let routed = verdicts.iter().filter(|verdict| verdict.is_routed()).count();
    Outcome::Accepted { id, deliveries: (routed - refused.len()) as u32, refused }
}

/// The most deliveries that may be open, as seen from one lane.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Quota {
    route: Option<u64>,
    switch: Option<u64>,
    mailbox: Option<u64>,
}

/// How many are open.
pub struct Depths {
    pub route: u64,
    pub switch: u64,
    pub lane: u64,
}

/// What one message has been given so far, which its further verdicts must count.
#[derive(Default)]
pub struct Tally {
    queued: u64,
    in_route: u64,
}

impl Tally {
    /// A Route's targets are side by side: call this before the first of each.
    pub fn next_route(&mut self) {
        self.in_route = 0;
    }

    #[inline]
    pub fn within(&mut self, quota: Quota, lane: &LaneKey, depths: Depths, verdict: Verdict) -> Verdict {
        let Verdict::Queue { priority, .. } = verdict else { return verdict };
        let depths =
            Depths { route: depths.route + self.in_route, switch: depths.switch + self.queued, ..depths };
        match quota.reached(lane, depths).filter(|_| priority != Priority::Emergency) {
            Some(cause) => Verdict::Dead { priority, fault: Fault::new(Code::QueueFull, cause) },
            None => {
                (self.queued, self.in_route) = (self.queued + 1, self.in_route + 1);
                verdict
            }
        }
    }
}

impl Quota {
    #[inline]
    fn reached(self, lane: &LaneKey, depths: Depths) -> Option<String> {
        let reached = |limit: Option<u64>, depth: u64| limit.filter(|limit| depth >= *limit);
        Some(if let Some(limit) = reached(self.route, depths.route) {
            format!("Route {} has reached its queueMax of {limit}", lane.route)
        } else if let Some(limit) = reached(self.switch, depths.switch) {
            format!("the switch has reached its queueMax of {limit}")
        } else {
            let limit = reached(self.mailbox, depths.lane)?;
            format!("the mailbox {} has reached its limit of {limit}", lane.destination)
        })
    }
}

impl Desk {
    pub fn targets(&self, publish: &Publish) -> Vec<Arc<Target>> {
        match &publish.mailbox {
            Some(mailbox) => Vec::from_iter(self.config.mailbox_target(&publish.source, mailbox)),
            None => self.config.targets(&publish.source),
        }
    }

    pub fn quota(&self, target: &Target) -> Quota {
        let settings = &self.config.settings;
        let mailbox = is_mailbox(&target.destination).then_some(settings.mailbox_max);
        Quota { route: target.route.queue_max, switch: settings.queue_max, mailbox }
    }

    /// What the Route, the hop limit and the Policies say, whatever room there is.
    pub fn route(
        &self,
        target: &Target,
        destination: DestinationState,
        source: &Address,
        message: &Message,
    ) -> Verdict {
        let settings = &self.config.settings;
        let facts = Facts { source, message, now_ms: self.now, destination, alias_key: &self.alias_key };
        let (priority, ttl) = match target.admit(&facts) {
            Admission::Skip => return Verdict::Skip,
            Admission::Dead(fault) => return Verdict::Dead { priority: message.priority, fault },
            Admission::Queue { priority, ttl } if is_mailbox(&target.destination) => {
                (priority, ttl.min(settings.mailbox_ttl))
            }
            Admission::Queue { priority, ttl } => (priority, ttl),
        };
        if let Err(fault) = settings.check_hops(message) {
            return Verdict::Dead { priority, fault };
        }
        // With nobody receiving there will be no hand-over to deny it at, and it would only fill the queue.
        if !destination.connected
            && target.hold.is_none()
            && let Err(fault) = target.egress(&facts, Duration::ZERO, Capabilities::default())
            && fault.code == Code::PolicyDenied
        {
            return Verdict::Dead { priority, fault };
        }
        Verdict::Queue { priority, expires: after(self.now, ttl) }
    }

    /// For a dead letter, which is better kept and reported than queued only to be refused at hand-over.
    pub fn route_again(&self, outlet: &Outlet, source: &Address, message: &Message) -> Verdict {
        let Outlet { target, state: destination, capabilities } = *outlet;
        let verdict = self.route(target, destination, source, message);
        let facts = Facts { source, message, now_ms: self.now, destination, alias_key: &self.alias_key };
        if let Verdict::Queue { priority, .. } = verdict
            && target.hold.is_none()
            && let Err(fault) = target.egress(&facts, Duration::ZERO, capabilities)
        {
            return Verdict::Dead { priority, fault };
        }
        verdict
    }

    pub fn explain(
        &self,
        source: &Address,
        message: &Message,
        meets: impl Fn(&Target) -> (DestinationState, Capabilities),
    ) -> Explanation {
        let sample = Sample { source, message, now_ms: self.now, alias_key: &self.alias_key };
        turnout_model::explain(&self.config, &sample, meets)
    }
}
