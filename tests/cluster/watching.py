"""Creates Routes and sees them turn Ready with no process started in between, through `kubectl proxy`."""

import contextlib
import http.client
import json
import subprocess
from collections.abc import Iterator

from kube import DEADLINE, Json, Namespace


class Api:
    def __init__(self, port: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE)

    def open(self, path: str, body: Json | None = None) -> http.client.HTTPResponse:
        """A POST if there is a body, and otherwise a GET."""
        method, text = ("POST", json.dumps(body).encode()) if body else ("GET", None)
        self.connection.request(method, path, text, {"Content-Type": "application/json"})
        response = self.connection.getresponse()
        assert response.status < 300, response.read()
        return response


class Routes:
    def __init__(self, port: int, namespace: str) -> None:
        self.port = port
        self.path = f"/apis/turnout.dev/v1alpha1/namespaces/{namespace}/routes"
        self.api = Api(port)
        version = json.load(self.api.open(f"{self.path}?limit=1"))["metadata"]["resourceVersion"]
        self.events = Api(port).open(f"{self.path}?watch=true&resourceVersion={version}")

    def create_and_await(self, route: Json) -> None:
        self.api.open(self.path, route).read()
        for line in self.events:
            seen = json.loads(line)["object"]
            conditions = {
                each["type"]: each["status"] for each in seen.get("status", {}).get("conditions", [])
            }
            if seen["metadata"]["name"] == route["metadata"]["name"] and conditions.get("Ready") == "True":
                return
        raise AssertionError("the watch ended")


@contextlib.contextmanager
def proxy() -> Iterator[int]:
    with subprocess.Popen(["kubectl", "proxy", "--port=0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline().rsplit(":", 1)[1])
        finally:
            process.kill()


@contextlib.contextmanager
def ready_routes(namespace: Namespace) -> Iterator[Routes]:
    with proxy() as port:
        yield Routes(port, namespace.name)
