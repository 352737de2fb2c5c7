//! EDRI routing, frame by frame. Real applications are in tests/interop.

use rustix::process::Signal;
use tokio::{io::AsyncReadExt, net::TcpStream};
use turnout_wire::{Uuid, frame::FrameType, handshake::DEVELOPMENT_KEY};

use crate::{
    edri_support::*,
    support::{Server, eventually},
};

#[tokio::test]
async fn order_holds_across_frame_types_between_any_two_versions() {
    let server = Server::start(&switch("")).await;
    for (from, to) in [(V1, V1), (V1, V2), (V2, V1), (V2, V2)] {
        let (mut sender, mut receiver) = (Peer::join(&server, from).await, Peer::join(&server, to).await);
        for number in 0..300 {
            let body = number.to_string();
            match number % 7 {
                2 => sender.demand(&body).await,
                3 | 6 => sender.frame(FrameType::LastEvents, Uuid::nil(), &body).await,
                _ => sender.queue(new_id(), receiver.id, &body),
            }
        }
        sender.flush().await;
        for number in 0..300 {
            assert_eq!(receiver.receive().await, number.to_string(), "{from} to {to}");
        }
        sender.leave().await;
        receiver.leave().await;
    }
}

#[tokio::test]
async fn a_newcomer_hears_the_latest_demands_and_no_old_last_events() {
    let server = Server::start(&switch("")).await;
    let mut first = Peer::join(&server, V2).await;
    first.demand("old").await;
    first.demand("new").await;
    first.frame(FrameType::LastEvents, Uuid::nil(), "replay").await;
    first.expect_nothing().await;
    for version in [V1, V2] {
        let mut newcomer = Peer::join(&server, version).await;
        newcomer.expect(&["new"]).await;
        newcomer.expect_nothing().await;
    }
}

#[tokio::test]
async fn a_notice_does_not_outlive_the_connection_that_it_was_for() {
    let server = Server::start(&switch("")).await;
    let (mut sender, mut receiver) = (Peer::join(&server, V2).await, Peer::join(&server, V2).await);
    sender.frame(FrameType::LastEvents, Uuid::nil(), "replay").await;
    sender.send_acked(receiver.id, "event").await;
    assert_eq!(receiver.peek().await.1, "replay");
    let mut receiver = Peer::rejoin(&server, V2, receiver.leave().await).await;
    receiver.expect(&["event"]).await;
    until_metric(&server, "queue_depth{state=\"attempting\"}", 0).await;
}

#[tokio::test]
async fn a_resent_event_is_acked_again_and_queued_once_even_across_a_crash() {
    let mut server = Server::start(&switch("")).await;
    let (receiver, mut sender) = (Peer::join(&server, V1).await.leave().await, Peer::join(&server, V2).await);
    let delivery = sender.send(receiver, "once").await;
    assert_eq!(sender.ack().await, delivery);
    server.crash_and_restart().await;
    let mut sender = Peer::rejoin(&server, V2, sender.id).await;
    sender.queue(delivery, receiver, "once");
    sender.flush().await;
    assert_eq!(sender.ack().await, delivery);
    sender.send_acked(receiver, "next").await;
    Peer::rejoin(&server, V1, receiver).await.expect(&["once", "next"]).await;
}

#[tokio::test]
async fn a_newcomer_evicts_the_holder_of_its_id_and_gets_what_was_not_acked() {
    let server = Server::start(&switch("")).await;
    let (mut sender, mut older) = (Peer::join(&server, V2).await, Peer::join(&server, V2).await);
    for body in ["1", "2", "3"] {
        sender.send_acked(older.id, body).await;
    }
    let (first, _, third) = (older.peek().await, older.receive().await, older.peek().await);
    older.frame(FrameType::Ack, new_id(), "").await;
    older.expect_nothing().await;
    until_metric(&server, "messages_egress_total", 2).await;

    let mut newer = Peer::rejoin(&server, V2, older.id).await;
    assert_eq!([newer.peek().await, newer.peek().await], [first, third]);
    older.until_half_closed().await;
    older.send(sender.id, "from the evicted").await;
    older.leave().await;
    newer.send_acked(sender.id, "from the newcomer").await;
    sender.expect(&["from the newcomer"]).await;
    assert!(status_of(&server, newer.id).await.unwrap()["peer"].is_string());
}

#[tokio::test]
async fn a_drain_half_closes_and_keeps_what_version_1_sends_meanwhile() {
    let mut server = Server::start(&switch("")).await;
    let (mut sender, mut receiver) = (Peer::join(&server, V1).await, Peer::join(&server, V2).await);
    server.signal(Signal::TERM);
    receiver.until_half_closed().await;
    let receiver = receiver.leave().await;
    sender.until_half_closed().await;
    let bodies: Vec<_> = (0..50).map(|number| number.to_string()).collect();
    for body in &bodies {
        sender.send(receiver, body).await;
    }
    sender.leave().await;
    assert!(server.end(Signal::TERM).await.success());
    server.run().await;
    let mut receiver = Peer::rejoin(&server, V2, receiver).await;
    receiver.expect(&bodies.iter().map(String::as_str).collect::<Vec<_>>()).await;
}

#[tokio::test]
async fn a_malformed_frame_ends_its_own_connection_with_the_cause_logged() {
    let server = Server::start(&switch("maxMessage: 1Ki")).await;
    let (mut bystander, large) = (Peer::join(&server, V2).await, "x".repeat(1025));
    let cases = [
        (V2, FrameType::Event, "short", "an EVENT has no delivery id"),
        (V2, FrameType::Ack, "x", "an ACK has a payload"),
        (V2, FrameType::Rekey, "", "a router may not send a Rekey frame"),
        (V1, FrameType::Ack, "", "EDRI version 1 has no frame type 0x13"),
        (V1, FrameType::Event, &large, "a frame of 1025 bytes is over the limit of 1024"),
    ];
    for (version, kind, payload, cause) in cases {
        let mut peer = Peer::join(&server, version).await;
        peer.send(bystander.id, "before").await;
        peer.frame(kind, bystander.id, payload).await;
        peer.send(bystander.id, "after").await;
        peer.until_half_closed().await;
        peer.leave().await;
        assert_eq!(server.logged("an EDRI router broke the protocol").pop().unwrap()["cause"], cause);
        bystander.expect(&["before"]).await;
    }
    bystander.expect_nothing().await;
}

#[tokio::test]
async fn large_events_pass_between_small_ones_and_leave_no_memory_reserved() {
    let server = Server::start(&switch("")).await;
    let (mut sender, mut receiver) = (Peer::join(&server, V2).await, Peer::join(&server, V1).await);
    let bodies = [0, 65_000, 70_000, 1, 5 << 20, 2].map(|size| "x".repeat(size));
    for body in &bodies {
        sender.send(receiver.id, body).await;
    }
    for body in &bodies {
        assert!(receiver.receive().await == *body);
    }
    until_metric(&server, "ingress_buffer_bytes", 0).await;
    until_metric(&server, "edri_held_frames", 0).await;
}

#[tokio::test]
async fn the_flag_or_the_switch_swaps_the_ports() {
    let speaks = async |server: &Server, interface, version| {
        Peer::dial(server.address(interface), version, DEVELOPMENT_KEY, new_id()).await.is_ok()
    };
    let mut server = Server::start(&switch("")).await;
    assert!(!speaks(&server, "edri", V1).await && !speaks(&server, "edri-other", V2).await);
    server.reload(&switch("edri: {version: 1}")).await;
    assert!(speaks(&server, "edri", V1).await && speaks(&server, "edri-other", V2).await);
    server.env.push(("TURNOUT_EDRI_VERSION".into(), "2".into()));
    server.crash_and_restart().await;
    assert!(speaks(&server, "edri", V2).await && speaks(&server, "edri-other", V1).await);
}

#[tokio::test]
async fn repeated_silent_resets_log_one_hint_about_the_port() {
    let server = Server::start(&switch("")).await;
    for _ in 0..5 {
        // As a Connector of the other version does: it reads the header, and closes on the rest.
        TcpStream::connect(port(&server, V2)).await.unwrap().read_exact(&mut [0; 48]).await.unwrap();
    }
    until_metric(&server, "connections{interface=\"edri\"}", 0).await;
    let hints = server.logged("a client keeps leaving without a hello");
    assert_eq!(hints.len(), 1);
    assert!(hints[0]["hint"].as_str().unwrap().contains("give it the port of version 1"));
}

#[tokio::test]
async fn status_lists_routers_in_order_of_first_contact() {
    let server = Server::start(&switch("")).await;
    let away = Peer::join(&server, V2).await.leave().await;
    let mut sender = Peer::join(&server, V2).await;
    sender.demand("five!").await;
    sender.send_acked(away, "waiting").await;
    let status = eventually("the commit", async || {
        Some(status(&server).await).filter(|status| status["forwarder_queue_depth"] == 0)
    })
    .await;
    let [first, second] = &status["connections"].as_array().unwrap()[..] else { panic!("{status}") };
    let expected = serde_json::json!(
        {"router_id": away, "peer": null, "queue_depth": 1, "has_demands": false, "demands_bytes": 0}
    );
    assert_eq!(*first, expected);
    assert_eq!((&second["demands_bytes"], &status["connections_total"]), (&5.into(), &2.into()));
    assert!(second["peer"].as_str().unwrap().starts_with("127.0.0.1:"));
    for path in ["/", "/status/"] {
        assert!(server.status_page(path).await.contains("\"connections_total\":2"));
    }
}

#[tokio::test]
async fn the_status_command_counts_the_routers_that_are_connected() {
    let server = Server::start(&switch("")).await;
    assert!(!server.says("status").await.contains("EDRI"));
    let (_staying, leaving) = (Peer::join(&server, V1).await, Peer::join(&server, V2).await);
    leaving.leave().await;
    until_metric(&server, "edri_routers{state=\"away\"}", 1).await;
    assert_eq!(server.reports("status").await["edri_routers"], 1);
    assert!(server.says("status").await.contains("EDRI routers"));
}
