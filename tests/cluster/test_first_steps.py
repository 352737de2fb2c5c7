"""What a new user does after `helm install`."""

import re

from kube import built_in, eventually, resource, route
from tenant import POD, Tenant

WEB_SERVER = r"""
mkdir -p /tmp/cgi-bin
printf '#!/bin/sh\ncat >/tmp/posted\necho Status: 200 OK\necho\n' >/tmp/cgi-bin/events
chmod +x /tmp/cgi-bin/events
httpd -p 8080 -h /tmp >/dev/null 2>&1
"""


def test_messages_from_one_pod_outlive_the_switch_pod_and_reach_another(release):
    home = Tenant(release.name)
    example = re.search(r"<<'YAML'\n(.*?)\nYAML\n", release.notes, re.DOTALL)[1]
    home.kubectl("apply", "-f", "-", stdin=example)
    home.wait_ready("route.turnout.dev/orders", "switchsecret/shop", "switchsecret/billing")
    home.start_client("shop")
    home.start_client("billing")
    home.wait_ready("pod/shop", "pod/billing")
    home.await_service("shop")

    home.shell("shop", "for n in $(seq 50); do turnout send app:shop order-$n; done")
    home.replace_pod()
    home.await_service("billing")
    received = home.shell("billing", "turnout recv app:billing --count 50 --wait 60s")

    assert received.split() == [f"order-{n}" for n in range(1, 51)]
    assert "orders" in home.kubectl("exec", POD, "--", "turnout", "routes")
    home.shell("shop", "for port in 8880 8896 8898 8899 8900; do nc -w 5 turnout-default $port -e true; done")


def test_the_switch_looks_a_service_up_and_posts_to_it(release):
    home = Tenant(release.name)
    home.apply(resource("SwitchSecret", "audit"))
    home.start_client("audit")
    service = built_in(
        "Service",
        "audit",
        spec={"selector": {"turnout.dev/client": "audit"}, "ports": [{"port": 80, "targetPort": 8080}]},
    )
    home.apply(service, route("audit", "app:audit", "service:audit:80/cgi-bin/events"))
    home.wait_ready("pod/audit", "troute/audit")
    home.await_service("audit")
    home.shell("audit", WEB_SERVER)

    home.shell("audit", "turnout send app:audit noted")

    eventually(lambda: home.shell("audit", "cat /tmp/posted") == "noted")


def test_helm_test_carries_a_message(release):
    assert "Succeeded" in release.helm("test", "turnout", "--timeout=150s")
