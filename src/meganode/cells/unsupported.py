"""Warns of objects in a parent that no cell will get. The parent's admission policy says so sooner."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from meganode.cells import names
from meganode.cells.cache import Cache
from meganode.cells.parent import Parent
from meganode.cells.propagation import namespaces
from meganode.cells.propagation.needs import unsupported_in
from meganode.kube.client.cluster import ClusterError, Outcome
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind

# parent.yaml refuses these,
REFUSED = (
    kinds.STATEFUL_SETS,
    kinds.DAEMON_SETS,
    kinds.CRON_JOBS,
    kinds.REPLICA_SETS,
    kinds.REPLICATION_CONTROLLERS,
    kinds.PODS,
    kinds.PERSISTENT_VOLUME_CLAIMS,
    kinds.NETWORK_POLICIES,
    kinds.RESOURCE_CLAIMS,
    Kind("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates", True, optional=True),
)
# and only warns of these, which many charts have and without which their pods still run.
IGNORED = (
    kinds.POD_DISRUPTION_BUDGETS,
    Kind("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers", True),
    Kind("networking.k8s.io/v1", "Ingress", "ingresses", True),
)


async def run(parent: Parent) -> None:
    _warn_of_workloads(parent, kinds.DEPLOYMENTS, parent.deployments)
    _warn_of_workloads(parent, kinds.JOBS, parent.jobs)
    async with asyncio.TaskGroup() as tasks:
        for kind in (*REFUSED, *IGNORED):
            tasks.create_task(_warn_of(parent, kind))


def _warn_once(parent: Parent, kind: Kind, cache: Cache[Any], problem_of: Callable[[Any], str]) -> None:
    warned: dict[str, tuple[str, str]] = {}  # the UID and the problem, by key

    def look(key: str) -> None:
        found = cache.objects.get(key)
        if found is None or not (problem := problem_of(found)):
            warned.pop(key, None)
        elif warned.get(key) != (found.metadata.uid, problem):
            warned[key] = found.metadata.uid, problem
            parent.record(kind, found.metadata, "Unsupported", problem, warning=True)

    cache.subscribe(look)
    for key in cache.objects:
        look(key)


def _warn_of_workloads(parent: Parent, kind: Kind, cache: Cache[Any]) -> None:
    def problem_of(workload: Any) -> str:
        closed = namespaces.refusal(workload.metadata.namespace, None, parent.identity)
        cause = closed or unsupported_in(workload.spec.template.spec)
        return cause and f"No cell gets this {kind.name}: {cause}"

    _warn_once(parent, kind, cache, problem_of)


async def _warn_of(parent: Parent, kind: Kind) -> None:
    found = Cache(pb.PartialObject, partial(_is_users, kind))
    note = f"{kind.name} is not supported across cells, so no cell gets this. Deployments and Jobs are."
    _warn_once(parent, kind, found, lambda _: note)
    try:
        await parent.cluster.watch(kind, found)
    except ClusterError as error:
        if not (kind.optional and error.outcome is Outcome.NOT_FOUND):
            raise


def _is_users(kind: Kind, found: pb.PartialObject) -> bool:
    """A Deployment's ReplicaSets are its revisions, which `kubectl rollout undo` reads."""
    owners = found.metadata.ownerReferences
    is_revision = kind is kinds.REPLICA_SETS and any(owner.kind == "Deployment" for owner in owners)
    return not is_revision and found.metadata.namespace != names.NAMESPACE
