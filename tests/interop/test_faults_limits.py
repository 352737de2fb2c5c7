"""Input past a limit in docs/limits.md is refused at once: under a cap on memory, and before the rest of it
is sent, if its length comes first."""

import contextlib
import os
import resource
import subprocess

import pytest
from harness import PATIENCE, eventually
from manifests import manifest, route
from peers import (
    EVENT,
    HEADER,
    INTERFACES,
    KIB,
    LINK_GREETING,
    MIB,
    NOBODY,
    PUBLISH,
    SETTLE,
    Http,
    Link,
    Router,
    dial,
    number,
    plugin_socket,
    refusals,
    sized,
    until_closed,
)

LARGEST = 64 * MIB
DEEP = 100_000


@pytest.fixture
def switch(serve):
    """It may take 32 MiB more than it has at its start, and must still work afterwards."""
    transports = [{"name": "radio", "plugin": {}}]
    switch = serve(route("main", "app:in", "app:out") + manifest("Switch", "default", transports=transports))
    resource.prlimit(switch.pid, resource.RLIMIT_DATA, [switch.memory("VmData") + 32 * MIB] * 2)
    yield switch
    Link(switch).publish("app:in", b"well")
    assert Http(switch).take("app:out") == ["well"]


def post(path, body=b"", head=b"", length=None):
    start = b"POST /v1/%s HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n" % path
    return start + head + b"Content-Length: %d\r\n\r\n" % (length or len(body)) + body


def batch(message, count=1):
    return post(b"batch/app:in", b'{"messages":[%s]}' % b",".join([message] * count))


def event(members):
    body = b'{"specversion":"1.0","id":"1","source":"s","type":"t",%s}' % members
    return post(b"publish/app:in", body, b"Content-Type: application/cloudevents+json\r\n")


REQUESTS = {
    "body": (post(b"publish/app:in", length=LARGEST + 1), 413),
    "batch bytes": (post(b"batch/app:in", length=87 * MIB), 413),
    "batch messages": (batch(b"{}", 10_001), 400),
    "headers of a message": (batch(b'{"headers":{%s}}' % b",".join(b'"%d":""' % n for n in range(65))), 400),
    "metadata": (batch(b'{"kind":"%s"}' % (b"k" * (32 * KIB + 1))), 413),
    "nesting": (batch(b"[" * DEEP), 400),
    "nesting in a CloudEvent": (event(b'"x":' + b"[" * DEEP + b"]" * DEEP), 400),
    "receipts": (post(b"ack", b'{"receipts":[%s]}' % b",".join([b'"%016d"' % 1] * 10_001)), 400),
    "settlement bytes": (post(b"ack", length=MIB + 1), 413),
    "address": (post(b"publish/app:" + b"a" * 1021), 400),
    "head bytes": (post(b"publish/app:in", head=b"X: %s\r\n" % (b"x" * 256 * KIB)), 431),
    "head fields": (post(b"publish/app:in", head=b"X: x\r\n" * 101), 431),
}


@pytest.mark.parametrize("limit", REQUESTS)
def test_http(switch, limit):
    request, status = REQUESTS[limit]
    connection = dial(switch, "http")
    with contextlib.suppress(ConnectionError):
        connection.sendall(request)
    assert until_closed(connection).startswith(b"HTTP/1.1 %d" % status)


def header(version, kind, length):
    return HEADER.pack(version, kind, 0, 1, length, NOBODY) + bytes(16)


START = b"\1\1" + sized(b"app:in")
WITH_HEADERS = number(1 << 9)
PAYLOADS = {
    "messages": (PUBLISH, START + number(4097)),
    "headers": (PUBLISH, START + b"\1" + WITH_HEADERS + number(65)),
    "parts": (PUBLISH, START + number(257) + (WITH_HEADERS + number(64) + bytes(129)) * 257),
    "receipts": (SETTLE, b"\1\0" + number(16_385)),
}


@pytest.mark.parametrize("limit", PAYLOADS)
def test_link_payload(switch, limit):
    link = Link(switch)
    link.send(*PAYLOADS[limit])
    assert b"over the limit" in until_closed(link.socket)


@pytest.mark.parametrize("version", INTERFACES)
def test_frame_length(switch, version):
    interface = INTERFACES[version]
    stranger = dial(switch, interface)
    stranger.sendall(LINK_GREETING * (interface == "link") + header(version, 0x02, 257))
    if interface == "link":
        peer, too_long = Link(switch), header(version, PUBLISH, LARGEST + 64 * KIB + 1)
    else:
        peer, too_long = Router(switch, version), header(version, EVENT, LARGEST + 1)
    peer.socket.sendall(too_long)
    until_closed(stranger)
    until_closed(peer.socket)
    eventually("both to be counted", lambda: refusals(switch, interface[:4], "BAD_REQUEST") == 2)
    assert switch.log().count("over the limit") >= 1


def plugin_frame(value):
    content = b"\xa2\x61t\x65hello\x61x" + value
    return len(content).to_bytes(4) + content


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param((16 * MIB + 1).to_bytes(4), id="length"),
        pytest.param(plugin_frame(b"\x81" * DEEP + b"\0"), id="nesting"),
        pytest.param(plugin_frame(b"\x9b" + (2**60).to_bytes(8) + bytes(5000)), id="items"),
    ],
)
def test_plugin_frame(switch, frame):
    plugin = plugin_socket(switch, "radio")
    plugin.sendall(frame)
    until_closed(plugin)
    assert refusals(switch, "plugin", "BAD_REQUEST") + refusals(switch, "plugin", "PAYLOAD_TOO_LARGE") == 1


def when(condition):
    return route("main", "app:in", "app:out", when=condition)


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
MANIFESTS = {
    "aliases": (ALIASES, "limit|budget"),
    "nesting": ("[" * DEEP, "nest|depth|recursion"),
    "bytes": ("#" * (64 * MIB + 1), "limit of 67108864"),
    "condition bytes": (when("true" + " " * 2045), "2048"),
    "condition nesting": (when("[" * 500 + "]" * 500 + " == []"), "recursion|nest|depth"),
    "condition cost": (when("headers.all(a, headers.all(b, headers.all(c, a == b)))"), "20000|20,000"),
}


@pytest.mark.parametrize("limit", MANIFESTS)
def test_manifest(tmp_path, limit):
    text, cause = MANIFESTS[limit]
    (tmp_path / "manifest.yaml").write_text(text)
    capped = ["prlimit", f"--data={256 * MIB}", os.environ["TURNOUT_BIN"], "check", "-f", "manifest.yaml"]
    checked = subprocess.run(capped, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    said = checked.stdout + checked.stderr
    assert checked.returncode == 1 and any(word in said for word in cause.split("|")), said
