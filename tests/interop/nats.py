"""Real NATS servers on the configuration in examples/replicas, and a proxy that can cut connections off."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import PATIENCE, REPOSITORY, eventually, free_port

TRIES_TO_FORM, SECONDS_TO_FORM = 5, 12


@functools.cache
def nats_server() -> str:
    return subprocess.check_output([REPOSITORY / "tests/tools/nats-server-path"], text=True).strip()


class Proxy:
    """Forwards a loopback port. A connection that `is_cut` picks by its first bytes goes silent for good."""

    def __init__(self, port: int):
        self.is_cut: Callable[[bytes], bool] = lambda _: False
        self.target = port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = int(self.listener.getsockname()[1])
        self.sockets = [self.listener]
        self.silenced: list[socket.socket] = []
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", self.target))
                except OSError:
                    near.close()
                    continue
                self.sockets += [near, far]
                opening = bytearray()
                for ends in [(near, far), (far, near)]:
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self.pump, args=(*ends, opening), daemon=True).start()

    def pump(self, source: socket.socket, sink: socket.socket, opening: bytearray) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                opening += data[: max(0, 2048 - len(opening))]
                if self.is_cut(bytes(opening)):
                    self.silenced += [source, sink]
                    return
                sink.sendall(data)
        hang_up([source, sink])

    def mend(self) -> None:
        self.is_cut = lambda _: False
        hang_up(self.silenced)

    def close(self) -> None:
        hang_up(self.sockets)
        for each in self.sockets:
            each.close()


def hang_up(sockets: list[socket.socket]) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Server:
    def __init__(self, directory: Path, name: str, proxied: bool):
        self.directory, self.name = directory, name
        self.port, self.cluster_port = free_port(), free_port()
        self.proxy = Proxy(self.cluster_port) if proxied else None
        self.route = f"127.0.0.1:{self.proxy.port if self.proxy else self.cluster_port}"
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, peers: list["Server"]) -> None:
        variables = {
            "NATS_NAME": self.name,
            "NATS_LISTEN": f"127.0.0.1:{self.port}",
            "NATS_DATA": str(self.directory / self.name),
            "NATS_CLUSTER_LISTEN": f"127.0.0.1:{self.cluster_port}",
            "NATS_ROUTES": [f"nats://{peer.route}" for peer in peers if peer is not self],
        }
        command = [nats_server(), "-c", str(REPOSITORY / "examples/replicas/nats.conf")]
        command += ["--cluster_advertise", self.route, "--log", str(self.directory / f"{self.name}.log")]
        env = {name: json.dumps(value) for name, value in variables.items()}
        self.process = subprocess.Popen(command, env={**os.environ, **env})

    def has_started(self) -> bool:
        log = self.directory / f"{self.name}.log"
        return log.exists() and "Server is ready" in log.read_text()

    def kill(self) -> None:
        assert self.process
        self.process.kill()
        self.process.wait(PATIENCE)

    def request(self, subject: str, payload: bytes = b"") -> dict[str, Any]:
        """The answer of JetStream's API, which is empty if there is none."""
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.port), 2) as connection,
        ):
            inbox = f"_INBOX.{os.urandom(8).hex()}"
            head = f'CONNECT {{"verbose":false}}\r\nSUB {inbox} 1\r\nPUB {subject} {inbox} {len(payload)}\r\n'
            connection.sendall(head.encode() + payload + b"\r\n")
            lines = connection.makefile("rb")
            for line in lines:
                if line.startswith(b"MSG "):
                    return dict(json.loads(lines.read(int(line.split()[-1]))))
        return {}


class Cluster:
    """Three servers. If `proxied`, they reach each other only through proxies."""

    def __init__(self, directory: Path, proxied: bool = False):
        # Now and then the first election of new servers never ends, or leaves one out for good.
        for _ in range(TRIES_TO_FORM):
            home = Path(tempfile.mkdtemp(prefix="nats-", dir=directory))
            self.servers = [Server(home, f"nats-{letter}", proxied) for letter in "abc"]
            for server in self.servers:
                server.start(self.servers)
                eventually("a server to start", server.has_started)
            if self.forms():
                self.urls = [f"nats://127.0.0.1:{server.port}" for server in self.servers]
                return
            self.close()
        raise AssertionError(f"NATS formed no cluster: see the logs in {directory}")

    def forms(self) -> bool:
        """Whether a stream can soon be put on all three."""
        probe = json.dumps({"name": "probe", "num_replicas": 3, "storage": "memory"}).encode()
        deadline = time.monotonic() + SECONDS_TO_FORM
        while time.monotonic() < deadline:
            if "config" in self.servers[0].request("$JS.API.STREAM.CREATE.probe", probe):
                return True
            time.sleep(0.1)
        return False

    def api(self, subject: str) -> dict[str, Any]:
        def answer() -> dict[str, Any] | None:
            answers = (server.request(f"$JS.API.{subject}") for server in self.servers)
            return next((found for found in answers if found and "error" not in found), None)

        return dict(eventually(f"an answer to {subject}", answer))

    def leader(self, stream: str) -> Server:
        """Once all three have caught up with it."""

        def name() -> str | None:
            cluster = self.api(f"STREAM.INFO.{stream}")["cluster"]
            is_whole = [peer["current"] for peer in cluster.get("replicas", [])] == [True, True]
            return cluster.get("leader") if is_whole else None

        found = eventually("the stream's servers to agree", name)
        return next(server for server in self.servers if server.name == found)

    def cut_off(self, cut: Server) -> None:
        """From its peers. Its clients still reach it."""
        for server in self.servers:
            assert server.proxy
            server.proxy.is_cut = lambda opening: cut.name.encode() in opening

    def mend(self) -> None:
        for server in self.servers:
            assert server.proxy
            server.proxy.mend()

    def close(self) -> None:
        for server in self.servers:
            server.kill()
            if server.proxy:
                server.proxy.close()
