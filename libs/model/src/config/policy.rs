//! Policies, indexed by what they select. An invalid one stays, so that it holds what it could match.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use turnout_wire::Address;

use super::problem::Findings;
use crate::{
    EDRI_ROUTE, Kind, PolicyMatch, PolicyRules, PolicySpec, Resource, Resources, SwitchSpec,
    address::{BUILT_IN, is_label, is_name},
    condition::Condition,
    resources::mistake::{Mistake, check_limit, require},
};

#[derive(Debug)]
pub(crate) struct Policy {
    pub name: String,
    pub rules: PolicyRules,
    pub when: Option<Arc<Condition>>,
    pub is_invalid: bool,
    selector: PolicyMatch,
}

impl Policy {
    pub fn selects_source(&self, source: &Address) -> bool {
        self.selector.source_protocol.is_empty() || selects(&self.selector.source_protocol, source.protocol())
    }

    fn selects_destination(&self, protocol: &str) -> bool {
        selects(&self.selector.destination_protocol, protocol)
    }

    /// Keeps only the selectors that are sound, since any other might have been meant to match anything.
    fn invalid(resource: &Resource<PolicySpec>) -> Self {
        let mut selector = resource.spec.as_ref().map(|spec| spec.selector.clone()).unwrap_or_default();
        let PolicyMatch { routes, source_protocol, destination_protocol, .. } = &mut selector;
        let lists = [routes, source_protocol, destination_protocol];
        for (list, is_sound) in lists.into_iter().zip([is_route_name, is_label, is_label]) {
            if !list.iter().all(|name| is_sound(name)) {
                list.clear();
            }
        }
        let name = resource.name.clone();
        Self { name, rules: PolicyRules::default(), when: None, is_invalid: true, selector }
    }
}

fn selects(names: &[String], name: &str) -> bool {
    names.is_empty() || names.iter().any(|candidate| candidate == name)
}

fn is_route_name(name: &str) -> bool {
    name == EDRI_ROUTE || is_name(name)
}

fn protocols(selector: &PolicyMatch) -> impl Iterator<Item = (&str, &String)> {
    let sources = selector.source_protocol.iter().map(|name| ("spec.match.sourceProtocol", name));
    sources.chain(selector.destination_protocol.iter().map(|name| ("spec.match.destinationProtocol", name)))
}

fn check(spec: &PolicySpec, previous: Option<&Arc<Policy>>) -> Result<Option<Arc<Condition>>, Mistake> {
    for name in &spec.selector.routes {
        require(is_route_name(name), "spec.match.routes", format_args!("{name:?} cannot be a Route's name"))?;
    }
    for (place, name) in protocols(&spec.selector) {
        require(is_label(name), place, format_args!("{name:?} cannot be a protocol, such as app or mqtt"))?;
    }
    check_limit("spec.rules.maxPayload", spec.rules.max_payload.map(|size| size.0))?;
    let compile = |when| Condition::compile(when, previous.and_then(|old| old.when.as_ref()));
    spec.selector.when.as_deref().map(compile).transpose().map_err(|why| Mistake::new("spec.match.when", why))
}

fn warnings(spec: &PolicySpec, routes: &HashSet<&str>, declared: Option<&SwitchSpec>) -> Vec<String> {
    let missing_routes = (spec.selector.routes.iter())
        .filter(|name| *name != EDRI_ROUTE && !routes.contains(name.as_str()))
        .map(|name| format!("spec.match.routes: there is no Route {name}"));
    let missing_transports = protocols(&spec.selector)
        .filter(|(_, name)| !BUILT_IN.contains(&name.as_str()))
        .filter(|(_, name)| declared.is_some_and(|switch| switch.transport(name).is_none()))
        .map(|(place, name)| format!("{place}: the Switch has no transport {name}"));
    let idle = (spec.rules == PolicyRules::default()).then(|| "spec.rules: nothing is restricted".to_owned());
    missing_routes.chain(missing_transports).chain(idle).collect()
}

#[derive(Debug, Default)]
pub(super) struct Policies {
    by_name: BTreeMap<String, Arc<Policy>>,
    /// Those that name no Route.
    general: Vec<Arc<Policy>>,
    by_route: HashMap<String, Vec<Arc<Policy>>>,
}

impl Policies {
    pub fn compile(
        resources: &Resources,
        declared: Option<&SwitchSpec>,
        previous: Option<&Self>,
        findings: &mut Findings,
    ) -> Self {
        let routes = resources.routes.iter().map(|route| route.name.as_str()).collect();
        let mut policies = Self::default();
        // A repeated name is a problem, but to drop either Policy would let more through.
        findings.distinct(Kind::Policy, &resources.policies);
        for resource in &resources.policies {
            let name = resource.name.clone();
            let old = previous.and_then(|old| old.by_name.get(&name));
            policies.add(match findings.validate(Kind::Policy, resource, |spec| check(spec, old)) {
                Some((spec, when)) => {
                    for warning in warnings(spec, &routes, declared) {
                        findings.warn(Kind::Policy, &name, warning);
                    }
                    let (rules, selector) = (spec.rules.clone(), spec.selector.clone());
                    Policy { name, rules, when, is_invalid: false, selector }
                }
                None => Policy::invalid(resource),
            });
        }
        policies
    }

    fn add(&mut self, policy: Policy) {
        let policy = Arc::new(policy);
        if policy.selector.routes.is_empty() {
            self.general.push(policy.clone());
        }
        for route in policy.selector.routes.iter().collect::<HashSet<_>>() {
            self.by_route.entry(route.clone()).or_default().push(policy.clone());
        }
        self.by_name.insert(policy.name.clone(), policy);
    }

    pub fn general(&self, protocol: &str) -> Vec<Arc<Policy>> {
        towards(&self.general, protocol)
    }

    pub fn of_route(&self, route: &str, protocol: &str) -> Vec<Arc<Policy>> {
        self.by_route.get(route).map_or_else(Vec::new, |policies| towards(policies, protocol))
    }
}

fn towards(policies: &[Arc<Policy>], protocol: &str) -> Vec<Arc<Policy>> {
    policies.iter().filter(|policy| policy.selects_destination(protocol)).cloned().collect()
}
