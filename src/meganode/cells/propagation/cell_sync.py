"""Keeps one cell's copies as they are wanted. Each cell has its own, so that none waits for another."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Protocol

from meganode.cells import names
from meganode.cells.propagation import namespaces
from meganode.cells.propagation.cell_view import CellView
from meganode.cells.propagation.namespace_sync import NamespaceSync
from meganode.cells.propagation.plan import Want, is_rolling
from meganode.cells.propagation.shares import Delivery, DeliveryState
from meganode.cells.propagation.sources import Sources
from meganode.cells.propagation.writer import CopyWriter
from meganode.kube.client.cluster import Cluster, ClusterError
from meganode.kube.types import kinds
from meganode.runtime.backoff import Backoff
from meganode.runtime.clock import Clock

_NAMESPACES_AT_ONCE = 32
_RETRY_MIN_S, _RETRY_MAX_S = 0.25, 10
# For a namespace that no workload wants, and that stays because others' objects are in it.
_IDLE_RETRY_MAX_S = 300


class Wants(Protocol):
    """What a cell's sync needs of the propagator."""

    sources: Sources
    clock: Clock
    is_leading: Callable[[], bool]

    def wants_in(self, cell: str, namespace: str) -> Mapping[str, Want]: ...
    def namespaces(self) -> Iterable[str]: ...
    def delivery_changed(self, cell: str, uid: str) -> None: ...
    def cell_changed(self, cell: str, namespace: str | None) -> None: ...
    def count_write(self, cell: str, verb: str, result: str) -> None: ...


class CellSync:
    def __init__(self, name: str, wants: Wants) -> None:
        self.view = CellView(wants.sources.identity)
        self._name, self._wants, self._clock = name, wants, wants.clock
        self._session: _Session | None = None
        # Why the cell cannot be listed.
        self._problem = ""
        # By namespace and UID: what the last pass was asked for, and what came of it.
        self._outcomes: dict[str, dict[str, tuple[Want, Delivery]]] = {}
        self.view.namespaces.subscribe(self._namespace_changed)
        for kind, cache in self.view.caches.items():
            cache.subscribe(partial(self._copy_changed, kind))

    def delivery(self, namespace: str, uid: str, want: Want) -> Delivery:
        asked, delivery = self._outcomes.get(namespace, {}).get(uid, (None, Delivery(DeliveryState.PENDING)))
        if self._session is None:
            delivery = Delivery(DeliveryState.UNKNOWN, "Refused" if self._problem else "", self._problem)
        elif asked is not want:
            delivery = delivery._replace(state=DeliveryState.PENDING)
        return delivery._replace(copies=self.view.objects_of(uid))

    def refusal(self, namespace: str) -> str:
        found = self.view.namespaces.objects.get(namespace)
        return namespaces.refusal(namespace, found, self._wants.sources.identity) or self._problem

    def touch(self, namespace: str) -> None:
        """Asks for a pass over the namespace."""
        if session := self._session:
            if namespace not in session.touched:
                session.touched[namespace] = asyncio.Event()
                session.tasks.create_task(self._work(session, namespace))
            session.touched[namespace].set()

    def pause(self) -> None:
        """What is known of the cell counts as stale until it is listed again."""
        if self._session:
            self._session = None
            self._wants.cell_changed(self._name, None)

    async def run(self, cluster: Cluster) -> None:
        wants, view = self._wants, self.view
        caches = {kinds.NAMESPACES: view.namespaces, **view.caches}
        count = partial(wants.count_write, self._name)
        writer = CopyWriter(cluster, caches, wants.sources.identity, wants.is_leading, count, self._clock)
        try:
            async with asyncio.TaskGroup() as tasks:
                session = _Session(cluster, writer, tasks)
                try:
                    await view.start(cluster, tasks)
                    self._session, self._problem = session, ""
                    self._outcomes.clear()
                    for namespace in sorted({*wants.namespaces(), *view.namespaces.objects}):
                        self.touch(namespace)
                    for cache in view.caches.values():
                        for key in cache.objects:
                            self.touch(kinds.split_key(key)[0])
                    wants.cell_changed(self._name, None)
                    await asyncio.Future()
                finally:
                    if self._session is session:
                        self.pause()
        except* ClusterError as errors:
            self._problem = f"it does not let the parent watch its copies: {errors.exceptions[0]}"
            wants.cell_changed(self._name, None)
            raise

    async def _work(self, session: "_Session", namespace: str) -> None:
        wants, touched = self._wants, session.touched[namespace]
        backoff = Backoff(_RETRY_MIN_S, _IDLE_RETRY_MAX_S)
        while self._session is session:
            async with session.room:
                touched.clear()
                asked = wants.wants_in(self._name, namespace)
                deliveries, is_unfinished = await NamespaceSync(
                    namespace, asked, session.cluster, self.view, session.writer, wants.sources, self._clock
                ).run()
            if self._session is not session:
                return
            self._publish(namespace, {uid: (asked[uid], each) for uid, each in deliveries.items()})
            if touched.is_set():
                backoff.reset()
                continue
            if not is_unfinished:
                del session.touched[namespace]
                return
            pause_s = backoff.next_s()
            if self.view.copies_in(namespace) or any(want.copies or want.needs for want in asked.values()):
                pause_s = min(pause_s, _RETRY_MAX_S)
            with suppress(TimeoutError):
                async with self._clock.timeout(pause_s):
                    await touched.wait()
                backoff.reset()

    def _publish(self, namespace: str, outcomes: dict[str, tuple[Want, Delivery]]) -> None:
        before = self._outcomes.pop(namespace, {})
        if outcomes:
            self._outcomes[namespace] = outcomes
        for uid, (want, delivery) in outcomes.items():
            if uid not in before or before[uid][0] is not want or before[uid][1] != delivery:
                self._wants.delivery_changed(self._name, uid)

    def _namespace_changed(self, name: str) -> None:
        if name not in self.view.namespaces.objects:
            self.view.deleting.pop(name, None)
        if self._session:
            self._session.writer.saw(kinds.NAMESPACES, name)
            self.touch(name)
            self._wants.cell_changed(self._name, name)

    def _copy_changed(self, kind: kinds.Kind, key: str) -> None:
        uids = self.view.index(kind, key)
        if not self._session:
            return
        writer, found = self._session.writer, self.view.caches[kind].objects.get(key)
        writer.saw(kind, key)
        # Most changes are to a workload's status, and need no pass unless they end a rollout.
        frees_dependents = (
            kind is kinds.DEPLOYMENTS
            and found is not None
            and names.EARLIER_NEEDS in found.metadata.annotations
            and not is_rolling(found)
        )
        if frees_dependents or not writer.is_as_written(kind, key):
            self.touch(kinds.split_key(key)[0])
        for uid in sorted(uids):
            self._wants.delivery_changed(self._name, uid)


class _Session:
    """What lasts as long as one connection's watches."""

    def __init__(self, cluster: Cluster, writer: CopyWriter, tasks: asyncio.TaskGroup) -> None:
        self.cluster, self.writer, self.tasks = cluster, writer, tasks
        self.room = asyncio.Semaphore(_NAMESPACES_AT_ONCE)
        # For each namespace that has a task at work, whether it needs another pass.
        self.touched: dict[str, asyncio.Event] = {}
