//! A sidecar with a queue of its own.

use rustix::process::Signal;
use turnout_wire::Priority;

use crate::{
    link::{connect, options},
    links::{await_metric, dead_letters, numbered, route, send},
    sidecar::{DEPTH, manifests, sidecar, switch},
    support::{eventually, json_of},
};

const OUTBOX: &str = "--outbox=data";

#[tokio::test]
async fn it_answers_without_the_switch_and_forwards_once_after_its_own_crash() {
    let mut switch = switch(&manifests()).await;
    let mut sidecar = sidecar(&switch, &[OUTBOX]).await;
    switch.end(Signal::KILL).await;
    let urgent = || sidecar.post("publish/app:shop").header("turnout-priority", Priority::Emergency.as_str());
    let id = json_of(urgent().body("first")).await.1["id"].clone();
    send(&connect(options(&sidecar)).await, "app:shop", numbered(9999)).await;
    sidecar.crash_and_restart().await;
    assert_eq!(sidecar.status_page("/readyz").await, "ok\n");

    switch.run().await;
    eventually("forwarding", async || switch.metric(DEPTH).await.filter(|depth| *depth > 0.0)).await;
    sidecar.crash_and_restart().await;
    await_metric(&sidecar, r#"queue_depth{state="pending"}"#, 0.0).await;
    await_metric(&sidecar, r#"queue_depth{state="attempting"}"#, 0.0).await;
    assert_eq!(switch.metric(DEPTH).await, Some(10_000.0));
    let first = sidecar.receive("app:shop/orders").await.remove(0);
    assert_eq!((&first["key"], &first["priority"], &first["hops"]), (&id, &"emergency".into(), &1.into()));
}

#[tokio::test]
async fn on_sigterm_it_waits_for_the_switch_and_empties_itself() {
    let mut switch = switch(&manifests()).await;
    let mut sidecar = sidecar(&switch, &[OUTBOX, "--drain-time=60s"]).await;
    switch.end(Signal::KILL).await;
    sidecar.publish("app:shop", "last words").await;
    sidecar.signal(Signal::TERM);
    eventually("the drain", async || sidecar.logged("draining").pop()).await;
    switch.run().await;
    assert!(sidecar.end(Signal::TERM).await.success());
    assert_eq!(switch.metric(DEPTH).await, Some(1.0));
}

#[tokio::test]
async fn what_the_switch_refuses_is_a_dead_letter_that_can_be_replayed() {
    let switch = switch(&manifests()).await;
    let sidecar = sidecar(&switch, &[OUTBOX]).await;
    sidecar.publish("app:shop/returns", "no Route yet").await;
    assert!(dead_letters(&sidecar, 1.0).await.contains("no Route takes this message from app:shop/returns"));
    switch.reload(&(manifests() + &route("returns", "app:shop/returns", "app:shop/orders", ""))).await;
    let replay = sidecar.command().args(["dlq", "replay"]).output().await.unwrap();
    assert!(replay.status.success(), "{replay:?}");
    assert_eq!(sidecar.receive("app:shop/orders?wait=1m").await[0]["source"], "app:shop/returns");
}
