//! The HTTP client of one endpoint.

use std::time::Duration;

use anyhow::Context;
use reqwest::{
    Client, Url,
    header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue},
    redirect,
};
use tokio::{net::TcpStream, time::timeout};
use turnout_model::WebhookCredentials;

use super::{
    endpoint::{Endpoint, Place},
    request::Signer,
    response::Redactor,
};
use crate::transports::trust;

const LONGEST_CONNECT: Duration = Duration::from_secs(10);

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
        let url = Url::parse(&url).context("its URL is invalid")?;
        let WebhookCredentials { signing_keys, signing_text, authorization, trust } =
            WebhookCredentials::read(&secret, url.scheme() == "https")?;

        let mut headers = HeaderMap::new();
        if let Some(host) = host_header {
            headers.insert(HOST, host.try_into().context("the service domain is not a host name")?);
        }
        if let Some(authorization) = authorization {
            let mut value = HeaderValue::from_str(authorization)?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let client = Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .tls_backend_preconfigured(trust::client_config(trust.unwrap_or_else(trust::nobody))?)
            .user_agent(concat!("turnout/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .timeout(timeout)
            // Shorter than the whole, so that a host that never answers is absent and not failing.
            .connect_timeout((timeout / 2).min(LONGEST_CONNECT))
            .pool_max_idle_per_host(concurrency as usize);
        Ok(Self {
            client: client.build()?,
            signer: Signer::new(&signing_keys),
            redactor: Redactor::new(&url, signing_text.into_iter().chain(authorization)),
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
