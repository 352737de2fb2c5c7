//! What the config in force means: for one imagined message, and as a diagram.

use std::collections::BTreeMap;

use axum::{Json, body::Body, extract::State};
use serde::{Deserialize, Serialize};
use turnout_model::{Explanation, GraphFormat};
use turnout_wire::{Address, Attachment, Code, Fault, Message, Priority};
use utoipa::{IntoParams, ToSchema};

use super::Params;
use crate::{
    http::{body, error::ApiResult, message::positive_duration},
    switch::Switch,
};

const MAX_QUESTION_BYTES: usize = 4 << 20;

/// A message, described without having to be sent whole.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Question {
    pub from: Address,
    #[serde(default)]
    pub kind: String,
    #[serde(default)]
    pub sender: String,
    #[serde(default)]
    pub content_type: String,
    #[serde(default)]
    pub priority: Priority,
    /// Such as `10m`.
    pub ttl: Option<String>,
    #[serde(default)]
    pub hops: u8,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    #[serde(default)]
    pub body: String,
    /// A shorter body is filled up to this many bytes.
    #[serde(default)]
    pub size: usize,
    #[serde(default)]
    pub attachments: Vec<ImaginedAttachment>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ImaginedAttachment {
    pub mime: String,
    pub size: usize,
}

impl Question {
    /// Sizes are only numbers so far, so one that no message may have is refused before it is allocated.
    pub async fn answer(
        self,
        max_message: usize,
        explain: impl AsyncFnOnce(Address, Message) -> Result<Explanation, Fault>,
    ) -> Result<Explanation, Fault> {
        let body_bytes = self.size.max(self.body.len());
        let size = self.attachments.iter().map(|file| file.size).fold(body_bytes, usize::saturating_add);
        if size > max_message {
            let cause = format!("{size} bytes are over the Switch's maxMessage of {max_message}");
            let refused = Some(Fault::new(Code::PayloadTooLarge, cause));
            return Ok(Explanation { source: self.from, refused, deliveries: Vec::new() });
        }
        let mut body = self.body.into_bytes();
        body.resize(body_bytes, b'x');
        let attachments = (1..).zip(self.attachments).map(|(number, file)| Attachment {
            filename: format!("file{number}").into(),
            mime: file.mime.into(),
            data: vec![0; file.size].into(),
        });
        let message = Message {
            kind: self.kind.into(),
            sender: self.sender.into(),
            content_type: self.content_type.into(),
            priority: self.priority,
            ttl: self.ttl.map(|ttl| positive_duration("ttl", &ttl)).transpose()?,
            hops: self.hops,
            headers: self.headers.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            attachments: attachments.collect(),
            ..Message::new(body)
        };
        explain(self.from, message).await
    }
}

/// What would become of a message
///
/// It meets the Routes, the Policies and the destinations' present state. Nothing is queued, and
/// credentials, duplicates, rate limits and quotas are not looked at.
#[utoipa::path(
    post,
    path = "/v1/explain",
    request_body = Question,
    responses((status = 200, body = Explanation, description = "OK"))
)]
pub async fn explain(State(switch): State<Switch>, request: Body) -> ApiResult<Json<Explanation>> {
    let (question, _reservation) = body::read_json::<Question>(&switch, request, MAX_QUESTION_BYTES).await?;
    let (max_message, engine) = (switch.config().settings.max_message, switch.engine.clone());
    let explain = async move |source, message| engine.explain(source, message).await;
    Ok(Json(question.answer(max_message, explain).await?))
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct GraphQuery {
    /// By default `mermaid`.
    pub format: Option<GraphFormat>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Diagram {
    pub format: GraphFormat,
    pub text: String,
}

/// The Routes as a diagram
#[utoipa::path(
    get,
    path = "/v1/graph",
    params(GraphQuery),
    responses((status = 200, body = Diagram, description = "OK"))
)]
pub(super) async fn graph(State(switch): State<Switch>, Params(query): Params<GraphQuery>) -> Json<Diagram> {
    let format = query.format.unwrap_or_default();
    Json(Diagram { format, text: turnout_model::graph(&switch.config(), format) })
}
