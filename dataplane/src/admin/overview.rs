//! The switch as a whole, and its config.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use axum::{Extension, Json, extract, response::IntoResponse};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use turnout_model::{Problem, Tag};
use turnout_wire::{Address, Fault, Priority};
use utoipa::ToSchema;

use crate::{
    edri::Hub,
    engine::{Engine, State},
    http::error::ApiResult,
    manifests,
    switch::{Mode, Switch},
    transports::plugin::PluginReport,
};

const NODE_ID: &str = "admin/node-id";

#[derive(Clone)]
pub struct Node {
    id: String,
    started_at: Timestamp,
}

impl Node {
    pub async fn load(engine: &Engine) -> Result<Self, Fault> {
        let id = match engine.state_under(NODE_ID.to_owned()).await?.pop() {
            Some((_, id)) => id,
            None => {
                let id = rand::random::<[u8; 16]>().to_vec();
                engine.set_state(NODE_ID.to_owned(), Some(id.clone())).await?;
                id
            }
        };
        Ok(Self { id: hex::encode(id), started_at: Timestamp::now() })
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Status {
    /// The Switch's name.
    pub node: String,
    /// Random, and kept with the queue.
    pub node_id: String,
    /// Always false: there is no public mode.
    pub public: bool,
    /// Whether each plugin is connected.
    pub plugins: BTreeMap<String, bool>,
    /// Deliveries by state. `delivered` counts since the start.
    pub queue: BTreeMap<State, u64>,
    pub version: String,
    pub started_at: Timestamp,
    /// No credentials are asked for.
    pub development: bool,
    /// Why the switch should get no traffic now, if it should not.
    pub unready: Option<String>,
    pub routes: usize,
    pub receivers: usize,
    /// Those that are connected.
    pub edri_routers: u64,
    pub store: StoreSpace,
    /// The resources that are invalid, and why the latest change to the files was not applied.
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct StoreSpace {
    pub size_bytes: u64,
    pub free_bytes: u64,
    pub capacity_bytes: u64,
}

/// The switch at a glance
#[utoipa::path(get, path = "/v1/status", responses((status = 200, body = Status, description = "OK")))]
pub async fn status(
    extract::State(switch): extract::State<Switch>,
    Extension(node): Extension<Node>,
    Extension(routers): Extension<Option<Arc<Hub>>>,
) -> ApiResult<Json<Status>> {
    let (snapshot, config) = (switch.engine.snapshot().await?, switch.config());
    let (space, development) = (snapshot.space, switch.mode == Mode::Development);
    let refused = switch.refused_files.borrow().clone().unwrap_or_default();
    let refused = refused.lines().map(|cause| format!("{cause} (the last valid files stay in force)"));
    let invalid = config.problems().iter().map(Problem::to_string);
    Ok(Json(Status {
        node: config.name.clone(),
        node_id: node.id,
        public: false,
        plugins: switch
            .plugins
            .report()
            .iter()
            .map(|(name, plugin)| (name.to_string(), plugin.connected))
            .collect(),
        queue: snapshot.by_state(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        started_at: node.started_at,
        development,
        unready: switch.unready().map(str::to_owned),
        routes: config.routes().count(),
        receivers: snapshot.receivers,
        edri_routers: routers.map_or(0, |hub| hub.connected_routers()),
        store: StoreSpace { size_bytes: space.size, free_bytes: space.free, capacity_bytes: space.capacity },
        problems: invalid.chain(refused).chain(switch.stores.problem()).collect(),
        warnings: manifests::warnings(&config, switch.mode),
    }))
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Routes {
    pub routes: Vec<Route>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Route {
    pub name: String,
    pub sources: Vec<Address>,
    pub destinations: Vec<Address>,
    /// Always `pseudonymous`: accounts are never linked.
    pub identity_mode: String,
    pub render: Render,
    /// The Policies that can apply to any destination.
    pub policies: BTreeSet<String>,
    /// Whether it has a `render` block. Without one, bodies are not touched.
    pub renders: bool,
    pub when: Option<String>,
    pub priority: Option<Priority>,
    pub ttl_ms: u64,
    pub ordered: bool,
    pub queue_max: Option<u64>,
    /// Why delivery to some destination is held.
    pub held: Option<String>,
    /// Deliveries that are pending or being attempted.
    pub open: u64,
    /// Since the start.
    pub delivered: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Render {
    /// `alias` or `none`.
    pub tag: String,
    /// 0 is no limit.
    pub max_chars: u32,
}

/// The Routes in force
#[utoipa::path(get, path = "/v1/routes", responses((status = 200, body = Routes, description = "OK")))]
pub async fn routes(extract::State(switch): extract::State<Switch>) -> ApiResult<Json<Routes>> {
    let (snapshot, config) = (switch.engine.snapshot().await?, switch.config());
    let routes = config.routes().map(|route| {
        let (spec, targets) = (&route.spec, config.route_targets(&route.name));
        let counts = snapshot.routes.get(&route.name).copied().unwrap_or_default();
        let is_tagged = spec.render.is_some_and(|render| render.tag == Tag::Alias);
        Route {
            name: route.name.to_string(),
            sources: spec.sources.iter().map(|address| address.0.clone()).collect(),
            destinations: spec.destinations.iter().map(|address| address.0.clone()).collect(),
            identity_mode: "pseudonymous".to_owned(),
            render: Render {
                tag: if is_tagged { "alias" } else { "none" }.to_owned(),
                max_chars: spec.render.map_or(0, |render| render.max_chars),
            },
            policies: targets.iter().flat_map(|target| target.policy_names()).map(str::to_owned).collect(),
            renders: spec.render.is_some(),
            when: spec.when.clone(),
            priority: spec.priority,
            ttl_ms: route.ttl.as_millis().try_into().unwrap_or(u64::MAX),
            ordered: route.ordered,
            queue_max: route.queue_max,
            held: targets.iter().find_map(|target| target.hold.clone()),
            open: counts.depth,
            delivered: counts.delivered,
        }
    });
    Ok(Json(Routes { routes: routes.collect() }))
}

/// The plugins, by name
#[utoipa::path(
    get,
    path = "/v1/plugins",
    responses((status = 200, body = BTreeMap<String, PluginReport>, description = "OK"))
)]
pub async fn plugins(extract::State(switch): extract::State<Switch>) -> impl IntoResponse {
    Json(switch.plugins.report())
}

/// 0 is no limit.
#[derive(Serialize, ToSchema)]
pub struct Limits {
    per_sender: SenderLimits,
    per_route: RouteLimits,
    global: GlobalLimits,
    transport_budgets: BTreeMap<String, Budget>,
}

#[derive(Serialize, ToSchema)]
struct SenderLimits {
    messages_per_minute: u32,
    bytes_per_hour: u64,
}

#[derive(Serialize, ToSchema)]
struct RouteLimits {
    queue_max: u64,
}

#[derive(Serialize, ToSchema)]
struct GlobalLimits {
    queue_max: u64,
    /// The budget for attachments.
    cas_max_bytes: u64,
}

#[derive(Serialize, ToSchema)]
struct Budget {
    messages_per_minute: u32,
}

/// The limits in force
#[utoipa::path(get, path = "/v1/limits", responses((status = 200, body = Limits, description = "OK")))]
pub async fn limits(extract::State(switch): extract::State<Switch>) -> Json<Limits> {
    let config = switch.config();
    let settings = &config.settings;
    let budgets = config.transports().filter_map(|transport| {
        Some((transport.name.to_string(), Budget { messages_per_minute: transport.messages_per_minute? }))
    });
    Json(Limits {
        per_sender: SenderLimits {
            messages_per_minute: settings.sender_messages_per_minute.unwrap_or(0),
            bytes_per_hour: settings.sender_bytes_per_hour.unwrap_or(0),
        },
        per_route: RouteLimits { queue_max: settings.route_queue_max.unwrap_or(0) },
        global: GlobalLimits {
            queue_max: settings.queue_max.unwrap_or(0),
            cas_max_bytes: settings.attachment_budget.unwrap_or(0),
        },
        transport_budgets: budgets.collect(),
    })
}
