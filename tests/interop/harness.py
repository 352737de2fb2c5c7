"""Real switches on free ports, and the programs that `run` has installed."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]
PATIENCE = 60.0
# Each listener's name in the log, and the variable that sets its port.
PORTS = {
    "http": "TURNOUT_HTTP_PORT",
    "status": "TURNOUT_STATUS_PORT",
    "link": "TURNOUT_LINK_PORT",
    "edri": "TURNOUT_EDRI_PORT",
    "edri-other": "TURNOUT_EDRI_OTHER_PORT",
}
HELD_PORTS = contextlib.ExitStack()
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(environment: str, name: str = "python") -> str:
    """A program of the environment made from requirements/ENVIRONMENT.txt or .conda."""
    places = map(Path, os.environ["TURNOUT_INTEROP_ENVIRONMENTS"].splitlines())
    (place,) = (place for place in places if place.name.rpartition("-")[0] == environment)
    return str(next(place.glob(f"*bin/{name}")))


def eventually(what: str, check: Callable[[], Any]) -> Any:
    """Polls until `check` gives something true, and returns that."""
    deadline = time.monotonic() + PATIENCE
    while not (found := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


def free_port() -> int:
    """A port that nobody else is given until the test ends, even while its server is down.

    It stays bound without listening: connections are refused, and a server with SO_REUSEADDR can take it.
    """
    holder = HELD_PORTS.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return int(holder.getsockname()[1])


class Switch:
    """A `turnout serve`, or `sidecar`, in a directory of its own. It keeps its ports across restarts."""

    def __init__(
        self,
        directory: Path,
        command: str,
        manifests: str | Path | None,
        args: list[str],
        env: dict[str, str],
    ):
        self.directory = directory
        self.command = command
        self.args = args
        self.env = env
        self.data = directory / env.get("TURNOUT_DATA_DIR", "data")
        self.ports = {name: free_port() for name in PORTS}
        self.process: subprocess.Popen[bytes] | None = None
        if isinstance(manifests, str):
            (directory / "manifests.yaml").write_text(manifests)
            manifests = directory / "manifests.yaml"
        if manifests:
            self.args = ["-f", str(manifests), *args]

    def write_manifests(self, text: str) -> None:
        """In one step, so that a running switch never reads half of them."""
        (self.directory / "next").write_text(text)
        (self.directory / "next").replace(self.directory / "manifests.yaml")

    def start(self) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("EDRI_", "TURNOUT_"))}
        ports = {variable: str(self.ports[name]) for name, variable in PORTS.items()}
        with open(self.directory / "log", "wb") as log:
            process = self.process = subprocess.Popen(
                [os.environ["TURNOUT_BIN"], self.command, "--log-format", "json", *self.args],
                cwd=self.directory,
                env={**inherited, "TURNOUT_DATA_DIR": "data", **ports, **self.env},
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        eventually("the switch to start", lambda: self.logged("started") or process.poll() is not None)
        assert process.poll() is None, f"the switch exited:\n{self.log()}"
        for line in self.logged("listening"):
            port = line["address"].rpartition(":")[2]
            if port.isdigit():
                self.ports[line["interface"]] = int(port)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Returns its exit status."""
        assert self.process
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def crash_and_restart(self) -> None:
        self.stop(signal.SIGKILL)
        self.start()

    @property
    def pid(self) -> int:
        assert self.process
        return self.process.pid

    def memory(self, field: str = "VmRSS") -> int:
        """Resident bytes, or with `VmHWM` the most there have been."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def log(self) -> str:
        """Of the latest run."""
        return (self.directory / "log").read_text(errors="replace")

    def logged(self, message: str) -> list[dict[str, Any]]:
        complete = self.log().split("\n")[:-1]
        lines = (json.loads(line) for line in complete if line.startswith("{"))
        return [line for line in lines if line.get("message") == message]

    def url(self, interface: str, path: str) -> str:
        return f"http://127.0.0.1:{self.ports[interface]}{path}"

    def post(self, path: str, body: bytes = b"", headers: dict[str, str] | None = None) -> Any:
        """A request to the HTTP API; `path` follows `/v1/`. Returns the JSON answer."""
        request = urllib.request.Request(self.url("http", f"/v1/{path}"), body, headers or {})
        with DIRECT.open(request, timeout=PATIENCE) as response:
            return json.load(response)

    def status_page(self, path: str) -> str:
        with DIRECT.open(self.url("status", path), timeout=PATIENCE) as response:
            return str(response.read().decode())

    def metric(self, series: str) -> float | None:
        """`series` is as it is scraped, without `turnout_`: `queue_depth{state="pending"}`."""
        lines = (line.rpartition(" ") for line in self.status_page("/metrics").splitlines())
        return next((float(value) for name, _, value in lines if name == f"turnout_{series}"), None)
