//! Listing, showing, replaying and purging dead letters.

use futures_util::FutureExt;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    admin::text,
    support::{Server, json_of, manifest, orders},
};

fn denied(manifests: &str) -> String {
    manifests.to_owned() + &manifest("Policy", "closed", "rules: {deny: true}")
}

/// Makes dead letters of what waits for `address`, and returns the bodies.
async fn refuse(server: &Server, address: &str, detail: &str) -> Vec<u32> {
    let messages = server.receive(&format!("{address}?max=10000&wait=100ms")).await;
    let receipts: Vec<_> = messages.iter().map(|message| &message["receipt"]).collect();
    json_of(server.post("nack").json(&json!({"receipts": receipts, "permanent": true, "detail": detail})))
        .await;
    numbers(&messages)
}

fn numbers(messages: &[Value]) -> Vec<u32> {
    messages.iter().filter_map(|message| message["body"].as_str()?.parse().ok()).collect()
}

async fn drain(server: &Server) -> Vec<u32> {
    let messages = server.receive("app:billing?max=10000").await;
    server.settle("ack", &messages).await;
    numbers(&messages)
}

#[tokio::test]
async fn a_replay_says_what_it_kept_then_delivers_in_order_and_adds_no_copy() {
    let server = Server::start(&denied(&orders())).await;
    server.publish_numbers(0..700).await;
    let small = manifest("Policy", "small", "rules: {maxPayload: 2}");
    server.reload(&(orders() + &small)).await;
    let partial = server.attempt("dlq replay --json").await;
    let report: Value = serde_json::from_slice(&partial.stdout).unwrap();
    assert_eq!((partial.status.code(), &report["replayed"]), (Some(1), &json!(100)));
    let kept = &report["kept"][0];
    assert_eq!((&kept["count"], &kept["reason"]), (&json!(600), &json!("PAYLOAD_TOO_LARGE")));
    assert!(text(server.attempt("dlq replay").await.stdout).contains("that Policy small allows"));

    server.reload(&orders()).await;
    assert_eq!(server.says("dlq replay").await, "Replayed 600 dead letters.\n");
    assert_eq!(server.reports("dlq replay").await["replayed"], 0);
    let mut arrived = Vec::new();
    while let batch @ [_, ..] = drain(&server).await.as_slice() {
        arrived.extend_from_slice(batch);
    }
    assert_eq!(arrived, Vec::from_iter(0..700));
}

#[tokio::test]
async fn a_letter_that_dies_again_is_replayed_only_once() {
    let server = Server::start(&denied(&orders())).await;
    server.publish_numbers(0..3000).await;
    server.reload(&orders()).await;
    let mut replay = Box::pin(server.reports("dlq replay").map(|report| report["replayed"].clone()));
    let refusing = async {
        loop {
            refuse(&server, "app:billing", "no").await;
        }
    };
    assert_eq!(tokio::select! { replayed = &mut replay => replayed, never = refusing => never }, 3000);
}

#[tokio::test]
async fn no_letter_overtakes_one_that_a_full_queue_kept() {
    let bounded =
        manifest("Route", "orders", "sources: ['app:shop'], destinations: ['app:billing'], queueMax: 100");
    let server = Server::start(&denied(&bounded)).await;
    server.publish_numbers(0..3000).await;
    server.reload(&bounded).await;
    let (mut arrived, replay) =
        (Vec::new(), tokio::spawn(json_of(server.admin(Method::POST, "/v1/dead-letters/replay?all=true"))));
    while !replay.is_finished() {
        arrived.extend(drain(&server).await);
    }
    arrived.extend(drain(&server).await);
    let report = replay.await.unwrap().1;
    assert_eq!(
        (&report["kept"][0]["reason"], &report["kept"][0]["count"]),
        (&json!("QUEUE_FULL"), &json!(2900))
    );
    assert_eq!(arrived, Vec::from_iter(0..100));
}

#[tokio::test]
async fn filters_choose_what_is_listed_and_purged() {
    let route = |name, to| manifest("Route", name, &format!("sources: ['app:shop'], destinations: [{to}]"));
    let closed = manifest("Policy", "closed", "match: {routes: [audit]}, rules: {deny: true}");
    let server =
        Server::start(&(route("orders", "'app:a', 'app:b'") + &route("audit", "'app:c'") + &closed)).await;
    server.publish_numbers(0..3).await;
    refuse(&server, "app:a", "no").await;
    refuse(&server, "app:b", "no").await;
    for (filter, expected) in [
        ("--route orders", 6),
        ("--destination app:b", 3),
        ("--reason policy_denied", 3),
        ("--route orders --reason POLICY_DENIED", 0),
        ("--state expired", 0),
        ("--older-than 1h", 0),
        ("--newer-than 1h", 9),
        ("--older-than 2200-01-01T00:00Z", 9),
    ] {
        let listed =
            server.reports(&format!("dlq list {filter}")).await["deliveries"].as_array().unwrap().len();
        assert_eq!(listed, expected, "{filter}");
        assert_eq!(server.reports(&format!("dlq count {filter}")).await["matched"], expected, "{filter}");
    }
    assert_eq!(server.says("dlq purge --yes --destination app:a").await, "Purged 3 dead letters.\n");
    assert!(server.complains("dlq purge --yes 1 99").await.contains("no dead letter 99"));
    assert_eq!(server.reports("dlq purge --yes 1 3").await["purged"], 2);
    assert_eq!(server.ask("/v1/queue").await, json!({"dead_letter": 4}));
}

#[tokio::test]
async fn nothing_is_purged_that_was_not_clearly_asked_for() {
    let server = Server::start(&denied(&orders())).await;
    server.publish_numbers(0..2).await;
    let refusal = server.complains("dlq purge").await;
    assert!(refusal.contains("2 dead letters") && refusal.contains("--yes"), "{refusal}");
    let purge = |query: &str| server.admin(Method::POST, &format!("/v1/dead-letters/purge{query}"));
    assert_eq!(json_of(purge("").json(&json!({"route": "other"}))).await.0, 400);
    assert_eq!(json_of(purge("?all=true&rout=other")).await.0, 400);
    let through = server.ask("/v1/dead-letters/count").await["through"].clone();
    server.publish_numbers(2..5).await;
    assert_eq!(json_of(purge(&format!("?all=true&through={through}"))).await.1["purged"], 2);
    assert_eq!(server.ask("/v1/queue").await, json!({"dead_letter": 3}));
}

#[tokio::test]
async fn a_letter_is_shown_as_text_and_its_body_can_be_had_exactly() {
    let (server, body) = (Server::start(&orders()).await, "one\n\u{1b}[2Jtwo");
    let publish = server
        .post("publish/app:shop")
        .header("turnout-kind", "k\u{9b}\u{202e}".as_bytes())
        .header("idempotency-key", "a/1");
    let id = json_of(publish.body(body)).await.1["id"].as_str().unwrap().to_owned();
    refuse(&server, "app:billing", "bad\r\n\u{1b}]0;title\u{7}").await;
    for line in
        ["dlq list", "dlq count", "dlq show 1", "dlq show 1 --json", "trace a/1", "queue --state dead_letter"]
    {
        let shown = server.says(line).await;
        assert!(shown.contains(r"bad\r\n\u001b]0;title\u0007"), "{line}: {shown}");
        assert!(shown.chars().all(|letter| matches!(letter, '\n' | ' '..='~')), "{line}: {shown:?}");
    }
    assert_eq!(server.says(&format!("dlq show {id} --body")).await, body);
    assert_eq!(server.reports("dlq show 1").await["message"]["kind"], "k\u{9b}\u{202e}");
    assert_eq!(server.reports(&format!("dlq replay {id}")).await["replayed"], 1);
    assert!(server.complains("dlq show 1").await.contains("no dead letter 1"));
}

#[tokio::test]
async fn listings_give_the_start_of_an_error_page_and_show_gives_all_of_it() {
    let server = Server::start(&orders()).await;
    server.publish("app:shop", "1").await;
    refuse(&server, "app:billing", &format!("<html> {} the end", "é".repeat(150))).await;
    for listing in ["dlq list", "dlq count", "queue --state dead_letter"] {
        let table = server.says(listing).await;
        assert!(table.contains("<html> éé") && table.contains("é…") && !table.contains("the end"), "{table}");
    }
    assert!(server.says("dlq show 1").await.contains("the end"));
}

#[tokio::test]
async fn a_misspelt_filter_does_not_pass_for_an_empty_queue() {
    let server = Server::start(&orders()).await;
    for command in ["dlq list", "dlq replay", "queue"] {
        let notes = async |filter| text(server.attempt(&format!("{command} {filter}")).await.stderr);
        assert_eq!(notes("--route ordrs").await, "note: there is no Route ordrs in force\n");
        assert!(notes("--destination app:biling").await.contains("has the destination app:biling"));
        assert_eq!(notes("--route orders --destination app:billing").await, "");
    }
}
