"""Plugins are containers of the switch pod, and their troubles stay their own."""

from kube import TOOLBOX, built_in, eventually, resource, route
from reach import Pod, allowed
from tenant import POD

CRASHING = {
    "image": TOOLBOX,
    "command": ["sh", "-c", "echo ran >>/state/runs; env; ls /run/turnout/plugins; exit 1"],
    "mounts": [{"path": "/state"}, {"path": "/absent", "configMapName": "absent"}],
}
UNPULLABLE = {"image": "localhost:1/absent:1", "command": ["plugin"]}
SWITCH = {
    "transports": [{"name": "crashing", "plugin": CRASHING}, {"name": "unpullable", "plugin": UNPULLABLE}]
}


def test_broken_plugins_leave_the_switch_in_its_service(tenant):
    assert "plugin-unpullable" in tenant.await_reason("tswitch/default", "PluginDown", "Degraded")
    tenant.start_client("shop")
    tenant.apply(route("later", "app:shop/later", "app:shop/back"))
    tenant.wait_ready("pod/shop", "troute/later")
    tenant.await_service("shop")
    tenant.shell("shop", "turnout send app:shop/later through-the-service")
    assert tenant.shell("shop", "turnout recv app:shop/back --count 1 --wait 60s") == "through-the-service\n"


def test_a_plugin_reaches_any_port_but_no_link_local_address(tenant):
    policies, switch = (
        tenant.get("networkpolicies")["items"],
        Pod(tenant.name, tenant.get(POD)["metadata"]["labels"]),
    )
    assert allowed(policies, switch, "198.51.100.7", 4403, "UDP")
    assert not allowed(policies, switch, "169.254.1.1", 80)


def test_a_rollout_passes_broken_plugins_and_a_plugin_keeps_its_state_and_gets_its_secret(tenant):
    def in_plugin(*command):
        return tenant.kubectl("exec", POD, "-c", "plugin-crashing", "--", *command)

    eventually(lambda: in_plugin("cat", "/state/runs"))
    assert in_plugin("ls", "/run/turnout/plugins").split() == ["crashing"]
    before = tenant.incarnation()

    mended = CRASHING | {
        "command": ["sh", "-c", "env >/state/env; sleep 3600"],
        "config": {"pin": "${secret:radio/pin}"},
    }
    transports = [{"name": "crashing", "plugin": mended}, {"name": "unpullable", "plugin": UNPULLABLE}]
    tenant.apply(built_in("Secret", "radio", stringData={"pin": "pin-7391"}))
    tenant.apply(resource("Switch", "default", transports=transports))

    eventually(lambda: "pin-7391" in in_plugin("cat", "/state/env"))
    assert "ran" in in_plugin("cat", "/state/runs")
    assert tenant.incarnation() != before
    assert "pin-7391" not in str(tenant.get(POD))
    tenant.wait_all_ready()
