"""The one interface through which the scheduler, the fleet and controllers reach a cluster.

It is shaped for a million objects: they travel in batches of parallel lists, undecoded, and a batch
costs one callback. An object is three things:

- its *key*, `namespace/name` or `name`;
- its *version*, the resourceVersion as a number. The one inside the value means nothing, in either direction;
- its *value*, the protobuf message without Kubernetes' envelope, or JSON for a custom resource.

Everything runs on one event loop. A callback is never called from inside the call that was given it.
"""

import asyncio
import enum
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, Protocol

from meganode.errors import MeganodeError
from meganode.etcd.sieve import Sieve
from meganode.kube.registry.pod import BindingRules
from meganode.kube.storage.changes import Changes as Changes
from meganode.kube.storage.changes import Stored as Stored
from meganode.kube.types.kinds import Kind

_PATCH_ATTEMPTS_MAX = 8


class Outcome(enum.Enum):
    """Why a request failed. Only after UNKNOWN may a write have been applied."""

    CONFLICT = "conflict"  # a stale version or UID, a name in use, or a pod that is already bound
    NOT_FOUND = "not found"
    REFUSED = "refused"  # invalid, forbidden, or stopped by admission
    UNAVAILABLE = "unavailable"  # not reached, or still overloaded after retries
    UNKNOWN = "unknown outcome"  # sent, and the answer was lost


class Failure(NamedTuple):
    outcome: Outcome
    message: str


class ClusterError(MeganodeError):
    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.failure = Failure(outcome, message)


@dataclass(slots=True)
class Results:
    """What became of a batch, by position in it."""

    # The new version; 0 after a failure, and possibly after a bind or a delete, which need not report one.
    versions: list[int]
    failures: dict[int, Failure] = field(default_factory=dict)
    # Filled by `read` alone.
    values: dict[int, bytes] = field(default_factory=dict)


Done = Callable[[Results], None]
# Given an object's key and current value, returns its new value, or None to leave it as it is.
Patch = Callable[[str, bytes], bytes | None]


class PendingBatch:
    """Gathers the results of a batch as its requests finish."""

    def __init__(self, size: int, done: Done) -> None:
        self.results = Results([0] * size)
        self._left, self._done = size, done
        if not size:
            asyncio.get_running_loop().call_soon(done, self.results)

    def finished(self, count: int = 1) -> None:
        self._left -= count
        if not self._left:
            self._done(self.results)


class Watcher(Protocol):
    def changed(self, changes: Changes) -> None:
        """Takes the listed objects, then every change. A relist repeats objects that did not change,
        and may show a new object, with another UID, under an old key."""

    def synced(self) -> None:
        """A list is complete: the first, or a later one."""

    def known_keys(self) -> Iterable[str]:
        """The keys that the watcher holds. Those that a relist does not find are reported as gone."""


class Writer(ABC):
    """Sends requests on a connection of its own, with its own bound on how many are in flight.

    Each object is a request of its own, and they may finish in any order. `done` is called once for a
    batch, when all of it has finished. The lists of a batch must not change until then.
    """

    @property
    @abstractmethod
    def room(self) -> int:
        """How many more objects it can send now. Any more wait in memory, so callers keep to this."""

    @abstractmethod
    def read(self, kind: Kind, keys: Sequence[str], done: Done) -> None: ...

    @abstractmethod
    def create(self, kind: Kind, keys: Sequence[str], values: Sequence[bytes], done: Done) -> None:
        """The cluster gives each its UID and creation time. Direct mode validates nothing,
        and applies only the defaults in `kube/registry/generic.py`."""

    @abstractmethod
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
        """Replaces each object, or with `status` its status, if it still has that version.
        The value is the whole object either way."""

    @abstractmethod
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
        """Binds each pod, given as last seen. It is a conflict if the pod has changed since, has a node or
        a scheduling gate, or is being deleted. Direct mode follows `rules`, or else those of 1.34."""

    @abstractmethod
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
        """Deletes each object if it has that UID (any, if empty), honouring finalizers and a pod's grace.

        With `versions`, it is a conflict if an object has changed since."""

    def patch(
        self, kind: Kind, keys: Sequence[str], change: Patch, done: Done, *, status: bool = False
    ) -> None:
        """Reads each object, changes it and writes it back; again if someone else wrote in between."""
        GuaranteedUpdate(
            partial(self.read, kind), partial(self.update, kind, status=status), keys, change, done
        ).begin()


class GuaranteedUpdate:
    """Reads, changes and writes a batch, and repeats for the objects that conflict.

    `change` fails an object by raising ClusterError.
    """

    def __init__(
        self,
        read: Callable[[Sequence[str], Done], None],
        write: Callable[[Sequence[str], Sequence[int], Sequence[bytes], Done], None],
        keys: Sequence[str],
        change: Patch,
        done: Done,
    ) -> None:
        self._read, self._write, self._keys, self._change, self._done = read, write, keys, change, done
        self._results = Results([0] * len(keys))
        self._attempts = 0

    def begin(self) -> None:
        self._attempt(range(len(self._keys)))

    def _attempt(self, positions: Sequence[int]) -> None:
        self._attempts += 1
        self._read([self._keys[at] for at in positions], partial(self._apply, positions))

    def _apply(self, positions: Sequence[int], found: Results) -> None:
        changed, versions, values = [], [], []
        for index, at in enumerate(positions):
            if index in found.failures:
                self._results.failures[at] = found.failures[index]
                continue
            try:
                value = self._change(self._keys[at], found.values[index])
            except ClusterError as error:
                self._results.failures[at] = error.failure
                continue
            if value is None:
                self._results.versions[at] = found.versions[index]
            else:
                changed.append(at)
                versions.append(found.versions[index])
                values.append(value)
        self._write([self._keys[at] for at in changed], versions, values, partial(self._finish, changed))

    def _finish(self, positions: Sequence[int], written: Results) -> None:
        again = []
        for index, at in enumerate(positions):
            failure = written.failures.get(index)
            if failure is None:
                self._results.versions[at] = written.versions[index]
            elif failure.outcome is Outcome.CONFLICT and self._attempts < _PATCH_ATTEMPTS_MAX:
                again.append(at)
            else:
                self._results.failures[at] = failure
        if again:
            self._attempt(again)
        else:
            self._done(self._results)


class Cluster(ABC):
    """Open one with `meganode.kube.client.connect.open_cluster`.

    `fields` is a field selector, and only a hint: direct mode delivers every object regardless.
    So is `sieve`, which only direct mode applies.
    The coroutines for single objects are for cold paths, and raise ClusterError.
    """

    # Whether kube-apiserver is bypassed.
    direct: bool

    @abstractmethod
    async def watch(
        self,
        kind: Kind,
        watcher: Watcher,
        *,
        namespace: str = "",
        fields: str = "",
        sieve: Sieve | None = None,
    ) -> None:
        """Lists, then follows changes until cancelled, through restarts and expired versions.

        A custom kind that is not installed is empty until it is. Raises ClusterError if the first list is
        forbidden, or an optional kind is not served, and whatever the watcher raises.
        """

    async def labelled_watch(self, kind: Kind, watcher: Watcher, labels: str, *, namespace: str = "") -> None:
        """As `watch`. The label selector is a hint, as `fields` is."""
        await self.watch(kind, watcher, namespace=namespace)

    @abstractmethod
    def pages(self, kind: Kind, *, namespace: str = "", fields: str = "") -> AsyncIterator[Changes]:
        """Every object at one moment, a page at a time."""

    def labelled_pages(
        self, kind: Kind, labels: str, *, namespace: str = "", fields: str = ""
    ) -> AsyncIterator[Changes]:
        """As `pages`. The label selector is a hint, as `fields` is."""
        return self.pages(kind, namespace=namespace, fields=fields)

    @abstractmethod
    def writer(self) -> Writer:
        """A new writer, which lasts as long as the cluster is open."""

    @abstractmethod
    async def close(self) -> None:
        """Drops the connections. Batches in flight are never answered."""

    async def coalesce_reads(self) -> None:
        """While it runs, all replies and events wait up to 50 ms to be read together, which saves CPU.

        The store sends them in batches as it is, so in direct mode it returns at once.
        """
        return

    async def server_version(self) -> int | None:
        """kube-apiserver's minor version, or the one that it emulates. None if there is none to be had."""
        return None

    async def git_version(self) -> str:
        """kube-apiserver's whole version, such as v1.34.3. Empty if there is none to be had."""
        return ""

    async def namespaced_kinds(self) -> list[Kind] | None:
        """Every kind that is deleted with a namespace, to be read as JSON. None if there is no discovery."""
        return None

    async def get(self, kind: Kind, key: str) -> Stored | None:
        try:
            results = await _one(partial(self._shared_writer.read, kind, [key]))
        except ClusterError as error:
            if error.outcome is Outcome.NOT_FOUND:
                return None
            raise
        return Stored(results.versions[0], results.values[0])

    async def create(self, kind: Kind, key: str, value: bytes) -> int:
        return (await _one(partial(self._shared_writer.create, kind, [key], [value]))).versions[0]

    async def update(self, kind: Kind, key: str, version: int, value: bytes, *, status: bool = False) -> int:
        submit = partial(self._shared_writer.update, kind, [key], [version], [value], status=status)
        return (await _one(submit)).versions[0]

    async def patch(self, kind: Kind, key: str, change: Patch, *, status: bool = False) -> int:
        submit = partial(self._shared_writer.patch, kind, [key], change, status=status)
        return (await _one(submit)).versions[0]

    async def delete(
        self, kind: Kind, key: str, uid: str = "", *, grace_s: int | None = None, version: int = 0
    ) -> None:
        versions = [version] if version else []
        await _one(
            partial(self._shared_writer.delete, kind, [key], [uid], grace_s=grace_s, versions=versions)
        )

    @cached_property
    def _shared_writer(self) -> Writer:
        return self.writer()


async def results_of(submit: Callable[[Done], None]) -> Results:
    """Awaits a batch: `await results_of(partial(writer.create, kind, keys, values))`."""
    future: asyncio.Future[Results] = asyncio.get_running_loop().create_future()
    submit(lambda results: None if future.done() else future.set_result(results))
    return await future


async def _one(submit: Callable[[Done], None]) -> Results:
    results = await results_of(submit)
    if results.failures:
        raise ClusterError(*results.failures[0])
    return results
