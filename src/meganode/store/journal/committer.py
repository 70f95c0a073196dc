"""Group commit: all that arrives from any tenant while one batch is being written goes into the next."""

import asyncio
import errno
from collections.abc import Callable
from typing import TypeVar

from meganode.errors import MeganodeError
from meganode.etcd.errors import EtcdError
from meganode.runtime.clock import Clock
from meganode.store.formats_pb2 import BatchHeader
from meganode.store.journal import Journal
from meganode.store.journal._changes import Changes
from meganode.store.journal.batch import HEADER_SIZE, ROOT_ID
from meganode.store.journal.frames import FIRST_VERSION, version_for

T = TypeVar("T")

_OPEN_TXN_POLL_S = 0.005


class JournalFailure(MeganodeError):
    def __init__(self, cause: OSError) -> None:
        super().__init__(f"cannot write the journal: {cause}")


class Committer:
    def __init__(self, journal: Journal, revisions_reserved: int, clock: Clock) -> None:
        self._journal = journal
        self._clock = clock
        self._revisions_reserved = revisions_reserved
        self._all: dict[int, Changes] = {}
        # Only these cost a batch anything, so idle tenants are free.
        self._changed: dict[int, Changes] = {}
        self._header = BatchHeader()  # the next batch's. Most leave it empty, and it is used again
        self._failure: JournalFailure | None = None
        self._append_started: float | None = None
        self._has_work = asyncio.Event()
        self._commit_lock = asyncio.Lock()
        self.on_synced: Callable[[float], object] = lambda _seconds: None
        self.on_deleted: Callable[[int], object] = lambda _position: None

    @property
    def waited_s(self) -> float:
        """How long the append under way has taken."""
        return 0 if self._append_started is None else self._clock.monotonic() - self._append_started

    @property
    def stop_error(self) -> EtcdError:
        """What a call is told when the store ends before it."""
        return EtcdError.LEADER_CHANGED if self._journal.is_shared else EtcdError.STOPPED

    def add(self, changes: Changes) -> None:
        self._all[changes.id] = changes

    def note(self, changes: Changes) -> None:
        """Has this keyspace take part in the next batch."""
        self._changed[changes.id] = changes
        self._has_work.set()

    async def run(self) -> None:
        """Ends when the metadata says that the store has stopped."""
        while not self._all[ROOT_ID].metadata.stopped:
            await self._has_work.wait()
            await self.flush()

    async def flush(self) -> None:
        async with self._commit_lock:
            await self._commit_batch(lambda: None)

    async def sync(self) -> None:
        try:
            await self._journal.sync()
        except OSError as error:
            raise self._fail(error) from error

    async def checkpoint(self, capture: Callable[[], T]) -> tuple[T, int]:
        """Calls `capture` in exactly the state that replaying up to the returned position gives."""
        await self.sync()  # so that the cut, which writes wait for, has little left to sync
        paused: set[Changes] = set()
        try:
            while True:
                async with self._commit_lock:
                    busy = [each for each in self._all.values() if each.is_in_txn and not each.is_deleted]
                    if not busy:
                        return await self._commit_and_cut(capture)
                # A half-done Txn must not be captured. Those who have one begin no other meanwhile, since
                # among many tenants there might otherwise never be a moment with none.
                paused.update(busy)
                for changes in busy:
                    changes.pause_requests(True)
                await self._clock.sleep(_OPEN_TXN_POLL_S)
        finally:
            for changes in paused:
                changes.pause_requests(False)

    async def _commit_and_cut(self, capture: Callable[[], T]) -> tuple[T, int]:
        self._changed |= self._all
        captured = await self._commit_batch(capture)
        try:
            await self._journal.cut()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise  # nothing was written, so only the snapshot fails
            raise self._fail(error) from error
        return captured, self._journal.position

    async def stop(self) -> None:
        """Records that nothing was lost. No write may follow."""
        await self.flush()
        await self.sync()
        for changes in self._all.values():
            changes.note_stop()
        await self.flush()
        self._has_work.set()

    def abandon(self) -> None:
        for changes in self._all.values():
            changes.abandon(self.stop_error)

    async def _commit_batch(self, capture: Callable[[], T]) -> T:
        if self._failure:
            raise self._failure
        records, sealed = self._seal()
        captured, header, encoded = capture(), self._header, self._header.SerializeToString()
        sync, version = not self._all[ROOT_ID].metadata.buffered, FIRST_VERSION
        if encoded:
            self._header, version = BatchHeader(), version_for(has_tenants=bool(header.tenants))
            # Even in buffered mode the metadata must be on the disk before anyone relies on it.
            sync = sync or _changes_metadata(header)
        self._append_started = started = self._clock.monotonic()
        try:
            if encoded or records:
                head = HEADER_SIZE.pack(len(encoded)) + encoded
                await self._journal.append(head, *records, sync=sync, version=version)
            else:
                await self._journal.confirm()
        except OSError as error:
            self._failure = self._failure or JournalFailure(error)
        except asyncio.CancelledError:
            self._failure = self._failure or JournalFailure(InterruptedError("a write was interrupted"))
            raise
        finally:
            self._append_started = None
            if self._failure:
                self.abandon()
        if self._failure:
            raise self._failure
        took_s = self._clock.monotonic() - started
        if sync and (encoded or records):
            self.on_synced(took_s)
        if encoded and any(each.deleted for each in header.tenants):
            self.on_deleted(self._journal.position)
        for changes in sealed:
            changes.release(self._journal.is_shared, took_s)
        return captured

    def _seal(self) -> tuple[list[bytes], list[Changes]]:
        self._has_work.clear()
        changed, self._changed = self._changed, {}
        records: list[bytes] = []
        sealed = []
        # The root's records come first, and its id is the lowest.
        for keyspace_id in sorted(changed) if len(changed) > 1 else changed:
            if changed[keyspace_id].seal(self._header, records, self._revisions_reserved):
                sealed.append(changed[keyspace_id])
            else:
                self._all.pop(keyspace_id, None)
        return records, sealed

    def _fail(self, cause: OSError) -> JournalFailure:
        self._failure = self._failure or JournalFailure(cause)
        self.abandon()
        return self._failure


def _changes_metadata(header: BatchHeader) -> bool:
    tenants = header.tenants
    return header.HasField("metadata") or any(each.deleted or each.HasField("metadata") for each in tenants)
