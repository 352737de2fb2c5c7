"""Fixtures for the whole suite, which `run` starts."""

import signal

import pytest
from harness import Switch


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
