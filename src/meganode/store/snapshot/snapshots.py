"""Takes snapshots in the background, which lets the journal be trimmed."""

import asyncio
import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from meganode.store.formats_pb2 import KindFile, Manifest, Metadata
from meganode.store.journal import Journal
from meganode.store.journal.committer import Committer
from meganode.store.journal.disk import Files
from meganode.store.mvcc import _reading
from meganode.store.mvcc._kinds import Kind
from meganode.store.mvcc.leases import list_leases
from meganode.store.mvcc.retention import Hold
from meganode.store.snapshot import snapshot_files
from meganode.store.snapshot.replica import Replica
from meganode.store.snapshot.replicas import Replicas

_STALE_BYTES_MIN = 256 << 20
# A tenant's smaller kinds share a file, or a thousand clusters would make some 50,000.
SMALL_KIND_BYTES = 1 << 20

_log = logging.getLogger(__name__)


class _Abandoned(Exception):
    pass


class SnapshotStore(Protocol):
    """Where snapshots are kept."""

    @property
    def files(self) -> Files: ...
    @property
    def latest(self) -> Manifest: ...
    def records_name(self, position: int, index: int) -> str: ...
    async def publish(self, manifest: Manifest) -> None: ...
    async def clean(self) -> None:
        """Removes the files and the journal that no start can need any more."""


class _Kind(NamedTuple):
    kind: Kind
    changed: int
    keys: int


class _Captured(NamedTuple):
    """One keyspace at the snapshot's position."""

    replica: Replica
    metadata: bytes
    kinds: list[_Kind]
    ttls: dict[int, int]


class Snapshots:
    def __init__(
        self, replicas: Replicas, committer: Committer, journal: Journal, snapshot_store: SnapshotStore
    ) -> None:
        self._replicas = replicas
        self._committer = committer
        self._journal = journal
        self._store = snapshot_store
        self._files = snapshot_store.files
        self._snapshot_bytes = _size(snapshot_store.latest)
        self._weighed_at_bytes = -1
        self.taken = self.failed = 0
        self.is_wanted = False  # whether or not the journal is long
        self._abandoned = False

    @property
    def disk_bytes(self) -> int:
        return self._journal.size + self._snapshot_bytes

    def is_due(self, journal_bytes_max: int | None) -> bool:
        if self.is_wanted:
            return True
        if journal_bytes_max is not None:
            return (
                self._journal.size >= journal_bytes_max
                and self._journal.position > self._store.latest.position
            )
        # Weighing visits every kind of every tenant, so it waits for the journal to grow.
        if self.disk_bytes < _STALE_BYTES_MIN or abs(self.disk_bytes - self._weighed_at_bytes) < 1 << 20:
            return False
        kinds = (kind for replica in self._replicas.all for kind in replica.keyspace.kinds.all)
        live_bytes = sum(kind.live_bytes for kind in kinds if not kind.is_volatile)
        # A journal of nothing but new keys is as quick to load as their snapshot would be.
        is_due = self.disk_bytes - live_bytes >= max(_STALE_BYTES_MIN, live_bytes // 2)
        self._weighed_at_bytes = -1 if is_due else self.disk_bytes
        return is_due

    async def take(self) -> None:
        """An OSError leaves the previous snapshot and the journal as they were."""
        started, was_wanted = self._replicas.clock.monotonic(), self.is_wanted
        captured: list[_Captured] = []
        self.is_wanted = False
        try:
            _, position = await self._committer.checkpoint(
                lambda: captured.extend(map(_capture, self._replicas.all))
            )
            if position == self._store.latest.position:
                return
            manifest = await self._write(captured, position)
            await self._store.publish(manifest)
            self._snapshot_bytes = _size(manifest)
        except _Abandoned:
            return
        except BaseException:
            self.is_wanted |= was_wanted
            raise
        finally:
            for each in captured:
                each.replica.retention.snapshot_hold = None
            await self._store.clean()
        self.taken += 1
        of = (
            f"of {len(manifest.tenants)} tenants"
            if manifest.tenants
            else f"at revision {manifest.metadata.revision}"
        )
        _log.info("took a snapshot %s in %.1f s", of, self._replicas.clock.monotonic() - started)

    def abandon(self) -> None:
        """Ends a snapshot under way at its next slice, so that stopping is quick."""
        self._abandoned = True

    async def _write(self, captured: list[_Captured], position: int) -> Manifest:
        latest, whole = self._store.latest, Manifest(position=position)
        previous = {each.id: each for each in (latest, *latest.tenants)}
        names = (self._store.records_name(position, index) for index in itertools.count())
        for each in captured:
            manifest = whole.tenants.add(id=each.replica.id) if each.replica.id else whole
            manifest.metadata.CopyFrom(Metadata.FromString(each.metadata))
            for _ in list_leases(manifest, each.ttls):
                await asyncio.sleep(0)
            await self._write_kinds(each, manifest, previous.get(manifest.id, Manifest()), names)
            each.replica.retention.snapshot_hold = None
            await asyncio.sleep(0)
        return whole

    async def _write_kinds(
        self, captured: _Captured, manifest: Manifest, previous: Manifest, names: Iterator[str]
    ) -> None:
        replica, revision = captured.replica, manifest.metadata.revision
        # Which resources are in `other` differs from member to member, and from start to start.
        old_kinds = [
            each for each in previous.kinds if each.prefix or not replica.keyspace.kinds.has_overflowed
        ]
        reusable = {_identity(each): each for each in old_kinds if each.name}
        small: dict[tuple[bytes, int, int], Kind] = {}
        for kind, changed, keys in captured.kinds:
            entry = manifest.kinds.add(prefix=kind.prefix, changed=changed, keys=keys)
            if unchanged := reusable.get(_identity(entry)):
                entry.CopyFrom(unchanged)
            elif keys and replica.id and kind.live_bytes < SMALL_KIND_BYTES:
                small[_identity(entry)] = kind
                continue
            elif keys:
                await self._write_file(replica, [kind], revision, entry, next(names))
            if replica.retention.snapshot_hold:
                replica.retention.snapshot_hold.kinds.remove(kind)
        were_small = {_identity(each) for each in previous.kinds if each.keys and not each.name}
        if small and small.keys() == were_small and not replica.keyspace.kinds.has_overflowed:
            manifest.small_kinds.CopyFrom(previous.small_kinds)
        elif small:
            await self._write_file(replica, list(small.values()), revision, manifest.small_kinds, next(names))

    async def _write_file(
        self, replica: Replica, kinds: list[Kind], revision: int, entry: KindFile, name: str
    ) -> None:
        writer = await self._files.off_loop(snapshot_files.RecordsWriter, self._files, name, bool(replica.id))
        try:
            parts: list[bytes] = []
            for count, part in enumerate(self._slices(replica, kinds, revision), 1):
                parts += [part] if part else []
                await asyncio.sleep(0)
                if count % snapshot_files.FRAMES_PER_STEP == 0:
                    await self._files.off_loop(writer.write, parts)
                    parts = []
            await self._files.off_loop(writer.write, parts)
            await self._files.off_loop(writer.sync)
        finally:
            await self._files.off_loop(writer.close)
        entry.name, entry.size = name, writer.size
        await snapshot_files.verify_records(self._files, entry)

    def _slices(self, replica: Replica, kinds: list[Kind], revision: int) -> Iterator[bytes]:
        for kind in kinds:
            start: bytes | None = kind.prefix
            while start is not None:
                if self._abandoned:
                    raise _Abandoned
                part, _, start = _reading.scan(replica.keyspace, start, kind.end, revision, only=kind)
                yield part


def _capture(replica: Replica) -> _Captured:
    kinds = [kind for kind in replica.keyspace.kinds.all if not kind.is_volatile]
    replica.retention.snapshot_hold = Hold(kinds, replica.keyspace.revision)
    noted = [_Kind(kind, kind.changed, kind.keys) for kind in kinds]
    return _Captured(replica, replica.metadata.SerializeToString(), noted, replica.leases.ttls.copy())


def _identity(entry: KindFile) -> tuple[bytes, int, int]:
    return entry.prefix, entry.changed, entry.keys


def _size(manifest: Manifest) -> int:
    return sum(entry.size for entry in snapshot_files.all_files(manifest))
