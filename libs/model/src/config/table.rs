//! The routing table. A look-up costs the same however many Routes there are.

use std::{collections::HashMap, sync::Arc};

use turnout_wire::Address;

use super::{EDRI_ROUTE, Medium, Policy, Route, Settings, policy::Policies, route::EDRI_NOTICES_ROUTE};
use crate::{SourcePattern, SwitchSpec, Target, address::stems};

#[derive(Debug)]
pub(super) struct Row {
    pub route: Arc<Route>,
    pub targets: Vec<Arc<Target>>,
}

impl Row {
    fn without_policies(mut self) -> Self {
        for target in self.targets.iter_mut().map(Arc::make_mut) {
            (target.general_policies, target.route_policies, target.hold) = Default::default();
        }
        self
    }
}

/// Positions in `rows`, ascending.
type Index = HashMap<String, Vec<usize>>;

#[derive(Debug)]
pub(super) struct Table {
    rows: Vec<Row>,
    among_routers: Row,
    notices: Row,
    by_name: HashMap<String, usize>,
    by_source: Index,
    by_stem: Index,
    by_edri_secret: Index,
}

impl Table {
    pub fn new(
        routes: Vec<Arc<Route>>,
        settings: &Settings,
        switch: &SwitchSpec,
        policies: &Policies,
    ) -> Self {
        let mut builder = RowBuilder { switch, policies, general: HashMap::new() };
        let mut table = Self {
            rows: Vec::with_capacity(routes.len()),
            among_routers: builder.row(Route::among_routers(EDRI_ROUTE, settings)),
            notices: builder.row(Route::among_routers(EDRI_NOTICES_ROUTE, settings)).without_policies(),
            by_name: HashMap::with_capacity(routes.len()),
            by_source: Index::new(),
            by_stem: Index::new(),
            by_edri_secret: Index::new(),
        };
        for (position, route) in routes.into_iter().enumerate() {
            let is_edri = route.is_edri();
            for source in &route.spec.sources {
                let (index, key) = match SourcePattern::of(source) {
                    _ if is_edri => (&mut table.by_edri_secret, source.endpoint()),
                    SourcePattern::Exact(exact) => (&mut table.by_source, exact),
                    SourcePattern::Prefix(stem) => (&mut table.by_stem, stem),
                };
                index.entry(key.to_owned()).or_default().push(position);
            }
            table.by_name.insert(route.name.to_string(), position);
            table.rows.push(builder.row(route));
        }
        table
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.rows.iter().map(|row| &row.route)
    }

    pub fn row(&self, name: &str) -> Option<&Row> {
        match name {
            EDRI_ROUTE => Some(&self.among_routers),
            EDRI_NOTICES_ROUTE => Some(&self.notices),
            _ => self.rows.get(*self.by_name.get(name)?),
        }
    }

    /// Each once, however many of its sources match.
    pub fn rows_from(&self, source: &Address) -> impl Iterator<Item = &Row> {
        let wildcards = stems(source.as_str()).filter_map(|stem| self.by_stem.get(stem));
        let lists = self.by_source.get(source.as_str()).into_iter().chain(wildcards);
        let mut positions: Vec<_> = lists.flatten().copied().collect();
        positions.sort_unstable();
        positions.dedup();
        positions.into_iter().filter_map(|position| self.rows.get(position))
    }

    /// From the EDRI routers of one SwitchSecret to those of another, or of the same.
    pub fn between(&self, from: &str, to: &str) -> Option<&Arc<Target>> {
        if from == to {
            return self.among_routers.targets.first();
        }
        let rows = self.by_edri_secret.get(from)?.iter().filter_map(|position| self.rows.get(*position));
        rows.flat_map(|row| &row.targets).find(|target| target.destination.endpoint() == to)
    }
}

struct RowBuilder<'a> {
    switch: &'a SwitchSpec,
    policies: &'a Policies,
    /// By destination protocol, so that Routes and Policies do not multiply.
    general: HashMap<String, GeneralPolicies>,
}

struct GeneralPolicies {
    all: Arc<[Arc<Policy>]>,
    invalid: Vec<Arc<Policy>>,
}

impl RowBuilder<'_> {
    fn row(&mut self, route: Arc<Route>) -> Row {
        let mut repeats: HashMap<&Address, u8> = HashMap::new();
        let targets = route.spec.destinations.iter().map(|destination| {
            let copy =
                repeats.entry(destination).and_modify(|copy| *copy = copy.saturating_add(1)).or_default();
            Arc::new(self.target(&route, destination, *copy))
        });
        Row { targets: targets.collect(), route }
    }

    fn target(&mut self, route: &Arc<Route>, destination: &Address, copy: u8) -> Target {
        let protocol = destination.protocol();
        let general = self.general.entry(protocol.to_owned()).or_insert_with(|| {
            let all = self.policies.general(protocol);
            GeneralPolicies {
                invalid: all.iter().filter(|policy| policy.is_invalid).cloned().collect(),
                all: all.into(),
            }
        });
        let route_policies = self.policies.of_route(&route.name, protocol);
        let invalid_policy = general.invalid.iter().chain(&route_policies).find(|policy| {
            policy.is_invalid && route.spec.sources.iter().any(|source| policy.selects_source(source))
        });
        let hold = if route.is_invalid {
            Some(format!("Route {} is invalid, and queues under its last valid spec", route.name))
        } else {
            invalid_policy.map(|policy| format!("Policy {} is invalid, and could match", policy.name))
        };
        Target {
            route: route.clone(),
            destination: destination.clone(),
            copy,
            hold,
            medium: Medium::to(destination, self.switch),
            general_policies: general.all.clone(),
            route_policies,
        }
    }
}
