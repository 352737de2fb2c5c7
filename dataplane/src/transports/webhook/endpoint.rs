//! Where a destination's requests go, and with which Secret.

use std::{collections::BTreeMap, time::Duration};

use turnout_model::{Config, HttpSpec, Secret, ServiceAddress, Transport};
use turnout_wire::Address;

/// What the NAME in `service:NAME:PORT` stands for.
pub enum ServiceNames {
    /// `NAME.DOMAIN.`, which is absolute, so that no search domain can lead out of the namespace.
    Under(String),
    /// Outside a cluster it is a host name, as in a Compose file.
    Hosts,
    /// In a pod that was not told its domain, it stands for nothing.
    Unknown,
}

/// An endpoint as the config has it. `place` says why it cannot be used, if it cannot.
#[derive(Clone, PartialEq)]
pub struct Endpoint {
    pub place: Result<Place, String>,
    pub timeout: Duration,
    pub concurrency: u32,
}

#[derive(Clone, PartialEq)]
pub struct Place {
    pub url: String,
    /// If it is not the URL's.
    pub host_header: Option<String>,
    pub secret: Secret,
}

pub fn of_transport(transport: &Transport, http: &HttpSpec) -> BTreeMap<Address, Endpoint> {
    let endpoints = http.endpoints.iter().filter_map(|(name, spec)| {
        let secret = spec.secret(&transport.secrets).map_err(|error| error.to_string());
        let place = secret.map(|secret| Place { url: spec.url.clone(), host_header: None, secret });
        // No Route can name an endpoint that is not an address.
        let destination = Address::new(&transport.name, name).ok()?;
        Some((destination, Endpoint { place, timeout: spec.timeout.0, concurrency: spec.concurrency }))
    });
    endpoints.collect()
}

pub fn of_services(config: &Config, names: &ServiceNames) -> BTreeMap<Address, Endpoint> {
    let spec = &config.settings.service_delivery;
    let secret = config.settings.service_secret.clone().map_err(|error| error.to_string());
    let destinations = config.routes().flat_map(|route| &route.spec.destinations);
    let services = destinations.filter(|address| address.protocol() == turnout_model::SERVICE);
    let endpoints = services.filter(|address| !config.is_blocked(&address.0)).filter_map(|address| {
        let service = ServiceAddress::parse(address).ok()?;
        let place = secret.clone().and_then(|secret| place_of(service, names, secret));
        Some((address.0.clone(), Endpoint { place, timeout: spec.timeout.0, concurrency: spec.concurrency }))
    });
    endpoints.collect()
}

fn place_of(service: ServiceAddress, names: &ServiceNames, secret: Secret) -> Result<Place, String> {
    let ServiceAddress { name, port, path } = service;
    let (url, host_header) = match names {
        ServiceNames::Hosts => (format!("http://{name}:{port}{path}"), None),
        ServiceNames::Under(domain) => {
            let host = format!("{name}.{}", domain.trim_end_matches('.'));
            // Servers and meshes that go by the Host header do not expect the final dot.
            (format!("http://{host}.:{port}{path}"), Some(format!("{host}:{port}")))
        }
        ServiceNames::Unknown => return Err("TURNOUT_SERVICE_DOMAIN is not set in this pod".to_owned()),
    };
    Ok(Place { url, host_header, secret })
}

#[cfg(test)]
mod tests {
    use reqwest::Url;

    use super::*;

    fn place(address: &str, names: &ServiceNames) -> Result<Place, String> {
        place_of(ServiceAddress::parse(&address.parse().unwrap()).unwrap(), names, Secret::default())
    }

    #[test]
    fn in_a_pod_a_service_is_an_absolute_name_in_the_namespace_whatever_its_path() {
        let names = ServiceNames::Under("shop.svc.cluster.local".to_owned());
        for path in ["", "/events?a=b", "//other.example/", "/@other.example", "/../x"] {
            let Ok(place) = place(&format!("service:audit:8080{path}"), &names) else { panic!("{path}") };
            let url = Url::parse(&place.url).unwrap();
            assert_eq!((url.host_str(), url.port()), (Some("audit.shop.svc.cluster.local."), Some(8080)));
            assert_eq!(place.host_header.unwrap(), "audit.shop.svc.cluster.local:8080");
        }
    }

    #[test]
    fn a_pod_that_does_not_know_its_domain_posts_nowhere() {
        assert!(place("service:audit:8080", &ServiceNames::Unknown).is_err());
    }

    #[test]
    fn a_blocked_service_has_no_endpoint_and_the_route_s_others_do() {
        let spec = serde_json::json!({"sources": ["app:a"], "destinations": ["service:gone:80/", "service:here:80/"]});
        let resources = turnout_model::Resources {
            routes: vec![turnout_model::Resource::from_json("both", 1, spec)],
            blocked_services: ["service:gone:80/".to_owned()].into(),
            ..Default::default()
        };
        let endpoints = of_services(&turnout_model::compile(&resources, None), &ServiceNames::Hosts);
        assert_eq!(endpoints.keys().map(Address::to_string).collect::<Vec<_>>(), ["service:here:80/"]);
    }
}
