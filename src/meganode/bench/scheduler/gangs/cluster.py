"""An API server in memory, with only what the scheduler needs of one to bind and to evict."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from meganode.etcd.sieve import Sieve
from meganode.kube.client.cluster import (
    Changes,
    Cluster,
    Done,
    Failure,
    Outcome,
    Patch,
    Results,
    Watcher,
    Writer,
)
from meganode.kube.registry.pod import BindingRules
from meganode.kube.types import kinds
from meganode.kube.types.kinds import Kind

_ROOM = 1 << 16
_NOT_FOUND = Failure(Outcome.NOT_FOUND, "not found")


class Listener(Protocol):
    """Carries out the scheduler's requests. It hears only of pods that exist."""

    def bind(self, keys: Sequence[str], nodes: Sequence[str]) -> None: ...
    def evict(self, keys: Sequence[str]) -> None: ...


class MemoryCluster(Cluster):
    """Watchers hear of changes only in `deliver`."""

    direct = True
    listener: Listener

    def __init__(self) -> None:
        self.objects: defaultdict[Kind, dict[str, bytes]] = defaultdict(dict)
        self._version = 0
        self._watchers: defaultdict[Kind, list[Watcher]] = defaultdict(list)
        self._undelivered: dict[Kind, Changes] = {}

    def put(self, kind: Kind, keys: Sequence[str], values: Sequence[bytes]) -> None:
        self.objects[kind].update(zip(keys, values, strict=True))
        self._changed(kind, keys, values)

    def remove(self, kind: Kind, keys: Sequence[str]) -> None:
        stored = self.objects[kind]
        for key in keys:
            del stored[key]
        self._changed(kind, keys, [None] * len(keys))

    def deliver(self) -> bool:
        """Tells whether there was anything to deliver."""
        undelivered, self._undelivered = self._undelivered, {}
        for kind, changes in undelivered.items():
            for watcher in self._watchers[kind]:
                watcher.changed(changes)
        return bool(undelivered)

    async def watch(
        self,
        kind: Kind,
        watcher: Watcher,
        *,
        namespace: str = "",
        fields: str = "",
        sieve: Sieve | None = None,
    ) -> None:
        async for page in self.pages(kind):
            watcher.changed(page)
        watcher.synced()
        self._watchers[kind].append(watcher)
        await asyncio.Event().wait()

    async def pages(self, kind: Kind, *, namespace: str = "", fields: str = "") -> AsyncIterator[Changes]:
        if stored := self.objects[kind]:
            yield Changes(list(stored), [self._version] * len(stored), list(stored.values()))

    def writer(self) -> Writer:
        return _Writer(self)

    async def close(self) -> None:
        self._watchers.clear()

    def _changed(self, kind: Kind, keys: Sequence[str], values: Sequence[bytes | None]) -> None:
        self._version += 1
        if keys and self._watchers[kind]:
            changes = self._undelivered.setdefault(kind, Changes([], [], []))
            changes.keys += keys
            changes.versions += [self._version] * len(keys)
            changes.values += values


class _Writer(Writer):
    """Bindings and evictions take effect at once.

    Nothing in the trace reads a status or an Event, and writing them would take most of a run. Such a write
    is never answered and leaves its writer no room, so the scheduler prepares no more of them.
    """

    def __init__(self, cluster: MemoryCluster) -> None:
        self._cluster, self._pods, self._room = cluster, cluster.objects[kinds.PODS], _ROOM

    @property
    def room(self) -> int:
        return self._room

    def read(self, kind: Kind, keys: Sequence[str], done: Done) -> None:
        self._room = 0

    def create(self, kind: Kind, keys: Sequence[str], values: Sequence[bytes], done: Done) -> None:
        self._room = 0

    def update(
        self,
        kind: Kind,
        keys: Sequence[str],
        versions: Sequence[int],
        values: Sequence[bytes],
        done: Done,
        *,
        status: bool = False,
    ) -> None:
        self._room = 0

    def patch(
        self, kind: Kind, keys: Sequence[str], change: Patch, done: Done, *, status: bool = False
    ) -> None:
        """A victim's mark is kept, and is first seen with its deletion."""
        if kind is not kinds.PODS:
            self._room = 0
            return
        for key in self._answer(keys, done):
            self._pods[key] = change(key, self._pods[key]) or self._pods[key]

    def bind(
        self,
        keys: Sequence[str],
        versions: Sequence[int],
        pods: Sequence[bytes],
        nodes: Sequence[str],
        done: Done,
        *,
        rules: BindingRules | None = None,
    ) -> None:
        found, node_of = self._answer(keys, done), dict(zip(keys, nodes, strict=True))
        self._cluster.listener.bind(found, [node_of[key] for key in found])

    def delete(
        self,
        kind: Kind,
        keys: Sequence[str],
        uids: Sequence[str],
        done: Done,
        *,
        grace_s: int | None = None,
        versions: Sequence[int] = (),
    ) -> None:
        self._cluster.listener.evict(self._answer(keys, done))

    def _answer(self, keys: Sequence[str], done: Done) -> list[str]:
        """Returns the keys of the pods that exist."""
        failures = {at: _NOT_FOUND for at, key in enumerate(keys) if key not in self._pods}
        loop = asyncio.get_running_loop()
        loop.call_soon(done, Results([0] * len(keys), failures))
        loop.call_soon(self._cluster.deliver)
        return [key for key in keys if key in self._pods]
