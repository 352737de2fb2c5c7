use std::time::Duration;

use serde_json::json;
use turnout_model::*;
use turnout_wire::Message;

use crate::support::*;

const SAMPLE: &str = include_str!("data/relayfabric.yaml");
const NODE: &str = "node: {name: n, data_dir: /d}\n";
const PLUGINS: &str = "plugins: {a: {enabled: true}, off: {enabled: false}}\n";

fn imported(yaml: &str) -> (Config, String) {
    let Import { manifests, notes } =
        import("rf.yaml", yaml.as_bytes()).unwrap_or_else(|error| panic!("{error}"));
    (valid(&[manifests]), notes.iter().map(|note| format!("{note}\n")).collect())
}

fn route_names(config: &Config) -> Vec<&str> {
    config.routes().map(|route| &*route.name).collect()
}

#[test]
fn the_sample_routes_as_it_did_under_relayfabric() {
    let (config, _) = imported(SAMPLE);
    assert_eq!(route_names(&config), ["valley-chat", "flood-alerts", "field-reports", "gauge-uplink"]);
    let chat = Trip::from(&config, "mqtt:ops/chat");
    let sent = chat.outcome(&text(&"x".repeat(500)));
    assert!(sent.starts_with("[MQTT-") && sent.ends_with('…') && sent.len() == 180, "{sent}");
    assert_eq!(chat.outcome(&Message { kind: "telemetry".into(), ..text("") }), "POLICY_DENIED");
    assert!(Trip::from(&config, "meshcore:ridge").outcome(&text("hi")).starts_with("[MESH-"));
    assert_eq!(
        Trip::from(&config, "mqtt:river/gauges").outcome(&text(&"x".repeat(2000))),
        "x".repeat(1021) + "…"
    );
    assert_eq!(config.targets(&address("mqtt:river/alerts"))[2].destination, address("signal:group:wardens"));
}

#[test]
fn the_samples_settings_and_plugins_carry_over() {
    let (config, notes) = imported(SAMPLE);
    let expected = Settings {
        ttl: Duration::from_secs(21600),
        dedup_ttl: Duration::from_secs(3600),
        max_attachment_bytes: 4194304,
        attachment_budget: Some(536870912),
        queue_max: Some(20000),
        route_queue_max: Some(2000),
        sender_messages_per_minute: Some(30),
        sender_bytes_per_hour: Some(20000000),
        ..Settings::default()
    };
    assert_eq!(config.settings, expected);
    let transport = |name| config.transport(name).unwrap();
    assert_eq!(transport("meshcore").messages_per_minute, Some(4));
    assert_eq!(transport("lxmf").spec.allow_video, Some(false));
    assert_eq!(plugin_config(transport("signal"))["account"], "+15555550142");
    assert_eq!(transport("uplink").spec.plugin.as_ref().unwrap().peer_uid, Some(10020));
    assert_mentions(&notes, "rf.yaml:14: plugins.mqtt: in a cluster, add plugin.image,");
    assert_mentions(&notes, "plugins.nostr: left out: it is disabled");
    assert!(!notes.contains("misspelt"), "{notes}");
}

#[test]
fn spelling_and_line_endings_make_no_difference() {
    let manifests = |yaml: &str| import("rf.yaml", yaml.as_bytes()).unwrap().manifests;
    let mapped = SAMPLE.replace("- signal:group:wardens", "- {protocol: signal, endpoint: 'group:wardens'}");
    for saved in [mapped, format!("\u{feff}---\n{SAMPLE}---\n").replace('\n', "\r\n")] {
        assert_ne!(saved, SAMPLE);
        assert_eq!(manifests(&saved), manifests(SAMPLE));
    }
}

#[test]
fn a_sealed_route_never_becomes_a_readable_one() {
    let routes = "routes:
  - {name: open, sources: ['a:1'], destinations: ['a:2', 'fed:peer/r'], security_mode: gateway}
  - {name: sealed, sources: ['a:1'], destinations: ['a:3', 'fed:peer/r'], security_mode: sealed}
  - {name: odd, sources: ['a:1'], destinations: ['a:4'], security_mode: Sealed}\n";
    let (config, notes) = imported(&format!("{NODE}{PLUGINS}{routes}"));
    assert_eq!(route_names(&config), ["open"]);
    assert_mentions(&notes, "rf.yaml:5: routes[1]: \"sealed\" is left out");
    assert_mentions(&notes, "\"fed:peer/r\" is left out");

    let (config, _) = imported(&format!("{NODE}{PLUGINS}{routes}privacy: {{minimum_security: sealed}}"));
    assert_eq!(config.routes().count(), 0);
}

#[test]
fn all_that_does_not_carry_over_is_listed() {
    let (config, notes) = imported(&format!(
        "{NODE}{PLUGINS}federation: {{listen: x}}\nhop_limit: 0\ndedup_ttl_secs: 0\nlimits:\n\
         transports: {{a: {{class: bluetooth, compress: true}}}}\n\
         policies: [{{name: p, match: {{source: [a]}}, rules: {{location: strip}}}}]\n\
         routes: [{{name: 7, sources: ['a:*', 'a:1'], destinations: ['a:2'], identity_mode: linked}}, \
                  {{name: empty, sources: [], destinations: ['a:2']}}]"
    ));
    assert_eq!(route_names(&config), ["7"]);
    assert!(config.targets(&address("a:other")).is_empty());
    for place in [
        "federation",
        "hop_limit",
        "dedup_ttl_secs",
        "transports.a",
        "policies[0].match.source",
        "policies[0].rules.location",
        "routes[0].sources[0]",
        "routes[0].identity_mode",
        "routes[1]",
    ] {
        assert_mentions(&notes, &format!(": {place}: "));
    }
}

#[test]
fn names_that_kubernetes_refuses_are_changed_everywhere_and_stay_distinct() {
    let (config, notes) = imported(&format!(
        "{NODE}plugins: {{my_radio: {{enabled: true}}, my-radio: {{enabled: true}}, app: {{enabled: true}}, \
                          Meshtastic: {{enabled: true}}}}\n\
         routes: [{{name: Valley Chat, sources: ['app:x'], destinations: ['my_radio:x']}}, \
                  {{name: 日本, sources: ['my-radio:x'], destinations: ['Meshtastic:x'], render: {{tag: none}}}}]\n\
         policies: [{{name: p, match: {{destination_protocol: [my_radio]}}, rules: {{deny: true}}}}]"
    ));
    assert_eq!(route_names(&config), ["valley-chat", "imported"]);
    assert_mentions(&notes, "\"my_radio\" becomes my-radio-2");
    assert_eq!(Trip::from(&config, "app-2:x").outcome(&text("")), "POLICY_DENIED");
    assert_eq!(Trip::from(&config, "my-radio:x").egress(&text(&"x".repeat(1000))), Ok(None));
}

#[test]
fn a_plugin_keeps_its_command_and_config_and_its_secrets_move_to_a_secret() {
    let yaml = format!(
        "{NODE}plugins:\n  a:\n    enabled: true\n    command: X=1 run 'a b'\n    config: \
         {{a: '${{env:PIN}}', b: ['${{file:/run/key}}'], c: [no, 'on', '010', '1e3', '1:30', '~', \"x\\n y\\n\", null], y: 1}}"
    );
    let Import { manifests, notes } = import("rf.yaml", yaml.as_bytes()).unwrap();
    assert!(
        notes.iter().any(|note| note.message.contains("${file:/run/key} under file-2 in a Secret a-plugin"))
    );
    let config = valid(&[manifests + "---\n", secret("a-plugin", "PIN: one, file-2: two")]);
    let transport = config.transport("a").unwrap();
    assert_eq!(transport.spec.plugin.as_ref().unwrap().command, ["sh", "-c", "X=1 run 'a b'"]);
    let untouched = json!(["no", "on", "010", "1e3", "1:30", "~", "x\n y\n", null]);
    assert_eq!(plugin_config(transport), json!({"a": "one", "b": ["two"], "c": untouched, "y": 1}));
}

#[test]
fn a_file_that_is_already_imported_is_told_so() {
    let manifests = import("rf.yaml", SAMPLE.as_bytes()).unwrap().manifests;
    let error = import("switch.yaml", manifests.as_bytes()).unwrap_err();
    assert_mentions(&error.to_string(), "switch.yaml: this holds manifests, not a RelayFabric config");
}

#[test]
fn a_file_that_relayfabric_refuses_is_refused_with_the_cause() {
    let to = |rest| format!("{NODE}{PLUGINS}routes: [{{name: r, sources: ['a:1'], destinations: {rest}}}]");
    for (yaml, expected) in [
        (String::new(), "this has 0"),
        (format!("{NODE}---\n{NODE}"), "this has 2"),
        (PLUGINS.to_owned(), "node"),
        (to("['off:1']"), "rf.yaml:3: routes[0].destinations[0]: \"off\" is not an enabled plugin"),
        (to("['a:2'], render: {tag: name}"), "rf.yaml:3:"),
        (to("['a:2'], render: {max_chars: 5}"), "at least 16"),
        (
            format!("{NODE}{PLUGINS}transport_budgets: {{b: {{messages_per_minute: 1}}}}"),
            "transport_budgets.b",
        ),
    ] {
        assert_mentions(&import("rf.yaml", yaml.as_bytes()).unwrap_err().to_string(), expected);
    }
}
