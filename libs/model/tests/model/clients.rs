use turnout_model::*;

use crate::support::*;

fn key(letter: &str) -> Key {
    Key::new(letter.repeat(32)).expect("long enough")
}

fn identity(name: &str, spec: &str, letters: &[&str]) -> String {
    let keys: Vec<_> = letters.iter().map(|letter| letter.repeat(32)).collect();
    manifest("SwitchSecret", name, spec)
        + &secret(&format!("{name}-turnout"), &format!("keys: {:?}", keys.join("\n")))
}

fn owner(config: &Config, letter: &str) -> Option<String> {
    config.client_by_token(&key(letter).token()).map(|(client, _)| client.name.to_string())
}

#[test]
fn each_key_of_a_switch_secret_has_a_token() {
    let config = valid(&[identity("shop", "", &["a", "b", "a"]), identity("billing", "", &["c"])]);
    assert_eq!(config.client_by_token(&key("b").token()).map(|(_, key)| key), Some(&key("b")));
    assert_eq!(
        ["a", "c", "d"].map(|letter| owner(&config, letter)),
        [Some("shop".into()), Some("billing".into()), None]
    );
    for guess in [String::new(), "a".repeat(32), key("a").fingerprint()] {
        assert!(config.client_by_token(&guess).is_none());
    }
}

#[test]
fn a_client_acts_only_as_its_endpoints() {
    let config = valid(&[
        identity("shop", "", &["a"]),
        identity("listed", "endpoints: [app:x, app:y/*]", &["b"]),
        identity("none", "endpoints: []", &["c"]),
    ]);
    let addresses =
        ["app:shop", "app:shop/eu", "app:shopping", "app:x", "app:y", "app:y/1", "app:none", "edri:shop"];
    let allowed = |client: &Client| {
        addresses.into_iter().filter(|text| client.may_act_as(&address(text))).collect::<Vec<_>>()
    };
    assert_eq!(allowed(config.client("shop").unwrap()), ["app:shop", "app:shop/eu"]);
    assert_eq!(allowed(config.client("listed").unwrap()), ["app:x", "app:y/1"]);
    assert!(allowed(config.client("none").unwrap()).is_empty());
    assert_eq!(allowed(&Client::unrestricted("anyone", Vec::new())), addresses[..7]);
}

#[test]
fn an_invalid_switch_secret_admits_nobody() {
    let before = valid(&[identity("shop", "", &["a"])]);
    for spec in ["endpoints: [edri:shop]", "endpoints: [mqtt:topic]", "endpoints: [app:sh*]", "maxHops: 0"] {
        let config = compile(&resources(&[identity("shop", spec, &["a"])]), Some(&before));
        assert_mentions(&lines(config.problems()), "SwitchSecret shop: spec.");
        assert!(owner(&config, "a").is_none() && config.client("shop").is_none());
    }
}

#[test]
fn a_shared_key_stays_with_the_switch_secret_that_had_it() {
    let both = resources(&[identity("copy", "", &["b", "a"]), identity("shop", "", &["a"])]);
    let unknown_history = compile(&both, None);
    assert_eq!((unknown_history.problems().len(), unknown_history.clients().count()), (2, 0));

    let established = compile(&both, Some(&valid(&[identity("shop", "", &["a"])])));
    for config in [&established, &compile(&both, Some(&established))] {
        assert_mentions(&lines(config.problems()), "SwitchSecret copy: SwitchSecret shop has the same key");
        assert_eq!((owner(config, "a"), owner(config, "b")), (Some("shop".into()), None));
    }
}

#[test]
fn another_switch_cannot_claim_emergency_unless_allowed() {
    for (spec, expected) in
        [("", [true, false]), ("allowEmergency: true", [true; 2]), ("allowEmergency: false", [false; 2])]
    {
        let config = valid(&[identity("peer", spec, &["a"])]);
        assert_eq!(
            [false, true].map(|relayed| config.client("peer").unwrap().may_claim_emergency(relayed)),
            expected
        );
    }
}

#[test]
fn a_schedule_for_keys_that_are_not_ours_to_rotate_is_a_warning() {
    let config =
        valid(&[manifest("SwitchSecret", "shop", "existingSecret: {name: mine}, rotation: {every: 720h}")]);
    assert_mentions(&lines(config.warnings()), "spec.rotation.every has no effect");
}

#[test]
fn a_switch_secret_without_its_secret_is_a_warning() {
    let config = valid(&[manifest("SwitchSecret", "shop", "existingSecret: {name: mine, key: k}")]);
    assert_mentions(&lines(config.warnings()), "under \"k\" in Secret mine");
    assert_eq!(config.client("shop").unwrap().keys, []);
}
