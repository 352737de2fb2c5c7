//! `POST /v1/publish/ADDRESS` and `POST /v1/batch/ADDRESS`.

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode},
};
use serde::{Deserialize, Serialize};
use turnout_wire::{Fault, Message, Outcome, Refusal, Uuid};
use utoipa::ToSchema;

use super::{
    body::{self, at_most},
    caller::ActingAs,
    error::ApiResult,
    message::{self, JsonMessage},
};
use crate::{engine::Publish, switch::Switch};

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
) -> Result<Vec<Outcome>, Fault> {
    let credential = switch.renew(&credential)?;
    credential.check(&source)?;
    messages.iter_mut().try_for_each(|message| credential.vet(message, false))?;
    Ok(switch.engine.publish(Publish::from_client(credential.client.name.clone(), source, messages)).await)
}

/// Publish one message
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
) -> ApiResult<(StatusCode, Json<Accepted>)> {
    let message = message::from_headers(&headers)?;
    let (body, _reservation) = body::read(&switch, body, switch.config().settings.max_message).await?;
    let outcome = submit(&switch, caller, vec![Message { body, ..message }]).await?.pop();
    Ok((StatusCode::ACCEPTED, Json(accepted(outcome.expect("each message has an outcome"))?)))
}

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
    let limit = switch.config().settings.max_message / 3 * 4 + JSON_OVERHEAD_BYTES;
    let (Batch { messages }, _reservation) = body::read_json(&switch, body, limit).await?;
    let messages = messages.into_iter().map(Message::try_from).collect::<Result<_, _>>()?;
    let results: Vec<_> = submit(&switch, caller, messages).await?.into_iter().map(accepted).collect();
    let status = match results.iter().find_map(|result| result.as_ref().err()) {
        None => StatusCode::ACCEPTED,
        Some(_) if results.iter().any(Result::is_ok) => StatusCode::MULTI_STATUS,
        Some(first) => return Err(first.clone().into()),
    };
    let results =
        results.into_iter().map(|result| result.map_or_else(BatchResult::Refused, BatchResult::Accepted));
    Ok((status, Json(BatchResults { results: results.collect() })))
}
