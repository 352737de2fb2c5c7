"""Measures the operator at scale, and prints each figure beside its target. Run it with `./run benchmark`."""

import base64
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from kube import Json, built_in, eventually, route, run
from release import Release
from tenant import FIRST_EXAMPLE, Tenant
from watching import Api, proxy, ready_routes

WRITERS = 8


def create_all(path: str, numbers: range, make: Callable[[int], Json]) -> None:
    def write(share: Iterable[int]) -> None:
        api = Api(port)
        for number in share:
            api.open(path, make(number)).read()

    with proxy() as port, ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(write, [numbers[start::WRITERS] for start in range(WRITERS)]))


def numbered_route(number: int) -> Json:
    return route(
        f"route-{number}", f"app:shop/{number}", f"app:billing/{number}", when=f"size < {1000 + number}"
    )


def unrelated_secret(number: int) -> Json:
    """With the copy of itself that `kubectl apply` leaves in an annotation."""
    secret = built_in(
        "Secret", f"unrelated-{number}", data={"blob": base64.b64encode(os.urandom(30_000)).decode()}
    )
    secret["metadata"]["annotations"] = {
        "kubectl.kubernetes.io/last-applied-configuration": json.dumps(secret)
    }
    return secret


def await_ready(release: Release, count: int) -> None:
    def converged() -> bool:
        time.sleep(1)
        return release.metric('resources{kind="Route",ready="true"}') >= count

    eventually(converged, deadline=900)


def resident_mebibytes(release: Release) -> float:
    return release.metric("resident_memory_bytes") / 2**20


def restart(release: Release, routes: int) -> None:
    old = release.leader()
    release.kubectl("delete", "pod", old)
    eventually(
        lambda: release.leader() != old and release.metric('reconciles_total{result="ok"}'), deadline=600
    )
    await_ready(release, routes)


def report(what: str, figure: str, target: str = "") -> None:
    print(f"| {what} | {figure} | {target} |", flush=True)


def measure_latency(home: Tenant, present: int, samples: int, target: str = "") -> None:
    seconds = []
    with ready_routes(home) as routes:
        for number in range(present, present + samples):
            start = time.perf_counter()
            routes.create_and_await(numbered_route(number))
            seconds.append(time.perf_counter() - start)
    median, p95 = statistics.median(seconds), statistics.quantiles(seconds, n=20)[-1]
    figure = f"median {median * 1000:.0f} ms, p95 {p95 * 1000:.0f} ms"
    report(f"Apply to Ready, {present:,} Routes present", figure, target)


def main() -> None:
    release = Release({"replicas": 1})
    release.create()
    release.install()
    home = Tenant(release.name)
    home.apply(*FIRST_EXAMPLE[1:])
    home.wait_all_ready()
    routes = f"/apis/turnout.dev/v1alpha1/namespaces/{home.name}/routes"
    print("| Measure | Result | Target |\n| --- | --- | --- |")

    create_all(routes, range(1000), numbered_route)
    await_ready(release, 1000)
    measure_latency(home, 1000, 100, "p95 at most 250 ms")
    before = resident_mebibytes(release)
    report("Operator memory, 1,100 Routes", f"{before:.1f} MiB", "under 50 MiB")

    create_all(f"/api/v1/namespaces/{home.name}/secrets", range(5000), unrelated_secret)
    report(
        "Added by 5,000 unrelated 30 KB Secrets",
        f"{resident_mebibytes(release) - before:+.1f} MiB",
        "under 10 MiB",
    )
    restart(release, 1100)
    report(
        "The same, listed by a restarted operator",
        f"{resident_mebibytes(release) - before:+.1f} MiB",
        "under 10 MiB",
    )

    start = time.perf_counter()
    create_all(routes, range(1100, 10_000), numbered_route)
    created = time.perf_counter()
    await_ready(release, 10_000)
    figure = f"created in {created - start:.0f} s, all Ready {time.perf_counter() - created:.0f} s later"
    report("From 1,100 to 10,000 Routes", figure, "converges")
    measure_latency(home, 10_000, 40)
    report("Operator memory, 10,000 Routes", f"{resident_mebibytes(release):.1f} MiB")
    run("helm", "-n", release.name, "uninstall", "turnout")


if __name__ == "__main__":
    main()
