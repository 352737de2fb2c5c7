"""Three switches in a ring, each in a network namespace of its own. Each dials the next, over TLS."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import eventually
from manifests import key_of, manifest, route, switch_secret
from networks import certificate

NAMES = ["ash", "birch", "cedar"]
RESET = 'iifname "cable0" tcp flags & rst == 0 reject with tcp reset'
DROP = 'iifname "cable0" drop'


class Node:
    def __init__(self, network, switch):
        self.network, self.switch = network, switch

    def metric(self, series):
        with self.network.entered():
            return self.switch.metric(series) or 0

    def turnout(self, *arguments):
        server = {"TURNOUT_SERVER": f"127.0.0.1:{self.switch.ports['link']}", "TURNOUT_KEY_FILE": "keys"}
        with self.network.entered():
            command = [os.environ["TURNOUT_BIN"], *arguments]
            return subprocess.check_output(command, cwd=self.switch.directory, env=server, text=True)

    def post(self, path, body):
        token = {"Authorization": f"Bearer {self.token}"}
        with self.network.entered():
            return self.switch.post(path, json.dumps(body).encode(), token)

    def publish(self, endpoint, numbers):
        self.post(f"batch/app:local/{endpoint}", {"messages": [{"body": str(n)} for n in numbers]})

    def take(self, endpoint):
        return [
            int(each["body"]) for each in self.post(f"receive/app:local/{endpoint}?max=10000", {})["messages"]
        ]

    def is_idle(self):
        return not self.metric('queue_depth{state="attempting"}') and not self.waiting_for_links()

    def waiting_for_links(self):
        return sum(
            self.metric(f'route_queue_depth{{route="{name}"}}') for name in ("out", "on", "back", "round")
        )


@pytest.fixture
def ring(network, serve, tmp_path):
    """Returns a function that starts it. `app:local/out` of a node leads two nodes on, `/back` one node
    back against the direction of dialling, and `/round` round and round."""

    def start(max_hops):
        networks = [network() for _ in NAMES]
        tls = [certificate(tmp_path, name) for name in NAMES]
        addresses = [networks[n].join(networks[(n + 1) % 3], n) for n in range(3)]
        nodes = []
        for n, name in enumerate(NAMES):
            following = (n + 1) % 3
            link = {"address": f"{addresses[n]}:8900", "serverName": NAMES[following], "secretName": "next"}
            authority = Path(tls[following]["TURNOUT_TLS_CERT"]).read_text()
            manifests = (
                manifest("Switch", "default", transports=[{"name": "next", "link": link}])
                + manifest("Secret", "next", keys=key_of(NAMES[following]).decode(), **{"ca.crt": authority})
                + switch_secret("peer", key_of(name), maxHops=max_hops)
                + switch_secret("local")
                + route("out", "app:local/out", "next:peer/first")
                + route("on", "app:peer/first", "next:peer/second")
                + route("arrived", "app:peer/second", "app:local/arrived")
                + route("back", "app:local/back", "app:peer/back")
                + route("returned", "next:peer/back", "app:local/returned")
                + route("round", "app:local/round app:peer/round", "next:peer/round")
            )
            with networks[n].entered():
                switch = serve(
                    manifests, env={**tls[n], "TURNOUT_HOST": "0.0.0.0", "TURNOUT_LINK_PORT": "8900"}
                )
            (switch.directory / "keys").write_bytes(key_of("local"))
            nodes.append(Node(networks[n], switch))
            nodes[-1].token = nodes[-1].turnout("token").strip()
        for node in nodes:
            await_link(node, up=True)
        return nodes

    return start


def await_link(node, up):
    eventually(f"a link to be {up}", lambda: node.metric('transport_up{transport="next"}') == up)


def test_a_partition_heals_with_nothing_lost_or_doubled(ring):
    ash, birch, cedar = nodes = ring(max_hops=4)

    def send(numbers):
        ash.publish("out", numbers)
        birch.publish("back", numbers)

    def partition(deaf, hearing, publish, numbers):
        """The messages cross and their answer does not, so they have to be sent again."""
        eventually("the ring to be idle", lambda: all(node.is_idle() for node in nodes))
        deaf.network.filter(DROP)
        before = hearing.metric("messages_ingress_total")
        deaf.publish(publish, numbers)
        eventually("messages to cross", lambda: hearing.metric("messages_ingress_total") > before)
        hearing.publish({"out": "back", "back": "out"}[publish], numbers)
        for node in (ash, birch):
            node.network.filter(RESET)
        await_link(ash, up=False)
        eventually("the far end to notice", lambda: not birch.metric('connections{interface="link"}'))
        send(range(numbers.stop, numbers.stop + 980))
        for node in (ash, birch):
            node.network.filter()
        await_link(ash, up=True)

    send(range(1000))
    partition(ash, birch, "out", range(1000, 1020))
    partition(birch, ash, "back", range(2000, 2020))
    eventually("the ring to be idle", lambda: all(node.is_idle() for node in nodes))
    assert cedar.metric('route_queued_total{route="arrived"}') == 3000
    assert ash.metric('route_queued_total{route="returned"}') == 3000
    for node, endpoint in [(cedar, "arrived"), (ash, "returned")]:
        taken = []
        while batch := node.take(endpoint):
            taken += batch
        assert taken == list(range(3000))
    assert ash.metric("duplicate_messages_total") and birch.metric("duplicate_messages_total")
    assert [node.metric("retries_total") for node in nodes] == [0, 0, 0]


@pytest.mark.parametrize(("max_hops", "crossings", "dead_letters"), [(2, 2, 1), (4, 3, 0)])
def test_a_message_routed_in_a_circle_stops(ring, max_hops, crossings, dead_letters):
    """At the hop ceiling, or else as a duplicate where it has been before."""
    nodes = ring(max_hops)
    nodes[0].publish("round", [1])

    def total(series):
        return sum(node.metric(series) for node in nodes)

    letters = 'queue_depth{state="dead_letter"}'
    eventually("the message to stop", lambda: total(letters) + total("duplicate_messages_total"))
    eventually("the ring to be idle", lambda: all(node.is_idle() for node in nodes))
    assert (total('route_queued_total{route="round"}') - 1, total(letters)) == (crossings, dead_letters)
    assert ("HOP_LIMIT" in nodes[2].turnout("dlq", "list", "--json", "--data-dir", "data")) == bool(
        dead_letters
    )
