"""Decides how much history to keep.

History goes when a client compacts it or it outgrows its budget, the largest kinds first. No kind keeps
more than half the budget. With a budget of 100 MiB:

    before    Leases 90   Pods 60   Nodes 10
    after     Leases 45   Pods 45   Nodes 10

A running list or watcher holds what it still needs, until history is HELD_BUDGETS times the budget.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, Protocol

from meganode.store.mvcc._keyspace import Keyspace
from meganode.store.mvcc._kinds import Kind, lowest_held, newest_discarded

HELD_BUDGETS = 3
PIN_S = 30.0
PINS_MAX = 1024
EVENTS_PER_STEP = 16384


def readable_from(keyspace: Keyspace, kinds: list[Kind]) -> int:
    return max(keyspace.compacted, newest_discarded(kinds))


def watchable_from(keyspace: Keyspace, kinds: list[Kind]) -> int:
    return max(keyspace.compacted, newest_discarded(kinds) + 1)


class Hold(NamedTuple):
    """Asks for the events of these kinds after a revision, and so for reads at it."""

    kinds: list[Kind]
    revision: int


class Reader(Protocol):
    @property
    def closed(self) -> bool: ...


class Retention:
    def __init__(self, keyspace: Keyspace, budget_bytes: int, clock: Callable[[], float]) -> None:
        self._keyspace = keyspace
        self.budget_bytes = budget_bytes
        self._clock = clock
        self._pins: dict[Hashable, tuple[Hold, float]] = {}
        self._bytes_after_step = 0
        self._revision_at_step = 0
        self._compaction_done = -1
        self.events_per_step = EVENTS_PER_STEP
        self.readers: dict[Reader, Hold] = {}  # each holds until it is removed or closed
        self.snapshot_hold: Hold | None = None  # the one hold that is never broken

    def pin(self, reader: Hashable, hold: Hold) -> None:
        """Holds for a while, so that a list can fetch its next page and then start its watch."""
        if self._pins.pop(reader, None) is None and len(self._pins) >= PINS_MAX:
            del self._pins[next(iter(self._pins))]
        self._pins[reader] = hold, self._clock() + PIN_S

    def is_due(self) -> bool:
        grown_bytes = self._keyspace.history_bytes - self._bytes_after_step
        return grown_bytes > min(self.budget_bytes // 16, 1 << 20)

    def has_work(self) -> bool:
        return self._may_trim() or self.is_due() or bool(self._pins or self.readers)

    def _may_trim(self) -> bool:
        keyspace = self._keyspace
        return keyspace.history_bytes > self.budget_bytes // 2 or keyspace.compacted != self._compaction_done

    def step(self, through: int, watchers: Callable[[], Mapping[Kind, int]] = dict) -> bool:
        """Discards some events, none after revision `through`. Returns whether there may be more to do."""
        keyspace = self._keyspace
        now = self._clock()
        while self._pins and next(iter(self._pins.values()))[1] <= now:
            del self._pins[next(iter(self._pins))]
        self.readers = {reader: hold for reader, hold in self.readers.items() if not reader.closed}
        more = False
        if self._may_trim():
            holds = [*(hold for hold, _ in self._pins.values()), *self.readers.values()]
            more = self._trim(through, lowest_held(holds, dict(watchers())))
        self._bytes_after_step, self._revision_at_step = keyspace.history_bytes, keyspace.revision
        return more

    def _trim(self, through: int, needed: dict[Kind, int]) -> bool:
        keyspace, compacted = self._keyspace, self._keyspace.compacted
        snapshot_needs = lowest_held([self.snapshot_hold] if self.snapshot_hold else [], {})
        # A hold on `other` is one on ranges that had no kind, and so on the kinds that were made since.
        needed_by_new_kinds = needed.get(keyspace.kinds.other, through)

        kinds = [kind for kind in keyspace.kinds.all if kind.history_bytes]
        sizes = sorted(kind.history_bytes for kind in kinds)
        share = min(_fair_share(sizes, self.budget_bytes), self.budget_bytes // 2)
        held_share = _fair_share(sizes, HELD_BUDGETS * self.budget_bytes)
        # Trims faster than events arrive, even when one turn of the loop brings many.
        work = self.events_per_step + min(
            2 * (keyspace.revision - self._revision_at_step), 4 * EVENTS_PER_STEP
        )
        is_held_back = False
        for kind in kinds:
            possible = min(through, snapshot_needs.get(kind, through))
            unneeded = min(possible, needed.get(kind, possible))
            if kind.created > needed_by_new_kinds:
                unneeded = min(unneeded, needed_by_new_kinds)
            is_held_back |= unneeded < compacted - 1
            work -= keyspace.trim(kind, min(unneeded, compacted - 1), 0, work)
            if kind.history_bytes > share:
                work -= keyspace.trim(kind, unneeded, share, work)
                work -= keyspace.trim(kind, possible, held_share, work)
        if work and compacted != self._compaction_done:
            keyspace.kinds.drop_empty(compacted, kept=needed.keys() | snapshot_needs.keys())
            if not is_held_back:
                self._compaction_done = compacted
        return work == 0


def _fair_share(ascending_sizes: list[int], budget: int) -> int:
    """The size to cut the largest down to, so that all fit in the budget."""
    left = budget
    for index, size in enumerate(ascending_sizes):
        share = left // (len(ascending_sizes) - index)
        if size > share:
            return share
        left -= size
    return budget
