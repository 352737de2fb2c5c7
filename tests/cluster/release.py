"""The chart as installed for a test run."""

import contextlib
import json
import re
from collections.abc import Iterator

from kube import CHART, DEADLINE, IMAGE, Json, Namespace, eventually, run

OPERATOR = "turnout-operator"


class Release(Namespace):
    def __init__(self, operator: Json) -> None:
        super().__init__("turnout-test")
        repository, tag = IMAGE.rsplit(":", 1)
        self.values: Json = {"image": {"repository": repository, "tag": tag}, "operator": operator}

    def helm(self, *arguments: str, stdin: str | None = None) -> str:
        return run("helm", "-n", self.name, *arguments, stdin=stdin)

    def install(self, *settings: str, chart: str = CHART) -> str:
        """Installs or upgrades, and returns the notes."""
        flags = [f"--set={setting}" for setting in settings]
        command = [
            "upgrade",
            "--install",
            "turnout",
            chart,
            "--wait",
            f"--timeout={DEADLINE}s",
            "-f",
            "-",
            *flags,
        ]
        return self.helm(*command, stdin=json.dumps(self.values))

    def leader(self) -> str:
        return str(self.get("lease", OPERATOR)["spec"]["holderIdentity"])

    def pods(self) -> list[str]:
        return self.kubectl("get", "pods", "-l", f"app.kubernetes.io/name={OPERATOR}", "-o", "name").split()

    def metric(self, series: str) -> float:
        text = run(
            "kubectl",
            "get",
            "--raw",
            f"/api/v1/namespaces/{self.name}/pods/{self.leader()}:8080/proxy/metrics",
        )
        found = re.search(rf"^turnout_operator_{re.escape(series)} (\S+)$", text, re.MULTILINE)
        assert found, f"no {series} in\n{text}"
        return float(found[1])

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        replicas = self.get("deployment", OPERATOR)["spec"]["replicas"]
        self.kubectl("scale", "deployment", OPERATOR, "--replicas=0")
        try:
            eventually(lambda: not self.pods())
            yield
        finally:
            self.kubectl("scale", "deployment", OPERATOR, f"--replicas={replicas}")
