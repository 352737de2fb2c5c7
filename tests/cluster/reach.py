"""Kubernetes' NetworkPolicy rules, applied to the generated objects: the test node does not enforce them."""

import ipaddress
from dataclasses import dataclass, field

from kube import Json


@dataclass
class Pod:
    namespace: str
    labels: dict[str, str]
    named_ports: dict[str, int] = field(default_factory=dict)


Peer = Pod | str  # a pod, or an address outside the cluster


def selects(selector: Json, labels: dict[str, str]) -> bool:
    def holds(term: Json) -> bool:
        present, listed = term["key"] in labels, labels.get(term["key"]) in term.get("values", [])
        return {"Exists": present, "DoesNotExist": not present, "In": listed, "NotIn": not listed}[
            term["operator"]
        ]

    exact = selector.get("matchLabels", {}).items() <= labels.items()
    return exact and all(holds(term) for term in selector.get("matchExpressions", []))


def names(entry: Json, peer: Peer, home: str) -> bool:
    if isinstance(peer, str):
        block = entry.get("ipBlock")
        if block is None:
            return False
        inside = [
            ipaddress.ip_address(peer) in ipaddress.ip_network(c)
            for c in [block["cidr"], *block.get("except", [])]
        ]
        return inside[0] and not any(inside[1:])
    if "ipBlock" in entry:
        return False
    namespaces = entry.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": home}})
    in_namespace = selects(namespaces, {"kubernetes.io/metadata.name": peer.namespace})
    return in_namespace and selects(entry.get("podSelector", {}), peer.labels)


def opens(entry: Json, listener: Peer, port: int, protocol: str) -> bool:
    first: int | str = entry.get("port", port)
    if isinstance(first, str):
        first = listener.named_ports.get(first, -1) if isinstance(listener, Pod) else -1
    return bool(entry["protocol"] == protocol and first <= port <= entry.get("endPort", first))


def allowed(policies: list[Json], source: Peer, target: Peer, port: int, protocol: str = "TCP") -> bool:
    """A connection needs the source's egress and the target's ingress, where a policy isolates them."""

    def passes(pod: Peer, direction: str, side: str, other: Peer) -> bool:
        if isinstance(pod, str):
            return True
        local = [policy["spec"] for policy in policies if policy["metadata"]["namespace"] == pod.namespace]
        isolating = [
            spec
            for spec in local
            if direction in spec["policyTypes"] and selects(spec["podSelector"], pod.labels)
        ]
        return not isolating or any(
            (not rule.get(side) or any(names(entry, other, pod.namespace) for entry in rule[side]))
            and (
                not rule.get("ports") or any(opens(entry, target, port, protocol) for entry in rule["ports"])
            )
            for spec in isolating
            for rule in spec.get(direction.lower(), [])
        )

    return passes(source, "Egress", "to", target) and passes(target, "Ingress", "from", source)
