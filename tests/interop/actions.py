"""What tests do with a switch, as a user would."""

import json
import os
import subprocess
import urllib.error
from typing import Any

from harness import PATIENCE, Switch, eventually


def ready(switch: Switch) -> Switch:
    eventually("the store to be up", lambda: switch.metric("store_up") == 1)
    return switch


def await_transport(switch: Switch, name: str, up: bool = True) -> None:
    series = f'transport_up{{transport="{name}"}}'
    eventually(f"{series} to be {up:d}", lambda: switch.metric(series) == up)


def await_empty_queue(switch: Switch) -> None:
    empty = [f'turnout_queue_depth{{state="{state}"}} 0' for state in ("pending", "attempting")]
    eventually("the queue to empty", lambda: set(empty) <= set(switch.status_page("/metrics").splitlines()))


def dead_letters(switch: Switch, count: int) -> list[dict[str, Any]]:
    eventually("dead letters", lambda: switch.metric('queue_depth{state="dead_letter"}') == count)
    return letters(switch)


def receive_until(switch: Switch, address: str, last_body: str) -> list[dict[str, Any]]:
    """Takes and acknowledges messages, up to the batch that holds `last_body`."""
    taken: list[dict[str, Any]] = []

    def more() -> bool:
        batch = receive(switch, address, max=1000, wait="1s")
        settle(switch, "ack", batch)
        taken.extend(batch)
        return any(message.get("body") == last_body for message in batch)

    eventually(f"{last_body!r} at {address}", more)
    return taken


def reconfigure(switch: Switch, manifests: str) -> None:
    applied = len(switch.logged("config applied"))
    switch.write_manifests(manifests)
    eventually("the new config", lambda: len(switch.logged("config applied")) > applied)


def publish(switch: Switch, body: str | bytes, source: str = "app:in", **headers: str) -> dict[str, Any]:
    """The answer, which has a `code` if it is a refusal."""
    names = {name: "Idempotency-Key" if name == "key" else f"Turnout-{name}" for name in headers}
    data = body.encode() if isinstance(body, str) else body
    try:
        return dict(switch.post(f"publish/{source}", data, {names[name]: headers[name] for name in headers}))
    except urllib.error.HTTPError as refusal:
        return dict(json.load(refusal))


def receive(switch: Switch, destination: str = "app:out", **query: Any) -> list[dict[str, Any]]:
    text = "&".join(f"{name}={value}" for name, value in {"max": 100, **query}.items())
    return list(switch.post(f"receive/{destination}?{text}")["messages"])


def settle(switch: Switch, how: str, messages: list[dict[str, Any]], **more: Any) -> int:
    body = {"receipts": [message["receipt"] for message in messages], **more}
    return int(switch.post(how, json.dumps(body).encode(), {"Content-Type": "application/json"})["settled"])


def consume(switch: Switch, destination: str = "app:out") -> list[str]:
    """The bodies of all that is ready, acknowledged."""
    taken = []
    while messages := receive(switch, destination):
        assert settle(switch, "ack", messages) == len(messages)
        taken += bodies(messages)
    return taken


def bodies(messages: list[dict[str, Any]]) -> list[str]:
    return [message["body"] for message in messages]


def command(switch: Switch, *args: str) -> list[str]:
    is_client = args[0] in ("send", "recv", "bench")
    place = ["--server", f"127.0.0.1:{switch.ports['link']}"] if is_client else []
    return [os.environ["TURNOUT_BIN"], *args, *(place or ["--data-dir", str(switch.data)])]


def turnout(switch: Switch, *args: str, stdin: bytes = b"") -> bytes:
    return subprocess.check_output(command(switch, *args), input=stdin, timeout=2 * PATIENCE)


def report(switch: Switch, *args: str) -> Any:
    return json.loads(turnout(switch, *args, "--json"))


def letters(switch: Switch) -> list[dict[str, Any]]:
    """Oldest first."""
    return sorted(report(switch, "dlq", "list")["deliveries"], key=lambda letter: letter["letter"])
