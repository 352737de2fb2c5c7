//! Errors as JSON with a stable `code`, for the HTTP API and the admin API alike.

use axum::{
    Json, Router,
    extract::rejection::{PathRejection, QueryRejection},
    http::{HeaderValue, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use turnout_wire::{AddressError, Code, Fault};

pub struct ApiError(pub Fault);

pub type ApiResult<T> = Result<T, ApiError>;

pub fn bad_request(cause: impl ToString) -> Fault {
    Fault::new(Code::BadRequest, cause)
}

impl From<Fault> for ApiError {
    fn from(fault: Fault) -> Self {
        Self(fault)
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Self(bad_request(rejection.body_text()))
    }
}

impl From<PathRejection> for ApiError {
    fn from(rejection: PathRejection) -> Self {
        Self(bad_request(rejection.body_text()))
    }
}

impl From<AddressError> for ApiError {
    fn from(error: AddressError) -> Self {
        Self(bad_request(error))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let code = self.0.code;
        let status = match code {
            Code::BadRequest => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::NotFound | Code::NoRoute => StatusCode::NOT_FOUND,
            Code::PayloadTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Code::RateLimited | Code::QueueFull | Code::StoreFull => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        let mut response = (status, Json(self.0)).into_response();
        response.extensions_mut().insert(code);
        response.headers_mut().extend(match status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((header::RETRY_AFTER, 1.into()))
            }
            _ => None,
        });
        response
    }
}

pub fn with_json_fallbacks<S: Clone + Send + Sync + 'static>(router: Router<S>) -> Router<S> {
    router
        .fallback(async |uri: Uri| {
            ApiError(Fault::new(Code::NotFound, format!("there is nothing at {}", uri.path())))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            // Every path takes either GET or POST, and curl without a body sends GET.
            let remedy = if method == Method::GET { ": use POST" } else { "" };
            let message = format!("{} does not take {method}{remedy}", uri.path());
            (StatusCode::METHOD_NOT_ALLOWED, ApiError(bad_request(message)))
        })
}
