//! The admin API, on a Unix socket in the data directory. The socket's mode is its only access control.
//!
//! Paths that RelayFabric has keep its shapes, with fields added. The commands in `cli::admin` read
//! the same types back.

pub mod bulk;
pub mod events;
pub mod explain;
pub mod filter;
pub mod letters;
mod openapi;
pub mod overview;
pub mod queue;
pub mod socket;

use std::{path::Path, sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    extract::{FromRequestParts, Query},
    http::request::Parts,
    routing::get,
};
use serde::de::DeserializeOwned;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    edri::Hub,
    http::error::{ApiError, with_json_fallbacks},
    listen, status,
    switch::Switch,
};

/// A reader that has stopped reading, such as a pager, does not hold up the drain for longer.
const LAST_WORDS: Duration = Duration::from_secs(2);

fn routes() -> OpenApiRouter<Switch> {
    OpenApiRouter::new()
        .routes(routes!(overview::status))
        .routes(routes!(overview::routes))
        .routes(routes!(overview::plugins))
        .routes(routes!(overview::limits))
        .routes(routes!(queue::queue))
        .routes(routes!(queue::destinations))
        .routes(routes!(queue::trace))
        .routes(routes!(letters::list))
        .routes(routes!(letters::show))
        .routes(routes!(bulk::count))
        .routes(routes!(bulk::replay))
        .routes(routes!(bulk::purge))
        .routes(routes!(explain::explain))
        .routes(routes!(explain::graph))
        .routes(routes!(events::events))
        .routes(routes!(status::scrape))
}

pub async fn start(switch: &Switch, data_dir: &Path, routers: Option<Arc<Hub>>) -> anyhow::Result<()> {
    let node = overview::Node::load(&switch.stores.local).await?;
    let document = get(async || Json(openapi::document()));
    let router = with_json_fallbacks(routes().route("/v1/openapi.json", document).into())
        .layer(Extension(node))
        .layer(Extension(routers))
        .with_state(switch.clone());
    let (listener, file) = socket::bind(data_dir)?;
    listen::accept(switch, "admin", listener, move |switch, stream, _| {
        let serving = listen::serve_http(switch.clone(), stream, (), router.clone());
        async move {
            tokio::select! {
                () = serving => {}
                () = async { switch.stopping.cancelled().await; tokio::time::sleep(LAST_WORDS).await } => {}
            }
        }
    });
    let stopping = switch.stopping.clone();
    switch.spawn(async move {
        stopping.cancelled().await;
        drop(file);
    });
    Ok(())
}

/// A query string, refused in JSON like any other bad request.
struct Params<T>(T);

impl<T: DeserializeOwned> FromRequestParts<Switch> for Params<T> {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, _: &Switch) -> Result<Self, ApiError> {
        Ok(Self(Query::try_from_uri(&request.uri)?.0))
    }
}
