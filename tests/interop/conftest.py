"""Fixtures for the whole suite, which `run` starts."""

import signal

import pytest
from harness import Switch
from plugins import Plugin


@pytest.fixture
def serve(tmp_path_factory):
    """Starts a switch on manifests given as text, as a path or not at all. It ends with the test."""
    switches = []

    def start(manifests=None, *, args=(), env=None):
        switch = Switch(tmp_path_factory.mktemp("switch"), manifests, list(args), env or {})
        switches.append(switch)
        switch.start()
        return switch

    yield start
    for switch in switches:
        switch.stop(signal.SIGKILL)
        print(switch.log())


@pytest.fixture
def plugin():
    """Connects a plugin on RelayFabric's SDK, with these capabilities. It ends with the test."""
    plugins = []

    def start(switch, name, **capabilities):
        plugins.append(Plugin(switch, name, capabilities))
        plugins[-1].start()
        return plugins[-1]

    yield start
    for started in plugins:
        started.kill()
