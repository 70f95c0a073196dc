"""Counts what a cell has, from the cell's own objects."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from meganode.cells import names
from meganode.cells.cell import Connection
from meganode.cells.operations.session import Session
from meganode.errors import MeganodeError
from meganode.kube.client.cluster import Cluster
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.scheduler.offers.calls import Offers, Template

_NODE_LEASES = "kube-node-lease"
_MANAGER_LEASE = "kube-system/kube-controller-manager"
_ANY_POD = Template.of(
    "default", pb.PodTemplateSpec(spec=pb.PodSpec(containers=[pb.Container(name="probe", image="probe")]))
)


class Versions(NamedTuple):
    """The newest resourceVersion among the nodes' Leases, and that of kube-controller-manager's."""

    nodes: int = 0
    manager: int = 0


@dataclass
class Pods:
    """By the name of their Deployment or gang, as `workloads.name_of` gives it."""

    running: Counter[str] = field(default_factory=Counter)
    # Also those that are starting or being deleted.
    unfinished: Counter[str] = field(default_factory=Counter)


@dataclass
class Census:
    nodes: int = 0
    nodes_ready: int = 0
    # A node stays Ready for most of a minute after its kubelet dies. Its Lease tells sooner.
    nodes_renewing: int = 0
    nodes_expired: int = 0  # Ready, though their Leases have run out
    manager_is_renewing: bool = False
    versions: Versions = Versions()  # noqa: RUF009
    running: Counter[str] = field(default_factory=Counter)
    # What each Deployment that the cell has, its own too, asks for.
    replicas: dict[str, int] = field(default_factory=dict)


async def take(session: Session, cell: str, is_parent: bool, since: Versions | None = None) -> Census:
    """With `since`, only a Lease that has been renewed after that counts. Raises MeganodeError."""
    census, since = Census(), since or Versions()
    async with session.connected(cell) as connection:
        cluster = connection.cluster
        census.nodes, ready = await count_nodes(session, cluster)
        census.nodes_ready = len(ready)
        try:
            await session.ask(offers_of(connection).offer(_ANY_POD, 1))
        except MeganodeError as error:
            raise MeganodeError(f"its scheduler makes no offers: {error}") from None

        newest = 0
        async for key, version, value in session.each(cluster, kinds.LEASES, _NODE_LEASES):
            newest = max(newest, version)
            if kinds.split_key(key)[1] in ready:
                is_alive = is_held(value, session.clock.time())
                census.nodes_renewing += is_alive and version > since.nodes
                census.nodes_expired += not is_alive
        manager = await session.ask(cluster.get(kinds.LEASES, _MANAGER_LEASE))
        if manager and manager.version > since.manager:
            census.manager_is_renewing = is_held(manager.value, session.clock.time())
        census.versions = Versions(newest, manager.version if manager else 0)

        census.running = (await count_pods(session, cluster)).running
        async for key, _, value in session.each(cluster, kinds.DEPLOYMENTS):
            deployment = pb.Deployment.FromString(value)
            census.replicas[f"Deployment {key}"] = deployment.spec.replicas
            if is_parent:  # It has no pods of its own.
                census.running[f"Deployment {key}"] = deployment.status.readyReplicas
    return census


def offers_of(connection: Connection) -> Offers:
    if connection.offers is None:
        raise MeganodeError(f"its Secret has no {names.OFFERS_URL_KEY}")
    return connection.offers


def is_held(lease: bytes, now: float) -> bool:
    spec = pb.Lease.FromString(lease).spec
    return bool(spec.holderIdentity) and now < spec.renewTime.seconds + spec.leaseDurationSeconds


async def count_nodes(session: Session, cluster: Cluster) -> tuple[int, set[str]]:
    """How many there are, and the names of those that are Ready."""
    count, ready = 0, set()
    async for name, _, value in session.each(cluster, kinds.NODES):
        count += 1
        if any(c.type == "Ready" and c.status == "True" for c in pb.Node.FromString(value).status.conditions):
            ready.add(name)
    return count, ready


async def count_pods(session: Session, cluster: Cluster) -> Pods:
    pods = Pods()
    async for *_, value in session.each(cluster, kinds.PODS):
        pod = pb.Pod.FromString(value)
        if not (workload := _workload_of(pod.metadata)):
            continue
        phase, is_leaving = pod.status.phase, pod.metadata.HasField("deletionTimestamp")
        pods.unfinished[workload] += phase not in ("Succeeded", "Failed")
        if workload.startswith("Job"):
            pods.running[workload] += phase in ("Running", "Succeeded") and not is_leaving
        elif not is_leaving:
            pods.running[workload] += any(
                c.type == "Ready" and c.status == "True" for c in pod.status.conditions
            )
    return pods


def _workload_of(pod: pb.ObjectMeta) -> str:
    kind, _, name = pod.annotations.get(names.WORKLOAD, "").partition("/")
    if kind == "Job":
        return f"Job {pod.namespace}/{name}"
    # A ReplicaSet has the name of its Deployment, and then the hash of its template.
    template = pod.labels.get("pod-template-hash")
    owners = (one.name.removesuffix(f"-{template}") for one in pod.ownerReferences if one.controller)
    return next((f"Deployment {pod.namespace}/{owner}" for owner in owners if template), "")
