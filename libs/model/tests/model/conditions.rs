use proptest::prelude::*;
use turnout_model::*;
use turnout_wire::{Message, Priority};

use crate::support::*;

fn with_when(when: &str) -> Config {
    let spec = RouteSpec::new(vec![AddressSpec(address("app:*"))], vec![AddressSpec(address("app:billing"))]);
    let route = Resource::new("r", RouteSpec { when: Some(when.to_owned()), ..spec });
    compile(&Resources { routes: vec![route], ..Resources::default() }, None)
}

fn admit(config: &Config) -> Admission {
    let headers =
        [("region", "eu-west"), ("x-snr", "-7.5"), ("region", "second"), ("long", &"x".repeat(2000))];
    let message = Message {
        kind: "order".into(),
        sender: "ann".into(),
        content_type: "text/plain".into(),
        priority: Priority::High,
        hops: 2,
        headers: headers.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        attachments: vec![file("a.png", "image/png", 10), file("b.txt", "text/plain", 20)],
        ..text("hello")
    };
    let state = DestinationState { connected: true, backlog: 7, retrying: 3 };
    // Tuesday 14 November 2023, 22:13:20 UTC.
    Trip { now_ms: 1_700_000_000_000, state, ..Trip::from(config, "app:shop/eu") }.admit(&message)
}

#[test]
fn a_condition_can_read_every_routing_criterion() {
    let alias = format!("alias == {:?}", alias(&[0; 32], &address("app:shop/eu"), "ann", "r"));
    for when in [
        r#"source == "app:shop/eu" && source.protocol == "app" && source.endpoint.startsWith("shop/")"#,
        r#"sender == "ann" && kind in ["order", "refund"] && contentType.endsWith("plain") && route == "r""#,
        &alias,
        r#"priority in ["emergency", "high"] && size == 35 && size < 35.5 && hops == 2"#,
        r#"destination == "app:billing" && destination.protocol + destination.endpoint == "appbilling""#,
        "destination.encrypted && destination.connected && destination.backlog == 7 && destination.retrying == 3",
        "time.unix == 1700000000 && time.hour == 22 && time.minute == 13 && time.weekday == 2",
        r#"headers.region == "eu-west" && double(headers["x-snr"]) > -10.0 && headers["reg" + "ion"] == "eu-west""#,
        r#"has(headers.region) && !has(headers.absent) && "x-snr" in headers && !(kind in headers)"#,
        r#"headers.exists(name, name.startsWith("x-") && headers[name].contains(".")) && size(headers) == 3"#,
        r#"attachments.exists_one(a, a.mime.matches("^image/")) && attachments.all(a, a.size < 21)"#,
        r#"attachments.filter(a, a.size > 10).map(a, a.filename) == ["b.txt"] && attachments[0].size == 10"#,
        r#"matches(headers.region, "^eu-\\w+$") && {"order": 1}[kind] == 1 && string(size % 2) == "1""#,
        r#"[1, 2].all(size, size < 3) && (hops > 1 ? int("4") : 0) == 4 && kind.size() == 5"#,
        r#"headers.absent == "x" || kind == "order""#,
    ] {
        let config = with_when(when);
        assert_eq!(config.problems(), [], "{when}");
        assert!(matches!(admit(&config), Admission::Queue { .. }), "{when}: {:?}", admit(&config));
        assert_eq!(admit(&with_when(&format!("!({when})"))), Admission::Skip, "{when}");
    }
}

#[test]
fn a_destination_is_encrypted_only_under_tls() {
    let config = valid(&[
        switch(
            "transports: [{name: m, mqtt: {url: 'mqtt://b'}}, {name: ms, mqtt: {url: 'mqtts://b'}}, \
             {name: h, http: {endpoints: {plain: {url: 'http://x'}, tls: {url: 'https://x'}}}}, {name: p, plugin: {}}]",
        ),
        route("r", "app:a", "m:t, ms:t, h:plain, h:tls, p:x, service:s:80", "when: destination.encrypted"),
    ]);
    let trips = config
        .targets(&address("app:a"))
        .into_iter()
        .map(|target| Trip { target, ..Trip::from(&config, "app:a") });
    let taken: Vec<_> = trips.map(|trip| trip.admit(&text("")) != Admission::Skip).collect();
    assert_eq!(taken, [false, true, false, true, false, false]);
}

#[test]
fn a_mistake_is_found_when_the_config_compiles() {
    for (when, expected) in [
        ("", "not CEL"),
        ("kind = 'a'", "not CEL at 1:"),
        ("knid == 'a'", "knid is not a variable"),
        ("kind == order", "text needs quotes"),
        ("destination.conected", "destination.conected is not a variable"),
        ("attachments.all(a, a.name == '')", "attachment has no field name"),
        ("kind.lower() == 'a'", "there is no function lower() of string"),
        ("size != '0'", "!= does not apply to int and string"),
        ("kind in [1]", "in does not apply to string and list of int"),
        ("kind", "it gives string, and must give true or false"),
        ("priority != 'urgent'", "\"urgent\" is not emergency"),
        ("priority in ['high', 'HIGH']", "\"HIGH\" is not emergency"),
        ("priority > 'bulk'", "priority is a name"),
        ("has(source.protocol)", "has() tests a map"),
        ("kind.matches('(')", "cannot be used"),
        ("kind.matches('(a{100}){100}')", "cannot be used"),
        ("kind.matches(sender)", "must be written out"),
        ("headers.all(a, headers.all(b, headers.all(c, a != c)))", "could take over 20000 steps"),
        ("[kind].map(k, k + k) == []", "cannot be joined in a loop"),
        ("[1].map(k, [k, k]) == []", "no lists or maps"),
        (&format!("kind == '{}'", "x".repeat(2048)), "over the limit of 2048"),
        (&format!("1{} > 0", "+1".repeat(1000)), "spec.when"),
        (&format!("{}true{}", "!(".repeat(600), ")".repeat(600)), "spec.when"),
        (&"[".repeat(2048), "spec.when"),
        (&format!("kind{}", ".a".repeat(1000)), "spec.when"),
    ] {
        assert_mentions(&lines(with_when(when).problems()), expected);
    }
}

#[test]
fn the_deepest_and_the_longest_conditions_run() {
    let deepest = format!("size{} > 0", " + 1".repeat(30));
    let longest = format!("{}true", "size == 1 || ".repeat(150));
    for when in [deepest, longest] {
        assert!(matches!(admit(&with_when(&when)), Admission::Queue { .. }));
    }
}

#[test]
fn a_failure_at_run_time_is_a_dead_letter_that_quotes_nothing_of_the_message() {
    for (when, expected) in [
        ("headers.absent != 'x'", "the message has no header \"absent\""),
        ("headers[sender] != 'x'", "a map has no such key"),
        ("int(sender) > 0", "int() cannot take that value"),
        ("size / (hops - 2) > 0", "division by zero"),
        ("size * 9223372036854775807 > 0", "overflowed"),
        ("attachments[2].size > 0", "no such index"),
        ("attachments[-1].size > 0", "no such index"),
        ("!headers.long.matches('y')", "at most 1024 bytes"),
        ("!headers.exists(name, int(sender) > 0)", "int() cannot take that value"),
    ] {
        let Admission::Dead(fault) = admit(&with_when(when)) else { panic!("{when} did not fail") };
        assert_mentions(&fault.to_string(), "EXPRESSION_ERROR: the `when` of Route r failed");
        assert_mentions(&fault.message, expected);
        assert!(!fault.message.contains("ann\"") && !fault.message.contains("xx"), "{fault}");
    }
}

#[test]
fn the_manual_lists_every_variable() {
    let problem = lines(with_when("unknown").problems());
    let (_, names) = problem.trim().split_once("there are ").unwrap();
    for name in names.split(", ") {
        assert_mentions(include_str!("../../../../docs/routing.md"), &format!("`{name}`"));
    }
}

fn soup() -> impl Strategy<Value = String> {
    let tokens = r#"kind size headers attachments x .all(x, .map(x, .matches( has( int( double( .size ( ) [ ] { } , : ? . ! - + * / % == < in && || 0 -1 1.5 1e999 0x 1u 9223372036854775807 -9223372036854775808 true null "a" 'é' b"\xff" r' """ "\u "\777" "\U00110000" \ ` // é 😀"#;
    let token = prop::sample::select(tokens.split(' ').chain([" ", "\n", "\0"]).collect::<Vec<_>>());
    prop::collection::vec(token, 0..10).prop_map(|tokens| tokens.concat())
}

fn arithmetic() -> impl Strategy<Value = String> {
    let leaves =
        ["size", "0", "-1", "9223372036854775807", "-9223372036854775808", "int(1e300)", "int(0.0 / 0.0)"];
    let numbers =
        prop::sample::select(leaves.to_vec()).prop_map(str::to_owned).prop_recursive(3, 8, 2, |inner| {
            let forms = prop::sample::select(vec![
                "(A + B)", "(A - B)", "(A * B)", "(A / B)", "(A % B)", "-(A)", "[A][B]",
            ]);
            (forms, inner.clone(), inner).prop_map(|(form, a, b)| form.replace('A', &a).replace('B', &b))
        });
    numbers.prop_map(|number| format!("{number} > 0"))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn any_text_is_either_a_problem_or_a_condition_that_runs(when in prop_oneof![soup(), arithmetic(), "\\PC{0,20}"]) {
        let config = with_when(&when);
        prop_assert_eq!(config.problems().len() + config.routes().count(), 1);
        if config.problems().is_empty() && let Admission::Dead(fault) = admit(&config) {
            prop_assert_eq!(fault.code, turnout_wire::Code::ExpressionError);
        }
    }
}
