"""Ready means live, and whatever is not Ready says why without stopping the rest."""

import contextlib
import json

from kube import built_in, eventually, resource, route, run
from watching import ready_routes


def test_a_route_says_what_it_lacks(tenant):
    tenant.apply(
        route("lost", "app:shop/lost", "app:billing", switch="west"),
        route("lonely", "app:shop/a", "app:nobody"),
    )
    assert "no Switch west" in tenant.await_reason("troute/lost", "NoSwitch")
    assert "app:nobody" in tenant.await_reason("troute/lonely", "Unserved", "Degraded")
    eventually(lambda: "Unserved" in tenant.event_reasons("lonely"))

    tenant.apply(
        resource("SwitchSecret", "nobody"), route("lost", "app:shop/lost", "app:billing", switch="default")
    )
    tenant.await_reason("troute/lonely", "None", "Degraded")
    tenant.wait_ready("troute/lost")


def test_a_route_edited_into_an_invalid_state_keeps_queueing_across_a_restart(tenant):
    shop, billing = tenant.token("shop"), tenant.token("billing")
    tenant.patch("troute/orders", {"spec": {"when": "size <"}})
    assert "spec.when" in tenant.await_reason("troute/orders", "Invalid")
    tenant.replace_pod()
    tenant.wait_ready("tswitch/default")
    with tenant.http() as http:
        assert http.publish("app:shop", shop, "kept") == 202
        assert http.drain("app:billing", billing) == []
        tenant.patch("troute/orders", {"spec": {"when": None}})
        tenant.wait_ready("troute/orders")
        assert http.drain("app:billing", billing) == ["kept"]


def test_nothing_is_ready_while_no_pod_runs(tenant):
    tenant.patch("tswitch/default", {"spec": {"scheduling": {"nodeSelector": {"no": "such-node"}}}})
    assert "has no node" in tenant.await_reason("tswitch/default", "Unschedulable")
    tenant.apply(route("early", "app:shop/early", "app:billing"))
    for what in ["troute/orders", "troute/early", "tsecret/shop"]:
        tenant.await_reason(what, "Pending")
    tenant.patch("tswitch/default", {"spec": {"scheduling": None}})
    tenant.wait_all_ready()


@contextlib.contextmanager
def unknown_keys_admitted():
    """As on a cluster that has the CRD without its admission policy."""
    binding = "validatingadmissionpolicybinding/policies.turnout.dev"
    actions = [json.dumps({"spec": {"validationActions": [action]}}) for action in ("Audit", "Deny")]
    run("kubectl", "patch", binding, "--type=merge", "-p", actions[0])
    try:
        yield
    finally:
        run("kubectl", "patch", binding, "--type=merge", "-p", actions[1])


def test_a_policy_with_an_unknown_key_holds_traffic_and_stops_nothing_else(tenant):
    shop, billing = tenant.token("shop"), tenant.token("billing")
    with unknown_keys_admitted():
        eventually(lambda: tenant.apply(resource("Policy", "typo", rules={"denny": True})) or True)
    assert "denny" in tenant.await_reason("tpolicy/typo", "Invalid")
    tenant.apply(route("after", "app:shop/after", "app:billing"))
    tenant.wait_ready("troute/after")
    with tenant.http() as http:
        assert http.publish("app:shop/after", shop, "held") == 202
        assert http.drain("app:billing", billing) == []
        tenant.kubectl("delete", "tpolicy/typo")
        assert eventually(lambda: http.drain("app:billing", billing)) == ["held"]


def test_an_undecodable_switch_runs_on_its_last_spec(tenant):
    deep = {}
    for _ in range(200):
        deep = {"a": deep}
    before = tenant.incarnation()
    tenant.patch("tswitch/default", {"spec": {"transports": [{"name": "deep", "plugin": {"config": deep}}]}})
    assert "nested deeper" in tenant.await_reason("tswitch/default", "Invalid")
    tenant.apply(route("meanwhile", "app:shop/meanwhile", "app:billing"))
    tenant.wait_ready("troute/meanwhile")
    tenant.patch("tswitch/default", {"spec": {"transports": None}})
    tenant.wait_ready("tswitch/default")
    assert tenant.incarnation() == before


def test_a_transport_is_not_given_a_secret_of_the_operator_s(tenant):
    mqtt = {"url": "mqtt://broker", "secretName": "turnout-default.state"}
    tenant.patch("tswitch/default", {"spec": {"transports": [{"name": "m", "mqtt": mqtt}]}})
    assert "turnout-default.state" in tenant.await_reason("tswitch/default", "SecretRefused")
    assert "certificates.json" not in str(tenant.secret("turnout-default.pod"))
    tenant.patch("tswitch/default", {"spec": {"transports": None}})
    tenant.wait_ready("tswitch/default")


def test_a_switch_secret_that_cannot_be_served_stops_no_other(tenant):
    tenant.apply(
        built_in("Secret", "taken-turnout", stringData={"mine": "precious"}),
        resource("SwitchSecret", "taken"),
        resource("SwitchSecret", "cidr", clients=[{"ipBlock": {"cidr": "everywhere"}}]),
        resource("SwitchSecret", "fine"),
    )
    assert "did not make it" in tenant.await_reason("tsecret/taken", "ApplyFailed")
    assert "everywhere" in tenant.await_reason("tsecret/cidr", "ApplyFailed")
    tenant.wait_ready("tsecret/fine", "tswitch/default")
    assert tenant.secret("taken-turnout") == {"mine": "precious"}


# Last, because `kubectl wait` takes long over a hundred Routes.
def test_a_message_published_the_moment_a_route_turns_ready_is_routed(tenant):
    token = tenant.token("shop")
    with tenant.http() as http, ready_routes(tenant) as routes:
        for n in range(100):
            assert http.publish(f"app:shop/{n}", token) == 404
            routes.create_and_await(route(f"fresh-{n}", f"app:shop/{n}", "app:billing/fresh"))
            assert http.publish(f"app:shop/{n}", token, str(n)) == 202
        assert http.drain("app:billing/fresh", tenant.token("billing")) == [str(n) for n in range(100)]
