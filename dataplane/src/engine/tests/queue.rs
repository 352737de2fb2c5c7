//! What is let in, and how a delivery ends.

use std::time::Duration;

use turnout_wire::{Attachment, Code, Message, Outcome, Priority, Settlement, Uuid};

use super::rig::*;
use crate::engine::{Producer, Publish, State};

fn keyed(key: &str) -> Message {
    Message { key: key.into(), ..text("same") }
}

fn is_duplicate(outcome: Outcome) -> bool {
    matches!(outcome, Outcome::Duplicate { .. })
}

fn from_transport(source: &str, message: Message) -> Publish {
    Publish::from_transport(source.parse().unwrap(), vec![message])
}

fn with_file(body: &str, data: &[u8]) -> Message {
    let file = Attachment {
        filename: "a.bin".into(),
        mime: "application/octet-stream".into(),
        data: data.to_vec().into(),
    };
    Message { attachments: vec![file], ..text(body) }
}

#[test]
fn a_message_reaches_every_destination_but_its_source_and_nothing_else_travels() {
    let mut rig = Rig::new(&route("chat", "app:a, app:b", "app:a, app:b, app:c, app:c", ""));
    assert!(matches!(rig.publish("app:a", text("hi")), Outcome::Accepted { deliveries: 3, .. }));
    assert_eq!(refusal(&rig.publish("app:c", text("no"))), Some(Code::NoRoute));
    assert_eq!(["app:a", "app:b", "app:c"].map(|destination| rig.consume(destination).len()), [0, 1, 2]);
}

#[test]
fn the_same_text_twice_arrives_twice_unless_it_has_the_same_timestamp() {
    let mut rig = Rig::new(&plain(""));
    let at = |nanos, kind: &str| Message { created_at: Some(nanos), kind: kind.into(), ..text("ok") };
    let messages = [text("ok"), text("ok"), at(1, "text"), at(2, "text"), at(1, "other"), at(1, "text")];
    let duplicates: Vec<_> = rig.publish_all("app:in", messages).into_iter().map(is_duplicate).collect();
    assert_eq!(duplicates, [false, false, false, false, false, true]);
}

#[test]
fn a_key_is_scoped_to_its_source_survives_a_crash_and_expires() {
    let mut rig = Rig::new(&(route("main", "app:in, app:other", "app:out", "") + &switch("dedupTtl: 1h")));
    assert!(!is_duplicate(rig.publish("app:in", keyed("1"))));
    assert!(!is_duplicate(rig.publish("app:other", keyed("1"))));
    rig.advance(HOUR - 1);
    rig.crash();
    assert!(is_duplicate(rig.publish("app:in", keyed("1"))));
    rig.advance(1);
    assert!(!is_duplicate(rig.publish("app:in", keyed("1"))));
}

#[test]
fn a_refused_publish_stores_nothing_and_records_no_key() {
    let mut rig = Rig::new(&plain("queueMax: 1"));
    rig.publish("app:in", text("first"));
    assert_eq!(refusal(&rig.publish("app:in", keyed("1"))), Some(Code::QueueFull));
    assert_eq!((rig.consume("app:out").len(), rig.reasons()), (1, vec![]));
    assert!(matches!(rig.publish("app:in", keyed("1")), Outcome::Accepted { .. }));
}

#[test]
fn a_full_queue_refuses_part_of_a_fan_out_and_never_an_emergency() {
    let routes =
        route("small", "app:in", "app:a, app:b", "queueMax: 1") + &route("large", "app:in", "app:c", "");
    let mut rig = Rig::new(&(routes + &switch("limits: {global: {queueMax: 2}}")));
    let Outcome::Accepted { deliveries: 2, refused, .. } = rig.publish("app:in", text("x")) else { panic!() };
    assert_eq!((refused[0].destination.as_str(), refused[0].code), ("app:b", Code::QueueFull));
    assert_eq!(rig.reasons(), [Code::QueueFull]);
    assert_eq!(refusal(&rig.publish("app:in", text("y"))), Some(Code::QueueFull));
    assert!(matches!(
        rig.publish("app:in", urgent("fire", Priority::Emergency)),
        Outcome::Accepted { deliveries: 3, .. }
    ));
}

#[test]
fn a_source_that_cannot_be_told_gets_a_dead_letter_from_a_full_queue() {
    let mut rig = Rig::new(&plain("queueMax: 1"));
    rig.publish("app:in", text("first"));
    rig.submit(from_transport("app:in", text("second")));
    assert_eq!(rig.reasons(), [Code::QueueFull]);
}

#[test]
fn a_resent_batch_gets_its_first_answer_even_after_a_crash() {
    let mut rig = Rig::new(&plain("queueMax: 2"));
    let batch = |batch| Publish {
        producer: Some(Producer { id: Uuid::max(), batch, oldest_unanswered: batch }),
        ..Publish::from_client("client".into(), "app:in".parse().unwrap(), vec![text(1), text(2), text(3)])
    };
    let first = rig.submit(batch(1));
    assert_eq!(first.iter().map(refusal).collect::<Vec<_>>(), [None, None, Some(Code::QueueFull)]);
    assert_eq!(rig.consume("app:out").len(), 2);
    rig.crash();
    assert_eq!((rig.submit(batch(1)), rig.depth()), (first, 0));
    rig.submit(batch(2));
    rig.consume("app:out");
    assert_eq!((refusal(&rig.submit(batch(1))[0]), rig.depth()), (Some(Code::Unavailable), 0));
}

#[test]
fn a_sender_limit_follows_the_client_and_outlives_reloads_and_restarts() {
    let manifests = plain("") + &switch("limits: {perSender: {messagesPerMinute: 2, bytesPerHour: 10}}");
    let mut rig = Rig::new(&manifests);
    let from = |sender: &str| Message { sender: sender.into(), ..text("abc") };
    let limited = |outcome: &Outcome| refusal(outcome) == Some(Code::RateLimited);
    assert_eq!(
        rig.publish_all("app:in", ["a", "b", "c"].map(from)).iter().map(limited).collect::<Vec<_>>(),
        [false, false, true]
    );
    assert!(
        ["a", "b", "c"]
            .into_iter()
            .all(|sender| !limited(&rig.submit(from_transport("app:in", from(sender)))[0]))
    );
    rig.advance(MINUTE - 1);
    rig.configure(&manifests);
    rig.crash();
    assert!(limited(&rig.publish("app:in", from("a"))));
    rig.advance(1);
    assert!(!limited(&rig.publish("app:in", from("a"))));
    assert!(limited(&rig.publish("app:in", from("a"))), "12 bytes are over the hour's limit");
}

#[test]
fn hops_are_counted_and_limited() {
    let mut rig = Rig::new(&(plain("") + &switch("hopLimit: 3")));
    rig.publish_all("app:in", [2, 3].map(|hops| Message { hops, ..text(hops) }));
    assert_eq!(rig.consume("app:out").iter().map(|delivery| delivery.message.hops).collect::<Vec<_>>(), [3]);
    assert_eq!(rig.reasons(), [Code::HopLimit]);
}

#[test]
fn a_tagged_body_that_comes_back_is_a_duplicate_and_aliases_survive_restarts() {
    let mut rig = Rig::new(&route("chat", "app:a, app:b", "app:a, app:b", "render: {}"));
    rig.publish("app:a", text("hello"));
    let sent = bodies(&rig.consume("app:b"));
    rig.crash();
    assert!(is_duplicate(rig.publish("app:b", text(&sent[0]))));
    rig.publish("app:a", text("hello"));
    assert_eq!(bodies(&rig.consume("app:b")), sent);
}

#[test]
fn policy_is_that_of_the_moment_of_delivery() {
    let mut rig = Rig::new(&plain(""));
    rig.publish_all(
        "app:in",
        [Message { kind: "location".into(), ..text("here") }, text("too long"), text("fits")],
    );
    rig.configure(
        &(plain("") + &manifest("Policy", "strict", "rules: {dropKinds: [location], maxPayload: 4}")),
    );
    assert_eq!(bodies(&rig.consume("app:out")), ["fits"]);
    rig.publish("app:in", Message { kind: "location".into(), ..text("nobody is receiving") });
    assert_eq!(rig.reasons(), [Code::PolicyDenied, Code::PayloadTooLarge, Code::PolicyDenied]);
}

#[test]
fn truncation_is_counted_and_traced() {
    let mut rig = Rig::new(&plain("render: {tag: none, maxChars: 16}"));
    let Outcome::Accepted { id, .. } = rig.publish("app:in", text("x".repeat(17))) else { panic!() };
    rig.consume("app:out");
    let trace = rig.admin(|core| core.trace(&id.to_string())).unwrap();
    assert_eq!((trace.deliveries[0].state, rig.metrics.truncated.get()), (State::Delivered, 1));
    assert!(trace.deliveries[0].changes.unwrap().truncated);
}

#[test]
fn a_permanent_refusal_ends_at_once_and_keeps_what_the_destination_said() {
    let mut rig = Rig::new(&plain(""));
    rig.publish("app:in", keyed("order-7"));
    let taken = rig.take("app:out", 1);
    assert_eq!(
        rig.settle_as("another", &taken, Settlement::Delivered),
        0,
        "one client settled another's delivery"
    );
    rig.settle(&taken, Settlement::Rejected { detail: "no such account".into() });
    rig.crash();
    let letter = &rig.admin(|core| core.trace("order-7")).unwrap().deliveries[0];
    assert_eq!(
        (letter.reason, letter.attempts, &*letter.detail),
        (Some(Code::DestinationRefused), 1, "no such account")
    );
}

#[test]
fn a_replay_starts_afresh_under_the_current_config_and_adds_no_copy() {
    let denied = plain("ttl: 1h") + &manifest("Policy", "deny", "rules: {deny: true}");
    let mut rig = Rig::new(&denied);
    rig.publish("app:in", keyed("1"));
    let letters = rig.letter_ids();
    assert_eq!(rig.admin(|core| core.replay(&letters)).kept[0].1.code, Code::PolicyDenied);
    rig.advance(2 * HOUR);
    rig.configure(&plain("ttl: 1h"));
    assert_eq!([(); 2].map(|()| rig.admin(|core| core.replay(&letters)).replayed), [1, 0]);
    let delivered = rig.consume("app:out");
    assert_eq!(
        (delivered.len(), delivered[0].attempt, delivered[0].message.ttl),
        (1, 1, Some(Duration::from_hours(1)))
    );
    assert_eq!(rig.query("SELECT count(*) FROM kept"), 0);
}

#[test]
fn a_failing_when_gives_a_dead_letter_that_a_replay_cannot_smuggle_through() {
    let mut rig = Rig::new(&plain("when: 'headers.region == \"west\"'"));
    rig.publish("app:in", text("no headers"));
    assert_eq!(rig.reasons(), [Code::ExpressionError]);
    rig.configure(&plain("when: '\"region\" in headers'"));
    let letters = rig.letter_ids();
    assert_eq!(rig.admin(|core| core.replay(&letters)).replayed, 0);
    assert_eq!((rig.admin(|core| core.purge(&letters)), rig.reasons(), rig.depth()), (1, vec![], 0));
}

#[test]
fn dead_letters_are_kept_for_seven_days() {
    let mut rig = Rig::new(&(plain("") + &manifest("Policy", "deny", "rules: {deny: true}")));
    rig.publish("app:in", text("x"));
    rig.jump(7 * 24 * HOUR - MINUTE);
    assert_eq!(rig.reasons().len(), 1);
    rig.advance(2 * MINUTE);
    assert_eq!(rig.reasons(), []);
}

#[test]
fn an_attachment_is_stored_once_and_goes_with_its_last_delivery() {
    let mut rig = Rig::new(&plain(""));
    rig.publish_all("app:in", [with_file("one", &[7; 5000]), with_file("two", &[7; 5000])]);
    rig.crash();
    assert_eq!(rig.core().store.attachment_bytes(), 5000);
    let taken = rig.take("app:out", 2);
    rig.settle(&taken[..1], Settlement::Delivered);
    rig.settle(&taken[1..], failed("later"));
    rig.advance(MINUTE);
    assert_eq!(rig.consume("app:out")[0].message.attachments, with_file("", &[7; 5000]).attachments);
    assert_eq!((rig.core().store.attachment_bytes(), rig.query("SELECT count(*) FROM attachments")), (0, 0));
}

#[test]
fn an_attachment_that_does_not_fit_refuses_the_message_or_leaves_a_note() {
    let limits = switch("maxAttachmentBytes: 10, limits: {global: {attachmentBytes: 15}}");
    let mut rig = Rig::new(&(plain("render: {tag: none}") + &limits));
    let files = [[1; 11].as_slice(), &[1; 10], &[1; 10], &[2; 10]];
    let outcomes = rig.publish_all("app:in", files.map(|data| with_file("told", data)));
    assert_eq!(
        outcomes.iter().map(refusal).collect::<Vec<_>>(),
        [Some(Code::PayloadTooLarge), None, None, Some(Code::StoreFull)]
    );
    for data in [files[0], files[3]] {
        rig.submit(from_transport("app:in", with_file("untold", data)));
    }
    let notes =
        ["untold\n[dropped a.bin: 11 B over 10 B limit]", "untold\n[dropped a.bin: cas budget exceeded]"];
    assert_eq!(bodies(&rig.consume("app:out"))[2..], notes);
}

#[test]
fn a_discard_is_announced() {
    let mut rig = Rig::new(&plain(""));
    let mut events = rig.core().desk.events.subscribe();
    rig.publish("app:nowhere", text("x"));
    assert_eq!(serde_json::to_value(events.try_recv().unwrap()).unwrap()["reason"], "NO_ROUTE");
}

#[test]
fn a_rendered_delivery_does_not_name_its_sender() {
    for render in ["render: {}", "render: {tag: none}"] {
        let mut rig = Rig::new(&plain(render));
        rig.publish("app:in", Message { sender: "+15555550142".into(), ..text("hello") });
        assert!(!format!("{:?}", rig.consume("app:out")[0]).contains("5550142"));
    }
}
