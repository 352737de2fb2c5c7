//! Mailboxes without room: nothing ACKed is lost, nothing overtakes, and nobody waits for the dead.

use std::{collections::BTreeSet, net::SocketAddr, sync::Mutex};

use bytes::{Buf, BufMut};
use tokio::{sync::watch, time::timeout};
use turnout_client::net::{Connection, NetError};
use turnout_wire::{
    Uuid,
    frame::{Frame, FrameType},
    handshake::DEVELOPMENT_KEY,
};

use crate::{edri_support::*, support::Server};

fn numbered(number: u128) -> Uuid {
    Uuid::from_u128(number)
}

#[tokio::test]
async fn what_a_full_mailbox_refuses_is_not_acked_and_is_asked_for_again() {
    let server = Server::start(&switch("edri: {mailboxMax: 2}")).await;
    let away = Peer::join(&server, V2).await.leave().await;
    let (mut sender, mut other) = (Peer::join(&server, V2).await, Peer::join(&server, V2).await);
    (0..4).for_each(|number| sender.queue(numbered(number), away, &number.to_string()));
    sender.flush().await;
    assert_eq!([sender.ack().await, sender.ack().await], [numbered(0), numbered(1)]);
    until_metric(&server, "edri_deferred_total", 2).await;
    sender.send_acked(other.id, "not held up").await;
    other.expect(&["not held up"]).await;

    let mut back = Peer::rejoin(&server, V2, away).await;
    back.expect(&["0", "1"]).await;
    sender.queue(numbered(4), away, "4");
    sender.flush().await;
    sender.until_half_closed().await;
    assert!(sender.acks.is_empty(), "an event overtook those that were deferred");
    let mut sender = Peer::rejoin(&server, V2, sender.leave().await).await;
    (2..5).for_each(|number| sender.queue(numbered(number), away, &number.to_string()));
    sender.flush().await;
    back.expect(&["2", "3", "4"]).await;
}

#[tokio::test]
async fn a_sender_gets_rid_of_what_it_kept_for_a_router_that_never_came_back() {
    let server = Server::start(&switch("edri: {mailboxMax: 1}")).await;
    let (gone, mut sender) = (Peer::join(&server, V2).await.leave().await, Peer::join(&server, V2).await);
    sender.send_acked(gone, "fits").await;
    let kept = sender.send(gone, "does not fit").await;
    until_metric(&server, "edri_deferred_total", 1).await;
    server.reload(&switch("edri: {mailboxMax: 1, mailboxTtl: 1s}")).await;
    sender.until_half_closed().await;
    let mut sender = Peer::rejoin(&server, V2, sender.id).await;
    sender.queue(kept, gone, "does not fit");
    sender.flush().await;
    assert_eq!(sender.ack().await, kept);
    assert_eq!(server.metric(&dropped("unknown_router")).await, Some(1.0));
}

#[tokio::test]
async fn a_version_1_sender_is_slowed_to_its_receivers_pace_and_loses_nothing() {
    let server = Server::start(&switch("edri: {mailboxMax: 8}")).await;
    let (mut sender, mut receiver) = (Peer::join(&server, V1).await, Peer::join(&server, V2).await);
    (0..300).for_each(|number| sender.queue(new_id(), receiver.id, &number.to_string()));
    sender.leave().await;
    for number in 0..300 {
        assert_eq!(receiver.receive().await, number.to_string());
    }
    assert!(server.metric("queue_rejected_total").await > Some(0.0));
}

#[tokio::test]
async fn a_dead_router_does_not_stall_a_version_1_sender_and_learns_the_demands_that_it_missed() {
    let server = Server::start(&switch("edri: {mailboxMax: 1}")).await;
    let (mut sender, mut stuck) = (Peer::join(&server, V1).await, Peer::join(&server, V2).await);
    sender.send(stuck.id, "fits").await;
    sender.demand("fits too").await;
    sender.demand("does not fit").await;
    let filler = "x".repeat(64 * 1024);
    for _ in 0..100 {
        sender.send(stuck.id, &filler).await;
    }
    sender.expect_nothing().await;
    until_metric(&server, &dropped("no_room"), 101).await;
    stuck.expect(&["fits", "fits too", "does not fit"]).await;
}

#[tokio::test]
async fn a_small_event_does_not_overtake_a_large_one_that_has_to_wait() {
    let server = Server::start(&switch("limits: {perSender: {bytesPerHour: 100}}")).await;
    let (mut sender, mut receiver) = (Peer::join(&server, V1).await, Peer::join(&server, V2).await);
    let large = "x".repeat(200);
    sender.queue(new_id(), receiver.id, &large);
    sender.send(receiver.id, "small").await;
    until_counted(&server, "ratelimited_total").await;
    server.reload(&switch("")).await;
    receiver.expect(&[&large, "small"]).await;
}

#[tokio::test]
async fn a_full_store_acks_nothing_and_still_lets_mailboxes_drain() {
    let server = Server::start(&switch("storage: {size: 4Mi}")).await;
    let (mut peer, body) = (Peer::join(&server, V2).await, "x".repeat(32 * 1024));
    // It sends to itself and ACKs nothing, so only its own ACKs, which come last, can make room.
    (0..200).for_each(|number| peer.queue(numbered(number), peer.id, &body));
    peer.flush().await;
    until_counted(&server, "messages_refused_total{reason=\"STORE_FULL\"}").await;
    until_counted(&server, "edri_deferred_total").await;
    let stored = server.metric("route_queued_total{route=\"@edri\"}").await.unwrap() as u128;
    for number in 0..stored {
        assert_eq!(peer.peek().await.0, numbered(number));
        peer.connection.writer.queue_with(FrameType::Ack, numbered(number), |_| {});
    }
    peer.flush().await;
    peer.until_half_closed().await;
    assert!(stored < 200 && peer.acks.iter().copied().eq((0..stored).map(numbered)));
}

const FLOOD_EVENTS: u128 = 600;

/// Sends as a version 2 Connector does: without a window, with one lock for events and ACKs, reading
/// nothing while an ACK waits for that lock, and resending on a new connection. Ends once both have all.
async fn flood(address: SocketAddr, own: Uuid, other: Uuid, unfinished: &watch::Sender<u8>) {
    let (outbox, mut expected) = (Mutex::new(BTreeSet::from_iter(0..FLOOD_EVENTS)), 0);
    let mut both_done = unfinished.subscribe();
    loop {
        let peer = Peer::dial(address, V2, DEVELOPMENT_KEY, own).await.unwrap();
        let Connection { mut reader, writer } = peer.connection;
        let writer = tokio::sync::Mutex::new(writer);
        let write = async |kind, target, parts: &[&[u8]]| {
            let mut writer = writer.lock().await;
            writer.queue_with(kind, target, |out| parts.iter().for_each(|part| out.put_slice(part)));
            writer.flush().await
        };
        let send = async {
            let unacked = outbox.lock().unwrap().clone();
            for number in unacked {
                write(FrameType::Event, other, &[&number.to_be_bytes(), &[0; 16 * 1024]]).await?;
            }
            std::future::pending::<Result<(), NetError>>().await
        };
        let receive = async {
            loop {
                let Frame { kind, target, mut payload } = reader.frame().await?;
                if kind == FrameType::Ack {
                    outbox.lock().unwrap().remove(&target.as_u128());
                    continue;
                }
                let number = payload.get_u128();
                assert!(number <= expected, "{number} overtook {expected}");
                if number == expected {
                    expected += 1;
                    unfinished.send_modify(|count| *count -= u8::from(expected == FLOOD_EVENTS));
                }
                write(FrameType::Ack, numbered(number), &[]).await?;
            }
        };
        tokio::select! {
                   _ = send => {}
        Err::<(), NetError>(_) = receive => {}
                   _ = both_done.wait_for(|count| *count == 0) => return,
               }
    }
}

#[tokio::test]
async fn two_peers_that_fill_each_others_mailboxes_do_not_deadlock() {
    let server = Server::start(&switch("edri: {mailboxMax: 150}")).await;
    let one = Peer::join(&server, V2).await.leave().await;
    let other = Peer::join(&server, V2).await.leave().await;
    let (address, unfinished) = (port(&server, V2), watch::Sender::new(2));
    let both = async {
        tokio::join!(flood(address, one, other, &unfinished), flood(address, other, one, &unfinished))
    };
    timeout(2 * PATIENCE, both).await.expect("they are deadlocked");
    assert!(server.metric("queue_rejected_total").await > Some(0.0));
}
