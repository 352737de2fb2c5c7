"""A plugin on RelayFabric's SDK whose network sends every message straight back."""

from typing import Any

from relayfabric_sdk import ipc, run_plugin
from relayfabric_sdk.bridge import FrameWriter


class Echo(FrameWriter):
    def handle_send(self, frame: dict[str, Any]) -> None:
        self._send_frame(ipc.delivery_result(frame["corr"], True))
        self._send_frame(ipc.inbound("back", "echo", frame["body"]))


run_plugin("echo", "1.0.0", lambda _, socket: Echo(socket), ipc.capabilities())
