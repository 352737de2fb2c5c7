//! Who may connect, what the switch says of it, and what several connections do.

use std::os::unix::fs::PermissionsExt;

use reqwest::Method;
use serde_json::json;
use turnout_wire::plugin::{Frame, Gauges, Hello, HelloAck};

use super::{UP, hello, radio, refused};
use crate::support::{Server, eventually, orders};

#[tokio::test]
async fn a_wrong_or_missing_hello_is_refused_and_counted() {
    let server = Server::start(&radio("timeout: 2s")).await;
    let told =
        |error: &str| Some(Frame::HelloAck(HelloAck { protocol_version: 1, error: Some(error.into()) }));
    let cases = [
        (Some(Frame::Hello(hello("chat"))), told("plugin name does not match socket")),
        (
            Some(Frame::Hello(Hello { protocol_version: 2, ..hello("radio") })),
            told("unsupported protocol version"),
        ),
        (Some(Frame::Pong), None),
        (None, None),
    ];
    for (first, answer) in cases {
        let mut plugin = server.plugin_socket("radio").await;
        if let Some(first) = first {
            plugin.write(first).await;
        }
        assert_eq!((plugin.read().await, plugin.read().await), (answer, None));
    }
    assert_eq!(server.metric(&refused("BAD_REQUEST")).await, Some(4.0));
    assert_eq!(server.metric("plugin_connects_total{plugin=\"radio\"}").await, Some(0.0));
    assert!(server.log().contains("no hello within 2s"));
}

#[tokio::test]
async fn only_the_peer_uid_may_connect_and_not_even_the_switch_s_own() {
    let other = rustix::process::geteuid().as_raw() + 1;
    let server = Server::start(&radio(&format!("peerUid: {other}"))).await;
    assert_eq!(server.plugin_socket("radio").await.read().await, None);
    assert_eq!(server.metric(&refused("UNAUTHENTICATED")).await, Some(1.0));
    server.plugin("chat").await;
    let mode = |name| server.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["data/plugins.d/radio.sock", "data/plugins.d/chat.sock"].map(mode), [0o666, 0o600]);
}

#[tokio::test]
async fn presence_and_gauges_are_reported_and_go_with_the_plugin() {
    let server = Server::start(&radio("")).await;
    server.until_metric(UP, 0.0).await;
    let mut events = server.admin(Method::GET, "/v1/events").send().await.unwrap();
    let mut plugin = server.plugin("radio").await;
    assert_eq!(server.ask("/v1/status").await["plugins"], json!({"chat": false, "radio": true}));
    assert_eq!(server.metric("transport_up{transport=\"radio\"}").await, Some(1.0));

    for (name, series) in [("Queue Depth", "queue_depth"), ("rssi", "rssi")] {
        plugin.write(Frame::Gauges(Gauges { gauges: [(name.into(), -71.5)].into() })).await;
        server.until_metric(&format!("plugin_gauge{{name=\"{series}\",plugin=\"radio\"}}"), -71.5).await;
    }
    assert_eq!(server.status_page("/metrics").await.matches("plugin_gauge{").count(), 1);

    drop(plugin);
    let mut feed = String::new();
    while !feed.contains(r#""name":"radio","up":false"#) {
        feed += str::from_utf8(&events.chunk().await.unwrap().unwrap()).unwrap();
    }
    assert!(feed.contains(r#""name":"radio","up":true"#), "{feed}");
    assert_eq!(server.metric(UP).await, Some(0.0));
    assert!(!server.status_page("/metrics").await.contains("plugin_gauge"));

    server.reload(&orders()).await;
    let is_gone = async || (!server.status_page("/metrics").await.contains("radio")).then_some(());
    eventually("the series to go", is_gone).await;
    assert!(!server.path("data/plugins.d/radio.sock").exists());
}

#[tokio::test]
async fn a_second_connection_takes_over_and_the_close_of_the_first_does_not_mark_it_offline() {
    let server = Server::start(&radio("")).await;
    let mut old = server.plugin("radio").await;
    server.publish("app:desk", "to the old").await;
    let earlier = old.expect("to the old").await;

    let mut new = server.plugin("radio").await;
    old.confirm(&earlier).await;
    old.say("still heard").await;
    assert_eq!(server.bodies_at_desk(1).await, ["still heard"]);
    server.until_metric("receivers", 1.0).await;
    for body in ["one", "two"] {
        server.publish("app:desk", body).await;
        let send = new.expect(body).await;
        new.confirm(&send).await;
    }

    drop(old);
    server.until_metric("connections{interface=\"plugin\"}", 1.0).await;
    assert_eq!(server.metric(UP).await, Some(1.0));
    server.publish("app:desk", "three").await;
    new.expect("three").await;
    server.until_metric("route_messages_total{route=\"out\"}", 3.0).await;
}

#[tokio::test]
async fn the_oldest_of_five_connections_is_closed_and_the_last_one_left_gets_the_sends() {
    let server = Server::start(&radio("")).await;
    let mut plugins = Vec::new();
    for _ in 0..5 {
        plugins.push(server.plugin("radio").await);
    }
    assert_eq!(plugins[0].read().await, None);
    plugins.truncate(2);
    server.until_metric("connections{interface=\"plugin\"}", 1.0).await;
    server.publish("app:desk", "again").await;
    plugins[1].expect("again").await;
}

#[tokio::test]
async fn only_a_plugin_that_opts_in_is_pinged_and_dropped_for_silence() {
    let server =
        Server::start(&radio("ping: true, timeout: 2s").replace("plugin: {}", "plugin: {timeout: 2s}")).await;
    let (mut chat, mut radio) = (server.plugin("chat").await, server.plugin("radio").await);
    // Longer than the 3 s of silence that it is allowed.
    for _ in 0..6 {
        assert_eq!(radio.read().await, Some(Frame::Ping));
        radio.write(Frame::Pong).await;
    }
    while let Some(frame) = radio.read().await {
        assert_eq!(frame, Frame::Ping);
    }
    server.until_metric(UP, 0.0).await;
    assert!(server.log().contains("silent for 3s"));
    server.reload(&orders()).await;
    assert_eq!(chat.read().await, Some(Frame::Shutdown));
}

#[tokio::test]
async fn a_socket_that_cannot_be_made_stops_nothing_else_and_is_tried_again() {
    let mut server = Server::new(&radio(""));
    server.args = vec!["--plugin-dir".into(), "pod".into()];
    std::fs::write(server.path("pod"), "in the way").unwrap();
    server.run().await;
    let down = eventually("the cause", async || server.logged("transport down").pop()).await;
    assert!(down["cause"].as_str().unwrap().contains("plugin.sock: Not a directory"), "{down}");
    server.publish("app:desk", "waiting").await;
    std::fs::remove_file(server.path("pod")).unwrap();
    let plugin = super::Plugin::at(&server.path("pod/radio/plugin.sock")).await;
    plugin.greet(hello("radio")).await.expect("waiting").await;
}
