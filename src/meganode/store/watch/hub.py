"""Tells watchers of commits that concern them, and keeps each watcher's state.

No events are ever queued for a watcher, so a stuck one costs only the history that it holds. For example:

    revision 10   It is created with no start revision.          SYNCED
    revision 11   Its stream has room, and is sent the event.    SYNCED
    revision 12   Its stream is full.                            UNSYNCED, next_revision 12
    revision 13   The hub skips it.                              UNSYNCED, next_revision 12
                  The stream drains, and reads 12 and 13.        SYNCED

Had history lost revision 12 meanwhile, the watcher would have been canceled as compacted.
"""

import enum
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping

from meganode.etcd.etcd_pb2 import WatchCreateRequest, WatchResponse
from meganode.etcd.sieve import Sieve
from meganode.store.mvcc._keyspace import Keyspace
from meganode.store.mvcc._kinds import Kind, lowest_held
from meganode.store.mvcc.bounds import bounds_of
from meganode.store.mvcc.retention import Hold
from meganode.store.watch._watch_index import WatchIndex

WATCHERS_MAX = 1_000_000
HOLDS_PER_STEP = 256

OnEvents = Callable[["Watcher", bytes | None], None]
"""Gets a synced watcher's new events, or None if they are so many that it must read them from history."""


class WatcherState(enum.Enum):
    SYNCED = enum.auto()  # has been sent everything up to the hub's `dispatched` revision
    UNSYNCED = enum.auto()  # reads history from its `next_revision`, at its stream's pace
    CANCELED = enum.auto()  # final


SyncQueue = OrderedDict["Watcher", None]
"""One stream's unsynced watchers, in the order of their turns. Only `WatchHub.set_state` adds and removes."""


class Watcher:
    __slots__ = (
        "encoded_id",
        "end",
        "fragment",
        "id",
        "next_revision",
        "on_events",
        "options",
        "start",
        "start_revision",
        "state",
        "sync_queue",
        "was_active",
    )

    def __init__(
        self, watch_id: int, request: WatchCreateRequest, on_events: OnEvents, sync_queue: SyncQueue
    ) -> None:
        self.id = watch_id
        self.encoded_id = WatchResponse(watch_id=watch_id).SerializeToString()
        self.start, self.end = bounds_of(request.key or b"\0", request.range_end)
        self.start_revision = request.start_revision
        filters = request.filters
        self.options = (
            request.prev_kv,
            WatchCreateRequest.NOPUT not in filters,
            WatchCreateRequest.NODELETE not in filters,
            Sieve(request.sieve) if request.HasField("sieve") else None,
        )
        self.fragment = request.fragment
        self.on_events = on_events
        self.sync_queue = sync_queue
        self.state = WatcherState.SYNCED
        self.next_revision = request.start_revision  # out of date while it is synced
        self.was_active = False  # whether it had events since the last progress notification


class WatchHub:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._index = WatchIndex(keyspace)
        self._held: dict[Kind, int] = {}
        self._holds_checked = 0
        self.ranges = self._index.ranges
        self.watcher_count = 0
        self.unsynced: set[Watcher] = set()
        self.dispatched = keyspace.committed
        self._unfinished: Iterator[None] | None = None

    def add(self, watcher: Watcher) -> None:
        self._index.add(watcher.start, watcher.end, watcher)
        self.watcher_count += 1

    def set_state(self, watcher: Watcher, state: WatcherState) -> None:
        """Makes every transition. A canceled watcher stays so."""
        if watcher.state in (state, WatcherState.CANCELED):
            return
        if watcher.state is WatcherState.UNSYNCED:
            self.unsynced.remove(watcher)
            del watcher.sync_queue[watcher]
        watcher.state = state
        if state is WatcherState.UNSYNCED:
            self.unsynced.add(watcher)
            watcher.sync_queue[watcher] = None
            lowest_held([self._hold_of(watcher)], self._held)
        elif state is WatcherState.CANCELED:
            self._index.remove(watcher.start, watcher.end, watcher)
            self.watcher_count -= 1

    def kinds_of(self, watcher: Watcher) -> list[Kind]:
        return self._keyspace.kinds.within(watcher.start, watcher.end)

    def dispatch(self) -> None:
        """Gives synced watchers all that is committed."""
        while self._unfinished or self.dispatched != self._keyspace.committed:
            for _ in self._unfinished or self._tell_watchers():
                pass
            self._unfinished = None

    def dispatch_until(self, deadline: float) -> bool:
        """Returns whether it got to the end. If not, `dispatch` must come before any other use."""
        if self._unfinished or self.dispatched != self._keyspace.committed:
            self._unfinished = self._unfinished or self._tell_watchers()
            if not all(time.monotonic() < deadline for _ in self._unfinished):
                return False
            self._unfinished = None
        return True

    def _tell_watchers(self) -> Iterator[None]:
        """Equal watchers share one encoding."""
        keyspace = self._keyspace
        self.dispatched = keyspace.committed
        synced = WatcherState.SYNCED
        for watched in self._index.take_changed():
            encoded: dict[tuple[int, tuple[bool, bool, bool, Sieve | None]], bytes] = {}
            for watcher in list(watched.watchers):
                if watcher.state is synced and watcher.start_revision <= self.dispatched:
                    watcher.next_revision = max(watched.first_revision, watcher.start_revision)
                    wanted = watcher.next_revision, watcher.options
                    if wanted not in encoded and not watched.has_overflowed:
                        encoded[wanted] = watched.events(keyspace, *wanted)
                    watcher.on_events(watcher, encoded.get(wanted))
                yield
            watched.clear()

    def holds(self) -> Mapping[Kind, int]:
        """The history that unsynced watchers need, and perhaps more.

        Visiting them all at each call could be slow, so that is spread out at HOLDS_PER_STEP watchers a call.
        """
        self._holds_checked += HOLDS_PER_STEP
        if self._holds_checked >= len(self.unsynced):
            self._held, self._holds_checked = lowest_held(map(self._hold_of, self.unsynced), {}), 0
        return self._held

    def _hold_of(self, watcher: Watcher) -> Hold:
        return Hold(self.kinds_of(watcher), watcher.next_revision - 1)
