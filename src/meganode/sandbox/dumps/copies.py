"""Multiplies a dump: each copy has nodes of its own, and the same pods on them. No I/O.

| Objects | In copy 2 |
|---|---|
| A Namespace `shop`, and what is in it | Under the same names, in `shop-copy2` |
| A Node `a`, its volumes and devices, and its DaemonSets' and static pods | `NAME-copy2`, where they were |
| DaemonSets, and the other cluster-wide objects | Shared with the original |

Since names stay as they were within a namespace, so do selectors and most references.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from meganode.kube.workloads import HOSTNAME_LABEL
from meganode.sandbox.dumps.objects import (
    DAEMON_SET,
    REVISION,
    Item,
    Json,
    at,
    derived_uid,
    each,
    well_formed,
)
from meganode.sandbox.dumps.omissions import is_of_its_node

# Of a label's value and a namespace, and so also of a node's name where it is a hostname.
_NAME_LENGTH_MAX = 63
_NAMESPACE_LABEL, _NAME_FIELD = "kubernetes.io/metadata.name", "metadata.name"
_SLICE = "ResourceSlice.resource.k8s.io"
_EMPTY_NAMESPACES = ("kube-public", "kube-node-lease")
_LABEL_FIELDS = frozenset(("labels", "matchLabels", "nodeSelector", "selector", "annotations"))
# These are large, and refer to nothing that a copy renames.
_PLAIN_FIELDS = frozenset(
    (
        *("containers", "initContainers", "containerStatuses", "initContainerStatuses", "conditions"),
        *("data", "binaryData", "images", "tolerations", "volumes", "uncountedTerminatedPods"),
    )
)


class Copier:
    def __init__(self, items: Sequence[Item]) -> None:
        nodes = [item for item in items if item.kind == "Node"]
        self._hosts = {node.name for node in nodes}
        self._hosts |= {node.labels[HOSTNAME_LABEL] for node in nodes if node.labels.get(HOSTNAME_LABEL)}
        # Storage drivers have their own labels for a node's name.
        self._host_labels = {HOSTNAME_LABEL, _NAME_FIELD, "volume.kubernetes.io/selected-node"}
        for node in nodes:
            names = node.name, node.labels.get(HOSTNAME_LABEL)
            self._host_labels.update(label for label, value in node.labels.items() if value in names)
        self._word = _unused_word(items)
        self._pools: set[str] = set()
        self._renamed, self._moved = self._choose(items)
        self._items = [item for item in items if item in self._renamed or item in self._moved]
        self._uids = {item.uid for item in self._items}
        self._volumes = {item.name for item in self._renamed if item.kind == "PersistentVolume"}
        self._namespaces = {item.namespace for item in self._moved}
        self._number = 0

    def copy(self, number: int) -> Iterator[Item]:
        """The original is number 1."""
        self._number = number
        for original in self._items:
            with well_formed(original):
                item = self._copy(original)
            yield item

    def _choose(self, items: Sequence[Item]) -> tuple[set[Item], set[Item]]:
        """Those that a copy renames, and those that it moves to another namespace."""
        shared, renamed = set(), set()
        for item in items:
            with well_formed(item):
                if item.kind == DAEMON_SET and not self._names_its_nodes(at(item.spec, "template", "spec")):
                    shared.add(item.uid)
        daemon_sets = {item.uid for item in items if item.kind == DAEMON_SET} - shared
        for item in items:
            with well_formed(item):
                if self._is_of_a_node(item) and item.controller.get("uid") not in daemon_sets:
                    renamed.add(item)
                elif item.kind == REVISION and item.controller.get("uid") in shared:
                    shared.add(item.uid)
        # A claim that a pod owns is named after it, so the copy's controller makes its own.
        pods = {item.uid for item in renamed if item.kind == "Pod"}
        shared |= {item.uid for item in items if any(owner["uid"] in pods for owner in item.owners)}
        moved = {
            item
            for item in items
            if item.namespace not in ("", *_EMPTY_NAMESPACES) and item.uid not in shared
        } - renamed
        namespaces = {item.namespace for item in moved}
        for item in items:
            with well_formed(item):
                if (item.kind == "Namespace" and item.name in namespaces) or (
                    item.kind == "PersistentVolume" and at(item.spec, "claimRef").get("uid") not in shared
                ):
                    renamed.add(item)
        return renamed, moved

    def _is_of_a_node(self, item: Item) -> bool:
        if item.kind == "Pod":
            # A DaemonSet's pod that is not yet scheduled names its node by an affinity.
            return is_of_its_node(item)
        if item.kind == _SLICE:
            if is_local := "nodeName" in item.spec:
                self._pools.add(item.spec["pool"]["name"])
            return is_local
        is_owned = any(owner["kind"] == "Node" for owner in item.owners)
        return is_owned or item.kind in ("Node", "CSINode.storage.k8s.io")

    def _names_its_nodes(self, pod: Json) -> bool:
        """Such a DaemonSet would not take the copies of its nodes, so it is copied as other workloads are."""
        required = at(pod, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
        return not self._host_labels.isdisjoint(at(pod, "nodeSelector")) or any(
            rule["key"] in self._host_labels and rule["operator"] == "In"
            for term in each(required, "nodeSelectorTerms")
            for rule in (*each(term, "matchExpressions"), *each(term, "matchFields"))
        )

    def _copy(self, original: Item) -> Item:
        item = original.copy()
        self._rewrite(item.body, moves=original in self._moved or not original.namespace)
        if original in self._renamed:
            item.metadata["name"] = self._name(original.name)
        for owner in item.owners:
            if owner["kind"] == "Node" and owner["name"] in self._hosts:
                owner["name"] = self._name(owner["name"])
        if item.kind == "Node":
            for field in ("podCIDR", "podCIDRs", "providerID"):
                item.spec.pop(field, None)
            for field in ("volumesAttached", "volumesInUse"):
                item.status.pop(field, None)
        elif item.kind == "PersistentVolume" and "csi" in item.spec:
            item.spec["csi"]["volumeHandle"] += f"-{self._word}{self._number}"
        elif item.kind == "Service":
            drop_node_ports(item)
        elif item.kind == _SLICE:
            item.spec["pool"]["name"] = self._name(item.spec["pool"]["name"])
        return item

    def _rewrite(self, value: Any, moves: bool) -> None:
        """Renames whatever refers to a node, a namespace, a volume or a UID, by the name of its field."""
        if type(value) is list:
            for member in value:
                self._rewrite(member, moves)
        if type(value) is not dict:
            return
        for field, member in value.items():
            if type(member) is str:
                value[field] = self._field(field, member, moves)
            elif field in _LABEL_FIELDS and type(member) is dict and all(map(_is_text, member.values())):
                value[field] = {label: self._label(label, text, moves) for label, text in member.items()}
            elif field == "values" and type(member) is list and type(value.get("key")) is str:
                value[field] = [self._label(value["key"], text, moves) for text in member]
            elif field == "namespaces" and type(member) is list:
                value[field] = [self._label(_NAMESPACE_LABEL, text, moves) for text in member]
            elif field not in _PLAIN_FIELDS:
                self._rewrite(member, moves)

    def _field(self, field: str, text: str, moves: bool) -> str:
        if field == "uid":
            return derived_uid(text, self._number) if text in self._uids else text
        is_renamed = (
            (field == "namespace" and moves and text in self._namespaces)
            or (field in ("nodeName", "nominatedNodeName") and text in self._hosts)
            or (field == "volumeName" and text in self._volumes)
            or (field == "pool" and text in self._pools)
        )
        return self._name(text) if is_renamed else text

    def _label(self, label: str, text: Any, moves: bool) -> Any:
        if type(text) is not str:
            return text
        if text in self._uids:  # A Job selects its pods by its UID.
            return derived_uid(text, self._number)
        is_host = label in self._host_labels and text in self._hosts
        is_namespace = label == _NAMESPACE_LABEL and moves and text in self._namespaces
        return self._name(text) if is_host or is_namespace else text

    def _name(self, name: str) -> str:
        suffix = f"-{self._word}{self._number}"
        if len(name) + len(suffix) > _NAME_LENGTH_MAX:
            suffix = f"-{hashlib.sha256(name.encode()).hexdigest()[:10]}{suffix}"
            name = name[: _NAME_LENGTH_MAX - len(suffix)].rstrip(".")
        return name + suffix


def drop_node_ports(service: Item) -> bool:
    """Leaves them to kube-apiserver to choose. Returns whether there were any."""
    ports = [port.pop("nodePort", None) for port in each(service.spec, "ports")]
    return any([*ports, service.spec.pop("healthCheckNodePort", None)])


def _is_text(value: object) -> bool:
    return value is None or type(value) is str


def _unused_word(items: Sequence[Item]) -> str:
    """A dump of a cluster that was itself multiplied has names that end in `-copy2`."""
    endings = (
        re.search(r"-(copy[a-z]*)\d+\Z", name) for item in items for name in (item.name, item.namespace)
    )
    used, word = {ending[1] for ending in endings if ending}, "copy"
    while word in used:
        word += "x"
    return word
