"""Writes and deletes single copies in one cell, and never touches an object that is not the parent's."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meganode.cells import names
from meganode.cells.cache import Cache
from meganode.cells.propagation import copies
from meganode.cells.propagation.copies import Copy
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind, object_key, split_key
from meganode.runtime.backoff import Backoff
from meganode.runtime.clock import Clock

_IN_FLIGHT_MAX = 64
_WRITE_TIMEOUT_S = 70
_WATCH_LAG_MAX_S = 5
# So that we do not race a controller in the cell that keeps changing a copy.
_REPAIR_INTERVAL_S = 5


class Trouble(NamedTuple):
    """Why a write is not done. It has no reason if another try is all that it takes."""

    reason: str = ""
    problem: str = ""


RETRY = Trouble()


@dataclass
class _Memory:
    """What is known of one copy, for as long as the same hash is wanted."""

    copy: Copy
    # Of the copy as the cell stored it, and the last version that was found to have it.
    fingerprint: str = ""
    good_version: int = 0
    trouble: Trouble = RETRY
    quiet_until: float = 0
    backoff: Backoff = field(default_factory=lambda: Backoff(1, 30))


class CopyWriter:
    def __init__(
        self,
        cluster: Cluster,
        caches: Mapping[Kind, Cache[Any]],
        identity: str,
        is_leading: Callable[[], bool],
        count: Callable[[str, str], None],
        clock: Clock,
    ) -> None:
        """`count` is given the verb and the result of each write."""
        self._cluster, self._caches, self._identity = cluster, caches, identity
        self._is_leading, self._count, self._clock = is_leading, count, clock
        self._memories: dict[str, dict[tuple[Kind, str], _Memory]] = {}
        self._waiting: dict[tuple[Kind, str], asyncio.Event] = {}
        self._room = asyncio.Semaphore(_IN_FLIGHT_MAX)

    def saw(self, kind: Kind, key: str) -> None:
        """To be called when a cache has changed."""
        if waiting := self._waiting.get((kind, key)):
            waiting.set()

    def keep_only(self, namespace: str, references: set[tuple[Kind, str]]) -> None:
        known = self._memories.pop(namespace, {})
        if kept := {reference: known[reference] for reference in references & known.keys()}:
            self._memories[namespace] = kept

    def is_current(self, copy: Copy) -> bool:
        """Whether the cell has it, and nobody there has changed it."""
        cache, key, memory = self._caches[copy.kind], _key(copy.message), self._memory(copy)
        existing = cache.objects.get(key)
        if existing is None:
            return False
        if memory.good_version == cache.versions[key]:
            return True
        if copies.is_terminating(existing) or existing.metadata.annotations.get(names.HASH) != copy.hash:
            return False
        fingerprint = copies.fingerprint(existing, copy)
        if not memory.fingerprint and copies.looks_unchanged(existing, copy):
            memory.fingerprint = fingerprint
        if fingerprint == memory.fingerprint:
            memory.good_version = cache.versions[key]
        return fingerprint == memory.fingerprint

    def is_as_written(self, kind: Kind, key: str) -> bool:
        namespace, name = split_key(key)
        memory = self._memories.get(namespace, {}).get((kind, name))
        return memory is not None and bool(memory.fingerprint) and self.is_current(memory.copy)

    async def ensure(self, copy: Copy, earlier_needs: str = "") -> Trouble | None:
        """Once it returns None, the cache shows the copy."""
        if self.is_current(copy):
            return None
        memory = self._memory(copy)
        if self._clock.monotonic() < memory.quiet_until:
            return memory.trouble
        trouble: Trouble | None
        try:
            trouble = await self._write(copy, memory, earlier_needs)
        except (ClusterError, TimeoutError) as error:
            trouble = trouble_of(error, f"{copy.kind.name} {copy.message.metadata.name}")
        memory.trouble = trouble or RETRY
        if memory.trouble.reason:
            memory.quiet_until = self._clock.monotonic() + memory.backoff.next_s()
        return trouble

    async def remove(self, kind: Kind, existing: Any, *, is_final: bool = False) -> Trouble | None:
        """`is_final` says that this copy can never be wanted again.

        Any other must survive a deletion that the cell applies late. So one pass takes its hash away,
        and the next deletes that version. Any leader that wants it back writes it, which ends that version.
        """
        cache, key, uid = self._caches[kind], _key(existing), existing.metadata.uid

        def is_leaving() -> bool:
            found = cache.objects.get(key)
            return found is None or found.metadata.uid != uid or copies.is_terminating(found)

        try:
            if is_leaving():
                return None
            version = 0 if is_final else cache.versions[key]
            # A Job's copy is of one attempt, so its hash is never wanted again.
            if not is_final and kind is not kinds.JOBS and await self._remove_hash(kind, key):
                return RETRY
            await self.send("delete", lambda: self._cluster.delete(kind, key, uid, version=version))
            await self.wait_until(kind, key, is_leaving)
        except (ClusterError, TimeoutError) as error:
            return trouble_of(error, f"to delete {kind.name} {existing.metadata.name}")
        return None

    async def send(self, verb: str, request: Callable[[], Awaitable[Any]]) -> Any:
        async with self._room, self._clock.timeout(_WRITE_TIMEOUT_S):
            if not self._is_leading():
                raise ClusterError(Outcome.UNAVAILABLE, "another instance may be leading")
            try:
                result = await request()
            except ClusterError as error:
                self._count(verb, error.outcome.name.lower())
                raise
        self._count(verb, "ok")
        return result

    async def wait_until(self, kind: Kind, key: str, condition: Callable[[], bool]) -> None:
        """Waits for the watch to show a write, so that the next plan does not make it again."""
        changed = self._waiting[kind, key] = asyncio.Event()
        try:
            async with self._clock.timeout(_WATCH_LAG_MAX_S):
                while not condition():
                    await changed.wait()
                    changed.clear()
        finally:
            self._waiting.pop((kind, key), None)

    async def _remove_hash(self, kind: Kind, key: str) -> bool:
        """Returns whether it wrote. A cell may refuse updates, and must still be cleaned."""
        cache = self._caches[kind]
        existing, seen = cache.objects[key], cache.versions[key]
        if names.HASH not in existing.metadata.annotations:
            return False
        value = copies.without_hash(existing).SerializeToString()
        try:
            version: int = await self.send("update", lambda: self._cluster.update(kind, key, seen, value))
        except ClusterError as error:
            if error.outcome is Outcome.REFUSED:
                return False
            raise
        await self.wait_until(kind, key, lambda: cache.versions.get(key) != seen or version == seen)
        return version != seen

    async def _write(self, copy: Copy, memory: _Memory, earlier_needs: str) -> Trouble | None:
        cluster, cache, kind, key = self._cluster, self._caches[copy.kind], copy.kind, _key(copy.message)
        existing = cache.objects.get(key)
        if existing is None:
            if memory.trouble.reason == "Conflict" and (conflict := await self._conflict(copy)):
                return conflict
            try:
                version = await self.send(
                    "create", lambda: cluster.create(kind, key, copy.message.SerializeToString())
                )
            except ClusterError as error:
                if error.outcome is not Outcome.CONFLICT:
                    raise
                return await self._conflict(copy) or RETRY
        elif copies.is_terminating(existing):
            return RETRY
        else:
            is_another = copies.source_uid_of(existing) != copies.source_uid_of(copy.message)
            if is_another and names.WORKLOAD in existing.metadata.annotations:
                owner = existing.metadata.annotations.get(names.WORKLOAD)
                if owner == copy.message.metadata.annotations.get(names.WORKLOAD):
                    return RETRY  # It is an earlier workload's of the same name, and is being swept.
                return Trouble("Conflict", f"{kind.name} {existing.metadata.name} belongs to {owner}")
            if existing.metadata.annotations.get(names.HASH) == copy.hash:
                memory.quiet_until = self._clock.monotonic() + _REPAIR_INTERVAL_S
            message, seen = copies.written_over(existing, copy), cache.versions[key]
            if earlier_needs:
                message.metadata.annotations[names.EARLIER_NEEDS] = earlier_needs
            try:
                version = await self.send(
                    "update", lambda: cluster.update(kind, key, seen, message.SerializeToString())
                )
            except ClusterError as error:
                if error.outcome is Outcome.CONFLICT:
                    memory.quiet_until = 0
                # A dependent that was made anew in the parent may differ in a field that cannot change.
                if error.outcome is Outcome.REFUSED and is_another:
                    return await self.remove(kind, existing, is_final=True) or RETRY
                raise
        await self.wait_until(kind, key, lambda: cache.versions.get(key, 0) >= version)
        # A later version may hold someone's edit, so it is judged as after a restart.
        is_as_stored = cache.versions[key] == version
        memory.fingerprint = copies.fingerprint(cache.objects[key], copy) if is_as_stored else ""
        memory.good_version = version
        memory.backoff.reset()
        return None

    async def _conflict(self, copy: Copy) -> Trouble | None:
        async with self._clock.timeout(_WRITE_TIMEOUT_S):
            stored = await self._cluster.get(copy.kind, _key(copy.message))
        if stored is None or copies.is_ours(pb.PartialObject.FromString(stored.value), self._identity):
            return None
        name = f"{copy.kind.name} {copy.message.metadata.name}"
        return Trouble("Conflict", f"{name} already exists, and this parent did not make it")

    def _memory(self, copy: Copy) -> _Memory:
        known = self._memories.setdefault(copy.message.metadata.namespace, {})
        memory = known.get(copy.reference)
        if memory is None or memory.copy.hash != copy.hash:
            memory = known[copy.reference] = _Memory(copy)
        return memory


def trouble_of(error: Exception, what: str) -> Trouble:
    if isinstance(error, ClusterError) and error.outcome is Outcome.REFUSED:
        return Trouble("Refused", f"it refused {what}: {error}")
    return RETRY


def _key(message: Any) -> str:
    return object_key(message.metadata.namespace, message.metadata.name)
