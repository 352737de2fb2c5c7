//! Looks up the Services that a Switch sends to.

use std::collections::BTreeSet;

use serde_json::Value;
use turnout_model::{Resources, SwitchSpec};

use super::{Worker, report::Report};
use crate::{
    kubernetes::{ApiError, Kind},
    plan::egress::{self, Services},
    status::Fault,
};

impl Worker {
    /// Returns the egress rules, and blocks each `service:` destination that is anything but a real Service.
    pub(super) async fn resolve_traffic(
        &self,
        spec: &SwitchSpec,
        resources: &mut Resources,
        report: &mut Report,
    ) -> Result<Vec<Value>, ApiError> {
        let (namespace, domain) = (&self.switch.namespace, &self.context.settings.cluster_domain);
        let services = self.read_services(spec, resources).await?;
        let mut rules: Vec<_> = spec
            .connections()
            .flat_map(|dialling| egress::dialling_rules(dialling, namespace, domain, &services))
            .collect();

        for route in &resources.routes {
            let Ok(spec) = &route.spec else { continue };
            for (address, id, port) in egress::route_services(namespace, spec) {
                match egress::service_rule(&id, port, &services) {
                    Ok(rule) => rules.extend(rule),
                    Err(cause) => {
                        let message = format!("{cause}. Until then the deliveries to {address} wait");
                        let findings = report.on(&Kind::Route.id(namespace, &route.name));
                        findings.warnings.push(Fault::new("BadService", message));
                        resources.blocked_services.insert(address);
                    }
                }
            }
        }
        Ok(rules)
    }

    async fn read_services(&self, spec: &SwitchSpec, resources: &Resources) -> Result<Services, ApiError> {
        let (namespace, settings) = (&self.switch.namespace, &self.context.settings);
        let routes = resources.routes.iter().filter_map(|route| route.spec.as_ref().ok());
        let of_routes =
            routes.flat_map(|route| egress::route_services(namespace, route)).map(|(_, id, _)| id);
        let far_ends = spec.connections().flat_map(|dialling| dialling.far_ends).flatten();
        let of_transports = far_ends
            .filter_map(|end| egress::service_at(&end, namespace, &settings.cluster_domain))
            .map(|(id, _)| id);
        let named: BTreeSet<_> = of_routes.chain(of_transports).collect();

        let mut services = Services::new();
        for id in named {
            if settings.namespaces.is_empty() || settings.namespaces.contains(&id.namespace) {
                match self.objects.get(&id).await {
                    // A deleted namespace takes the operator's Role with it.
                    Err(ApiError { code: Some(403), .. }) if id.namespace != *namespace => {}
                    found => services.extend(found?.map(|service| (id, service))),
                }
            }
        }
        Ok(services)
    }
}
