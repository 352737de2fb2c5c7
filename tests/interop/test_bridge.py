"""One many-to-many Route between a RelayFabric plugin, Mosquitto and a webhook receiver."""

import pytest
from actions import await_empty_queue, await_transport
from harness import eventually
from manifests import manifest


@pytest.mark.parametrize("version", ["3.1.1", "5"])
def test_each_message_reaches_each_other_member_once_whoever_is_away(
    serve, plugin, mosquitto, receiver, version
):
    broker, speakers = mosquitto(), ["radio:valley", "mqtt:valley"]
    transports = [
        {"name": "radio", "plugin": {}},
        broker.transport(version),
        receiver.transport(concurrency=1),
    ]
    switch = serve(
        manifest("Switch", "default", transports=transports)
        # With one attempt, a delivery that spent any on an absent member would be a dead letter.
        + manifest(
            "Route",
            "valley",
            sources=speakers,
            destinations=[*speakers, "hooks:sink"],
            retry={"maxAttempts": 1},
        )
    )
    radio, phone = plugin(switch, "radio"), broker.client("valley")
    await_transport(switch, "mqtt")
    members = {"radio": radio, "mqtt": phone, "hooks": receiver}
    due = {name: [] for name in members}

    def have_heard_all(names):
        for name in names:
            eventually(f"{name} to catch up", lambda name=name: len(members[name].bodies()) >= len(due[name]))
            assert members[name].bodies() == due[name]

    def talk(phase, away=None):
        for speaker, say in [("radio", radio.say), ("mqtt", phone.say)]:
            if speaker == away:
                continue
            # Both speakers say "ok", twice: an equal message is neither a duplicate nor an echo.
            for body in (f"{speaker} {phase}", "ok", "ok"):
                say("valley", body)
                for listener in members.keys() - {speaker}:
                    due[listener].append(body)
            have_heard_all(members.keys() - {away})

    talk("with all there")
    for name, member in [("radio", radio), ("mqtt", broker), ("hooks", receiver)]:
        await_empty_queue(switch)
        member.stop()
        talk(f"without {name}", away=name)
        await_transport(switch, name, up=False)
        member.start()
        have_heard_all(members)
    talk("with all back")

    await_empty_queue(switch)
    have_heard_all(members)
    assert switch.metric("messages_ingress_total") == len(due["hooks"])
    assert switch.metric("messages_egress_total") == sum(map(len, due.values()))
