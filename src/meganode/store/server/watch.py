"""The Watch service: one stream's watchers, and what is sent to them and when."""

import math
import time
from dataclasses import dataclass, field

from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.errors import EtcdError
from meganode.etcd.sieve import Sieve
from meganode.rpc.server import Call, Handler
from meganode.runtime.clock import Timer
from meganode.store.mvcc import replies
from meganode.store.mvcc.retention import watchable_from
from meganode.store.mvcc.validation import parse
from meganode.store.tenant import Tenant
from meganode.store.watch import _events
from meganode.store.watch.hub import WATCHERS_MAX, SyncQueue, Watcher, WatcherState

QUEUED_BYTES_MAX = 4 << 20
SLICES_PER_TURN = 16
STALLED_RETRY_S = 0.25

_NO_WATCH = -1
_FRAGMENT = pb.WatchResponse(fragment=True).SerializeToString()


class WatchService(Handler):
    """A stream's watches go on after the client has closed its side of it."""

    def __init__(self, tenant: Tenant) -> None:
        super().__init__(client_streaming=True)
        self._tenant = tenant
        self.streams = 0

    def on_open(self, call: Call) -> int:
        call.state = _Stream(self._tenant, call)
        self.streams += 1
        return 0

    def on_message(self, call: Call, message: bytes) -> int:
        call.state.handle(parse(pb.WatchRequest, message))
        return 0

    def on_writable(self, call: Call) -> int:
        call.state.on_writable()
        return 0

    def on_close(self, call: Call) -> int:
        call.state.close()
        call.state = None
        self.streams -= 1
        return 0


@dataclass
class _PartialRevision:
    """A revision too large for one slice. Its events must go in one reply, so they are gathered here."""

    watcher: Watcher
    order: int = 0
    parts: list[bytes] = field(default_factory=list)
    size: int = 0


class _Stream:
    def __init__(self, tenant: Tenant, call: Call) -> None:
        self._tenant = tenant
        self._hub = tenant.hub
        self._call = call
        self._turns, self._share = tenant.turns, tenant.share
        self._watchers: dict[int, Watcher] = {}
        self._sync_queue = SyncQueue()
        self._partial: _PartialRevision | None = None  # its watcher keeps the turn, so there is only one
        self._future: set[Watcher] = set()  # whose start revision was yet to come, when last checked
        self._wanting_progress: set[Watcher] = set()
        self._next_id = 0
        self._sync_is_scheduled = False
        self._progress_timer: Timer | None = None

    def handle(self, request: pb.WatchRequest) -> None:
        self._hub.dispatch()
        match request.WhichOneof("request_union"):
            case "create_request":
                self._create(request.create_request)
            case "cancel_request":
                if watcher := self._watchers.get(request.cancel_request.watch_id):
                    self._remove(watcher)
                    self._send(pb.WatchResponse(watch_id=watcher.id, canceled=True))
            case "progress_request":
                self._future = {each for each in self._future if not self._can_report_progress(each)}
                if self._watchers and not self._sync_queue and not self._future and self._has_room():
                    self._send(pb.WatchResponse(watch_id=_NO_WATCH))

    def close(self) -> None:
        if self._progress_timer:
            self._progress_timer.cancel()
        self._remove_all(list(self._watchers.values()))

    def on_writable(self) -> None:
        if self._share:
            self._share.call_soon(self.sync_watchers)  # Thousands of streams may drain in one write.
        else:
            self.sync_watchers()

    def _remove_all(self, watchers: list[Watcher]) -> None:
        deadline = self._turns.deadline(math.inf)
        while watchers:
            if (watcher := watchers.pop()).state is not WatcherState.CANCELED:
                self._remove(watcher)
            if watchers and time.monotonic() >= deadline:
                self._turns.call_soon(self._remove_all, watchers)
                return

    def _create(self, request: pb.WatchCreateRequest) -> None:
        if reason := self._cancel_reason(request):
            self._send(
                pb.WatchResponse(watch_id=_NO_WATCH, created=True, canceled=True, cancel_reason=reason)
            )
            return
        watcher = Watcher(request.watch_id or self._unused_id(), request, self._on_events, self._sync_queue)
        self._watchers[watcher.id] = watcher
        self._hub.add(watcher)
        self._tenant.commits.watched = True
        if request.progress_notify:
            self._wanting_progress.add(watcher)
            self._progress_timer = self._progress_timer or self._start_progress_timer()
        self._send(pb.WatchResponse(watch_id=watcher.id, created=True))
        if watcher.start_revision > self._hub.dispatched:
            self._future.add(watcher)
        elif watcher.start_revision:
            self._on_events(watcher, None)

    def _cancel_reason(self, request: pb.WatchCreateRequest) -> str | None:
        if request.start_revision < 0:
            return EtcdError.COMPACTED.message
        if request.range_end not in (b"", b"\0") and request.range_end <= (request.key or b"\0"):
            return "mvcc: watcher range is empty"
        if request.watch_id and request.watch_id in self._watchers:
            return "mvcc: duplicate watch ID provided on the WatchStream"
        if self._share and self._hub.watcher_count >= self._tenant.settings.watchers_max:
            self._share.refused["watchers"] += 1
            return EtcdError.TOO_MANY_REQUESTS.message
        if self._hub.watcher_count >= WATCHERS_MAX:
            return EtcdError.TOO_MANY_REQUESTS.message
        if request.HasField("sieve"):
            try:
                Sieve(request.sieve)
            except ValueError as error:
                return str(error)
        return None

    def _unused_id(self) -> int:
        while self._next_id in self._watchers:
            self._next_id += 1
        self._next_id += 1
        return self._next_id - 1

    def _remove(self, watcher: Watcher) -> None:
        del self._watchers[watcher.id]
        self._wanting_progress.discard(watcher)
        self._future.discard(watcher)
        if self._partial and self._partial.watcher is watcher:
            self._partial = None
        self._hub.set_state(watcher, WatcherState.CANCELED)
        self._tenant.commits.watched = self._hub.watcher_count > 0

    # Events

    def _on_events(self, watcher: Watcher, events: bytes | None) -> None:
        if events == b"":
            return
        if events and self._has_room():
            self._send_events(watcher, [events])
        # One slice of history often syncs a watcher, so read it now, unless others are waiting for a turn.
        # A read goes as far as is committed, so it must not get ahead of a dispatch that took several turns.
        elif (
            self._sync_queue
            or not self._has_room()
            or self._hub.dispatched != self._tenant.keyspace.committed
            or not self._read_slice(watcher)
        ):
            self._hub.set_state(watcher, WatcherState.UNSYNCED)
            self._schedule_sync()

    def _schedule_sync(self) -> None:
        if not self._sync_is_scheduled and not self._call.closed:
            self._sync_is_scheduled = True
            if self._has_room():
                self._turns.call_soon(self.sync_watchers)
            elif self._share and not self._share.may_send(self._call):
                # This stream may be empty, and so writable, while its neighbours go unread.
                self._tenant.clock.call_later(STALLED_RETRY_S, self.on_writable)
            else:
                self._call.want_writable()

    def sync_watchers(self) -> None:
        self._hub.dispatch()
        deadline = self._turns.deadline(math.inf)
        for _ in range(SLICES_PER_TURN):
            if not (self._sync_queue and self._has_room()):
                break
            watcher = next(iter(self._sync_queue))
            if self._read_slice(watcher):
                self._hub.set_state(watcher, WatcherState.SYNCED)
            elif not self._partial:
                self._sync_queue.move_to_end(watcher)
            if time.monotonic() >= deadline:
                break
        self._sync_is_scheduled = False
        if self._sync_queue:
            self._schedule_sync()

    def _read_slice(self, watcher: Watcher) -> bool:
        """Returns whether the watcher has no more to read, because it is synced or cancelled."""
        keyspace, kinds = self._tenant.keyspace, self._hub.kinds_of(watcher)
        if watcher.next_revision < (oldest := watchable_from(keyspace, kinds)):
            self._cancel_as_compacted(watcher, oldest)
            return True
        read, self._partial = self._partial or _PartialRevision(watcher), None
        events, watcher.next_revision, read.order = _events.read(
            keyspace, kinds, watcher.start, watcher.end, watcher.next_revision, read.order, watcher.options
        )
        read.parts.append(events)
        read.size += len(events)
        if read.size > replies.BYTES_MAX:
            # No client could take this revision. It will list again, as after any loss of history.
            self._cancel_as_compacted(watcher, watcher.next_revision + bool(read.order))
            return True
        if read.order:
            self._partial = read
        elif read.size:
            self._send_events(watcher, read.parts)
        return watcher.next_revision > keyspace.committed

    def _cancel_as_compacted(self, watcher: Watcher, revision: int) -> None:
        self._remove(watcher)
        self._send(
            pb.WatchResponse(watch_id=watcher.id, canceled=True, compact_revision=revision), revision=0
        )

    def _send_events(self, watcher: Watcher, parts: list[bytes]) -> None:
        watcher.was_active = True
        head = self._tenant.encoded_header(self._hub.dispatched) + watcher.encoded_id
        if watcher.fragment:
            room = self._tenant.settings.request_bytes_max - len(head) - len(_FRAGMENT) - 1
            if replies.size_of(parts) > room:
                *fragments, last = (
                    piece for part in parts if part for piece in _events.split(part, max(room, 0))
                )
                for fragment in fragments:
                    self._call.send_parts([head, _FRAGMENT, fragment])
                parts = [last]
        self._call.send_parts([head, *parts])

    # Progress

    def _can_report_progress(self, watcher: Watcher) -> bool:
        """A client resumes after the revision that it is told, so it must have every event up to there."""
        return watcher.state is WatcherState.SYNCED and watcher.start_revision <= self._hub.dispatched

    def _start_progress_timer(self) -> Timer:
        return self._tenant.clock.call_later(self._tenant.settings.progress_interval_s, self._report_progress)

    def _report_progress(self) -> None:
        self._progress_timer = self._start_progress_timer()
        self._hub.dispatch()
        for watcher in self._wanting_progress:
            if not watcher.was_active and self._can_report_progress(watcher) and self._has_room():
                self._send(pb.WatchResponse(watch_id=watcher.id))
            watcher.was_active = False

    def _has_room(self) -> bool:
        if self._share and not self._share.may_send(self._call):
            return False
        return self._call.queued_bytes() < QUEUED_BYTES_MAX

    def _send(self, response: pb.WatchResponse, revision: int | None = None) -> None:
        response.header.CopyFrom(self._tenant.header(self._hub.dispatched if revision is None else revision))
        self._call.send(response.SerializeToString())
