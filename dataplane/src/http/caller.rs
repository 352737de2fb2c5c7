//! Who is making a request, and as which address.

use std::net::IpAddr;

use axum::{
    extract::{FromRequestParts, Path},
    http::{HeaderMap, header, request::Parts, uri::Authority},
};
use turnout_wire::{Address, Code, Fault};
use utoipa::{
    IntoParams, PartialSchema,
    openapi::{
        Required,
        path::{Parameter, ParameterBuilder, ParameterIn},
    },
};

use super::{Peer, error::ApiError};
use crate::{
    access::Credential,
    switch::{Mode, Switch},
};

pub struct Caller(pub Credential);

/// A caller, and the address in the path, which it may act as.
pub struct ActingAs(pub Credential, pub Address);

impl IntoParams for ActingAs {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let address =
            ParameterBuilder::new().name("address").parameter_in(ParameterIn::Path).required(Required::True);
        let meaning = "One of the caller's own addresses, such as `app:shop`.";
        vec![address.description(Some(meaning)).schema(Some(String::schema())).build()]
    }
}

/// Browsers mark what a page sends to another origin. A page that rebinds its own name to loopback is
/// the same origin, but its `Host` gives it away.
fn is_from_web_page(headers: &HeaderMap) -> bool {
    let names_loopback = |host: Authority| {
        let address = host.host().trim_matches(['[', ']']).parse::<IpAddr>();
        host.host().eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
    };
    headers.contains_key(header::ORIGIN)
        || headers.contains_key("sec-fetch-site")
        || headers
            .get(header::HOST)
            .is_some_and(|host| !Authority::try_from(host.as_bytes()).is_ok_and(names_loopback))
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

impl FromRequestParts<Switch> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, switch: &Switch) -> Result<Self, ApiError> {
        let peer = request.extensions.get::<Peer>().expect("the listener names the peer");
        let from = peer.address.ip().to_canonical();
        if !peer.uses_tls && !from.is_loopback() {
            return Err(Fault::new(Code::Forbidden, "TLS is required off loopback: use https").into());
        }
        if switch.mode == Mode::Development && is_from_web_page(&request.headers) {
            let cause =
                "without credentials, requests from web pages or for hosts other than localhost are refused";
            return Err(Fault::new(Code::Forbidden, cause).into());
        }
        let credential = switch.credential_for_token(bearer_token(&request.headers))?;
        switch.key_use.touch(&credential.key, from);
        Ok(Self(credential))
    }
}

impl FromRequestParts<Switch> for ActingAs {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, switch: &Switch) -> Result<Self, ApiError> {
        let Caller(credential) = Caller::from_request_parts(request, switch).await?;
        let address = Path::<String>::from_request_parts(request, switch).await?.0.parse()?;
        credential.check(&address)?;
        Ok(Self(credential, address))
    }
}
