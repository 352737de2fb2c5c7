"""A RelayFabric plugin whose network is a folder.

Each file that appears in ENDPOINT/in becomes a message from that endpoint. Each message to an endpoint
becomes a file in ENDPOINT/out. Files whose names start with a dot are left alone, so write under such a
name and then rename.
"""

import os
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO

from relayfabric_sdk import ipc, run_plugin
from relayfabric_sdk.bridge import FrameWriter


class Folder(FrameWriter):
    def __init__(self, config: dict[str, Any], socket: BinaryIO) -> None:
        super().__init__(socket)
        self.folders = {name: Path(config["directory"], name) for name in config["endpoints"]}
        self.stopping = threading.Event()
        self.watcher = threading.Thread(target=self.watch, daemon=True)

    def start(self) -> None:
        for folder in self.folders.values():
            (folder / "in").mkdir(parents=True, exist_ok=True)
            (folder / "out").mkdir(exist_ok=True)
        self.watcher.start()

    def stop(self) -> None:
        self.stopping.set()
        self.watcher.join()

    def watch(self) -> None:
        while not self.stopping.wait(0.2):
            for endpoint, folder in self.folders.items():
                for file in sorted(filter(Path.is_file, folder.glob("in/[!.]*"))):
                    body = file.read_bytes().decode(errors="replace")
                    self._send_frame(ipc.inbound(endpoint, file.stem, body))
                    file.unlink()

    def handle_send(self, frame: dict[str, Any]) -> None:
        folder = self.folders.get(frame["endpoint"])
        if folder is None:
            self._send_frame(ipc.delivery_result(frame["corr"], False, "unknown endpoint"))
            return
        partial = folder / "out" / ".partial"
        partial.write_bytes(frame["body"].encode())
        partial.rename(partial.with_name(f"{time.time_ns()}.txt"))
        self._send_frame(ipc.delivery_result(frame["corr"], True))


if __name__ == "__main__":
    run_plugin(os.environ["RELAYFABRIC_PLUGIN_NAME"], "1.0.0", Folder, ipc.capabilities())
