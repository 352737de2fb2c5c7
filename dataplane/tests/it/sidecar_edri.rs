//! EDRI routers behind a sidecar, frame by frame.

use rustix::process::Signal;

use crate::{
    edri_support::{Peer, V1, V2, new_id, until_counted, until_metric},
    sidecar::{manifests, sidecar, switch},
    support::{eventually, manifest},
};

const HELD: &str = "sidecar_edri_held_bytes";

#[tokio::test]
async fn a_connection_outlives_the_switch_and_what_it_sent_meanwhile_arrives_once() {
    let mut switch = switch(&manifests()).await;
    let sidecar = sidecar(&switch, &[]).await;
    let (mut old, mut new) = (Peer::join(&sidecar, V1).await, Peer::join(&sidecar, V2).await);
    new.expect_nothing().await;
    old.demand("demands").await;
    old.send(new.id, "before").await;
    new.expect(&["demands", "before"]).await;
    new.send_acked(old.id, "before").await;
    old.expect(&["before"]).await;
    until_metric(&switch, r#"queue_depth{state="attempting"}"#, 0).await;

    switch.end(Signal::KILL).await;
    old.send(new.id, "during").await;
    let during = new.send(old.id, "during").await;
    switch.run().await;
    assert_eq!(new.ack().await, during);
    old.expect(&["during"]).await;
    old.expect_nothing().await;
    // Version 2 drops repeats itself, and the DEMANDS are sent again.
    let mut heard = Vec::new();
    while !["demands", "during"].iter().all(|body| heard.contains(&body.to_string())) {
        heard.push(new.receive().await);
    }
}

#[tokio::test]
async fn a_version_1_router_s_last_events_arrive_after_it_has_left() {
    let mut switch = switch(&manifests()).await;
    let sidecar = sidecar(&switch, &[]).await;
    let mut receiver = Peer::join(&sidecar, V2).await;
    receiver.expect_nothing().await;
    until_metric(&switch, r#"queue_depth{state="attempting"}"#, 0).await;
    switch.end(Signal::TERM).await;
    let mut sender = Peer::join(&sidecar, V1).await;
    sender.send(receiver.id, "last words").await;
    sender.leave().await;
    switch.run().await;
    receiver.expect(&["last words"]).await;
}

#[tokio::test]
async fn a_version_2_router_is_read_past_the_bound_and_then_asked_to_resend() {
    let mut switch = switch(&manifests()).await;
    let sidecar = sidecar(&switch, &[]).await;
    switch.end(Signal::KILL).await;
    let (mut router, large) = (Peer::join(&sidecar, V2).await, "x".repeat(1 << 20));
    router.send(router.id, "small").await;
    until_counted(&sidecar, HELD).await;
    for _ in 0..17 {
        router.send(router.id, &large).await;
    }
    until_metric(&sidecar, HELD, 0).await;
    switch.run().await;
    router.until_half_closed().await;
    assert!(router.acks.is_empty());
    Peer::rejoin(&sidecar, V2, router.leave().await).await.expect_nothing().await;
}

#[tokio::test]
async fn an_event_too_large_for_the_switch_is_dropped_and_the_connection_kept() {
    let switch = switch(&(manifests() + &manifest("Switch", "default", "maxMessage: 1Ki"))).await;
    let sidecar = sidecar(&switch, &[]).await;
    let mut router = Peer::join(&sidecar, V2).await;
    router.send_acked(new_id(), &"x".repeat(2000)).await;
    router.expect_nothing().await;
    assert_eq!(sidecar.metric("sidecar_edri_lost_total").await, Some(1.0));
}

#[tokio::test]
async fn a_stopping_sidecar_closes_only_its_own_direction_and_carries_what_still_comes() {
    let switch = switch(&manifests()).await;
    let mut sidecar = sidecar(&switch, &[]).await;
    let (mut receiver, mut sender) = (Peer::of(&switch, "shop", V2).await, Peer::join(&sidecar, V1).await);
    sidecar.signal(Signal::TERM);
    sender.until_half_closed().await;
    sender.send(receiver.id, "unaware").await;
    sender.leave().await;
    receiver.expect(&["unaware"]).await;
    eventually("the sidecar to stop", async || sidecar.logged("stopped").pop()).await;
    assert!(sidecar.end(Signal::TERM).await.success());
}
