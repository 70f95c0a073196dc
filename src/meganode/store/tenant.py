"""One keyspace as it is served, with its own revisions, leases, watchers, history and quota.

A store with no `--tenants` serves just one, its root.
"""

import math
from collections.abc import Callable
from functools import partial

from meganode.etcd.errors import EtcdError
from meganode.etcd.etcd_pb2 import RangeResponse, ResponseHeader
from meganode.store import fairness
from meganode.store.applier import Applier
from meganode.store.journal._changes import Changes
from meganode.store.journal.batch import ROOT_ID
from meganode.store.mvcc import replies
from meganode.store.mvcc.quota import Quota
from meganode.store.mvcc.retention import HELD_BUDGETS
from meganode.store.mvcc.slices import Sliced
from meganode.store.mvcc.txns import Txns
from meganode.store.settings import Durability, Settings
from meganode.store.snapshot.replica import Replica
from meganode.store.watch.hub import WatchHub

_HEADER_FIELD = 1


class Tenant:
    def __init__(self, replica: Replica, is_shared: bool, on_changed: Callable[[Changes], object]) -> None:
        """`is_shared` is the journal's. `on_changed` asks for a commit."""
        self.replica, self.is_shared = replica, is_shared
        self.settings, self.clock = replica.settings, replica.clock
        self.keyspace = keyspace = replica.keyspace
        self.leases, self.retention, self.metadata = replica.leases, replica.retention, replica.metadata
        self.quota = Quota(keyspace, self.settings.quota_bytes)
        self.txns = Txns(keyspace, self.leases.ttls, self.quota)
        self.hub = WatchHub(keyspace)
        # The root has nobody to take turns with.
        self.share = None if replica.id == ROOT_ID else fairness.new_share()
        self.turns: fairness.Turns = self.share or fairness.WholeThread()
        after_commit = partial(self.turns.call_first, self._after_commit)
        self.changes = Changes(replica.id, keyspace, self.leases, self.metadata, on_changed, after_commit)
        self.commits = self.changes.commits
        self.applier = Applier(self.commits, self.turns, self._journal_has_room)
        self.changes.pause_requests = self.applier.pause
        self.on_configured: list[Callable[[Settings], object]] = []
        self._trim_scheduled = self._is_expiring = self._leaves_journal_free = False
        self._encoded_header = -1, b""
        if self.share:
            keyspace.shorten_slices(fairness.SLICE_BYTES, fairness.SLICE_RECORDS)
            self.retention.events_per_step = min(self.retention.events_per_step, 4 * fairness.SLICE_RECORDS)
            self.share.has_room = self._has_room
            self.changes.on_released = self._on_released
            self.applier.on_turn_ended = self.share.resume
            self._set_limits()

    @property
    def name(self) -> str:
        """Empty for the root, and for a keyspace that is still being restored."""
        return self.metadata.tenant

    @property
    def key_count(self) -> int:
        return self.replica.key_count

    @property
    def has_volatile_keys(self) -> bool:
        return any(kind.is_volatile and kind.keys for kind in self.keyspace.kinds.all)

    def start(self) -> None:
        """Records how this run keeps its writes, so that the next knows what it may have lost."""
        self.metadata.stopped = False
        self.metadata.buffered = self.settings.durability is not Durability.FSYNC
        self.metadata.volatile_prefixes[:] = self.settings.unsaved_prefixes
        self.changes.note_metadata_change()

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.replica.configure(settings)
        self.quota.limit_bytes = settings.quota_bytes
        self._set_limits()
        for listener in self.on_configured:
            listener(settings)

    def header(self, revision: int) -> ResponseHeader:
        metadata = self.metadata
        return ResponseHeader(
            cluster_id=metadata.cluster_id,
            member_id=metadata.member_id,
            revision=revision,
            raft_term=metadata.term,
        )

    def encoded_header(self, revision: int) -> bytes:
        """The encoded `header` field, with which every response begins."""
        if self._encoded_header[0] != revision:
            header = self.header(revision).SerializeToString()
            self._encoded_header = revision, b"".join(replies.nested(_HEADER_FIELD, [header]))
        return self._encoded_header[1]

    def compact(self, revision: int) -> None:
        if revision <= self.metadata.compacted:
            raise EtcdError.COMPACTED.exception()
        if revision > self.keyspace.revision:
            raise EtcdError.FUTURE_REVISION.exception()
        self.metadata.compacted = revision
        self.changes.note_metadata_change()
        self.commits.then(None, partial(self._apply_compaction, revision))

    def load(self, records: bytes) -> None:
        """Adds keys as they were elsewhere. It never yields, so no snapshot has only some of them."""
        offset = 0
        while offset < len(records):
            offset = self.keyspace.load_some(records, offset, False, more_follow=False)
        if any(prefix in records for prefix in self.settings.unsaved_prefixes):
            is_volatile = self.keyspace.kinds.is_volatile
            durable = (each for each in RangeResponse.FromString(records).kvs if not is_volatile(each.key))
            records = RangeResponse(kvs=durable).SerializeToString()
        self.changes.note_loaded(records)

    def tick(self) -> None:
        """Expires leases and trims history. It costs an idle tenant next to nothing."""
        if not self._is_expiring and self.leases.is_due():
            self._is_expiring = True
            self.turns.call_soon(self.applier.submit, None, self._expire_leases())
        if self.retention.has_work():
            self._trim_soon()

    def _expire_leases(self) -> Sliced[None]:
        try:
            if (yield from self.leases.expire(min(4096, self.keyspace.slice_records))):
                self.turns.call_soon(self.tick)
        finally:
            self._is_expiring = False
        if self.leases.unjournalled:
            self.commits.hold()

    def _apply_compaction(self, revision: int) -> None:
        self.hub.dispatch()
        self.keyspace.compacted = revision
        self._trim_soon()

    def _after_commit(self) -> None:
        self.commits.rearm()
        self._dispatch()

    def _dispatch(self) -> None:
        if not self.hub.dispatch_until(self.turns.deadline(math.inf)):
            # Ahead of the tenant's other work, much of which would have to finish it in one go.
            self.turns.call_first(self._dispatch)
        elif self.retention.is_due() and not self._trim_scheduled:
            self._trim_scheduled = True
            self._trim_in_turn()

    def _trim_soon(self) -> None:
        if not self._trim_scheduled:
            self._trim_scheduled = True
            self.turns.call_soon(self._trim_in_turn)

    def _trim_in_turn(self) -> None:
        """Trims history through the applier, since a long Txn may read history or have to be undone."""
        self.applier.submit(None, self._trim())

    def _trim(self) -> Sliced[None]:
        self._trim_scheduled = False
        self.hub.dispatch()
        if self.retention.step(self.hub.dispatched, self.hub.holds):
            self._trim_soon()
        self.turns.resume()
        yield from ()

    # Limits that delay a tenant's requests

    def _set_limits(self) -> None:
        if share := self.share:
            share.queued_bytes_max = self.settings.queued_bytes_max
            share.limit_rate(self.settings.requests_per_s)

    def _has_room(self) -> bool:
        if self.changes.is_deleted:
            return True  # so that its requests fail
        unapplied_bytes = self.applier.waiting_bytes + self.applier.waiting_count * fairness.REQUEST_BYTES
        if unapplied_bytes > min(fairness.UNAPPLIED_BYTES_MAX, self.settings.queued_bytes_max // 4):
            return False
        # Trimming gets one turn among those of all the tenant's connections, which could outrun it.
        if self._trim_scheduled and self.keyspace.history_bytes > HELD_BUDGETS * self.retention.budget_bytes:
            return False
        return self._journal_has_room()

    def _journal_has_room(self) -> bool:
        if not self.share:
            return True
        if self._leaves_journal_free:
            return False
        is_alone = not self.share.is_contended
        limit = fairness.UNCOMMITTED_ALONE_BYTES_MAX if is_alone else fairness.UNCOMMITTED_BYTES_MAX
        if self.changes.uncommitted_bytes(fairness.REQUEST_BYTES) < limit:
            return True
        self.commits.hold()  # Half of a TxnBatch has asked for no commit yet.
        return False

    def _on_released(self, size: int, took_s: float) -> None:
        if self._leaves_journal_free:
            return
        if size >= fairness.UNCOMMITTED_BYTES_MAX and took_s and self.share and self.share.is_contended:
            self._leaves_journal_free = True
            self.clock.call_later(min(took_s, fairness.PAUSE_MAX_S), self._resume)
        else:
            self._resume()

    def _resume(self) -> None:
        self._leaves_journal_free = False
        self.applier.wake()
        self.turns.resume()
