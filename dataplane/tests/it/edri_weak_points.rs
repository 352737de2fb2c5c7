//! The faults of EDRI's own switch, one test each. The delay of small writes is tested with the socket,
//! in the client library.

use std::{fs, net::Ipv6Addr};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use turnout_wire::{Uuid, frame::FrameType};

use crate::{
    edri_stand_in::stand_in,
    edri_support::*,
    support::{Server, eventually, key_of},
};

async fn greeted(server: &Server) -> TcpStream {
    let mut tcp = TcpStream::connect(port(server, V2)).await.unwrap();
    tcp.read_exact(&mut [0; 80]).await.unwrap();
    tcp
}

#[tokio::test]
async fn silent_clients_hold_up_no_other_handshake() {
    let server = Server::start(&switch("")).await;
    let mut silent = Vec::new();
    for _ in 0..20 {
        silent.push(greeted(&server).await);
    }
    Peer::join(&server, V2).await.expect_nothing().await;
    let still_open = |tcp: &TcpStream| {
        tcp.try_read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    assert!(silent.iter().all(still_open));
}

#[tokio::test]
async fn a_large_hello_is_refused_by_its_header() {
    let server = Server::start(&switch("")).await;
    let (mut tcp, mut header) = (greeted(&server).await, [0; 48]);
    header[..2].copy_from_slice(&[2, FrameType::HelloClient as u8]);
    header[12..16].copy_from_slice(&(64u32 << 20).to_be_bytes());
    tcp.write_all(&header).await.unwrap();
    assert_eq!(tcp.read(&mut [0]).await.unwrap(), 0);
    let refusal = eventually("the log", async || server.logged("refused an EDRI router").pop()).await;
    assert!(refusal["cause"].as_str().unwrap().contains("67108864 bytes is over the limit"), "{refusal}");
}

#[tokio::test]
async fn a_mailbox_is_bounded_and_expires_without_dead_letters() {
    let server = Server::start(&switch("edri: {mailboxMax: 5, mailboxTtl: 4s}")).await;
    let (mut sender, gone) = (Peer::join(&server, V2).await, Peer::join(&server, V2).await.leave().await);
    (0..8).for_each(|_| sender.queue(new_id(), gone, "event"));
    sender.flush().await;
    until_metric(&server, "mailbox_expired_total", 5).await;
    assert_eq!(server.metric("route_queued_total{route=\"@edri\"}").await, Some(5.0));
    for state in ["pending", "expired", "dead_letter"] {
        assert_eq!(server.metric(&format!("queue_depth{{state=\"{state}\"}}")).await, Some(0.0));
    }
}

#[tokio::test]
async fn departed_routers_demand_nothing_and_are_forgotten() {
    let mut server = Server::start(&switch("")).await;
    for version in [V1, V2].repeat(10) {
        let mut visitor = Peer::join(&server, version).await;
        visitor.expect_nothing().await;
        visitor.demand("of a visitor").await;
        visitor.leave().await;
    }
    until_metric(&server, "edri_routers{state=\"away\"}", 20).await;
    assert_eq!(server.metric("queue_depth{state=\"pending\"}").await, Some(0.0));
    let resident = Peer::join(&server, V2).await;
    server.reload(&switch("edri: {mailboxTtl: 1s}")).await;
    until_metric(&server, "edri_routers_expired_total", 20).await;
    server.reload(&switch("")).await;
    server.crash_and_restart().await;
    assert_eq!(status(&server).await["connections_total"], 1);
    assert!(status_of(&server, resident.id).await.is_some());
}

#[tokio::test]
async fn a_crash_loses_neither_acked_events_nor_routers() {
    let mut server = Server::start(&switch("")).await;
    let (mut sender, receiver) = (Peer::join(&server, V2).await, Peer::join(&server, V2).await);
    for number in 0..100 {
        sender.send_acked(receiver.id, &number.to_string()).await;
    }
    server.crash_and_restart().await;
    Peer::join(&server, V2).await.send_acked(receiver.id, "100").await;
    let mut receiver = Peer::rejoin(&server, V2, receiver.id).await;
    for number in 0..=100 {
        assert_eq!(receiver.receive().await, number.to_string());
    }
}

#[tokio::test]
async fn a_version_1_router_finds_its_backlog_when_it_reconnects() {
    let server = Server::start(&switch("")).await;
    let (mut sender, mut receiver) = (Peer::join(&server, V1).await, Peer::join(&server, V1).await);
    sender.send(receiver.id, "before").await;
    receiver.expect(&["before"]).await;
    let away = receiver.leave().await;
    sender.send(away, "meanwhile").await;
    sender.expect_nothing().await;
    Peer::rejoin(&server, V1, away).await.expect(&["meanwhile"]).await;
}

#[tokio::test]
async fn visitors_leave_no_descriptor_behind() {
    let server = Server::start(&switch("")).await;
    let open = async || status(&server).await["vitals"]["open_fds"].as_u64().unwrap();
    let before = open().await;
    for _ in 0..50 {
        Peer::join(&server, V1).await;
    }
    until_metric(&server, "connections{interface=\"edri\"}", 0).await;
    assert!(open().await < before + 5);
}

#[tokio::test]
async fn a_router_that_does_not_read_halts_nobody() {
    let server = Server::start(&switch("")).await;
    let (mut deaf, mut one, mut other) =
        (Peer::join(&server, V2).await, Peer::join(&server, V2).await, Peer::join(&server, V2).await);
    let large = "x".repeat(4 << 20);
    for _ in 0..3 {
        one.send_acked(deaf.id, &large).await;
    }
    deaf.send(other.id, "from the deaf").await;
    other.expect(&["from the deaf"]).await;
    one.send_acked(other.id, "unrelated").await;
    other.expect(&["unrelated"]).await;
}

#[tokio::test]
async fn nothing_goes_down_over_the_size_limit() {
    let server = Server::start(&switch("maxMessage: 1Ki")).await;
    let (mut sender, mut receiver) = (Peer::join(&server, V1).await, Peer::join(&server, V2).await);
    let (fits, too_large) = ("x".repeat(1024 - 16), "x".repeat(1024 - 15));
    sender.demand(&too_large).await;
    sender.frame(FrameType::LastEvents, Uuid::nil(), &too_large).await;
    sender.send(receiver.id, &too_large).await;
    sender.send(receiver.id, &fits).await;
    receiver.expect(&[&fits]).await;
    Peer::join(&server, V2).await.expect_nothing().await;
    assert_eq!(server.metric(&dropped("too_large")).await, Some(2.0));
    assert_eq!(server.metric("dead_letters_total{reason=\"PAYLOAD_TOO_LARGE\"}").await, Some(1.0));
}

#[tokio::test]
async fn an_event_for_an_unknown_router_is_acked_and_counted() {
    let server = Server::start(&switch("")).await;
    for version in [V1, V2] {
        let mut sender = Peer::join(&server, version).await;
        let delivery = sender.send(new_id(), "for nobody").await;
        assert!(version == V1 || sender.ack().await == delivery);
        sender.expect_nothing().await;
    }
    assert_eq!(server.metric(&dropped("unknown_router")).await, Some(2.0));
}

#[tokio::test]
async fn the_key_file_is_followed() {
    let mut server = stand_in(&[("SECRET_FILE", "keys")]);
    let save = |server: &Server, text: String| fs::write(server.path("keys"), text).unwrap();
    let admits = async |server: &Server, name| {
        Peer::dial(port(server, V2), V2, key_of(name).as_bytes(), new_id()).await.ok()
    };
    save(&server, format!("# keys\r\n{}\r\n", key_of("old")));
    server.run().await;
    let mut old = Peer::of(&server, "old", V2).await;
    assert!(admits(&server, "new").await.is_none());

    save(&server, format!("{}\n{}\n", key_of("new"), key_of("old")));
    let mut new = eventually("the new key", async || admits(&server, "new").await).await;
    save(&server, "short\n".into());
    until_counted(&server, "config_reload_failures_total").await;
    old.send_acked(new.id, "one identity").await;
    new.expect(&["one identity"]).await;

    save(&server, key_of("new"));
    old.until_half_closed().await;
    assert!(admits(&server, "old").await.is_none());
    new.expect_nothing().await;
}

#[tokio::test]
async fn it_listens_on_ipv6() {
    // A container often has IPv6 sockets but no ::1.
    let has_loopback = std::net::UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
    let host = if has_loopback { "::1" } else { "::ffff:127.0.0.1" };
    let mut server = stand_in(&[("HOST", host), ("SECRET", &key_of("a"))]);
    server.run().await;
    assert!(port(&server, V1).is_ipv6());
    Peer::of(&server, "a", V1).await.expect_nothing().await;
}
