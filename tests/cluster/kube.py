"""kubectl and helm as subprocesses, on whatever KUBECONFIG names."""

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")

REPOSITORY = Path(__file__).resolve().parents[2]
CHART = str(REPOSITORY / "charts/turnout")
IMAGE = os.environ.get("TURNOUT_IMAGE", "localhost/turnout:test")
TOOLBOX = os.environ.get("TOOLBOX_IMAGE", "localhost/toolbox:test")
NATS = os.environ.get("NATS_IMAGE", "localhost/nats:test")
# Above the kubelet's default pace of refreshing a mounted Secret.
DEADLINE = 150


class CommandFailed(Exception):
    pass


def run(*command: str, stdin: str | None = None) -> str:
    done = subprocess.run(
        command, input=stdin or "", capture_output=True, text=True, timeout=600, check=False
    )
    if done.returncode:
        raise CommandFailed(f"{' '.join(command)}\n{done.stdout}{done.stderr}")
    return done.stdout


def eventually(check: Callable[[], T], deadline: float = DEADLINE) -> T:
    """Returns the first truthy result. Failed commands and assertions are tried again."""
    end = time.monotonic() + deadline
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {deadline} s"
            return result
        except (AssertionError, CommandFailed, KeyError, OSError):
            if time.monotonic() > end:
                raise
        time.sleep(0.25)


def resource(kind: str, name: str, **spec: Any) -> Json:
    return {"apiVersion": "turnout.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def route(name: str, source: str, *destinations: str, **spec: Any) -> Json:
    return resource("Route", name, sources=[source], destinations=list(destinations), **spec)


def built_in(kind: str, name: str, **fields: Any) -> Json:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def restricted_pod(name: str, labels: dict[str, str], **spec: Any) -> Json:
    """One that the restricted Pod Security level admits, and that goes at once when it is deleted."""
    context = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    for kind in spec.keys() & {"initContainers", "containers"}:
        spec[kind] = [container | {"securityContext": context} for container in spec[kind]]
    spec["terminationGracePeriodSeconds"] = 0
    spec["securityContext"] = {
        "runAsNonRoot": True,
        "runAsUser": 65532,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return built_in("Pod", name, spec=spec) | {"metadata": {"name": name, "labels": labels}}


def as_list(*objects: Json) -> str:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})


class Namespace:
    def __init__(self, name: str) -> None:
        self.name = name

    def create(self) -> None:
        """Every pod of every test has to pass the restricted Pod Security level."""
        namespace = built_in("Namespace", self.name)
        namespace["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.kubectl("create", "-f", "-", stdin=json.dumps(namespace))

    def delete(self) -> None:
        self.kubectl("delete", "namespace", self.name, "--wait=false", "--ignore-not-found")

    def kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        return run("kubectl", "-n", self.name, *arguments, stdin=stdin)

    def apply(self, *objects: Json, flags: tuple[str, ...] = ()) -> None:
        self.kubectl("apply", *flags, "-f", "-", stdin=as_list(*objects))

    def get(self, *what: str) -> Json:
        found: Json = json.loads(self.kubectl("get", *what, "-o", "json"))
        return found

    def patch(self, what: str, patch: Json) -> None:
        self.kubectl("patch", what, "--type=merge", "-p", json.dumps(patch))

    def wait_ready(self, *what: str) -> None:
        self.kubectl("wait", "--for=condition=Ready", f"--timeout={DEADLINE}s", *what)

    def await_reason(self, what: str, reason: str, condition: str = "Ready") -> str:
        """Waits for a condition to give this reason for the current generation, and returns its message."""

        def check() -> Json:
            found = self.get(what)
            status: Json = {each["type"]: each for each in found["status"]["conditions"]}[condition]
            assert (status["reason"], status["observedGeneration"]) == (
                reason,
                found["metadata"]["generation"],
            ), status
            return status

        return str(eventually(check)["message"])

    def event_reasons(self, name: str) -> list[str]:
        events = self.get("events", f"--field-selector=involvedObject.name={name}")["items"]
        return [event["reason"] for event in sorted(events, key=lambda event: event.get("eventTime") or "")]

    @contextlib.contextmanager
    def forwarded(self, what: str, port: int) -> Iterator[int]:
        """Yields a loopback port that leads to the pod's."""
        command = ["kubectl", "-n", self.name, "port-forward", "--address=127.0.0.1", what, f":{port}"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            try:
                assert process.stdout
                announced = re.search(r":(\d+) ->", process.stdout.readline())
                assert announced, f"cannot forward to {what}"
                yield int(announced[1])
            finally:
                process.kill()
