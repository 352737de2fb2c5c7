use std::{sync::Arc, time::Duration};

use turnout_model::*;
use turnout_wire::{Message, Priority};

use crate::support::*;

fn reach(config: &Config, source: &str) -> Vec<String> {
    let targets = config.targets(&address(source));
    targets
        .iter()
        .map(|target| format!("{} {} {}", target.route.name, target.destination, target.copy))
        .collect()
}

#[test]
fn a_message_fans_out_in_order_and_never_returns_to_its_source() {
    let members = "app:a, {protocol: app, endpoint: b}, app:c";
    let config =
        valid(&[route("chat", members, members, ""), route("log", "app:b", "app:c, app:d, app:c", "")]);
    assert_eq!(
        reach(&config, "app:b"),
        ["chat app:a 0", "chat app:c 0", "log app:c 0", "log app:d 0", "log app:c 1"]
    );
    assert!(reach(&config, "app:d").is_empty());
    assert!(reach(&config, "app:B").is_empty());
}

#[test]
fn wildcards_match_any_rest_and_a_route_matches_once() {
    let config = valid(&[
        route("deep", "app:shop/eu/*", "app:x", ""),
        route("all", "app:*, app:shop/*, app:shop/eu/1", "app:x", ""),
        route("shop", "app:shop/*", "app:x", ""),
    ]);
    assert_eq!(reach(&config, "app:shop/eu/1"), ["deep app:x 0", "all app:x 0", "shop app:x 0"]);
    assert_eq!(reach(&config, "app:shop"), ["all app:x 0"]);
    assert_eq!(reach(&config, "app:shopping/eu"), ["all app:x 0"]);
    assert!(reach(&config, "apps:shop/eu").is_empty());
}

#[test]
fn an_invalid_route_is_named_with_its_key_and_stops_no_other() {
    let transports = switch(
        "transports: [{name: m, mqtt: {url: 'mqtt://b'}}, {name: h, http: {endpoints: {p: {url: 'http://x'}}}}]",
    );
    for (sources, destinations, rest, expected) in [
        ("app:sh*", "app:b", "", "spec.sources[0]: in \"app:sh*\", * must come last"),
        ("app:*/x", "app:b", "", "* must come last"),
        ("app:a", "app:b, app:*", "", "spec.destinations[1]: \"app:*\": only a source"),
        ("", "app:b", "", "spec.sources: name at least one"),
        ("ap:a", "app:b", "", "add a transport ap to the Switch, or use one of app, edri, service, m, h"),
        ("'app: a'", "app:b", "", "remove the space"),
        ("service:a:80", "app:b", "", "only be a destination"),
        ("app:a", "service:audit", "", "the port is missing"),
        ("app:a", "service:audit:0/x", "", "PORT is a number"),
        ("app:a", "service:audit.other:80", "", "a Service of this namespace"),
        ("app:a", "service:2130706433:80", "", "a Service of this namespace"),
        ("app:a", "service:a:80@b/x", "", "PORT is a number"),
        ("app:a", "'service:a:80/x y'", "", "percent-encode"),
        ("h:p", "app:b", "", "a webhook can only be a destination"),
        ("app:a", "h:q", "", "http.endpoints"),
        ("m:a/+/b", "app:b", "", "MQTT's + and #"),
        ("app:a", "edri:b", "", "has no other kind"),
        ("edri:a", "edri:b, app:b", "", "has no other kind"),
        ("edri:*", "edri:b", "", "naming one SwitchSecret"),
        ("edri:a", "edri:b/router", "", "naming one SwitchSecret"),
        ("edri:a", "edri:b", "render: {}", "spec.render: EDRI events are not text"),
        ("app:a", "app:b", "render: {maxChars: 15}", "spec.render.maxChars"),
        ("app:a", "app:b", "queueMax: 0", "for no limit, remove the key"),
        ("app:a", "app:b", "retry: {backoff: []}", "spec.retry.backoff"),
        ("app:a", "app:b", "retry: {maxAttempts: 0}", "spec.retry.maxAttempts"),
    ] {
        let config =
            compiled(&[transports.clone(), route("bad", sources, destinations, rest), simple_route("")]);
        assert_mentions(&lines(config.problems()), expected);
        assert_eq!(config.problems().len(), 1);
        assert_eq!(reach(&config, "app:a"), ["r app:b 0"]);
    }
}

#[test]
fn no_resource_can_take_the_name_of_the_built_in_route() {
    let config = compiled(&[route("@edri", "app:a", "app:b", "")]);
    assert_mentions(&lines(config.problems()), "metadata.name");
    assert_eq!(config.routes().count(), 0);
}

#[test]
fn a_service_address_gives_its_parts() {
    let (full, bare) = (address("service:audit:8080/events?v=1"), address("service:audit:80"));
    assert_eq!(
        ServiceAddress::parse(&full),
        Ok(ServiceAddress { name: "audit", port: 8080, path: "/events?v=1" })
    );
    assert_eq!(ServiceAddress::parse(&bare).unwrap().path, "/");
}

#[test]
fn edri_routers_reach_their_own_secret_and_others_only_along_a_route() {
    let config = valid(&[route("across", "edri:a", "edri:b", ""), route("any", "app:*", "app:x", "")]);
    let via = |from, to| config.mailbox_target(&address(from), &address(to));
    let within = via("edri:a/1", "edri:a/2").unwrap();
    assert_eq!((&*within.route.name, within.destination.as_str()), ("@edri", "edri:a/2"));
    assert!(within.route.ordered);
    assert_eq!(via("edri:a/1", "edri:b/2").unwrap().route.name, "across");
    for (from, to) in
        [("edri:b/2", "edri:a/1"), ("edri:a/1", "edri:ab/1"), ("app:a", "edri:a/1"), ("edri:a/1", "app:x")]
    {
        assert!(via(from, to).is_none(), "{from} to {to}");
    }
    assert!(config.edri_reaches("a", "b") && !config.edri_reaches("b", "a"));
    assert!(reach(&config, "edri:a").is_empty());
}

#[test]
fn a_stored_delivery_finds_its_target_only_while_the_route_has_it() {
    let config = valid(&[route("r", "app:a", "app:b, app:b", ""), route("across", "edri:a", "edri:b", "")]);
    for (route, destination, copy, found) in [
        ("r", "app:b", 1, true),
        ("r", "app:b", 2, false),
        ("r", "app:c", 0, false),
        ("r", "edri:b/1", 0, false),
        ("gone", "app:b", 0, false),
        ("across", "edri:b/1", 0, true),
        ("across", "edri:a/1", 0, false),
        ("@edri", "edri:z/1", 0, true),
        ("@edri", "app:b", 0, false),
    ] {
        let target = config.target(route, &address(destination), copy);
        let expected = found.then(|| (address(destination), copy));
        assert_eq!(target.map(|target| (target.destination.clone(), target.copy)), expected, "{route}");
    }
}

#[test]
fn a_route_edited_into_an_invalid_state_queues_and_is_held_even_after_a_restart() {
    let before = valid(&[simple_route("ttl: 1h")]);
    assert!(before.last_valid_routes().is_empty());
    let mut edited = resources(&[route("r", "app:a", "app:elsewhere", "when: 'nope'")]);
    let after = compile(&edited, Some(&before));
    edited.last_valid_routes = after.last_valid_routes();
    edited.routes[0].spec = Err("undecodable".to_owned());

    for config in [&after, &compile(&edited, None)] {
        let trip = Trip::from(config, "app:a");
        assert_eq!(trip.target.destination, address("app:b"));
        assert_mentions(trip.target.hold.as_deref().unwrap(), "Route r is invalid");
        let queued = Admission::Queue { priority: Priority::Normal, ttl: Duration::from_secs(3600) };
        assert_eq!(trip.admit(&text("x")), queued);
    }
    let repaired = compile(&resources(&[simple_route("ttl: 1h")]), Some(&after));
    assert_eq!(Trip::from(&repaired, "app:a").target.hold, None);
    assert_eq!(compile(&Resources::default(), Some(&after)).routes().count(), 0);
}

#[test]
fn a_route_whose_transport_is_removed_keeps_its_backlog() {
    let to_plugin = route("r", "app:a", "p:b", "");
    let before = valid(&[switch("transports: [{name: p, plugin: {}}]"), to_plugin.clone()]);
    let after = compile(&resources(&[to_plugin]), Some(&before));
    assert!(after.target("r", &address("p:b"), 0).unwrap().hold.is_some());
}

#[test]
fn an_unchanged_route_is_reused_unless_what_it_inherits_changes() {
    let before = valid(&[simple_route("")]);
    let same = compile(&resources(&[simple_route(""), route("new", "app:c", "app:d", "")]), Some(&before));
    assert!(Arc::ptr_eq(before.route("r").unwrap(), same.route("r").unwrap()));

    let limited = resources(&[switch("ttl: 1m, limits: {perRoute: {queueMax: 5}}"), simple_route("")]);
    let after = compile(&limited, Some(&before));
    let route = after.route("r").unwrap();
    assert_eq!((route.ttl, route.queue_max), (Duration::from_secs(60), Some(5)));
}

#[test]
fn the_ttl_is_the_least_that_applies_and_the_route_sets_the_priority() {
    let trip = Trip::under(&[
        switch("ttl: 1m"),
        simple_route("ttl: 1h, priority: high"),
        policy("p", "match: {when: 'kind == \"location\"'}, rules: {ttl: 30s}"),
    ]);
    let queued = |seconds| Admission::Queue { priority: Priority::High, ttl: Duration::from_secs(seconds) };
    let own = |seconds| Message { ttl: Some(Duration::from_secs(seconds)), ..text("") };
    assert_eq!(trip.admit(&own(7200)), queued(3600));
    assert_eq!(trip.admit(&own(90)), queued(90));
    assert_eq!(trip.admit(&Message { kind: "location".into(), ..own(90) }), queued(30));
}

#[test]
fn the_default_retry_schedule_is_relayfabrics_with_a_tenth_of_jitter() {
    let config = valid(&[simple_route("")]);
    let retry = &config.route("r").unwrap().retry;
    let waits: Vec<_> =
        (1..).map_while(|attempt| retry.wait(attempt, 0.0)).map(|wait| wait.as_secs()).collect();
    assert_eq!(waits, [5, 30, 120, 600, 3600, 3600, 3600]);
    assert_eq!(retry.wait(2, 1.0), Some(Duration::from_secs(33)));
    assert_eq!(retry.wait(2, f64::NAN), Some(Duration::from_secs(30)));
}

#[test]
fn an_address_that_no_switch_secret_serves_is_a_warning() {
    let config = valid(&[
        manifest("SwitchSecret", "shop", ""),
        route("r", "app:shop/eu/*, app:*, app:other/*", "app:shop, app:shop/x, app:shopping", ""),
        route("e", "edri:shop", "edri:absent", ""),
    ]);
    let of_routes = config.warnings().iter().filter(|warning| warning.kind == Kind::Route);
    let places: Vec<_> = of_routes.filter_map(|warning| warning.message.split(':').next()).collect();
    assert_eq!(places, ["spec.sources[2]", "spec.destinations[2]", "spec.destinations[0]"]);
}

#[test]
fn the_content_key_tells_apart_what_relayfabric_confuses() {
    let key = |message: &Message| content_key(&address("p:x"), message);
    let files = vec![file("a", "", 1), file("b", "", 2)];
    let base = Message { sender: "ab".into(), created_at: Some(0), attachments: files, ..text("ok") };
    for other in [
        Message { kind: "ack".into(), ..base.clone() },
        Message { created_at: Some(1), ..base.clone() },
        Message { created_at: None, ..base.clone() },
        Message { sender: "a".into(), kind: "b".into(), ..base.clone() },
        Message { attachments: vec![file("a", "", 1)], ..base.clone() },
    ] {
        assert_ne!(key(&other), key(&base));
    }
    assert_ne!(content_key(&address("p:y"), &base), key(&base));
    let attachments = vec![file("renamed", "", 2), file("a", "", 1)];
    assert_eq!(key(&Message { attachments, priority: Priority::High, ..base.clone() }), key(&base));
}
