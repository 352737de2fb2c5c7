"""Unmodified EDRI applications of both wire versions, through a real switch."""

import contextlib
import json
import os
import signal
from pathlib import Path

from edri_apps import WITH_KEY, assert_passes, edri_python, start_check, wait_for_traffic
from harness import DIRECT, PATIENCE, REPOSITORY, eventually, free_port


def test_applications_of_each_version_and_of_both_reach_each_other(serve, spawn):
    """Side by side, since each Connector idles for five seconds before it dials."""
    checks = [
        (start_check(spawn, serve(), 2, 2, "--receivers", 2, key=""), "2026.10.4"),
        (start_check(spawn, serve(env=WITH_KEY), 1, 1), "2026.9.8"),
        (start_check(spawn, serve(env=WITH_KEY), 1, 2), "2026.10.4+2026.9.8"),
        (start_check(spawn, serve(env=WITH_KEY), 2, 1), "2026.10.4+2026.9.8"),
    ]
    for check, releases in checks:
        assert_passes(check, releases)


def test_version_2_loses_nothing_when_the_switch_is_killed_in_mid_stream(serve, spawn):
    switch = serve(env=WITH_KEY)
    check = start_check(spawn, switch, 2, 2, "--count", 3000, "--interval", 0.001)
    wait_for_traffic(switch, 500)
    switch.crash_and_restart()
    assert_passes(check, "2026.10.4")
    assert switch.metric("messages_egress_total") > 500


def test_version_1_goes_on_sending_after_the_switch_drains_and_restarts(serve, spawn):
    """A switch that simply closed would leave this sender mute. Version 1 repeats events at each join."""
    switch = serve(env=WITH_KEY)
    check = start_check(spawn, switch, 1, 1, "--count", 5000, "--interval", 0.001)
    wait_for_traffic(switch, 500)
    assert switch.stop() == 0
    switch.start()
    verdict = check.communicate()[0].splitlines()[-1]
    assert verdict.startswith("PASS") or "missing=0 " in verdict and "corrupt=0" in verdict, verdict
    assert switch.metric("messages_ingress_total") > 500


def receiver_of(check):
    """The process group of the check's receiving application."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_child = f"PPid:\t{check.pid}\n" in (process / "status").read_text()
            if is_child and b"receiver1" in (process / "cmdline").read_bytes():
                return int(process.name)
    raise AssertionError("the check has no receiver")


def test_version_2_resends_what_a_frozen_receivers_mailbox_could_not_take(serve, spawn):
    small = "{apiVersion: turnout.dev/v1alpha1, kind: Switch, metadata: {name: default}, spec: %s}"
    switch = serve(small % "{edri: {mailboxMax: 50}}", env=WITH_KEY)
    check = start_check(spawn, switch, 2, 2, "--count", 600, "--interval", 0.005)
    wait_for_traffic(switch, 50)
    receiver = receiver_of(check)
    os.killpg(receiver, signal.SIGSTOP)
    try:
        eventually("events to be deferred", lambda: switch.metric("edri_deferred_total"))
    finally:
        os.killpg(receiver, signal.SIGCONT)
    assert_passes(check, "2026.10.4")
    assert switch.metric("edri_resends_total") >= 1


def test_the_example_carries_orders_from_one_switch_secret_to_another(serve, spawn):
    switch = serve(REPOSITORY / "examples/edri/switch.yaml")
    keys = {
        "shop": "example-shop-key-make-your-own-please",
        "warehouse": "example-warehouse-key-make-your-own",
    }
    port = {"EDRI_SWITCH_HOST": "127.0.0.1", "EDRI_SWITCH_PORT": str(switch.ports["edri"])}
    _, warehouse = (
        edri_python(
            spawn, 2, REPOSITORY / "examples/edri/app.py", role, env={**port, "EDRI_SWITCH_SECRET": key}
        )
        for role, key in keys.items()
    )
    eventually("an order", lambda: switch.metric('route_messages_total{route="shop-to-warehouse"}'))
    assert warehouse.stdout.readline().startswith("packing order ")


def shape(value):
    return {key: shape(inner) for key, inner in value.items()} if isinstance(value, dict) else type(value)


def test_status_has_the_shape_of_edris_own(serve, spawn):
    port, status_port = free_port(), free_port()
    places = {"EDRI_SWITCH_HOST": "127.0.0.1", "EDRI_SWITCH_STATUS_HOST": "127.0.0.1", **WITH_KEY}
    ports = {"EDRI_SWITCH_PORT": str(port), "EDRI_SWITCH_STATUS_PORT": str(status_port)}
    reference = edri_python(spawn, 2, "-m", "edri.switch.switch", env={**places, **ports})
    assert any("Ready for new connections" in line for line in reference.stdout)
    switch = serve(env=places)
    # The size of pickled demands differs from one process to the next, so the router says what it sent.
    dial = """
import pickle, time, uuid
from edri.router.connector import socket

def dumps(demands):
    payload = pickle.dumps(demands)
    print("sent", len(payload), flush=True)
    return payload

socket.dumps = dumps
link, own = socket.Socket(), uuid.UUID(int=1)
link.reconnect(own)
link.send_demands(own, set(), set())
time.sleep(120)
"""

    def status_with_a_router(port, url):
        router = edri_python(spawn, 2, "-c", dial, env={**places, "EDRI_SWITCH_PORT": str(port)})
        sent = next(int(line.split()[1]) for line in router.stdout if line.startswith("sent "))

        def ready():
            status = json.load(DIRECT.open(url, timeout=PATIENCE))
            return any(router["has_demands"] for router in status["connections"]) and status

        status = eventually("a router's demands", ready)
        assert status["connections"][0]["demands_bytes"] == sent
        return status

    theirs = status_with_a_router(port, f"http://127.0.0.1:{status_port}/status")
    ours = status_with_a_router(switch.ports["edri"], switch.url("status", "/status"))
    assert shape(ours) == shape(theirs)
    assert shape(ours["connections"][0]) == shape(theirs["connections"][0])
