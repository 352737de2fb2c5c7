//! From a plugin to the queue. A plugin never resends, so all that it wrote must be stored.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use rustix::process::Signal;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use turnout_wire::plugin::{Frame, Inbound, MAX_FRAME_BYTES};

use super::{UP, hello, inbound, radio, radio_with, refused};
use crate::support::{Server, eventually};

/// Numbered messages that alternate between two endpoints, as one write; and their bodies.
fn burst(count: usize) -> (Vec<u8>, Vec<String>) {
    let bodies: Vec<_> = (0..count).map(|number| number.to_string()).collect();
    let frames = bodies.iter().zip(["valley", "ridge"].into_iter().cycle());
    (frames.flat_map(|(body, from)| Frame::Inbound(inbound(from, body)).encode().unwrap()).collect(), bodies)
}

#[tokio::test]
async fn an_inbound_keeps_its_kind_and_priority_and_its_time_makes_a_repeat_a_duplicate() {
    let server = Server::start(&radio("")).await;
    let mut plugin = server.plugin("radio").await;
    let at = |time: &str| Some(time.parse().unwrap());
    let timed = Inbound { created_at: at("2026-01-01T00:00:00Z"), ..inbound("valley", "timed") };
    let frames = [
        Inbound {
            kind: "location".into(),
            priority: Some("high".into()),
            ..inbound("group:wardens", "51,0")
        },
        timed.clone(),
        timed,
        Inbound {
            priority: Some("HIGH".into()),
            created_at: at("9000-01-01T00:00:00Z"),
            ..inbound("valley", "odd")
        },
    ];
    for frame in frames {
        plugin.write(Frame::Inbound(frame)).await;
    }
    let arrived = server.at_desk(3).await.into_iter();
    assert_eq!(
        arrived.map(|m| json!([m["source"], m["kind"], m["priority"], m["body"]])).collect::<Vec<_>>(),
        [
            json!(["radio:group:wardens", "location", "high", "51,0"]),
            json!(["radio:valley", "text", "normal", "timed"]),
            json!(["radio:valley", "text", "normal", "odd"]),
        ]
    );
}

#[tokio::test]
async fn a_burst_is_committed_in_batches_and_in_order_though_the_plugin_has_gone() {
    let server = Server::start(&radio("")).await;
    let (mut plugin, (bytes, bodies)) = (server.plugin("radio").await, burst(2000));
    // It leaves a send unread, which makes its close a reset.
    server.publish("app:desk", "unread").await;
    server.until_metric("queue_depth{state=\"attempting\"}", 1.0).await;
    plugin.0.write_all(&bytes).await.unwrap();
    drop(plugin);
    server.until_metric("route_queued_total{route=\"in\"}", 2000.0).await;
    assert!(server.metric("commit_duration_seconds_count").await.unwrap() < 1000.0);
    assert_eq!(server.bodies_at_desk(2000).await, bodies);
}

#[tokio::test]
async fn sigterm_stores_what_is_in_the_socket_and_what_is_said_in_parting() {
    let mut server = Server::start(&radio("")).await;
    let (mut plugin, (bytes, mut bodies)) = (server.plugin("radio").await, burst(300));
    server.signal(Signal::STOP);
    plugin.0.write_all(&bytes).await.unwrap();
    server.signal(Signal::TERM);
    server.signal(Signal::CONT);
    assert_eq!(plugin.read().await, Some(Frame::Shutdown));
    plugin.say("goodbye").await;
    bodies.push("goodbye".into());
    // It does not obey, and is told by a failing write that nobody is listening.
    assert_eq!(plugin.read().await, None);
    assert!(plugin.0.write_all(&bytes).await.is_err());
    assert!(server.end(Signal::TERM).await.success());
    server.run().await;
    assert_eq!(server.bodies_at_desk(301).await, bodies);
}

#[tokio::test]
async fn a_full_store_stops_the_reading_and_neither_loses_a_message_nor_fails_a_send() {
    const COUNT: usize = 160;
    let server = Server::start(&radio_with("timeout: 2s, ping: true", "", "storage: {size: 8Mi}")).await;
    let (_reader, mut writer) = server.plugin("radio").await.0.into_split();
    let body = |number| format!("{number:03}{}", "x".repeat(64 << 10));
    let written = Arc::new(AtomicUsize::new(0));
    let progress = written.clone();
    let writing = tokio::spawn(async move {
        for number in 0..COUNT {
            writer
                .write_all(&Frame::Inbound(inbound("valley", &body(number))).encode().unwrap())
                .await
                .unwrap();
            progress.fetch_add(1, Ordering::Relaxed);
        }
    });
    let refusals = async || server.metric("messages_refused_total{reason=\"STORE_FULL\"}").await.unwrap();
    eventually("the store to fill", async || (refusals().await > 0.0).then_some(())).await;
    server.publish("app:desk", "its result would not be read").await;
    tokio::time::sleep(Duration::from_millis(3500)).await;
    assert!(written.load(Ordering::Relaxed) < COUNT);
    assert!(server.metric("ingress_buffer_bytes").await.unwrap() < 1e6);
    assert!(server.metric("plugin_pauses_total{plugin=\"radio\"}").await.unwrap() > 0.0);
    assert_eq!((server.metric("retries_total").await, server.metric(UP).await), (Some(0.0), Some(1.0)));

    assert!(server.bodies_at_desk(COUNT).await.into_iter().eq((0..COUNT).map(body)));
    writing.await.unwrap();
}

#[tokio::test]
async fn a_bad_frame_is_skipped_and_only_a_bad_length_ends_the_connection() {
    let server = Server::start(&radio("")).await;
    let mut plugin = server.plugin("radio").await;
    for harmless in [Frame::Unknown("reaction".into()), Frame::Hello(hello("other")), Frame::Shutdown] {
        plugin.write(harmless).await;
    }
    plugin.write(Frame::Inbound(inbound("", "private"))).await;
    for body in [&b""[..], b"\x67private", &[0x81; 1000]] {
        plugin.0.write_all(&[&(body.len() as u32).to_be_bytes(), body].concat()).await.unwrap();
    }
    plugin.say("after").await;
    plugin.0.write_u32(MAX_FRAME_BYTES as u32 + 1).await.unwrap();
    assert_eq!(plugin.read().await, None);
    assert_eq!(server.bodies_at_desk(1).await, ["after"]);
    assert_eq!(server.metric(&refused("BAD_REQUEST")).await, Some(4.0));
    assert_eq!(server.metric(&refused("PAYLOAD_TOO_LARGE")).await, Some(1.0));
    assert_eq!(server.logged("skipped a plugin's frame").len(), 1);
    assert!(!server.log().contains("private"));
}

#[tokio::test]
async fn memory_is_reserved_before_a_frame_is_read_and_given_back() {
    let server = Server::start(&radio("")).await;
    let mut plugin = server.plugin("radio").await;
    plugin.0.write_u32(MAX_FRAME_BYTES as u32).await.unwrap();
    let is_reserved = async || server.metric("ingress_buffer_bytes").await.filter(|bytes| *bytes > 16e6);
    eventually("the reservation", is_reserved).await;
    drop(plugin);
    server.until_metric("ingress_buffer_bytes", 0.0).await;
}
