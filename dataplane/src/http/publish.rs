//! `POST /v1/publish/ADDRESS` and `POST /v1/batch/ADDRESS`.

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use turnout_wire::{Fault, Message, Outcome, Refusal, Uuid};
use utoipa::ToSchema;

use super::{
    body::{self, at_most},
    caller::ActingAs,
    cloudevents::{self, JsonEvent, Mode},
    error::ApiResult,
    fields,
    message::{self, JsonMessage},
};
use crate::{engine::Publish, memory::Reservation, switch::Switch};

const MAX_BATCH_MESSAGES: usize = 10_000;
const JSON_OVERHEAD_BYTES: usize = 1 << 20;

#[derive(Serialize, ToSchema)]
pub struct Accepted {
    id: Uuid,
    deliveries: u32,
    duplicate: bool,
    /// The destinations that will not get it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    refused: Vec<Refusal>,
}

fn accepted(outcome: Outcome) -> Result<Accepted, Fault> {
    match outcome {
        Outcome::Accepted { id, deliveries, refused } => {
            Ok(Accepted { id, deliveries, duplicate: false, refused })
        }
        Outcome::Duplicate { id } => Ok(Accepted { id, deliveries: 0, duplicate: true, refused: Vec::new() }),
        Outcome::Refused(fault) => Err(fault),
    }
}

/// The body may have taken a while to arrive, so the credential is checked again.
async fn submit(
    switch: &Switch,
    ActingAs(credential, source): ActingAs,
    mut messages: Vec<Message>,
    reservation: Reservation,
) -> Result<Vec<Outcome>, Fault> {
    let credential = switch.renew(&credential)?;
    credential.check(&source)?;
    messages.iter_mut().try_for_each(|message| credential.vet(message, false))?;
    let memory = switch.memory.hold(Some(reservation), &messages);
    let publish = Publish::from_client(credential.client.name.clone(), source, messages);
    Ok(switch.engine.publish(Publish { memory: Some(memory.clone()), ..publish }).await)
}

/// Publish one message
///
/// It may be a CloudEvent, binary or structured. A batch of CloudEvents is answered as `/v1/batch` answers.
#[utoipa::path(
    post,
    path = "/v1/publish/{address}",
    operation_id = "publish",
    params(ActingAs, message::Headers),
    request_body(content(("*/*")), description = "The message's body, stored as it is"),
    responses((status = 202, body = Accepted, description = "It is on disk, or was already"))
)]
pub async fn one(
    State(switch): State<Switch>,
    caller: ActingAs,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Response> {
    let (request, limit) = (fields::from_headers(&headers)?, switch.config().settings.max_message);
    let (message, reservation) = match Mode::of(&headers, &request.content_type) {
        mode @ (None | Some(Mode::Binary)) => {
            let request = if mode.is_some() { cloudevents::from_binary(request, &headers)? } else { request };
            let (body, reservation) = body::read(&switch, body, limit).await?;
            (Message { body, ..request }, reservation)
        }
        Some(Mode::Structured) => {
            let (event, reservation) =
                body::read_json::<JsonEvent>(&switch, body, json_limit(&switch)).await?;
            (event.into_message(&request)?, reservation)
        }
        Some(Mode::Batch) => {
            let (Events(events), reservation) = body::read_json(&switch, body, json_limit(&switch)).await?;
            let messages = events.into_iter().enumerate().map(|(index, event)| {
                let placed =
                    |fault: Fault| Fault::new(fault.code, format!("at [{index}], {}", fault.message));
                event.into_message(&request).map_err(placed)
            });
            return Ok(submit_all(&switch, caller, messages.collect::<Result<_, _>>()?, reservation)
                .await?
                .into_response());
        }
    };
    let outcome = submit(&switch, caller, vec![message], reservation).await?.pop();
    Ok((StatusCode::ACCEPTED, Json(accepted(outcome.expect("each message has an outcome"))?)).into_response())
}

/// Room for the largest message in base64.
fn json_limit(switch: &Switch) -> usize {
    switch.config().settings.max_message / 3 * 4 + JSON_OVERHEAD_BYTES
}

#[derive(Deserialize)]
struct Events(#[serde(deserialize_with = "at_most::<MAX_BATCH_MESSAGES, _, _>")] Vec<JsonEvent>);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Batch {
    #[serde(deserialize_with = "at_most::<MAX_BATCH_MESSAGES, _, _>")]
    messages: Vec<JsonMessage>,
}

#[derive(Serialize, ToSchema)]
pub struct BatchResults {
    /// One for each message, in order.
    results: Vec<BatchResult>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum BatchResult {
    Accepted(Accepted),
    Refused(Fault),
}

/// Publish many messages
///
/// If none was accepted, the first refusal is the error.
#[utoipa::path(
    post,
    path = "/v1/batch/{address}",
    params(ActingAs),
    request_body = Batch,
    responses(
        (status = 202, body = BatchResults, description = "All were accepted"),
        (status = 207, body = BatchResults, description = "Only some were accepted"),
    )
)]
pub async fn batch(
    State(switch): State<Switch>,
    caller: ActingAs,
    body: Body,
) -> ApiResult<(StatusCode, Json<BatchResults>)> {
    let (Batch { messages }, reservation) = body::read_json(&switch, body, json_limit(&switch)).await?;
    submit_all(
        &switch,
        caller,
        messages.into_iter().map(Message::try_from).collect::<Result<_, _>>()?,
        reservation,
    )
    .await
}

async fn submit_all(
    switch: &Switch,
    caller: ActingAs,
    messages: Vec<Message>,
    reservation: Reservation,
) -> ApiResult<(StatusCode, Json<BatchResults>)> {
    let results: Vec<_> =
        submit(switch, caller, messages, reservation).await?.into_iter().map(accepted).collect();
    let status = match results.iter().find_map(|result| result.as_ref().err()) {
        None => StatusCode::ACCEPTED,
        Some(_) if results.iter().any(Result::is_ok) => StatusCode::MULTI_STATUS,
        Some(first) => return Err(first.clone().into()),
    };
    let results =
        results.into_iter().map(|result| result.map_or_else(BatchResult::Refused, BatchResult::Accepted));
    Ok((status, Json(BatchResults { results: results.collect() })))
}
