//! Reading dead letters. Expired deliveries count among them.

use axum::{
    Json,
    extract::{self, Path, rejection::PathRejection},
};
use serde::{Deserialize, Serialize};
use turnout_wire::{Code, Fault};
use utoipa::ToSchema;

use super::{
    Params,
    filter::Filter,
    queue::{Delivery, ListQuery, Listing},
};
use crate::{
    engine::State,
    http::{
        error::{ApiResult, bad_request},
        message::JsonMessage,
    },
    switch::Switch,
};

pub(super) fn check(filter: &Filter) -> Result<(), Fault> {
    match filter.state {
        None | Some(State::DeadLetter | State::Expired) => Ok(()),
        Some(_) => Err(bad_request("the state of a dead letter is dead_letter or expired")),
    }
}

/// List dead letters and expired deliveries
#[utoipa::path(
    get,
    path = "/v1/dead-letters",
    operation_id = "list_dead_letters",
    params(Filter, ListQuery),
    responses((status = 200, body = Listing, description = "OK"))
)]
pub(super) async fn list(
    extract::State(switch): extract::State<Switch>,
    Params(query): Params<ListQuery>,
) -> ApiResult<Json<Listing>> {
    check(&query.filter)?;
    Ok(Json(query.run(&switch.engine).await?))
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Letter {
    #[serde(flatten)]
    pub delivery: Delivery,
    /// Null if it is damaged.
    pub message: Option<JsonMessage>,
}

/// One dead letter, with its message
#[utoipa::path(
    get,
    path = "/v1/dead-letters/{letter}",
    operation_id = "show_dead_letter",
    params(("letter" = u64, Path, description = "Its number.")),
    responses((status = 200, body = Letter, description = "OK"))
)]
pub async fn show(
    extract::State(switch): extract::State<Switch>,
    number: Result<Path<u64>, PathRejection>,
) -> ApiResult<Json<Letter>> {
    let Path(number) = number?;
    let unknown = || Fault::new(Code::NotFound, format!("there is no dead letter {number}"));
    let (entry, message) = switch.engine.letter(number).await?.ok_or_else(unknown)?;
    Ok(Json(Letter { delivery: entry.into(), message: message.map(JsonMessage::from) }))
}
