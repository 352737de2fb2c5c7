//! What is in the queue: totals, listings, and the story of one message.

use std::collections::BTreeMap;

use axum::{
    Json,
    extract::{self, Path, rejection::PathRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use turnout_model::Changes;
use turnout_wire::{Address, Code, Fault, Uuid};
use utoipa::{IntoParams, ToSchema};

use super::{Params, filter::Filter};
use crate::{
    engine::{self, Engine, Entry, LaneReport, State, timestamp},
    http::error::{ApiResult, bad_request},
    switch::Switch,
};

const DEFAULT_PAGE: i64 = 100;
pub const MAX_PAGE: usize = 1000;

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    #[serde(flatten)]
    #[param(ignore)]
    pub filter: Filter,
    /// The most to return: 100 by default, and clamped to between 1 and 1,000.
    pub limit: Option<i64>,
    /// The `next` of the page before.
    pub cursor: Option<String>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Listing {
    /// Newest first.
    pub deliveries: Vec<Delivery>,
    /// The cursor of the next page, which may be empty. Null at the end.
    pub next: Option<String>,
}

impl ListQuery {
    pub(super) async fn run(self, engine: &Engine) -> Result<Listing, Fault> {
        let from = self.cursor.map(|cursor| cursor.parse().map_err(bad_request)).transpose()?;
        let limit = self.limit.unwrap_or(DEFAULT_PAGE).clamp(1, MAX_PAGE as i64);
        let page = engine.list(self.filter.into(), from, limit as usize).await?;
        Ok(Listing {
            deliveries: page.entries.into_iter().map(Delivery::from).collect(),
            next: page.next.map(|cursor| cursor.to_string()),
        })
    }
}

/// One message's way to one destination.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Delivery {
    /// The number that shows, replays or purges it, if it is a dead letter or has expired.
    pub letter: Option<u64>,
    pub message_id: Uuid,
    /// Empty if the message is damaged.
    pub source: String,
    pub kind: String,
    /// With its attachments.
    pub body_bytes: u64,
    pub route: String,
    pub destination: Address,
    /// From 0 for emergency to 4 for background.
    pub priority: u8,
    pub state: State,
    /// Counts one that is under way.
    pub attempts: u32,
    pub reason: Option<Code>,
    /// The cause, or what the destination said last.
    pub detail: String,
    /// When the switch accepted the message.
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub next_attempt: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    /// What was done to the message on its way out. Only in a trace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<String>,
}

impl From<Entry> for Delivery {
    fn from(entry: Entry) -> Self {
        Self {
            letter: entry.letter,
            message_id: entry.message.id,
            source: entry.message.source.to_string(),
            kind: entry.message.kind.to_string(),
            body_bytes: entry.message.size,
            route: entry.lane.route.to_string(),
            destination: entry.lane.destination.clone(),
            priority: entry.priority.rank(),
            state: entry.state,
            attempts: entry.attempts,
            reason: entry.reason,
            detail: entry.detail,
            created_at: timestamp(entry.message.received),
            updated_at: timestamp(entry.updated),
            next_attempt: entry.next_attempt.map(timestamp),
            expires_at: entry.expires.map(timestamp),
            changes: entry.changes.map(in_words).unwrap_or_default(),
        }
    }
}

pub fn in_words(Changes { truncated, tagged, attachments_removed, .. }: Changes) -> Vec<String> {
    let changes = [
        tagged.then(|| "tagged".to_owned()),
        truncated.then(|| "truncated".to_owned()),
        (attachments_removed > 0).then(|| format!("attachments removed: {attachments_removed}")),
    ];
    changes.into_iter().flatten().collect()
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum Queue {
    Listing(Listing),
    /// Deliveries by state, without the states that have none.
    Totals(BTreeMap<State, u64>),
}

/// Totals by state, or with `state` a listing
///
/// Only the latest deliveries are remembered as `delivered`, and only until a restart.
#[utoipa::path(
    get,
    path = "/v1/queue",
    params(Filter, ListQuery),
    responses((status = 200, body = Queue, description = "OK"))
)]
pub(super) async fn queue(
    extract::State(switch): extract::State<Switch>,
    Params(query): Params<ListQuery>,
) -> ApiResult<Json<Queue>> {
    match query.filter.state {
        Some(_) => Ok(Json(Queue::Listing(query.run(&switch.engine).await?))),
        None if query.filter.is_empty() => {
            Ok(Json(Queue::Totals(switch.engine.snapshot().await?.by_state())))
        }
        None => Err(bad_request("a filter needs a state to list, such as pending").into()),
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Scope {
    /// Only those of this Route.
    pub route: Option<String>,
    /// Only this one.
    pub destination: Option<Address>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Destinations {
    /// Of these destinations, by state.
    pub totals: BTreeMap<State, u64>,
    pub destinations: Vec<Backlog>,
}

/// What one Route holds for one destination.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Backlog {
    pub route: String,
    pub destination: Address,
    pub pending: u64,
    /// Those among the open ones that have failed before.
    pub retrying: u64,
    pub attempting: u64,
    /// The size of the open ones.
    pub bytes: u64,
    /// When the oldest open one was queued.
    pub oldest_at: Option<Timestamp>,
    /// Dead letters and expired deliveries, by reason.
    pub dead_letters: BTreeMap<Code, u64>,
    pub receivers: usize,
    /// Why nothing is handed over, if the config is the cause.
    pub held: Option<String>,
}

impl From<LaneReport> for Backlog {
    fn from(lane: LaneReport) -> Self {
        let LaneReport { key, pending, attempting, retrying, bytes, oldest, letters, receivers, held } = lane;
        Self {
            route: key.route.to_string(),
            destination: key.destination.clone(),
            pending,
            retrying,
            attempting,
            bytes,
            oldest_at: oldest.map(timestamp),
            dead_letters: letters,
            receivers,
            held,
        }
    }
}

/// The destinations that have open deliveries or dead letters
#[utoipa::path(
    get,
    path = "/v1/destinations",
    params(Scope),
    responses((status = 200, body = Destinations, description = "By Route, then by destination"))
)]
pub(super) async fn destinations(
    extract::State(switch): extract::State<Switch>,
    Params(Scope { route, destination }): Params<Scope>,
) -> ApiResult<Json<Destinations>> {
    let filter = engine::Filter::from(Filter { route, destination, ..Filter::default() });
    let mut snapshot = switch.engine.snapshot().await?;
    snapshot.lanes.retain(|lane| filter.admits_lane(&lane.key));
    snapshot
        .lanes
        .sort_by(|a, b| (&a.key.route, &a.key.destination).cmp(&(&b.key.route, &b.key.destination)));
    let mut totals = snapshot.by_state();
    totals.remove(&State::Delivered);
    Ok(Json(Destinations { totals, destinations: snapshot.lanes.into_iter().map(Backlog::from).collect() }))
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Trace {
    pub id: Uuid,
    pub source: String,
    pub kind: String,
    /// What the source said, or else `received_at`.
    pub created_at: Timestamp,
    pub received_at: Timestamp,
    /// The latest of its deliveries'. Null if they are all dead letters.
    pub expires_at: Option<Timestamp>,
    pub body_bytes: u64,
    pub deliveries: Vec<Delivery>,
}

#[derive(Serialize, ToSchema)]
struct UnknownMessage {
    /// The same as `message`, where RelayFabric has it.
    error: String,
    #[serde(flatten)]
    fault: Fault,
}

/// What became of one message
#[utoipa::path(
    get,
    path = "/v1/messages/{id}",
    params(("id" = String, Path, description = "The message's id, or the publisher's idempotency key.")),
    responses(
        (status = 200, body = Trace, description = "It holds neither the body nor the sender"),
        (status = 404, body = UnknownMessage, description = "It is unknown, or delivered and forgotten"),
    )
)]
pub async fn trace(
    extract::State(switch): extract::State<Switch>,
    id: Result<Path<String>, PathRejection>,
) -> ApiResult<Response> {
    let Path(id) = id?;
    let Some(trace) = switch.engine.trace(id.clone()).await? else {
        let error = format!(
            "no message {id:.80} is known: one that reached all its destinations is remembered only while \
             it is among the latest, and until a restart"
        );
        let fault = Fault::new(Code::NotFound, &error);
        return Ok((StatusCode::NOT_FOUND, Json(UnknownMessage { error, fault })).into_response());
    };
    let received_at = timestamp(trace.message.received);
    let created_at = trace.created_at.and_then(|nanos| Timestamp::from_nanosecond(nanos.into()).ok());
    let trace = Trace {
        id: trace.message.id,
        source: trace.message.source.to_string(),
        kind: trace.message.kind.to_string(),
        created_at: created_at.unwrap_or(received_at),
        received_at,
        expires_at: trace.deliveries.iter().filter_map(|entry| entry.expires).max().map(timestamp),
        body_bytes: trace.message.size,
        deliveries: trace.deliveries.into_iter().map(Delivery::from).collect(),
    };
    Ok(Json(trace).into_response())
}
