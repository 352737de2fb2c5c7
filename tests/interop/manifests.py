"""Manifests as text, which add up with `+`."""

import json
from typing import Any


def manifest(kind: str, name: str, **spec: Any) -> str:
    """One YAML document. A Secret's `spec` is its entries."""
    version, content = ("v1", "stringData") if kind == "Secret" else ("turnout.dev/v1alpha1", "spec")
    document = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, content: spec}
    return f"---\n{json.dumps(document)}\n"


def route(name: str = "main", source: str = "app:in", to: str = "app:out", **spec: Any) -> str:
    """`source` and `to` may each be several addresses, with spaces between."""
    return manifest("Route", name, sources=source.split(), destinations=to.split(), **spec)


def key_of(name: str) -> bytes:
    return f"{name}-key-0123456789abcdef0123456789abcdef".encode()


def switch_secret(name: str, *keys: bytes, **spec: Any) -> str:
    lines = b"\n".join(keys or [key_of(name)]).decode()
    return manifest("SwitchSecret", name, **spec) + manifest("Secret", f"{name}-turnout", keys=lines)


def on_jetstream(urls: list[str], stream: str, replicas: int = 3, **more: Any) -> dict[str, Any]:
    return {
        "replicas": replicas,
        "store": {"jetstream": {"urls": urls, "stream": stream, "size": "1Gi", **more}},
    }
