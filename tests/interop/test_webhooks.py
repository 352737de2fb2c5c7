"""Webhooks and CloudEvents, as the Standard Webhooks library and the CloudEvents SDK see them."""

import base64
import json
import os
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone

import pytest
from actions import await_empty_queue, await_transport
from cloudevents.core.bindings.http import HTTPMessage, from_http_event, to_binary_event, to_structured_event
from cloudevents.core.v1.event import CloudEvent
from harness import PATIENCE, REPOSITORY, free_port
from manifests import manifest, route
from standardwebhooks import Webhook, WebhookVerificationError

EXAMPLES = REPOSITORY / "examples"
NOON = datetime(2026, 5, 4, 12, 0, 0, 123456, UTC)
EVENTS = [
    CloudEvent(
        {
            "id": str(number),
            "source": "https://example.org/a%20b?c=d",
            "type": "org.example.test",
            "time": NOON,
        }
        | attributes,
        data,
    )
    for number, (attributes, data) in enumerate(
        [
            (
                {"datacontenttype": "application/json", "dataschema": "urn:schema"},
                {"price": 1.10, "tags": ["é", None]},
            ),
            ({"subject": 'Euro € 😀 "100%"\n', "traceparent": "00-ab-cd-01"}, {"no": "content type"}),
            ({"datacontenttype": "text/plain; charset=utf-8"}, "two\nlines, 日本語"),
            ({"datacontenttype": "application/octet-stream"}, bytes(range(256))),
            ({"time": NOON.astimezone(timezone(timedelta(hours=5, minutes=30)))}, None),
        ]
    )
]


def to_sink(receiver, **endpoint):
    return manifest("Switch", "default", transports=[receiver.transport(**endpoint)])


def publish(switch, mode):
    """Returns the answer for each of the events."""
    if mode == "batch":
        batch = json.dumps([json.loads(to_structured_event(event).body) for event in EVENTS]).encode()
        return switch.post("publish/app:shop", batch, {"Content-Type": "application/cloudevents-batch+json"})[
            "results"
        ]
    messages = map(to_binary_event if mode == "binary" else to_structured_event, EVENTS)
    # With no Content-Type at all, urllib would make one up.
    return [
        switch.post("publish/app:shop", message.body, {"content-type": ""} | message.headers)
        for message in messages
    ]


def assert_all_came_out_equal(receiver):
    received = [
        from_http_event(HTTPMessage(request.headers, request.body))
        for request in receiver.await_requests(len(EVENTS))
    ]
    received.sort(key=CloudEvent.get_id)
    assert [(event.get_attributes(), event.get_data()) for event in received] == [
        (event.get_attributes(), event.get_data()) for event in EVENTS
    ]


@pytest.mark.parametrize("mode", ["binary", "structured", "batch"])
def test_events_come_out_equal_and_only_once_in_whichever_mode_they_are_resent(serve, receiver, mode):
    switch = serve(to_sink(receiver) + route("events", "app:shop", "hooks:sink"))
    assert [answer["deliveries"] for answer in publish(switch, mode)] == [1] * len(EVENTS)
    for again in ("binary", "structured", "batch"):
        assert all(answer["duplicate"] for answer in publish(switch, again))
    await_empty_queue(switch)
    assert_all_came_out_equal(receiver)


def test_events_stay_equal_through_mqtt_5_and_a_second_switch(serve, mosquitto, receiver):
    broker = mosquitto()
    transports = [broker.transport(), receiver.transport()]
    far = serve(
        manifest("Switch", "default", transports=transports) + route("events", "mqtt:events", "hooks:sink")
    )
    await_transport(far, "mqtt")
    publish(
        serve(
            manifest("Switch", "default", transports=transports) + route("events", "app:shop", "mqtt:events")
        ),
        "structured",
    )
    assert_all_came_out_equal(receiver)


def test_webhooks_and_services_are_signed_with_every_key(serve, receiver):
    old, new, other = ("whsec_" + base64.b64encode(os.urandom(32)).decode() for _ in range(3))
    switch = serve(
        manifest(
            "Switch",
            "default",
            transports=[receiver.transport(secretName="keys")],
            serviceDelivery={"secretName": "keys"},
        )
        + manifest("Secret", "keys", signingKey=f"{new}\r\n{old}\r\n")
        + manifest(
            "Route",
            "all",
            sources=["app:shop"],
            destinations=["hooks:sink", f"service:localhost:{receiver.port}"],
        )
    )
    accepted = switch.post("publish/app:shop", bytes(range(256)))
    for request in receiver.await_requests(2):
        assert (request.headers["webhook-id"], request.body) == (accepted["id"], bytes(range(256)))
        for key in (old, new):
            Webhook(key).verify(request.body, request.headers, json_parse=False)
        with pytest.raises(WebhookVerificationError):
            Webhook(other).verify(request.body, request.headers, json_parse=False)


def test_the_webhook_example_gets_what_was_sent_before_it_started(serve):
    port, manifests = str(free_port()), (EXAMPLES / "webhook/switch.yaml").read_text()
    switch = serve(manifests.replace("9000", port))
    accepted = switch.post("publish/app:monitor", b"disk is full")
    await_transport(switch, "hooks", up=False)
    key = dict(re.findall(r"(SIGNING_KEY)=(\S+)", manifests))
    with subprocess.Popen(
        [sys.executable, EXAMPLES / "webhook/receiver.py", port], env=key, stdout=subprocess.PIPE, text=True
    ) as example:
        try:
            await_empty_queue(switch)
        finally:
            example.kill()
        assert example.stdout.read() == f"{accepted['id']} b'disk is full'\n"


def test_the_cloudevents_example_gets_its_event_back(serve):
    port = str(free_port())
    switch = serve((EXAMPLES / "cloudevents/switch.yaml").read_text().replace("9001", port))
    command = [sys.executable, EXAMPLES / "cloudevents/round_trip.py", switch.url("http", ""), port]
    printed = subprocess.check_output(command, env={}, text=True, timeout=PATIENCE)
    assert printed == "org.example.order.placed eu/1042 {'total': 25}\n"
