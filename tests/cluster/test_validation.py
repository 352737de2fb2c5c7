"""Mistakes fail at `kubectl apply`, even for a client that does not ask for strict validation."""

import json

import pytest
from kube import REPOSITORY, CommandFailed, eventually, resource, route
from tenant import POD

MQTT = {"url": "mqtt://broker:1883"}


def submit(release, manifest):
    command = ["create", "--dry-run=server", "--validate=false", "-o", "json", "-f", "-"]
    return json.loads(release.kubectl(*command, stdin=json.dumps(manifest)))


@pytest.mark.parametrize(
    ("manifest", "complaint"),
    [
        (resource("Policy", "p", rules={"maxPaylod": 10}), "unknown key: spec.rules.maxPaylod"),
        (route("r", "app:a", "app:b", wen="size < 9"), "unknown key: spec.wen"),
        (
            resource("SwitchSecret", "s", clients=[{"podSelector": {"matchLabel": {}}}]),
            "podSelector.matchLabel",
        ),
        (
            resource("Switch", "s", transports=[{"name": "m", "mqtt": MQTT | {"qos": 2}}]),
            "transports[].mqtt.qos",
        ),
        (route("r", "shop", "app:b"), "spec.sources[0]"),
        (route("r", "app:a"), "spec.destinations"),
        (route("r", "app:a", "app:b", ttl="soon"), "spec.ttl"),
        (route("r", "app:a", "app:b", priority="urgent"), "spec.priority"),
        (route("r", "app:a", "app:b", render={"maxChars": 3}), "at least 16"),
        (resource("Switch", "s", transports=[{"name": "m"}]), "exactly one of"),
        (resource("Switch", "s", transports=[{"name": "app", "mqtt": MQTT}]), "built in"),
        (resource("Switch", "s", transports=[{"name": "m", "mqtt": MQTT}] * 2), "Duplicate"),
        (resource("Switch", "a.b"), "no dot"),
        (resource("SwitchSecret", "s" * 64), "at most 63"),
    ],
)
def test_a_mistake_is_refused_by_name(release, manifest, complaint):
    with pytest.raises(CommandFailed) as refusal:
        submit(release, manifest)
    assert complaint in str(refusal.value)


def test_defaults_are_filled_in_and_both_address_spellings_pass(release):
    switch = submit(
        release, {"apiVersion": "turnout.dev/v1alpha1", "kind": "Switch", "metadata": {"name": "bare"}}
    )
    assert (switch["spec"]["ttl"], switch["spec"]["storage"]["size"]) == ("24h", "8Gi")
    spelled = {"protocol": "app", "endpoint": "a"}
    spec = submit(release, route("spelled", spelled, "app:b"))["spec"]
    assert (spec["switch"], spec["sources"]) == ("default", [spelled])


def test_the_api_server_accepts_what_import_makes_of_the_sample_config(release):
    sample = (REPOSITORY / "libs/model/tests/model/data/relayfabric.yaml").read_text()
    manifests = eventually(
        lambda: release.kubectl("exec", "-i", POD, "--", "turnout", "import", "-", stdin=sample)
    )
    accepted = release.kubectl("apply", "--dry-run=server", "-o", "name", "-f", "-", stdin=manifests).split()
    assert {"switch.turnout.dev/default", "route.turnout.dev/valley-chat"} <= set(accepted)
