//! From the queue to a plugin: what is in flight, and how each attempt ends.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use turnout_wire::plugin::{Capabilities, DeliveryResult, Frame, Hello};

use super::{STRAYS, hello, radio, radio_with};
use crate::support::{Server, eventually};

const ATTEMPTING: &str = "queue_depth{state=\"attempting\"}";
const DELIVERED: &str = "route_messages_total{route=\"out\"}";

/// The reason, attempts and detail of each, oldest first, once there are `count`.
async fn dead_letters(server: &Server, count: usize) -> Vec<Value> {
    let listed = async || {
        let mut list = server.ask("/v1/queue?state=dead_letter").await;
        Some(std::mem::take(list["deliveries"].as_array_mut()?)).filter(|letters| letters.len() == count)
    };
    let letters = eventually("the dead letters", listed).await.into_iter().rev();
    letters.map(|letter| json!([letter["reason"], letter["attempts"], letter["detail"]])).collect()
}

async fn publish_all(server: &Server, bodies: &[&'static str]) {
    for body in bodies {
        server.publish("app:desk", *body).await;
    }
}

#[tokio::test]
async fn a_message_with_no_kind_goes_as_text_and_what_no_plugin_can_take_is_a_dead_letter() {
    let server = Server::start(&radio("concurrency: 1")).await;
    let capabilities = Capabilities { max_payload: Some(10), ..Capabilities::default() };
    let mut plugin =
        server.plugin_socket("radio").await.greet(Hello { capabilities, ..hello("radio") }).await;
    server.publish("app:desk", &b"\xff\xfe"[..]).await;
    publish_all(&server, &["eleven byte", "plain"]).await;
    server.post("publish/app:desk").header("Turnout-Kind", "location").body("51,0").send().await.unwrap();
    for (body, kind) in [("plain", "text"), ("51,0", "location")] {
        let send = plugin.expect(body).await;
        assert_eq!((&*send.endpoint, &*send.kind), ("valley", kind));
        plugin.confirm(&send).await;
    }
    assert_eq!(
        dead_letters(&server, 2).await,
        [
            json!(["DESTINATION_REFUSED", 1, "a plugin takes only text, and the body is not UTF-8"]),
            json!(["PAYLOAD_TOO_LARGE", 0, "a body of 11 bytes is over the 10 that the destination allows"]),
        ]
    );
}

#[tokio::test]
async fn sends_in_flight_are_bounded_and_results_may_come_in_any_order() {
    let server = Server::start(&radio("concurrency: 2")).await;
    publish_all(&server, &["a", "b", "c", "d"]).await;
    let mut plugin = server.plugin("radio").await;
    let (a, b) = (plugin.expect("a").await, plugin.expect("b").await);
    assert_eq!(server.metric(ATTEMPTING).await, Some(2.0));
    plugin.confirm(&b).await;
    plugin.expect("c").await;
    assert_eq!((server.metric(ATTEMPTING).await, server.metric(DELIVERED).await), (Some(2.0), Some(1.0)));
    plugin.confirm(&a).await;
    plugin.expect("d").await;
}

#[tokio::test]
async fn an_absent_or_slow_plugin_costs_no_attempt() {
    let server = Server::start(&radio_with("timeout: 3s", "retry: {maxAttempts: 1}", "")).await;
    let bodies = ["a", "b", "c", "d"];
    publish_all(&server, &bodies).await;
    let mut plugin = server.plugin("radio").await;
    // One at a time, as the SDK does, so the last has been out for longer than the timeout.
    for body in bodies {
        let send = plugin.expect(body).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        plugin.confirm(&send).await;
    }
    server.until_metric(DELIVERED, 4.0).await;
}

#[tokio::test]
async fn a_plugin_that_does_not_read_is_given_no_more_and_costs_no_more_attempts() {
    let server =
        Server::start(&radio_with("timeout: 1s, concurrency: 1", "retry: {backoff: [1ms]}", "")).await;
    let mut plugin = server.plugin("radio").await;
    let large = "x".repeat(4 << 20);
    server.publish("app:desk", large.clone()).await;
    server.until_metric("retries_total", 1.0).await;
    server.publish("app:desk", "behind it").await;
    assert_eq!(server.metric(ATTEMPTING).await, Some(0.0));
    assert_ne!(plugin.expect(&large).await.corr, plugin.expect(&large).await.corr);
}

#[tokio::test]
async fn a_plugin_that_never_answers_exhausts_the_attempts() {
    let server =
        Server::start(&radio_with("timeout: 1s", "retry: {maxAttempts: 2, backoff: [1ms]}", "")).await;
    let _plugin = server.plugin("radio").await;
    server.publish("app:desk", "ignored").await;
    let expected = json!(["RETRY_EXHAUSTED", 2, "the plugin did not answer within 1s"]);
    assert_eq!(dead_letters(&server, 1).await, [expected]);
}

#[tokio::test]
async fn a_late_result_confirms_nothing() {
    let server = Server::start(&radio_with("timeout: 2s", "retry: {backoff: [1ms]}", "")).await;
    let mut plugin = server.plugin("radio").await;
    server.publish("app:desk", "slow").await;
    let (first, second) = (plugin.expect("slow").await, plugin.expect("slow").await);
    plugin.confirm(&first).await;
    server.until_metric(STRAYS, 1.0).await;
    assert_eq!(server.metric(DELIVERED).await, Some(0.0));
    plugin.confirm(&second).await;
    server.until_metric(DELIVERED, 1.0).await;
}

#[tokio::test]
async fn a_failure_follows_the_route_s_own_schedule_and_keeps_the_plugin_s_words() {
    let server = Server::start(&radio_with("", "retry: {maxAttempts: 2, backoff: [1ms]}", "")).await;
    let mut plugin = server.plugin("radio").await;
    server.publish("app:desk", "lost").await;
    for _ in 0..2 {
        let (corr, detail) = (plugin.expect("lost").await.corr, Some("unknown endpoint".into()));
        plugin.write(Frame::DeliveryResult(DeliveryResult { corr, delivered: false, detail })).await;
    }
    assert_eq!(dead_letters(&server, 1).await, [json!(["RETRY_EXHAUSTED", 2, "unknown endpoint"])]);
}

#[tokio::test]
async fn one_plugin_cannot_confirm_the_send_of_another() {
    let server = Server::start(&radio("")).await;
    let (mut radio, mut chat) = (server.plugin("radio").await, server.plugin("chat").await);
    server.publish("app:desk", "for radio").await;
    let send = radio.expect("for radio").await;
    chat.confirm(&send).await;
    server.until_metric("plugin_stray_results_total{plugin=\"chat\"}", 1.0).await;
    assert_eq!((server.metric(ATTEMPTING).await, server.metric(DELIVERED).await), (Some(1.0), Some(0.0)));
    radio.confirm(&send).await;
    server.until_metric(DELIVERED, 1.0).await;
}

#[tokio::test]
async fn a_message_that_ends_the_plugin_takes_no_other_with_it() {
    let server = Server::start(&radio_with("", "retry: {maxAttempts: 1}", "")).await;
    publish_all(&server, &["fine", "poison", "innocent"]).await;
    let mut plugin = server.plugin("radio").await;
    let fine = plugin.expect("fine").await;
    plugin.confirm(&fine).await;
    drop(plugin);
    let expected = json!(["RETRY_EXHAUSTED", 1, "the plugin closed its connection"]);
    assert_eq!(dead_letters(&server, 1).await, [expected]);
    server.plugin("radio").await.expect("innocent").await;
}

#[tokio::test]
async fn a_drain_waits_for_results_then_says_shutdown_and_spends_no_attempt() {
    let mut server = Server::start(&radio_with("concurrency: 2", "retry: {maxAttempts: 1}", "")).await;
    publish_all(&server, &["answered", "unanswered", "unsent"]).await;
    let mut plugin = server.plugin("radio").await;
    let (answered, unanswered) = (plugin.expect("answered").await, plugin.expect("unanswered").await);
    server.signal(Signal::TERM);
    let socket = server.path("data/plugins.d/radio.sock");
    eventually("the drain", async || (!socket.exists()).then_some(())).await;
    plugin.confirm(&answered).await;
    assert_eq!(plugin.read().await, Some(Frame::Shutdown));
    drop(plugin);
    assert!(server.end(Signal::TERM).await.success());

    server.run().await;
    let mut plugin = server.plugin("radio").await;
    assert!(plugin.expect("unanswered").await.corr > unanswered.corr);
    plugin.expect("unsent").await;
}
