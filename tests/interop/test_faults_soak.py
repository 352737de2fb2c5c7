"""Mixed traffic at a steady, low rate leaves memory, descriptors and disk flat.

TURNOUT_SOAK_SECONDS=1200 makes it a 20-minute run.
"""

import itertools
import os
import random
import time

import pytest
from manifests import key_of, manifest, route, switch_secret
from peers import KIB, MIB, Http, Link, Refused, Router

SECONDS = float(os.environ.get("TURNOUT_SOAK_SECONDS", 6))
ROUNDS_A_SECOND = 10
# Enough to fill the log and the caches, which are bounded but start empty.
WARM_UP_ROUNDS = 400
KEY = key_of("soak")
SLACK = {"memory": 6 * MIB, "descriptors": 2, "disk": 4 * MIB}
# A sample may count connections whose end the switch has yet to see. A leak raises the least count too.
LEVEL = {"memory": max, "descriptors": min, "disk": max}


def manifests(edition):
    return (
        manifest("Switch", "default", dedupTtl="10s", deadLetterTtl="10s")
        + switch_secret("soak")
        + route("stream", "app:soak/stream", "app:soak/sink")
        + route("jobs", "app:soak/jobs", "app:soak/worker", retry={"maxAttempts": 2, "backoff": ["100ms"]})
        + route("absent", "app:soak/jobs", "app:soak/absent", ttl="1s")
        + route(f"edition-{edition}", "app:soak/idle", f"app:soak/idle-{edition}")
    )


class Traffic:
    def __init__(self, switch):
        self.switch, self.random, self.rounds = switch, random.Random(0), itertools.count()
        self.peers, self.messages = [], 0

    def reconnect(self):
        for peer in self.peers:
            peer.close()
        self.peers = [
            Http(self.switch, KEY),
            Link(self.switch, KEY),
            Link(self.switch, KEY),
            Router(self.switch, 2, KEY, id=b"2" * 16),
            Router(self.switch, 1, KEY, id=b"1" * 16),
        ]
        self.peers[2].subscribe("app:soak/sink")

    def look_around(self):
        self.switch.status_page("/metrics")
        admin = Http(self.switch, interface="admin")
        for path in ["status", "destinations", "dead-letters", "queue?state=pending"]:
            admin.ask("GET", path)
        admin.close()
        with pytest.raises(Refused):
            Link(self.switch, key_of("stranger"))

    def round(self):
        count = next(self.rounds)
        if count % 20 == 0:
            self.reconnect()
            self.look_around()
        if count % 100 == 50:
            self.switch.write_manifests(manifests(count))
        http, sender, receiver, newer, older = self.peers

        sizes = self.random.choices([16, 128, KIB, 16 * KIB], [10, 10, 10, 1], k=100)
        bodies = [self.random.randbytes(size) for size in sizes + [MIB] * (count % 50 == 0)]
        sender.publish("app:soak/stream", *bodies)
        missing = set(bodies)
        while missing:
            missing.difference_update(receiver.take(1))

        http.publish("app:soak/jobs", b"job %d" % count, Idempotency_Key=str(count))
        verb, more = self.random.choice([("ack", {}), ("nack", {}), ("nack", {"permanent": True})])
        http.settle(verb, http.receive("app:soak/worker"), **more)

        event = self.random.randbytes(KIB)
        newer.say(older.id, event)
        while older.hear() != event:
            pass
        self.messages += len(bodies) + 2

    def usage(self):
        return {
            "memory": self.switch.memory(),
            "descriptors": self.switch.descriptors(),
            "disk": sum(file.stat().st_size for file in self.switch.data.iterdir()),
        }


def test_memory_descriptors_and_disk_stay_flat(serve):
    traffic = Traffic(serve(manifests(0)))
    for _ in range(WARM_UP_ROUNDS):
        traffic.round()
    samples, started = [], time.monotonic()
    for count in range(int(SECONDS * ROUNDS_A_SECOND)):
        traffic.round()
        samples.append(traffic.usage())
        time.sleep(max(0, started + (count + 1) / ROUNDS_A_SECOND - time.monotonic()))

    quarters = list(itertools.batched(samples, -(-len(samples) // 4), strict=False))
    levels = {
        what: [LEVEL[what](sample[what] for sample in quarter) for quarter in quarters] for what in SLACK
    }
    print(f"{traffic.messages} messages in {time.monotonic() - started:.0f} s; by quarter: {levels}")
    for what, (first, *_, last) in levels.items():
        assert last <= first + SLACK[what], what
    assert traffic.switch.metric("store_failures_total") == 0
