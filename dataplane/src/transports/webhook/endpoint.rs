//! Where a destination's requests go, and with which credentials.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use reqwest::{
    Client, Url,
    header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue},
    redirect,
};
use tokio::{net::TcpStream, time::timeout};
use turnout_model::{Config, SecretData, ServiceAddress, Transport};
use turnout_wire::Address;

use super::{request::Signer, response::Redactor};
use crate::transports::trust;

const SIGNING_KEY: &str = "signingKey";
const AUTHORIZATION_ENTRY: &str = "authorization";
const LONGEST_CONNECT: Duration = Duration::from_secs(10);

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
    place: Result<Place, String>,
    timeout: Duration,
    concurrency: u32,
}

#[derive(Clone, PartialEq)]
struct Place {
    url: String,
    /// If it is not the URL's.
    host_header: Option<String>,
    secret: Option<SecretData>,
}

pub fn of_transport(transport: &Transport) -> BTreeMap<Address, Endpoint> {
    let endpoints = transport.spec.http.iter().flat_map(|http| &http.endpoints);
    let endpoints = endpoints.filter_map(|(name, spec)| {
        let secret = spec.secret_name.as_ref().and_then(|name| transport.secrets.get(name)).cloned();
        let place = Ok(Place { url: spec.url.clone(), host_header: None, secret });
        // No Route can name an endpoint that is not an address.
        let destination = Address::new(&transport.name, name).ok()?;
        Some((destination, Endpoint { place, timeout: spec.timeout.0, concurrency: spec.concurrency }))
    });
    endpoints.collect()
}

pub fn of_services(config: &Config, names: &ServiceNames) -> BTreeMap<Address, Endpoint> {
    let spec = &config.settings.service_delivery;
    // A Service gets the signature, and nothing else that the Secret may hold.
    let secret = spec.secret_name.as_ref().map(|name| {
        let key =
            config.settings.service_secret.as_ref().and_then(|secret| secret.get_key_value(SIGNING_KEY));
        key.map(|(entry, key)| SecretData::from([(entry.clone(), key.clone())]))
            .ok_or_else(|| format!("there is no Secret {name} with a {SIGNING_KEY}"))
    });
    let destinations = config.routes().flat_map(|route| &route.spec.destinations);
    let services = destinations.filter(|address| address.protocol() == turnout_model::SERVICE);
    let endpoints = services.filter(|address| !config.is_blocked(&address.0)).filter_map(|address| {
        let service = ServiceAddress::parse(address).ok()?;
        let place = secret.clone().transpose().and_then(|secret| place_of(service, names, secret));
        Some((address.0.clone(), Endpoint { place, timeout: spec.timeout.0, concurrency: spec.concurrency }))
    });
    endpoints.collect()
}

fn place_of(
    service: ServiceAddress,
    names: &ServiceNames,
    secret: Option<SecretData>,
) -> Result<Place, String> {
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

/// An endpoint that is ready for requests, with its own pool of connections.
pub struct Poster {
    pub client: Client,
    pub url: Url,
    pub signer: Signer,
    pub redactor: Redactor,
    pub timeout: Duration,
    pub concurrency: u32,
}

impl Poster {
    pub fn new(endpoint: Endpoint) -> anyhow::Result<Self> {
        let Endpoint { place, timeout, concurrency } = endpoint;
        let Place { url, host_header, secret } = place.map_err(anyhow::Error::msg)?;
        let (url, secret) = (Url::parse(&url).context("its URL is invalid")?, secret.as_ref());
        trust::require_any(secret, &[&[SIGNING_KEY, AUTHORIZATION_ENTRY][..], &trust::ENTRIES].concat())?;
        let (keys, authorization) =
            (trust::text(secret, SIGNING_KEY)?, trust::text(secret, AUTHORIZATION_ENTRY)?);

        let mut headers = HeaderMap::new();
        if let Some(host) = host_header {
            headers.insert(HOST, host.try_into().context("the service domain is not a host name")?);
        }
        if let Some(authorization) = authorization {
            let mut value = HeaderValue::from_str(authorization)
                .context("authorization in the Secret is not one line of text")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let tls =
            if url.scheme() == "https" { trust::client_config(secret) } else { trust::trusting_nobody() };
        let client = Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .tls_backend_preconfigured(tls?)
            .user_agent(concat!("turnout/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .timeout(timeout)
            // Shorter than the whole, so that a host that never answers is absent and not failing.
            .connect_timeout((timeout / 2).min(LONGEST_CONNECT))
            .pool_max_idle_per_host(concurrency as usize);
        Ok(Self {
            client: client.build()?,
            signer: keys.map(Signer::new).transpose()?.unwrap_or_default(),
            redactor: Redactor::new(&url, keys.into_iter().chain(authorization)),
            url,
            timeout,
            concurrency,
        })
    }

    /// Whether anything takes connections there.
    pub async fn listens(&self) -> bool {
        let (host, port) = (self.url.host_str().unwrap_or_default(), self.url.port_or_known_default());
        let connecting = TcpStream::connect((host.trim_matches(['[', ']']), port.unwrap_or_default()));
        matches!(timeout(LONGEST_CONNECT, connecting).await, Ok(Ok(_)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(address: &str, names: &ServiceNames) -> Result<Place, String> {
        place_of(ServiceAddress::parse(&address.parse().unwrap()).unwrap(), names, None)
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
