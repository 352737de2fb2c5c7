use std::time::Duration;

use serde_json::json;
use turnout_model::*;

use crate::support::*;

const PLUGIN: &str = "transports: [{name: p, dedup: content, budget: {messagesPerMinute: 6}, \
                      plugin: {config: {login: ['${secret:radio/pin}', null], plain: '${env:X}'}}}]";

#[test]
fn the_defaults_are_the_documented_ones() {
    let (settings, day) = (Config::default().settings, Duration::from_secs(86400));
    assert_eq!((settings.ttl, settings.dedup_ttl, settings.dead_letter_ttl), (day, day, 7 * day));
    assert_eq!((settings.hop_limit, settings.max_message, settings.edri_version), (8, 64 << 20, 2));
    assert_eq!(
        (settings.queue_max, settings.storage_size, settings.sender_bytes_per_hour),
        (None, None, None)
    );
}

#[test]
fn an_invalid_switch_is_named_with_its_key_and_keeps_its_last_settings() {
    let radio = secret("radio", "pin: '1234'");
    let before = valid(&[switch(&format!("hopLimit: 3, {PLUGIN}")), radio]);
    for (spec, expected) in [
        ("edri: {version: 3}", "spec.edri.version: 3 is not between 1 and 2"),
        ("maxMessage: 1Gi", "spec.maxMessage: 1Gi is not between 1 and 512Mi"),
        ("storage: {size: 8}", "a bare number is in bytes"),
        ("limits: {global: {queueMax: 0}}", "spec.limits.global.queueMax"),
        ("transports: [{name: edri, plugin: {}}]", "spec.transports[0].name: edri is built in"),
        ("transports: [{name: ../x, plugin: {}}]", "spec.transports[0].name"),
        ("transports: [{name: x, plugin: {}}, {name: x, plugin: {}}]", "spec.transports[1].name: another"),
        ("replicas: 2", "spec.replicas: more than one needs spec.store.jetstream"),
        ("store: {jetstream: {urls: ['nats://u:hunter2@n']}}", "urls[0]: put the credentials in a Secret"),
        ("store: {jetstream: {urls: ['nats://n'], stream: a.b}}", "spec.store.jetstream.stream"),
        ("store: {jetstream: {urls: ['nats://n'], size: 100Mi}}", "spec.store.jetstream.size"),
        ("transports: [{name: x}]", "exactly one of"),
        ("transports: [{name: x, plugin: {}, mqtt: {url: 'mqtt://b'}}]", "exactly one of"),
        ("transports: [{name: x, plugin: {}, maxPayloadBytes: 63}]", "at least 64"),
        ("transports: [{name: x, plugin: {image: i}}]", "plugin.command"),
        ("transports: [{name: x, plugin: {config: {a: 'Bearer ${secret:s/k}'}}}]", "a whole string"),
        (
            "transports: [{name: x, plugin: {mounts: [{path: /x, hostPath: /dev/../etc}]}}]",
            "mounts[0].hostPath",
        ),
        ("transports: [{name: x, mqtt: {url: 'broker:1883'}}]", "mqtt.url: write mqtt://HOST"),
        ("transports: [{name: x, mqtt: {url: 'mqtt://u:hunter2@b'}}]", "put the credentials in a Secret"),
        ("transports: [{name: x, http: {endpoints: {e: {url: 'file:///x'}}}}]", "http.endpoints.e.url"),
        ("transports: [{name: x, link: {address: west, secretName: k}}]", "HOST:PORT"),
    ] {
        let after = compile(&resources(&[switch(spec), route("r", "app:a", "p:b, x:b", "")]), Some(&before));
        let problems = lines(after.problems());
        assert_mentions(&problems, expected);
        assert!(after.problems().len() == 1 && !problems.contains("hunter2"), "{problems}");
        assert_eq!((&after.settings, after.transport("p")), (&before.settings, before.transport("p")));
    }
}

#[test]
fn a_transport_gets_its_secrets_and_shows_none() {
    let with_pin = |pin| valid(&[switch(PLUGIN), secret("radio", &format!("pin: \"{pin}\\n\""))]);
    let config = with_pin("hunter2");
    let transport = config.transport("p").unwrap();
    assert_eq!(plugin_config(transport), json!({"login": ["hunter2", null], "plain": "${env:X}"}));
    assert_eq!((transport.messages_per_minute, transport.dedup_content), (Some(6), true));
    assert_ne!(with_pin("other").transport("p"), Some(transport));
    assert!(!format!("{config:?}").contains("hunter2"));
}

#[test]
fn resources_survive_the_push() {
    let mut pushed = resources(&[
        switch(&format!("ttl: 1h30m, maxMessage: 1.5Mi, storage: {{size: 10G}}, {PLUGIN}")),
        simple_route("render: {tag: none}, retry: {backoff: [250ms]}, priority: bulk"),
        policy("p", "match: {when: 'true'}, rules: {maxPayload: 4096}"),
        manifest("SwitchSecret", "shop", "clients: [], endpoints: []"),
        secret("shop-turnout", &format!("keys: {}", "k".repeat(32))),
        secret("radio", "pin: '1'"),
    ]);
    pushed.routes.push(Resource::from_json("broken", 3, json!({"sources": ["app:a"], "destinations": [5]})));
    assert_mentions(pushed.routes[1].spec.as_ref().unwrap_err(), "spec.destinations[0]: 5 is not an address");
    assert_eq!(serde_json::from_slice::<Resources>(&serde_json::to_vec(&pushed).unwrap()).unwrap(), pushed);
}

#[test]
fn a_replicated_switch_refuses_what_has_to_run_once() {
    let replicated = |transport: &str| {
        switch(&format!(
            "replicas: 2, store: {{jetstream: {{urls: ['nats://n']}}}}, transports: [{transport}]"
        ))
    };
    let (broker, advice) = ("{name: m, mqtt: {url: 'mqtt://b'}}", "put it on a Switch with one replica");
    let publishing = valid(&[replicated(broker), route("out", "app:a", "m:topic", "")]);
    let jetstream = publishing.settings.jetstream.unwrap();
    assert_eq!((jetstream.stream.as_str(), jetstream.spec.replication), ("turnout_default", 3));
    for (manifests, expected) in [
        (vec![replicated("{name: p, plugin: {}}")], advice),
        (vec![replicated(broker), route("in", "m:topic", "app:a", "")], advice),
        (vec![replicated("{name: m, mqtt: {url: 'mqtt://b', clientId: c}}")], "mqtt.clientId"),
    ] {
        assert_mentions(&lines(compiled(&manifests).problems()), expected);
    }
}
