"""Rotation, revocation, and keys of the user's own."""

import pytest
from kube import DEADLINE, CommandFailed, built_in, eventually, resource, route

LOAD = """
n=0
until [ -e /tmp/stop ]; do
  n=$((n + 1)); turnout send app:shop $n >/dev/null 2>>/tmp/errors || echo $n >>/tmp/errors; sleep 0.05
done
echo $n >/tmp/sent
"""


def keys(tenant, name):
    return tenant.get("tsecret", name)["status"]["keys"]


def test_rotation_under_load_loses_nothing_and_waits_for_the_last_user_of_the_old_key(tenant):
    tenant.patch("tsecret/shop", {"spec": {"rotation": {"overlap": "4s"}}})
    tenant.start_client("shop")
    tenant.wait_ready("pod/shop", "tsecret/shop")
    tenant.await_service("shop")
    before, old_token = tenant.incarnation(), tenant.token("shop")
    # Like an EDRI application, this receiver reads its key once and stays connected.
    lingering = tenant.shell("shop", "turnout recv app:shop/idle >/dev/null 2>&1 & echo $!").strip()
    tenant.shell("shop", f"({LOAD}) >/dev/null 2>&1 &")

    tenant.kubectl("annotate", "tsecret/shop", "turnout.dev/rotate=1")
    address = tenant.get("pod/shop")["status"]["podIP"]
    eventually(lambda: any(address in peer for peer in keys(tenant, "shop")["oldKeyPeers"]))
    new_token = tenant.token("shop")
    eventually(lambda: tenant.shell("shop", "cat /turnout/token") == new_token != old_token)
    tenant.shell("shop", "sleep 6")
    assert keys(tenant, "shop")["stage"] == "Retiring", (
        "the overlap has passed, but a peer still holds the key"
    )

    tenant.shell("shop", f"kill {lingering}")
    eventually(lambda: keys(tenant, "shop")["stage"] == "Stable")
    sent = int(eventually(lambda: tenant.shell("shop", "touch /tmp/stop; cat /tmp/sent")))
    assert tenant.shell("shop", "cat /tmp/errors") == ""
    with tenant.http() as http:
        assert http.drain("app:billing", tenant.token("billing")) == [str(n + 1) for n in range(sent)]
        assert http.publish("app:shop", old_token) == 401
    assert tenant.incarnation() == before
    eventually(lambda: "KeyRetired" in tenant.event_reasons("shop"))
    stages = [reason for reason in tenant.event_reasons("shop") if reason.startswith("Key")]
    assert stages == ["KeyDistributing", "KeyIssued", "KeyRetired"]


def test_revoking_cuts_tokens_and_connections(tenant):
    tenant.start_client("billing")
    tenant.wait_ready("pod/billing")
    tenant.await_service("billing")
    thief = (
        "turnout recv app:billing --key-file /tmp/stolen --give-up-after 1s >/tmp/received || touch /tmp/cut"
    )
    tenant.shell("billing", f"cp /turnout/keys /tmp/stolen; ({thief}) >/dev/null 2>&1 &")
    old, fingerprint = tenant.token("billing"), keys(tenant, "billing")["fingerprint"]
    with tenant.http() as http:
        http.publish("app:shop", tenant.token("shop"), "connected")
        eventually(lambda: "connected" in tenant.shell("billing", "cat /tmp/received"))

        tenant.kubectl("annotate", "tsecret/billing", "turnout.dev/revoke=leaked")
        eventually(lambda: keys(tenant, "billing")["fingerprint"] != fingerprint)
        assert http.post("receive/app:billing", old)[0] == 401
        http.publish("app:shop", tenant.token("shop"), "private")
        assert http.drain("app:billing", tenant.token("billing")) == ["private"]
        eventually(lambda: tenant.shell("billing", "ls /tmp/cut"))


def test_a_schedule_rotates_and_deletion_revokes(tenant):
    tenant.apply(resource("SwitchSecret", "timed", rotation={"every": "3s", "overlap": "1h"}))
    tenant.apply(route("timed", "app:timed", "app:billing/timed"))
    tenant.wait_all_ready()
    eventually(lambda: keys(tenant, "timed")["stage"] == "Retiring")
    token = tenant.token("timed")
    with tenant.http() as http:
        assert http.publish("app:timed", token) == 202
        tenant.kubectl("delete", "tsecret/timed")
        eventually(lambda: http.publish("app:timed", token) == 401)
    tenant.kubectl("wait", "--for=delete", f"--timeout={DEADLINE}s", "secret/timed-turnout")


def test_an_existing_secret_is_followed(tenant):
    def own(text):
        tenant.apply(built_in("Secret", "own-keys", stringData={"keys": text}))

    def token_for(key):
        return eventually(lambda: tenant.secret("own-turnout")["keys"] == f"{key}\n" and tenant.token("own"))

    tenant.apply(resource("SwitchSecret", "own", existingSecret={"name": "own-keys"}))
    tenant.apply(route("own", "app:own", "app:billing/own"))
    assert "no Secret own-keys" in tenant.await_reason("tsecret/own", "NoKey")
    with tenant.http() as http:
        own(f"\ufeff# saved on Windows\r\n{'a' * 32}\r\n")
        first = token_for("a" * 32)
        assert http.publish("app:own", first) == 202
        own("b" * 32)
        second = token_for("b" * 32)
        assert (http.publish("app:own", first), http.publish("app:own", second)) == (401, 202)
        own("short")
        assert "at least 32" in tenant.await_reason("tsecret/own", "NoKey")
        assert http.publish("app:own", second) == 401


def test_a_borrowed_key_stays_with_its_owner_under_a_new_leader(release, tenant):
    tenant.apply(resource("SwitchSecret", "borrower", existingSecret={"name": "shop-turnout"}))
    assert "operator's own" in tenant.await_reason("tsecret/borrower", "NoKey")
    tenant.apply(built_in("Secret", "borrowed", stringData={"keys": tenant.secret("shop-turnout")["keys"]}))
    tenant.apply(resource("SwitchSecret", "borrower", existingSecret={"name": "borrowed"}))
    assert "same key" in tenant.await_reason("tsecret/borrower", "Invalid")
    release.kubectl("delete", "pod", release.leader())
    tenant.apply(route("afterwards", "app:shop/afterwards", "app:billing/afterwards"))
    tenant.wait_ready("troute/afterwards")
    with tenant.http() as http:
        assert http.publish("app:shop/afterwards", tenant.token("shop")) == 202
    assert "same key" in tenant.await_reason("tsecret/borrower", "Invalid")
    assert tenant.kubectl("get", "secret/borrower-turnout", "--ignore-not-found") == ""


def test_a_generated_key_stays_revoked_after_a_change_to_a_missing_secret_and_back(tenant):
    tenant.apply(resource("SwitchSecret", "fickle"))
    tenant.wait_ready("tsecret/fickle")
    old = tenant.token("fickle")
    tenant.patch("tsecret/fickle", {"spec": {"existingSecret": {"name": "missing"}}})
    tenant.await_reason("tsecret/fickle", "NoKey")
    tenant.patch("tsecret/fickle", {"spec": {"existingSecret": None}})
    tenant.await_reason("tsecret/fickle", "Live")
    with tenant.http() as http:
        assert http.publish("app:fickle", old) == 401
        assert http.publish("app:fickle", tenant.token("fickle")) == 404, "let in, but it has no Route"


def test_no_key_is_on_the_data_volume(tenant):
    tenant.apply(resource("SwitchSecret", "reader"))
    tenant.start_client("reader", claim="data-turnout-default-0")
    tenant.wait_ready("pod/reader", "tsecret/reader")
    assert tenant.shell("reader", f"grep -l {keys(tenant, 'reader')['fingerprint']} $(find /data -type f)")
    # The key as text and, without its padded end, as base64.
    for spelling in [
        "$(cat /turnout/keys)",
        "$(head -c 63 /turnout/keys | base64 -w0)",
        "$(cat /turnout/token)",
    ]:
        with pytest.raises(CommandFailed, match="exit code 1"):
            tenant.shell("reader", f'grep -lF "{spelling}" $(find /data -type f)')
