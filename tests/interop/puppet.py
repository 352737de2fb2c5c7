"""A plugin on RelayFabric's SDK that `plugins.Plugin` works, by lines of JSON.

A line on standard input is a message from its network. A send is written to standard output, then confirmed.
"""

import io
import json
import os
import sys
import threading
from typing import Any

from relayfabric_sdk import ipc, run_plugin
from relayfabric_sdk.bridge import FrameWriter


class Puppet(FrameWriter):
    def start(self) -> None:
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self) -> None:
        # Unbuffered, since Python cannot exit while a thread holds the lock of sys.stdin.
        for line in io.FileIO(sys.stdin.fileno()):
            said = json.loads(line)
            files = [
                ipc.attachment(name, mime, bytes.fromhex(data)) for name, mime, data in said.pop("files")
            ]
            self._send_frame(ipc.inbound(**said, attachments=files))
            self._send_frame(ipc.gauges({"Last Body": len(said["body"])}))

    def handle_send(self, frame: dict[str, Any]) -> None:
        print(json.dumps(frame, default=bytes.hex), flush=True)
        self._send_frame(ipc.delivery_result(frame["corr"], True))


capabilities = ipc.capabilities(**json.loads(sys.argv[1]))
run_plugin(os.environ["RELAYFABRIC_PLUGIN_NAME"], "1.0.0", lambda _, socket: Puppet(socket), capabilities)
