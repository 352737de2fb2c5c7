//! `turnout sidecar` in front of a switch that wants a key and TLS.

use std::fs;

use reqwest::StatusCode;
use rustix::process::Signal;
use serde_json::json;
use turnout_client::{Client, Error, Flow};
use turnout_wire::{Code, Message, Outcome, Uuid, link::Publish};

use crate::{
    link::{PATIENCE, connect, options, shop},
    links::{await_metric, numbered, route, send, take},
    support::{Server, eventually, json_of, key_of, manifest, soon, switch_secret},
};

pub const DEPTH: &str = r#"route_queue_depth{route="orders"}"#;

/// The shop's messages come back to it, so that one sidecar can test both ways.
pub fn manifests() -> String {
    switch_secret("shop") + &route("orders", "app:shop", "app:shop/orders", "")
}

pub async fn switch(manifests: &str) -> Server {
    let mut switch = Server::new(manifests);
    switch.use_tls();
    switch.run().await;
    switch
}

/// Not yet running.
fn sidecar_of(switch: &Server, args: &[&str]) -> Server {
    let mut sidecar = Server::new("");
    fs::write(sidecar.path("keys"), key_of("shop")).unwrap();
    fs::copy(switch.path("tls.crt"), sidecar.path("ca.crt")).unwrap();
    (sidecar.verb, sidecar.source) = ("sidecar", ["--key-file=keys", "--ca-file=ca.crt"]);
    sidecar.env.push(("TURNOUT_SERVER".into(), format!("localhost:{}", switch.address("link").port())));
    sidecar.args = args.iter().map(|arg| arg.to_string()).collect();
    sidecar
}

pub async fn sidecar(switch: &Server, args: &[&str]) -> Server {
    let mut sidecar = sidecar_of(switch, args);
    sidecar.run().await;
    await_metric(&sidecar, "sidecar_connected", 1.0).await;
    sidecar
}

#[tokio::test]
async fn plain_http_publishes_receives_and_settles_as_the_switch_secret() {
    let switch = switch(&manifests()).await;
    let sidecar = sidecar(&switch, &[]).await;
    assert_eq!(sidecar.receive("app:shop/orders").await.len(), 0);
    let id = sidecar.publish("app:shop", "one").await["id"].clone();
    sidecar.publish("app:shop", "two").await;
    assert_eq!(switch.metric(DEPTH).await, Some(2.0));

    let messages = sidecar.receive("app:shop/orders?max=5").await;
    assert_eq!((messages.len(), &messages[0]["id"]), (2, &id));
    assert_eq!(sidecar.settle("ack", &messages[..1]).await, json!({"settled": 1, "stale": 0}));
    assert_eq!(switch.metric(DEPTH).await, Some(1.0));
    assert_eq!(sidecar.settle("nack", &messages).await, json!({"settled": 1, "stale": 1}));

    for path in ["publish/app:billing", "receive/app:billing", "receive/app:billing?wait=1m"] {
        let (status, answer) = json_of(sidecar.post(path)).await;
        assert_eq!(status, StatusCode::FORBIDDEN, "{path}: {answer}");
    }
    let from_a_page = sidecar.post("publish/app:shop").header("origin", "https://example.org");
    assert_eq!(json_of(from_a_page).await.0, StatusCode::FORBIDDEN);
}

#[tokio::test]
async fn requests_ride_out_crashes_of_the_switch_and_make_no_duplicates() {
    let mut switch = switch(&manifests()).await;
    let sidecar = sidecar(&switch, &[]).await;
    let done = std::cell::Cell::new(false);
    let publisher = async || {
        let mut count = 0;
        while !done.get() {
            sidecar.publish("app:shop", "order").await;
            count += 1;
        }
        count
    };
    let crashes = async {
        for _ in 0..3 {
            eventually("traffic", async || {
                switch.metric("messages_ingress_total").await.filter(|n| *n > 50.0)
            })
            .await;
            switch.crash_and_restart().await;
        }
        done.set(true);
    };
    let (counts, ()) = tokio::join!(futures_util::future::join_all((0..8).map(|_| publisher())), crashes);
    assert_eq!(switch.metric(DEPTH).await, Some(counts.into_iter().sum::<u32>().into()));
}

#[tokio::test]
async fn a_request_fails_clearly_after_the_stated_time_and_never_arrives_later() {
    let mut switch = switch(&manifests()).await;
    let sidecar = sidecar(&switch, &["--give-up-after=1s"]).await;
    switch.end(Signal::KILL).await;
    await_metric(&sidecar, "sidecar_connected", 0.0).await;
    let (publish, receive) =
        tokio::join!(json_of(sidecar.post("publish/app:shop")), json_of(sidecar.post("receive/app:shop")));
    for ((status, answer), advice) in [(publish, "nothing was sent"), (receive, "try again")] {
        let message = answer["message"].as_str().unwrap();
        assert_eq!(status, StatusCode::SERVICE_UNAVAILABLE);
        assert!(message.contains("within 1s") && message.contains(advice), "{message}");
    }
    assert!(sidecar.status_page("/readyz").await.contains("cannot connect to localhost"));
    switch.run().await;
    await_metric(&sidecar, "sidecar_connected", 1.0).await;
    assert_eq!(switch.metric(DEPTH).await, Some(0.0));
}

#[tokio::test]
async fn a_link_client_s_resend_is_harmless_even_to_a_new_sidecar() {
    let switch = switch(&manifests()).await;
    let mut sidecar = sidecar(&switch, &[]).await;
    let batch = Publish { seq: 7, oldest_unanswered: 7, source: shop(), messages: numbered(3) };
    let mut answers = Vec::new();
    for _ in 0..2 {
        let client = Client::start_as(options(&sidecar), Uuid::max());
        answers.push(soon(client.relay(batch.clone()).await.unwrap()).await.unwrap());
        sidecar.crash_and_restart().await;
    }
    assert!(matches!(answers[0][..], [Outcome::Accepted { .. }, _, _]) && answers[0] == answers[1]);
    assert_eq!(switch.metric(DEPTH).await, Some(3.0));
}

#[tokio::test]
async fn a_link_client_keeps_its_connection_and_subscription_across_a_restart() {
    let mut switch = switch(&manifests()).await;
    let sidecar = sidecar(&switch, &[]).await;
    let client = connect(options(&sidecar)).await;
    let mut status = client.status();
    let restart = async {
        await_metric(&switch, "receivers", 1.0).await;
        status.mark_unchanged();
        switch.crash_and_restart().await;
        send(&client, "app:shop", numbered(5000)).await
    };
    let (taken, _) = tokio::join!(take(&client, "app:shop/orders", 5000), restart);
    assert!(
        taken.into_iter().map(|each| each.message.body).eq(numbered(5000).into_iter().map(|each| each.body))
    );
    assert!(!status.has_changed().unwrap());

    let forbidden = async {
        client.subscribe("app:billing".parse().unwrap(), PATIENCE, Flow::Manual).await?.next().await
    };
    assert!(matches!(soon(forbidden).await, Err(Error::Refused(fault)) if fault.code == Code::Forbidden));
    client.close().await.unwrap();
    assert_eq!(switch.metric(DEPTH).await, Some(0.0));
}

#[tokio::test]
async fn a_rotation_is_followed_while_running_and_voids_no_lease() {
    let (old, new) = (key_of("shop"), key_of("rotated"));
    let with_keys = |keys: &str| manifests().replace(&old, &format!("{keys:?}"));
    let mut switch = switch(&with_keys(&format!("{new}\n{old}"))).await;
    let sidecar = sidecar(&switch, &[]).await;
    sidecar.publish("app:shop", "before").await;
    let held = sidecar.receive("app:shop/orders?lease=1h").await;
    let reloads = async |count| {
        eventually("a reload", async || sidecar.logged("credentials reloaded").get(count).cloned()).await
    };

    fs::write(sidecar.path("keys"), "too short").unwrap();
    await_metric(&sidecar, "config_reload_failures_total", 1.0).await;
    fs::write(sidecar.path("keys"), &new).unwrap();
    reloads(0).await;
    await_metric(&switch, r#"connections{interface="link"}"#, 2.0).await;
    assert_eq!(sidecar.settle("ack", &held).await["settled"], 1);
    await_metric(&switch, r#"connections{interface="link"}"#, 1.0).await;

    switch.reload(&with_keys(&new)).await;
    fs::write(sidecar.path("ca.crt"), switch.use_tls()).unwrap();
    switch.crash_and_restart().await;
    reloads(1).await;
    sidecar.publish("app:shop", "after").await;
}

#[tokio::test]
async fn the_switch_s_largest_message_is_the_sidecar_s() {
    let switch = switch(&(manifests() + &manifest("Switch", "default", "maxMessage: 1Ki"))).await;
    let sidecar = sidecar(&switch, &[]).await;
    let (status, answer) = json_of(sidecar.post("publish/app:shop").body(vec![0; 1025])).await;
    assert_eq!(status, StatusCode::PAYLOAD_TOO_LARGE, "{answer}");
    let client = connect(options(&sidecar)).await;
    send(&client, "app:shop", vec![Message::new(vec![0; 1024])]).await;
    assert_eq!(client.welcome().borrow().unwrap().max_message, 1024);
}

#[tokio::test]
async fn it_will_not_start_off_loopback_or_on_a_bad_address() {
    let switch = switch(&manifests()).await;
    for (flag, cause) in
        [("--host=0.0.0.0", "use a loopback address"), ("--server=switch", "write host:port")]
    {
        assert!(sidecar_of(&switch, &[flag]).refusal().await.contains(cause), "{flag}");
    }
}

#[tokio::test]
async fn a_sidecar_takes_no_receiver_for_a_misspelt_one() {
    let switch = switch(&manifests()).await;
    let sidecar = sidecar(&switch, &[]).await;
    sidecar.says(&format!("recv app:shop/orders --wait 1ms --server {}", sidecar.address("link"))).await;
    assert!(!sidecar.log().contains("no Route delivers"));
}
