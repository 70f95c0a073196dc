"""What the pods of some nodes have been given. No I/O."""

from collections.abc import Iterable

from meganode.fleet.pods import needs
from meganode.fleet.pods.predicates import Demand, Offer, Port, demand_of
from meganode.kube.types import objects_pb2 as pb
from meganode.wire import protowire


class NodeInfo:
    """One node's pods, and their sums."""

    __slots__ = ("is_listed", "offer", "offer_version", "pods", "used")

    def __init__(self, *, is_listed: bool) -> None:
        # Whether `pods` has those that came before the ledger followed the node.
        self.is_listed = is_listed
        self.offer: Offer | None = None
        self.offer_version = 0
        self.pods: dict[str, Demand] = {}
        self.used: dict[str, int] = {}

    def ports(self) -> list[Port]:
        return [port for demand in self.pods.values() for port in demand.ports]

    def count(self, demand: Demand, sign: int) -> None:
        for name, amount in demand.allocated.items():
            self.used[name] = self.used.get(name, 0) + sign * amount


class Ledger:
    """A pod holds room from when it is scheduled or admitted until it ends."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeInfo] = {}
        self.follows_all = False
        self.has_listed_all = False
        self._homes: dict[str, NodeInfo] = {}
        # The UIDs of the pods that were admitted, until their statuses show it.
        self._admitted: dict[str, bytes] = {}

    def follow(self, name: str) -> NodeInfo:
        if (node := self.nodes.get(name)) is None:
            node = self.nodes[name] = NodeInfo(is_listed=self.has_listed_all)
        return node

    def has_admitted(self, key: str) -> bool:
        return key in self._admitted

    def admit(self, key: str, pod: bytes, demand: Demand, node: NodeInfo) -> None:
        self._admitted[key] = _uid(pod)
        self.give(key, demand, node)

    def give(self, key: str, demand: Demand, node: NodeInfo) -> None:
        if (before := node.pods.get(key)) is demand:
            return
        if before:
            node.count(before, -1)
        elif key in self._homes:
            self._release(key)
        node.pods[key], self._homes[key] = demand, node
        node.count(demand, 1)

    def update(self, pods: Iterable[tuple[str, bytes | None]]) -> None:
        """Takes pods as they are now, with None for one that is gone."""
        for key, pod in pods:
            if not (pod and self._holds_room(key, pod)) and key in self._homes:
                self._admitted.pop(key, None)
                self._release(key)

    def _holds_room(self, key: str, pod: bytes) -> bool:
        """If it does, it is given what it asks for now."""
        if not (occupancy := needs.occupancy(pod)):
            return False
        name, uid, is_edited, is_deleted = occupancy
        if not (node := self.follow(name) if self.follows_all else self.nodes.get(name)):
            return False
        if needs.is_unscheduled(pod):
            return self._admitted.get(key) == uid
        # Reading a demand is the costly step. Only a resize changes it, and a deleted pod is not resized.
        is_as_admitted = self._admitted.pop(key, None) == uid and not is_edited
        if not (is_as_admitted or (is_deleted and key in node.pods)):
            self.give(key, demand_of(pod), node)
        return True

    def _release(self, key: str) -> None:
        node = self._homes.pop(key)
        node.count(node.pods.pop(key), -1)


def _uid(pod: bytes) -> bytes:
    return protowire.field(pod, pb.Pod.METADATA_FIELD_NUMBER, pb.ObjectMeta.UID_FIELD_NUMBER)
