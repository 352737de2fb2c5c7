"""A volume that fills up, and the size of the log. The volume is a tmpfs, so this needs root."""

import contextlib
import errno
import itertools
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import eventually
from manifests import route
from peers import KIB, MIB, Http, Link, Refused

ROUTE = route("main", "app:in", "app:out")


@pytest.fixture
def switch(serve, tmp_path):
    """On a volume of its own."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "turnout-test", tmp_path], check=True)
    try:
        yield serve(ROUTE, env={"TURNOUT_DATA_DIR": str(tmp_path / "data")})
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def body(number):
    return f"{number:08};" * 5000


def publish_until_refused(switch, numbers):
    """The bodies that were acknowledged, and the code of the refusal."""
    http, acknowledged = Http(switch), []
    try:
        for number in numbers:
            http.publish("app:in", body(number).encode())
            acknowledged.append(body(number))
    except Refused as refusal:
        return acknowledged, str(refusal)
    return acknowledged, None


def drain(switch, acknowledged):
    http, missing = Http(switch), set(acknowledged)

    def take_more():
        with contextlib.suppress(Refused):
            missing.difference_update(http.take("app:out", "max=1000&wait=1s"))
        return not missing

    eventually("every acknowledged message", take_more)


def assert_service_resumes(switch):
    eventually("a publish to be accepted", lambda: publish_until_refused(switch, [-1])[0])
    drain(switch, [body(-1)])
    assert switch.status_page("/readyz") == "ok\n"


def fill(path):
    with pytest.raises(OSError) as full, open(path, "ab", buffering=0) as file:
        while True:
            file.write(bytes(64 * KIB))
    assert full.value.errno == errno.ENOSPC


@pytest.mark.parametrize("restart", [None, signal.SIGTERM, signal.SIGKILL])
def test_a_volume_that_the_switch_filled(switch, restart):
    acknowledged, refusal = publish_until_refused(switch, itertools.count())
    assert refusal == "STORE_FULL"
    assert sum(map(len, acknowledged)) > 24 * MIB
    if restart:
        switch.stop(restart)
        switch.start()
    with pytest.raises(Refused, match="STORE_FULL"):
        Link(switch).publish("app:in", bytes(4 * MIB))
    drain(switch, acknowledged)
    assert_service_resumes(switch)
    assert switch.metric("store_failures_total") == 0


@pytest.mark.parametrize("restart", [None, signal.SIGTERM, signal.SIGKILL])
def test_a_volume_that_another_file_filled(switch, restart):
    acknowledged, _ = publish_until_refused(switch, range(300))
    filler = switch.data.parent / "filler"
    fill(filler)
    more, refusal = publish_until_refused(switch, itertools.count(300))
    assert refusal in ["STORE_FULL", "UNAVAILABLE"]
    if restart:
        switch.stop(restart)
        fill(filler)
        switch.start()
    drain(switch, acknowledged + more)
    filler.unlink()
    assert_service_resumes(switch)


def test_the_log_stays_bounded_under_writes_scrapes_and_listings(serve):
    switch = serve(ROUTE)
    sender, admin, sizes = Link(switch), Http(switch, interface="admin"), []
    bodies = [os.urandom(4 * KIB)] * 128
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [sender.publish("app:in", *bodies) for _ in range(400)])
        while not writing.done():
            switch.status_page("/metrics")
            admin.ask("GET", "queue?state=pending&limit=1000")
            sizes.append((switch.data / "queue.db-wal").stat().st_size)
    writing.result()
    print(f"200 MiB written, {len(sizes)} scrapes and listings, largest log {max(sizes) / MIB:.1f} MiB")
    assert max(sizes) <= 32 * MIB
