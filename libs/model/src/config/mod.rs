//! Resources compiled into what the data plane looks up. One invalid resource never stops the others.

mod client;
mod medium;
mod policy;
mod problem;
mod route;
mod settings;
mod store;
mod table;
mod transport;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use client::Client;
use client::Clients;
pub(crate) use medium::Medium;
use policy::Policies;
pub(crate) use policy::Policy;
use problem::Findings;
pub use problem::Problem;
pub use route::{EDRI_ROUTE, Retry, Route};
pub use settings::{LARGEST_MESSAGE, Settings};
pub use store::{JetStream, NatsLogin};
use table::Table;
pub use transport::Transport;
use turnout_wire::Address;

use crate::{Key, Kind, Resources, RouteSpec, SwitchSpec, Target, edri_secret, is_edri_notices};

#[derive(Debug)]
pub struct Config {
    /// The Switch's.
    pub name: String,
    pub settings: Settings,
    /// The last valid spec of the Switch.
    switch: SwitchSpec,
    transports: Vec<Transport>,
    clients: Clients,
    policies: Policies,
    table: Table,
    blocked_services: BTreeSet<String>,
    findings: Findings,
}

/// Never fails: what is wrong is in [`Config::problems`]. `previous` supplies what has not changed, and
/// what an invalid resource falls back on.
pub fn compile(resources: &Resources, previous: Option<&Config>) -> Config {
    let mut findings = Findings::default();
    let valid_switch = findings.validate(Kind::Switch, &resources.switch, settings::check);
    let (switch, settings, transports) = match (valid_switch, previous) {
        (Some((spec, ())), _) => {
            let transports = transport::resolve_all(spec, resources, &mut findings);
            (spec.clone(), Settings::resolve(spec, resources, &mut findings), transports)
        }
        (None, Some(old)) => (old.switch.clone(), old.settings.clone(), old.transports.clone()),
        (None, None) => (SwitchSpec::default(), Settings::default(), Vec::new()),
    };
    let clients = Clients::compile(resources, previous.map(|old| &old.clients), &mut findings);

    // While the Switch is invalid its transports are unknown, and nothing else is blamed for naming one.
    let declared = valid_switch.map(|(spec, ())| spec);
    let policies = Policies::compile(resources, declared, previous.map(|old| &old.policies), &mut findings);
    let surroundings = route::Surroundings { settings: &settings, declared, clients: &clients, previous };
    let routes = route::compile_all(resources, &surroundings, &mut findings);
    let table = Table::new(routes, &settings, &switch, &policies);
    Config {
        name: resources.switch.name.clone(),
        settings,
        switch,
        transports,
        clients,
        policies,
        table,
        blocked_services: resources.blocked_services.clone(),
        findings,
    }
}

impl Default for Config {
    fn default() -> Self {
        compile(&Resources::default(), None)
    }
}

impl Config {
    /// The invalid resources, each with what is wrong.
    pub fn problems(&self) -> &[Problem] {
        &self.findings.problems
    }

    /// What is valid, but cannot work yet or is probably not what was meant.
    pub fn warnings(&self) -> &[Problem] {
        &self.findings.warnings
    }

    /// The specs that the invalid Routes keep queueing under, for [`Resources::last_valid_routes`].
    pub fn last_valid_routes(&self) -> BTreeMap<String, RouteSpec> {
        let held = self.routes().filter(|route| route.is_invalid);
        held.map(|route| (route.name.to_string(), route.spec.clone())).collect()
    }

    /// In the order of the resources, without the built-in [`EDRI_ROUTE`].
    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.table.routes()
    }

    pub fn route(&self, name: &str) -> Option<&Arc<Route>> {
        self.table.row(name).map(|row| &row.route)
    }

    /// A target for each of the Route's destinations.
    pub fn route_targets(&self, name: &str) -> &[Arc<Target>] {
        self.table.row(name).map_or(&[], |row| &row.targets)
    }

    /// Where a message from `source` goes, by Route and then by destination. Never for an EDRI router.
    pub fn targets(&self, source: &Address) -> Vec<Arc<Target>> {
        let targets = self.table.rows_from(source).flat_map(|row| &row.targets);
        targets.filter(|target| target.destination != *source).cloned().collect()
    }

    /// The way from one EDRI router to another's mailbox, both written `edri:SECRET/ROUTER`. A
    /// router's notices go to those who may send it events, so against the direction of a Route.
    pub fn mailbox_target(&self, source: &Address, mailbox: &Address) -> Option<Arc<Target>> {
        let (from, to) = (edri_secret(source)?, edri_secret(mailbox)?);
        let target = if is_edri_notices(source) {
            self.table.between(to, from).and(self.route_targets(route::EDRI_NOTICES_ROUTE).first())
        } else {
            self.table.between(from, to)
        };
        Some(at_mailbox(target?, mailbox))
    }

    /// Whether events may travel from the routers of one SwitchSecret to those of another.
    pub fn edri_reaches(&self, from: &str, to: &str) -> bool {
        self.table.between(from, to).is_some()
    }

    /// The target of a stored delivery, unless its Route is gone or no longer has that destination.
    pub fn target(&self, route: &str, destination: &Address, copy: u8) -> Option<Arc<Target>> {
        let mut targets = self.route_targets(route).iter();
        match edri_secret(destination) {
            Some(secret) => targets
                .find(|target| {
                    route.starts_with(EDRI_ROUTE) || edri_secret(&target.destination) == Some(secret)
                })
                .map(|target| at_mailbox(target, destination)),
            None => targets.find(|target| target.destination == *destination && target.copy == copy).cloned(),
        }
    }

    /// Whether nothing may be posted to this `service:` destination, so that its deliveries wait.
    pub fn is_blocked(&self, service: &Address) -> bool {
        self.blocked_services.contains(&service.to_string())
    }

    pub fn client_by_token(&self, token: &str) -> Option<(&Arc<Client>, &Key)> {
        self.clients.by_token(token)
    }

    /// The valid SwitchSecrets, by name. One whose Secret is missing has no keys.
    pub fn clients(&self) -> impl Iterator<Item = &Arc<Client>> {
        self.clients.iter()
    }

    pub fn client(&self, name: &str) -> Option<&Arc<Client>> {
        self.clients.get(name)
    }

    pub fn transports(&self) -> impl Iterator<Item = &Transport> {
        self.transports.iter()
    }

    pub fn transport(&self, protocol: &str) -> Option<&Transport> {
        self.transports.iter().find(|transport| transport.name == protocol)
    }
}

fn at_mailbox(target: &Target, mailbox: &Address) -> Arc<Target> {
    Arc::new(Target { destination: mailbox.clone(), ..target.clone() })
}
