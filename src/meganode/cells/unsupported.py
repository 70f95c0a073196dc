"""Warns of objects in a parent that no cell will get. The parent's admission policy says so sooner."""

import asyncio
from functools import partial

from meganode.cells import names
from meganode.cells.cache import Cache
from meganode.cells.parent import Parent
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
    async with asyncio.TaskGroup() as tasks:
        for kind in (*REFUSED, *IGNORED):
            tasks.create_task(_warn_of(parent, kind))


async def _warn_of(parent: Parent, kind: Kind) -> None:
    found = Cache(pb.PartialObject, partial(_is_users, kind))
    warned: dict[str, str] = {}  # the UID, by key
    note = (
        f"{kind.name} is not supported across cells, so no cell gets this object. Deployments and Jobs are."
    )

    def warn(key: str) -> None:
        if key not in found.objects:
            del warned[key]
        elif warned.get(key) != (metadata := found.objects[key].metadata).uid:
            warned[key] = metadata.uid
            parent.record(kind, metadata, "Unsupported", note, warning=True)

    found.subscribe(warn)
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
