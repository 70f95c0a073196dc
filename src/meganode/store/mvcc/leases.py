"""Leases and their deadlines."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping
from random import Random

from meganode.etcd.errors import EtcdError
from meganode.store.formats_pb2 import LeaseChange, Manifest
from meganode.store.mvcc import slices
from meganode.store.mvcc._keyspace import Keyspace
from meganode.store.mvcc.slices import Sliced

TTL_MIN_S = 2
TTL_MAX_S = 9_000_000_000
LEASES_MAX = 1_000_000

_LISTED_PER_SLICE = 8192


class Leases:
    def __init__(self, keyspace: Keyspace, clock: Callable[[], float], random: Random) -> None:
        self._keyspace = keyspace
        self._clock = self._running_clock = clock
        self._random = random
        self.ttls: dict[int, int] = {}
        self._deadlines: dict[int, float] = {}
        # A heap of deadlines. A renewal leaves it alone, and is noticed when the old deadline comes up.
        self._due: list[tuple[float, int]] = []
        self.revoking = 0  # the lease whose keys are being deleted, if any
        self.unjournalled: list[tuple[int, int]] = []

    def grant(self, lease: int, ttl_s: int) -> int:
        if ttl_s > TTL_MAX_S:
            raise EtcdError.LEASE_TTL_TOO_LARGE.exception()
        if lease in self.ttls:
            raise EtcdError.LEASE_EXISTS.exception()
        if len(self.ttls) >= LEASES_MAX:
            raise EtcdError.TOO_MANY_REQUESTS.exception()
        # Random, since a counter could repeat an id after a crash.
        while lease == 0 or lease in self.ttls:
            lease = self._random.getrandbits(63)
        self.ttls[lease] = max(ttl_s, TTL_MIN_S)
        self.renew(lease)
        heapq.heappush(self._due, (self._deadlines[lease], lease))
        self.unjournalled.append((lease, self.ttls[lease]))
        return lease

    def renew(self, lease: int) -> int:
        """Returns the TTL, or 0 if there is no such lease."""
        ttl_s = self.ttls.get(lease, 0)
        if ttl_s:
            self._deadlines[lease] = self._clock() + ttl_s
        return ttl_s

    def remaining_s(self, lease: int) -> int:
        return max(0, int(self._deadlines[lease] - self._clock()))

    def revoke(self, lease: int) -> Sliced[int]:
        """Deletes the lease's keys in one revision and in key order, and returns how many there were."""
        if lease not in self.ttls:
            raise EtcdError.LEASE_NOT_FOUND.exception()
        self.revoking = lease
        keys, slice_keys = self._keyspace.keys_of_lease(lease), self._keyspace.slice_records
        for count, key in enumerate((yield from slices.sort(slices.chunks(keys, slice_keys))), 1):
            self._keyspace.delete(key)
            if count % slice_keys == 0:
                yield 0
        self.revoking = 0
        self._keyspace.end_txn()
        del self.ttls[lease], self._deadlines[lease]
        self.unjournalled.append((lease, 0))
        if len(self._due) > 2 * len(self.ttls) + 1024:
            self._rebuild_queue()
        return len(keys)

    def is_due(self) -> bool:
        return bool(self._due) and self._due[0][0] <= self._clock()

    def expire(self, work_max: int = 4096) -> Sliced[bool]:
        """Revokes leases that have run out. Returns whether more may have."""
        now = self._clock()
        while self._due and self._due[0][0] <= now:
            if work_max <= 0:
                return True
            _, lease = heapq.heappop(self._due)
            deadline = self._deadlines.get(lease)
            if deadline is not None and deadline > now:
                heapq.heappush(self._due, (deadline, lease))
            elif deadline is not None:
                work_max -= yield from self.revoke(lease)
            work_max -= 1
        return False

    def load(self, changes: Iterable[LeaseChange]) -> None:
        for change in changes:
            if change.ttl_s:
                self.ttls[change.id] = change.ttl_s
            else:
                self.ttls.pop(change.id, None)

    def restore(self, ttls: Iterable[tuple[int, int]]) -> None:
        """Grants leases that come from a backup, or from another store."""
        for lease, ttl_s in ttls:
            self.ttls[lease] = max(ttl_s, TTL_MIN_S)
            self.unjournalled.append((lease, self.renew(lease)))
            heapq.heappush(self._due, (self._deadlines[lease], lease))

    def stop_clocks(self) -> None:
        stopped_at = self._clock()
        self._clock = lambda: stopped_at

    def resume_clocks(self) -> None:
        """Sets the clock back by the time that it stood still, so that no deadline has to be moved."""
        clock = self._running_clock
        stopped_s = clock() - self._clock()
        self._clock = lambda: clock() - stopped_s

    def start_clocks(self) -> None:
        """After a start every lease has its whole TTL again, as its holder could not renew it meanwhile."""
        for lease in self.ttls:
            self.renew(lease)
        self._rebuild_queue()

    def _rebuild_queue(self) -> None:
        self._due = [(deadline, lease) for lease, deadline in self._deadlines.items()]
        heapq.heapify(self._due)


def as_changes(ttls: Iterable[tuple[int, int]]) -> list[LeaseChange]:
    return [LeaseChange(id=lease, ttl_s=ttl_s) for lease, ttl_s in ttls]


def list_leases(manifest: Manifest, ttls: Mapping[int, int]) -> Sliced[None]:
    """`ttls` must not change meanwhile."""
    items = iter(ttls.items())
    while some := as_changes(itertools.islice(items, _LISTED_PER_SLICE)):
        manifest.leases.extend(some)
        if len(some) == _LISTED_PER_SLICE:
            yield 0
