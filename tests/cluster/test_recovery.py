"""Whatever is killed, deleted or upgraded, it converges unaided and the queue is still there."""

import contextlib
import json
import shutil

from kube import CHART, DEADLINE, eventually, resource, route
from release import OPERATOR
from tenant import FIRST_EXAMPLE, POD, Tenant


@contextlib.contextmanager
def a_backlog_survives(tenant):
    bodies = [f"queued-{n}" for n in range(20)]
    with tenant.http() as http:
        token = tenant.token("shop")
        assert {http.publish("app:shop", token, body) for body in bodies} == {202}
    yield
    prove_live(tenant)
    with tenant.http() as http:
        assert http.drain("app:billing", tenant.token("billing")) == bodies


def prove_live(tenant):
    """A status may be left over from before; a new Route's cannot be."""
    tenant.kubectl("delete", "troute/probe", "--ignore-not-found")
    tenant.apply(route("probe", "app:shop/probe", "app:billing/probe"))
    tenant.wait_all_ready()


def test_a_standby_takes_over_from_a_killed_or_silent_leader(release, tenant):
    with a_backlog_survives(tenant):
        killed = release.leader()
        release.kubectl("delete", "pod", killed, "--force", "--grace-period=0")
        eventually(lambda: release.leader() != killed)
        prove_live(tenant)

        # The real leader has to step down, and the Lease then has to run out.
        deposed = release.leader()
        release.patch(f"lease/{OPERATOR}", {"spec": {"holderIdentity": "silent"}})
        eventually(lambda: release.get("pod", deposed)["status"]["containerStatuses"][0]["restartCount"])
    assert release.metric("leader") == 1


def test_without_the_operator_a_killed_switch_returns_on_its_last_config_and_no_revoked_key(release, tenant):
    stale = tenant.secret("turnout-default.pod")["credentials.json"]
    revoked, fingerprint = tenant.token("shop"), tenant.get("tsecret/shop")["status"]["keys"]["fingerprint"]
    tenant.kubectl("annotate", "tsecret/shop", "turnout.dev/revoke=1")
    eventually(lambda: tenant.get("tsecret/shop")["status"]["keys"]["fingerprint"] != fingerprint)

    with a_backlog_survives(tenant), release.stopped():
        # As if the kubelet had an old copy of the Secret that still holds the revoked key.
        credentials = json.loads(tenant.secret("turnout-default.pod")["credentials.json"])
        credentials["keys"]["shop"] += json.loads(stale)["keys"]["shop"]
        tenant.patch(
            "secret/turnout-default.pod", {"stringData": {"credentials.json": json.dumps(credentials)}}
        )
        tenant.replace_pod("--grace-period=1")
        with tenant.http() as http:
            assert http.publish("app:shop/probe", revoked) == 401
            assert http.publish("app:shop/probe", tenant.token("shop"), "forwarded") == 202
            assert http.drain("app:billing/probe", tenant.token("billing")) == ["forwarded"]


def test_with_the_operator_stopped_nothing_hangs_and_a_switch_made_again_finds_its_queue(release, tenant):
    def alias():
        with tenant.http() as http:
            assert http.publish("app:shop/tagged", tenant.token("shop"), "hello") == 202
            return http.drain("app:billing/tagged", tenant.token("billing"))

    tagged = route("tagged", "app:shop/tagged", "app:billing/tagged", render={})
    tenant.apply(tagged)
    doomed = Tenant("test-doomed")
    doomed.create()
    doomed.apply(resource("Switch", "default"), *FIRST_EXAMPLE)
    doomed.wait_all_ready()
    before, old_token = alias(), tenant.token("shop")
    assert before[0].startswith("[")

    with a_backlog_survives(tenant), release.stopped():
        doomed.delete()
        for what in ["tsecret/shop", "tswitch/default", "troute/orders", "tsecret/billing"]:
            tenant.kubectl("delete", what, f"--timeout={DEADLINE}s")
        tenant.kubectl("wait", "--for=delete", f"--timeout={DEADLINE}s", POD, f"namespace/{doomed.name}")
        tenant.apply(*FIRST_EXAMPLE, resource("Switch", "default"))
    assert alias() == before
    assert tenant.token("shop") != old_token


def test_upgrade_uninstall_and_reinstall_keep_the_queue(release, tenant, tmp_path):
    newer = shutil.copytree(CHART, tmp_path / "turnout")
    definition = newer / "definitions/routes.yaml"
    definition.write_text(definition.read_text().replace("- troutes\n", "- troutes\n    - newer\n"))

    with a_backlog_survives(tenant):
        before = tenant.incarnation()
        release.install(
            "switches.resources.limits.memory=900Mi", "defaultSwitch.spec.ttl=2h", chart=str(newer)
        )
        assert "newer" in release.get("crd/routes.turnout.dev")["spec"]["names"]["shortNames"]
        eventually(lambda: tenant.incarnation() != before)
        eventually(lambda: release.get("tswitch/default")["spec"]["ttl"] == "2h")
        prove_live(tenant)

        upgraded = tenant.incarnation()
        release.helm("uninstall", "turnout", "--wait")
        eventually(lambda: not release.pods())
        with tenant.http() as http:
            assert http.publish("app:shop/probe", tenant.token("shop")) == 202

        # This time with Roles in two namespaces, and nothing cluster-wide.
        release.install(
            "switches.resources.limits.memory=900Mi", f"watchNamespaces={{{release.name},{tenant.name}}}"
        )
    assert tenant.incarnation() == upgraded
    release.install()
