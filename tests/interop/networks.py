"""Network namespaces of a test's own, and certificates for the switches in them. Needs root."""

import contextlib
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path


class Network:
    """A namespace with loopback, and no way out but those that `join` makes."""

    def __init__(self) -> None:
        self.name = f"turnout-{uuid.uuid4().hex[:12]}"
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        self.run("ip", "link", "set", "lo", "up")

    def run(self, *command: str, stdin: str = "") -> None:
        subprocess.run(["ip", "netns", "exec", self.name, *command], input=stdin, text=True, check=True)

    def delete(self) -> None:
        subprocess.run(["ip", "netns", "delete", self.name], check=True)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """The sockets and processes that this thread makes meanwhile are inside."""
        if sys.version_info < (3, 12):
            raise RuntimeError("os.setns needs Python 3.12")
        with open("/proc/thread-self/ns/net") as outside, open(f"/run/netns/{self.name}") as inside:
            os.setns(inside, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(outside, os.CLONE_NEWNET)

    def join(self, other: "Network", number: int) -> str:
        """Lays a cable, called `cableNUMBER` at both ends. Returns the other's address on it."""
        cable = f"cable{number}"
        self.run("ip", "link", "add", cable, "type", "veth", "peer", "name", cable, "netns", other.name)
        for end, network in enumerate([self, other], start=1):
            network.run("ip", "address", "add", f"10.0.{number}.{end}/24", "dev", cable)
            network.run("ip", "link", "set", cable, "up")
        return f"10.0.{number}.2"

    def filter(self, rule: str = "") -> None:
        """Replaces the nftables rule for incoming packets."""
        chain = f"chain input {{ type filter hook input priority 0; {rule}\n}}"
        self.run("nft", "-f", "-", stdin=f"flush ruleset\ntable inet test {{\n{chain}\n}}\n")


def certificate(directory: Path, name: str, valid_for: str = "") -> dict[str, str]:
    """Makes a self-signed one, and returns the variables that give it to a switch."""
    chain, key = directory / f"{name}.crt", directory / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=" + (valid_for or f"DNS:{name}")]
    command += ["-addext", "basicConstraints=CA:FALSE", "-out", str(chain), "-keyout", str(key)]
    subprocess.run(command, check=True, capture_output=True)
    return {"TURNOUT_TLS_CERT": str(chain), "TURNOUT_TLS_KEY": str(key)}
