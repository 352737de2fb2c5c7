"""A namespace with a Switch, and its clients."""

import base64
import contextlib
import http.client
import json
import ssl
from collections.abc import Iterator

from kube import IMAGE, TOOLBOX, Json, Namespace, eventually, resource, restricted_pod, route

POD = "pod/turnout-default-0"
FIRST_EXAMPLE = (
    route("orders", "app:shop", "app:billing"),
    resource("SwitchSecret", "shop"),
    resource("SwitchSecret", "billing"),
)


class Http:
    """One connection to the HTTP API."""

    def __init__(self, port: int, authority: str) -> None:
        context = ssl.create_default_context(cadata=authority)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        self.connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=30)

    def post(self, path: str, token: str, body: str = "") -> tuple[int, Json]:
        self.connection.request("POST", f"/v1/{path}", body, {"Authorization": f"Bearer {token}"})
        response = self.connection.getresponse()
        return response.status, json.loads(response.read() or "{}")

    def publish(self, address: str, token: str, body: str = "") -> int:
        """Leave the body out where a refusal is expected: the switch would close the connection."""
        return self.post(f"publish/{address}", token, body)[0]

    def drain(self, address: str, token: str) -> list[str]:
        """Receives and acknowledges until nothing more comes."""
        bodies: list[str] = []
        while True:
            status, answer = self.post(f"receive/{address}?max=100&wait=1s", token)
            assert status == 200, answer
            if not answer["messages"]:
                return bodies
            bodies += [message["body"] for message in answer["messages"]]
            self.post(
                "ack", token, json.dumps({"receipts": [message["receipt"] for message in answer["messages"]]})
            )


class Tenant(Namespace):
    def secret(self, name: str) -> dict[str, str]:
        return {
            entry: base64.b64decode(value).decode()
            for entry, value in self.get("secret", name)["data"].items()
        }

    def token(self, switch_secret: str) -> str:
        return self.secret(f"{switch_secret}-turnout")["token"]

    def wait_all_ready(self) -> None:
        self.wait_ready("turnout", "--all")

    @contextlib.contextmanager
    def http(self) -> Iterator[Http]:
        with self.forwarded(POD, 8880) as port:
            yield Http(port, self.secret("turnout-default.pod")["ca.crt"])

    def incarnation(self) -> tuple[str, int]:
        """Changes when the switch restarts."""
        pod = self.get(POD)
        statuses = {status["name"]: status for status in pod["status"]["containerStatuses"]}
        return pod["metadata"]["uid"], statuses["switch"]["restartCount"]

    def replace_pod(self, *flags: str) -> None:
        old = self.incarnation()
        self.kubectl("delete", POD, *flags)
        eventually(lambda: self.incarnation() != old)
        self.wait_ready(POD)

    def start_client(self, name: str, claim: str | None = None) -> None:
        """A shell with the `turnout` command, the SwitchSecret `name`, and perhaps a claim at /data."""
        volumes: list[Json] = [
            {"name": "tools", "emptyDir": {}},
            {"name": "turnout", "secret": {"secretName": f"{name}-turnout"}},
        ]
        if claim:
            volumes.append({"name": "data", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
        mounts = [{"name": volume["name"], "mountPath": f"/{volume['name']}"} for volume in volumes]
        env = {
            "PATH": "/bin:/tools",
            "TURNOUT_SERVER": "turnout-default:8900",
            "TURNOUT_KEY_FILE": "/turnout/keys",
            "TURNOUT_CA_FILE": "/turnout/ca.crt",
        }
        install = {
            "name": "install",
            "image": IMAGE,
            "args": ["plugin-install", "/tools"],
            "volumeMounts": mounts,
        }
        shell: Json = {
            "name": "shell",
            "image": TOOLBOX,
            "command": ["sleep", "3600"],
            "volumeMounts": mounts,
        }
        shell["env"] = [{"name": key, "value": value} for key, value in env.items()]
        labels = {"turnout.dev/client": name}
        self.apply(
            restricted_pod(name, labels, initContainers=[install], containers=[shell], volumes=volumes)
        )

    def await_service(self, client: str) -> None:
        """Kube-proxy learns of the switch's pod a moment after it is Ready, and a command dials only once."""
        eventually(lambda: self.shell(client, "nc -w 2 turnout-default 8898 -e true; echo reached"))

    def shell(self, pod: str, script: str) -> str:
        return self.kubectl("exec", pod, "-c", "shell", "--", "sh", "-ec", script)
