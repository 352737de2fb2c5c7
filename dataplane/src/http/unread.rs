//! A connection ends with a request whose body was not read. The refusal says so, or the client would
//! send its next request there.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
};

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::Request,
    http::{HeaderValue, header},
    middleware::Next,
    response::Response,
};
use hyper::body::{Frame, SizeHint};

pub async fn announce_close(request: Request, next: Next) -> Response {
    let read = Arc::new(AtomicBool::new(request.body().is_end_stream()));
    let mut response = next.run(request.map(|body| Body::new(Watched { body, read: read.clone() }))).await;
    if !response.status().is_success() && !read.load(Ordering::Relaxed) {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

struct Watched {
    body: Body,
    read: Arc<AtomicBool>,
}

impl HttpBody for Watched {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.read.store(frame.is_none() || self.body.is_end_stream(), Ordering::Relaxed);
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use axum::{Router, http::StatusCode, middleware::from_fn, routing::post};
    use hyper::service::Service;
    use hyper_util::service::TowerToHyperService;

    use super::*;

    #[tokio::test]
    async fn only_a_refusal_that_leaves_a_body_unread_closes_the_connection() {
        let router = Router::new()
            .route("/early", post(async || StatusCode::UNAUTHORIZED))
            .route("/late", post(async |_: Bytes| StatusCode::TOO_MANY_REQUESTS));
        let service = TowerToHyperService::new(router.layer(from_fn(announce_close)));
        for (path, body, closes) in
            [("/early", "body", true), ("/early", "", false), ("/late", "body", false)]
        {
            let response = service.call(Request::post(path).body(Body::from(body)).unwrap()).await.unwrap();
            assert_eq!(response.headers().contains_key(header::CONNECTION), closes, "{path} {body:?}");
        }
    }
}
