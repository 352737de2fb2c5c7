//! The door: duplicates, sender limits, routing and quotas. It decides; `ingest` stores.

use std::{sync::Arc, time::Duration};

use turnout_model::{Admission, Capabilities, DestinationState, Facts, Target, content_key, is_edri_notices};
use turnout_wire::{Address, Code, Fault, Message, Outcome, Priority, Refusal};

use super::{
    Event, Publish, after,
    core::Core,
    dedup::{Key, Scope, Seen},
    windows::{HOUR, MINUTE},
};
use crate::store::{LaneId, Millis, Result};

/// A target of the source that is publishing.
pub(super) struct Way {
    pub lane: LaneId,
    pub target: Arc<Target>,
    pub connected: bool,
}

/// What becomes of one message on one way.
pub(super) enum Verdict {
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
    /// The volume has no room for it.
    NoRoom,
}

impl Verdict {
    /// Why the publisher should not expect this delivery. A Policy's denial is not the publisher's business.
    fn refusal(&self) -> Option<Code> {
        match self {
            Self::Dead { fault, .. } if fault.code != Code::PolicyDenied => Some(fault.code),
            Self::NoRoom => Some(Code::StoreFull),
            _ => None,
        }
    }
}

/// Whether the message is refused whole, with nothing stored.
fn refusal_of(verdicts: &[Verdict], publish: &Publish) -> Option<Fault> {
    let mut routed = verdicts.iter().filter(|verdict| !matches!(verdict, Verdict::Skip)).peekable();
    let Some(first) = routed.peek().copied() else {
        return Some(Fault::new(
            Code::NoRoute,
            format!("no Route takes this message from {}", publish.source),
        ));
    };
    let all_full = routed.all(|verdict| matches!(verdict.refusal(), Some(Code::QueueFull | Code::StoreFull)));
    let no_room = verdicts.iter().any(|verdict| matches!(verdict, Verdict::NoRoom));
    if no_room && (all_full || !publish.can_be_told) {
        return Some(Fault::new(
            Code::StoreFull,
            "the switch's volume is nearly full; drain its backlog or enlarge it",
        ));
    }
    match first {
        Verdict::Dead { fault, .. } if all_full && publish.can_be_told => Some(fault.clone()),
        _ => None,
    }
}

/// One of a sender's limits, and what a message takes of it.
struct Allowance {
    window: String,
    length: Millis,
    limit: u64,
    amount: u64,
    unit: &'static str,
}

impl Core {
    pub fn publish(&mut self, mut publish: Publish) -> Result<Vec<Outcome>> {
        let targets = match &publish.mailbox {
            Some(mailbox) => Vec::from_iter(self.config.mailbox_target(&publish.source, mailbox)),
            None => self.config.targets(&publish.source),
        };
        let ways = targets.into_iter().map(|target| {
            let lane = self.lanes.open(&self.store, &target)?;
            Ok(Way { lane, connected: self.destination_state(lane).connected, target })
        });
        let ways = ways.collect::<Result<Vec<_>>>()?;
        let (messages, salt) =
            (std::mem::take(&mut publish.messages), self.dedup.digest(publish.source.as_str().as_bytes()));
        self.metrics.ingress.inc_by(messages.len() as u64);
        let mut expected_bytes =
            messages.iter().map(|message| Self::stored_size(&publish.source, message)).sum();
        let (mut outcomes, mut verdicts) =
            (Vec::with_capacity(messages.len()), Vec::with_capacity(ways.len()));
        for mut message in messages {
            let size = Self::stored_size(&publish.source, &message);
            let door = Door { publish: &publish, ways: &ways, salt, expected_bytes };
            let outcome = match outcomes.last() {
                // Nothing for a mailbox may overtake what its sender will offer again.
                Some(Outcome::Refused(fault)) if publish.mailbox.is_some() && fault.code.may_pass() => {
                    Outcome::Refused(fault.clone())
                }
                _ => self.admit(&door, &mut message, &mut verdicts)?,
            };
            expected_bytes -= size;
            self.count(&publish.source, &outcome);
            outcomes.push(outcome);
        }
        Ok(outcomes)
    }

    fn admit(&mut self, door: &Door, message: &mut Message, verdicts: &mut Vec<Verdict>) -> Result<Outcome> {
        let publish = door.publish;
        if let Err(fault) = message.check(self.config.settings.max_message) {
            return Ok(Outcome::Refused(fault));
        }
        let key = self.duplicate_key(door, message);
        if let Some(seen) =
            key.and_then(|(scope, key)| self.dedup.find(scope, key, self.now)).or(self.echoed(message))
        {
            return Ok(Outcome::Duplicate { id: message.id.unwrap_or(self.ids.id(seen.seq, seen.received)) });
        }
        let allowances = self.allowances(publish, message);
        if let Some(spent) =
            allowances.iter().find(|a| self.windows.used(&a.window, self.now) + a.amount > a.limit)
        {
            let cause = format!("this sender is over its limit of {} {}", spent.limit, spent.unit);
            return Ok(Outcome::Refused(Fault::new(Code::RateLimited, cause)));
        }
        let attachments = match self.screen_attachments(message, publish.can_be_told)? {
            Ok(attachments) => attachments,
            Err(fault) => return Ok(Outcome::Refused(fault)),
        };
        self.judge(door, message, verdicts)?;
        let refusal = refusal_of(verdicts, publish);
        if refusal.as_ref().is_none_or(|fault| fault.code == Code::NoRoute) {
            allowances.iter().for_each(|a| self.windows.spend(&a.window, a.length, a.amount, self.now));
        }
        if let Some(fault) = refusal {
            return Ok(Outcome::Refused(fault));
        }
        let seq = self.ingest(door, message, &attachments, verdicts)?;
        if let Some((scope, key)) = key {
            self.remember(scope, Seen { key, seq, received: self.now, expires: self.dedup_expiry() });
        }
        let id = message.id.unwrap_or(self.ids.id(seq, self.now));
        let routed =
            || door.ways.iter().zip(verdicts.iter()).filter(|(_, verdict)| !matches!(verdict, Verdict::Skip));
        self.announce(|now| {
            Event::ingress(
                id,
                &publish.source,
                message,
                routed().map(|(way, _)| way.target.route.name.clone()),
                now,
            )
        });
        let refused = routed().filter_map(|(Way { target, .. }, verdict)| {
            let code = verdict.refusal()?;
            Some(Refusal { route: target.route.name.clone(), destination: target.destination.clone(), code })
        });
        let refused: Vec<_> = refused.collect();
        Ok(Outcome::Accepted { id, deliveries: (routed().count() - refused.len()) as u32, refused })
    }

    fn duplicate_key(&self, door: &Door, message: &Message) -> Option<(Scope, Key)> {
        let source = &door.publish.source;
        let by_content = || {
            message.created_at.is_some()
                || door.publish.client.is_none()
                    && self.config.transport(source.protocol()).is_some_and(|t| t.dedup_content)
        };
        // The id comes first: over a link many sources arrive as one, and their keys may clash.
        let key = match &message.id {
            Some(id) => self.dedup.key(door.salt, id.as_bytes()),
            None if !message.key.is_empty() => self.dedup.key(door.salt, message.key.as_bytes()),
            None if by_content() => self.dedup.key(door.salt, &content_key(source, message)),
            None => return None,
        };
        Some((if door.publish.mailbox.is_some() { Scope::Edri } else { Scope::Message }, key))
    }

    fn echoed(&self, message: &Message) -> Option<&Seen> {
        let may_be_ours = !self.dedup.is_empty(Scope::Echo) && message.body.starts_with(b"[");
        may_be_ours
            .then(|| self.dedup.find(Scope::Echo, self.dedup.key(0, &message.body), self.now))
            .flatten()
    }

    pub fn dedup_expiry(&self) -> Millis {
        after(self.now, self.config.settings.dedup_ttl)
    }

    pub fn remember(&mut self, scope: Scope, seen: Seen) {
        if self.dedup.record(scope, seen, self.now) {
            self.metrics.evicted_keys.inc();
        }
    }

    fn allowances(&self, publish: &Publish, message: &Message) -> Vec<Allowance> {
        let settings = &self.config.settings;
        let limits = [
            (settings.sender_messages_per_minute.map(u64::from), MINUTE, 1, "messages a minute"),
            (settings.sender_bytes_per_hour, HOUR, message.size() as u64, "bytes an hour"),
        ];
        let allowances = limits.into_iter().filter_map(|(limit, length, amount, unit)| {
            let limit = limit.filter(|_| !is_edri_notices(&publish.source))?;
            let protocol = publish.source.protocol();
            let window = match &publish.client {
                Some(client) => format!("{length}/client/{client}"),
                // Hashed, so that senders' names are neither stored nor of unbounded length.
                None => {
                    format!("{length}/sender/{protocol}/{:x}", self.dedup.digest(message.sender.as_bytes()))
                }
            };
            if publish.client.is_none() && !self.windows.has_room_for(&window) {
                self.metrics.evicted("sender_windows").inc();
                return Some(Allowance {
                    window: format!("{length}/sender/{protocol}"),
                    length,
                    limit,
                    amount,
                    unit,
                });
            }
            Some(Allowance { window, length, limit, amount, unit })
        });
        allowances.collect()
    }

    /// Gives a verdict for each way.
    fn judge(&mut self, door: &Door, message: &Message, verdicts: &mut Vec<Verdict>) -> Result<()> {
        let size = Self::stored_size(&door.publish.source, message) as u64;
        self.make_room(size)?;
        verdicts.clear();
        // Quotas count what this message has already been given. A Route's ways are side by side.
        let (mut queued, mut queued_in_route, mut route) = (0, 0, None);
        for way in door.ways {
            if route.replace(Arc::as_ptr(&way.target.route)) != Some(Arc::as_ptr(&way.target.route)) {
                queued_in_route = 0;
            }
            let verdict = match self.route(way, &door.publish.source, message) {
                Verdict::Queue { priority, .. } | Verdict::Dead { priority, .. }
                    if !self.room.admits(size, priority, self.lanes[way.lane].bytes) =>
                {
                    Verdict::NoRoom
                }
                Verdict::Queue { priority, expires } => {
                    match self.over_quota(way, priority, queued, queued_in_route) {
                        Some(fault) => Verdict::Dead { priority, fault },
                        None => {
                            (queued, queued_in_route) = (queued + 1, queued_in_route + 1);
                            Verdict::Queue { priority, expires }
                        }
                    }
                }
                other => other,
            };
            verdicts.push(verdict);
        }
        Ok(())
    }

    /// What the Route, the hop limit and the Policies say, whatever room there is.
    pub fn route(&self, way: &Way, source: &Address, message: &Message) -> Verdict {
        let (lane, settings) = (&self.lanes[way.lane], &self.config.settings);
        let destination =
            DestinationState { connected: way.connected, backlog: lane.depth, retrying: lane.retrying() };
        let facts = Facts { source, message, now_ms: self.now, destination, alias_key: &self.alias_key };
        let (priority, ttl) = match way.target.admit(&facts) {
            Admission::Skip => return Verdict::Skip,
            Admission::Dead(fault) => return Verdict::Dead { priority: message.priority, fault },
            Admission::Queue { priority, ttl } if lane.is_mailbox() => {
                (priority, ttl.min(settings.mailbox_ttl))
            }
            Admission::Queue { priority, ttl } => (priority, ttl),
        };
        if let Err(fault) = settings.check_hops(message) {
            return Verdict::Dead { priority, fault };
        }
        // With nobody receiving there will be no hand-over to deny it at, and it would only fill the queue.
        if !way.connected
            && way.target.hold.is_none()
            && let Err(fault) = way.target.egress(&facts, Duration::ZERO, Capabilities::default())
            && fault.code == Code::PolicyDenied
        {
            return Verdict::Dead { priority, fault };
        }
        Verdict::Queue { priority, expires: after(self.now, ttl) }
    }

    pub fn over_quota(
        &self,
        way: &Way,
        priority: Priority,
        queued: u64,
        queued_in_route: u64,
    ) -> Option<Fault> {
        if priority == Priority::Emergency {
            return None;
        }
        let (lane, settings, route) = (&self.lanes[way.lane], &self.config.settings, &way.target.route);
        let reached = |limit: Option<u64>, depth: u64| limit.filter(|limit| depth >= *limit);
        let cause = if let Some(limit) = reached(route.queue_max, lane.route.borrow().depth + queued_in_route)
        {
            format!("Route {} has reached its queueMax of {limit}", route.name)
        } else if let Some(limit) = reached(settings.queue_max, self.lanes.depth + queued) {
            format!("the switch has reached its queueMax of {limit}")
        } else {
            let limit = reached(lane.is_mailbox().then_some(settings.mailbox_max), lane.depth)?;
            format!("the mailbox {} has reached its limit of {limit}", lane.key.destination)
        };
        Some(Fault::new(Code::QueueFull, cause))
    }

    pub fn destination_state(&self, lane: LaneId) -> DestinationState {
        let lane = &self.lanes[lane];
        let connected = lane.leased > 0 || self.consumers.count(&lane.key.destination) > 0;
        DestinationState { connected, backlog: lane.depth, retrying: lane.retrying() }
    }

    fn count(&self, source: &Address, outcome: &Outcome) {
        let (reason, detail) = match outcome {
            Outcome::Accepted { .. } => return,
            Outcome::Duplicate { .. } => {
                self.metrics.duplicates.inc();
                ("DUPLICATE", "")
            }
            Outcome::Refused(fault) => {
                self.metrics.count_refused_publish(fault.code);
                (fault.code.as_str(), fault.message.as_str())
            }
        };
        self.announce(|ts| Event::Discard { source: source.clone(), reason, detail: detail.to_owned(), ts });
    }
}

/// What holds for every message of one publish.
pub(super) struct Door<'a> {
    pub publish: &'a Publish,
    pub ways: &'a [Way],
    salt: u64,
    /// About how much this message and those after it will take in a run.
    pub expected_bytes: usize,
}
