"""One keyspace as a snapshot and the journal describe it, and what to do if some of it was lost."""

import asyncio
from random import Random

from meganode.runtime.clock import Clock
from meganode.store.formats_pb2 import BatchHeader, Manifest, Metadata, TenantChange
from meganode.store.journal.batch import ROOT_ID
from meganode.store.journal.disk import Files
from meganode.store.journal.frames import CorruptionError
from meganode.store.mvcc._keyspace import Keyspace
from meganode.store.mvcc._kinds import Kind
from meganode.store.mvcc.leases import Leases
from meganode.store.mvcc.quota import COMPACTOR_KEY
from meganode.store.mvcc.retention import Retention
from meganode.store.settings import Settings
from meganode.store.snapshot import snapshot_files


def new_metadata(random: Random) -> Metadata:
    return Metadata(
        cluster_id=random.getrandbits(64), member_id=random.getrandbits(64), revision=1, compacted=-1
    )


class Replica:
    def __init__(self, settings: Settings, clock: Clock, random: Random, keyspace_id: int = ROOT_ID) -> None:
        self.id = keyspace_id
        self.settings = settings
        self.clock = clock
        self.keyspace = Keyspace(settings.unsaved_prefixes)
        self.leases = Leases(self.keyspace, clock.monotonic, random)
        self.retention = Retention(self.keyspace, settings.history_bytes, clock.monotonic)
        self.metadata = new_metadata(random)

    @property
    def key_count(self) -> int:
        return sum(kind.keys for kind in self.keyspace.kinds.all)

    @property
    def has_keys(self) -> bool:
        """The compactor's key does not count, since a restore or a restart may add it to an empty store."""
        return self.key_count > bool(self.keyspace.get(COMPACTOR_KEY, self.keyspace.revision))

    def configure(self, settings: Settings) -> None:
        self.settings, self.retention.budget_bytes = settings, settings.history_bytes

    async def load_snapshot(self, files: Files, manifest: Manifest) -> None:
        keyspace = self.keyspace
        changed: dict[Kind, int] = {}
        for entry in manifest.kinds:
            kind = keyspace.kinds.named(entry.prefix)  # kinds beyond the limit all share `other`
            changed[kind] = max(entry.changed, changed.get(kind, 0))
        for entry in snapshot_files.own_files(manifest):
            async for place, records in snapshot_files.stream_records(files, entry):
                await self.load(records, place, as_history=False)
        for kind in keyspace.kinds.all:
            kind.changed = kind.discarded = changed.get(kind, manifest.metadata.revision)
        self.leases.load(manifest.leases)
        self._adopt(manifest.metadata)

    async def apply(self, change: BatchHeader | TenantChange, records: bytes, place: str) -> None:
        """Its part of one batch. The keyspace's `finish_loading` must follow the last."""
        await self.load(records, place, as_history=True)
        self.leases.load(change.leases)
        self.keyspace.committed = self.keyspace.revision
        if change.HasField("metadata"):
            self._adopt(change.metadata)
        if self.retention.is_due() or change.HasField("metadata"):
            while self.retention.step(self.keyspace.revision):
                await asyncio.sleep(0)

    def account_for_losses(self, lost_tail: bool) -> str:
        """Makes clients relist whatever may have gone, which it names, and never reuses a revision."""
        keyspace, metadata = self.keyspace, self.metadata
        volatile = list(metadata.volatile_prefixes)
        any_key_lost = (
            lost_tail
            or (metadata.buffered and not metadata.stopped)
            or b"" in volatile
            or (bool(volatile) and volatile != self.settings.unsaved_prefixes)
        )
        if not any_key_lost and not volatile:
            return ""
        # A watcher that had seen everything resumes one above the ceiling, and must be refused too.
        keyspace.revision = max(keyspace.revision, metadata.revision_ceiling) + 2
        if lost_tail:
            keyspace.revision += 2 * self.settings.revisions_reserved  # the tail may have held a reservation
        if any_key_lost:
            keyspace.compacted = metadata.compacted = keyspace.revision
        for kind in keyspace.kinds.all:
            if kind.is_volatile:
                kind.discarded = keyspace.revision - 1
        # kube-apiserver panics if this key, which it once wrote, has gone.
        may_have_gone = any_key_lost or keyspace.kinds.is_volatile(COMPACTOR_KEY)
        if may_have_gone and not keyspace.get(COMPACTOR_KEY, keyspace.revision):
            keyspace.put(COMPACTOR_KEY, b"0")
        keyspace.committed = keyspace.end_txn()
        return "keys of any kind" if any_key_lost else "volatile keys"

    def _adopt(self, metadata: Metadata) -> None:
        self.metadata = Metadata.FromString(metadata.SerializeToString())
        self.keyspace.committed = self.keyspace.revision = max(self.keyspace.revision, metadata.revision)
        self.keyspace.compacted = metadata.compacted

    async def load(self, records: bytes, place: str, as_history: bool) -> None:
        offset = 0
        while offset < len(records):
            if offset:
                await asyncio.sleep(0)  # a standby goes on forwarding calls through a large batch
            try:
                # A snapshot's keys are in order already.
                offset = self.keyspace.load_some(records, offset, as_history, more_follow=as_history)
            except ValueError as error:
                raise CorruptionError(place, str(error)) from error
