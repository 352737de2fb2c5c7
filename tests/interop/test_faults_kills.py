"""`kill -9` at random moments, with publishers and receivers at work on every acknowledging interface.

TURNOUT_KILLS sets how many, and TURNOUT_SEED the moments.
"""

import contextlib
import http.client
import itertools
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from manifests import manifest
from peers import Http, Link, Router

KILLS, SEED = int(os.environ.get("TURNOUT_KILLS", 12)), int(os.environ.get("TURNOUT_SEED", 0))
MAILBOX = b"m" * 16


def body(number):
    return b"%d;" % number * (1 + number * 7919 % 100)


def number_of(received):
    number = int(received.partition(b";")[0])
    assert received == body(number)
    return number


class Ledger:
    def __init__(self, switch):
        self.switch, self.numbers = switch, itertools.count()
        self.acknowledged, self.events = set(), set()
        self.arrived = {"app:live": set(), "app:late": set()}
        self.confirmed, self.heard = set(), set()

    def publish_on_link(self):
        link = Link(self.switch)
        while True:
            numbers = [next(self.numbers) for _ in range(20)]
            link.publish("app:in", *map(body, numbers))
            self.acknowledged.update(numbers)

    def publish_on_http(self):
        api = Http(self.switch)
        for number in self.numbers:
            api.publish("app:in", body(number))
            self.acknowledged.add(number)

    def send_events(self):
        router = Router(self.switch, 2, id=b"s" * 16)
        for number in self.numbers:
            router.say(MAILBOX, body(number))
            self.events.add(number)

    def hear_events(self, until=lambda: False):
        router = Router(self.switch, 2, id=MAILBOX)
        while not until():
            self.heard.add(number_of(router.hear()))

    def receive(self, address="app:live", wait="1s"):
        api = Http(self.switch)
        while messages := api.receive(address, f"max=1000&wait={wait}"):
            deliveries = {(address, number_of(message["body"].encode())) for message in messages}
            assert not deliveries & self.confirmed, "a delivery came back after its ack was confirmed"
            self.arrived[address].update(number for _, number in deliveries)
            assert api.settle("ack", messages)["stale"] == 0
            self.confirmed |= deliveries


def until_killed(job):
    with contextlib.suppress(ConnectionError, http.client.HTTPException):
        job()


def test_no_acknowledged_message_is_lost(serve):
    switch = serve(manifest("Route", "fan", sources=["app:in"], destinations=["app:live", "app:late"]))
    ledger, moments = Ledger(switch), random.Random(SEED)
    Router(switch, 2, id=MAILBOX).close()
    jobs = [
        ledger.publish_on_link,
        ledger.publish_on_http,
        ledger.send_events,
        ledger.hear_events,
        ledger.receive,
    ]
    with ThreadPoolExecutor(len(jobs)) as pool:
        for _ in range(KILLS):
            before, running = len(ledger.acknowledged), [pool.submit(until_killed, job) for job in jobs]
            while len(ledger.acknowledged) == before and not running[0].done():
                time.sleep(0.005)
            time.sleep(moments.uniform(0, 0.15))
            assert switch.stop(signal.SIGKILL) == -signal.SIGKILL
            for job in running:
                job.result()
            switch.start()

    for address in ledger.arrived:
        ledger.receive(address, "0s")
    ledger.hear_events(
        until=lambda: len(ledger.heard) >= len(ledger.events) and ledger.heard >= ledger.events
    )
    print(
        f"{KILLS} kills; acknowledged: {len(ledger.acknowledged)} messages, {len(ledger.events)} EDRI events"
    )
    assert len(ledger.acknowledged) >= KILLS and ledger.events
    assert ledger.arrived["app:live"] >= ledger.acknowledged
    assert ledger.arrived["app:live"] == ledger.arrived["app:late"], "a fan-out was stored in part"
    assert switch.metric("store_damage_total") == 0
