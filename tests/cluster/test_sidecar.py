"""Injected sidecars, and the webhook that injects them."""

import base64
import json

import pytest
import yaml
from kube import DEADLINE, REPOSITORY, TOOLBOX, CommandFailed, as_list, built_in, eventually, resource

SIDECAR = "turnout-sidecar"


def example(name):
    text = (REPOSITORY / "examples/sidecar" / name).read_text()
    return list(yaml.safe_load_all(text.replace("busybox:1.37", TOOLBOX)))


def pod(secret, annotations=None, **spec):
    template = example("deployment.yaml")[0]["spec"]["template"]
    wanted = built_in("Pod", "trial", spec=template["spec"] | spec)
    labels = {"turnout.dev/sidecar": secret} if secret else {}
    wanted["metadata"] |= {"labels": labels, "annotations": annotations or {}}
    return wanted


def admitted(namespace, wanted):
    """The pod as admission, with the restricted level enforced, would store it."""
    command = ["create", "--dry-run=server", "-o", "json", "-f", "-"]
    return json.loads(namespace.kubectl(*command, stdin=as_list(wanted)))


def drain(tenant):
    with tenant.http() as http:
        return http.drain("app:billing", tenant.token("billing"))


def test_no_request_fails_while_the_switch_is_replaced_and_the_key_rotated(tenant):
    tenant.patch("tsecret/shop", {"spec": {"rotation": {"overlap": "1s"}}})
    tenant.apply(*example("deployment.yaml"))

    def said():
        return tenant.kubectl("logs", "deployment/shop", "-c", "shop").splitlines()

    eventually(said)
    old_token = tenant.token("shop")
    tenant.kubectl("annotate", "tsecret/shop", "turnout.dev/rotate=1")
    tenant.replace_pod()
    # The old key is retired only once the sidecar has moved to the new one.
    eventually(lambda: "KeyRetired" in tenant.event_reasons("shop"))
    assert tenant.token("shop") != old_token
    so_far = len(said())
    eventually(lambda: len(said()) > so_far + 3)

    answered = said()
    (running,) = tenant.get("pods", "-l", "app=shop")["items"]
    tenant.kubectl("delete", "deployment/shop", "--cascade=foreground")
    arrived = drain(tenant)
    assert arrived == [f"order {n + 1}" for n in range(len(arrived))]
    assert arrived[: len(answered)] == answered
    assert running["status"]["initContainerStatuses"][0]["restartCount"] == 0


def test_jobs_that_publish_and_exit_complete_with_an_outbox_and_without(tenant):
    claim, with_outbox = example("job.yaml")
    _, plain = example("job.yaml")
    plain["metadata"]["name"] = "plain"
    del plain["spec"]["template"]["metadata"]["annotations"], plain["spec"]["template"]["spec"]["volumes"]
    tenant.apply(claim, with_outbox, plain)
    tenant.kubectl("wait", "--for=condition=Complete", f"--timeout={DEADLINE}s", "job/stocktake", "job/plain")
    assert sorted(drain(tenant)) == [f"shelf {n}" for n in (1, 1, 2, 2, 3, 3)]


def test_the_key_is_mounted_in_the_sidecar_alone_and_a_copy_of_the_pod_gets_no_second_one(tenant):
    once = admitted(tenant, pod("shop"))
    (sidecar,), (application,) = once["spec"]["initContainers"], once["spec"]["containers"]
    assert (sidecar["name"], sidecar["restartPolicy"]) == (SIDECAR, "Always")
    assert SIDECAR in [mount["name"] for mount in sidecar["volumeMounts"]]
    assert SIDECAR not in [mount["name"] for mount in application.get("volumeMounts", [])]
    assert once["metadata"]["labels"]["turnout.dev/client"] == "shop"
    assert admitted(tenant, once)["spec"] == once["spec"]


def test_a_pod_is_denied_another_namespace_s_key_and_an_outbox_that_dies_with_it(tenant, release):
    tenant.apply(resource("SwitchSecret", "tenants-own"))
    with pytest.raises(CommandFailed, match=f'namespace {release.name} has none called "tenants-own"'):
        admitted(release, pod("tenants-own"))
    with pytest.raises(CommandFailed, match="dies with the pod"):
        admitted(
            tenant, pod("shop", {"turnout.dev/outbox": "box"}, volumes=[{"name": "box", "emptyDir": {}}])
        )


def test_the_webhook_renews_its_certificate_and_the_trust_in_it_while_running(tenant, release):
    def stored():
        entry = release.get("secret", "turnout-webhook")["data"]["certificates.json"]
        return json.loads(base64.b64decode(entry))

    configuration = f"mutatingwebhookconfiguration/turnout-webhook.{release.name}"
    pods, due = release.pods(), stored()
    due["server"]["renewAt"] = "2000-01-01T00:00:00Z"
    release.patch("secret/turnout-webhook", {"stringData": {"certificates.json": json.dumps(due)}})
    distrust = [{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]
    release.kubectl("patch", configuration, "--type=json", "-p", json.dumps(distrust))
    eventually(lambda: stored()["server"]["certificate"] != due["server"]["certificate"])
    eventually(lambda: admitted(tenant, pod("shop"))["spec"]["initContainers"])
    assert release.pods() == pods


def test_with_the_operator_stopped_only_pods_that_ask_for_a_sidecar_wait(tenant, release):
    with release.stopped():
        assert "initContainers" not in admitted(tenant, pod(None))["spec"]
        with pytest.raises(CommandFailed, match="failed calling webhook"):
            admitted(tenant, pod("shop"))
    eventually(lambda: admitted(tenant, pod("shop"))["spec"]["initContainers"])
