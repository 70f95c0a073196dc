"""The objects in the parent that copies are made from."""

import asyncio
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from meganode.cells import names
from meganode.cells.cache import Cache
from meganode.cells.propagation.copies import MESSAGE_TYPES, Copy, dependent_copy, is_terminating
from meganode.cells.propagation.needs import Needs, Reference
from meganode.kube.client.cluster import Cluster
from meganode.kube.codec.envelope import metadata_of
from meganode.kube.types import kinds, selectors
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind, object_key

WORKLOAD_KINDS = {kind.name: kind for kind in (kinds.DEPLOYMENTS, kinds.JOBS)}
_TOKEN_TYPE = "kubernetes.io/service-account-token"


class Sources:
    def __init__(self, cluster: Cluster, identity: str) -> None:
        self.identity, self._cluster = identity, cluster
        self.namespaces = Cache(pb.Namespace)
        self.caches: dict[Kind, Cache[Any]] = {
            kind: Cache(message_type, lambda found: found.metadata.namespace != names.NAMESPACE)
            for kind, message_type in MESSAGE_TYPES.items()
        }
        self._copies: dict[tuple[Kind, str], Copy] = {}
        # For each namespace, its Services under one label of their selectors.
        self._services: dict[str, dict[tuple[str, str], list[pb.Service]]] = {}
        for kind, cache in self.caches.items():
            cache.subscribe(partial(self._changed, kind))

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        """Returns when every list is complete."""
        caches = {kinds.NAMESPACES: self.namespaces, **self.caches}
        for kind, cache in caches.items():
            tasks.create_task(self._cluster.watch(kind, cache))
        for cache in caches.values():
            await cache.wait_for_sync()

    def workloads(self, namespace: str) -> Iterator[Any]:
        for kind in WORKLOAD_KINDS.values():
            yield from (
                w for w in self.caches[kind].in_namespace(namespace).values() if not is_terminating(w)
            )

    def live_uid(self, kind: Kind, key: str) -> str:
        found = self.caches[kind].objects.get(key)
        return "" if found is None or is_terminating(found) else found.metadata.uid

    async def is_gone(self, namespace: str, workload: str, uid: str) -> bool:
        """Asks the parent itself: another leader may have copied a workload that we have yet to see."""
        kind, _, name = workload.partition("/")
        if kind not in WORKLOAD_KINDS:
            return False  # A later release made it.
        if not (stored := await self._cluster.get(WORKLOAD_KINDS[kind], object_key(namespace, name))):
            return True
        metadata = metadata_of(stored.value)
        return metadata.uid != uid or metadata.HasField("deletionTimestamp")

    def dependents(self, namespace: str, needs: Needs) -> set[Reference]:
        """They need not exist."""
        found = set(needs.named)
        accounts = self.caches[kinds.SERVICE_ACCOUNTS].in_namespace(namespace)
        for kind, name in needs.named:
            if kind is kinds.SERVICE_ACCOUNTS and name in accounts:
                found |= {(kinds.SECRETS, secret.name) for secret in accounts[name].imagePullSecrets}
        services = self._services_in(namespace)
        for label in needs.labels.items():
            for service in services.get(label, ()):
                if selectors.matches(selectors.from_labels(service.spec.selector), needs.labels):
                    found.add((kinds.SERVICES, service.metadata.name))
        return found

    def is_token(self, namespace: str, reference: Reference) -> bool:
        kind, name = reference
        found = self.caches[kind].in_namespace(namespace).get(name)
        return kind is kinds.SECRETS and found is not None and found.type == _TOKEN_TYPE

    def copy_of(self, namespace: str, reference: Reference) -> Copy | None:
        """None if the parent lacks it, or it must stay in the parent."""
        kind, key = reference[0], object_key(namespace, reference[1])
        if (kind, key) not in self._copies:
            source = self.caches[kind].objects.get(key)
            if source is None or self.is_token(namespace, reference):
                return None
            self._copies[kind, key] = dependent_copy(kind, source, self.identity)
        return self._copies[kind, key]

    def _services_in(self, namespace: str) -> Mapping[tuple[str, str], list[pb.Service]]:
        services = self.caches[kinds.SERVICES].in_namespace(namespace).values()
        if services and namespace not in self._services:
            index = self._services[namespace] = {}
            for service in services:
                if selector := sorted(service.spec.selector.items()):
                    rarest = min(selector, key=lambda label: len(index.get(label, ())))
                    index.setdefault(rarest, []).append(service)
        return self._services.get(namespace, {})

    def _changed(self, kind: Kind, key: str) -> None:
        self._copies.pop((kind, key), None)
        if kind is kinds.SERVICES:
            self._services.pop(kinds.split_key(key)[0], None)
