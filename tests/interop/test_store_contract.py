"""What every store promises. `a` and `b` are two replicas on JetStream, and the same switch on SQLite."""

import base64
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from actions import (
    bodies,
    command,
    consume,
    letters,
    publish,
    ready,
    receive,
    reconfigure,
    report,
    settle,
    turnout,
)
from harness import PATIENCE, eventually
from manifests import manifest, on_jetstream, route

WAIT = f"{PATIENCE / 2}s"


class Store:
    def __init__(self, serve, spec):
        self.serve, self.spec, self.switches = serve, spec, []

    def manifests(self, resources, spec):
        return manifest("Switch", "default", **self.spec, **spec) + "".join(resources)

    def start(self, *resources, **spec):
        count = self.spec.get("replicas", 1)
        self.switches = [ready(self.serve(self.manifests(resources, spec))) for _ in range(count)]
        return self.switches[0], self.switches[-1]

    def reconfigure(self, *resources, **spec):
        for switch in self.switches:
            reconfigure(switch, self.manifests(resources, spec))

    def crash_and_restart(self):
        for switch in self.switches:
            switch.stop(signal.SIGKILL)
        for switch in self.switches:
            switch.start()
            ready(switch)

    def total(self, series):
        return sum(switch.metric(series) or 0 for switch in self.switches)


@pytest.fixture(params=["sqlite", "jetstream"])
def store(request):
    spec = {}
    if request.param == "jetstream":
        spec = on_jetstream(request.getfixturevalue("nats").urls, request.getfixturevalue("stream"), 2)
    return Store(request.getfixturevalue("serve"), spec)


def test_a_message_reaches_each_destination_once_and_is_traced(store):
    a, b = store.start(route(to="app:out app:audit"), route("big", to="app:archive", when="size > 100"))
    accepted = publish(a, "hello", kind="greeting")
    assert (accepted["deliveries"], accepted["duplicate"]) == (2, False)
    assert publish(b, "lost", source="app:nobody")["code"] == "NO_ROUTE"
    (message,) = receive(b)
    assert (message["id"], message["kind"], message["attempt"]) == (accepted["id"], "greeting", 1)
    assert receive(a) == []
    states = {each["destination"]: each["state"] for each in report(a, "trace", accepted["id"])["deliveries"]}
    assert states == {"app:out": "attempting", "app:audit": "pending"}
    assert [settle(switch, "ack", [message]) for switch in (a, b)] == [1, 0]
    assert (consume(a, "app:audit"), consume(b, "app:archive")) == (["hello"], [])
    assert [each["state"] for each in report(b, "trace", accepted["id"])["deliveries"]] == ["delivered"] * 2
    assert store.total("messages_egress_total") == store.total('route_queued_total{route="main"}') == 2


def test_priority_comes_first_and_then_order_of_arrival_across_routes(store):
    a, b = store.start(route(), route("other", "app:other"))
    for switch, source, priority, body in [
        (a, "app:in", "bulk", "5"),
        (b, "app:in", "normal", "2"),
        (a, "app:other", "normal", "3"),
        (b, "app:in", "normal", "4"),
        (b, "app:other", "emergency", "1"),
    ]:
        publish(switch, body, source, priority=priority)
    assert bodies(receive(a, max=2)) + bodies(receive(b)) == list("12345")


def test_receivers_share_a_destination_and_none_gets_anothers_message(store):
    a, b = store.start(route())
    sent = [str(number) for number in range(300)]

    def work(switch):
        taken = []
        while messages := receive(switch, max=7, lease="1h"):
            taken += bodies(messages)
        return taken

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(publish, [a, b] * 150, sent))
        assert sorted(sum(pool.map(work, [a, b] * 3), [])) == sorted(sent)


def test_a_key_is_accepted_once_even_in_a_race_and_after_a_crash(store):
    a, b = store.start(route())
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda switch: publish(switch, "once", key="order-7"), [a, b] * 8))
    assert [answer["duplicate"] for answer in answers].count(False) == 1
    assert len({answer["id"] for answer in answers}) == 1
    assert consume(b) == ["once"]
    store.crash_and_restart()
    assert publish(b, "once", key="order-7") == {"id": answers[0]["id"], "deliveries": 0, "duplicate": True}
    assert [publish(a, "ok")["duplicate"] for _ in range(2)] == [False, False]


def test_failures_back_off_end_as_a_dead_letter_and_replay_once(store):
    a, b = store.start(route(retry={"maxAttempts": 3, "backoff": ["50ms"]}))
    publish(a, "fragile")
    assert settle(b, "nack", receive(a), detail="first", delay="1h") == 1
    assert receive(a, wait="200ms") == []
    publish(a, "hopeless", key="h")
    assert [message["attempt"] for message in receive(b, lease="100ms")] == [1]
    for attempt, (taker, settler) in [(2, (a, b)), (3, (b, a))]:
        (message,) = receive(taker, wait=WAIT)
        assert (message["body"], message["attempt"]) == ("hopeless", attempt)
        assert settle(settler, "nack", [message], detail="disk full") == 1
    (letter,) = letters(b)
    assert (letter["reason"], letter["attempts"], letter["detail"]) == ("RETRY_EXHAUSTED", 3, "disk full")
    assert b"hopeless" in turnout(a, "dlq", "show", str(letter["letter"]), "--body")
    assert [report(switch, "dlq", "replay")["replayed"] for switch in (a, b)] == [1, 0]
    (message,) = receive(b)
    assert (message["body"], message["attempt"]) == ("hopeless", 1)
    settle(a, "nack", [message], permanent=True)
    assert [letter["reason"] for letter in letters(a)] == ["DESTINATION_REFUSED"]
    assert report(b, "dlq", "purge", "--yes")["purged"] == 1
    assert report(a, "status")["queue"] == {"pending": 1}


def test_nothing_overtakes_a_retry_on_an_ordered_route(store):
    a, b = store.start(route(ordered=True, retry={"backoff": ["300ms"]}))
    for body in "123":
        publish(a, body)
    first = receive(a)
    assert (bodies(first), receive(b)) == (["1"], [])
    settle(b, "nack", first)
    publish(b, "urgent", priority="high")
    again = receive(b, wait=WAIT)
    assert bodies(again) == ["1"]
    settle(a, "ack", again)
    assert consume(b) == ["urgent", "2", "3"]


def test_a_ttl_runs_out_with_nobody_receiving(store):
    a, b = store.start(route())
    publish(a, "brief", ttl="200ms")
    publish(a, "lasting")
    eventually("the expiry", lambda: store.total("expired_total") == 1)
    assert [(letter["state"], letter["reason"]) for letter in letters(b)] == [("expired", "TTL_EXPIRED")]
    assert consume(b) == ["lasting"]


def test_a_queue_max_is_exact_under_a_race_and_spares_emergencies(store):
    a, b = store.start(route(queueMax=5))
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda switch: publish(switch, "x"), [a, b] * 10))
    assert [answer.get("code") for answer in answers].count("QUEUE_FULL") == 15
    assert publish(b, "help", priority="emergency")["deliveries"] == 1
    store.reconfigure(route(queueMax=5), route("copy", to="app:copy"))
    refused = [{"route": "main", "destination": "app:out", "code": "QUEUE_FULL"}]
    assert publish(a, "y")["refused"] == refused
    assert (consume(b), consume(b, "app:copy")) == (["help", *"xxxxx"], ["y"])


def test_a_sender_limit_counts_what_was_accepted_and_not_duplicates(store):
    a, _ = store.start(route(), limits={"perSender": {"messagesPerMinute": 2}})
    answers = [publish(a, "x", key=key).get("code") for key in "11123"]
    assert answers == [None, None, None, None, "RATE_LIMITED"]


def test_policy_is_the_current_one_at_hand_over_and_at_replay(store):
    a, b = store.start(route())
    publish(a, "too long for the policy")
    publish(a, "short")
    store.reconfigure(route(), manifest("Policy", "small", rules={"maxPayload": 10}))
    assert consume(b) == ["short"]
    assert [letter["reason"] for letter in letters(a)] == ["PAYLOAD_TOO_LARGE"]
    refused = subprocess.run(command(a, "dlq", "replay", "--json"), capture_output=True)
    assert json.loads(refused.stdout)["replayed"] == 0
    store.reconfigure(route("elsewhere", "app:x", "app:y"))
    store.reconfigure(route())
    assert report(a, "dlq", "replay")["replayed"] == 1
    assert consume(b) == ["too long for the policy"]


def test_an_alias_is_the_same_everywhere_and_its_echo_is_a_duplicate(store):
    a, b = store.start(route(render={"tag": "alias"}))
    publish(a, "one", sender="ada")
    (first,) = consume(a)
    store.crash_and_restart()
    publish(b, "one", sender="ada")
    assert consume(b) == [first] and first.startswith("[") and "ada" not in first
    assert publish(a, first)["duplicate"]


def test_large_messages_and_attachments_survive_a_crash_and_equal_ones_count_once(store, tmp_path):
    a, b = store.start(route(), limits={"global": {"attachmentBytes": "3Mi"}})
    body, file, other = os.urandom(5 << 20), tmp_path / "file", tmp_path / "other"
    for path in (file, other):
        path.write_bytes(os.urandom(2 << 20))
    turnout(a, "send", "app:in", stdin=body)
    for switch in (a, b):
        turnout(switch, "send", "app:in", "see", "--attach", str(file))
    over = subprocess.run(command(b, "send", "app:in", "see", "--attach", str(other)), capture_output=True)
    assert b"STORE_FULL" in over.stderr
    store.crash_and_restart()
    assert a.metric("attachment_bytes") == 2 << 20
    assert turnout(b, "recv", "app:out", "--count", "1", "--raw") == body
    messages = receive(a)
    attached = [base64.b64decode(message["attachments"][0]["dataBase64"]) for message in messages]
    assert attached == [file.read_bytes()] * 2
    settle(b, "ack", messages)
    assert a.metric("attachment_bytes") == 0


def test_what_a_vanished_receiver_was_working_on_has_failed_and_comes_back(store):
    a, b = store.start(route(retry={"backoff": ["50ms"]}))
    # More than a pipe holds, so that the receiver cannot write it out and acknowledge it.
    publish(b, "x" * (1 << 20))
    with subprocess.Popen(command(a, "recv", "app:out"), stdout=subprocess.PIPE) as stuck:
        eventually("the hand-over", lambda: b.metric('queue_depth{state="attempting"}') == 1)
        stuck.kill()
    assert [message["attempt"] for message in receive(b, wait=WAIT)] == [2]


def test_the_verified_workload_passes_over_the_link_protocol(store):
    a, b = store.start(route("bench", "app:bench-in", "app:bench-out"))
    turnout(a, "bench", "--count", "5000")
    assert store.total("messages_egress_total") == 5000
    assert b.metric('route_queue_depth{route="bench"}') == 0


def test_a_webhook_gets_its_backlog_when_it_returns_within_the_budget(store, receiver):
    hooks = receiver.transport() | {"budget": {"messagesPerMinute": 3}}
    a, b = store.start(route(to="hooks:sink"), transports=[hooks])
    receiver.stop()
    publish(a, "while away")
    receiver.start()
    receiver.await_requests(1)
    for number in range(10):
        publish(b, str(number))
    eventually("the budget to be spent", lambda: store.total("budget_deferred_total") >= len(store.switches))
    publish(a, "help", priority="emergency")
    eventually("the emergency", lambda: "help" in receiver.bodies())
    assert len(receiver.requests) <= 3 * len(store.switches) + 1
    assert receiver.bodies()[0] == "while away"
