"""The checks by which a kubelet admits a pod or a resize, in its order and its words. No I/O."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

from meganode.fleet.pods.hooks import Reason
from meganode.kube.registry import amounts
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types import selectors
from meganode.kube.types.partial import partial_message
from meganode.wire import protowire

# Pods of one workload, and nodes of one pool, share an entry.
_SHAPES_MAX = 4096
_OS_LABEL = "kubernetes.io/os"
_ANY_ADDRESS = "0.0.0.0"
_CHECKED_FIRST = ("pods", "cpu", "memory", "ephemeral-storage")
_FAILURES = {
    "NodeAffinity": "node(s) didn't match Pod's node affinity/selector",
    "NodePorts": "node(s) didn't have free ports for the requested pod ports",
    "TaintToleration": "node(s) had taints that the pod didn't tolerate",
}

_CONTAINER = {"name": str, "resources": bytes, "ports": bytes, "restartPolicy": str}
_ALLOCATED = {"name": str, "allocatedResources": bytes}
_DemandInputs = partial_message(
    pb.Pod,
    {
        "spec": {
            "containers": _CONTAINER,
            "initContainers": _CONTAINER,
            "overhead": bytes,
            "resources": bytes,
            "nodeSelector": bytes,
            "affinity": {"nodeAffinity": bytes},
            "tolerations": bytes,
            "os": bytes,
        },
        "status": {
            "containerStatuses": _ALLOCATED,
            "initContainerStatuses": _ALLOCATED,
            "extendedResourceClaimStatus": {"requestMappings": {"resourceName": str}},
        },
    },
)
_NodeInputs = partial_message(
    pb.Node, {"metadata": {"labels": bytes}, "spec": {"taints": bytes}, "status": {"allocatable": bytes}}
)


class Port(NamedTuple):
    address: str
    protocol: str
    number: int

    def conflicts(self, other: "Port") -> bool:
        addresses = (self.address, other.address)
        return self[1:] == other[1:] and (self.address == other.address or _ANY_ADDRESS in addresses)


class Demand(NamedTuple):
    """What a pod asks of its node. Amounts are in millicores for `cpu`, and otherwise in whole units."""

    requests: Mapping[str, int]
    # What the node has given it, which differs only while a resize is pending.
    allocated: Mapping[str, int]
    ports: tuple[Port, ...]
    reads_node_labels: bool
    spec: pb.PodSpec


class Offer(NamedTuple):
    """What admission reads of a node."""

    allocatable: Mapping[str, int]
    taints: tuple[pb.Taint, ...]  # only those with the effect NoExecute
    # An ObjectMeta with labels alone. Few pods need them, and they are smaller undecoded.
    labels: bytes


def demand_of(pod: bytes) -> Demand:
    inputs = _DemandInputs.FromString(pod)
    inputs.DiscardUnknownFields()
    return _demand(inputs.SerializeToString())


@lru_cache(maxsize=_SHAPES_MAX)
def _demand(inputs: bytes) -> Demand:
    pod = pb.Pod.FromString(inputs)
    spec, status = pod.spec, pod.status
    sidecars = [each for each in spec.initContainers if each.restartPolicy == "Always"]
    ports = tuple(
        Port(port.hostIP or _ANY_ADDRESS, port.protocol or "TCP", port.hostPort)
        for container in (*sidecars, *spec.containers)
        for port in container.ports
        if port.hostPort > 0
    )
    from_claims = {each.resourceName for each in status.extendedResourceClaimStatus.requestMappings}
    requests = _requests(spec, from_claims)
    given = {each.name: each for each in (*status.initContainerStatuses, *status.containerStatuses)}
    for container in (*sidecars, *spec.containers):
        if container.name in given and (allocated := given[container.name].allocatedResources):
            container.resources.requests.clear()
            amounts.fill(container.resources.requests, allocated)
    reads_labels = bool(spec.nodeSelector) or spec.HasField("os") or spec.affinity.HasField("nodeAffinity")
    return Demand(requests, _requests(spec, from_claims), ports, reads_labels, spec)


def _requests(spec: pb.PodSpec, from_claims: Collection[str]) -> dict[str, int]:
    found = _in_units(amounts.with_overhead(spec, "requests")) | {"pods": 1}
    order = [*_CHECKED_FIRST, *sorted(found.keys() - _CHECKED_FIRST)]
    return {name: found[name] for name in order if found.get(name) and name not in from_claims}


def _in_units(thousandths: amounts.Amounts) -> dict[str, int]:
    return {name: each if name == "cpu" else -(-each // amounts.ONE) for name, each in thousandths.items()}


def offer_of(node: bytes) -> Offer:
    inputs = _NodeInputs.FromString(node)
    inputs.DiscardUnknownFields()
    taints = (pb.Taint.FromString(each) for each in inputs.spec.taints)
    return Offer(
        _allocatable(inputs.status.SerializeToString()),
        tuple(each for each in taints if each.effect == "NoExecute"),
        inputs.metadata.SerializeToString(),
    )


@lru_cache(maxsize=_SHAPES_MAX)
def _allocatable(status: bytes) -> dict[str, int]:
    return _in_units(amounts.amounts_of(pb.NodeStatus.FromString(status).allocatable))


def refusal(
    pod: bytes, demand: Demand, offer: Offer, used: Mapping[str, int], ports_in_use: Collection[Port]
) -> Reason | None:
    """The first check that the pod fails."""
    spec = demand.spec
    labels_os = _OS_LABEL.encode() in pod
    if not (labels_os or demand.reads_node_labels or demand.ports or offer.taints):
        return _shortage(demand.requests, offer, used)
    labels = dict(pb.ObjectMeta.FromString(offer.labels).labels)
    # A simulated node runs the system that its label names.
    system = labels.get(_OS_LABEL, "linux")
    if (
        labels_os
        and pb.ObjectMeta.FromString(protowire.field(pod, 1)).labels.get(_OS_LABEL, system) != system
    ):
        message = f"Failed to admit pod as the `{_OS_LABEL}` label doesn't match node label"
        return Reason("PodOSSelectorNodeLabelDoesNotMatch", message)
    if spec.HasField("os") and spec.os.name != system:
        return Reason("PodOSNotSupported", "Failed to admit pod as the OS field doesn't match node OS")
    if shortage := _shortage(demand.requests, offer, used):
        return shortage
    if not _selects(spec, pod, labels):
        failed = "NodeAffinity"
    elif any(port.conflicts(other) for port in demand.ports for other in ports_in_use):
        failed = "NodePorts"
    elif not all(any(_tolerates(each, taint) for each in spec.tolerations) for taint in offer.taints):
        failed = "TaintToleration"
    else:
        return None
    return Reason(failed, f"Predicate {failed} failed: {_FAILURES[failed]}")


def resize_refusal(demand: Demand, offer: Offer, used_by_others: Mapping[str, int]) -> Reason | None:
    resizable = {name: demand.requests.get(name, 0) for name in ("cpu", "memory")}
    for name in ("memory", "cpu"):
        if resizable[name] > (capacity := offer.allocatable.get(name, resizable[name])):
            figures = f"{name}, requested: {resizable[name]}, capacity: {capacity}"
            return Reason("Infeasible", f"Node didn't have enough capacity: {figures}")
    shortage = _shortage(resizable, offer, used_by_others)
    return shortage and Reason("Deferred", shortage.message)


def _shortage(requests: Mapping[str, int], offer: Offer, used: Mapping[str, int]) -> Reason | None:
    for name, requested in requests.items():
        capacity = offer.allocatable.get(name)
        if capacity is None:
            # A kubelet passes over an extended resource that it does not know. It always knows its disk,
            # processors and memory, so where a simulated node leaves one out there is no limit.
            if not name.startswith("hugepages-"):
                continue
            capacity = 0
        if requested and requested > capacity - used.get(name, 0):
            figures = f"{name}, requested: {requested}, used: {used.get(name, 0)}, capacity: {capacity}"
            return Reason(f"OutOf{name}", f"Node didn't have enough resource: {figures}")
    return None


def _selects(spec: pb.PodSpec, pod: bytes, labels: Mapping[str, str]) -> bool:
    if any(labels.get(key) != value for key, value in spec.nodeSelector.items()):
        return False
    affinity = spec.affinity.nodeAffinity
    if not affinity.HasField("requiredDuringSchedulingIgnoredDuringExecution"):
        return True
    terms = affinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms
    return selectors.matches_node(terms, node_of(pod), labels)


def _tolerates(toleration: pb.Toleration, taint: pb.Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    if toleration.operator in ("Lt", "Gt"):
        return selectors.Requirement("", toleration.operator, (toleration.value,)).accepts(taint.value)
    return toleration.operator == "Exists" or toleration.value == taint.value


def node_of(pod: bytes) -> str:
    return protowire.field(pod, pb.Pod.SPEC_FIELD_NUMBER, pb.PodSpec.NODENAME_FIELD_NUMBER).decode()
