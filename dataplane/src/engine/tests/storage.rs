//! What reaches the disk, what leaves it, and what happens when it is full or damaged.

use tokio::sync::oneshot;
use turnout_wire::{Code, Message, Outcome, Priority, Settlement};

use super::rig::*;
use crate::engine::{Command, Publish};

fn block() -> Message {
    Message::new(vec![b'x'; 50_000])
}

/// Publishes until the first refusal, which must be for lack of room. Returns how many were accepted.
fn fill(rig: &mut Rig, source: &str, message: &Message) -> usize {
    let outcomes = (0..1000).map(|_| refusal(&rig.publish(source, message.clone())));
    let (accepted, code) = outcomes.enumerate().find(|(_, code)| code.is_some()).unwrap();
    assert_eq!(code, Some(Code::StoreFull));
    accepted
}

#[test]
fn all_that_arrives_together_shares_one_commit_and_one_row() {
    let mut rig = Rig::new(&route("fan", "app:in", "app:a, app:b, app:c", ""));
    let (before, now) = (rig.metrics.commit_latency.get_sample_count(), rig.now);
    let publish = Publish::from_transport("app:in".parse().unwrap(), vec![text("x")]);
    rig.core().turn(now, (0..200).map(|_| Command::Publish(publish.clone(), oneshot::channel().0))).unwrap();
    assert_eq!(rig.metrics.commit_latency.get_sample_count() - before, 1);
    assert_eq!(
        (rig.query("SELECT count(*) FROM runs"), rig.query("SELECT count(*) FROM segments"), rig.depth()),
        (1, 3, 600)
    );
}

#[test]
fn a_failed_write_acknowledges_nothing_and_leaves_no_part_of_a_fan_out() {
    let mut rig = Rig::new(&route("fan", "app:in", "app:a, app:b", ""));
    let second_segment_fails =
        "CREATE TRIGGER fault BEFORE INSERT ON segments WHEN (SELECT count(*) FROM segments) = 1
                                BEGIN SELECT RAISE(FAIL, 'disk error'); END";
    rig.crash_and(|db| db.execute_batch(second_segment_fails).unwrap());
    let ((done, mut answer), now) = (oneshot::channel(), rig.now);
    let keyed = Message { key: "1".into(), ..text("x") };
    let publish = Publish::from_transport("app:in".parse().unwrap(), vec![keyed.clone()]);
    assert!(rig.core().turn(now, [Command::Publish(publish, done)]).is_err());
    rig.crash_and(|db| db.execute_batch("DROP TRIGGER fault").unwrap());
    assert_eq!((answer.try_recv().ok(), rig.depth()), (None, 0));
    assert!(matches!(rig.publish("app:in", keyed), Outcome::Accepted { deliveries: 2, .. }));
}

#[test]
fn a_straggler_does_not_pin_its_run() {
    let mut rig = Rig::new(&(plain("") + &route("rare", "app:in", "app:absent", "when: 'kind == \"rare\"'")));
    let kind = |number| if number == 150 { "rare" } else { "" }.into();
    rig.publish_all(
        "app:in",
        (0..200).map(|number| Message { kind: kind(number), ..text(format!("{number:1000}")) }),
    );
    assert_eq!(rig.consume("app:out").len(), 200);
    rig.advance(MINUTE);
    assert!(rig.query("SELECT sum(length(data)) FROM runs") < 2000);
    assert_eq!(bodies(&rig.consume("app:absent")), [format!("{:1000}", 150)]);
}

#[test]
fn a_drained_backlog_gives_its_disk_back() {
    let mut rig = Rig::new(&plain(""));
    (0..10).for_each(|_| drop(rig.publish_all("app:in", vec![block(); 100])));
    assert_eq!(rig.consume("app:out").len(), 1000);
    rig.advance(MINUTE);
    assert!(rig.dir.path().join("queue.db").metadata().unwrap().len() < 20 << 20);
}

#[test]
fn a_filling_store_refuses_the_largest_backlog_first_and_emergencies_last() {
    let mut rig = Rig::new(
        &(plain("") + &route("absent", "app:flood", "app:absent", "") + &switch("storage: {size: 16Mi}")),
    );
    let flooded = fill(&mut rig, "app:flood", &block());
    assert!(fill(&mut rig, "app:in", &block()) > 0);
    let emergencies = fill(&mut rig, "app:flood", &Message { priority: Priority::Emergency, ..block() });
    assert!(flooded > 200 && emergencies > 0);
    rig.crash();
    assert_eq!(rig.consume("app:absent").len(), flooded + emergencies);
    rig.advance(SECOND);
    assert_eq!(refusal(&rig.publish("app:flood", block())), None);
}

#[test]
fn a_filling_store_sheds_expired_entries_and_keeps_dead_letters() {
    let mut rig = Rig::new(&(plain("ttl: 1m") + &switch("storage: {size: 16Mi}")));
    rig.publish("app:in", text("refused"));
    let taken = rig.take("app:out", 1);
    rig.settle(&taken, Settlement::Rejected { detail: String::new() });
    let first = fill(&mut rig, "app:in", &block());
    rig.advance(MINUTE);
    assert!(fill(&mut rig, "app:in", &block()) >= first * 9 / 10);
    assert_eq!(
        (rig.reasons(), rig.metrics.evicted("dead_letters").get()),
        (vec![Code::DestinationRefused], first as u64)
    );
}

#[test]
fn a_damaged_message_becomes_a_dead_letter_and_its_neighbours_flow() {
    let mut rig = Rig::new(&plain(""));
    rig.publish_all("app:in", ["one", "two", "three"].map(text));
    rig.crash_and(|db| {
        let mut data: Vec<u8> = db.query_row("SELECT data FROM runs", [], |row| row.get(0)).unwrap();
        let at = data.windows(3).position(|window| window == b"two").unwrap();
        data[at] ^= 1;
        db.execute("UPDATE runs SET data = ?", [data]).unwrap()
    });
    assert_eq!(bodies(&rig.consume("app:out")), ["one", "three"]);
    assert_eq!(rig.reasons(), [Code::MessageDamaged]);
}

#[test]
fn expiry_and_failures_never_take_the_room_that_is_kept_for_draining() {
    let failing = route("failing", "app:other", "app:failing", "ttl: 1d");
    let mut rig = Rig::new(&(plain("ttl: 1m") + &failing + &switch("storage: {size: 4Mi}")));
    let flood = |rig: &mut Rig, source| {
        let batches = (0..100).map(|_| rig.publish_all(source, vec![text("x"); 1000]));
        batches.flatten().take_while(|outcome| refusal(outcome).is_none()).count() as u64
    };
    let is_safe = |rig: &mut Rig| {
        let space = rig.admin(|core| core.snapshot()).space;
        space.free >= space.reserve() / 2
    };
    assert!(flood(&mut rig, "app:in") > 20_000);
    let queued = rig.depth();
    rig.advance(MINUTE);
    assert_eq!((rig.depth(), rig.metrics.expired.get(), is_safe(&mut rig)), (0, queued, true));

    flood(&mut rig, "app:other");
    let queued = rig.depth();
    while let taken @ [_, ..] = rig.take("app:failing", 1000).as_slice() {
        rig.settle(taken, failed("busy"));
    }
    assert_eq!((rig.depth(), is_safe(&mut rig)), (queued, true));
    rig.advance(MINUTE);
    assert_eq!(rig.consume("app:failing").len() as u64, queued);
}

#[test]
fn large_messages_expire_in_small_commits() {
    let mut rig = Rig::new(&(plain("ttl: 1m") + &switch("storage: {size: 128Mi}")));
    (0..40).for_each(|_| drop(rig.publish("app:in", Message::new(vec![0; 1 << 20]))));
    let commits = rig.metrics.commit_latency.get_sample_count();
    rig.advance(2 * MINUTE);
    assert_eq!(rig.reasons().len(), 40);
    assert!(rig.metrics.commit_latency.get_sample_count() - commits >= 20);
}

#[test]
fn one_routes_dead_letters_do_not_stop_the_others() {
    let denial = manifest("Policy", "deny", "match: {routes: [denied]}, rules: {deny: true}");
    let denied = route("denied", "app:flood", "app:nobody", "") + &denial;
    let mut rig = Rig::new(&(plain("") + &denied + &switch("storage: {size: 16Mi}")));
    fill(&mut rig, "app:flood", &block());
    rig.crash();
    assert!(fill(&mut rig, "app:flood", &block()) < 5, "a restart forgot whose letters they are");
    assert_eq!(refusal(&rig.publish("app:in", block())), None);
}

#[test]
fn a_destination_without_room_is_left_out_only_if_a_resend_could_reach_it() {
    let routes = route("fan", "app:in", "app:absent, app:out", "") + &switch("storage: {size: 16Mi}");
    let mut rig = Rig::new(&routes);
    let partly = (0..1000).find_map(|_| {
        let outcome = rig.publish("app:in", block());
        assert_eq!(rig.consume("app:out").len(), 1);
        matches!(outcome, Outcome::Accepted { deliveries: 1, .. }).then_some(outcome)
    });
    assert!(matches!(partly, Some(Outcome::Accepted { refused, .. }) if refused[0].code == Code::StoreFull));
    assert_eq!(
        refusal(&rig.publish("app:in", Message { key: "1".into(), ..block() })),
        Some(Code::StoreFull)
    );
}
