"""Peers for the fault tests, on blocking sockets, so that a test decides when each reads and writes."""

import contextlib
import hmac
import http.client
import io
import json
import os
import socket
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness import PATIENCE, Switch, eventually

KIB, MIB = 1 << 10, 1 << 20
NOBODY = bytes(16)
HEADER = struct.Struct(">BBHQI16s")
HELLO_CLIENT, HELLO_ACCEPT, EVENT, DEMANDS, ACK, ERROR = 0x02, 0x03, 0x10, 0x11, 0x13, 0x20
OPEN, WELCOME, HEARTBEAT, PUBLISH, OUTCOMES, SUBSCRIBE, SUBSCRIBED = range(0x30, 0x37)
UNSUBSCRIBED, CREDIT, DELIVERIES, SETTLE, SETTLED = range(0x38, 0x3D)
LINK_VERSION = 3
LINK_GREETING = b"TURNOUT/3\r\n"
INTERFACES = {1: "edri-other", 2: "edri", LINK_VERSION: "link"}
DEVELOPMENT_KEY = b"edri-development-no-authentication"


def token_of(key: bytes) -> str:
    return hmac.digest(key, b"turnout http token", "sha256").hex()


def number(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + number(value >> 7)


def sized(content: bytes) -> bytes:
    return number(len(content)) + content


class Fields(io.BytesIO):
    """A payload of the link protocol."""

    def byte(self) -> int:
        return self.read(1)[0]

    def number(self) -> int:
        byte = self.byte()
        return byte if byte < 0x80 else byte & 0x7F | self.number() << 7

    def sized(self) -> bytes:
        return self.read(self.number())

    def body(self) -> bytes:
        """Of a message with no headers or attachments."""
        present = self.number()
        skips = [lambda: self.read(16), *[self.sized] * 3, self.byte, self.number, self.byte, self.sized]
        for bit, skip in enumerate(skips):
            if present >> bit & 1:
                skip()
        return self.sized()


def dial(switch: Switch, interface: str) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", switch.ports[interface]), PATIENCE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def dial_file(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE)
    connection.connect(str(path))
    return connection


class Refused(Exception):
    """Its argument is the switch's code for why."""


class Framed:
    """A connection that has shaken hands in version 1, 2 or 3. Its end is a `ConnectionError`."""

    def __init__(self, switch: Switch, version: int, key: bytes = DEVELOPMENT_KEY, id: bytes | None = None):
        self.version, self.id, self.key, self.seq = version, id or os.urandom(16), key, 0
        self.socket = dial(switch, INTERFACES[version])
        if version == LINK_VERSION:
            self.socket.sendall(LINK_GREETING)
        nonces = self.frame()[2] + os.urandom(32)
        proof = hmac.digest(key, b"edri-c" + bytes([version]) + nonces + self.id + bytes(32), "sha256")
        self.hello = self.seal(HELLO_CLIENT, self.id + nonces[32:] + proof[:16])
        self.socket.sendall(self.hello)
        self.expect(HELLO_ACCEPT)
        self.key = hmac.digest(key, nonces + b"c2s", "sha256")

    def seal(self, kind: int, payload: bytes, target: bytes = NOBODY) -> bytes:
        header = HEADER.pack(self.version, kind, 0, self.seq, len(payload), target)
        self.seq += 1
        mac = hmac.new(self.key, header, "sha256")
        mac.update(payload)
        return header + mac.digest()[:16] + payload

    def send(self, kind: int, payload: bytes = b"", target: bytes = NOBODY) -> None:
        self.socket.sendall(self.seal(kind, payload, target))

    def read(self, count: int) -> bytes:
        content = bytearray(count)
        missing = memoryview(content)
        while missing:
            if not (read := self.socket.recv_into(missing)):
                raise ConnectionAbortedError("the switch closed the connection")
            missing = missing[read:]
        return bytes(content)

    def frame(self) -> tuple[int, bytes, bytes]:
        """Its type, target and payload."""
        _, kind, _, _, length, target = HEADER.unpack_from(self.read(48))
        return kind, target, self.read(length)

    def expect(self, wanted: int) -> bytes:
        """The payload of the next frame of this type."""
        while (frame := self.frame())[0] != wanted:
            if frame[0] == ERROR:
                raise Refused(Fields(frame[2]).sized().decode())
        return frame[2]

    def close(self) -> None:
        self.socket.close()


class Router(Framed):
    """An EDRI router whose events are plain bytes."""

    def event(self, target: bytes, body: bytes) -> bytes:
        return self.seal(EVENT, os.urandom(16) + body if self.version == 2 else body, target)

    def say(self, target: bytes, body: bytes) -> None:
        self.socket.sendall(self.event(target, body))
        if self.version == 2:
            self.expect(ACK)

    def hear(self) -> bytes:
        payload = self.expect(EVENT)
        if self.version == 1:
            return payload
        self.send(ACK, target=payload[:16])
        return payload[16:]


class Link(Framed):
    def __init__(self, switch: Switch, key: bytes = DEVELOPMENT_KEY):
        super().__init__(switch, LINK_VERSION, key)
        self.send(OPEN, b"\0")
        self.expect(WELCOME)

    def batch(self, source: str, bodies: list[bytes]) -> bytes:
        messages = (part for body in bodies for part in (b"\0", number(len(body)), body))
        start = number(self.seq) * 2 + sized(source.encode()) + number(len(bodies))
        return self.seal(PUBLISH, b"".join([start, *messages]))

    def publish(self, source: str, *bodies: bytes) -> None:
        """Returns once all are on disk."""
        self.socket.sendall(self.batch(source, list(bodies)))
        outcomes, answered = Fields(self.expect(OUTCOMES)), 0
        outcomes.number()
        while answered < len(bodies):
            answered += outcomes.number()
            if outcomes.byte() != 0:
                raise Refused(outcomes.sized().decode())
            outcomes.read(16 + 2)

    def subscribe(self, address: str, subscription: int = 0) -> None:
        """With all the credit there is."""
        self.send(SUBSCRIBE, number(subscription) + sized(address.encode()) + number(600_000))
        self.send(CREDIT, number(subscription) + number(2**32 - 1) + number(2**60))

    def receive(self) -> dict[int, bytes]:
        """The bodies of one frame, by receipt."""
        fields, receipt, bodies = Fields(self.expect(DELIVERIES)), 0, {}
        fields.number()
        for _ in range(fields.number()):
            present = fields.byte()
            receipt = fields.number() if present & 1 else receipt + 1
            for bit, skip in enumerate([fields.sized] * 3 + [fields.number], 1):
                if present >> bit & 1:
                    skip()
            bodies[receipt] = fields.body()
        return bodies

    def settle(self, receipts: Iterable[int], confirm: bool = False) -> None:
        """As delivered. With `confirm`, a SETTLED frame follows once that is on disk."""
        ranges = [number(receipt) + b"\1" for receipt in receipts]
        self.send(SETTLE, number(len(ranges)) + b"".join(ranges) + b"\0" + (b"\1\0" if confirm else b"\0"))

    def take(self, count: int) -> list[bytes]:
        """Receives and settles at least this many."""
        bodies: list[bytes] = []
        while len(bodies) < count:
            received = self.receive()
            self.settle(received)
            bodies.extend(received.values())
        return bodies


class Http(http.client.HTTPConnection):
    """One connection to the HTTP API, or with `interface="admin"` to the admin socket."""

    def __init__(self, switch: Switch, key: bytes | None = None, interface: str = "http"):
        super().__init__("localhost")
        self.credentials = {"Authorization": f"Bearer {token_of(key)}"} if key else {}
        self.sock = dial_file(switch.data / "admin.sock") if interface == "admin" else dial(switch, interface)

    def ask(self, method: str, path: str, body: Any = b"", **headers: str) -> Any:
        """The JSON answer. `path` follows `/v1/`, and `body` is bytes or else sent as JSON."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        self.request(method, f"/v1/{path}", body, self.credentials | named)
        response = self.getresponse()
        answer = json.load(response)
        if response.status >= 400:
            raise Refused(answer["code"])
        return answer

    def publish(self, source: str, body: bytes, **headers: str) -> Any:
        return self.ask("POST", f"publish/{source}", body, **headers)

    def receive(self, address: str, query: str = "max=1000&wait=30s") -> list[dict[str, Any]]:
        return list(self.ask("POST", f"receive/{address}?{query}")["messages"])

    def settle(self, verb: str, messages: list[dict[str, Any]], **more: Any) -> Any:
        return self.ask("POST", verb, {"receipts": [message["receipt"] for message in messages], **more})

    def take(self, address: str, query: str = "max=1000&wait=30s") -> list[str]:
        """Receives and acknowledges once."""
        messages = self.receive(address, query)
        self.settle("ack", messages)
        return [message["body"] for message in messages]


def refusals(switch: Switch, interface: str, reason: str) -> float:
    return switch.metric(f'requests_refused_total{{interface="{interface}",reason="{reason}"}}') or 0


def until_closed(connection: socket.socket) -> bytes:
    """All that the switch still sends."""
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(64 * KIB):
            received += more
    return received


def plugin_socket(switch: Switch, name: str) -> socket.socket:
    eventually("the plugin's socket", lambda: switch.logged("waiting for the plugin"))
    return dial_file(switch.data / f"plugins.d/{name}.sock")
