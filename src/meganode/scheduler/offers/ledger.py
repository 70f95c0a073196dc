"""The reservations of one term or epoch, and the tasks that carry them out on its partitions.

Deadlines are kept only here, so renewing costs the partitions nothing, and they lose their placeholders
when it ends. It does no I/O: whoever can reach the partitions runs its tasks, one at a time.
"""

import asyncio
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from meganode.kube.types.kinds import split_key
from meganode.rpc.status import Code, RpcError
from meganode.runtime.clock import Clock, Timer
from meganode.scheduler.engine import Signature
from meganode.scheduler.gangs import pod_groups
from meganode.scheduler.offers.calls import (
    RESERVATION_ANNOTATION,
    RESERVATIONS_MAX,
    Offer,
    Reservation,
    State,
    Template,
    shortened,
)
from meganode.scheduler.partitions.asking import Asker, Steps
from meganode.scheduler.partitions.copies import AbsenceError, Copies, Fit

KEPT_KEYS = (*pod_groups.KEPT_KEYS, RESERVATION_ANNOTATION)
ENDED_MAX = 16_384
TASKS_MAX = 4096
TRIAL_S = 1.0
"""How long an offer may go on placing pods to count them. The rest are counted by their room."""

_ABSENT = "a shard of the scheduler did not answer"


def reservation_of(signature: Signature) -> str:
    return signature.annotations.get(RESERVATION_ANNOTATION, "")


class Ended:
    """The IDs that hold nothing again. The oldest are forgotten."""

    def __init__(self) -> None:
        self.causes: Counter[str] = Counter()
        self._by_id: OrderedDict[str, Reservation] = OrderedDict()

    def __contains__(self, id: str) -> bool:
        return id in self._by_id

    def get(self, id: str) -> Reservation:
        return self._by_id.get(id) or Reservation(id, State.UNKNOWN)

    def add(self, id: str, state: State, message: str) -> Reservation:
        ended = self._by_id.setdefault(id, Reservation(id, state, message=shortened(message)))
        if len(self._by_id) > ENDED_MAX:
            self._by_id.popitem(last=False)
        return ended


class Task(NamedTuple):
    steps: Steps[None]
    is_offer: bool = False
    """Then no pod may see what it holds meanwhile."""


@dataclass(slots=True)
class _Entry:
    template: Template
    count: int
    copies: Copies
    decided: asyncio.Event
    state: State = State.UNKNOWN
    """UNKNOWN while it is being made."""
    deadline: float = 0.0
    timer: Timer | None = None


class Ledger:
    def __init__(self, asker: Asker, ended: Ended, clock: Clock, wake: Callable[[], None]) -> None:
        """It calls `wake` when it has a task."""
        self.is_open = True
        self._asker, self._ended, self._clock, self._wake = asker, ended, clock, wake
        self._entries: dict[str, _Entry] = {}
        self._tasks: deque[Task] = deque()
        self._offers: dict[asyncio.Future[Offer | None], Copies] = {}

    @property
    def shapes(self) -> list[str]:
        """Those whose placeholders are wanted."""
        entries = [entry.copies for entry in self._entries.values()]
        return [copies.name for copies in (*entries, *self._offers.values())]

    def next_task(self) -> Task | None:
        return self._tasks.popleft() if self._tasks else None

    def room_for(self, id: str, pod_key: str) -> Copies | None:
        """The placeholders that are left for a pod that names this reservation."""
        entry = self._entries.get(id)
        if entry is None or entry.state is State.UNKNOWN or not entry.copies.held.total():
            return None
        return entry.copies if split_key(pod_key)[0] == entry.template.namespace else None

    def end(self) -> None:
        """The partitions are gone, and every reservation with them."""
        self.is_open = False
        self._tasks.clear()
        self._ended.causes["lost"] += len(self._entries)
        for id in list(self._entries):
            self._remove(id)
        for future in self._offers:
            if not future.done():
                future.set_result(None)

    async def offer(self, namespace: str, pod: bytes, limit: int) -> Offer:
        self._check_queue()
        future: asyncio.Future[Offer | None] = asyncio.get_running_loop().create_future()
        self._offers[future] = copies = Copies(self._asker, namespace, pod)
        self._add(Task(self._offering(future, copies, limit), is_offer=True))
        if (offer := await future) is None:
            raise RpcError(Code.UNAVAILABLE, _ABSENT if self.is_open else "the scheduler is starting afresh")
        return offer

    def knows(self, id: str) -> bool:
        return id in self._entries or id in self._ended

    def begin(self, id: str, template: Template, pod: bytes, count: int, hold_s: float) -> None:
        """Starts making a reservation. That goes on even if its caller has gone."""
        self._check_queue()
        if len(self._entries) >= RESERVATIONS_MAX:
            raise RpcError(Code.RESOURCE_EXHAUSTED, f"there are {RESERVATIONS_MAX:,} reservations already")
        copies = Copies(self._asker, template.namespace, pod)
        self._entries[id] = entry = _Entry(template, count, copies, asyncio.Event())
        self._add(Task(self._reserving(id, entry, hold_s)))

    def check_repeat(self, id: str, template: Template, count: int) -> None:
        if (entry := self._entries.get(id)) and (entry.template, entry.count) != (template, count):
            raise RpcError(
                Code.INVALID_ARGUMENT, f"reservation {id} is for another template or number of pods"
            )

    async def renew(self, id: str, hold_s: float, commit: bool = False) -> Reservation:
        if entry := self._entries.get(id):
            await entry.decided.wait()
        if not self.is_open:
            raise RpcError(Code.UNAVAILABLE, "the scheduler is starting afresh")
        if (entry := self._entries.get(id)) is None:
            return self._ended.get(id)
        self._extend(id, entry, hold_s)
        if commit:
            entry.state = State.COMMITTED
        return self._describe(id, entry)

    def release(self, id: str, cause: str = "released") -> None:
        self._ended.add(id, State.ENDED, "it was released" if cause == "released" else "it has lapsed")
        if id in self._entries:
            self._ended.causes[cause] += 1
            # Ahead of other tasks, which may need the room.
            self._tasks.appendleft(Task(self._remove(id).copies.close()))
            self._wake()

    def standing(self) -> list[Reservation]:
        entries = list(self._entries.items())
        return [self._describe(id, entry) for id, entry in entries if entry.state is not State.UNKNOWN]

    def _check_queue(self) -> None:
        if len(self._tasks) >= TASKS_MAX:
            raise RpcError(Code.RESOURCE_EXHAUSTED, f"{TASKS_MAX:,} calls are waiting already")

    def _add(self, task: Task) -> None:
        self._tasks.append(task)
        self._wake()

    def _remove(self, id: str) -> _Entry:
        entry = self._entries.pop(id)
        entry.decided.set()
        if entry.timer:
            entry.timer.cancel()
        return entry

    def _extend(self, id: str, entry: _Entry, hold_s: float) -> None:
        deadline = self._clock.monotonic() + hold_s
        if entry.timer is None or deadline > entry.deadline:
            if entry.timer:
                entry.timer.cancel()
            entry.deadline, entry.timer = deadline, self._clock.call_later(hold_s, self.release, id, "lapsed")

    def _describe(self, id: str, entry: _Entry) -> Reservation:
        remaining_s = max(0.0, entry.deadline - self._clock.monotonic())
        return Reservation(id, entry.state, entry.count, entry.copies.held.total(), remaining_s)

    def _offering(self, future: asyncio.Future[Offer | None], copies: Copies, limit: int) -> Steps[None]:
        offer, deadline = None, self._clock.monotonic() + TRIAL_S
        if not future.cancelled():
            yield from copies.open()
            try:
                fit = yield from copies.count(limit, lambda: self._clock.monotonic() > deadline)
                offer = Offer(fit.count, shortened(fit.message))
            except AbsenceError:
                pass
        del self._offers[future]
        if not future.done():
            future.set_result(offer)
        yield from copies.close()

    def _reserving(self, id: str, entry: _Entry, hold_s: float) -> Steps[None]:
        def is_released() -> bool:
            return self._entries.get(id) is not entry

        if is_released():
            return
        yield from entry.copies.open()
        try:
            # Counting first makes most refusals cheap, and invisible to the cluster's own pods.
            fit = yield from entry.copies.estimate(entry.count)
            if fit.count == entry.count:
                fit = yield from entry.copies.hold(entry.count, is_released)
        except AbsenceError:
            fit = Fit(-1)
        if is_released():
            return
        if fit.count == entry.count:
            entry.state = State.HELD
            self._extend(id, entry, hold_s)
            entry.decided.set()
            return
        why = _ABSENT if fit.count < 0 else f"only {fit.count} of {entry.count} pods fit: {fit.message}"
        self._ended.add(id, State.REFUSED, why)
        self._ended.causes["refused"] += 1
        yield from self._remove(id).copies.close()
