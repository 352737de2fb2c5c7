//! Webhooks and `service:` destinations, against receivers that a test scripts.

use axum::{
    Router,
    body::{Body, Bytes},
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tokio::{
    net::TcpSocket,
    sync::{mpsc, oneshot},
};

use crate::support::{Server, eventually, json_of, manifest, soon, switch_secret, token_of};

struct Request {
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
    reply: oneshot::Sender<Response>,
}

impl Request {
    fn answer(self, response: impl IntoResponse) {
        self.reply.send(response.into_response()).unwrap();
    }
}

/// It holds its port from the start, and refuses connections until it is opened.
struct Receiver {
    port: u16,
    closed: Option<TcpSocket>,
    requests: (mpsc::UnboundedSender<Request>, mpsc::UnboundedReceiver<Request>),
}

impl Receiver {
    fn absent() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let port = socket.local_addr().unwrap().port();
        Self { port, closed: Some(socket), requests: mpsc::unbounded_channel() }
    }

    fn present() -> Self {
        let mut receiver = Self::absent();
        receiver.open();
        receiver
    }

    fn open(&mut self) {
        let (listener, requests) =
            (self.closed.take().unwrap().listen(128).unwrap(), self.requests.0.clone());
        let router = Router::new().fallback(async move |uri, headers, body| {
            let (reply, response) = oneshot::channel();
            let _ = requests.send(Request { uri, headers, body, reply });
            response.await.unwrap_or_else(|_| StatusCode::GONE.into_response())
        });
        tokio::spawn(axum::serve(listener, router).into_future());
    }

    async fn next(&mut self) -> Request {
        soon(self.requests.1.recv()).await.unwrap()
    }

    fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }
}

fn hooks(endpoints: &str) -> String {
    manifest(
        "Switch",
        "default",
        &format!("transports: [{{name: hooks, http: {{endpoints: {{{endpoints}}}}}}}]"),
    )
}

fn from_shop(destinations: &str, more: &str) -> String {
    manifest("Route", "out", &format!("sources: ['app:shop'], destinations: [{destinations}], {more}"))
}

fn secret(entries: Value) -> String {
    format!("---\napiVersion: v1\nkind: Secret\nmetadata: {{name: login}}\nstringData: {entries}\n")
}

async fn to_one(receiver: &Receiver, endpoint: &str, route: &str) -> Server {
    let endpoint = format!("a: {{url: '{}', {endpoint}}}", receiver.url());
    Server::start(&(hooks(&endpoint) + &from_shop("'hooks:a'", route))).await
}

async fn await_metric(server: &Server, series: &str, value: Option<f64>) {
    eventually(series, async || (server.metric(series).await == value).then_some(())).await;
}

/// The one delivery in this state, once there is one with this many attempts.
async fn entry(server: &Server, state: &str, attempts: u32) -> Value {
    eventually(state, async || {
        let listed = server.reports(&format!("queue --state {state}")).await["deliveries"][0].clone();
        (listed["attempts"] == attempts).then_some(listed)
    })
    .await
}

const UP: &str = r#"transport_up{transport="hooks"}"#;

#[tokio::test]
async fn a_failure_is_retried_and_a_refusal_is_a_dead_letter_without_our_credentials() {
    let mut receiver = Receiver::present();
    let endpoint = format!("a: {{url: '{}/in?token=query-token', secretName: login}}", receiver.url());
    let login = secret(json!({"authorization": "Bearer header-token\n"}));
    let server =
        Server::start(&(hooks(&endpoint) + &login + &from_shop("'hooks:a'", "retry: {backoff: [1ms]}")))
            .await;
    server.publish("app:shop", "hello").await;
    for (attempt, status) in (1..).zip([500, 408, 429]) {
        let request = receiver.next().await;
        assert_eq!(request.headers["turnout-attempt"], attempt.to_string());
        request.answer(StatusCode::from_u16(status).unwrap());
    }
    let request = receiver.next().await;
    let quoted = format!("no {}\nfor {:?}", request.uri, request.headers["authorization"]);
    request.answer((StatusCode::NOT_FOUND, quoted));
    let letter = entry(&server, "dead_letter", 4).await;
    assert_eq!(letter["reason"], "DESTINATION_REFUSED");
    assert_eq!(letter["detail"], r#"HTTP 404 Not Found: no /in?<secret> for "Bearer <secret>""#);
}

#[tokio::test]
async fn retry_after_outlasts_the_backoff() {
    let mut receiver = Receiver::present();
    let server = to_one(&receiver, "", "retry: {backoff: [1ms]}").await;
    server.publish("app:shop", "hello").await;
    receiver.next().await.answer((StatusCode::TOO_MANY_REQUESTS, [("retry-after", "7200")]));
    let waiting = entry(&server, "pending", 1).await;
    let due: jiff::Timestamp = waiting["next_attempt"].as_str().unwrap().parse().unwrap();
    assert!(due > jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1), "{waiting}");
}

#[tokio::test]
async fn a_timeout_fails_the_attempt() {
    let receiver = Receiver::present();
    let server = to_one(&receiver, "timeout: 200ms", "retry: {maxAttempts: 1}").await;
    server.publish("app:shop", "hello").await;
    assert_eq!(entry(&server, "dead_letter", 1).await["detail"], "no answer within 200ms");
}

#[tokio::test]
async fn neither_a_redirect_nor_a_proxy_variable_leads_elsewhere_and_an_endless_answer_ends() {
    let (mut receiver, elsewhere) = (Receiver::present(), Receiver::present());
    let mut server =
        Server::new(&(hooks(&format!("a: {{url: '{}'}}", receiver.url())) + &from_shop("'hooks:a'", "")));
    server.env.extend(["http_proxy", "HTTP_PROXY", "ALL_PROXY"].map(|name| (name.into(), elsewhere.url())));
    server.env.extend(["no_proxy", "NO_PROXY"].map(|name| (name.into(), String::new())));
    server.run().await;
    server.publish("app:shop", "hello").await;
    let endless = futures_util::stream::repeat(Ok::<_, String>(Bytes::from(vec![b'x'; 4096])));
    let redirect =
        (StatusCode::TEMPORARY_REDIRECT, [("location", elsewhere.url())], Body::from_stream(endless));
    receiver.next().await.answer(redirect);
    let letter = entry(&server, "dead_letter", 1).await;
    assert_eq!(letter["detail"], "HTTP 307 Temporary Redirect: redirects are not followed");
    assert!(elsewhere.requests.1.is_empty());
}

#[tokio::test]
async fn an_absent_or_stuck_destination_spends_no_attempt_and_delays_no_other() {
    let (mut away, mut stuck, mut quick) = (Receiver::absent(), Receiver::present(), Receiver::present());
    let endpoints = [("away", &away, 1), ("stuck", &stuck, 2), ("quick", &quick, 1)]
        .map(|(name, at, most)| format!("{name}: {{url: '{}', concurrency: {most}, timeout: 1h}}", at.url()));
    let route = from_shop("'hooks:away', 'hooks:stuck', 'hooks:quick'", "retry: {maxAttempts: 1}");
    let server = Server::start(&(hooks(&endpoints.join(",")) + &route)).await;
    server.publish_numbers(0..20).await;
    let expect_all = async |receiver: &mut Receiver| {
        for number in 0..20 {
            let request = receiver.next().await;
            assert_eq!(
                (&request.body, &request.headers["turnout-attempt"]),
                (&number.to_string().into(), &1.into())
            );
            request.answer(());
        }
    };
    expect_all(&mut quick).await;
    let _held = [stuck.next().await, stuck.next().await];
    await_metric(&server, UP, Some(0.0)).await;

    away.open();
    expect_all(&mut away).await;
    await_metric(&server, UP, Some(1.0)).await;
    assert!(stuck.requests.1.is_empty(), "no more than its concurrency is in flight");
    assert_eq!(server.logged("destination absent").len(), 1);
}

#[tokio::test]
async fn services_follow_the_routes_and_a_request_under_way_survives_a_change() {
    let mut receiver = Receiver::present();
    let to = |path| from_shop(&format!("'service:localhost:{}{path}'", receiver.port), "");
    let (first, second) = (to("/first?a=b"), to("/second"));
    let server = Server::start(&first).await;
    server.publish("app:shop", "one").await;
    let under_way = receiver.next().await;
    assert_eq!(under_way.uri, "/first?a=b");

    server.reload(&second).await;
    server.publish("app:shop", "two").await;
    let request = receiver.next().await;
    assert_eq!((request.uri.path(), &request.body[..]), ("/second", &b"two"[..]));
    [request, under_way].into_iter().for_each(|request| request.answer(()));
    await_metric(&server, "messages_egress_total", Some(2.0)).await;

    let gauge = r#"transport_up{transport="service"}"#;
    await_metric(&server, gauge, Some(1.0)).await;
    server.reload(&from_shop("'app:billing'", "")).await;
    await_metric(&server, gauge, None).await;
}

#[tokio::test]
async fn nothing_is_sent_unsigned_while_the_key_is_missing_or_unusable() {
    let mut receiver = Receiver::present();
    let base = manifest("Switch", "default", "serviceDelivery: {secretName: login}")
        + &from_shop(&format!("'service:localhost:{}'", receiver.port), "");
    let server = Server::start(&base).await;
    server.publish("app:shop", "").await;
    server.edit(&(base.clone() + &secret(json!({"signingKey": "too short"}))), "destination absent").await;
    server
        .reload(&(base + &secret(json!({"signingKey": "A".repeat(32), "authorization": "not for Services"}))))
        .await;
    let Request { headers, .. } = receiver.next().await;
    assert!(headers.contains_key("webhook-signature") && !headers.contains_key("authorization"));
    assert_eq!(headers["content-length"], "0");
}

#[tokio::test]
async fn a_rendering_route_does_not_name_the_sender_in_a_header() {
    let mut receiver = Receiver::present();
    let server = to_one(&receiver, "", "render: {}").await;
    json_of(server.post("publish/app:shop").header("turnout-sender", "ada").body("hello")).await;
    let Request { headers, .. } = receiver.next().await;
    assert!(headers.values().all(|value| value != "ada" && value != "app:shop"), "{headers:?}");
}

#[tokio::test]
async fn one_switch_posts_to_another_over_tls_with_every_field_however_odd() {
    let mut far =
        Server::new(&(switch_secret("shop") + &switch_secret("billing") + &crate::support::orders()));
    let authority = far.use_tls();
    far.run().await;
    let url = format!("https://localhost:{}/v1/publish/app:shop", far.address("http").port());
    let manifests = |entries| {
        hooks(&format!("a: {{url: '{url}', secretName: login}}"))
            + &secret(entries)
            + &from_shop("'hooks:a'", "")
    };
    let authorization = format!("Bearer {}", token_of("shop"));
    let near = Server::start(&manifests(json!({"authorization": authorization}))).await;

    let odd = " é 100%25\r\nx-injected: 1\0";
    let mut sent = json!({
        "kind": odd, "sender": "ada", "priority": "high", "contentType": "image/png", "hops": 2,
        "createdAt": "2026-05-04T12:00:00.000000001Z", "headers": {"plain": "a b", "odd name:": odd}, "bodyBase64": "AP8=",
    });
    let (_, answer) =
        json_of(near.post("batch/app:shop").json(&json!({"messages": [sent, {"contentType": "a\nb"}]})))
            .await;
    let refusal = eventually("the refusal", async || near.logged("destination absent").pop()).await;
    assert!(refusal["cause"].as_str().unwrap().contains("certificate"), "{refusal}");

    near.reload(&manifests(json!({"authorization": authorization, "ca.crt": authority}))).await;
    let (_, received) =
        json_of(far.post("receive/app:billing?wait=60s").bearer_auth(token_of("billing"))).await;
    (sent["key"], sent["hops"]) = (answer["results"][0]["id"].clone(), json!(4));
    for (field, value) in sent.as_object().unwrap() {
        assert_eq!(&received["messages"][0][field], value, "{field}");
    }
    assert_eq!(
        entry(&near, "dead_letter", 1).await["detail"],
        "HTTP cannot carry this message's content-type"
    );
}

#[tokio::test]
async fn a_batch_with_one_bad_event_is_refused_whole_and_names_it() {
    let server = Server::start(&crate::support::orders()).await;
    let event = json!({"specversion": "1.0", "source": "/s", "type": "t", "id": "1"});
    let batch = json!([event, {"specversion": "1.0"}]).to_string();
    let request =
        server.post("publish/app:shop").header("content-type", "application/cloudevents-batch+json");
    let (status, answer) = json_of(request.body(batch)).await;
    assert_eq!(
        (status.as_u16(), &answer["message"]),
        (400, &json!("at [1], not a CloudEvents 1.0 event: it has no id"))
    );
    assert_eq!(server.metric("messages_ingress_total").await, Some(0.0));
}

#[tokio::test]
async fn an_ordered_route_goes_on_while_the_body_of_a_success_is_still_open() {
    let mut receiver = Receiver::present();
    let server = to_one(&receiver, "", "ordered: true").await;
    server.publish("app:shop", "first").await;
    server.publish("app:shop", "second").await;
    let (body, mut chunks) = mpsc::channel::<std::io::Result<Bytes>>(1);
    let chunks = futures_util::stream::poll_fn(move |context| chunks.poll_recv(context));
    receiver.next().await.answer(Body::from_stream(chunks));
    assert_eq!(receiver.next().await.body, "second");
    assert!(!body.is_closed());
}
