//! Routes: what makes one valid, and what an invalid one falls back on.

use std::{collections::HashSet, sync::Arc, time::Duration};

use turnout_wire::{Address, Text};

use super::{
    Config, Settings,
    client::Clients,
    problem::{Findings, NO_CLIENT},
};
use crate::{
    APP, AddressSpec, EDRI, Kind, MAX_ADDRESSES, Resources, RetrySpec, RouteSpec, SERVICE, ServiceAddress,
    SourcePattern, SwitchSpec,
    address::{BUILT_IN, is_label, is_name, stems},
    condition::Condition,
    resources::{
        Side,
        mistake::{Mistake, check_count, check_limit, require},
    },
};

/// The built-in Route among the EDRI routers of one SwitchSecret. No resource can have this name.
pub const EDRI_ROUTE: &str = "@edri";
/// The built-in Route of DEMANDS and LAST_EVENTS. No Policy applies to it.
pub(super) const EDRI_NOTICES_ROUTE: &str = "@edri-notices";

#[derive(Debug)]
pub struct Route {
    pub name: Text,
    pub spec: RouteSpec,
    pub ordered: bool,
    /// Its own, or else the Switch's `limits.perRoute.queueMax`.
    pub queue_max: Option<u64>,
    /// Its own, or else the Switch's.
    pub ttl: Duration,
    pub retry: Retry,
    /// The resource is invalid, and `spec` is its last valid one.
    pub is_invalid: bool,
    pub(crate) when: Option<Arc<Condition>>,
}

impl Route {
    pub fn is_edri(&self) -> bool {
        is_edri(&self.spec)
    }

    fn new(name: &str, spec: &RouteSpec, when: Option<Arc<Condition>>, settings: &Settings) -> Self {
        let (ttl, queue_max) = inherited(spec, settings);
        Self {
            name: name.into(),
            spec: spec.clone(),
            ordered: spec.ordered || is_edri(spec),
            queue_max,
            ttl,
            retry: Retry::new(&spec.retry),
            is_invalid: false,
            when,
        }
    }

    pub(super) fn among_routers(name: &str, settings: &Settings) -> Arc<Self> {
        let routers: Vec<_> = Address::new(EDRI, "*").into_iter().map(AddressSpec).collect();
        let route = Self::new(name, &RouteSpec::new(routers.clone(), routers), None, settings);
        // It is shared by all SwitchSecrets, so only each mailbox is bounded.
        Arc::new(Self { queue_max: None, ..route })
    }
}

fn is_edri(spec: &RouteSpec) -> bool {
    spec.sources.iter().chain(&spec.destinations).any(|address| address.protocol() == EDRI)
}

fn inherited(spec: &RouteSpec, settings: &Settings) -> (Duration, Option<u64>) {
    let ttl = if is_edri(spec) { settings.mailbox_ttl } else { settings.ttl };
    (spec.ttl.map_or(ttl, |own| own.0), spec.queue_max.or(settings.route_queue_max))
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Retry {
    pub max_attempts: u32,
    backoff: Vec<Duration>,
}

impl Retry {
    const MAX_JITTER: f64 = 0.1;

    fn new(spec: &RetrySpec) -> Self {
        Self { max_attempts: spec.max_attempts, backoff: spec.backoff.iter().map(|wait| wait.0).collect() }
    }

    /// The wait after an attempt, counted from 1, or `None` if it was the last. `jitter` is from 0 to 1.
    pub fn wait(&self, failed_attempt: u32, jitter: f64) -> Option<Duration> {
        if failed_attempt >= self.max_attempts {
            return None;
        }
        let wait = *self.backoff.get(failed_attempt.saturating_sub(1) as usize).or(self.backoff.last())?;
        let extra = wait.as_secs_f64() * Self::MAX_JITTER * jitter.clamp(0.0, 1.0);
        Some(wait.saturating_add(Duration::try_from_secs_f64(extra).unwrap_or_default()))
    }
}

pub(super) struct Surroundings<'a> {
    pub settings: &'a Settings,
    /// The Switch, if it is valid.
    pub declared: Option<&'a SwitchSpec>,
    pub clients: &'a Clients,
    pub previous: Option<&'a Config>,
}

pub(super) fn compile_all(
    resources: &Resources,
    around: &Surroundings,
    findings: &mut Findings,
) -> Vec<Arc<Route>> {
    let mut routes = Vec::with_capacity(resources.routes.len());
    for resource in findings.distinct(Kind::Route, &resources.routes) {
        let name = resource.name.as_str();
        let old = around.previous.and_then(|config| config.route(name));
        let valid = findings.validate(Kind::Route, resource, |spec| check(spec, around.declared, old));
        let is_invalid = valid.is_none();
        let fallback = || {
            let spec = old.map(|old| &old.spec).or(resources.last_valid_routes.get(name))?;
            // It still stands if one of its transports has gone since.
            Some((spec, check(spec, None, old).ok().filter(|_| is_name(name))?))
        };
        let Some((spec, when)) = valid.or_else(fallback) else { continue };
        if !is_invalid {
            for warning in warnings(spec, around.clients) {
                findings.warn(Kind::Route, name, warning);
            }
        }
        let unchanged = old.filter(|old| {
            old.is_invalid == is_invalid
                && old.spec == *spec
                && (old.ttl, old.queue_max) == inherited(spec, around.settings)
        });
        let compiled = || Arc::new(Route { is_invalid, ..Route::new(name, spec, when, around.settings) });
        routes.push(unchanged.cloned().unwrap_or_else(compiled));
    }
    warn_of_idle_wildcards(&routes, around.declared, findings);
    routes
}

/// Some transports fetch only the endpoints that a Route names in full.
fn warn_of_idle_wildcards(routes: &[Arc<Route>], switch: Option<&SwitchSpec>, findings: &mut Findings) {
    let needs_naming = |source: &Address| {
        let kind = switch.and_then(|switch| switch.transport(source.protocol())?.kind());
        kind.is_some_and(|kind| !kind.follows_wildcards())
    };
    let sources = routes.iter().flat_map(|route| {
        route.spec.sources.iter().enumerate().map(move |(index, source)| (route, index, &source.0))
    });
    let (wildcards, fetched): (Vec<_>, Vec<_>) = sources
        .filter(|(.., source)| needs_naming(source))
        .partition(|(.., source)| source.as_str().ends_with('*'));
    let matched: HashSet<_> = fetched.iter().flat_map(|(.., source)| stems(source.as_str())).collect();
    for (route, index, source) in wildcards {
        if !matched.contains(source.as_str().trim_end_matches('*')) {
            let why = "this transport fetches only endpoints that a Route names in full, and none of those is under";
            findings.warn(
                Kind::Route,
                &route.name,
                format!("{}: {why} {source:?}", Side::Source.place(index)),
            );
        }
    }
}

impl Side {
    fn place(self, index: usize) -> String {
        format!("spec.{}[{index}]", if self == Self::Source { "sources" } else { "destinations" })
    }
}

fn addresses(spec: &RouteSpec) -> impl Iterator<Item = (Side, usize, &Address)> {
    [(Side::Source, &spec.sources), (Side::Destination, &spec.destinations)].into_iter().flat_map(
        |(side, list)| list.iter().enumerate().map(move |(index, address)| (side, index, &address.0)),
    )
}

fn check(
    spec: &RouteSpec,
    declared: Option<&SwitchSpec>,
    previous: Option<&Arc<Route>>,
) -> Result<Option<Arc<Condition>>, Mistake> {
    for (place, list) in [("spec.sources", &spec.sources), ("spec.destinations", &spec.destinations)] {
        require(!list.is_empty(), place, "name at least one address")?;
        check_count(place, list.len(), MAX_ADDRESSES)?;
    }
    let is_edri = is_edri(spec);
    for (side, index, address) in addresses(spec) {
        check_address(address, side, is_edri, declared)
            .map_err(|why| Mistake::new(side.place(index), why))?;
    }
    if let Some(render) = spec.render {
        require(!is_edri, "spec.render", "EDRI events are not text: remove this block")?;
        let is_usable = render.max_chars == 0 || render.max_chars >= 16;
        require(is_usable, "spec.render.maxChars", "must be at least 16, or 0 for no limit")?;
    }
    check_limit("spec.queueMax", spec.queue_max)?;
    require(spec.retry.max_attempts > 0, "spec.retry.maxAttempts", "must be at least 1")?;
    require(!spec.retry.backoff.is_empty(), "spec.retry.backoff", "give at least one wait")?;
    let compile = |when| Condition::compile(when, previous.and_then(|old| old.when.as_ref()));
    spec.when.as_deref().map(compile).transpose().map_err(|why| Mistake::new("spec.when", why))
}

fn check_address(
    address: &Address,
    side: Side,
    is_edri: bool,
    declared: Option<&SwitchSpec>,
) -> Result<(), String> {
    let (protocol, endpoint) = (address.protocol(), address.endpoint());
    let wrong = |why: &str| Err(format!("{address:?}: {why}"));
    if endpoint.trim() != endpoint {
        return wrong("remove the space around the endpoint");
    }
    match (protocol, side) {
        (EDRI, _) if !is_name(endpoint) => return wrong("write edri:SECRET, naming one SwitchSecret"),
        (EDRI, _) => return Ok(()),
        _ if is_edri => {
            return wrong(
                "EDRI routers run what they receive, so a Route with an edri: address has no other kind",
            );
        }
        (SERVICE, Side::Source) => {
            return wrong("a Service can only be a destination; it publishes as app:NAME");
        }
        (_, Side::Source) => SourcePattern::check(address)?,
        (_, Side::Destination) if endpoint.contains('*') => {
            return wrong("only a source can have a wildcard");
        }
        (SERVICE, Side::Destination) => drop(ServiceAddress::parse(address)?),
        (_, Side::Destination) => {}
    }
    if !is_label(protocol) {
        return wrong("a protocol has only lower-case letters, digits and -");
    }
    let Some(switch) = declared.filter(|_| !BUILT_IN.contains(&protocol)) else { return Ok(()) };
    let Some(transport) = switch.transport(protocol) else {
        let known = BUILT_IN.into_iter().chain(switch.transports.iter().map(|spec| spec.name.as_str()));
        let known = known.collect::<Vec<_>>().join(", ");
        return wrong(&format!("add a transport {protocol} to the Switch, or use one of {known}"));
    };
    let checked =
        transport.kind().map_or(Ok(()), |kind| kind.check_endpoint(endpoint, side, switch.replicas));
    checked.or_else(|why| wrong(&why))
}

fn warnings(spec: &RouteSpec, clients: &Clients) -> Vec<String> {
    let unserved = addresses(spec).filter_map(|(side, index, address)| {
        let why = match address.protocol() {
            APP if !clients.serve(address) => format!("{NO_CLIENT} has {address:?} among its endpoints"),
            EDRI if clients.get(address.endpoint()).is_none() => {
                format!("there is {NO_CLIENT} {}", address.endpoint())
            }
            _ => return None,
        };
        Some(format!("{}: {why}", side.place(index)))
    });
    let is_circular =
        addresses(spec).all(|(_, _, address)| Some(address) == spec.sources.first().map(|a| &a.0));
    let circular = is_circular.then(|| "spec.destinations: a message never returns to its source".to_owned());
    unserved.chain(circular).collect()
}
