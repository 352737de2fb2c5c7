"""Who reaches which port, and which Services a Route may name."""

from kube import built_in, eventually, resource, route
from reach import Pod, allowed
from tenant import POD

DATA = {8880, 8896, 8899, 8900}
PORTS = DATA | {22, 53, 80, 443, 1883, 8080, 8897, 8898, 11883}
SWITCH = {
    "transports": [
        {"name": "mqtt", "mqtt": {"url": "mqtt://broker:1883"}},
        {"name": "hooks", "http": {"endpoints": {"pager": {"url": "https://example.org/hook"}}}},
    ]
}


def service(name, port, target):
    return built_in(
        "Service", name, spec={"selector": {"app": name}, "ports": [{"port": port, "targetPort": target}]}
    )


def open_ports(tenant, source, target):
    policies = tenant.get("networkpolicies")["items"]
    return {port for port in PORTS if allowed(policies, source, target, port)}


def live_pod(namespace, name):
    return Pod(namespace.name, namespace.get(name)["metadata"]["labels"])


def test_who_reaches_the_switch(release, tenant):
    partners = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "partner"}}}
    tenant.apply(
        resource("SwitchSecret", "closed", clients=[]),
        resource("SwitchSecret", "far", clients=[partners, {"ipBlock": {"cidr": "192.0.2.0/24"}}]),
    )
    tenant.wait_all_ready()
    switch, operator = live_pod(tenant, POD), live_pod(release, f"pod/{release.leader()}")
    for source, expected in [
        (Pod(tenant.name, {"turnout.dev/client": "shop"}), DATA),
        (Pod(tenant.name, {"turnout.dev/sidecar": "closed"}), DATA),
        (Pod("partner", {}), DATA),
        ("192.0.2.7", DATA),
        (operator, {8897}),
        (Pod("monitoring", {}), {8898}),
        (Pod(tenant.name, {"turnout.dev/client": "closed"}), set()),
        (Pod(tenant.name, {}), set()),
        (Pod(tenant.name, operator.labels), set()),
        (Pod("other", {"turnout.dev/client": "shop", "turnout.dev/sidecar": "shop"}), set()),
        ("198.51.100.7", set()),
    ]:
        assert open_ports(tenant, source, switch) == expected, source

    users = Pod(tenant.name, {"turnout.dev/client": "shop", "turnout.dev/switch": "default"})
    assert open_ports(tenant, users, users) == PORTS
    tenant.kubectl("delete", "tsecret/far")
    eventually(lambda: not open_ports(tenant, "192.0.2.7", switch))


def test_what_the_switch_reaches(tenant):
    tenant.apply(service("audit", 80, "web"), service("broker", 1883, 11883), service("unnamed", 80, 8080))
    tenant.apply(route("audit", "app:shop/audit", "service:audit:80/events"))
    tenant.wait_all_ready()
    switch = live_pod(tenant, POD)
    # The operator may hear of the Route before it hears of the Services.
    eventually(lambda: open_ports(tenant, switch, Pod(tenant.name, {"app": "broker"})) == {11883})
    for target, expected in [
        (Pod(tenant.name, {"app": "audit"}, {"web": 8080}), {8080}),
        (Pod(tenant.name, {"app": "broker"}), {11883}),
        (Pod("kube-system", {"k8s-app": "kube-dns"}), {53}),
        ("198.51.100.7", {443}),
        (Pod(tenant.name, {"app": "unnamed"}), set()),
        (Pod("other", {"app": "audit"}, {"web": 8080}), set()),
        ("169.254.1.1", set()),
        ("fe80::1", set()),
    ]:
        assert open_ports(tenant, switch, target) == expected, target

    tenant.patch("service/audit", {"spec": {"selector": {"app": "moved"}}})
    eventually(lambda: open_ports(tenant, switch, Pod(tenant.name, {"app": "moved"}, {"web": 80})) == {80})


def test_a_destination_that_is_an_external_name_waits_and_delays_no_other(tenant):
    alias = built_in("Service", "alias", spec={"type": "ExternalName", "externalName": "elsewhere.invalid"})
    tenant.apply(alias, route("alias", "app:shop/alias", "service:alias:80/", "app:billing"))
    eventually(lambda: "ExternalName" in tenant.await_reason("troute/alias", "BadService", "Degraded"))
    tenant.wait_ready("troute/alias")
    with tenant.http() as http:
        assert http.publish("app:shop/alias", tenant.token("shop"), "prompt") == 202
        assert http.drain("app:billing", tenant.token("billing")) == ["prompt"]
    tenant.kubectl("delete", "service/alias")
    tenant.apply(service("alias", 80, 80))
    tenant.await_reason("troute/alias", "None", "Degraded")
