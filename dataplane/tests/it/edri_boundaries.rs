//! A SwitchSecret is a boundary between EDRI routers.

use turnout_client::net::NetError;
use turnout_wire::{Uuid, frame::FrameType};

use crate::{
    edri_support::*,
    support::{Server, json_of, key_of, manifest, switch_secret, token_of},
};

fn tenants() -> String {
    switch_secret("a") + &switch_secret("b")
}

fn a_to_b(more: &str) -> String {
    tenants()
        + &manifest("Route", "a-to-b", &format!("sources: ['edri:a'], destinations: ['edri:b'], {more}"))
}

#[tokio::test]
async fn without_a_route_neither_events_nor_demands_cross() {
    let server = Server::start(&tenants()).await;
    let (mut a, mut b) = (Peer::of(&server, "a", V2).await, Peer::of(&server, "b", V2).await);
    a.demand("of a").await;
    a.frame(FrameType::LastEvents, Uuid::nil(), "replay").await;
    a.send_acked(b.id, "event").await;
    b.expect_nothing().await;
    Peer::of(&server, "b", V1).await.expect_nothing().await;
    Peer::of(&server, "a", V1).await.expect(&["of a"]).await;
    assert_eq!(server.metric(&dropped("no_route")).await, Some(1.0));
}

#[tokio::test]
async fn events_follow_a_route_and_demands_go_against_it_as_soon_as_it_exists() {
    let server = Server::start(&tenants()).await;
    let (mut a, mut b) = (Peer::of(&server, "a", V2).await, Peer::of(&server, "b", V2).await);
    for (peer, demands) in [(&mut a, "of a"), (&mut b, "of b")] {
        peer.demand(demands).await;
        peer.expect_nothing().await;
    }
    server.reload(&a_to_b("")).await;
    a.expect(&["of b"]).await;
    b.send_acked(a.id, "against the Route").await;
    b.frame(FrameType::LastEvents, Uuid::nil(), "replay for b").await;
    a.expect(&["replay for b"]).await;
    a.demand("more of a").await;
    a.send_acked(b.id, "along the Route").await;
    b.expect(&["along the Route"]).await;

    server.reload(&(a_to_b("") + &switch_secret("c"))).await;
    a.expect_nothing().await;
    server.reload(&tenants()).await;
    a.send_acked(b.id, "too late").await;
    b.expect_nothing().await;
}

#[tokio::test]
async fn a_routes_priority_does_not_reorder_events_and_notices() {
    let back = manifest("Route", "b-to-a", "sources: ['edri:b'], destinations: ['edri:a']");
    let server = Server::start(&(a_to_b("priority: bulk") + &back)).await;
    let (mut a, mut b) = (Peer::of(&server, "a", V1).await, Peer::of(&server, "b", V2).await);
    // More than a router is given at once, so that a backlog forms.
    for _ in 0..5000 {
        a.queue(new_id(), b.id, "event");
    }
    a.demand("of a").await;
    a.send(b.id, "last").await;
    until_metric(&server, "messages_ingress_total", 5002).await;
    b.expect(&["event"; 5000]).await;
    b.expect(&["of a", "last"]).await;
}

#[tokio::test]
async fn a_policy_applies_to_events_and_not_to_demands() {
    let policy = manifest("Policy", "small", "rules: {maxPayload: 8}");
    let server = Server::start(&(a_to_b("") + &policy)).await;
    let (mut a, mut b) = (Peer::of(&server, "a", V2).await, Peer::of(&server, "b", V2).await);
    b.demand("longer than the Policy allows").await;
    a.expect(&["longer than the Policy allows"]).await;
    a.send_acked(b.id, "longer than the Policy allows").await;
    a.send_acked(b.id, "short").await;
    b.expect(&["short"]).await;
    assert_eq!(server.metric("dead_letters_total{reason=\"PAYLOAD_TOO_LARGE\"}").await, Some(1.0));
}

#[tokio::test]
async fn no_other_switch_secret_takes_over_an_id_or_a_mailbox() {
    let mut server = Server::start(&tenants()).await;
    let mut a = Peer::of(&server, "a", V2).await;
    let id = a.id;
    let assert_refused = async |server: &Server| {
        let attempt = Peer::dial(port(server, V2), V2, key_of("b").as_bytes(), id).await;
        assert!(matches!(attempt, Err(NetError::Closed)));
    };
    assert_refused(&server).await;
    a.send_acked(id, "private").await;
    server.crash_and_restart().await;
    assert_refused(&server).await;
    assert_eq!(
        server.logged("refused an EDRI router")[0]["cause"],
        "its router id belongs to SwitchSecret a"
    );
    let over_http = server.post(&format!("receive/edri:a/{id}")).bearer_auth(token_of("a"));
    assert_eq!(json_of(over_http).await.1["code"], "FORBIDDEN");
    Peer::dial(port(&server, V1), V1, key_of("a").as_bytes(), id).await.unwrap().expect(&["private"]).await;
}

#[tokio::test]
async fn a_withdrawn_key_is_cut_off_by_half_close_and_sends_nothing_more() {
    let server = Server::start(&a_to_b("")).await;
    let (mut a, mut b) = (Peer::of(&server, "a", V1).await, Peer::of(&server, "b", V2).await);
    server.reload(&a_to_b("").replace(&key_of("a"), &key_of("new"))).await;
    a.until_half_closed().await;
    a.send(b.id, "with the old key").await;
    a.leave().await;
    until_metric(&server, &dropped("disconnected"), 1).await;
    Peer::of(&server, "new", V1).await.send(b.id, "with the new key").await;
    b.expect(&["with the new key"]).await;
}

#[tokio::test]
async fn two_switch_secrets_with_one_key_are_refused() {
    let refusal = Server::new(&tenants().replace(&key_of("b"), &key_of("a"))).refusal().await;
    assert!(refusal.contains("has the same key"), "{refusal}");
}

#[tokio::test]
async fn an_id_from_development_mode_is_free_once_there_are_keys() {
    let mut server = Server::start(&switch("")).await;
    let id = Peer::join(&server, V2).await.id;
    server.reload(&tenants()).await;
    server.crash_and_restart().await;
    Peer::dial(port(&server, V2), V2, key_of("a").as_bytes(), id).await.unwrap().expect_nothing().await;
}
