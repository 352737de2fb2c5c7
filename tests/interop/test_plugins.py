"""Plugins built on RelayFabric's published SDK, unmodified."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import PATIENCE, REPOSITORY, eventually, program

EXAMPLE = REPOSITORY / "examples" / "plugin"


def manifests(plugin="{}", route=""):
    return f"""
apiVersion: turnout.dev/v1alpha1
kind: Switch
metadata: {{name: default}}
spec: {{transports: [{{name: radio, plugin: {plugin}}}, {{name: chat, plugin: {{}}}}]}}
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {{name: all}}
spec:
  sources: &all ["app:desk", "radio:valley", "chat:group:wardens"]
  destinations: *all
  {route}
"""


def take(switch, count=1):
    taken = []

    def more():
        taken.extend(switch.post("receive/app:desk?max=1000&wait=1s&lease=1h")["messages"])
        return len(taken) >= count

    eventually("messages from the plugin", more)
    return taken


def written(folder):
    return [file.read_text() for file in sorted(folder.glob("out/*.txt"))]


def test_the_example_carries_files_both_ways_and_obeys_shutdown(serve):
    path = f"{Path(program('relayfabric')).parent}:{os.environ['PATH']}"
    switch = serve(EXAMPLE / "switch.yaml", env={"PATH": path, "PYTHONPATH": str(EXAMPLE)})
    notes = switch.directory / "messages" / "notes"
    switch.post("publish/app:desk", "river is rising 日本語".encode())
    assert eventually("the file", lambda: written(notes)) == ["river is rising 日本語"]

    (notes / "ada.txt").write_text("bridge is closed")
    (notes / "ada.txt").rename(notes / "in" / "ada.txt")
    (message,) = take(switch)
    assert (message["source"], message["kind"], message["body"]) == (
        "folder:notes",
        "text",
        "bridge is closed",
    )
    assert switch.stop() == 0
    assert not switch.logged("the plugin is not running; starting it again")


def test_a_plugin_that_obeys_shutdown_gets_to_run_its_exit_handlers(serve):
    script = (
        "import atexit, os, runpy, time;"
        "atexit.register(lambda: (time.sleep(0.2), os.mkdir('saved')));"
        "runpy.run_module('folder', run_name='__main__')"
    )
    python = str(Path(program("relayfabric")).with_name("python3"))
    spec = {"command": [python, "-c", script], "config": {"directory": ".", "endpoints": []}}
    switch = serve(manifests(json.dumps(spec)), env={"PYTHONPATH": str(EXAMPLE)})
    eventually("the plugin to connect", lambda: switch.metric('plugin_up{plugin="radio"}') == 1)
    assert switch.stop() == 0
    assert (switch.directory / "saved").exists()


def test_a_burst_arrives_in_order_and_the_sdk_exits_cleanly_on_drain(serve, plugin):
    switch = serve(manifests())
    radio, chat = plugin(switch, "radio"), plugin(switch, "chat")
    bodies = [str(number % 250) for number in range(500)]
    for body in bodies:
        radio.say("valley", body)
    assert [message["body"] for message in take(switch, 500)] == bodies
    eventually("the other plugin to have all", lambda: len(chat.bodies()) >= 500)
    assert switch.stop() == 0
    assert (radio.process.wait(PATIENCE), chat.process.wait(PATIENCE)) == (0, 0)
    assert (chat.bodies(), radio.bodies()) == (bodies, [])
    assert {frame["endpoint"] for frame in chat.received()} == {"group:wardens"}


def test_capabilities_shape_what_each_plugin_is_sent(serve, plugin):
    switch = serve(manifests(route="render: {tag: none}"))
    radio, chat = plugin(switch, "radio", max_payload=30), plugin(switch, "chat", attachments=True)
    picture = [("p.png", "image/png", b"\x89PNG")]
    chat.say("group:wardens", "look", files=picture)
    chat.say("group:wardens", "é" * 16)
    eventually("both", lambda: len(radio.bodies()) == 2)
    assert radio.bodies() == ["look\n[attachment omitted]", "é" * 13 + "…"]

    radio.say("valley", "seen", files=picture, priority="high", created_at_epoch=1767225600.25)
    (frame,) = eventually("the picture", chat.received)
    assert frame["attachments"] == [{"filename": "p.png", "mime": "image/png", "data": "89504e47"}]
    eventually("the gauge", lambda: switch.metric('plugin_gauge{name="last_body",plugin="radio"}') == 4)


def test_the_sdk_answers_pings_and_its_backlog_waits_while_it_is_away(serve, plugin):
    switch = serve(manifests("{ping: true, timeout: 3s}"))
    radio = plugin(switch, "radio")
    # Without pongs it would be dropped after 4.5 s, and exit.
    with pytest.raises(subprocess.TimeoutExpired):
        radio.process.wait(5)
    radio.stop()
    for body in ("one", "two"):
        switch.post("publish/app:desk", body.encode())
    radio.start()
    eventually("the backlog", lambda: radio.bodies() == ["one", "two"])
    assert switch.metric("retries_total") == 0


def test_plugin_run_follows_the_switch_through_a_crash(serve, tmp_path_factory):
    pod = tmp_path_factory.mktemp("pod")
    subprocess.run([os.environ["TURNOUT_BIN"], "plugin-install", pod / "bin"], check=True)
    run = [
        pod / "bin" / "turnout",
        "plugin-run",
        "--name",
        "radio",
        "--socket",
        pod / "radio" / "plugin.sock",
    ]
    supervisor = subprocess.Popen([*run, "--", program("relayfabric"), EXAMPLE / "folder.py"])
    try:
        config = {"directory": str(pod), "endpoints": ["valley"]}
        switch = serve(manifests(json.dumps({"config": config})), args=["--plugin-dir", str(pod)])
        switch.post("publish/app:desk", b"before")
        eventually("the first", lambda: written(pod / "valley") == ["before"])
        switch.crash_and_restart()
        switch.post("publish/app:desk", b"after")
        eventually("the second", lambda: written(pod / "valley")[-1] == "after")
    finally:
        supervisor.terminate()
        assert supervisor.wait(PATIENCE) == 0
        (pod / "bin" / "turnout").unlink()
