"""The MQTT transport against Mosquitto, with Paho as the other client."""

import base64
import json
import re
import signal
import subprocess

import pytest
import trustme
from actions import await_empty_queue, await_transport, dead_letters, receive_until
from harness import REPOSITORY, eventually
from manifests import manifest, route

both_versions = pytest.mark.parametrize("version", ["3.1.1", "5"])
IN = route("in", "mqtt:room/*", "app:desk")
OUT = route("out", "app:desk", "mqtt:room/out")


def switch_on(broker, version="5", **spec):
    return manifest("Switch", "default", transports=[broker.transport(version)], **spec)


def connected(serve, manifests):
    switch = serve(manifests)
    await_transport(switch, "mqtt")
    return switch


def bodies_until_end(switch, client):
    """The broker keeps the order, so whatever else was going to arrive comes before the marker."""
    client.say("room/marker", "end")
    return [message["body"] for message in receive_until(switch, "app:desk", "end")][:-1]


def test_the_example_carries_a_reading_in_and_a_command_out(serve, mosquitto):
    broker = mosquitto()
    switch = connected(
        serve, (REPOSITORY / "examples/mqtt/switch.yaml").read_text().replace("1883", str(broker.port))
    )
    device = broker.client("valves/main")
    device.say("sensors/cellar", "11.5")
    (reading,) = receive_until(switch, "app:plant", "11.5")
    assert (reading["source"], reading["sender"]) == ("mqtt:sensors/cellar", "sensors/cellar")
    switch.post("publish/app:plant", b"close")
    assert eventually("the command", device.bodies) == ["close"]


@both_versions
def test_bodies_are_untouched_and_overlapping_sources_take_a_message_once(serve, mosquitto, version):
    broker, body = mosquitto(), bytes(range(256)) * 4096
    switch = connected(
        serve, switch_on(broker, version) + IN + OUT + route("one", "mqtt:room/a", "app:other")
    )
    client = broker.client("room/out")
    client.say("room/a", body, b"", "end")
    large, empty, _ = receive_until(switch, "app:desk", "end")
    assert (base64.b64decode(large["bodyBase64"]), empty["body"]) == (body, "")
    switch.post("publish/app:desk", body)
    assert eventually("the body", lambda: client.messages)[0].payload == body


@both_versions
def test_own_publishes_stay_out_and_equal_ones_of_others_come_in(serve, mosquitto, version):
    broker = mosquitto()
    switch = connected(serve, switch_on(broker, version) + IN + OUT)
    client, said = broker.client("room/out"), [str(number % 7) for number in range(3000)]
    switch.post("batch/app:desk", json.dumps({"messages": [{"body": body} for body in said]}).encode())
    await_empty_queue(switch)
    client.say("room/out", "1", "1")
    assert bodies_until_end(switch, client) == ["1", "1"]
    assert switch.metric("messages_egress_total") == len(said) + 3


@both_versions
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_loses_nothing_and_replays_nothing_retained(serve, mosquitto, version, how):
    broker = mosquitto()
    client = broker.client()
    client.say("room/old", "retained before the Route", retain=True)
    switch = connected(serve, switch_on(broker, version) + IN)
    switch.stop(how)
    client.say("room/a", "said while away")
    client.say("room/b", "retained while away", retain=True)
    switch.start()
    await_transport(switch, "mqtt")
    assert bodies_until_end(switch, client) == ["said while away", "retained while away"]
    assert switch.stop() == 0
    switch.start()
    await_transport(switch, "mqtt")
    assert bodies_until_end(switch, client) == []


@both_versions
def test_a_crash_in_mid_stream_loses_nothing_and_takes_no_echo_in(serve, mosquitto, version):
    broker = mosquitto("max_queued_messages 0")
    switch = connected(
        serve, switch_on(broker, version) + IN + route("copy", "mqtt:room/*", "mqtt:room/copy")
    )
    client, said = broker.client("room/copy"), [str(number) for number in range(1500)]
    switch.stop()
    client.say("room/a", *said)
    switch.start()
    eventually("the stream to begin", lambda: client.messages)
    switch.crash_and_restart()
    eventually("every copy", lambda: set(client.bodies()) == set(said))
    client.say("room/marker", "end")
    assert {message["source"] for message in receive_until(switch, "app:desk", "end")} == {
        "mqtt:room/a",
        "mqtt:room/marker",
    }


@both_versions
def test_subscriptions_follow_the_routes_even_across_a_stop(serve, mosquitto, version):
    broker = mosquitto("log_type all")
    base, hall, yard = (
        switch_on(broker, version) + IN,
        route("hall", "mqtt:hall", "app:desk"),
        route("yard", "mqtt:yard", "app:desk"),
    )
    switch, client = connected(serve, base + hall), broker.client()

    switch.write_manifests(base + yard)
    eventually("the change", lambda: re.search(r"turnout\w+ hall\n", broker.log()))
    client.say("hall", "no longer routed")
    client.say("yard", "newly routed")
    assert bodies_until_end(switch, client) == ["newly routed"]

    switch.stop()
    switch.write_manifests(base)
    switch.start()
    await_transport(switch, "mqtt")
    client.say("yard", "removed while away")
    assert (bodies_until_end(switch, client), switch.metric("messages_dropped_total")) == ([], 0)

    switch.write_manifests(manifest("Switch", "default"))
    eventually("the gauge to go", lambda: switch.metric('transport_up{transport="mqtt"}') is None)
    eventually("the last topic to go", lambda: re.search(r"turnout\w+ room/#\n", broker.log()))


def test_fields_travel_as_properties_and_a_loop_ends_at_the_hop_limit(serve, mosquitto):
    broker = mosquitto()
    left = connected(
        serve,
        switch_on(broker, hopLimit=4) + route("r", "app:desk mqtt:left", "mqtt:right"),
    )
    right = connected(
        serve,
        switch_on(broker) + route("r", "mqtt:right", "mqtt:left app:desk"),
    )
    assert len(set(re.findall(r" as (turnout\w{16}) ", broker.log()))) == 2
    client = broker.client("right")
    headers = {
        "Content-Type": "text/csv",
        "Turnout-Kind": "row",
        "Turnout-Header-Trace": "abc",
        "Turnout-Ttl": "1h",
    }
    accepted = left.post("publish/app:desk", b"a,b", headers)

    (letter,) = dead_letters(left, 1)
    assert letter["reason"] == "HOP_LIMIT"
    first = receive_until(right, "app:desk", "a,b")[0]
    assert [first[name] for name in ("key", "kind", "contentType", "headers", "hops")] == [
        accepted["id"],
        "row",
        "text/csv",
        {"trace": "abc"},
        2,
    ]
    properties = eventually("the first crossing", lambda: client.messages)[0].properties
    assert (properties.ContentType, 3500 < properties.MessageExpiryInterval <= 3600) == ("text/csv", True)
    assert {("trace", "abc"), ("turnout-hops", "1"), ("idempotency-key", accepted["id"])} <= set(
        properties.UserProperty
    )


@both_versions
def test_what_is_too_large_is_counted_and_blocks_nothing(serve, mosquitto, version):
    broker = mosquitto()
    switch = connected(serve, switch_on(broker, version, maxMessage="1Ki") + IN)
    client = broker.client()
    client.say("room/a", "x" * 2000, "x" * 2_000_000)
    client.say("room/" + "x" * 2000, "no address is this long")
    assert bodies_until_end(switch, client) == []
    refused = [
        switch.metric(f'messages_refused_total{{reason="{why}"}}')
        for why in ("PAYLOAD_TOO_LARGE", "BAD_REQUEST")
    ]
    assert (refused, len(switch.logged("transport up"))) == ([2, 1], 1)


@pytest.mark.parametrize(
    ("version", "reason", "detail"),
    [("5", "DESTINATION_REFUSED", "limit of 1000"), ("3.1.1", "RETRY_EXHAUSTED", "no PUBACK")],
)
def test_a_message_that_the_broker_will_not_take_ends_alone(serve, mosquitto, version, reason, detail):
    broker = mosquitto("max_packet_size 1000")
    switch = connected(
        serve, switch_on(broker, version) + route("out", "app:desk", "mqtt:out", retry={"maxAttempts": 1})
    )
    client = broker.client("out")
    for body in (b"before", b"x" * 5000, b"after"):
        switch.post("publish/app:desk", body)
    (letter,) = dead_letters(switch, 1)
    assert (letter["reason"], detail in letter["detail"]) == (reason, True)
    eventually("the others", lambda: set(client.bodies()) == {"before", "after"})


@both_versions
def test_a_full_store_leaves_messages_with_the_broker_and_still_sends(serve, mosquitto, version):
    broker = mosquitto("max_inflight_messages 0")
    switch = connected(
        serve,
        switch_on(broker, version, storage={"size": "8Mi"}) + IN + route("out", "app:alarm", "mqtt:out"),
    )
    client, said = broker.client("out"), [f"{number:03}" + "x" * 65536 for number in range(250)]
    client.say("room/a", *said)
    left = 'requests_refused_total{interface="mqtt",reason="UNAVAILABLE"}'
    eventually("the store and the buffer to fill", lambda: switch.metric(left))
    switch.post("publish/app:alarm", b"still works", {"Turnout-Priority": "emergency"})
    eventually("its PUBACK", lambda: switch.metric('route_messages_total{route="out"}'))
    assert bodies_until_end(switch, client) == said
    assert not switch.logged("transport down")


def test_tls_credentials_and_the_brokers_rules(serve, mosquitto, tmp_path):
    authority = trustme.CA()
    own = authority.issue_cert("switch")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "broker.pem")
    subprocess.run(["mosquitto_passwd", "-c", "-b", tmp_path / "passwords", "ada", "s3cret-word"], check=True)
    (tmp_path / "acl").write_text("user ada\ntopic readwrite room/#\n")
    broker = mosquitto(
        f"cafile {tmp_path}/ca.pem\ncertfile {tmp_path}/broker.pem\nkeyfile {tmp_path}/broker.pem\n"
        "require_certificate true\n"
        f"allow_anonymous false\npassword_file {tmp_path}/passwords\nacl_file {tmp_path}/acl"
    )
    pems = {"ca.crt": authority.cert_pem, "tls.crt": own.cert_chain_pems[0], "tls.key": own.private_key_pem}
    secret = {"username": "ada", "password": "s3cret-word\n"} | {
        name: pem.bytes().decode() for name, pem in pems.items()
    }

    def start(**changes):
        transport = broker.transport(url=f"mqtts://localhost:{broker.port}", secretName="login")
        routes = OUT + route("barred", "app:desk", "mqtt:vault")
        return serve(
            manifest("Switch", "default", transports=[transport])
            + manifest("Secret", "login", **secret | changes)
            + routes
        )

    for changes, cause in [
        ({"password": "wr0ng-word"}, "NotAuthorized"),
        ({"ca.crt": trustme.CA().cert_pem.bytes().decode()}, "certificate"),
    ]:
        refused = start(**changes)
        assert (
            cause
            in eventually("the refusal", lambda refused=refused: refused.logged("transport down"))[0]["cause"]
        )
        assert "-word" not in refused.log()
    switch = start()
    switch.post("publish/app:desk", b"hello")
    (letter,) = dead_letters(switch, 1)
    assert (letter["destination"], letter["detail"]) == ("mqtt:vault", "the broker refused: NotAuthorized")
    eventually("the allowed one", lambda: switch.metric('route_messages_total{route="out"}'))
