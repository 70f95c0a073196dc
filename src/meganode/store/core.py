"""The store without its network: its tenants, the journal that they share, and the background work."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial

from meganode.etcd.errors import EtcdError
from meganode.store.journal import Journal
from meganode.store.journal.committer import Committer, JournalFailure
from meganode.store.journal.frames import CorruptionError
from meganode.store.settings import Tenancy
from meganode.store.snapshot.replica import Replica
from meganode.store.snapshot.replicas import Replicas
from meganode.store.snapshot.snapshots import Snapshots, SnapshotStore
from meganode.store.tenant import Tenant

# So far below 2**63 that no revision, and no ceiling above it, can overflow.
RESTORED_REVISION_MAX = 1 << 62
UNCOLLECTED_BYTES_MAX = 64 << 20

_TICK_S = 0.25
_BUFFERED_SYNC_S = 1.0
_SNAPSHOT_RETRY_S = 30.0

_log = logging.getLogger(__name__)


class Store:
    def __init__(self, replicas: Replicas, journal: Journal, snapshot_store: SnapshotStore) -> None:
        """Takes over replicas that have caught up with the journal and are prepared to lead."""
        self.replicas, self.journal = replicas, journal
        self.settings, self.clock = replicas.settings, replicas.clock
        self._stopping = asyncio.Event()
        self._refuses_durable_writes = False
        self._removing = asyncio.Lock()  # held by a deletion or a replacement until it is committed
        self._uncollected_bytes = 0  # of the keyspaces that have been removed
        self.committer = Committer(journal, self.settings.revisions_reserved, self.clock)
        self.committer.on_deleted = self._on_deleted
        self._snapshot_store = snapshot_store
        self.snapshots = Snapshots(replicas, self.committer, journal, snapshot_store)
        # An earlier run may have ended before it took a deleted tenant's data off the disk.
        self.snapshots.is_wanted = replicas.last_deletion > snapshot_store.latest.position
        self._all: dict[int, Tenant] = {}
        # With `--tenants` it holds no keys, and its metadata is the store's.
        self.root = self._serve(replicas.root)
        served = [self._serve(replica) for replica in replicas.tenants.values()]
        # Those that the tenants file no longer names are here too.
        self.tenants = {tenant.name: tenant for tenant in served if tenant.name}
        # Told the name of a tenant that has been added, replaced or deleted.
        self.on_tenant_changed: Callable[[str], object] = lambda _name: None
        if replicas.adopted:
            self._all[replicas.adopted.id].changes.note_adoption()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Requests may be served only inside this. A failure of the journal interrupts the body."""
        await self._start()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.committer.run())
                background = [tasks.create_task(task()) for task in (self._tick, self._sync, self._snapshot)]
                try:
                    yield
                finally:
                    # Disk work is not cancelled but allowed to end, so that no error of it goes unseen.
                    self._stopping.set()
                    self.snapshots.abandon()
                    await asyncio.wait(background)
                    self._stop_requests()
                    await self.committer.stop()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._stopping.set()
            self._stop_requests()
            self.committer.abandon()

    async def _start(self) -> None:
        for tenant in list(self._all.values()):
            if tenant is self.root or tenant.name:
                tenant.start()
            else:
                self._remove(tenant)  # a restore that was cut short
        await self.committer.flush()
        if self.settings.unsaved_prefixes != [b""] and any(
            tenant.has_volatile_keys for tenant in self._all.values()
        ):
            # Keys that have become volatile must leave the disk, or each start would bring them back.
            await self.snapshots.take()
        for tenant in self._all.values():
            tenant.leases.start_clocks()

    @property
    def key_count(self) -> int:
        return sum(tenant.key_count for tenant in self._all.values())

    def refuse_durable_writes(self, refuses: bool) -> None:
        if refuses != self._refuses_durable_writes:
            self._refuses_durable_writes = refuses
            for tenant in self._all.values():
                tenant.keyspace.refuses_durable_writes = refuses

    # Tenants

    def configure(self, tenancy: Tenancy) -> None:
        """Adds the tenants that are new, and changes the limits of the others. It deletes none."""
        self.replicas.configure(tenancy)
        existing = {tenant.name for tenant in self._all.values()}
        for name, settings in tenancy.tenants.items():
            if tenant := self.tenants.get(name):
                if tenant.settings is not settings:
                    tenant.configure(settings)
            elif name not in existing and not self._stopping.is_set():
                self.tenants[name] = self._serve(self.replicas.add(name))
                self.tenants[name].start()
                self.on_tenant_changed(name)

    async def delete(self, name: str) -> None:
        """Returns once the deletion is committed. The next snapshot takes the data off the disk."""
        async with self._removing:
            self._check_running()
            if removed := self._remove_named(name):
                del self.tenants[name]
                self.on_tenant_changed(name)
                try:
                    await self._commit()
                finally:
                    removed.changes.abandon(EtcdError.STOPPED)

    @contextlib.contextmanager
    def staging(self, revision: int) -> Iterator[Tenant]:
        """An empty keyspace to `load`, with keys of no later revision. It goes unless `replace` names it."""
        self._check_running()
        if not 0 < revision <= RESTORED_REVISION_MAX:
            raise ValueError(f"the revision {revision} is not between 1 and {RESTORED_REVISION_MAX}")
        staged = self._serve(self.replicas.add(""))
        staged.keyspace.committed = staged.keyspace.revision = revision
        staged.leases.stop_clocks()  # nobody can renew them yet
        staged.start()
        try:
            yield staged
        finally:
            if not staged.name and not self._stopping.is_set():
                self._remove(staged)

    async def load(self, staged: Tenant, records: bytes) -> None:
        """`records` are encoded as a RangeResponse's `kvs`. Raises ValueError if one is bad or repeated."""
        # These keys have no history, so a snapshot under way could not tell them from the earlier ones.
        while staged.retention.snapshot_hold and await self._pause(_TICK_S):
            pass
        self._check_loadable()
        staged.load(records)
        await self._commit()

    async def load_leases(self, staged: Tenant, ttls: Iterable[tuple[int, int]]) -> None:
        """Give them a few at a time, as other tenants wait meanwhile. Their TTLs begin at `replace`."""
        self._check_loadable()
        staged.leases.restore(ttls)
        staged.commits.hold()
        await self._commit()

    def _check_loadable(self) -> None:
        self._check_running()
        if self._refuses_durable_writes:
            raise EtcdError.TOO_MANY_REQUESTS.exception()

    async def replace(self, name: str, staged: Tenant) -> int:
        """Makes the staged keyspace the tenant's, in the same commit as deletes the one that it had.

        Returns its revision. That is above all that the tenant has used, and compacted, so clients relist.
        """
        async with self._removing:
            self._check_running()
            keyspace, old = staged.keyspace, self._remove_named(name)
            if old:
                # A watcher that had seen everything resumes one above the revision, and must be refused too.
                keyspace.revision = max(keyspace.revision, old.keyspace.txn_revision + 2)
            revision = keyspace.committed = keyspace.compacted = staged.metadata.compacted = keyspace.revision
            staged.metadata.tenant = name
            staged.changes.note_metadata_change()
            # Until the commit the old keyspace answers reads, since a crash would bring it back.
            staged.commits.then(None, partial(self._take_over, staged))
            try:
                await self._commit()
            finally:
                if old:
                    old.changes.abandon(EtcdError.STOPPED)
        return revision

    def _take_over(self, staged: Tenant) -> None:
        staged.leases.resume_clocks()
        staged.configure(self.replicas.settings_of(staged.name))
        self.tenants[staged.name] = staged
        self.on_tenant_changed(staged.name)

    async def _commit(self) -> None:
        """Ends the commit even if its caller is cancelled, since an interrupted append stops the store."""
        flush = asyncio.create_task(self.committer.flush())
        try:
            await asyncio.shield(flush)
        except JournalFailure:
            raise self.committer.stop_error.exception() from None
        except asyncio.CancelledError:
            await asyncio.shield(asyncio.gather(flush, return_exceptions=True))
            raise

    def _serve(self, replica: Replica) -> Tenant:
        tenant = self._all[replica.id] = Tenant(replica, self.journal.is_shared, self.committer.note)
        tenant.keyspace.refuses_durable_writes = self._refuses_durable_writes
        self.committer.add(tenant.changes)
        return tenant

    def _remove_named(self, name: str) -> Tenant | None:
        if replica := self.replicas.named(name):
            self._remove(tenant := self._all[replica.id])
            return tenant
        return None

    def _remove(self, tenant: Tenant) -> None:
        del self._all[tenant.replica.id], self.replicas.tenants[tenant.replica.id]
        tenant.applier.stop(EtcdError.STOPPED)
        tenant.changes.note_deletion()
        self.snapshots.is_wanted = True
        self._uncollected_bytes += tenant.keyspace.live_bytes + tenant.keyspace.history_bytes

    def _on_deleted(self, position: int) -> None:
        self.replicas.last_deletion = position

    def _check_running(self) -> None:
        if self._stopping.is_set():
            raise self.committer.stop_error.exception()

    def _stop_requests(self) -> None:
        for tenant in self._all.values():
            tenant.applier.stop(self.committer.stop_error)

    # In the background

    async def _tick(self) -> None:
        while await self._pause(_TICK_S):
            for tenant in self._all.values():
                tenant.tick()

    async def _sync(self) -> None:
        while self.root.metadata.buffered and await self._pause(_BUFFERED_SYNC_S):
            await self.committer.sync()

    async def _snapshot(self) -> None:
        if self.journal.is_shared and self.replicas.last_deletion:
            try:
                await self._snapshot_store.clean()  # the last leader may have died before it could
            except (OSError, CorruptionError) as error:
                _log.warning("cannot remove old snapshots: %s", error)
        pause_s = _TICK_S
        while await self._pause(pause_s):
            pause_s = _TICK_S
            if self._uncollected_bytes > UNCOLLECTED_BYTES_MAX and not self.snapshots.is_wanted:
                # A tenant has cycles, and Python does not see the size of its keys, so it may never collect.
                self._uncollected_bytes = 0
                gc.collect()
            if self.snapshots.is_due(self.settings.snapshot_bytes):
                try:
                    await self.snapshots.take()
                except (OSError, CorruptionError) as error:
                    _log.error("cannot take a snapshot, so the journal goes on growing: %s", error)
                    self.snapshots.failed += 1
                    pause_s = _SNAPSHOT_RETRY_S

    async def _pause(self, seconds: float) -> bool:
        """Returns false, and at once, when the store is stopping."""
        with contextlib.suppress(TimeoutError):
            async with self.clock.timeout(seconds):
                await self._stopping.wait()
        return not self._stopping.is_set()
