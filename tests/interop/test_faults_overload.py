"""Under overload, memory stays within the budget in docs/limits.md, and healthy peers keep flowing."""

import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from actions import ready
from harness import eventually
from manifests import manifest, on_jetstream, route
from peers import KIB, LINK_GREETING, MIB, OUTCOMES, Http, Link, Router, dial

BUDGET = 768 * MIB
# With no message near the largest.
USUAL_BUDGET = 320 * MIB
LARGEST = 64 * MIB
CUT = 'evictions_total{what="stalled_receivers"}'


def fan_out(count):
    destinations = [f"app:out/{number}" for number in range(count)]
    return route("probe", "app:probe", "app:probed") + manifest(
        "Route", "fan", sources=["app:in"], destinations=destinations
    )


class Healthy:
    """A well-behaved peer on each interface."""

    def __init__(self, switch):
        self.http, self.link = Http(switch), Link(switch)
        self.newer, self.older = Router(switch, 2), Router(switch, 1)
        self.link.subscribe("app:probed")

    def flows(self):
        self.http.publish("app:probe", b"probe")
        assert self.link.take(1) == [b"probe"]
        self.newer.say(self.older.id, b"probe")
        assert self.older.hear() == b"probe"

    def flows_during(self, jobs):
        with ThreadPoolExecutor(len(jobs)) as pool:
            running = [pool.submit(job) for job in jobs]
            while not all(job.done() for job in running):
                self.flows()
                time.sleep(0.05)
        for job in running:
            job.result()


def stalled(switch, kind, address):
    """A receiver that never reads."""
    if kind == "link":
        peer = Link(switch)
        peer.subscribe(address)
    elif kind == "http":
        peer = Http(switch)
        peer.request("POST", f"/v1/receive/{address}?max=10000&wait=1m&lease=1s")
    else:
        peer = Router(switch, kind)
    return peer


def assert_peak_within(switch, budget):
    peak = switch.memory("VmHWM")
    print(f"peak memory: {peak // MIB} MiB")
    assert peak < budget


def await_nothing_held(switch):
    for gauge in ["egress_buffer_bytes", "ingress_buffer_bytes"]:
        eventually(f"{gauge} to be 0", lambda gauge=gauge: switch.metric(gauge) == 0)


def test_a_gibibyte_for_a_receiver_that_stopped_reading_stays_on_disk(serve):
    switch = serve(fan_out(1))
    receiver, sender, body = stalled(switch, "link", "app:out/0"), Link(switch), os.urandom(256 * KIB)
    Healthy(switch).flows_during([lambda: [sender.publish("app:in", *[body] * 16) for _ in range(256)]])
    assert switch.metric('route_queue_depth{route="fan"}') == 4096
    assert_peak_within(switch, USUAL_BUDGET)
    receiver.close()


def test_many_stalled_receivers_share_one_budget(serve):
    switch = serve(fan_out(100))
    healthy, sender = Healthy(switch), Link(switch)
    for _ in range(24):
        sender.publish("app:in", *[os.urandom(16 * KIB)] * 64)
    receivers = [stalled(switch, ["link", "http"][n % 4 == 0], f"app:out/{n}") for n in range(100)]
    healthy.flows_during([lambda: time.sleep(2)])
    assert_peak_within(switch, USUAL_BUDGET)
    for receiver in receivers:
        receiver.close()
    await_nothing_held(switch)


def test_the_largest_messages_from_many_senders_to_many_stalled_receivers(serve):
    switch = serve(fan_out(8))
    healthy = Healthy(switch)
    receivers = [stalled(switch, kind, f"app:out/{n}") for n, kind in enumerate(["link", "http"] * 4)]
    routers = [stalled(switch, version, None) for version in [1, 2, 1, 2]]
    # Zeros are text, and six times as long in JSON.
    body = bytes(LARGEST)
    senders = [
        *[lambda: Link(switch).publish("app:in", body)] * 3,
        *[lambda: Http(switch).publish("app:in", body)] * 3,
        *[lambda to=router.id: Router(switch, 2).say(to, body[16:]) for router in routers],
    ]
    healthy.flows_during(senders)
    for peer in receivers + routers:
        peer.close()
    reader = Link(switch)
    reader.subscribe("app:out/0")
    assert reader.take(6) == [body] * 6
    assert_peak_within(switch, BUDGET)
    await_nothing_held(switch)


def test_on_every_interface_stalled_receivers_are_cut_to_let_a_large_message_through(serve):
    body, cases = b"\1" * MIB + b"x" * (49 * MIB), []
    for kind in ["link", "http", 1, 2]:
        switch = serve(fan_out(2))
        receivers = [stalled(switch, kind, f"app:out/{number}") for number in range(2)]
        if kind in ["link", "http"]:
            Link(switch).publish("app:in", body)
        else:
            for router in receivers:
                Router(switch, 2).say(router.id, body)
        eventually("both to stall", lambda switch=switch: switch.metric("egress_buffer_bytes") >= 100 * MIB)
        Link(switch).publish("app:probe", body[: 3 * MIB])
        cases.append((switch, receivers))
    for switch, _receivers in cases:
        assert Http(switch).take("app:probed") == [body[: 3 * MIB].decode()]
        eventually("the cut to be counted", lambda switch=switch: switch.metric(CUT))


def test_a_replica_has_the_same_budget(nats, stream, serve):
    store = on_jetstream(nats.urls, stream)
    switch = ready(serve(fan_out(40) + manifest("Switch", "default", **store)))
    healthy, body = Healthy(switch), os.urandom(24 * MIB)
    receivers = [stalled(switch, "link", f"app:out/{number}") for number in range(1, 40)]
    Link(switch).publish("app:in", body)
    healthy.flows_during([lambda: time.sleep(2)])
    for receiver in receivers:
        receiver.close()
    healthy.link.subscribe("app:out/0", 1)
    assert healthy.link.take(1) == [body]
    assert_peak_within(switch, BUDGET)


def test_tiny_messages_count_as_what_they_take_once_decoded(serve):
    switch = serve(fan_out(1))
    healthy, senders = Healthy(switch), [Link(switch) for _ in range(100)]
    frames = [b"".join(sender.batch("app:in", [b""] * 4096) for _ in range(6)) for sender in senders]
    for sender, frame in zip(senders, frames, strict=True):
        sender.socket.sendall(frame)
    healthy.flows_during([lambda: [sender.expect(OUTCOMES) for sender in senders * 6]])
    assert_peak_within(switch, USUAL_BUDGET)


def test_hundreds_of_stalled_handshakes_hold_up_nobody(serve):
    switch = serve(fan_out(1))
    before, connections = switch.descriptors(), []
    starts = {"link": LINK_GREETING + b"\3", "edri": b"\2", "edri-other": b"", "http": b"POST /v1/"}
    for interface, start in list(starts.items()) * 200:
        connections.append(dial(switch, interface))
        connections[-1].sendall(start)
    eventually("all to be accepted", lambda: switch.descriptors() >= before + len(connections))
    Healthy(switch).flows()
    assert_peak_within(switch, 128 * MIB)
    for connection in connections:
        connection.close()
    eventually("the descriptors to be freed", lambda: switch.descriptors() <= before)


@pytest.mark.parametrize("interface", ["http", "link", "edri"])
def test_out_of_descriptors_it_serves_those_it_has_and_then_recovers(serve, interface):
    switch = serve(fan_out(1))
    healthy, limit = Healthy(switch), switch.descriptors() + 20
    resource.prlimit(switch.pid, resource.RLIMIT_NOFILE, (limit, limit))
    connections = [dial(switch, interface) for _ in range(30)]
    eventually("the descriptors to run out", lambda: switch.descriptors() >= limit)
    # Enough for a checkpoint.
    for _ in range(20):
        healthy.http.publish("app:in", bytes(MIB))
        healthy.flows()
    for connection in connections:
        connection.close()
    Link(switch).publish("app:in", b"again")
    Http(switch).publish("app:in", b"again")
    Router(switch, 2).say(healthy.older.id, b"again")
    assert switch.metric("store_failures_total") == 0
