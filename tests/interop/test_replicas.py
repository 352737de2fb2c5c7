"""Three replicas on three NATS servers, with faults; and what only a replicated switch does."""

import itertools
import signal
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import pytest
from actions import command, consume, letters, publish, ready, receive, reconfigure, report, settle, turnout
from edri_apps import WITH_KEY, assert_passes, start_check, wait_for_traffic
from harness import DIRECT, REPOSITORY, eventually, free_port
from manifests import manifest, on_jetstream, route
from nats import Cluster, Proxy, nats_server
from networks import certificate
from peers import Http, Refused

DESTINATIONS = ["app:out", "app:audit"]


def switch_on(urls, stream, replicas=3, **more):
    return manifest("Switch", "default", **on_jetstream(urls, stream, replicas, **more))


class Load:
    """Publishers that move on to the next replica when one fails them, and receivers at every replica."""

    MOST_MESSAGES = 100_000

    def __init__(self, switches):
        self.switches, self.numbers, self.stopping = switches, itertools.count(), threading.Event()
        self.acknowledged, self.received = {}, {destination: {} for destination in DESTINATIONS}
        self.receivers = []
        for switch, destination in itertools.product(switches, DESTINATIONS):
            receiver = subprocess.Popen(command(switch, "recv", destination), stdout=subprocess.PIPE)
            self.receivers.append(receiver)
            threading.Thread(
                target=self.read, args=(receiver, self.received[destination]), daemon=True
            ).start()
        self.publishers = [threading.Thread(target=self.publish, args=(first,)) for first in range(3)]
        for publisher in self.publishers:
            publisher.start()

    def read(self, receiver, received):
        for line in receiver.stdout:
            received.setdefault(int(line), time.monotonic())

    def publish(self, at):
        number = next(self.numbers)
        while number < self.MOST_MESSAGES and not self.stopping.wait(0.01):
            url = self.switches[at % len(self.switches)].url("http", "/v1/publish/app:in")
            request = urllib.request.Request(url, str(number).encode(), {"Idempotency-Key": str(number)})
            try:
                DIRECT.open(request, timeout=1).close()
            except OSError:
                at += 1
            else:
                self.acknowledged[number], number = time.monotonic(), next(self.numbers)

    def flows(self):
        """Waits until some more are acknowledged, and those and all before them have arrived everywhere."""
        count = len(self.acknowledged)
        eventually("acknowledgements", lambda: len(self.acknowledged) >= count + 50)
        due = set(self.acknowledged)
        eventually("deliveries", lambda: all(due <= set(received) for received in self.received.values()))

    def rides_out(self, fault, inject):
        self.flows()
        began = time.monotonic()
        inject()
        self.flows()
        times = [began, *sorted(at for at in list(self.acknowledged.values()) if at > began)]
        pause = max(later - earlier for earlier, later in itertools.pairwise(times))
        whole = time.monotonic() - began
        print(f"{fault}: no acknowledgement for {pause:.1f} s, all delivered after {whole:.1f} s")

    def stop_publishing(self):
        self.stopping.set()
        for publisher in self.publishers:
            publisher.join()

    def stop(self):
        self.stop_publishing()
        for receiver in self.receivers:
            receiver.kill()
            receiver.wait()


@pytest.fixture
def doomed(tmp_path):
    """A cluster to harm, and for each of three replicas a proxy to each of its servers."""
    cluster = Cluster(tmp_path, proxied=True)
    proxies = [[Proxy(server.port) for server in cluster.servers] for _ in range(3)]
    yield cluster, proxies
    cluster.close()
    for proxy in itertools.chain(*proxies):
        proxy.close()


def test_no_acknowledged_message_is_lost_to_any_fault(doomed, serve, request):
    cluster, proxies = doomed
    urls = [[f"nats://127.0.0.1:{proxy.port}" for proxy in own] for own in proxies]
    switches = [ready(serve(switch_on(own, "queue") + route(to=" ".join(DESTINATIONS)))) for own in urls]
    load = Load(switches)
    request.addfinalizer(load.stop)

    load.rides_out("a replica killed", lambda: switches[0].stop(signal.SIGKILL))
    switches[0].start()

    def cut_off_a_replica():
        for proxy in proxies[1]:
            proxy.is_cut = lambda _: True

    load.rides_out("a replica cut off", cut_off_a_replica)
    assert publish(switches[1], "0", key="0")["code"] == "UNAVAILABLE"
    for proxy in proxies[1]:
        proxy.mend()
    ready(switches[1])

    leader = cluster.leader("queue")
    load.rides_out("the JetStream leader killed", leader.kill)
    leader.start(cluster.servers)

    leader = cluster.leader("queue")
    load.rides_out("the JetStream leader cut off", lambda: cluster.cut_off(leader))
    cluster.mend()

    majority = cluster.servers[1:]
    for server in majority:
        server.kill()
    assert publish(switches[2], "0", key="0")["code"] == "UNAVAILABLE"
    eventually("the store to be down", lambda: switches[2].metric("store_up") == 0)
    for server in majority:
        server.start(cluster.servers)
    load.flows()

    # A publish whose answer was lost may have been stored, but then for both destinations.
    load.stop_publishing()
    eventually("an empty queue", lambda: ready(switches[2]).metric('route_queue_depth{route="main"}') == 0)
    out, audit = load.received.values()
    eventually("the last lines", lambda: set(load.acknowledged) <= set(out) == set(audit))
    assert letters(switches[2]) == []
    print(f"{len(load.acknowledged)} acknowledged, none lost")


def test_the_stream_stays_short_and_a_straggler_is_carried_along(nats, stream, serve):
    routes = route() + route("bench", "app:bench-in", "app:bench-out")
    a, b = (ready(serve(switch_on(nats.urls, stream) + routes)) for _ in range(2))
    publish(a, "straggler", key="s")
    turnout(b, "bench", "--count", "100", "--size", str(1 << 20), "--window", "8")

    def is_short():
        state = nats.api(f"STREAM.INFO.{stream}")["state"]
        return state["first_seq"] > 50 and state["bytes"] < 60 << 20

    eventually("the stream to be cut", is_short)
    newcomer = ready(serve(switch_on(nats.urls, stream) + routes))
    assert publish(newcomer, "straggler", key="s")["duplicate"]
    assert consume(newcomer) == ["straggler"]
    assert [switch.metric("store_failures_total") for switch in (a, b)] == [0, 0]


def test_the_stream_is_cut_even_if_all_its_entries_are_refusals(nats, stream, serve):
    """They bring no bodies. Each quotes its source, so these come to 40 MB."""
    api = Http(ready(serve(switch_on(nats.urls, stream, 1) + route())))
    for _ in range(40):
        with pytest.raises(Refused, match="NO_ROUTE"):
            api.ask("POST", "batch/app:" + "x" * 1000, {"messages": [{}] * 1000})
    eventually("a cut", lambda: nats.api(f"STREAM.INFO.{stream}")["state"]["bytes"] < 30 << 20)


def test_a_change_of_store_waits_until_it_strands_nothing(nats, stream, serve):
    replicated = switch_on(nats.urls, stream, 1) + route()
    switch = serve(route())

    def problem():
        return "".join(report(switch, "status")["problems"])

    publish(switch, "on the volume")
    reconfigure(switch, replicated)
    eventually(
        "the refusal to move",
        lambda: "the data directory stays in use while it holds 1 deliveries" in problem(),
    )
    switch.crash_and_restart()
    assert consume(switch) == ["on the volume"]
    eventually("the move", lambda: switch.logged("the queue is in JetStream"))
    publish(switch, "in the stream")
    backup = subprocess.run(command(switch, "backup", str(switch.directory / "b")), capture_output=True)
    assert b"the queue is in JetStream" in backup.stderr

    reconfigure(switch, route())
    eventually(
        "the refusal to move",
        lambda: f"the stream {stream} stays in use while it holds 1 deliveries" in problem(),
    )
    switch.crash_and_restart()
    assert publish(switch, "nowhere")["code"] == "UNAVAILABLE"
    eventually("the cause", lambda: f"the queue is in the stream {stream}" in switch.log())
    reconfigure(switch, replicated)
    settle(switch, "nack", receive(ready(switch)), permanent=True)
    reconfigure(switch, route())
    eventually("the refusal to move", lambda: "1 dead letters" in problem())
    report(switch, "dlq", "purge", "--yes")
    eventually("the move back", lambda: switch.logged("the queue is in the data directory"))
    assert (publish(switch, "home")["deliveries"], consume(switch)) == (1, ["home"])
    eventually("the problem to go", lambda: not problem())


def test_edri_applications_on_different_replicas_reach_each_other(nats, stream, serve, spawn):
    a, b = (ready(serve(switch_on(nats.urls, stream), env=WITH_KEY)) for _ in range(2))
    check = start_check(
        spawn, a, 2, 2, "--count", 1500, "--interval", 0.001, "--receiver-port", b.ports["edri"]
    )
    wait_for_traffic(b, 300)
    b.crash_and_restart()
    assert_passes(check, "2026.10.4")
    assert a.metric("messages_ingress_total") >= 1500


def test_credentials_and_tls_come_from_the_secret(serve, spawn, tmp_path):
    port, (chain, key) = free_port(), certificate(tmp_path, "nats", "IP:127.0.0.1").values()
    options = f"-js -a 127.0.0.1 -p {port} --user turnout --pass right --tls".split()
    spawn(
        nats_server(), *options, "-sd", tmp_path, "-l", tmp_path / "log", "--tlscert", chain, "--tlskey", key
    )

    def manifests(password):
        entries = {"username": "turnout", "password": password, "ca.crt": Path(chain).read_text()}
        store = switch_on([f"tls://127.0.0.1:{port}"], "queue", replication=1, secretName="nats")
        return store + route() + manifest("Secret", "nats", **entries)

    switch = serve(manifests("wrong"))
    eventually("the refusal", lambda: "authorization violation" in switch.log())
    assert publish(switch, "early")["code"] == "UNAVAILABLE"
    reconfigure(switch, manifests("right"))
    publish(ready(switch), "private")
    assert consume(switch) == ["private"]


def test_the_example_runs(nats, serve, request):
    text = (REPOSITORY / "examples/replicas/switch.yaml").read_text()
    for port, server in zip(itertools.count(4222), nats.servers):
        text = text.replace(f':{port}"', f':{server.port}"')
    request.addfinalizer(lambda: nats.servers[0].request("$JS.API.STREAM.DELETE.turnout_default"))
    a, b = ready(serve(text)), ready(serve(text))
    turnout(a, "send", "app:shop", "an order")
    assert turnout(b, "recv", "app:billing", "--count", "1") == b"an order\n"
    eventually("each to count the other", lambda: a.metric("replicas") == b.metric("replicas") == 2)


def test_a_stream_that_was_made_again_is_the_store_in_use_from_then_on(nats, stream, serve):
    switch = ready(serve(switch_on(nats.urls, stream, 1) + route()))
    nats.api(f"STREAM.DELETE.{stream}")
    eventually("the loss to be noticed", lambda: switch.metric("store_damage_total"))
    eventually("a publish", lambda: "id" in publish(switch, "afterwards", key="once"))

    # By other URLs, only its id shows that it is the stream with the backlog.
    assert switch.stop() == 0
    switch.write_manifests(switch_on(nats.urls[::-1], stream, 1) + route())
    switch.start()
    assert consume(ready(switch)) == ["afterwards"]
    assert switch.metric("store_damage_total") == 0


def test_lowering_the_size_deletes_nothing(nats, stream, serve):
    def sized(size):
        return manifest("Switch", "default", **on_jetstream(nats.urls, stream, 1, size=size)) + route()

    switch = ready(serve(sized("2Gi")))
    publish(switch, "kept")
    reconfigure(switch, sized("1Gi"))
    switch.crash_and_restart()
    assert consume(ready(switch)) == ["kept"]
    assert nats.api(f"STREAM.INFO.{stream}")["config"]["max_bytes"] == 2 << 30
