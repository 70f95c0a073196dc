"""Writes the parent's ReplicaSets."""

from collections.abc import Callable

from meganode.cells.cache import Cache
from meganode.cells.deployments import revisions
from meganode.cells.deployments.state import State
from meganode.kube.client.cluster import Changes, Cluster, ClusterError, Outcome
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb


class History:
    """`cache` must be given a watch. `on_change` gets the key of a Deployment whose ReplicaSets changed."""

    def __init__(self, cluster: Cluster, on_change: Callable[[str], None]) -> None:
        self.cache = Cache(pb.ReplicaSet, keep=lambda one: revisions.owner_of(one) is not None)
        self._cluster, self._on_change = cluster, on_change
        self._owners: dict[str, str] = {}
        self._owned: dict[str, set[str]] = {}
        self.cache.subscribe(self._changed)

    def of(self, key: str, uid: str) -> dict[str, pb.ReplicaSet]:
        return {
            one.metadata.labels.get(revisions.HASH_LABEL, ""): one
            for one in (self.cache.objects[owned] for owned in self._owned.get(key, ()))
            if (owner := revisions.owner_of(one)) and owner.uid == uid
        }

    async def record(self, key: str, deployment: pb.Deployment, state: State, template: str) -> None:
        """Gives the target a ReplicaSet with the latest revision. `template` is the Deployment's hash."""
        known = self.of(key, deployment.metadata.uid)
        if template == state.target:
            others = [revisions.number_of(one) for name, one in known.items() if name != template]
            own = revisions.number_of(known[template]) if template in known else state.revision
            state.revision = max(own, max(others, default=0) + 1)
            known.setdefault(template, revisions.new_revision(deployment, template))
        for name, replica_set in known.items():
            current = (deployment, state.revision) if name == template == state.target else None
            annotations = revisions.annotations_for(replica_set, state.annotations, current)
            if annotations != dict(replica_set.metadata.annotations):
                await self._write(replica_set, annotations)

    async def trim(self, key: str, deployment: pb.Deployment, state: State) -> None:
        in_use = {state.stable, state.target, *(share.template for share in state.shares.values())}
        for replica_set in revisions.surplus(deployment, self.of(key, deployment.metadata.uid), in_use):
            await self._delete(_key_of(replica_set))

    async def collect(self, key: str, uid: str) -> None:
        """Deletes what earlier Deployments of this name left, as the parent may run no garbage collector."""
        owners = {owned: revisions.owner_of(self.cache.objects[owned]) for owned in self._owned.get(key, ())}
        if not (strays := {owned: one.uid for owned, one in owners.items() if one and one.uid != uid}):
            return
        # The cache of Deployments may be behind that of ReplicaSets.
        stored = await self._cluster.get(kinds.DEPLOYMENTS, key)
        live = pb.Deployment.FromString(stored.value if stored else b"").metadata.uid
        for owned, owner in strays.items():
            if owner != live:
                await self._delete(owned)

    async def _write(self, replica_set: pb.ReplicaSet, annotations: dict[str, str]) -> None:
        key, changed = _key_of(replica_set), pb.ReplicaSet()
        changed.CopyFrom(replica_set)
        changed.metadata.annotations.clear()
        changed.metadata.annotations.update(annotations)
        value = changed.SerializeToString()
        if key in self.cache.versions:
            version = await self._cluster.update(kinds.REPLICA_SETS, key, self.cache.versions[key], value)
        else:
            version = await self._cluster.create(kinds.REPLICA_SETS, key, value)
        # The next revision's number depends on this one, and the watch may be slow to bring it.
        if self.cache.versions.get(key, 0) < version:
            self.cache.changed(Changes([key], [version], [value]))

    async def _delete(self, key: str) -> None:
        if (replica_set := self.cache.objects.get(key)) is None:
            return
        try:
            await self._cluster.delete(kinds.REPLICA_SETS, key, replica_set.metadata.uid)
        except ClusterError as error:
            if error.outcome is not Outcome.NOT_FOUND:
                raise
        self.cache.changed(Changes([key], [0], [None]))

    def _changed(self, key: str) -> None:
        if before := self._owners.pop(key, ""):
            self._owned[before].discard(key)
            if not self._owned[before]:
                del self._owned[before]
            self._on_change(before)
        if (replica_set := self.cache.objects.get(key)) and (owner := revisions.owner_of(replica_set)):
            self._owners[key] = deployment = kinds.object_key(replica_set.metadata.namespace, owner.name)
            self._owned.setdefault(deployment, set()).add(key)
            self._on_change(deployment)


def _key_of(replica_set: pb.ReplicaSet) -> str:
    return kinds.object_key(replica_set.metadata.namespace, replica_set.metadata.name)
