"""Checks that a cluster can be a parent, and finds its identity."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from meganode.cells import names
from meganode.cells.cache import Cache
from meganode.errors import MeganodeError
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome
from meganode.kube.codec.envelope import metadata_of
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.runtime.backoff import Backoff
from meganode.runtime.clock import Clock

# A running controller writes a new object's status within milliseconds.
_CONTROLLER_WAIT_S = 1.0
_RECHECK_INTERVAL_S = 60
_INSTALL = "apply deploy/cells/parent.yaml to it"
_T = TypeVar("_T")
_log = logging.getLogger(__name__)


async def retried(step: Callable[[], Awaitable[_T]], clock: Clock) -> _T:
    """Repeats a step until the parent answers. A new leader is often elected while the parent is unwell."""
    backoff = Backoff(0.25, 2)
    while True:
        try:
            return await step()
        except ClusterError as error:
            if error.outcome not in (Outcome.UNAVAILABLE, Outcome.UNKNOWN):
                raise
            _log.warning("cannot reach the parent: %s", error)
        await clock.sleep(backoff.next_s())


async def identity_of(cluster: Cluster, proposed: str) -> str:
    """It is kept in a ConfigMap, which outlasts a restore that gives every object a new UID."""
    while not (stored := await cluster.get(kinds.CONFIG_MAPS, names.IDENTITY)):
        system = await cluster.get(kinds.NAMESPACES, "kube-system")
        identity = proposed or (metadata_of(system.value).uid if system else str(uuid.uuid4()))
        namespace, name = kinds.split_key(names.IDENTITY)
        metadata = pb.ObjectMeta(namespace=namespace, name=name)
        record = pb.ConfigMap(metadata=metadata, data={"id": identity}, immutable=True)
        try:
            await cluster.create(kinds.CONFIG_MAPS, names.IDENTITY, record.SerializeToString())
        except ClusterError as error:
            if error.outcome is not Outcome.CONFLICT:
                raise
    if not (identity := pb.ConfigMap.FromString(stored.value).data.get("id", "")):
        raise MeganodeError(f"the ConfigMap {names.IDENTITY} has no key `id`")
    return identity


async def check_installed(cluster: Cluster) -> None:
    async for page in cluster.pages(kinds.NODES):
        if page.keys:
            raise MeganodeError(
                f"this cluster cannot be a parent: it has nodes, such as {page.keys[0]}. "
                "A parent runs nothing itself, and its cells have the nodes"
            )
    if not await cluster.get(kinds.NAMESPACES, names.NAMESPACE):
        raise MeganodeError(f"the parent has no namespace {names.NAMESPACE}; {_INSTALL}")
    try:
        async for _ in cluster.pages(kinds.CLUSTER_PROFILES, namespace=names.NAMESPACE):
            pass
    except ClusterError as error:
        if error.outcome is Outcome.NOT_FOUND:
            raise MeganodeError(f"the parent does not serve ClusterProfiles; {_INSTALL}") from None
        raise


async def check_no_workload_controllers(cluster: Cluster, clock: Clock) -> None:
    """No API says which controllers run, so it makes workloads of no pods and sees if any gets a status."""
    labels = {"app.kubernetes.io/name": "controller-probe"}
    metadata = pb.ObjectMeta(namespace=names.NAMESPACE, name="controller-probe")
    key = kinds.object_key(metadata.namespace, metadata.name)
    template = pb.PodTemplateSpec(
        metadata={"labels": labels}, spec={"containers": [{"name": "never-runs", "image": "never-runs"}]}
    )
    deployment = pb.Deployment(
        metadata=metadata, spec={"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
    )
    job = pb.Job(metadata=metadata, spec={"suspend": True, "template": template})
    job.spec.template.spec.restartPolicy = "Never"
    probes: dict[kinds.Kind, pb.Deployment | pb.Job] = {kinds.DEPLOYMENTS: deployment, kinds.JOBS: job}

    async def remove() -> None:
        for kind in probes:
            with suppress(ClusterError):
                await cluster.delete(kind, key)

    running = []
    await remove()
    try:
        for kind, probe in probes.items():
            await cluster.create(kind, key, probe.SerializeToString())
        await clock.sleep(_CONTROLLER_WAIT_S)
        for kind, probe in probes.items():
            stored = await cluster.get(kind, key)
            if stored and type(probe).FromString(stored.value).status.conditions:
                running.append(kind.name)
    finally:
        with suppress(TimeoutError):
            async with clock.timeout(_CONTROLLER_WAIT_S):
                await remove()
    if running:
        raise MeganodeError(
            f"this cluster cannot be a parent: it runs workload controllers ({', '.join(running)}), "
            "which would act on what is meant for the cells. Start kube-controller-manager with "
            "--controllers=namespace,garbagecollector,serviceaccount,serviceaccount-token"
        )


async def keep_checking(cluster: Cluster, workloads: Iterable[Cache[Any]], clock: Clock) -> None:
    """Checks again when kube-controller-manager has written a workload's status: it may have started late."""
    suspected = asyncio.Event()

    def look(cache: Cache[Any], key: str) -> None:
        workload = cache.objects.get(key)
        entries = workload.metadata.managedFields if workload else ()
        if any((each.manager, each.subresource) == ("kube-controller-manager", "status") for each in entries):
            suspected.set()

    for cache in workloads:
        cache.subscribe(partial(look, cache))
    while await suspected.wait():
        suspected.clear()
        with suppress(ClusterError):
            await check_no_workload_controllers(cluster, clock)
        await clock.sleep(_RECHECK_INTERVAL_S)
