//! `POST /v1/receive/ADDRESS`, `POST /v1/ack` and `POST /v1/nack`.

use std::{ops::Range, time::Duration};

use axum::{
    Json,
    body::Body,
    extract::{Query, State, rejection::QueryRejection},
    response::Response,
};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use turnout_model::Capabilities;
use turnout_wire::{Address, Code, Credit, Delivery, Fault, Settlement, Text, Uuid};
use utoipa::{IntoParams, ToSchema};

use super::{
    INTERFACE, answer,
    body::{self, at_most},
    caller::{ActingAs, Caller},
    error::{ApiResult, bad_request},
    message::{JsonMessage, duration, positive_duration},
};
use crate::{
    engine::{MAX_LEASE, Selector, Subscribe},
    switch::Switch,
};

const MAX_MESSAGES: usize = 10_000;
/// A response ends with the message that takes it past this.
const RESPONSE_BYTES: u64 = 4 << 20;
const MAX_IGNORED_BYTES: usize = 1024;
const MAX_SETTLE_BYTES: usize = 1 << 20;
const DEFAULT_LEASE: Duration = Duration::from_secs(30);
const MAX_WAIT: Duration = Duration::from_mins(5);

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReceiveQuery {
    /// The most messages to return, from 1 (the default) to 10,000.
    max: Option<usize>,
    /// How long to wait for a first message, such as `5s`. By default not at all, and at most `5m`.
    wait: Option<String>,
    /// When an unsettled message comes back. By default after `30s`, and at most `12h`.
    lease: Option<String>,
}

impl ReceiveQuery {
    fn checked(self) -> Result<(u32, Duration, Duration), Fault> {
        let max = self.max.unwrap_or(1);
        let wait = self.wait.map_or(Ok(Duration::ZERO), |text| duration("wait", &text))?;
        let lease = self.lease.map_or(Ok(DEFAULT_LEASE), |text| positive_duration("lease", &text))?;
        if !(1..=MAX_MESSAGES).contains(&max) {
            return Err(bad_request(format!("max must be from 1 to {MAX_MESSAGES}")));
        }
        match [("wait", wait, MAX_WAIT), ("lease", lease, MAX_LEASE)]
            .into_iter()
            .find(|(_, asked, limit)| asked > limit)
        {
            Some((name, _, limit)) => {
                Err(bad_request(format!("{name} is over the limit of {}", humantime::format_duration(limit))))
            }
            None => Ok((max as u32, wait, lease)),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Received {
    messages: Vec<JsonDelivery>,
}

#[derive(Serialize, ToSchema)]
pub struct JsonDelivery {
    /// Text, since JavaScript would round the number.
    receipt: String,
    id: Option<Uuid>,
    source: Address,
    #[schema(value_type = String)]
    route: Text,
    attempt: u32,
    #[serde(flatten)]
    message: JsonMessage,
}

impl From<Delivery> for JsonDelivery {
    fn from(Delivery { receipt, source, route, attempt, message, .. }: Delivery) -> Self {
        Self {
            receipt: format!("{receipt:016x}"),
            id: message.id,
            source,
            route,
            attempt,
            message: message.into(),
        }
    }
}

/// Lease waiting messages
#[utoipa::path(
    post,
    path = "/v1/receive/{address}",
    params(ActingAs, ReceiveQuery),
    responses((status = 200, body = Received, description = "The list is empty if none came in time"))
)]
pub async fn receive(
    State(switch): State<Switch>,
    ActingAs(credential, destination): ActingAs,
    query: Result<Query<ReceiveQuery>, QueryRejection>,
    body: Body,
) -> ApiResult<Response> {
    let (messages, wait, lease) = query?.0.checked()?;
    // Some clients send `{}`. Left unread, it would reset the connection and could cut the answer short.
    drop(body::read(&switch, body, MAX_IGNORED_BYTES).await?);
    let mut config = switch.watch_config();
    let still_allowed = || switch.renew(&credential)?.check(&destination);
    let mut subscription = switch.engine.subscribe(Subscribe {
        selector: Selector::Destination(destination.clone()),
        owner: credential.client.name.clone(),
        lease: Some(lease),
        capabilities: Capabilities::default(),
        credit: Credit { messages, bytes: RESPONSE_BYTES },
    });
    let mut deliveries = Vec::new();
    if !wait.is_zero() {
        tokio::select! {
            first = subscription.next() => {
                let reopening = || Fault::new(Code::Unavailable, "the store is being reopened");
                deliveries = first.ok_or_else(|| subscription.refusal().unwrap_or_else(reopening))?;
            }
            () = async { while still_allowed().is_ok() && config.changed().await.is_ok() {} } => {}
            () = tokio::time::sleep(wait) => {}
            () = switch.stopping.cancelled() => {}
        }
    }
    still_allowed()?;
    match subscription.try_finish().await {
        Err(fault) if deliveries.is_empty() => return Err(fault.into()),
        rest => deliveries.extend(rest.unwrap_or_default()),
    }
    let received = Received { messages: deliveries.into_iter().map(JsonDelivery::from).collect() };
    Ok(answer::json(received, subscription.take_charge()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Ack {
    #[serde(deserialize_with = "at_most::<MAX_MESSAGES, _, _>")]
    receipts: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Nack {
    #[serde(deserialize_with = "at_most::<MAX_MESSAGES, _, _>")]
    receipts: Vec<String>,
    /// Kept with the delivery, for whoever looks into it.
    #[serde(default)]
    detail: String,
    /// The least time before the next attempt.
    delay: Option<String>,
    /// Makes dead letters at once.
    #[serde(default)]
    permanent: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Settled {
    settled: u64,
    /// Receipts that were already settled, whose lease had ended, or that are another client's.
    stale: u64,
}

/// Confirm deliveries
#[utoipa::path(
    post,
    path = "/v1/ack",
    request_body = Ack,
    responses((status = 200, body = Settled, description = "The settlement is on disk"))
)]
pub async fn ack(State(switch): State<Switch>, caller: Caller, body: Body) -> ApiResult<Json<Settled>> {
    let (Ack { receipts }, _) = body::read_json(&switch, body, MAX_SETTLE_BYTES).await?;
    settle(&switch, caller, &receipts, Settlement::Delivered).await
}

/// Give deliveries back as failed
#[utoipa::path(
    post,
    path = "/v1/nack",
    request_body = Nack,
    responses((status = 200, body = Settled, description = "The settlement is on disk"))
)]
pub async fn nack(State(switch): State<Switch>, caller: Caller, body: Body) -> ApiResult<Json<Settled>> {
    let (Nack { receipts, detail, delay, permanent }, _) =
        body::read_json(&switch, body, MAX_SETTLE_BYTES).await?;
    let after = delay.map_or(Ok(Duration::ZERO), |text| duration("delay", &text))?;
    let settlement =
        if permanent { Settlement::Rejected { detail } } else { Settlement::Failed { detail, after } };
    settle(&switch, caller, &receipts, settlement).await
}

async fn settle(
    switch: &Switch,
    Caller(credential): Caller,
    receipts: &[String],
    how: Settlement,
) -> ApiResult<Json<Settled>> {
    let owner = switch.renew(&credential)?.client.name.clone();
    let settled = switch.engine.settle_durably(owner, as_ranges(receipts)?, how).await?;
    let stale = receipts.len() as u64 - settled;
    if stale > 0 {
        switch.metrics.count_refused_request(INTERFACE, Code::NotFound);
    }
    Ok(Json(Settled { settled, stale }))
}

fn as_ranges(receipts: &[String]) -> Result<Vec<Range<u64>>, Fault> {
    let number = |text: &String| {
        let number =
            u64::from_str_radix(text, 16).ok().filter(|number| text.len() == 16 && *number < u64::MAX);
        number.ok_or_else(|| bad_request(format!("{text:.40?} is not a receipt")))
    };
    let numbers = receipts.iter().map(number).collect::<Result<Vec<_>, _>>()?;
    Ok(numbers.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len() as u64).collect())
}
