"""Divides one thread among groups of connections, such as a store's tenants.

Each group has a Share: an account of time that pays for reading its connections, handling its requests, writing
its replies and its work in the background. An idle share earns up to one slice of credit, and spends it at once.
One that has spent it queues, and the scheduler gives the queue one slice at a time, in rotation:

    the loop's turns   | flood A | . . . | flood B | . quiet . | flood A | . . quiet | flood B |

So a quiet share waits for one slice however many flood, and a share that is alone gets every slice.
"""

import asyncio
import logging
import threading
from collections import Counter, deque
from functools import partial

cimport cython

from meganode.rpc._call cimport Call
from meganode.rpc._session cimport monotonic
from meganode.rpc._stream cimport WRITABLE_BYTES

cdef double SLICE_S = 0.0004
cdef double SLICE_ALONE_S = 0.002
# Time is read from the wall clock, so a share that was merely preempted must not owe all of it.
cdef double DEBT_MAX_S = 4 * SLICE_S
cdef double CREDIT_PER_S = 0.25
# A share counts as alone once no other has run for this long.
cdef double CONTENDED_S = 2
cdef double RATE_TIMER_MIN_S = 0.002

cdef enum:
    # A commit is a chain of short callbacks, one to a turn of the loop. Each would otherwise wait for a slice.
    IDLE_TURNS = 4
    ROOM_CHECK_BYTES = 32 << 10

cdef object log = logging.getLogger("meganode.rpc")
cdef object this_thread = threading.local()


@cython.final
cdef class Scheduler:
    def __init__(self):
        self.loop = asyncio.get_running_loop()
        self.light, self.heavy = deque(), deque()  # shares with work to do, with credit and without

    cdef int enqueue(self, Share share) except -1:
        share.is_queued = True
        (self.light if share.credit_s > 0 else self.heavy).append(share)
        share._note_delay()
        if not self.is_scheduled:
            self.is_scheduled = True
            self.loop.call_soon(self._take_turn)
        return 0

    def _take_turn(self):
        try:
            for _ in range(len(self.light)):
                (<Share>self.light.popleft())._run_tasks()
            if self.idle_turns:
                self.idle_turns -= 1
            elif self.heavy:
                self.serve_heavy()
                self.idle_turns = IDLE_TURNS if monotonic() < self.contended_until else 0
        finally:
            self.is_scheduled = bool(self.light or self.heavy)
            if self.is_scheduled:
                self.loop.call_soon(self._take_turn)

    cdef double slice_s(self, double now) noexcept:
        return SLICE_S if now < self.contended_until else SLICE_ALONE_S

    cdef int serve_heavy(self) except -1:
        cdef Share share
        cdef double slice_s = self.slice_s(monotonic())
        while True:
            share = self.heavy.popleft()
            share.credit_s += slice_s
            if share.credit_s > 0:
                return share._run_tasks()
            self.heavy.append(share)


cdef Scheduler current_scheduler():
    cdef Scheduler scheduler = getattr(this_thread, "scheduler", None)
    if scheduler is None or scheduler.loop is not asyncio.get_running_loop():
        scheduler = this_thread.scheduler = Scheduler()
    return scheduler


@cython.final
cdef class Share:
    def __init__(self, refusal):
        self.scheduler, self.refusal, self.refused = current_scheduler(), refusal, Counter()
        self.tasks, self.senders = deque(), deque()
        self.queued_bytes_max = 1 << 62

    @property
    def is_contended(self):
        return monotonic() < self.scheduler.contended_until

    # Time

    def call_soon(self, task, *arguments):
        self.tasks.append(partial(task, *arguments) if arguments else task)
        if not self.is_queued and not self.ends_at:
            self._earn()
            self.scheduler.enqueue(self)

    def call_first(self, task):
        self.call_soon(task)
        self.tasks.rotate()

    def deadline(self, double turn_s):
        cdef double now = monotonic()
        return min(now + turn_s, self.ends_at or now + SLICE_S)

    cdef bint begin_at_once(self) noexcept:
        """Returns whether work may be done now, without queueing. `end` must then follow."""
        if self.is_queued or self.scheduler.is_running:
            return False
        self._earn()
        if self.credit_s <= 0:
            return False
        self.begin()
        return True

    cdef void begin(self) noexcept:
        self.scheduler.is_running = True
        self.started_at = monotonic()
        if self.scheduler.last_served != <size_t><void*>self:
            if self.scheduler.last_served:
                self.scheduler.contended_until = self.started_at + CONTENDED_S
            self.scheduler.last_served = <size_t><void*>self
        self.credit_s = min(self.credit_s, self.scheduler.slice_s(self.started_at))
        self.ends_at = self.started_at + self.credit_s

    cdef int end(self) except -1:
        self.credited_at = monotonic()
        cdef double spent_s = self.credited_at - self.started_at
        self.busy_s += spent_s
        self.credit_s = max(self.credit_s - spent_s, -DEBT_MAX_S)
        self.scheduler.is_running = False
        self.ends_at = 0
        return self.scheduler.enqueue(self) if self.tasks else 0

    cdef bint has_time(self) noexcept:
        return monotonic() < self.ends_at

    cdef void _earn(self) noexcept:
        cdef double now = monotonic()
        self.credit_s = min(self.credit_s + CREDIT_PER_S * (now - self.credited_at), self.scheduler.slice_s(now))
        self.credited_at = now

    cdef int _run_tasks(self) except -1:
        self.is_queued = False
        self._note_delay()
        self.begin()
        try:
            # A task that queues itself again is waiting for the loop to turn.
            for _ in range(len(self.tasks)):
                try:
                    self.tasks.popleft()()
                except Exception:
                    log.exception("a task failed")
                if not self.has_time():
                    break
        finally:
            self.end()
        return 0

    cdef void _note_delay(self) noexcept:
        """To be called whenever the share may have begun or ceased to wait."""
        cdef double now = monotonic()
        if self.delayed_since:
            self.delayed_s += now - self.delayed_since
        cdef bint is_waiting = (self.is_queued and self.credit_s <= 0) or self.lacks_room or self.timer is not None
        self.delayed_since = now if is_waiting else 0

    # Requests

    cdef bint admit(self, size_t size) except -1:
        """Returns whether a request may go to its handler now, and if so counts it."""
        cdef double now = monotonic()
        if now >= self.ends_at or not self._is_within_limits(now):
            return False
        self.tokens -= 1
        self.unchecked_bytes += size + REQUEST_OVERHEAD_BYTES
        return True

    cdef int hold(self, deliver) except -1:
        """Calls `deliver` once a request could be admitted, and after those that were held before it."""
        self.senders.append(deliver)
        return self._deliver_soon()

    def count_requests(self, Py_ssize_t count):
        self.tokens -= count

    def limit_rate(self, double requests_per_s):
        if requests_per_s != self.requests_per_s:
            self.requests_per_s = self.tokens = requests_per_s
            self.tokens_at = monotonic()
            if self.timer is not None:
                self.timer.cancel()
                self._on_timer()

    def resume(self):
        if self.lacks_room:
            self.lacks_room = False
            self._note_delay()
            self._deliver_soon()

    def may_send(self, Call call not None):
        # Half is left for what clients ask for, or stalled streams would have every list refused.
        if 2 * self.queued_bytes < self.queued_bytes_max:
            return True
        return call._totals == NULL or call._totals.queued <= WRITABLE_BYTES

    cdef bint _is_within_limits(self, double now) except -1:
        """If not, a timer or `resume` will have the held requests tried again."""
        if self.lacks_room or self.timer is not None:
            return False
        if self.requests_per_s:
            self.tokens += (now - self.tokens_at) * self.requests_per_s
            self.tokens, self.tokens_at = min(self.tokens, max(self.requests_per_s, 1)), now
            if self.tokens < 1:
                wait_s = max((1 - self.tokens) / self.requests_per_s, RATE_TIMER_MIN_S)
                self.timer = self.scheduler.loop.call_later(wait_s, self._on_timer)
                self._note_delay()
                return False
        if self.unchecked_bytes >= ROOM_CHECK_BYTES:
            if self.has_room is not None and not self.has_room():
                self.lacks_room = True
                self._note_delay()
                return False
            self.unchecked_bytes = 0
        return True

    def _on_timer(self):
        self.timer = None
        self._note_delay()
        self._deliver_soon()

    cdef int _deliver_soon(self) except -1:
        if self.senders and not (self.is_delivering or self.lacks_room or self.timer is not None):
            self.is_delivering = True
            self.call_soon(self._deliver)
        return 0

    def _deliver(self):
        try:
            while self.senders and self.has_time() and self._is_within_limits(monotonic()):
                self.senders.popleft()()
        finally:
            self.is_delivering = False
            self._deliver_soon()
