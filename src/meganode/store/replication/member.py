"""A member of a replicated store. It loads a snapshot, follows the journal, and leads when it is elected.

One task takes it through the roles in server/member_status.py. A second polls the leader record, tells the
leader proxy where calls go, and wakes the first. With the default election timeout of 2 s, a standby sees:

    0.0 s  the leader record changes for the last time, because the leader has died
    1.0 s  the heartbeat is late, so the proxy holds new calls
    2.0 s  the record has expired, so the standby applies the last entries and claims it
           if its compare-and-swap wins it serves the held calls, and otherwise it forwards them to the winner
"""

import asyncio
import contextlib
import dataclasses
import gc
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from random import Random

from meganode.errors import MeganodeError
from meganode.rpc.channel import Channel
from meganode.runtime.throttle import ThrottledLog
from meganode.store.core import Store
from meganode.store.formats_pb2 import LeaderRecord, Peer
from meganode.store.journal.committer import JournalFailure
from meganode.store.journal.engine import EngineError, JournalEngine, PermanentEngineError
from meganode.store.journal.frames import CorruptionError
from meganode.store.journal.shared import JournalTrimmedError, SharedJournal, unwrap, wrap
from meganode.store.replication import bootstrap, readiness
from meganode.store.replication.leader_proxy import LeaderProxy
from meganode.store.replication.purge import Purge
from meganode.store.replication.routing import LeaderEvent
from meganode.store.replication.snapshot_store import SharedSnapshotStore
from meganode.store.replication.storage import TimeLimitedFiles
from meganode.store.replication.storage_check import SharedStorageCheck
from meganode.store.replication.tenant_proxies import TenantProxies
from meganode.store.replication.timing import Timing
from meganode.store.server import LEADER_METHODS
from meganode.store.server.member_status import (
    PASSING,
    PENDING,
    PROBE_METHOD,
    STORE_METHODS,
    Check,
    MemberStatus,
    Role,
    failing,
)
from meganode.store.settings import Settings, Tenancy
from meganode.store.snapshot import snapshot_files
from meganode.store.snapshot.replicas import Replicas

SNAPSHOT_BYTES = 256 << 20
UNSNAPSHOTTED_BYTES_MIN = 1 << 30

_TRIM_INTERVAL_S = 60.0
_WARNING_INTERVAL_S = 5.0
# In these roles a member writes the leader record, so it does not poll it and must not be cancelled.
_WRITING_ROLES = (Role.CANDIDATE, Role.LEADER, Role.STEPPING_DOWN)

_log = logging.getLogger(__name__)


class Member:
    def __init__(
        self,
        name: str,
        settings: Settings,
        engine: JournalEngine,
        open_storage: Callable[[], TimeLimitedFiles],
        connect: Callable[[str], Channel],
        timing: Timing,
        random: Random,
        tenancy: Tenancy | None = None,
    ) -> None:
        """`open_storage` gives access to the snapshots, and `connect` to the member at a URL."""
        snapshot_bytes = settings.snapshot_bytes or SNAPSHOT_BYTES
        self._settings = dataclasses.replace(settings, snapshot_bytes=snapshot_bytes)
        self._tenancy = tenancy
        self._unsnapshotted_bytes_max = max(4 * snapshot_bytes, UNSNAPSHOTTED_BYTES_MIN)
        self._engine, self._timing, self._clock, self._random = engine, timing, timing.clock, random
        self._journal = SharedJournal(engine, timing.engine_write_s, random, timing.clock)
        self._storage = open_storage()
        self.status = MemberStatus(
            Peer(name=name), settings.quota_bytes, checks=dict.fromkeys(Check, PENDING)
        )
        self.proxy = LeaderProxy(
            timing, connect, {**STORE_METHODS, PROBE_METHOD: False} if tenancy else LEADER_METHODS
        )
        # The check opens the storage again, so that its stalls do not hold up loading or snapshots.
        self._storage_check = SharedStorageCheck(
            open_storage(), self._journal, self.proxy, self.status, random
        )
        self.methods = self.proxy.methods() | self._storage_check.methods()
        self.tenant_proxies = TenantProxies(self.proxy, self.status, self._storage_check.methods())
        self._stopping = False
        self._polled = asyncio.Event()
        self._claimable: LeaderRecord | None = None  # the record as last polled, if it is free or has expired
        self._throttled_log = ThrottledLog(_log, _WARNING_INTERVAL_S, timing.clock)

    def configure(self, tenancy: Tenancy) -> None:
        """A standby takes it up when it next follows the journal."""
        self._tenancy = tenancy
        if self.status.store:
            self.status.store.configure(tenancy)

    async def join(self, data_dir: Path | None) -> None:
        """Waits for the engine to answer, and creates the journal if there is none."""
        while True:
            try:
                await self._engine.check()
                self.status.checks[Check.ENGINE] = PASSING
                return await bootstrap.join(
                    self._journal, self._storage, self._settings, self._tenancy, data_dir, self._random
                )
            except PermanentEngineError as error:
                raise MeganodeError(str(error)) from None
            except EngineError as error:
                _log.warning("waiting for the journal: %s", error)
                self.status.checks[Check.ENGINE] = failing(str(error))
                await self._clock.sleep(self._timing.retry_s)
            except OSError as error:
                raise MeganodeError(
                    f"cannot use {self._storage.describe('')} for snapshots: {error}"
                ) from None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """On leaving, hands over the lead, and lets the calls under way finish at the next leader."""
        try:
            async with asyncio.TaskGroup() as tasks:
                main = tasks.create_task(self._follow_and_lead())
                background = [
                    tasks.create_task(self._poll_leader_record()),
                    tasks.create_task(self._renew_membership()),
                    tasks.create_task(self._storage_check.run(self._timing)),
                    tasks.create_task(readiness.check_forwarding(self.proxy, self.status, self._timing)),
                    tasks.create_task(readiness.check_engine(self._engine, self.status, self._timing)),
                ]
                try:
                    yield
                finally:
                    self._stopping = True
                    if self.status.role not in _WRITING_ROLES:
                        main.cancel()
                    await asyncio.wait([main])
                    await self.proxy.drain(self._timing.election_s, self._timing.poll_s)
                    for task in background:
                        task.cancel()
                    await asyncio.wait(background)
                    with contextlib.suppress(OSError):
                        await self._engine.deregister_member(self.status.me.id)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _follow_and_lead(self) -> None:
        while not self._stopping:
            try:
                await self._lead(await self._follow_until_elected())
            except JournalTrimmedError:
                _log.warning("the journal has moved on too far to follow; loading the latest snapshot")
            except JournalFailure as error:
                _log.error("stepping down: %s", error)
            except OSError as error:
                self._warn(error)
            self.status.become(Role.LOADING)
            self._claimable = None
            self._journal.close()
            if not self._stopping:
                await self._clock.sleep(self._timing.heartbeat_s)
                gc.collect()  # the old state has cycles, and may be half of the machine's memory

    # As a standby

    async def _follow_until_elected(self) -> Replicas:
        await self._journal.refresh()
        status, rewinds = self.status, self._journal.leader_record.rewinds
        try:
            replicas = await self._load()
        except CorruptionError as damage:
            await self._storage_check.raise_if_wrong_location(damage)
            raise
        status.replicas = replicas
        while True:
            await self._polled.wait()
            self._polled.clear()
            if rewinds != self._journal.leader_record.rewinds:
                raise OSError("the engine has lost entries that it had acknowledged")
            try:
                await replicas.catch_up(self._journal)
                if self._tenancy and replicas.tenancy is not self._tenancy:
                    replicas.configure(self._tenancy)
                replicas.check_tenancy()
                status.applied_position = replicas.position
                if status.role is Role.LOADING:
                    status.become(Role.STANDBY)
                record = self._claimable
                # The claim fails if the leader record has changed, so whoever wins it has every batch.
                if record and record.position == replicas.position and record.rewinds == rewinds:
                    status.become(Role.CANDIDATE)
                    volatile = (
                        self._settings.unsaved_prefixes if bootstrap.must_change_volatile(record) else None
                    )
                    if await self._journal.claim(record, status.me, volatile):
                        return replicas
            except OSError as error:
                self._warn(error)
            if status.role is Role.CANDIDATE:
                status.become(Role.STANDBY)
            if self._stopping:
                raise OSError("this member is stopping")

    async def _load(self) -> Replicas:
        record = self._journal.leader_record
        try:
            return await self._load_snapshot(record.snapshot.manifest)
        except CorruptionError as damage:
            await self._journal.refresh()
            if self._journal.leader_record.snapshot != record.snapshot:
                raise JournalTrimmedError from None
            if not record.snapshot.position:
                raise  # it was imported from a data directory, so no journal leads up to it
            _log.error("%s; using the snapshot before it", damage.finding)
        return await self._load_snapshot(record.previous_snapshot.manifest)

    async def _load_snapshot(self, name: str) -> Replicas:
        replicas = Replicas(self._settings, self._tenancy, self._clock, self._random)
        if name:
            manifest = await self._storage.off_loop(snapshot_files.read_manifest, self._storage, name)
            await replicas.load_snapshot(self._storage, manifest)
        return replicas

    async def _poll_leader_record(self) -> None:
        clock, status = self._clock, self.status
        serial, unchanged_since = 0, clock.monotonic()
        while True:
            started = clock.monotonic()
            try:
                if status.role not in _WRITING_ROLES and not await self._journal.refresh():
                    raise OSError(f"{self._engine.name} has lost the journal")
            except OSError as error:
                # The leader may be as cut off as we are, and gets a whole timeout once the engine is back.
                unchanged_since, self._claimable = clock.monotonic(), None
                status.leader_id = status.me.id if status.is_leader else 0
                self._warn(error)
            else:
                record = self._journal.leader_record
                if record.serial != serial:
                    serial, unchanged_since = record.serial, clock.monotonic()
                if status.role not in _WRITING_ROLES:
                    self._on_polled(record, silent_s=started - unchanged_since)
            await clock.sleep(self._timing.poll_s)

    def _on_polled(self, record: LeaderRecord, silent_s: float) -> None:
        is_claimable = not record.leader.id or silent_s >= self._timing.election_s
        self._claimable = record if is_claimable else None
        # The record may still name this member, from before it restarted or stepped down.
        names_another = record.leader.id not in (0, self.status.me.id)
        self._note_leader(record, record.leader.id if names_another and not is_claimable else 0)
        if names_another:
            self.proxy.forward_to(record.term, record.leader.urls[0])
            is_late = silent_s >= self._timing.heartbeat_late_s
            self.proxy.observe(LeaderEvent.HEARTBEAT_LATE if is_late else LeaderEvent.HEARTBEAT_SEEN)
        else:
            self.proxy.hold()
        self._polled.set()

    def _note_leader(self, record: LeaderRecord, leader_id: int) -> None:
        status = self.status
        if leader_id and (record.term != status.term or not status.leader_changes):
            status.term = record.term
            status.leader_changes += 1
            leader = "this member" if leader_id == status.me.id else record.leader.urls[0]
            _log.info("%s leads term %d", leader, record.term)
        status.cluster_id, status.leader_id, status.position = record.cluster_id, leader_id, record.position

    # As the leader

    async def _lead(self, replicas: Replicas) -> None:
        journal, status = self._journal, self.status
        metadata, record = replicas.root.metadata, journal.leader_record
        lost_tail = metadata.rewinds != record.rewinds
        metadata.cluster_id, metadata.member_id = record.cluster_id, status.me.id
        metadata.term, metadata.rewinds = record.term, record.rewinds
        replicas.prepare_to_lead(lost_tail)
        snapshots = SharedSnapshotStore(
            self._storage, journal, replicas, lambda: self._storage_check.most_have_read
        )
        store = Store(replicas, journal, snapshots)
        async with store.running():
            methods = status.lead(store)
            if self._tenancy and replicas.tenancy is not self._tenancy:
                store.configure(self._tenancy)  # it changed during the election
            try:
                self._note_leader(journal.leader_record, status.me.id)
                self.proxy.serve(methods)
                await self._lead_until_hand_over(store)
            finally:
                self.proxy.hold()
                status.become(Role.STEPPING_DOWN)
        await journal.resign()
        _log.info("handed over the lead")

    async def _lead_until_hand_over(self, store: Store) -> None:
        purge = Purge(store)
        while not self._stopping:
            # The heartbeat is an empty commit, so that whatever stalls commits also stops it.
            if self._clock.monotonic() - self._journal.written_at >= self._timing.heartbeat_s:
                store.root.commits.hold()
            store.refuse_durable_writes(
                self._journal.size > self._unsnapshotted_bytes_max
                or (self._journal_is_too_long and self._storage_check.is_waiting_for_readers)
            )
            purge.poll(self._journal.leader_record, self._storage_check.most_have_read)
            if self._storage.is_stalled and any(peer.can_lead for peer in self.status.others):
                _log.error("%s has stalled, so another member will lead", self._storage.describe(""))
                return
            if self._storage_check.should_hand_over():
                _log.error("the others do not share %s, so one of them will lead", self._storage.describe(""))
                return
            await self._clock.sleep(self._timing.poll_s)

    @property
    def _journal_is_too_long(self) -> bool:
        return self._journal.kept_bytes > 2 * self._unsnapshotted_bytes_max

    # In every role

    async def _renew_membership(self) -> None:
        """Keeps this member in the engine's list, and reads the list. A leader also trims the journal."""
        clock, journal, status = self._clock, self._journal, self.status
        trimmed_at = clock.monotonic()
        while True:
            try:
                listed = await self._engine.register_member(status.me.id, wrap(status.me.SerializeToString()))
                place = f"a member's record in {self._engine.name}"
                status.members = [Peer.FromString(unwrap(info, place)[0]) for info in listed]
                if status.is_leader:
                    if self._journal_is_too_long and self._storage_check.most_have_read:
                        await journal.drop_previous_snapshot(journal.leader_record.snapshot)
                        trimmed_at -= _TRIM_INTERVAL_S
                    # Even an idle leader trims, since its heartbeats take room in the engine.
                    if clock.monotonic() - trimmed_at >= _TRIM_INTERVAL_S:
                        trimmed_at = clock.monotonic()
                        await journal.trim(journal.leader_record.previous_snapshot.position)
            except OSError as error:
                self._warn(error)
            await clock.sleep(self._timing.membership_renewal_s)

    def _warn(self, error: OSError) -> None:
        if not self._stopping:
            self._throttled_log.warning("%s", str(error))
