"""Who is refused, on every interface. Each attempt must be counted, move no message and show no secret."""

import base64
import http.client
import json
import signal
import ssl
import stat
from functools import partial

import pytest
import trustme
from actions import reconfigure
from harness import PATIENCE, eventually
from manifests import key_of, manifest, route, switch_secret
from peers import (
    ACK,
    DEMANDS,
    DEVELOPMENT_KEY,
    EVENT,
    HEARTBEAT,
    INTERFACES,
    LINK_GREETING,
    LINK_VERSION,
    SETTLED,
    UNSUBSCRIBED,
    Http,
    Link,
    Refused,
    Router,
    dial,
    plugin_socket,
    refusals,
    token_of,
    until_closed,
)

SHOP, RETIRING, BILLING, STRANGER = map(key_of, ["shop", "retiring", "billing", "stranger"])
BODY = b"confidential-body"
VERSIONS = {"edri 1": 1, "edri 2": 2, "link": LINK_VERSION}
MAILBOX = b"m" * 16


def manifests(shop):
    return (
        shop
        + switch_secret("billing")
        + route("orders", "app:shop", "app:billing")
        + manifest("Switch", "default", transports=[{"name": "radio", "plugin": {"peerUid": 54321}}])
    )


def assert_no_secret(shown):
    for secret in [SHOP, RETIRING, BILLING, STRANGER, BODY]:
        as_numbers = ", ".join(map(str, secret))
        forms = [
            secret.decode(),
            token_of(secret),
            secret.hex(),
            base64.b64encode(secret).decode(),
            as_numbers,
        ]
        assert not [form for form in forms if form in shown]


@pytest.fixture
def switch(serve):
    """One message waits for billing, and one event for a router of shop. Afterwards they are all there is."""
    switch = serve(manifests(switch_secret("shop", SHOP, RETIRING)), env={"TURNOUT_LOG": "trace"})
    events, admin = (Http(switch, interface="admin") for _ in range(2))
    events.request("GET", "/v1/events")
    stream = events.getresponse()
    Router(switch, 2, SHOP, MAILBOX).close()
    eventually("the router to leave", lambda: switch.logged("router leaving"))
    Http(switch, SHOP).publish("app:shop", BODY)
    Router(switch, 2, SHOP).say(MAILBOX, BODY)
    yield switch
    for name in ["orders", "@edri"]:
        lanes = [lane for lane in admin.ask("GET", "destinations")["destinations"] if lane["route"] == name]
        assert sum(lane["pending"] + lane["attempting"] for lane in lanes) == 1
    pages = [switch.status_page(path) for path in ["/metrics", "/status"]]
    reports = [admin.ask("GET", path) for path in ["status", "routes", "limits", "queue?state=pending"]]
    admin.close()
    switch.stop(signal.SIGTERM)
    announced = stream.read().decode()
    assert "ingress" in announced
    assert_no_secret("".join([switch.log(), announced, json.dumps(reports), *pages]))


def connect(switch, interface, key):
    if interface == "http":
        return Http(switch, key)
    return Link(switch, key) if interface == "link" else Router(switch, VERSIONS[interface], key)


def frame(peer):
    return peer.batch("app:shop", [BODY]) if isinstance(peer, Link) else peer.event(MAILBOX, BODY)


def with_key(key, switch, interface):
    with pytest.raises((Refused, ConnectionError)):
        connect(switch, interface, key).publish("app:shop", BODY)


def no_credential(switch, interface):
    with_key(None if interface == "http" else DEVELOPMENT_KEY, switch, interface)


def wrong_key(switch, interface):
    with_key(STRANGER, switch, interface)


def retired_key(switch, interface):
    reconfigure(switch, manifests(switch_secret("shop", SHOP)))
    with_key(RETIRING, switch, interface)


def revoked_while_connected(switch, interface):
    peer = connect(switch, interface, RETIRING)
    reconfigure(switch, manifests(shop=""))
    if interface == "http":
        with pytest.raises(Refused):
            peer.publish("app:shop", BODY)
    else:
        until_closed(peer.socket)
        peer.socket.send(frame(peer))
    peer.close()


def publishing_as_another(switch, interface):
    with pytest.raises(Refused, match="FORBIDDEN"):
        connect(switch, interface, BILLING).publish("app:shop", BODY)


def receiving_as_another(switch, interface):
    peer = connect(switch, interface, SHOP)
    if interface == "http":
        with pytest.raises(Refused, match="FORBIDDEN"):
            peer.receive("app:billing")
    elif interface == "link":
        peer.subscribe("app:billing")
        assert b"FORBIDDEN" in peer.expect(UNSUBSCRIBED)
    else:
        with pytest.raises(ConnectionError):
            Router(switch, VERSIONS[interface], BILLING, MAILBOX)
    peer.close()


def replayed_hello(switch, interface):
    recorded = connect(switch, interface, SHOP)
    recorded.close()
    replay = dial(switch, INTERFACES[VERSIONS[interface]])
    replay.sendall(LINK_GREETING * (interface == "link") + recorded.hello)
    until_closed(replay)


def out_of_turn(arrange, switch, interface):
    peer = connect(switch, interface, SHOP)
    harmless = peer.seal(HEARTBEAT, b"") if interface == "link" else peer.seal(DEMANDS, b"demands")
    peer.socket.sendall(arrange(harmless, frame(peer)))
    until_closed(peer.socket)


replayed_frame = partial(out_of_turn, lambda first, second: first + first + second)
reordered_frames = partial(out_of_turn, lambda first, second: second + first)
altered_frame = partial(out_of_turn, lambda first, second: first + second[:-1] + b"!")


def another_user(switch, _):
    assert until_closed(plugin_socket(switch, "radio")) == b""


ALL = ["http", *VERSIONS]
ATTEMPTS = {
    "no credential": (no_credential, ALL, "UNAUTHENTICATED"),
    "wrong key": (wrong_key, ALL, "UNAUTHENTICATED"),
    "retired key": (retired_key, ALL, "UNAUTHENTICATED"),
    "revoked while connected": (revoked_while_connected, ALL, "UNAUTHENTICATED"),
    "publishing as another": (publishing_as_another, ["http", "link"], "FORBIDDEN"),
    "receiving as another": (receiving_as_another, ALL, "FORBIDDEN"),
    "replayed hello": (replayed_hello, VERSIONS, "UNAUTHENTICATED"),
    "replayed frame": (replayed_frame, VERSIONS, "BAD_REQUEST"),
    "reordered frames": (reordered_frames, VERSIONS, "BAD_REQUEST"),
    "altered frame": (altered_frame, VERSIONS, "BAD_REQUEST"),
    "another user": (another_user, ["plugin"], "UNAUTHENTICATED"),
}


@pytest.mark.parametrize(
    ("name", "interface"),
    [(name, one) for name, (_, interfaces, _) in ATTEMPTS.items() for one in interfaces],
)
def test_it_is_refused_and_counted(switch, name, interface):
    attempt, _, reason = ATTEMPTS[name]
    attempt(switch, interface)
    eventually("the refusal to be counted", lambda: refusals(switch, interface.split()[0], reason) == 1)


@pytest.mark.parametrize("interface", ["http", "link"])
def test_another_s_receipt_settles_nothing(switch, interface):
    (message,) = Http(switch, BILLING).receive("app:billing")
    peer = connect(switch, interface, SHOP)
    if interface == "http":
        assert peer.settle("ack", [message]) == {"settled": 0, "stale": 1}
    else:
        peer.settle([int(message["receipt"], 16)], confirm=True)
        peer.expect(SETTLED)
    assert switch.metric("stale_receipts_total") == 1


def test_another_s_edri_ack_or_event_does_nothing(switch):
    owner, other = Router(switch, 2, SHOP, MAILBOX), Router(switch, 2, BILLING)
    other.send(ACK, target=owner.expect(EVENT)[:16])
    other.say(MAILBOX, BODY)
    assert switch.metric('edri_dropped_total{reason="no_route"}') == 1


def test_the_data_directory_and_the_admin_socket_are_the_owner_s_alone(switch):
    paths = [switch.data, *(switch.data / name for name in ["admin.sock", "queue.db", "queue.db-wal"])]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600, 0o600, 0o600]


@pytest.mark.parametrize(
    ("signer", "replaces", "reason"),
    [(None, 1, "UNAUTHENTICATED"), ("stranger", 1, "UNAUTHENTICATED"), ("operator", 0, "BAD_REQUEST")],
)
def test_a_push_is_refused_and_counted(serve, tmp_path, signer, replaces, reason):
    authorities = {"operator": trustme.CA(), "stranger": trustme.CA()}
    issued = authorities["operator"].issue_cert("127.0.0.1")
    authorities["operator"].cert_pem.write_to_path(tmp_path / "ca.crt")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    issued.private_key_pem.write_to_path(tmp_path / "tls.key")
    (tmp_path / "credentials.json").write_text('{"keys": {}, "secrets": {}}')
    pod = serve(args=["--cluster", str(tmp_path), "--push-port", "0"], env={"TURNOUT_LOG": "trace"})

    def push(signer, replaces, key):
        context = ssl.create_default_context(cafile=tmp_path / "ca.crt")
        if signer:
            authorities[signer].issue_cert("operator").configure_cert(context)
        named = {"generation": 1, "spec": {"Ok": {}}}
        resources = {
            "switch": {"name": "default", **named},
            "switchSecrets": [{"name": "shop", **named}],
            "keys": {"shop": [base64.b64encode(key).decode()]},
        } | {"routes": [], "policies": [], "secrets": {}, "lastValidRoutes": {}, "blockedServices": []}
        content = json.dumps({"replaces": replaces, "digest": "", "resources": resources})
        connection = http.client.HTTPSConnection(
            "127.0.0.1", pod.ports["push"], timeout=PATIENCE, context=context
        )
        try:
            connection.request("PUT", "/v1/config", content, {"Content-Type": "application/json"})
            return connection.getresponse().status == 200
        except (ssl.SSLError, ConnectionError):
            return False

    assert push("operator", 0, SHOP)
    assert not push(signer, replaces, STRANGER)
    eventually("the refusal to be counted", lambda: refusals(pod, "push", reason) == 1)
    Link(pod, SHOP)
    with_key(STRANGER, pod, "link")
    assert_no_secret(pod.log() + pod.status_page("/metrics"))
