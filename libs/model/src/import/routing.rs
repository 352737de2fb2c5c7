//! Routes and policies.

use turnout_wire::Address;

use super::{Importer, names::Names, source};
use crate::{
    AddressSpec, ByteSize, DEFAULT_SWITCH, PolicyMatch, PolicyRules, PolicySpec, RenderSpec, Resource,
    RouteSpec, resources::Mistake,
};

const MAX_NAME: usize = 63;

/// A mode that we do not know might be stricter than `sealed`.
fn is_readable(mode: Option<&String>) -> bool {
    mode.is_none_or(|mode| mode == "gateway")
}

impl Importer<'_> {
    pub(super) fn routes(&mut self) -> Result<Vec<Resource<RouteSpec>>, Mistake> {
        let config = self.config;
        let mut names = Names::new(config.routes.iter().map(|route| &route.name), &[], MAX_NAME);
        let mut routes = Vec::new();
        for (index, route) in config.routes.iter().enumerate() {
            let place = format!("routes[{index}]");
            if let Some(spec) = self.route(&place, route)? {
                let name = names.give(&route.name);
                self.note_renaming(format!("{place}.name"), &route.name, &name);
                routes.push(Resource::new(name, spec));
            }
        }
        Ok(routes)
    }

    fn route(&mut self, place: &str, route: &source::Route) -> Result<Option<RouteSpec>, Mistake> {
        let name = &route.name;
        let floor = self.config.privacy.as_ref().and_then(|privacy| privacy.minimum_security.as_ref());
        if !is_readable(route.security_mode.as_ref()) || !is_readable(floor) {
            self.note(
                place,
                format!("{name:?} is left out: it must be sealed, and a switch can read its messages"),
            );
            return Ok(None);
        }
        let sources = self.addresses(&format!("{place}.sources"), &route.sources)?;
        let destinations = self.addresses(&format!("{place}.destinations"), &route.destinations)?;
        if sources.is_empty() || destinations.is_empty() {
            self.note(place, format!("{name:?} is left out: it has no source, or no destination"));
            return Ok(None);
        }
        if route.allow_gateway_decryption.is_some() {
            self.note(format!("{place}.allow_gateway_decryption"), "left out: Turnout has no sealed routing");
        }
        if route.identity_mode.as_ref().is_some_and(|mode| mode != "pseudonymous") {
            self.note(format!("{place}.identity_mode"), "left out: senders are shown by their aliases");
        }
        let render = Some(RenderSpec { tag: route.render.tag, max_chars: route.render.max_chars });
        Ok(Some(RouteSpec { render, ..RouteSpec::new(sources, destinations) }))
    }

    fn addresses(&mut self, place: &str, originals: &[AddressSpec]) -> Result<Vec<AddressSpec>, Mistake> {
        let mut addresses = Vec::new();
        for (index, AddressSpec(original)) in originals.iter().enumerate() {
            let place = format!("{place}[{index}]");
            let (plugin, endpoint) = (original.protocol(), original.endpoint());
            match self.protocols.get(plugin).filter(|_| self.is_enabled(plugin)) {
                _ if plugin == "fed" => {
                    self.note(place, format!("{original:?} is left out: use a link transport"))
                }
                None => return Err(Mistake::new(place, format!("{plugin:?} is not an enabled plugin"))),
                Some(_) if endpoint.contains('*') => {
                    self.note(place, format!("{original:?} is left out: its * would be read as a wildcard"));
                }
                Some(protocol) => {
                    let address =
                        Address::new(protocol, endpoint).map_err(|error| Mistake::new(place, error))?;
                    addresses.push(AddressSpec(address));
                }
            }
        }
        Ok(addresses)
    }

    pub(super) fn policies(&mut self) -> Vec<Resource<PolicySpec>> {
        let config = self.config;
        let mut names = Names::new(config.policies.iter().map(|policy| &policy.name), &[], MAX_NAME);
        let policies = config.policies.iter().enumerate().map(|(index, policy)| {
            let name = names.give(&policy.name);
            self.note_renaming(format!("policies[{index}].name"), &policy.name, &name);
            Resource::new(name, self.policy(policy))
        });
        policies.collect()
    }

    fn policy(&self, source::Policy { selector, rules, .. }: &source::Policy) -> PolicySpec {
        let protocols =
            selector.destination_protocol.iter().map(|name| self.protocols[name.as_str()].clone());
        PolicySpec {
            switch: DEFAULT_SWITCH.to_owned(),
            selector: PolicyMatch { destination_protocol: protocols.collect(), ..PolicyMatch::default() },
            rules: PolicyRules {
                deny: rules.deny,
                drop_kinds: rules.drop_kinds.clone(),
                max_payload: rules.max_payload.map(ByteSize),
                attachments: rules.attachments.unwrap_or_default(),
                max_attachment_bytes: rules.max_attachment_bytes.map(ByteSize),
                ttl: None,
            },
        }
    }
}
