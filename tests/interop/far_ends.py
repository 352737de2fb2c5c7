"""What the bridges talk to: a real Mosquitto, a client of it, and a webhook receiver. All on loopback."""

import getpass
import os
import shutil
import subprocess
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import paho.mqtt.client as paho
from harness import PATIENCE, eventually, free_port
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions


class Mosquitto:
    """It keeps its port and its sessions across restarts."""

    def __init__(self, directory: Path, settings: str):
        self.directory = directory
        self.port = free_port()
        self.process: subprocess.Popen[bytes] | None = None
        self.clients: list[Client] = []
        (directory / "mosquitto.conf").write_text(
            f"user {getpass.getuser()}\npersistence true\npersistence_location {directory}/\n"
            f"listener {self.port} 127.0.0.1\n{settings}\n"
            + ("" if "allow_anonymous" in settings else "allow_anonymous true\n")
        )

    def start(self) -> None:
        program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "install Mosquitto: apt-get install mosquitto"
        with open(self.directory / "log", "wb") as log:
            process = self.process = subprocess.Popen(
                [program, "-c", "mosquitto.conf"], cwd=self.directory, stderr=log
            )
        eventually("Mosquitto to start", lambda: " running" in self.log() or process.poll() is not None)
        assert process.poll() is None, self.log()

    def stop(self) -> None:
        assert self.process
        self.process.terminate()
        self.process.wait(PATIENCE)

    def log(self) -> str:
        return (self.directory / "log").read_text()

    def transport(self, version: str = "5", **more: Any) -> dict[str, Any]:
        return {"name": "mqtt", "mqtt": {"url": f"mqtt://127.0.0.1:{self.port}", "version": version, **more}}

    def client(self, *topics: str) -> "Client":
        self.clients.append(Client(self.port, f"test{len(self.clients)}", topics))
        return self.clients[-1]


class Client:
    """Paho with a persistent session. It does not hear itself."""

    def __init__(self, port: int, name: str, topics: tuple[str, ...]):
        self.messages: list[paho.MQTTMessage] = []
        self.paho = paho.Client(paho.CallbackAPIVersion.VERSION2, name, protocol=paho.MQTTv5)
        self.paho.on_message = lambda _client, _data, message: self.messages.append(message)
        self.paho.reconnect_delay_set(1, 1)
        subscribed = threading.Semaphore(0)
        self.paho.on_subscribe = lambda *_: subscribed.release()
        properties = Properties(PacketTypes.CONNECT)
        properties.SessionExpiryInterval = 3600
        self.paho.connect("127.0.0.1", port, clean_start=False, properties=properties)
        self.paho.loop_start()
        for topic in topics:
            self.paho.subscribe(topic, options=SubscribeOptions(qos=1, noLocal=True))
            assert subscribed.acquire(timeout=PATIENCE)

    def say(self, topic: str, *bodies: str | bytes, retain: bool = False, **given: Any) -> None:
        """Returns once the broker has them. `given` are MQTT 5 properties."""
        properties = Properties(PacketTypes.PUBLISH)
        for name, value in given.items():
            setattr(properties, name, value)
        eventually("the client to connect", self.paho.is_connected)
        for sent in [self.paho.publish(topic, body, 1, retain, properties) for body in bodies]:
            sent.wait_for_publish(PATIENCE)
            assert sent.is_published()

    def bodies(self) -> list[str]:
        return [message.payload.decode() for message in self.messages]

    def close(self) -> None:
        self.paho.disconnect()
        self.paho.loop_stop()


@dataclass
class Request:
    headers: dict[str, str]
    body: bytes


class Receiver:
    """Answers every POST with 204. It keeps its port and its requests across restarts."""

    def __init__(self) -> None:
        self.port = free_port()
        self.requests: list[Request] = []

    def start(self) -> None:
        requests = self.requests

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                requests.append(
                    Request(dict(self.headers), self.rfile.read(int(self.headers["Content-Length"])))
                )
                self.send_response(204)
                self.end_headers()

        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self.server.socket.listen(128)
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self) -> None:
        self.server.shutdown()
        self.server.server_close()

    def transport(self, **more: Any) -> dict[str, Any]:
        return {
            "name": "hooks",
            "http": {"endpoints": {"sink": {"url": f"http://127.0.0.1:{self.port}/", **more}}},
        }

    def bodies(self) -> list[str]:
        return [request.body.decode() for request in self.requests]

    def await_requests(self, count: int) -> list[Request]:
        eventually(f"{count} requests", lambda: len(self.requests) >= count)
        return self.requests
