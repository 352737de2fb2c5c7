use crate::support::*;

const HOOK: &str = "transports: [{name: t, http: {endpoints: \
                    {a: {url: 'https://h', secretName: s}, b: {url: 'https://h', secretName: s}}}}]";
const BROKER: &str = "transports: [{name: t, mqtt: {url: 'mqtts://b', version: 3.1.1, secretName: s}}]";
const LINK: &str = "transports: [{name: t, link: {address: '[::1]:8900', secretName: s}}]";
const PLUGIN: &str = "transports: [{name: t, plugin: {config: {pin: '${secret:s/pin}'}}}]";
const SERVICES: &str = "serviceDelivery: {secretName: s}";
const NATS: &str = "store: {jetstream: {urls: ['nats://n'], secretName: s}}";
const KEYS: &str = "keys: hunter2hunter2hunter2hunter2hunter2";
const SIGNING_KEY: &str = "signingKey: whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";

fn warnings(spec: &str, entries: &str) -> String {
    lines(valid(&[switch(spec), secret("s", entries)]).warnings())
}

/// A certificate and its key, each as a YAML string.
fn issued() -> [String; 2] {
    let issued = rcgen::generate_simple_self_signed(["b".to_owned()]).expect("a valid name");
    [issued.cert.pem(), issued.signing_key.serialize_pem()].map(|pem| format!("{pem:?}"))
}

#[test]
fn a_missing_secret_is_one_warning_and_deliveries_are_still_queued() {
    for spec in [HOOK, BROKER, LINK, PLUGIN, SERVICES, NATS] {
        let warnings = lines(valid(&[switch(spec)]).warnings());
        assert_eq!(warnings.matches("there is no Secret s").count(), 1, "{warnings}");
    }
    let config = valid(&[switch(LINK), route("r", "app:a", "t:b", "")]);
    assert_eq!(config.targets(&address("app:a")).len(), 1);
}

#[test]
fn an_unusable_entry_is_named_and_not_quoted() {
    let ([certificate, _], [_, other_key]) = (issued(), issued());
    let damaged = r#"ca.crt: "-----BEGIN CERTIFICATE-----\nhunter2A\n-----END CERTIFICATE-----""#;
    for (spec, entries, expected) in [
        (HOOK, "signingKey: ''", "signingKey is not whsec_"),
        (HOOK, "signingKey: whsec_hunter2A", "signingKey is not whsec_"),
        (HOOK, "signingKey: whsec_hunter2*hunter2*hunter2*hunter2*", "signingKey is not whsec_"),
        (HOOK, "signing-key: hunter2", "there is no signingKey or authorization"),
        (HOOK, r#"authorization: "hunter2\nhunter2""#, "authorization is not one line"),
        (HOOK, "ca.crt: hunter2", "cannot use ca.crt: there is no PEM certificate"),
        (SERVICES, "signingKey: hunter2", "signingKey is not whsec_"),
        (SERVICES, "authorization: hunter2", "there is no signingKey"),
        (BROKER, damaged, "cannot use ca.crt"),
        (BROKER, "password: hunter2", "a password needs a username"),
        (BROKER, r#"username: "hunter2\0""#, "MQTT cannot carry this username"),
        (BROKER, &format!("tls.crt: {certificate}"), "tls.crt and tls.key go together"),
        (BROKER, &format!("tls.crt: {certificate}, tls.key: {other_key}"), "cannot use tls.crt and tls.key"),
        (LINK, "keys: hunter2", "under \"keys\", the key on line 1 has 7 bytes"),
        (LINK, &format!("{KEYS}, {damaged}"), "cannot use ca.crt"),
        (PLUGIN, "pen: hunter2", "there is no text under \"pin\""),
        (NATS, "token: hunter2, nkey: hunter2", "give just one of"),
        (NATS, damaged, "cannot use ca.crt"),
    ] {
        let warnings = warnings(spec, entries);
        assert_mentions(&warnings, &format!("in Secret s, {expected}"));
        assert!(warnings.lines().count() == 1 && !warnings.contains("hunter2"), "{warnings}");
    }
}

#[test]
fn usable_secrets_give_no_warning() {
    let [certificate, key] = issued();
    let tls = format!("ca.crt: {certificate}, tls.crt: {certificate}, tls.key: {key}");
    let all = format!("{SIGNING_KEY}, {KEYS}, username: ada, password: x, pin: '1', {tls}");
    for spec in [HOOK, BROKER, LINK, PLUGIN, SERVICES, NATS] {
        assert_eq!(warnings(spec, &all), "");
    }
}
