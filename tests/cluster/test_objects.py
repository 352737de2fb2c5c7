"""The objects that the operator keeps: repaired when they drift, and otherwise left alone."""

import contextlib
import re
import socket
import ssl
import time

from kube import built_in, eventually, resource, route, run
from release import OPERATOR
from tenant import POD

# The API server respells 0.05 as 50m, which must not look like drift.
SWITCH = {
    "resources": {"requests": {"cpu": "0.05"}},
    "transports": [{"name": "m", "mqtt": {"url": "mqtt://broker"}}],
}


def test_drift_is_repaired_without_a_restart(tenant):
    before, token = tenant.incarnation(), tenant.token("shop")
    drifts = {
        "service/turnout-default": ("spec", {"selector": {"extra": "label"}}),
        "networkpolicy/turnout-default": ("spec", {"ingress": [{}]}),
        "statefulset/turnout-default": (
            "spec",
            {"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}},
        ),
        "secret/shop-turnout": ("data", {"token": "eA==", "ca.crt": None}),
    }
    for what, (part, change) in drifts.items():
        wanted = tenant.get(what)[part]
        tenant.patch(what, {part: change})
        eventually(lambda what=what, part=part, wanted=wanted: tenant.get(what)[part] == wanted)
    for what in ["service/turnout-default", "networkpolicy/shop-turnout", "secret/turnout-default.pod"]:
        tenant.kubectl("delete", what, "--wait=false")
        assert eventually(lambda what=what: tenant.get(what))["metadata"]["ownerReferences"][0]["controller"]
    assert (tenant.incarnation(), tenant.token("shop")) == (before, token)


def test_a_new_certificate_is_served_without_a_restart(tenant):
    before = tenant.incarnation()
    context = ssl.create_default_context(cadata=tenant.secret("shop-turnout")["ca.crt"])
    tenant.patch("tswitch/default", {"spec": {"tls": {"extraNames": ["west.example.org"]}}})

    def handshake():
        with (
            tenant.forwarded(POD, 8880) as port,
            socket.create_connection(("127.0.0.1", port)) as plain,
            context.wrap_socket(plain, server_hostname="west.example.org") as connection,
        ):
            return connection.getpeercert()

    eventually(handshake)
    assert tenant.incarnation() == before


def test_a_larger_size_grows_the_claim_or_says_why_not(tenant):
    claim = "pvc/data-turnout-default-0"
    storage_class = f"storageclass/{tenant.get(claim)['spec']['storageClassName']}"
    expandable = tenant.get(storage_class).get("allowVolumeExpansion")
    before = tenant.incarnation()
    try:
        tenant.patch(storage_class, {"allowVolumeExpansion": False})
        tenant.patch("tswitch/default", {"spec": {"storage": {"size": "9Gi"}}})
        assert "resize" in tenant.await_reason("tswitch/default", "NotResized", "Degraded")
        tenant.patch(storage_class, {"allowVolumeExpansion": True})
        tenant.patch("tswitch/default", {"spec": {"storage": {"size": "10Gi"}}})
        eventually(lambda: tenant.get(claim)["spec"]["resources"]["requests"]["storage"] == "10Gi")
    finally:
        tenant.patch(storage_class, {"allowVolumeExpansion": expandable})
    assert tenant.incarnation() == before


@contextlib.contextmanager
def write_counter(release):
    """Has the API server itself count the operator's writes, apart from the Lease, in a FlowSchema."""
    groups = ["", "apps", "networking.k8s.io", "events.k8s.io", "turnout.dev"]
    writes = {"verbs": ["create", "update", "patch", "delete"], "apiGroups": groups, "resources": ["*"]}
    rule = {
        "subjects": [
            {"kind": "ServiceAccount", "serviceAccount": {"namespace": release.name, "name": OPERATOR}}
        ],
        "resourceRules": [writes | {"namespaces": ["*"], "clusterScope": True}],
    }
    spec = {"matchingPrecedence": 50, "priorityLevelConfiguration": {"name": "workload-low"}, "rules": [rule]}
    schema = built_in("FlowSchema", "turnout-writes", spec=spec) | {
        "apiVersion": "flowcontrol.apiserver.k8s.io/v1"
    }

    def count():
        pattern = r'^apiserver_flowcontrol_dispatched_requests_total\{flow_schema="turnout-writes".*\} (\S+)$'
        return sum(map(float, re.findall(pattern, run("kubectl", "get", "--raw", "/metrics"), re.MULTILINE)))

    release.apply(schema)
    try:
        yield count
    finally:
        release.kubectl("delete", "flowschema", "turnout-writes")


def test_a_converged_operator_writes_nothing_through_a_minute_of_resyncs(release, tenant):
    with write_counter(release) as writes:
        eventually(
            lambda: all(each["status"]["phase"] == "Active" for each in release.get("namespaces")["items"])
        )
        start = writes()
        tenant.apply(
            built_in("Service", "audit", spec={"selector": {"app": "audit"}, "ports": [{"port": 80}]}),
            route("audit", "app:shop/audit", "service:audit:80/", "app:unserved"),
            route("invalid", "app:shop/invalid", "app:billing", when="size <"),
            resource("Policy", "small", rules={"maxPayload": 4096}),
            resource("SwitchSecret", "monthly", rotation={"every": "720h"}),
        )
        tenant.wait_ready("troute/audit", "tpolicy/small", "tsecret/monthly")
        eventually(
            lambda: (
                "Invalid" in tenant.event_reasons("invalid") and "Unserved" in tenant.event_reasons("audit")
            )
        )
        settled, resyncs = writes(), release.metric("resyncs_total")
        assert settled > start, "the counter sees the operator's writes"

        time.sleep(60)

        assert release.metric("resyncs_total") >= resyncs + 3
        assert writes() == settled
