use std::time::Duration;

use proptest::prelude::*;
use turnout_model::*;
use turnout_wire::{Code, Message};

use crate::support::*;

fn under_rules(route_rest: &str, rules: &[&str]) -> Trip {
    let policies =
        (0..).zip(rules).map(|(n, rules)| policy(&format!("p{n}"), &format!("rules: {{{rules}}}")));
    Trip::under(&policies.chain([simple_route(route_rest)]).collect::<Vec<_>>())
}

#[test]
fn the_tightest_rule_wins_in_either_order() {
    let message =
        Message { kind: "text".into(), attachments: vec![file("f", "x/y", 10)], ..text("0123456789abcdef") };
    for (loose, tight, expected) in [
        ("deny: false", "deny: true", "POLICY_DENIED"),
        ("dropKinds: [location]", "dropKinds: [text]", "POLICY_DENIED"),
        ("maxPayload: 12", "maxPayload: 8", "01234…"),
        ("attachments: allow", "attachments: reject", "0123456789abcdef\n[attachment omitted]"),
        (
            "maxAttachmentBytes: 10",
            "maxAttachmentBytes: 9",
            "0123456789abcdef\n[dropped f: 10 B over 9 B limit]",
        ),
    ] {
        for rules in [[loose, tight], [tight, loose]] {
            assert_eq!(under_rules("render: {tag: none}", &rules).outcome(&message), expected);
        }
        assert_ne!(under_rules("render: {tag: none}", &[loose]).outcome(&message), expected);
    }
}

#[test]
fn a_policy_applies_only_where_every_selector_matches() {
    for (selector, denied) in [
        ("", true),
        (
            "routes: [r, other], sourceProtocol: [app], destinationProtocol: [service], when: 'size == 1'",
            true,
        ),
        ("routes: [other]", false),
        ("sourceProtocol: [service]", false),
        ("routes: [r], destinationProtocol: [app]", false),
        ("routes: [r], when: 'size == 2'", false),
        ("when: 'priority == \"bulk\"'", true),
    ] {
        let deny = policy("p", &format!("match: {{{selector}}}, rules: {{deny: true}}"));
        let trip = Trip::under(&[route("r", "app:a", "service:s:80", "priority: bulk"), deny]);
        assert_eq!(trip.outcome(&text("x")) == "POLICY_DENIED", denied, "{selector}");
    }
}

#[test]
fn a_policy_reaches_edri_mailboxes() {
    let config = valid(&[
        route("across", "edri:a", "edri:b", ""),
        policy("p", "match: {routes: [across]}, rules: {deny: true}"),
    ]);
    let names = |to| {
        let target = config.mailbox_target(&address("edri:a/1"), &address(to)).unwrap();
        target.policy_names().collect::<Vec<_>>().join(" ")
    };
    assert_eq!((names("edri:b/2"), names("edri:a/2")), ("p".to_owned(), String::new()));
}

#[test]
fn a_policy_whose_condition_fails_gives_a_dead_letter() {
    let trip = Trip::under(&[
        simple_route(""),
        policy("p", "match: {when: 'headers.x == \"1\"'}, rules: {ttl: 1s}"),
    ]);
    assert_eq!(trip.outcome(&text("x")), "EXPRESSION_ERROR");
    assert!(matches!(trip.admit(&text("x")), Admission::Dead(fault) if fault.message.contains("Policy p")));
}

#[test]
fn a_policy_added_later_expires_what_has_waited_too_long() {
    let mut trip = under_rules("", &["ttl: 1m"]);
    trip.age = Duration::from_secs(59);
    assert_eq!(trip.outcome(&text("x")), "x");
    trip.age = Duration::from_secs(61);
    assert_eq!(trip.outcome(&text("x")), "TTL_EXPIRED");
}

#[test]
fn a_broken_policy_holds_what_it_could_match_and_nothing_else() {
    let routes =
        [route("r", "app:a", "app:b, service:s:80", ""), route("other", "app:a", "app:c", "")].concat();
    let held = |resources: &Resources| {
        let config = compile(resources, None);
        assert_eq!(config.problems().len(), 1);
        config.targets(&address("app:a")).iter().map(|target| target.hold.is_some()).collect::<Vec<_>>()
    };
    let selecting =
        |selector| resources(&[routes.clone(), policy("p", &format!("match: {{{selector}}}, rules: {{}}"))]);
    assert_eq!(held(&selecting("routes: [r], when: '('")), [true, true, false]);
    assert_eq!(held(&selecting("destinationProtocol: [service], when: '('")), [false, true, false]);
    assert_eq!(held(&selecting("sourceProtocol: [edri], when: '('")), [false, false, false]);
    assert_eq!(held(&selecting("routes: [other], destinationProtocol: ['app:c']")), [false, false, true]);

    let mut undecodable = selecting("routes: [r]");
    undecodable.policies[0].spec = Err("undecodable".to_owned());
    assert_eq!(held(&undecodable), [true, true, true]);
    assert_eq!(Trip::from(&compile(&undecodable, None), "app:a").outcome(&text("x")), "POLICY_DENIED");
}

#[test]
fn a_selector_that_names_nothing_is_a_warning() {
    let config =
        valid(&[policy("p", "match: {routes: [ordres], destinationProtocol: [mqt]}, rules: {deny: true}")]);
    assert_mentions(&lines(config.warnings()), "there is no Route ordres");
    assert_mentions(&lines(config.warnings()), "the Switch has no transport mqt");
}

#[test]
fn without_render_a_body_over_the_cap_is_a_dead_letter() {
    let mut trip = under_rules("", &["maxPayload: 8"]);
    assert_eq!(trip.egress(&text("{\"a\":10}")), Ok(None));
    let fault = trip.egress(&text("{\"a\":100}")).unwrap_err();
    assert_eq!(fault.to_string(), "PAYLOAD_TOO_LARGE: a body of 9 bytes is over the 8 that Policy p0 allows");
    trip.capabilities.max_payload = Some(7);
    assert_mentions(&trip.egress(&text("{\"a\":10}")).unwrap_err().message, "the destination");
}

#[test]
fn without_render_only_a_policy_removes_an_attachment() {
    let message =
        Message { attachments: vec![file("big", "x/y", 9), file("small", "x/y", 1)], ..text("body") };
    let mut trip = under_rules("", &["maxAttachmentBytes: 5"]);
    let (sent, changes) = trip.egress(&message).unwrap().unwrap();
    assert_eq!(sent, Message { attachments: vec![file("small", "x/y", 1)], ..text("body") });
    assert_eq!(changes, Changes { attachments_removed: 1, ..Changes::default() });

    trip.capabilities.attachments = false;
    assert_eq!(trip.outcome(&message), "UNSUPPORTED_CAPABILITY");
    let rejecting = Trip { capabilities: trip.capabilities, ..under_rules("", &["attachments: reject"]) };
    assert_eq!(rejecting.outcome(&message), "body");
}

fn through(transport: &str) -> Trip {
    let name = transport.split(',').next().unwrap_or_default();
    Trip::under(&[
        switch(&format!("transports: [{{name: {transport}}}]")),
        route("r", "app:a", &format!("{name}:b"), ""),
    ])
}

#[test]
fn each_transport_class_has_its_cap_and_media() {
    for (transport, cap, images, video) in [
        ("p, class: terrestrial_internet", 16 << 20, true, true),
        ("p, class: local_network", 16 << 20, true, true),
        ("p, class: bluetooth", 65536, true, true),
        ("p, class: reticulum", 32768, true, true),
        ("p, class: satellite_internet", 32768, false, false),
        ("p, class: meshtastic", 237, false, false),
        ("p, class: mesh_core", 237, false, false),
        ("p", 16 << 20, true, true),
        ("lxmf", 32768, true, true),
        ("meshtastic", 237, false, false),
        ("meshcore", 237, false, false),
        ("meshcore, maxPayloadBytes: 1Ki, allowImages: true", 1024, true, false),
        ("lxmf, allowVideo: false", 32768, true, false),
    ] {
        let trip = through(&format!("{transport}, plugin: {{}}"));
        let code = |message| trip.egress(&message).err().map(|fault| fault.code);
        assert_eq!(code(Message::new(vec![0; cap])), None, "{transport}");
        assert_eq!(code(Message::new(vec![0; cap + 1])), Some(Code::PayloadTooLarge), "{transport}");
        for (mime, allowed) in [("image/png", images), ("Video/mp4", video), ("application/pdf", true)] {
            let refusal = code(Message { attachments: vec![file("f", mime, 5000)], ..text("") });
            assert_eq!(refusal, (!allowed).then_some(Code::UnsupportedCapability), "{transport} {mime}");
        }
    }
}

#[test]
fn applications_and_links_take_the_largest_message() {
    let largest = Message::new(vec![0; 64 << 20]);
    for trip in [Trip::under(&[simple_route("")]), through("west, link: {address: 'w:8900', secretName: k}")]
    {
        assert!(trip.egress(&largest).is_ok_and(|altered| altered.is_none()));
    }
}

proptest! {
    #[test]
    fn without_render_nothing_but_attachments_ever_changes(
        body in any::<Vec<u8>>(),
        sizes in prop::collection::vec(0..20usize, 0..4),
        caps in (1..120u32, 0..20u32, prop::option::of(0..120usize)),
        (rejects, takes) in any::<(bool, bool)>(),
    ) {
        let rule = if rejects { "reject" } else { "allow" };
        let rules = format!("maxPayload: {}, maxAttachmentBytes: {}, attachments: {rule}", caps.0, caps.1);
        let capabilities = Capabilities { max_payload: caps.2, attachments: takes };
        let message = Message {
            content_type: "application/json".into(),
            headers: vec![(DROPPED_HEADER.into(), budget_note("f").into())],
            attachments: sizes.into_iter().map(|size| file("f", "image/png", size)).collect(),
            ..Message::new(body)
        };
        let fits = message.body.len() <= caps.2.unwrap_or(usize::MAX).min(caps.0 as usize);
        match (Trip { capabilities, ..under_rules("", &[&rules]) }).egress(&message) {
            Ok(Some((sent, _))) => {
                prop_assert!(fits && sent.attachments.len() < message.attachments.len());
                prop_assert_eq!(Message { attachments: message.attachments.clone(), ..sent }, message);
            }
            Ok(None) => prop_assert!(fits),
            Err(fault) => prop_assert_eq!(fault.code == Code::PayloadTooLarge, !fits),
        }
    }
}
