//! Who gets what, and when.

use std::time::Duration;

use turnout_wire::{Code, Message, Priority, Settlement};

use super::rig::*;
use crate::engine::{Command, State};

#[test]
fn a_waiting_receiver_gets_any_number_of_messages_with_no_time_passing() {
    let mut rig = Rig::new(&plain(""));
    let mut receiver = rig.subscribe("app:out", 5000, None);
    rig.publish_all("app:in", (0..5000).map(text));
    assert_eq!(bodies(&receiver.drain()), Vec::from_iter((0..5000).map(|number| number.to_string())));
}

#[test]
fn priority_is_strict_and_order_holds_across_routes() {
    let mut rig = Rig::new(&(route("a", "app:a", "app:out", "") + &route("b", "app:b", "app:out", "")));
    for (source, body, priority) in [
        ("app:a", 5, Priority::Background),
        ("app:a", 2, Priority::Normal),
        ("app:b", 3, Priority::Normal),
        ("app:a", 4, Priority::Normal),
        ("app:b", 1, Priority::High),
    ] {
        rig.publish(source, urgent(body, priority));
    }
    assert_eq!(bodies(&rig.consume("app:out")), ["1", "2", "3", "4", "5"]);
}

#[test]
fn a_million_waiting_deliveries_stay_on_disk_and_an_emergency_passes_them() {
    let mut rig = Rig::new(&(route("absent", "app:flood", "app:absent", "") + &plain("")));
    for _ in 0..100 {
        rig.publish_all("app:flood", vec![Message::new(&b"x"[..]); 10_000]);
    }
    rig.publish("app:flood", urgent("fire", Priority::Emergency));
    let in_memory: usize =
        rig.core().lanes.iter().flat_map(|(_, lane)| &lane.classes).map(|class| class.loaded.len()).sum();
    assert!(in_memory <= 33 && rig.depth() == 1_000_001);
    rig.publish("app:in", text("unhindered"));
    assert_eq!(bodies(&rig.consume("app:out")), ["unhindered"]);
    assert_eq!(bodies(&rig.take("app:absent", 2)), ["fire", "x"]);
}

#[test]
fn receivers_share_a_destination_and_what_one_leaves_goes_back_in_order() {
    let mut rig = Rig::new(&plain(""));
    let (mut first, mut second) = (rig.subscribe("app:out", 2, None), rig.subscribe("app:out", 2, None));
    (1..=5).for_each(|number| drop(rig.publish("app:in", text(number))));
    assert_eq!([bodies(&first.drain()), bodies(&second.drain())], [["1", "3"], ["2", "4"]]);
    rig.send(Command::Unsubscribe(second.id));
    let rest = rig.take("app:out", 10);
    assert_eq!(bodies(&rest), ["2", "4", "5"]);
    assert!(rest.iter().all(|delivery| delivery.attempt == 1));
}

#[test]
fn the_default_retry_schedule_takes_three_hours_and_ends_in_a_dead_letter() {
    let mut rig = Rig::new(&plain(""));
    rig.publish("app:in", text("x"));
    for (attempt, wait) in (1..).zip([5, 30, 120, 600, 3600, 3600, 3600].map(|seconds| seconds * SECOND)) {
        let taken = rig.take("app:out", 1);
        assert_eq!(taken[0].attempt, attempt);
        rig.settle(&taken, failed("busy"));
        rig.advance(wait - 1);
        rig.crash();
        assert_eq!(rig.take("app:out", 1), []);
        rig.advance(1 + wait / 10);
    }
    let last = rig.take("app:out", 1);
    rig.settle(&last, failed("still busy"));
    let letter = &rig.list(Some(State::DeadLetter))[0];
    assert_eq!(
        (letter.reason, letter.attempts, &*letter.detail),
        (Some(Code::RetryExhausted), 8, "still busy")
    );
    assert_eq!(rig.metrics.retries_exhausted.get(), 1);
}

#[test]
fn a_receiver_that_never_answers_uses_up_the_attempts_and_an_absent_one_uses_none() {
    let mut rig = Rig::new(&plain("retry: {maxAttempts: 3}"));
    rig.publish("app:in", text("x"));
    rig.advance(HOUR);
    let mut silent = rig.subscribe("app:out", 100, Some(Duration::from_secs(30)));
    rig.advance(HOUR);
    assert_eq!(silent.drain().iter().map(|delivery| delivery.attempt).collect::<Vec<_>>(), [1, 2, 3]);
    assert_eq!(rig.reasons(), [Code::RetryExhausted]);
}

#[test]
fn nothing_overtakes_a_retry_on_an_ordered_route() {
    for (ordered, expected) in [(true, ["first", "fire", "second"]), (false, ["fire", "second", "first"])] {
        let mut rig = Rig::new(&plain(&format!("ordered: {ordered}")));
        rig.publish_all("app:in", [text("first"), text("second")]);
        let taken = rig.take("app:out", 1);
        rig.settle(&taken, failed("busy"));
        rig.publish("app:in", urgent("fire", Priority::Emergency));
        rig.crash();
        let mut arrived = bodies(&rig.consume("app:out"));
        rig.advance(MINUTE);
        arrived.extend(bodies(&rig.consume("app:out")));
        assert_eq!(arrived, expected);
    }
}

#[test]
fn each_ttl_is_noticed_on_time_with_nobody_receiving() {
    let policy = manifest("Policy", "positions", "match: {when: 'kind == \"location\"'}, rules: {ttl: 2m}");
    let mut rig = Rig::new(
        &(plain("ttl: 3m") + &route("other", "app:other", "app:out", "") + &policy + &switch("ttl: 4m")),
    );
    // Enough in front that the others are on disk only.
    (0..40).for_each(|_| drop(rig.publish("app:in", text("route"))));
    rig.publish("app:in", Message { ttl: Some(Duration::from_mins(1)), ..text("message") });
    rig.publish("app:in", Message { kind: "location".into(), ..text("policy") });
    rig.publish("app:other", text("switch"));
    for (before, after) in [(0, 1), (1, 2), (2, 42), (42, 43)] {
        rig.advance(MINUTE - 1);
        assert_eq!(rig.metrics.expired.get(), before);
        rig.advance(1);
        assert_eq!(rig.metrics.expired.get(), after);
    }
    assert_eq!((rig.list(Some(State::Expired)).len(), rig.query("SELECT count(*) FROM runs")), (43, 0));
}

#[test]
fn a_budget_is_served_in_priority_order_and_outlives_reloads_and_restarts() {
    let radio = switch("transports: [{name: radio, plugin: {command: [x]}, budget: {messagesPerMinute: 2}}]");
    let manifests = route("a", "app:a", "radio:a", "") + &route("b", "app:b", "radio:b", "") + &radio;
    let mut rig = Rig::new(&manifests);
    rig.publish_all("app:a", (1..=4).map(text));
    assert_eq!(bodies(&rig.consume("radio")), ["1", "2"]);
    rig.advance(30 * SECOND);
    rig.configure(&manifests);
    rig.crash();
    let mut receiver = rig.subscribe("radio", 100, None);
    rig.publish_all("app:b", [urgent("high", Priority::High), urgent("fire", Priority::Emergency)]);
    assert_eq!(bodies(&receiver.drain()), ["fire"]);
    rig.advance(30 * SECOND);
    assert_eq!(bodies(&receiver.drain()), ["high", "3"]);
}

#[test]
fn a_deleted_routes_backlog_waits_ten_minutes_for_it() {
    let other = route("other", "app:x", "app:y", "");
    let mut rig = Rig::new(&plain(""));
    rig.publish_all("app:in", [text("1"), text("2")]);
    rig.configure(&other);
    rig.advance(10 * MINUTE - 1);
    assert_eq!(rig.take("app:out", 1), []);
    rig.configure(&plain(""));
    let taken = rig.take("app:out", 1);
    rig.settle(&taken, Settlement::Delivered);
    rig.configure(&other);
    rig.advance(10 * MINUTE);
    assert_eq!(rig.reasons(), [Code::RouteConfigMissing]);
}

#[test]
fn a_broken_route_or_policy_holds_delivery_and_loses_nothing() {
    for broken in [
        plain("when: 'kind =='"),
        plain("") + &manifest("Policy", "broken", "match: {when: '('}, rules: {deny: true}"),
    ] {
        let mut rig = Rig::new(&plain(""));
        rig.configure(&broken);
        rig.publish("app:in", text("held"));
        let mut receiver = rig.subscribe("app:out", 1, None);
        rig.advance(HOUR);
        assert_eq!(receiver.drain(), []);
        rig.configure(&plain(""));
        assert_eq!(bodies(&receiver.drain()), ["held"]);
    }
}

#[test]
fn the_clock_going_back_strands_no_retry_or_lease() {
    let mut rig = Rig::new(&plain(""));
    rig.publish_all("app:in", [text("retried"), text("leased")]);
    let mut receiver = rig.subscribe("app:out", 4, Some(Duration::from_secs(30)));
    rig.settle(&receiver.drain()[..1], failed("busy"));
    rig.jump(-365 * 24 * HOUR);
    rig.advance(30 * SECOND);
    assert_eq!(bodies(&receiver.drain()), ["retried", "leased"]);
}

#[test]
fn the_clock_going_forward_brings_on_retries_and_leases_and_ends_the_rest_visibly() {
    let mut rig = Rig::new(&(plain("") + &route("brief", "app:brief", "app:out", "ttl: 1h")));
    rig.publish_all("app:in", [text("retried"), text("leased")]);
    let mut receiver = rig.subscribe("app:out", 2, Some(Duration::from_secs(30)));
    rig.settle(&receiver.drain()[..1], failed("busy"));
    rig.publish("app:brief", text("expired"));
    rig.jump(23 * HOUR);
    assert_eq!(bodies(&rig.consume("app:out")), ["retried", "leased"]);
    assert_eq!((rig.reasons(), rig.depth()), (vec![Code::TtlExpired], 0));
}

#[test]
fn a_retry_made_while_the_clock_was_ahead_comes_due_once_it_is_put_right() {
    let mut rig = Rig::new(&plain(""));
    rig.jump(365 * 24 * HOUR);
    rig.publish("app:in", text("retried"));
    let taken = rig.take("app:out", 1);
    rig.settle(&taken, failed("busy"));
    rig.jump(-365 * 24 * HOUR);
    rig.advance(30 * SECOND);
    assert_eq!(bodies(&rig.consume("app:out")), ["retried"]);
}

#[test]
fn while_memory_is_short_large_messages_wait_and_small_ones_go_to_those_that_keep_up() {
    let mut rig = Rig::new(&(plain("") + &route("large", "app:big", "app:roomy", "")));
    let [mut stalled, mut healthy, mut roomy] =
        ["app:out", "app:out", "app:roomy"].map(|destination| rig.subscribe(destination, 100, None));
    let others = [rig.unsent.charge(50 << 20), rig.unsent.charge(50 << 20)];
    rig.publish("app:big", Message::new(vec![0; 1 << 20]));
    let mut taken = 0;
    for _ in 0..10 {
        rig.publish("app:in", Message::new(vec![0; 100_000]));
        taken += healthy.drain().len();
    }
    assert_eq!((stalled.drain().len(), taken, roomy.drain().len()), (1, 9, 0));
    drop(others);
    rig.advance(SECOND);
    assert_eq!((roomy.drain().len(), rig.unsent.total()), (1, 0));
}
