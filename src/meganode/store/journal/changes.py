"""What one keyspace has yet to give the journal, and its part of a batch."""

import struct
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial

from meganode.etcd.errors import EtcdError
from meganode.store.formats_pb2 import BatchHeader, Metadata, TenantChange
from meganode.store.journal._commits import Commits
from meganode.store.mvcc._keyspace import Keyspace
from meganode.store.mvcc.leases import Leases, as_changes

ROOT_ID = 0
HEADER_SIZE = struct.Struct("<I")


def split_batch(batch: bytes) -> tuple[BatchHeader, bytes]:
    """The header, and the root's records."""
    records_start = HEADER_SIZE.size + HEADER_SIZE.unpack_from(batch)[0]
    header = BatchHeader.FromString(batch[HEADER_SIZE.size : records_start])
    return header, batch[records_start : len(batch) - _tenants_bytes(header)]


def tenants_parts(batch: bytes, header: BatchHeader) -> Iterator[tuple[TenantChange, bytes, bytes]]:
    """Each tenant's change, the keys that were loaded into it, and the records of its writes."""
    end = len(batch) - _tenants_bytes(header)
    for change in header.tenants:
        start, middle = end, end + change.loaded_bytes
        end = middle + change.record_bytes
        yield change, batch[start:middle], batch[middle:end]


def _tenants_bytes(header: BatchHeader) -> int:
    return sum(change.loaded_bytes + change.record_bytes for change in header.tenants)


class _State(Enum):
    LIVE = auto()
    DELETING = auto()  # the next batch says so
    DELETED = auto()


_LIVE = _State.LIVE  # quicker to look up, and every batch does


class Changes:
    def __init__(
        self,
        keyspace_id: int,
        keyspace: Keyspace,
        leases: Leases,
        metadata: Metadata,
        on_changed: Callable[["Changes"], object],
        on_committed: Callable[[], object],
    ) -> None:
        self.id, self.metadata = keyspace_id, metadata
        self._keyspace, self._leases = keyspace, leases
        self._on_changed = partial(on_changed, self)
        self._state = _State.LIVE
        self._metadata_changed = self._adopts_root = False
        self._loaded: list[bytes] = []
        self.commits = Commits(keyspace, self._on_changed, on_committed)
        self.pause_requests: Callable[[bool], object] = lambda _paused: None
        # Told its bytes in a batch, and the seconds that the batch took.
        self.on_released: Callable[[int, float], object] = lambda _bytes, _seconds: None
        # Of the batch being written: the replies that wait for it, and the revisions that it reserves.
        self._sealed: tuple[object, ...] = ()
        self._sealed_bytes = self._sealed_calls = self._revision_limit = 0

    def uncommitted_bytes(self, call_bytes: int) -> int:
        """What is in the batch being written or awaits the next, with `call_bytes` for each waiting call."""
        calls = self._sealed_calls + len(self.commits)
        return self._sealed_bytes + self._keyspace.unjournalled_bytes + calls * call_bytes

    @property
    def is_deleted(self) -> bool:
        return self._state is not _State.LIVE

    @property
    def is_in_txn(self) -> bool:
        """Whether a long Txn is half done."""
        return self._keyspace.txn_revision != self._keyspace.revision

    def note_metadata_change(self) -> None:
        self._metadata_changed = True
        self.commits.hold()
        self._on_changed()

    def note_adoption(self) -> None:
        self._adopts_root = True
        self.note_metadata_change()

    def note_loaded(self, records: bytes) -> None:
        self._loaded.append(records)
        self._on_changed()

    def note_deletion(self) -> None:
        self._state = _State.DELETING
        self._on_changed()

    def note_stop(self) -> None:
        self.metadata.stopped = True
        self.metadata.revision_ceiling = self._keyspace.revision
        self.note_metadata_change()

    def seal(self, header: BatchHeader, records: list[bytes], revisions_reserved: int) -> bool:
        """Adds its part to a batch. Returns whether `release` must follow: not if it has been deleted."""
        if self._state is not _LIVE:
            if self._state is _State.DELETING:
                header.tenants.add(id=self.id, deleted=True, adopts_root=self._adopts_root)
            self._state = _State.DELETED
            self.abandon(EtcdError.STOPPED)
            return False
        if self._keyspace.revision > self._revision_limit:
            self._revision_limit = self._reserve_revisions(revisions_reserved)
        self.metadata.revision = self._keyspace.revision
        self._sealed_bytes, self._sealed_calls = self._keyspace.unjournalled_bytes, len(self.commits)
        written, leases = self._keyspace.take_unjournalled(), self._leases.unjournalled
        part: BatchHeader | TenantChange = header
        if self.id != ROOT_ID and (written or leases or self._loaded or self._metadata_changed):
            part = header.tenants.add(id=self.id, record_bytes=sum(map(len, written)))
            part.loaded_bytes, part.adopts_root = sum(map(len, self._loaded)), self._adopts_root
            records += self._loaded
            self._loaded, self._adopts_root = [], False
        records += written
        if self._metadata_changed:
            part.metadata.CopyFrom(self.metadata)
            self._metadata_changed = False
        if leases:
            part.leases.extend(as_changes(leases))
            leases.clear()
        self._sealed = self.commits.seal()
        return True

    def release(self, is_shared: bool, took_s: float) -> None:
        if not self._sealed:
            return  # It has been abandoned.
        # With a shared journal nothing commits at once, as we may have lost the lead without knowing.
        self.commits.revision_limit = -1 if is_shared else self._revision_limit
        sealed, self._sealed = self._sealed, ()
        self.commits.release(sealed, self._metadata_changed or bool(self._leases.unjournalled))
        size, self._sealed_bytes, self._sealed_calls = self._sealed_bytes, 0, 0
        self.on_released(size, took_s)

    def abandon(self, error: EtcdError) -> None:
        """Fails the calls that are waiting. Their writes may or may not be in the journal."""
        sealed, self._sealed = self._sealed, ()
        self.commits.abandon(sealed or self.commits.seal(), error.code, error.message)

    def _reserve_revisions(self, count: int) -> int:
        """Journals a ceiling ahead of the revisions in use, so that none is reused after a crash.

        Returns the revision at which the ceiling must be raised again.
        """
        margin = count // 2
        if self._keyspace.revision > self.metadata.revision_ceiling - margin and not self.metadata.stopped:
            self.metadata.revision_ceiling = self._keyspace.revision + count
            self._metadata_changed = True
        return self.metadata.revision_ceiling - margin
