"""Fixtures for the whole suite, which `run` starts."""

import contextlib
import os
import signal
import subprocess

import pytest
from far_ends import Mosquitto, Receiver
from harness import HELD_PORTS, Switch
from nats import Cluster
from networks import Network
from plugins import Plugin


@pytest.fixture(autouse=True)
def held_ports():
    with HELD_PORTS:
        yield


@pytest.fixture
def serve(tmp_path_factory):
    """Starts a switch on manifests given as text, as a path or not at all. It ends with the test."""
    switches = []

    def start(manifests=None, *, args=(), env=None, command="serve"):
        switch = Switch(tmp_path_factory.mktemp(command), command, manifests, list(args), env or {})
        switches.append(switch)
        switch.start()
        return switch

    yield start
    for switch in switches:
        switch.stop(signal.SIGKILL)
        print(switch.log())


@pytest.fixture
def spawn():
    """Starts a program with its output piped. It ends with the test, and so does its process group."""
    started = []

    def start(*command, env=None):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0}
        started.append(subprocess.Popen(list(map(str, command)), env=env, **options))
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def network():
    """Makes a network namespace. It ends with the test."""
    made = []

    def make():
        made.append(Network())
        return made[-1]

    yield make
    for each in made:
        each.delete()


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


@pytest.fixture
def mosquitto(tmp_path_factory):
    """Starts a Mosquitto with these further lines of config. It ends with the test."""
    brokers = []

    def start(settings=""):
        brokers.append(Mosquitto(tmp_path_factory.mktemp("mosquitto"), settings))
        brokers[-1].start()
        return brokers[-1]

    yield start
    for broker in brokers:
        for client in broker.clients:
            client.close()
        broker.stop()
        print(broker.log())


@pytest.fixture
def receiver():
    """A webhook receiver."""
    started = Receiver()
    started.start()
    yield started
    started.stop()


@pytest.fixture(scope="session")
def nats(tmp_path_factory):
    """Three NATS servers that no test harms."""
    cluster = Cluster(tmp_path_factory.mktemp("nats"))
    yield cluster
    cluster.close()


@pytest.fixture
def stream(nats):
    """A name for a stream, which is deleted after the test. Ask for it before `serve`."""
    name = f"test-{os.urandom(4).hex()}"
    yield name
    nats.servers[0].request(f"$JS.API.STREAM.DELETE.{name}")
