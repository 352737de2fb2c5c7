//! Starting, reloading, stopping and crashing.

use std::{collections::BTreeSet, net::TcpListener, sync::Arc};

use rustix::process::Signal;
use tokio::{sync::Mutex, task::JoinSet};

use crate::support::{Server, eventually, json_of, manifest, orders, switch_secret};

#[tokio::test]
async fn every_acknowledged_message_arrives_after_kills_under_load() {
    let mut server =
        Server::start(&manifest("Route", "both", "sources: ['app:shop'], destinations: ['app:a', 'app:b']"))
            .await;
    let acknowledged = Arc::new(Mutex::new(BTreeSet::new()));
    for round in 1..=3 {
        let mut publishers = JoinSet::new();
        for publisher in 0..16 {
            let (request, acknowledged) = (server.post("publish/app:shop"), acknowledged.clone());
            publishers.spawn(async move {
                for body in (0..100_000).map(|number| format!("{round}/{publisher}/{number}")) {
                    let Ok(response) = request.try_clone().unwrap().body(body.clone()).send().await else {
                        return;
                    };
                    assert_eq!(response.status(), 202);
                    acknowledged.lock().await.insert(body);
                }
            });
        }
        eventually("load", async || (acknowledged.lock().await.len() >= round * 300).then_some(())).await;
        server.end(Signal::KILL).await;
        publishers.join_all().await;
        server.run().await;
    }
    let mut arrived = [BTreeSet::new(), BTreeSet::new()];
    for (destination, arrived) in ["app:a", "app:b"].into_iter().zip(&mut arrived) {
        while let messages @ [_, ..] =
            server.receive(&format!("{destination}?max=1000&lease=1h")).await.as_slice()
        {
            arrived.extend(messages.iter().map(|message| message["body"].as_str().unwrap().to_owned()));
        }
    }
    assert!(arrived[0].is_superset(&*acknowledged.lock().await));
    assert_eq!(arrived[0], arrived[1], "a fan-out was stored in part");
}

#[tokio::test]
async fn sigterm_answers_waiting_receivers_and_exits_cleanly() {
    let mut server = Server::start(&orders()).await;
    server.publish("app:shop", "kept").await;
    let waiting = tokio::spawn(json_of(server.post("receive/app:nobody?wait=5m")));
    let is_waiting = async || (server.metric("receivers").await == Some(1.0)).then_some(());
    eventually("the receiver to wait", is_waiting).await;
    assert!(server.end(Signal::TERM).await.success());
    assert_eq!(waiting.await.unwrap().0, 200);
    assert!(!server.path("data/queue.db-wal").exists(), "the store was not closed");
    server.run().await;
    assert_eq!(server.receive("app:billing").await[0]["body"], "kept");
}

#[tokio::test]
async fn a_change_applies_live_and_an_invalid_or_empty_one_does_not() {
    let server = Server::start(&orders()).await;
    for broken in
        ["spec: [", "# nothing\n", &manifest("Route", "orders", "sources: ['app:shop'], destinatons: []")]
    {
        server.edit(broken, "keeping the old config").await;
        assert_eq!(server.publish("app:shop", "x").await["deliveries"], 1);
    }
    assert!(server.log().contains("destinatons"));
    assert_eq!(server.metric("route_queue_depth{route=\"orders\"}").await, Some(3.0));
    server
        .reload(&manifest("Route", "wider", "sources: ['app:shop'], destinations: ['app:a', 'app:b']"))
        .await;
    assert_eq!(server.publish("app:shop", "x").await["deliveries"], 2);
    assert!(!server.status_page("/metrics").await.contains("orders"), "a deleted Route still has series");
}

#[tokio::test]
async fn the_status_shows_a_change_that_did_not_take_effect_until_it_is_undone() {
    let server = Server::start(&orders()).await;
    server.edit(&orders().replace("sources", "sorces"), "keeping the old config").await;
    let status = server.says("status").await;
    assert!(status.contains("Invalid") && status.contains("sorces"), "{status}");
    server.reload(&orders()).await;
    assert!(!server.says("status").await.contains("Invalid"));

    std::fs::remove_file(server.path("manifests.yaml")).unwrap();
    let shows = async |text| server.says("status").await.contains(text);
    eventually("the missing file to show", async || shows("cannot read manifests.yaml").await.then_some(()))
        .await;
    server.reload(&orders()).await;
    assert!(!shows("Invalid").await);

    server.reload(&(orders() + &switch_secret("shop"))).await;
    assert!(shows("restart the switch for SwitchSecrets to take effect").await);
}

#[tokio::test]
async fn each_refusal_to_start_names_its_cause() {
    let malformed =
        Server::new(&manifest("Route", "orders", "sources: ['shop'], destinations: ['app:billing']"));
    assert!(malformed.refusal().await.contains("\"shop\" is not an address"));

    let mut exposed = Server::new(&orders());
    exposed.args = vec!["--host".into(), "0.0.0.0".into()];
    assert!(exposed.refusal().await.contains("development mode"));

    let (mut crowded, taken) = (Server::new(&orders()), TcpListener::bind("127.0.0.1:0").unwrap());
    let taken = taken.local_addr().unwrap();
    crowded.env.push(("TURNOUT_HTTP_PORT".into(), taken.port().to_string()));
    assert!(
        crowded
            .refusal()
            .await
            .contains(&format!("cannot listen on {taken} (--http-port): Address already in use"))
    );

    assert!(malformed.complains("serve manifests.yaml").await.contains("-f <PATH>"));

    let running = Server::start(&orders()).await;
    assert!(running.refusal().await.contains("another turnout process"));
    assert_eq!(running.status_page("/readyz").await, "ok\n");
}
