"""Unmodified EDRI applications, which tests/tools/edri_app_check.py runs and judges."""

import os
import subprocess
from collections.abc import Callable
from typing import Any

from harness import PATIENCE, REPOSITORY, Switch, eventually, program

Process = subprocess.Popen[str]
# The `spawn` fixture.
Spawn = Callable[..., Process]

KEY = "an-edri-key-0123456789abcdef0123456789"
WITH_KEY = {"EDRI_SWITCH_SECRET": KEY}
PORT_OF = {1: "edri-other", 2: "edri"}


def edri_python(spawn: Spawn, version: int, *args: Any, env: dict[str, str] | None = None) -> Process:
    """Runs the Python of an edri release."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("EDRI_")}
    return spawn(program(f"edri-v{version}"), *args, env=inherited | (env or {}))


def start_check(
    spawn: Spawn, switch: Switch, sender: int, receiver: int, *args: Any, key: str = KEY
) -> Process:
    return edri_python(
        spawn,
        sender,
        REPOSITORY / "tests/tools/edri_app_check.py",
        *("--port", switch.ports[PORT_OF[sender]], "--receiver-port", switch.ports[PORT_OF[receiver]]),
        *("--receiver-python", program(f"edri-v{receiver}"), "--secret", key, "--timeout", 2 * PATIENCE),
        *args,
    )


def assert_passes(check: Process, releases: str) -> None:
    output, _ = check.communicate()
    print(output)
    assert check.returncode == 0 and output.startswith("PASS") and f"(edri {releases}," in output


def wait_for_traffic(switch: Switch, events: int) -> None:
    eventually(f"{events} deliveries", lambda: (switch.metric("messages_egress_total") or 0) >= events)
