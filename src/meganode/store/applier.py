"""Runs the requests that see or change uncommitted state, one at a time and in order.

Nearly all end at once. A long one, such as a delete of a million keys, goes on over several turns of the
loop. Meanwhile reads, watches and the leader's heartbeats carry on, and later requests wait here.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from meganode.etcd.errors import EtcdError
from meganode.rpc.server import Call
from meganode.rpc.status import Code, RpcError
from meganode.store.fairness import Turns
from meganode.store.journal._commits import Commits
from meganode.store.mvcc.slices import Sliced

TURN_S = 0.02  # a share of the processor, so it is measured in real time and not on the store's clock
WAITING_MAX = 1 << 20
WAITING_BYTES_MAX = 256 << 20

_log = logging.getLogger(__name__)


class _Request(NamedTuple):
    call: Call | None  # None for the store's own work
    work: Sliced[None]
    size: int


class Applier:
    def __init__(self, commits: Commits, turns: Turns, has_room: Callable[[], bool]) -> None:
        """`has_room` is asked before each turn. After a no, nothing is applied until `wake`."""
        self._commits, self._turns, self._has_room = commits, turns, has_room
        self.on_turn_ended: Callable[[], object] = lambda: None
        self._begun: _Request | None = None
        self._waiting: deque[_Request] = deque()
        self.waiting_bytes = 0
        self._stopped: EtcdError | None = None
        self._is_paused = False
        self._is_idling = False  # paused or out of room, with no turn scheduled

    @property
    def waiting_count(self) -> int:
        return len(self._waiting)

    def submit(self, call: Call | None, work: Sliced[None], size: int = 0) -> None:
        """`work` answers the call itself, or raises RpcError. Until it starts it holds `size` bytes."""
        if not self._commits.is_busy:
            if not self._advance(work, self._turns.deadline(TURN_S)):
                self._begun, self._commits.is_busy = _Request(call, work, size), True
                self._turns.call_soon(self._take_turn)
            return
        if call is not None:
            if self._stopped:
                raise self._stopped.exception()
            if len(self._waiting) >= WAITING_MAX or self.waiting_bytes >= WAITING_BYTES_MAX:
                self._commits.refused += 1
                raise EtcdError.TOO_MANY_REQUESTS.exception()
        self._waiting.append(_Request(call, work, size))
        self._count_bytes(size)

    def pause(self, paused: bool) -> None:
        """While paused, the long request under way goes on, and those behind it wait."""
        self._is_paused = paused
        if not paused:
            self.wake()

    def wake(self) -> None:
        if self._is_idling:
            self._is_idling = False
            self._turns.call_soon(self._take_turn)

    def stop(self, error: EtcdError) -> None:
        """Fails every request that is not done. One that has begun never reaches the journal."""
        self._stopped, self._commits.is_busy = error, True
        for request in [self._begun, *self._waiting]:
            if request and request.call is not None:
                request.call.fail(error.code, error.message)
        self._begun = None
        self._waiting.clear()
        self._count_bytes(-self.waiting_bytes)

    def _count_bytes(self, size: int) -> None:
        self.waiting_bytes += size
        self._turns.queued_bytes += size

    def _take_turn(self) -> None:
        if self._stopped:
            return
        if (self._is_paused and not self._begun) or not self._has_room():
            self._is_idling = True
            return
        deadline = self._turns.deadline(TURN_S)
        if self._begun:
            self._continue(self._begun, deadline)
        else:
            while self._waiting:
                request = self._waiting.popleft()
                self._count_bytes(-request.size)
                if request.call is None or not request.call.closed:
                    self._continue(request, deadline)
                if self._begun or time.monotonic() >= deadline:
                    break
        self._commits.is_busy = bool(self._begun or self._waiting or self._is_paused)
        if self._commits.is_busy:
            self._turns.call_soon(self._take_turn)
        self.on_turn_ended()

    def _continue(self, request: _Request, deadline: float) -> None:
        self._begun = None
        try:
            if not self._advance(request.work, deadline):
                self._begun = request
        except Exception as error:
            if not isinstance(error, RpcError):
                _log.exception("a request failed")
                error = RpcError(Code.INTERNAL, "meganode: internal error")
            if request.call is not None:
                request.call.fail(error.code, error.message)

    def _advance(self, work: Sliced[None], deadline: float) -> bool:
        """Returns whether the work is done."""
        return all(time.monotonic() < deadline for _ in work)
