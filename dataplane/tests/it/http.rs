//! The HTTP API.

use reqwest::{Certificate, RequestBuilder};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{
    Server, eventually, http_client, json_of, key_of, manifest, orders, switch_secret, token_of,
};

async fn assert_refused(request: RequestBuilder, status: u16, code: &str, cause: &str) {
    let (found, answer) = json_of(request).await;
    assert_eq!((found.as_u16(), answer["code"].as_str()), (status, Some(code)), "{answer}");
    assert!(answer["message"].as_str().unwrap().contains(cause), "{answer}");
}

fn secured() -> String {
    orders() + &switch_secret("shop") + &switch_secret("billing")
}

#[tokio::test]
async fn a_message_arrives_as_it_was_published_and_an_ack_is_final() {
    let mut server = Server::start(&orders()).await;
    let request =
        server.post("publish/app:shop").header("content-type", "application/json").body("{\"n\": 1}");
    let request = request
        .header("turnout-kind", "order")
        .header("turnout-priority", "high")
        .header("turnout-header-region", "west");
    let (_, answer) = json_of(request).await;
    assert_eq!(answer, json!({"id": answer["id"], "deliveries": 1, "duplicate": false}));
    server.publish("app:shop", vec![0xff, 0, 0xfe]).await;

    let messages = server.receive("app:billing?max=10").await;
    let expected = json!({
        "receipt": messages[0]["receipt"], "id": answer["id"], "source": "app:shop", "route": "orders", "attempt": 1,
        "kind": "order", "priority": "high", "contentType": "application/json", "hops": 1,
        "headers": {"region": "west"}, "body": "{\"n\": 1}",
    });
    assert_eq!(messages[0], expected);
    assert_eq!((&messages[1]["body"], &messages[1]["bodyBase64"]), (&Value::Null, &json!("/wD+")));

    assert_eq!(server.settle("ack", &messages[..1]).await, json!({"settled": 1, "stale": 0}));
    server.crash_and_restart().await;
    assert_eq!(server.settle("ack", &messages).await, json!({"settled": 0, "stale": 2}));
    assert_eq!(server.receive("app:billing?max=10").await.len(), 1);
}

#[tokio::test]
async fn an_unsettled_or_nacked_delivery_comes_back() {
    let spec = "sources: ['app:shop'], destinations: ['app:billing'], retry: {backoff: [50ms]}";
    let server = Server::start(&manifest("Route", "orders", spec)).await;
    server.publish("app:shop", "x").await;
    assert_eq!(server.receive("app:billing?lease=50ms").await[0]["attempt"], 1);
    let again = server.receive("app:billing?wait=1m").await;
    assert_eq!(again[0]["attempt"], 2);
    server.settle("nack", &again).await;
    assert_eq!(server.receive("app:billing?wait=1m").await[0]["attempt"], 3);
}

#[tokio::test]
async fn an_idempotency_key_holds_across_a_crash() {
    let mut server = Server::start(&orders()).await;
    let keyed =
        |server: &Server| json_of(server.post("publish/app:shop").header("idempotency-key", "order-1"));
    let (_, first) = keyed(&server).await;
    server.crash_and_restart().await;
    assert_eq!(keyed(&server).await.1, json!({"id": first["id"], "deliveries": 0, "duplicate": true}));
    assert_eq!(server.receive("app:billing?max=10").await.len(), 1);
}

#[tokio::test]
async fn a_batch_carries_attachments_and_answers_for_each_message() {
    let spec = "sources: ['app:shop'], destinations: ['app:billing'], queueMax: 2";
    let server = Server::start(&manifest("Route", "orders", spec)).await;
    let files = json!([{"filename": "a.png", "mime": "image/png", "dataBase64": "AAEC"}]);
    let batch = json!({"messages": [{"body": "one", "attachments": files}, {"bodyBase64": "dHdv"}, {"body": "three"}]});
    let (status, answer) = json_of(server.post("batch/app:shop").json(&batch)).await;
    assert_eq!((status.as_u16(), &answer["results"][2]["code"]), (207, &json!("QUEUE_FULL")));
    assert_refused(server.post("publish/app:shop"), 429, "QUEUE_FULL", "queueMax of 2").await;
    let messages = server.receive("app:billing?max=10").await;
    assert_eq!(
        (&messages[0]["attachments"], &messages[1]["body"], messages.len()),
        (&files, &json!("two"), 2)
    );
}

#[tokio::test]
async fn a_client_acts_only_as_its_own_endpoints() {
    let server = Server::start(&secured()).await;
    let by = |name, path| server.post(path).bearer_auth(token_of(name));
    assert_refused(server.post("publish/app:shop"), 401, "UNAUTHENTICATED", "Bearer").await;
    assert_refused(
        server.post("publish/app:shop").bearer_auth(key_of("shop")),
        401,
        "UNAUTHENTICATED",
        "token",
    )
    .await;
    assert_refused(by("billing", "publish/app:shop"), 403, "FORBIDDEN", "SwitchSecret billing").await;
    assert_refused(by("shop", "receive/app:billing"), 403, "FORBIDDEN", "app:billing").await;
    assert_refused(by("billing", "publish/app:billing"), 404, "NO_ROUTE", "app:billing").await;

    assert_eq!(json_of(by("shop", "publish/app:shop").body("confidential")).await.0, 202);
    let receipts = json!({"receipts": [json_of(by("billing", "receive/app:billing")).await.1["messages"][0]["receipt"]]});
    assert_eq!(json_of(by("shop", "ack").json(&receipts)).await.1["settled"], 0);
    assert_eq!(json_of(by("billing", "ack").json(&receipts)).await.1["settled"], 1);
}

#[tokio::test]
async fn withdrawing_a_key_ends_a_waiting_receive() {
    let server = Server::start(&secured()).await;
    let request = server.post("receive/app:billing?wait=5m").bearer_auth(token_of("billing"));
    let waiting = tokio::spawn(assert_refused(request, 401, "UNAUTHENTICATED", "withdrawn"));
    eventually("the receiver to wait", async || {
        (server.metric("receivers").await == Some(1.0)).then_some(())
    })
    .await;
    server.reload(&(orders() + &switch_secret("shop"))).await;
    waiting.await.unwrap();
}

#[tokio::test]
async fn tls_is_served_and_a_renewed_certificate_applies_live() {
    let mut server = Server::new(&secured());
    let first = server.use_tls();
    server.run().await;
    let url = format!("https://localhost:{}/v1/publish/app:shop", server.address("http").port());
    let accepted = async |authority: &str| {
        let client = http_client().tls_certs_only([Certificate::from_pem(authority.as_bytes()).unwrap()]);
        let response = client.build().unwrap().post(&url).bearer_auth(token_of("shop")).send().await;
        response.is_ok_and(|response| response.status() == 202)
    };
    assert!(accepted(&first).await);
    let second = server.use_tls();
    eventually("the new certificate", async || accepted(&second).await.then_some(())).await;
    assert!(!accepted(&first).await);
}

#[tokio::test]
async fn development_mode_refuses_web_pages() {
    let server = Server::start(&orders()).await;
    for (name, value) in
        [("origin", "https://example.org"), ("sec-fetch-site", "cross-site"), ("host", "example.org:8880")]
    {
        assert_refused(server.post("publish/app:shop").header(name, value), 403, "FORBIDDEN", "web pages")
            .await;
    }
    assert!(server.receive("app:billing").await.is_empty());
}

#[tokio::test]
async fn a_receive_by_get_is_told_to_use_post() {
    let server = Server::start(&orders()).await;
    let url = format!("http://{}/v1/receive/app:billing", server.address("http"));
    assert_refused(
        http_client().build().unwrap().get(url),
        405,
        "BAD_REQUEST",
        "does not take GET: use POST",
    )
    .await;
}

#[tokio::test]
async fn a_malformed_request_names_its_fault_and_harms_nobody() {
    let server = Server::start(&(orders() + &manifest("Switch", "default", "maxMessage: 1Ki"))).await;
    let publish = || server.post("publish/app:shop");
    for (request, cause) in [
        (server.post("publish/shop"), "is not an address"),
        (publish().header("turnout-priority", "urgent"), "turnout-priority"),
        (publish().header("turnout-ttl", "soon"), "turnout-ttl"),
        (server.post("receive/app:billing?max=0"), "max"),
        (server.post("receive/app:billing?wait=9999years"), "wait"),
        (server.post("receive/app:billing?wiat=1s"), "wiat"),
        (server.post("ack").body("{"), "JSON"),
        (server.post("ack").body("{\"receipts\": [\"zz\"]}"), "not a receipt"),
        (server.post("batch/app:shop").body("{\"messages\": [{\"bdy\": \"\"}]}"), "bdy"),
        (server.post("batch/app:shop").json(&json!({"messages": vec![json!({}); 10_001]})), "10000"),
    ] {
        assert_refused(request, 400, "BAD_REQUEST", cause).await;
    }
    assert_refused(publish().body(vec![0; 1025]), 413, "PAYLOAD_TOO_LARGE", "1024").await;
    assert_refused(server.post("publsh/app:shop"), 404, "NOT_FOUND", "publsh").await;

    let (mut noise, mut answer) = (TcpStream::connect(server.address("http")).await.unwrap(), String::new());
    noise.write_all(b"\x02\x01 not HTTP\r\n\r\n").await.unwrap();
    noise.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 400"));
    server.publish("app:shop", vec![b'x'; 1024]).await;
    assert_eq!(server.receive("app:billing?max=10").await.len(), 1);
}
