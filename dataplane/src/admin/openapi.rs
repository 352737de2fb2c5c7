//! One OpenAPI document for the HTTP API and the admin API, made from their handlers.

use turnout_model::GraphFormat;
use turnout_wire::Fault;
use utoipa::{
    OpenApi as _, ToSchema,
    openapi::{
        ContentBuilder, OpenApi, Ref, RefOr, ResponseBuilder, Schema, SecurityRequirement, ServerBuilder,
        path::Operation,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};

use super::bulk::BulkReport;
use crate::http::{self, message::JsonMessage};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Turnout"),
    tags(
        (name = "messages", description = "The HTTP API: publish, receive and settle."),
        (name = "admin", description = "The admin API, on the Unix socket `admin.sock` in the data directory."),
    ),
    components(schemas(Fault, BulkReport, GraphFormat))
)]
struct Frame;

pub fn document() -> OpenApi {
    let (mut messages, mut admin) = (http::Description::openapi(), super::routes().into_openapi());
    for operation in operations(&mut messages) {
        place(operation, "messages", "https://localhost:8880", "The HTTP port. Loopback may use plain HTTP.");
        operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    }
    for operation in operations(&mut admin) {
        place(operation, "admin", "http://localhost", "As in `curl --unix-socket DIR/admin.sock`.");
    }
    let mut document = Frame::openapi().merge_from(messages).merge_from(admin);
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("token", bearer);
    // A delivery is a message with more fields, which a closed schema would forbid.
    if let Some(RefOr::T(Schema::Object(message))) = components.schemas.get_mut(&*JsonMessage::name()) {
        message.additional_properties = None;
    }
    document
}

fn operations(part: &mut OpenApi) -> impl Iterator<Item = &mut Operation> {
    part.paths.paths.values_mut().flat_map(|path| [&mut path.get, &mut path.post]).flatten()
}

fn place(operation: &mut Operation, tag: &str, url: &str, how: &str) {
    operation.tags = Some(vec![tag.to_owned()]);
    operation.servers = Some(vec![ServerBuilder::new().url(url).description(Some(how)).build()]);
    let fault = ContentBuilder::new().schema(Some(Ref::from_schema_name(Fault::name()))).build();
    let error = ResponseBuilder::new().description("An error").content("application/json", fault);
    operation.responses.responses.insert("default".to_owned(), error.into());
}
