"""The alerts, and the dashboards against a real Prometheus. Needs `prometheus` and `promtool` on the PATH."""

import contextlib
import json
import re
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml
from kube import CHART, REPOSITORY, eventually, resource, route, run
from tenant import POD

SWITCH = {"transports": [{"name": "mqtt", "mqtt": {"url": "mqtt://absent"}}]}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(port, path):
    with DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
        return response.read().decode()


@pytest.fixture(scope="module")
def ports(release, tenant):
    """Loopback ports that lead to the metrics of the switch and of the leading operator."""
    with (
        tenant.forwarded(POD, 8898) as switch,
        release.forwarded(f"pod/{release.leader()}", 8080) as operator,
    ):
        yield {"turnout": switch, "turnout-operator": operator}


@contextlib.contextmanager
def prometheus(directory, ports, namespace):
    """Yields a function that runs a query. Targets get the labels that the chart's monitors give."""
    labels = {"turnout": {"namespace": namespace, "switch": "default"}}
    jobs = [
        {
            "job_name": job,
            "static_configs": [{"targets": [f"127.0.0.1:{port}"], "labels": labels.get(job, {})}],
        }
        for job, port in ports.items()
    ]
    config = directory / "prometheus.yaml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
    # Bound without listening, so that Prometheus can take the port and nobody else is given it.
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]

    def query(expression):
        return json.loads(fetch(port, f"/api/v1/query?query={urllib.parse.quote(expression)}"))["data"][
            "result"
        ]

    flags = [f"--config.file={config}", f"--storage.tsdb.path={directory}/data"]
    with (
        holder,
        subprocess.Popen(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]) as process,
    ):
        try:
            yield query
        finally:
            process.kill()


def test_every_alert_has_a_runbook_line_and_passes_its_test():
    rendered = run("helm", "template", "turnout", CHART, "--set=monitoring.prometheusRule.enabled=true")
    (rule,) = (each for each in yaml.safe_load_all(rendered) if each and each["kind"] == "PrometheusRule")
    alerts = rule["spec"]["groups"][0]["rules"]
    tests = REPOSITORY / "tests/cluster/alerts.test.yaml"
    assert {alert["alert"] for alert in alerts} == set(re.findall(r"alertname: (\w+)", tests.read_text()))
    assert all(alert["annotations"]["runbook"] for alert in alerts)
    run("promtool", "test", "rules", str(tests))


def test_every_dashboard_query_returns_data_from_a_loaded_switch(release, tenant, ports, tmp_path):
    installed = release.get("configmaps", "-l", "grafana_dashboard=1")["items"]
    dashboards = [json.loads(text) for each in installed for text in each["data"].values()]
    queries = [
        target["expr"]
        for each in dashboards
        for panel in each["panels"]
        for target in panel.get("targets", [])
    ]
    assert len(dashboards) == 2
    shop, billing = tenant.token("shop"), tenant.token("billing")
    denial = resource("Policy", "deny", match={"routes": ["denied"]}, rules={"deny": True})

    with prometheus(tmp_path, ports, tenant.name) as query:

        def has_data(expression):
            expression = re.sub(
                r"\$(namespace|switch|route)", ".*", expression.replace("$__rate_interval", "1m")
            )
            return any(sample["value"][1] != "NaN" for sample in query(expression))

        eventually(lambda: len(query("up == 1")) == 2)
        tenant.apply(denial, route("denied", "app:shop", "mqtt:orders"))
        tenant.wait_ready("tpolicy/deny", "troute/denied")
        with tenant.http() as http:
            assert [http.publish("app:shop", shop, str(n)) for n in range(200)] == [202] * 200
            assert len(http.drain("app:billing", billing)) == 200
            assert http.publish("app:shop", billing) == 403

        def check():
            assert [expression for expression in queries if not has_data(expression)] == []
            return True

        eventually(check, 30)


def test_the_metrics_are_well_formed_and_documented(ports):
    manual = "".join(page.read_text() for page in (REPOSITORY / "docs").glob("*.md"))
    documented = set(re.findall(r"`(?:turnout_)?(\w+)[`{]", manual))
    rules = (REPOSITORY / "charts/turnout/alerts/rules.yaml").read_text()
    exported = set()
    for page in (fetch(port, "/metrics") for port in ports.values()):
        run("promtool", "check", "metrics", stdin=page)
        exported |= set(re.findall(r"^# TYPE (\w+)", page, re.MULTILINE))
    assert {re.sub("^turnout_(operator_)?", "", name) for name in exported} - documented == set()
    assert set(re.findall(r"turnout_\w+", rules)) - exported == set()
