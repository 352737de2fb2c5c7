"""A Switch that moves to JetStream, scales to two replicas, and is restarted under load."""

import re

from kube import NATS, TOOLBOX, built_in, eventually, restricted_pod

STORE = {"jetstream": {"urls": ["nats://nats:4222"], "replication": 1, "size": "1Gi"}}
SIDECAR = "http://127.0.0.1:8880/v1"
# Each prints a line for every request that fails.
PUBLISH = f"""
for n in $(seq 20000); do
  [ -e /tmp/stop ] && break
  wget -qO /dev/null --post-data "m$n" {SIDECAR}/publish/app:shop && echo "sent m$n" || echo FAILED
  sleep 0.02
done
echo stopped; sleep 3600"""
RECEIVE = f"""
for n in $(seq 20000); do
  answer=$(wget -qO- --post-data '' '{SIDECAR}/receive/app:billing?max=100&wait=2s') || echo FAILED
  echo "$answer" | grep -o '"body":"[^"]*"'
  receipts=$(echo "$answer" | grep -o '"receipt":"[^"]*"' | cut -d: -f2 | paste -sd,)
  wget -qO /dev/null --post-data "{{\\"receipts\\": [$receipts]}}" {SIDECAR}/ack || echo FAILED
done"""


def pod(name, labels, **container):
    container |= {"name": name, "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}]}
    return restricted_pod(name, labels, containers=[container], volumes=[{"name": "tmp", "emptyDir": {}}])


def test_a_rolling_restart_of_two_replicas_fails_no_request_through_a_sidecar(tenant):
    tenant.apply(
        pod("nats", {"app": "nats"}, image=NATS, args=["--jetstream", "--store_dir", "/tmp"]),
        built_in("Service", "nats", spec={"selector": {"app": "nats"}, "ports": [{"port": 4222}]}),
    )
    with tenant.http() as api:
        assert api.publish("app:shop", tenant.token("shop"), "on the volume") == 202
    tenant.patch("switch/default", {"spec": {"store": STORE}})
    tenant.kubectl("scale", "switch/default", "--replicas=2")
    eventually(lambda: "holds 1 deliveries" in tenant.await_reason("switch/default", "StoreNotInUse"))
    assert tenant.get("statefulset/turnout-default")["spec"]["replicas"] == 1
    tenant.apply(
        pod("billing", {"turnout.dev/sidecar": "billing"}, image=TOOLBOX, args=["sh", "-c", RECEIVE])
    )
    eventually(lambda: tenant.get("statefulset/turnout-default")["status"]["readyReplicas"] == 2)
    tenant.apply(pod("shop", {"turnout.dev/sidecar": "shop"}, image=TOOLBOX, args=["sh", "-c", PUBLISH]))
    tenant.wait_all_ready()
    eventually(lambda: tenant.get("switch/default")["status"]["replicas"] == 2)
    eventually(lambda: tenant.get("poddisruptionbudget/turnout-default")["status"]["expectedPods"] == 2)

    def log(name):
        return tenant.kubectl("logs", name, "-c", name)

    def pods():
        found = tenant.get("pods", "-l", tenant.get("switch/default")["status"]["selector"])["items"]
        return {each["metadata"]["uid"] for each in found}

    eventually(lambda: '"m1"' in log("billing"))
    old = pods()
    tenant.patch("switch/default", {"spec": {"podAnnotations": {"restarted": "once"}}})
    eventually(lambda: len(pods() - old) == 2)
    tenant.kubectl("rollout", "status", "statefulset/turnout-default")
    count = log("shop").count("sent")
    eventually(lambda: log("shop").count("sent") > count + 20)
    tenant.kubectl("exec", "shop", "-c", "shop", "--", "touch", "/tmp/stop")
    eventually(lambda: "stopped" in log("shop"))

    sent = set(re.findall(r"sent (m\d+)", log("shop"))) | {"on the volume"}
    eventually(lambda: sent <= set(re.findall(r'"body":"(.*)"', log("billing"))))
    assert "FAILED" not in log("shop") + log("billing")
    print(f"{len(sent)} published and received")
