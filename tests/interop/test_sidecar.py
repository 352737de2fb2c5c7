"""Unmodified EDRI applications through sidecars, and what a sidecar costs while it is idle."""

import hashlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from edri_apps import PORT_OF, wait_for_traffic
from harness import PATIENCE, REPOSITORY, eventually, program
from manifests import key_of, route, switch_secret
from networks import certificate

MANIFESTS = switch_secret("shop") + route("orders", "app:shop", "app:shop/orders")
EVENTS, SIZE = 3000, 256


@pytest.fixture
def secured(serve, tmp_path_factory):
    """Starts a switch with TLS, and this many sidecars that are connected to it."""

    def start(count):
        tls = certificate(tmp_path_factory.mktemp("tls"), "localhost")
        switch = serve(MANIFESTS, env=tls)
        keys = switch.directory / "keys"
        keys.write_bytes(key_of("shop"))
        flags = ["--server", f"localhost:{switch.ports['link']}", "--ca-file", tls["TURNOUT_TLS_CERT"]]
        sidecars = [serve(command="sidecar", args=[*flags, "--key-file", str(keys)]) for _ in range(count)]
        eventually(
            "the sidecars to connect", lambda: all(each.metric("sidecar_connected") for each in sidecars)
        )
        return switch, *sidecars

    return start


def bodies_in(capture):
    """How many of the check's events show in it."""
    packets = capture.read_bytes()
    return sum(hashlib.shake_128(str(n).encode()).digest(32) in packets for n in range(0, EVENTS, 10))


def restart_twice_in_mid_stream(switch):
    for how in (signal.SIGKILL, signal.SIGTERM):
        wait_for_traffic(switch, 100)
        switch.stop(how)
        switch.start()


def test_applications_of_both_versions_outlive_restarts_and_nothing_crosses_in_clear(
    network, secured, spawn, tmp_path
):
    """Side by side, since each Connector idles for five seconds before it dials."""
    with network().entered():
        fabrics = {version: secured(2) for version in (1, 2)}
        ports = {
            "upstream": [switch.ports["link"] for switch, *_ in fabrics.values()],
            "local": [sender.ports[PORT_OF[version]] for version, (_, sender, _) in fabrics.items()],
        }
        captures = []
        for name, (one, other) in ports.items():
            command = ["tcpdump", "-i", "lo", "-B", "32768", "-Z", "root", "-w", tmp_path / name]
            captures.append(spawn(*command, f"port {one} or port {other}"))
            assert any("listening on" in line for line in captures[-1].stdout)
        checks = [
            spawn(
                *(program(f"edri-v{version}"), REPOSITORY / "tests/tools/edri_app_check.py", "--secret", ""),
                *(
                    "--port",
                    sender.ports[PORT_OF[version]],
                    "--receiver-port",
                    receiver.ports[PORT_OF[version]],
                ),
                *("--count", EVENTS, "--size", SIZE, "--interval", 0.002, "--timeout", 2 * PATIENCE),
            )
            for version, (_, sender, receiver) in fabrics.items()
        ]
        # Each at its own pace: one's applications may be done before the other's have begun.
        with ThreadPoolExecutor() as pool:
            list(pool.map(restart_twice_in_mid_stream, [switch for switch, *_ in fabrics.values()]))
        for check, (switch, *sidecars) in zip(checks, fabrics.values(), strict=True):
            output = check.communicate()[0]
            assert check.returncode == 0 and output.startswith("PASS"), output
            assert switch.metric("messages_egress_total") > 0, "it was over before the last restart"
            assert [len(sidecar.logged("router connected")) for sidecar in sidecars] == [1, 1]
    for capture in captures:
        capture.terminate()
        capture.wait()
    assert (tmp_path / "upstream").stat().st_size > 2 * EVENTS * SIZE
    assert bodies_in(tmp_path / "upstream") == 0 < bodies_in(tmp_path / "local")


def test_an_idle_sidecar_has_under_5_mib_of_its_own(secured):
    _, sidecar = secured(1)
    sidecar.post("publish/app:shop", b"an order")
    assert sidecar.post("receive/app:shop/orders")["messages"]
    assert sidecar.memory("RssAnon") < 5 << 20
