"""Writes to the store: for each object, the guarded Txn that kube-apiserver would send."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from meganode.etcd import etcd_pb2 as etcd
from meganode.etcd.pipelining import TxnFailures
from meganode.kube.client.cluster import (
    ClusterError,
    Done,
    Failure,
    GuaranteedUpdate,
    Outcome,
    PendingBatch,
    Results,
    Writer,
)
from meganode.kube.codec.envelope import metadata_of
from meganode.kube.registry import generic
from meganode.kube.registry.pod import BindingRules
from meganode.kube.storage.changes import Stored
from meganode.kube.storage.storage import Storage, UnreadableError
from meganode.kube.types.kinds import PODS, Kind
from meganode.rpc.status import Code, NotProcessedError, RpcError
from meganode.runtime.clock import Clock

_IN_FLIGHT_MAX = 8192
# A value that stands for a deletion. No object is empty.
_GONE = b""
_NEVER_APPLIED = {
    Code.INVALID_ARGUMENT: Outcome.REFUSED,
    Code.PERMISSION_DENIED: Outcome.REFUSED,
    Code.UNAUTHENTICATED: Outcome.REFUSED,
    Code.NOT_FOUND: Outcome.UNAVAILABLE,
    Code.RESOURCE_EXHAUSTED: Outcome.UNAVAILABLE,
}


class DirectWriter(Writer):
    def __init__(self, storage_of: Callable[[Kind], Storage], clock: Clock) -> None:
        self._storage, self._clock = cache(storage_of), clock
        self._in_flight = 0

    @property
    def room(self) -> int:
        return max(0, _IN_FLIGHT_MAX - self._in_flight)

    def read(self, kind: Kind, keys: Sequence[str], done: Done) -> None:
        pending, storage = PendingBatch(len(keys), done), self._storage(kind)
        self._in_flight += len(keys)
        for position, key in enumerate(keys):
            storage.read(key, partial(self._was_read, kind, key, pending, position))

    def create(self, kind: Kind, keys: Sequence[str], values: Sequence[bytes], done: Done) -> None:
        self._write(kind, keys, None, generic.created(kind, values, int(self._clock.time())), done)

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
        self._write(kind, keys, versions, values, done)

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
        bound = (rules or BindingRules()).bound(pods, nodes, int(self._clock.time()))
        if None not in bound:
            self._write(PODS, keys, versions, bound, done)
            return
        results, bindable = Results([0] * len(keys)), [at for at, pod in enumerate(bound) if pod is not None]
        for at in set(range(len(keys))).difference(bindable):
            problem = f"pod {keys[at]} is bound, gated or being deleted"
            results.failures[at] = Failure(Outcome.CONFLICT, problem)

        def merge(written: Results) -> None:
            results.failures |= {bindable[at]: failure for at, failure in written.failures.items()}
            for at, version in zip(bindable, written.versions, strict=True):
                results.versions[at] = version
            done(results)

        sent_keys, sent_versions = [keys[at] for at in bindable], [versions[at] for at in bindable]
        self._write(PODS, sent_keys, sent_versions, list(filter(None, bound)), merge)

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
        wanted = dict(zip(keys, uids, strict=True))
        seen = dict(zip(keys, versions, strict=True)) if versions else {}

        def read_unchanged(keys: Sequence[str], done: Done) -> None:
            def check(found: Results) -> None:
                for at, key in enumerate(keys):
                    if at not in found.failures and found.versions[at] != seen[key]:
                        found.failures[at] = Failure(Outcome.CONFLICT, f"{kind.name} {key} has changed")
                done(found)

            self.read(kind, keys, check)

        def change(key: str, value: bytes) -> bytes | None:
            if kind.custom:
                raise ClusterError(Outcome.REFUSED, "direct mode does not delete custom resources")
            if wanted[key] and metadata_of(value).uid != wanted[key]:
                problem = f"{key} has been replaced by another object of that name"
                raise ClusterError(Outcome.CONFLICT, problem)
            rest = generic.deleted(kind, value, grace_s, int(self._clock.time()))
            return None if rest == value else rest or _GONE

        def write(keys: Sequence[str], versions: Sequence[int], values: Sequence[bytes], done: Done) -> None:
            self._write(kind, keys, versions, [value or None for value in values], done)

        read = read_unchanged if seen else partial(self.read, kind)
        GuaranteedUpdate(read, write, keys, change, done).begin()

    def _was_read(
        self,
        kind: Kind,
        key: str,
        pending: PendingBatch,
        position: int,
        answer: Stored | RpcError | UnreadableError | None,
    ) -> None:
        results = pending.results
        if isinstance(answer, Stored):
            results.versions[position], results.values[position] = answer
        elif isinstance(answer, RpcError):
            results.failures[position] = Failure(Outcome.UNAVAILABLE, str(answer))
        else:
            results.failures[position] = _not_found(kind, key) if answer is None else unreadable(answer)
        self._in_flight -= 1
        pending.finished()

    def _write(
        self,
        kind: Kind,
        keys: Sequence[str],
        versions: Sequence[int] | None,
        values: Sequence[bytes | None],
        done: Done,
    ) -> None:
        def written(revisions: Sequence[int], failures: TxnFailures) -> None:
            self._in_flight -= len(revisions)
            done(
                Results(list(revisions), {at: _failure(kind, keys[at], why) for at, why in failures.items()})
            )

        self._in_flight += len(keys)
        self._storage(kind).write(keys, versions, values, written)


def unreadable(error: UnreadableError) -> Failure:
    return Failure(Outcome.REFUSED, f"{error}; direct mode cannot work with encryption at rest")


def _not_found(kind: Kind, key: str) -> Failure:
    return Failure(Outcome.NOT_FOUND, f"{kind.name} {key} was not found")


def _failure(kind: Kind, key: str, cause: etcd.TxnResponse | RpcError) -> Failure:
    if isinstance(cause, NotProcessedError):
        return Failure(Outcome.UNAVAILABLE, str(cause))
    if isinstance(cause, RpcError):
        return Failure(_NEVER_APPLIED.get(cause.code, Outcome.UNKNOWN), str(cause))
    if not cause.responses:
        return Failure(Outcome.CONFLICT, f"{kind.name} {key} already exists")
    if cause.responses[0].response_range.kvs:
        return Failure(Outcome.CONFLICT, f"{kind.name} {key} has changed")
    return _not_found(kind, key)
