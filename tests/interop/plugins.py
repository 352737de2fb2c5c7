"""A plugin on relayfabric-sdk that a test starts, stops and speaks through."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from harness import PATIENCE, Switch, eventually, program

PUPPET = Path(__file__).with_name("puppet.py")


class Plugin:
    """For the transport `{name: NAME, plugin: {}}`, which has no command, so the switch only listens."""

    def __init__(self, switch: Switch, name: str, capabilities: dict[str, Any]):
        self.switch = switch
        self.name = name
        self.capabilities = capabilities
        self.sends = switch.directory / f"{name}.sends"
        self.process: subprocess.Popen[bytes] | None = None

    def is_up(self) -> bool:
        return self.switch.metric(f'plugin_up{{plugin="{self.name}"}}') == 1

    def start(self) -> None:
        """Returns once it is connected. Like any plugin, it exits when the switch does."""
        socket = self.switch.directory / "data" / "plugins.d" / f"{self.name}.sock"
        eventually(
            "the plugin's socket", lambda: self.switch.logged("waiting for the plugin") and socket.exists()
        )
        with open(self.sends, "ab") as sends:
            self.process = subprocess.Popen(
                [program("relayfabric"), PUPPET, json.dumps(self.capabilities)],
                env={**os.environ, "RELAYFABRIC_SOCKET": str(socket), "RELAYFABRIC_PLUGIN_NAME": self.name},
                stdin=subprocess.PIPE,
                stdout=sends,
            )
        eventually("the plugin to connect", self.is_up)

    def kill(self) -> None:
        assert self.process
        self.process.kill()
        self.process.wait(PATIENCE)

    def stop(self) -> None:
        """Returns once the switch knows."""
        self.kill()
        eventually("the plugin to be missed", lambda: not self.is_up())

    def say(self, endpoint: str, body: str, sender: str = "ada", files: Any = (), **more: Any) -> None:
        """`files` are (name, MIME type, bytes), and `more` goes to the SDK's `inbound`."""
        assert self.process and self.process.stdin
        files = [(name, mime, data.hex()) for name, mime, data in files]
        said = {"endpoint": endpoint, "sender": sender, "body": body, "files": files, **more}
        self.process.stdin.write(json.dumps(said).encode() + b"\n")
        self.process.stdin.flush()

    def received(self) -> list[dict[str, Any]]:
        """The `send` frames of all its runs, with bytes as hex."""
        return [json.loads(line) for line in self.sends.read_text().split("\n")[:-1]]

    def bodies(self) -> list[str]:
        return [frame["body"] for frame in self.received()]
