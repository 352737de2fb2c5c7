use turnout_model::*;

use crate::support::*;

const ROUTE: &str = "\
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata:
  name: orders
spec:
  sources:
    - app:shop
  destinations:
    - app:billing
    - {protocol: app, endpoint: audit}
  retry:
    backoff: [5s]
";

#[test]
fn a_file_as_users_save_it_gives_the_same_resources() {
    let indented = ROUTE.lines().map(|line| format!("    {line}\n")).collect::<String>();
    let json = r#"{"apiVersion": "turnout.dev/v1alpha1", "kind": "Route", "metadata": {"name": "orders"},
        "spec": {"sources": ["app:shop"], "destinations": ["app:billing", "app:audit"], "retry": {"backoff": ["5s"]}}}"#;
    let exported =
        "  name: orders\n  namespace: shop\n  uid: x\n  creationTimestamp: null\n  labels: {a: b}\n";
    for saved in [
        format!("\u{feff}{}", ROUTE.replace('\n', "\r\n")),
        format!("# orders\n---\n---\n{ROUTE}---\n# nothing\n---\n...\n"),
        format!("{}status: {{conditions: []}}", ROUTE.replace("  name: orders\n", exported)),
        format!("{ROUTE}  ttl:\n  ordered: no\n"),
        format!("apiVersion: v1\nkind: List\nmetadata: {{resourceVersion: ''}}\nitems:\n  -\n{indented}"),
        format!("{ROUTE}---\napiVersion: apps/v1\nkind: Deployment\nmetadata: {{name: shop}}\n"),
        json.replace("        ", "\t"),
    ] {
        assert_eq!(try_load(saved.clone()), Ok(try_load(ROUTE).unwrap()), "{saved}");
    }
}

#[test]
fn an_error_gives_the_file_the_line_and_the_key() {
    for (from, to, expected) in [
        ("  retry:", "  retyr:", "f.yaml:13: spec.retyr: unknown field `retyr`"),
        ("[5s]", "[5s, 5]", "f.yaml:14: spec.retry.backoff[1]: 5 is not a duration"),
        ("[5s]", "[0s]", "not between 1ms and ten years"),
        ("- app:billing", "- billing", "f.yaml:11: spec.destinations[0]: \"billing\" is not an address"),
        ("- app:shop", "- app: shop", "with no space"),
        ("  sources:\n    - app:shop\n", "", "f.yaml:7: spec: missing field `sources`"),
        ("  retry:\n    backoff: [5s]", "  render:", "spec.render: write {} for the defaults"),
        ("  retry:\n    backoff", "retry:\n    backoff", "f.yaml:13: retry: unknown field"),
        ("  name: orders", "  name: orders\n  lables: {}", "f.yaml:7: metadata.lables: unknown field"),
        ("kind: Route", "kind: Rout", "f.yaml:4: kind: \"Rout\" is not Switch"),
        ("kind: Route", "kind: route", "write Route"),
        ("kind: Route\n", "", "kind: missing"),
        ("turnout.dev/v1alpha1", "turnuot.dev/v1alpha1", "f.yaml:3: apiVersion"),
        ("  retry:", "  sources: []\n  retry:", "f.yaml:13: duplicate"),
        ("kind: Route", "kind:\u{a0}Route", "line 4 has a no-break space"),
        ("[5s]", "[5s", "f.yaml:1"),
        ("name: orders", "name: no", "put it in quotes"),
        ("  retry:", "  // later\n  retry:", "line 13 is not a comment here"),
        ("apiVersion", "```yaml\napiVersion", "remove the Markdown fence on line 3"),
        ("  retry:", "  queueMax: '10'\n  retry:", "expected a whole number, in digits and without quotes"),
        ("backoff: [5s]", "maxAttempts: -1", "expected a whole number from 0 to 4294967295"),
    ] {
        assert_mentions(&try_load(format!("---\n---\n{}", ROUTE.replace(from, to))).unwrap_err(), expected);
    }
    assert_mentions(&try_load(b"kind: \xff".to_vec()).unwrap_err(), "UTF-8");
    assert_mentions(&try_load(include_str!("data/relayfabric.yaml")).unwrap_err(), "turnout import");
}

#[test]
fn a_misspelt_key_never_disables_a_rule() {
    for (manifest, expected) in [
        (policy("p", "match: {destination: [x]}, rules: {}"), "spec.match.destination"),
        (policy("p", "rules: {location: strip}"), "spec.rules.location"),
        (switch("limits: {perSender: {messagesPerMinuet: 1}}"), "spec.limits.perSender.messagesPerMinuet"),
        (
            manifest("SwitchSecret", "s", "clients: [{podSelector: {matchLabel: {a: b}}}]"),
            "spec.clients[0].podSelector.matchLabel: unknown field",
        ),
    ] {
        assert_mentions(&try_load(manifest).unwrap_err(), expected);
    }
}

#[test]
fn files_with_no_resource_are_told_apart() {
    for nothing in ["", "# only a comment\n---\n", &secret("s", "a: b")] {
        assert!(try_load(nothing).unwrap().is_empty());
    }
    assert!(!try_load(switch("")).unwrap().is_empty());
}

#[test]
fn duplicates_and_strays_are_refused() {
    let in_namespace =
        |name| ROUTE.replace("name: orders", &format!("name: orders\n  namespace: {name}")) + "---\n";
    for (yaml, expected) in [
        (format!("{ROUTE}---\n{ROUTE}"), "f.yaml:17: metadata.name: Route orders is also at f.yaml:4"),
        (switch("") + &simple_route("switch: defualt"), "belongs to Switch default, not defualt"),
        (switch("") + &manifest("Switch", "edge", ""), "give the files of one Switch"),
        (in_namespace("a") + &in_namespace("b"), "is in another namespace"),
    ] {
        assert_mentions(&try_load(yaml).unwrap_err(), expected);
    }
    assert_eq!(try_load(simple_route("switch: edge")).unwrap().switch.name, "edge");
}

#[test]
fn several_switches_can_be_read_apart() {
    let yaml = [switch(""), manifest("Switch", "edge", ""), simple_route("switch: edge")].concat();
    let files = [("a".to_owned(), yaml.into()), ("b".to_owned(), b"apiVersion: v1\nkind: Service".to_vec())];
    let Manifests { switches, skipped } = load_all(&files).unwrap();
    let routes: Vec<_> =
        switches.iter().map(|one| (&*one.resources.switch.name, one.resources.routes.len())).collect();
    assert_eq!(routes, [("default", 0), ("edge", 1)]);
    assert_eq!(skipped, ["b:2: kind: Service is not Turnout's: skipped"]);
}

#[test]
fn keys_come_from_data_or_string_data_and_no_error_shows_one() {
    let with = |field: &str, value: &str| {
        let secret = secret("mine", &format!("k: {value}")).replace("stringData", field);
        try_load(manifest("SwitchSecret", "shop", "existingSecret: {name: mine, key: k}") + &secret)
    };
    let key = "abc".repeat(11);
    for loaded in [with("stringData", &key), with("data", &"YWJj".repeat(11))] {
        let loaded = loaded.unwrap();
        assert_eq!(loaded.keys["shop"], [Key::new(key.clone()).unwrap()]);
        assert!(loaded.secrets.is_empty());
    }
    for (field, value, expected) in [
        ("data", "hunter2!", "data.k: not base64"),
        ("stringData", "hunter2", "needs at least 32"),
        ("stringData", "!hunter2 ", "starts with ! needs quotes"),
        ("stringData", "73519", "put it in quotes"),
        ("stringData", "hunter2, k: x", "duplicate"),
    ] {
        let error = with(field, value).unwrap_err();
        assert_mentions(&error, expected);
        assert!(!error.contains("hunter2") && !error.contains("73519"), "{error}");
    }
}

#[test]
fn aliases_work_but_cannot_blow_up() {
    let shared = manifest("Route", "r", "sources: &all [app:a, app:b], destinations: *all");
    assert_eq!(try_load(shared), try_load(route("r", "app:a, app:b", "app:a, app:b", "")));

    let level = |n| format!("l{n}: &l{n} [{}]\n", format!("*l{}, ", n - 1).repeat(9));
    let nested = format!("l0: &l0 x\n{}", (1..20).map(level).collect::<String>());
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a, ".repeat(200));
    for bomb in [nested, wide, "[".repeat(100_000)] {
        let error = try_load(bomb).unwrap_err();
        assert!(error.contains("limit") || error.contains("too large"), "{error}");
    }
}

#[test]
fn thousands_of_routes_load_from_one_file() {
    let routes: Vec<_> =
        (0..2000).map(|n| route(&format!("r{n}"), &format!("app:s{n}/*"), "app:b", "")).collect();
    assert_eq!(Trip::from(&valid(&routes), "app:s1999/x").target.route.name, "r1999");
}

#[test]
fn the_manuals_manifests_are_valid() {
    let blocks = include_str!("../../../../docs/routing.md").split("```yaml\n").skip(1);
    let manifests: Vec<_> =
        blocks.filter_map(|rest| Some(rest.split_once("```")?.0.to_owned() + "---\n")).collect();
    assert!(valid(&manifests).routes().count() > 0);
}
