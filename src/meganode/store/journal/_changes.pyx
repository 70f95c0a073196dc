"""What one keyspace has yet to give the journal, and its part of a batch."""

from functools import partial

cimport cython
from libc.stdint cimport int64_t

from meganode.etcd.errors import EtcdError
from meganode.store.journal.batch import ROOT_ID
from meganode.store.mvcc.leases import as_changes

from meganode.store.journal._commits cimport Commits
from meganode.store.mvcc._keyspace cimport Keyspace


cdef enum State:
    LIVE
    DELETING  # the next batch says so
    DELETED


@cython.final
cdef class Changes:
    cdef readonly object id, metadata
    cdef readonly Commits commits
    cdef public object pause_requests, on_released
    cdef Keyspace _keyspace
    cdef object _leases, _on_changed
    cdef State _state
    cdef bint _is_root, _metadata_changed, _adopts_root
    cdef list _loaded
    # Of the batch being written: the replies that wait for it, and the revisions that it reserves.
    cdef tuple _sealed
    cdef int64_t _sealed_bytes, _sealed_calls, _revision_limit

    def __init__(self, keyspace_id, Keyspace keyspace not None, leases, metadata, on_changed, on_committed):
        self.id, self.metadata, self._is_root = keyspace_id, metadata, keyspace_id == ROOT_ID
        self._keyspace, self._leases, self._loaded = keyspace, leases, []
        self._on_changed = partial(on_changed, self)
        self.commits = Commits(keyspace, self._on_changed, on_committed)
        self.pause_requests = lambda _paused: None

    def uncommitted_bytes(self, int64_t call_bytes):
        cdef int64_t calls = self._sealed_calls + len(self.commits)
        return self._sealed_bytes + self._keyspace.unjournalled_bytes + calls * call_bytes

    @property
    def is_deleted(self):
        return self._state != LIVE

    @property
    def is_in_txn(self):
        return self._keyspace.changes_in_txn != 0

    def note_metadata_change(self):
        self._metadata_changed = True
        self.commits.hold()
        self._on_changed()

    def note_adoption(self):
        self._adopts_root = True
        self.note_metadata_change()

    def note_loaded(self, bytes records not None):
        self._loaded.append(records)
        self._on_changed()

    def note_deletion(self):
        self._state = DELETING
        self._on_changed()

    def note_stop(self):
        self.metadata.stopped = True
        self.metadata.revision_ceiling = self._keyspace.revision
        self.note_metadata_change()

    def seal(self, header, list records not None, int64_t revisions_reserved):
        if self._state != LIVE:
            if self._state == DELETING:
                header.tenants.add(id=self.id, deleted=True, adopts_root=self._adopts_root)
            self._state = DELETED
            self.abandon(EtcdError.STOPPED)
            return False
        if self._keyspace.revision > self._revision_limit:
            self._revision_limit = self._reserve_revisions(revisions_reserved)
        self.metadata.revision = self._keyspace.revision
        self._sealed_bytes, self._sealed_calls = self._keyspace.unjournalled_bytes, len(self.commits)
        written, leases = self._keyspace.take_unjournalled(), self._leases.unjournalled
        part = header
        if not self._is_root and (written or leases or self._loaded or self._metadata_changed):
            part = header.tenants.add(id=self.id, record_bytes=sum(map(len, written)))
            part.loaded_bytes, part.adopts_root = sum(map(len, self._loaded)), self._adopts_root
            records.extend(self._loaded)
            self._loaded, self._adopts_root = [], False
        records.extend(written)
        if self._metadata_changed:
            part.metadata.CopyFrom(self.metadata)
            self._metadata_changed = False
        if leases:
            part.leases.extend(as_changes(leases))
            leases.clear()
        self._sealed = self.commits.seal()
        return True

    def release(self, bint is_shared, took_s):
        if self._sealed is None:
            return  # It has been abandoned.
        # With a shared journal nothing commits at once, as we may have lost the lead without knowing.
        self.commits.revision_limit = -1 if is_shared else self._revision_limit
        sealed, self._sealed = self._sealed, None
        self.commits.release(sealed, self._metadata_changed or bool(self._leases.unjournalled))
        size, self._sealed_bytes, self._sealed_calls = self._sealed_bytes, 0, 0
        if self.on_released is not None:
            self.on_released(size, took_s)

    def abandon(self, error):
        sealed, self._sealed = self._sealed, None
        self.commits.abandon(sealed or self.commits.seal(), error.code, error.message)

    cdef int64_t _reserve_revisions(self, int64_t count) except? -1:
        """Journals a ceiling ahead of the revisions in use, so that none is reused after a crash.

        Returns the revision at which the ceiling must be raised again.
        """
        cdef int64_t margin = count // 2
        if self._keyspace.revision > self.metadata.revision_ceiling - margin and not self.metadata.stopped:
            self.metadata.revision_ceiling = self._keyspace.revision + count
            self._metadata_changed = True
        return self.metadata.revision_ceiling - margin
