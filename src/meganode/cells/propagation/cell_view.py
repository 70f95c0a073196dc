"""The parent's copies in one cell, as its watches show them. They stay known while the cell is away."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from meganode.cells import names
from meganode.cells.cache import Cache
from meganode.cells.propagation.copies import MESSAGE_TYPES, is_ours, source_uid_of
from meganode.cells.propagation.needs import Reference
from meganode.kube.client.cluster import Changes, Cluster, ClusterError
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind, object_key


class _Watch:
    """One watch that feeds a cache, or one namespace of it. It has its own record of having listed."""

    def __init__(self, cache: Cache[Any], namespace: str = "") -> None:
        self.changed = cache.changed
        self.listed = asyncio.Event()
        self.error: ClusterError | None = None
        self._cache, self._namespace = cache, namespace

    def synced(self) -> None:
        self.listed.set()

    def known_keys(self) -> Iterable[str]:
        if not self._namespace:
            return self._cache.objects
        return [object_key(self._namespace, name) for name in self._cache.in_namespace(self._namespace)]


class _Secrets(NamedTuple):
    namespace_uid: str
    watch: _Watch
    task: asyncio.Task[None]


class CellView:
    """Secrets are watched namespace by namespace, because the parent has no right to read the others'."""

    def __init__(self, identity: str) -> None:
        self.namespaces = Cache(pb.Namespace)
        self.caches: dict[Kind, Cache[Any]] = {
            kind: Cache(message_type, partial(is_ours, identity=identity))
            for kind, message_type in MESSAGE_TYPES.items()
        }
        # By name, the UID of each namespace whose deletion may have been sent, and may yet be applied.
        self.deleting: dict[str, str] = {}
        self._identity, self._was_listed = identity, False
        self._selector = f"{names.PARENT}={identity}"
        self._secrets: dict[str, _Secrets] = {}
        # The objects of workloads: each one's source, and the reverse.
        self._owners: dict[tuple[Kind, str], str] = {}
        self._owned: dict[str, dict[tuple[Kind, str], Any]] = {}

    async def start(self, cluster: Cluster, tasks: asyncio.TaskGroup) -> None:
        """Returns when all but the Secrets are listed."""
        self._cluster, self._tasks, self._secrets = cluster, tasks, {}
        watches = [_Watch(self.namespaces)]
        tasks.create_task(cluster.watch(kinds.NAMESPACES, watches[0]))
        for kind, cache in self.caches.items():
            if kind is not kinds.SECRETS:
                watches.append(_Watch(cache))
                tasks.create_task(cluster.labelled_watch(kind, watches[-1], self._selector))
        for watch in watches:
            await watch.listed.wait()
        if not self._was_listed:
            self._was_listed = True
            # An earlier leader may have sent the deletion of any namespace of ours that it had emptied.
            self.deleting = {
                name: found.metadata.uid
                for name, found in self.namespaces.objects.items()
                if is_ours(found, self._identity) and not self.copies_in(name)
            }

    def index(self, kind: Kind, key: str) -> set[str]:
        """Takes note of a changed copy, and returns the UIDs of the workloads that had or have it."""
        uids = set()
        if uid := self._owners.pop((kind, key), ""):
            uids.add(uid)
            del self._owned[uid][kind, key]
            if not self._owned[uid]:
                del self._owned[uid]
        found = self.caches[kind].objects.get(key)
        if (
            found is not None
            and names.WORKLOAD in found.metadata.annotations
            and (uid := source_uid_of(found))
        ):
            uids.add(uid)
            self._owners[kind, key] = uid
            self._owned.setdefault(uid, {})[kind, key] = found
        return uids

    def objects_of(self, uid: str) -> dict[tuple[Kind, str], Any]:
        return dict(self._owned.get(uid, {}))

    def copies_in(self, namespace: str) -> dict[Reference, Any]:
        return {
            (kind, name): found
            for kind, cache in self.caches.items()
            for name, found in cache.in_namespace(namespace).items()
        }

    def watches_secrets(self, namespace: pb.Namespace) -> bool:
        known = self._secrets.get(namespace.metadata.name)
        if known is None or known.namespace_uid != namespace.metadata.uid:
            return False
        return known.watch.listed.is_set() and not known.watch.error

    async def watch_secrets(self, namespace: pb.Namespace) -> None:
        """Returns when they are listed. Raises ClusterError if that is forbidden."""
        name = namespace.metadata.name
        watch = _Watch(self.caches[kinds.SECRETS], name)

        async def follow() -> None:
            try:
                await self._cluster.labelled_watch(kinds.SECRETS, watch, self._selector, namespace=name)
            except ClusterError as error:
                watch.error = error
                watch.listed.set()

        if name in self._secrets:
            self._secrets[name].task.cancel()
        self._secrets[name] = _Secrets(namespace.metadata.uid, watch, self._tasks.create_task(follow()))
        await watch.listed.wait()
        if watch.error:
            raise watch.error

    def forget_secrets(self, namespace: str) -> None:
        if known := self._secrets.pop(namespace, None):
            known.task.cancel()
        cache = self.caches[kinds.SECRETS]
        keys = [object_key(namespace, name) for name in cache.in_namespace(namespace)]
        cache.changed(Changes(keys, [0] * len(keys), [None] * len(keys)))
