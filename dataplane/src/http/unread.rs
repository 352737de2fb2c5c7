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
    http::{HeaderValue, Request, header},
    response::Response,
};
use hyper::body::{Body, Frame, SizeHint};

/// Whether a request's body has been read to its end.
pub struct Progress(Arc<AtomicBool>);

pub struct Watched<B> {
    body: B,
    read: Arc<AtomicBool>,
}

pub fn watch<B: Body>(request: Request<B>) -> (Request<Watched<B>>, Progress) {
    let read = Arc::new(AtomicBool::new(request.body().is_end_stream()));
    (request.map(|body| Watched { body, read: read.clone() }), Progress(read))
}

impl Progress {
    pub fn announce_close(self, response: &mut Response) {
        if !response.status().is_success() && !self.0.load(Ordering::Relaxed) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
    }
}

impl<B: Body + Unpin> Body for Watched<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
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
    use axum::{Router, body::Bytes, http::StatusCode, routing::post};
    use hyper::service::Service;
    use hyper_util::service::TowerToHyperService;

    use super::*;

    #[tokio::test]
    async fn only_a_refusal_that_leaves_a_body_unread_closes_the_connection() {
        let router = Router::new()
            .route("/early", post(async || StatusCode::UNAUTHORIZED))
            .route("/late", post(async |_: Bytes| StatusCode::TOO_MANY_REQUESTS));
        let service = TowerToHyperService::new(router);
        for (path, body, closes) in
            [("/early", "body", true), ("/early", "", false), ("/late", "body", false)]
        {
            let (request, progress) = watch(Request::post(path).body(axum::body::Body::from(body)).unwrap());
            let mut response = service.call(request).await.unwrap();
            progress.announce_close(&mut response);
            assert_eq!(response.headers().contains_key(header::CONNECTION), closes, "{path} {body:?}");
        }
    }
}
