//! One destination of one Route, and whether a message is queued for it.

use std::{sync::Arc, time::Duration};

use turnout_wire::{Address, Code, Fault, Message, Priority};

use crate::{
    Route,
    condition::Scope,
    config::{Medium, Policy},
};

#[derive(Debug, Clone)]
pub struct Target {
    pub route: Arc<Route>,
    pub destination: Address,
    /// 0, or n for the nth repeat of a destination in one Route.
    pub copy: u8,
    /// Why delivery is held. Messages are still queued.
    pub hold: Option<String>,
    pub(crate) medium: Medium,
    /// The Policies that name no Route, shared by all targets of one protocol.
    pub(crate) general_policies: Arc<[Arc<Policy>]>,
    pub(crate) route_policies: Vec<Arc<Policy>>,
}

/// All that a decision about one delivery may depend on.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub source: &'a Address,
    pub message: &'a Message,
    pub now_ms: i64,
    pub destination: DestinationState,
    pub alias_key: &'a [u8; 32],
}

/// The state of one Route's queue for one destination.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DestinationState {
    pub connected: bool,
    pub backlog: u64,
    pub retrying: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Admission {
    /// The Route's `when` is false.
    Skip,
    /// `ttl` is the least of the Route's, the matching Policies' and the message's own.
    Queue {
        priority: Priority,
        ttl: Duration,
    },
    Dead(Fault),
}

impl Target {
    #[inline]
    pub fn admit(&self, facts: &Facts) -> Admission {
        let ttl = facts.message.ttl.map_or(self.route.ttl, |own| own.min(self.route.ttl));
        if self.route.when.is_none() && !self.has_policies() {
            return Admission::Queue { priority: self.priority(facts), ttl };
        }
        self.admit_on_conditions(facts, ttl).unwrap_or_else(Admission::Dead)
    }

    fn admit_on_conditions(&self, facts: &Facts, mut ttl: Duration) -> Result<Admission, Fault> {
        if let Some(when) = &self.route.when {
            let met = when.is_met(&Scope { target: self, facts, priority: facts.message.priority });
            if !met.map_err(|why| expression_error("Route", &self.route.name, &why))? {
                return Ok(Admission::Skip);
            }
        }
        for policy in self.policies() {
            if let Some(limit) = policy.rules.ttl.filter(|limit| limit.0 < ttl)
                && self.is_under(policy, facts)?
            {
                ttl = limit.0;
            }
        }
        Ok(Admission::Queue { priority: self.priority(facts), ttl })
    }

    /// The names of the Policies that can apply here, depending on the source and the message.
    pub fn policy_names(&self) -> impl Iterator<Item = &str> {
        self.policies().map(|policy| policy.name.as_str())
    }

    fn priority(&self, facts: &Facts) -> Priority {
        self.route.spec.priority.unwrap_or(facts.message.priority)
    }

    pub(crate) fn has_policies(&self) -> bool {
        !self.general_policies.is_empty() || !self.route_policies.is_empty()
    }

    pub(crate) fn policies(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.general_policies.iter().chain(&self.route_policies)
    }

    pub(crate) fn is_under(&self, policy: &Policy, facts: &Facts) -> Result<bool, Fault> {
        if !policy.selects_source(facts.source) {
            return Ok(false);
        }
        let Some(when) = &policy.when else { return Ok(true) };
        let met = when.is_met(&Scope { target: self, facts, priority: self.priority(facts) });
        met.map_err(|why| expression_error("Policy", &policy.name, &why))
    }
}

fn expression_error(kind: &str, name: &str, why: &str) -> Fault {
    Fault::new(Code::ExpressionError, format!("the `when` of {kind} {name} failed: {why}"))
}
