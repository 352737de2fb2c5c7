use serde_json::json;
use turnout_model::*;
use turnout_wire::{Code, Message};

use crate::support::*;

fn explained(config: &Config, source: &str, message: &Message) -> Explanation {
    explain(
        config,
        &Sample { source: &address(source), message, now_ms: 0, alias_key: &[0; 32] },
        idle_destination,
    )
}

#[test]
fn explain_says_what_each_destination_would_get() {
    let config = compiled(&[
        route("cut", "app:a", "app:b", "render: {tag: none}, ttl: 1s"),
        route("whole", "app:a", "app:c", ""),
        route("orders", "app:*", "app:d", "when: 'kind == \"order\"'"),
        route("stuck", "app:a", "app:e", ""),
        policy("small", "match: {routes: [cut, whole]}, rules: {maxPayload: 5}"),
        policy("elsewhere", "match: {when: 'size > 100'}, rules: {deny: true}"),
        policy("broken", "match: {routes: [stuck], when: '('}, rules: {}"),
    ]);
    let explanation = explained(&config, "app:a", &text("hello there"));
    let report = serde_json::to_value(&explanation).unwrap();
    assert_eq!(
        report,
        json!({"source": "app:a", "refused": null, "deliveries": [
            {"route": "cut", "destination": "app:b", "policies": ["small"], "verdict": "sent",
             "priority": "normal", "ttl_ms": 1000, "body_bytes": 5, "attachments": 0, "text": "he…",
             "changes": {"truncated": true, "tagged": false, "attachments_removed": 0, "demoted": 0}},
            {"route": "whole", "destination": "app:c", "policies": ["small"], "verdict": "dead_letter",
             "code": "PAYLOAD_TOO_LARGE", "message": "a body of 11 bytes is over the 5 that Policy small allows"},
            {"route": "orders", "destination": "app:d", "policies": [], "verdict": "skipped",
             "when": "kind == \"order\""},
            {"route": "stuck", "destination": "app:e", "policies": ["broken"], "verdict": "held",
             "reason": "Policy broken is invalid, and could match"},
        ]})
    );
    assert_eq!(serde_json::from_value::<Explanation>(report).unwrap(), explanation);
}

#[test]
fn explain_says_why_a_publisher_would_be_refused() {
    let config = valid(&[switch("maxMessage: 4"), simple_route("when: 'size > 0'")]);
    let refusal = |source, body| explained(&config, source, &text(body)).refused.map(|fault| fault.code);
    assert_eq!(refusal("app:a", "1234"), None);
    assert_eq!(refusal("app:a", "12345"), Some(Code::PayloadTooLarge));
    assert_eq!([refusal("app:a", ""), refusal("app:z", "1")], [Some(Code::NoRoute); 2]);
}

#[test]
fn explain_follows_the_switchs_limits_on_hops_and_attachments() {
    let config = valid(&[
        switch("hopLimit: 2, maxAttachmentBytes: 1, transports: [{name: p, plugin: {}}]"),
        route("r", "app:a, p:a", "app:b", "render: {tag: none}"),
    ]);
    let verdict =
        |source, message: &Message| explained(&config, source, message).deliveries.remove(0).verdict;
    assert!(matches!(verdict("app:a", &Message { hops: 1, ..text("") }), Verdict::Sent { .. }));
    let looping = verdict("app:a", &Message { hops: 2, ..text("") });
    assert!(matches!(looping, Verdict::DeadLetter(fault) if fault.code == Code::HopLimit));

    let oversize = Message { attachments: vec![file("f", "x/y", 2)], ..text("hi") };
    assert_eq!(explained(&config, "app:a", &oversize).refused.unwrap().code, Code::PayloadTooLarge);
    let Verdict::Sent { text, .. } = verdict("p:a", &oversize) else { panic!("not sent") };
    assert_eq!(text.unwrap(), "hi\n[dropped f: 2 B over 1 B limit]");
}

#[test]
fn explain_lists_the_secrets_that_an_edri_router_may_address() {
    let config = valid(&[route("out", "edri:a", "edri:b", ""), route("far", "edri:b", "edri:c, edri:a", "")]);
    let deliveries = explained(&config, "edri:a", &text("")).deliveries;
    let ways: Vec<_> = deliveries.iter().map(|way| (way.route.as_str(), way.destination.as_str())).collect();
    assert_eq!(ways, [("@edri", "edri:a"), ("out", "edri:b")]);
}

#[test]
fn a_graph_keeps_users_text_inside_its_labels() {
    let config = compiled(&[
        route("r", r#"'app:"]<b>\'"#, r#"'app:"]<b>\', service:s:80"#, r#"when: "size < 9 &&\n true""#),
        policy("broken", "match: {destinationProtocol: [service], when: '('}, rules: {}"),
    ]);
    let mermaid = r##"flowchart LR
  n0(["r<br>when size #60; 9 #38;#38;  true"])
  n1["app:#34;#93;#60;b#62;#92;"]
  n2["service:s:80"]
  n1 --> n0
  n0 --> n1
  n0 -. held .-> n2
"##;
    let dot = r#"digraph turnout {
  rankdir=LR
  node [shape=box]
  n0 [label="r\nwhen size < 9 &amp;&amp;  true", style=rounded]
  n1 [label="app:\"]<b>\\"]
  n2 [label="service:s:80"]
  n1 -> n0
  n0 -> n1
  n0 -> n2 [label=held, style=dashed]
}
"#;
    assert_eq!(graph(&config, GraphFormat::Mermaid), mermaid);
    assert_eq!(graph(&config, GraphFormat::Dot), dot);
}
