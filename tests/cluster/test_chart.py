"""The chart's output, and what the API server makes of it."""

import pytest
import yaml
from kube import CHART, DEADLINE, CommandFailed, run
from release import OPERATOR


def render(*settings):
    return run("helm", "template", "turnout", CHART, "-n", "turnout", *[f"--set={each}" for each in settings])


def objects(*settings):
    return [each for each in yaml.safe_load_all(render(*settings)) if each]


def test_renders_are_identical_and_hold_no_secret():
    assert render() == render()
    assert "Secret" not in {each["kind"] for each in objects()}
    run("helm", "lint", "--strict", CHART)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("operator.replica=2", "replica"),
        ("operator.resyncInterval=often", "resyncInterval"),
        ("networkPolicy.scrapers[0].podSelector.matchLabel.a=b", "matchLabel"),
        ("watchNamespaces={shop}", "not in watchNamespaces"),
    ],
)
def test_a_mistaken_value_is_named(setting, complaint):
    with pytest.raises(CommandFailed) as refusal:
        render(setting)
    assert complaint in str(refusal.value).split("\n", 1)[1]


def test_without_the_webhook_chosen_namespaces_get_no_cluster_wide_grant():
    rendered = objects("watchNamespaces={shop,turnout}", "sidecar.enabled=false")
    bindings = [each for each in rendered if each["kind"].endswith("RoleBinding")]
    assert {(each["kind"], each["metadata"]["namespace"]) for each in bindings} == {
        ("RoleBinding", "shop"),
        ("RoleBinding", "turnout"),
    }


def test_the_webhook_s_only_cluster_wide_grant_is_on_its_own_configuration():
    rendered = objects("watchNamespaces={shop,turnout}")
    named = {(each["kind"], each["metadata"]["name"]): each for each in rendered}
    (binding,) = (each for each in rendered if each["kind"] == "ClusterRoleBinding")
    (rule,) = named["ClusterRole", binding["roleRef"]["name"]]["rules"]
    (name,) = rule["resourceNames"]
    (webhook,) = named["MutatingWebhookConfiguration", name]["webhooks"]
    assert webhook["namespaceSelector"]["matchExpressions"][0]["values"] == ["shop", "turnout"]


def test_the_monitors_select_the_real_pods_and_their_metrics_ports(release):
    release.kubectl("wait", "--for=create", f"--timeout={DEADLINE}s", "pod/turnout-default-0")
    switch = release.get("pod/turnout-default-0")
    service = release.get("service", OPERATOR)
    monitors = objects("monitoring.podMonitor.enabled=true", "monitoring.serviceMonitor.enabled=true")
    specs = {each["kind"]: each["spec"] for each in monitors if each["kind"].endswith("Monitor")}
    for selector, endpoints, target, ports in [
        (specs["PodMonitor"], "podMetricsEndpoints", switch, switch["spec"]["containers"][0]["ports"]),
        (specs["ServiceMonitor"], "endpoints", service, service["spec"]["ports"]),
    ]:
        assert selector["selector"]["matchLabels"].items() <= target["metadata"]["labels"].items()
        assert selector[endpoints][0]["port"] in [port["name"] for port in ports]


@pytest.mark.parametrize(
    "action", ["delete secrets", "delete persistentvolumeclaims", "create pods", "patch routes.turnout.dev"]
)
def test_the_operator_may_not(release, action):
    user = f"--as=system:serviceaccount:{release.name}:{OPERATOR}"
    with pytest.raises(CommandFailed, match="\nno\n"):
        release.kubectl("auth", "can-i", *action.split(), user)
