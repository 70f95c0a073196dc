"""A scheduler without shards that makes offers. It asks itself, as the only partition."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from meganode.scheduler.engine import Preemption, Signature
from meganode.scheduler.gangs.pod_groups import PodGroupId
from meganode.scheduler.offers.admission import Admitter
from meganode.scheduler.offers.calls import HOLD_MAX_S
from meganode.scheduler.offers.ledger import KEPT_KEYS, Ledger, Task, reservation_of
from meganode.scheduler.offers.local import LocalOffers
from meganode.scheduler.partitions import messages as m
from meganode.scheduler.partitions.asking import Asker, Steps
from meganode.scheduler.partitions.partition import Member, Partition
from meganode.scheduler.pod import EquivalenceClass
from meganode.scheduler.scheduler import Scheduler

_T = TypeVar("_T")


class OfferingScheduler(Scheduler):
    _kept_keys = KEPT_KEYS

    def __init__(self, offers: LocalOffers, *scheduler: Any) -> None:
        super().__init__(*scheduler)
        self._offers, self._partition = offers, Partition(self._engine, self, self._clock)
        self._ledger: Ledger | None = None
        self._is_counting = False

    async def start(self, took_over: bool = False) -> None:
        await super().start(took_over)
        if not self._deciding:
            return
        asker, has_task = Asker([""], lambda _: "", HOLD_MAX_S), asyncio.Event()
        admitter = Admitter(self._cluster, self._engine.version, self._names)
        self._ledger = ledger = self._offers.begin(asker, admitter, self._clock, has_task.set)
        while await has_task.wait():
            has_task.clear()
            while task := ledger.next_task():
                await self._run(task)

    def stop(self) -> None:
        super().stop()
        if self._ledger and self._ledger.is_open:
            self._ledger.end()

    def _turn(self) -> None:
        if self._is_counting:
            self._turn_due = False
        else:
            super()._turn()

    def _pod_keys(self) -> Iterable[str]:
        return self._partition.without_placeholders(super()._pod_keys())

    async def _run(self, task: Task) -> None:
        """The loop gets a turn only between steps that leave nothing uncommitted and no counts gathered."""
        self._is_counting, began = task.is_offer, self._clock.monotonic()
        answers: Any = None
        while True:
            try:
                step = task.steps.send(answers)
            except StopIteration:
                break
            answers = [self._partition.answer(request) for _, request in step]
            if any(isinstance(request, m.Commit | m.Close) for _, request in step):
                await asyncio.sleep(0)
        self._partition.expect(())
        self._is_counting = False
        self.wake()
        # However many offers are asked for, waiting pods get half of the time.
        spent_s = self._clock.monotonic() - began if task.is_offer and self._queue.active else 0
        await (self._clock.sleep(spent_s) if spent_s else asyncio.sleep(0))

    def _at_once(self, steps: Steps[_T]) -> _T:
        answers: Any = None
        while True:
            try:
                step = steps.send(answers)
            except StopIteration as end:
                result: _T = end.value
                return result
            answers = [self._partition.answer(request) for _, request in step]

    def _attempt(self, pod_class: EquivalenceClass, room: int, now: float) -> int:
        first, name = pod_class.front(1)[0], pod_class.name
        id = reservation_of(first.signature)
        copies = self._ledger.room_for(id, first.key) if id and self._ledger else None
        is_gang = isinstance(name, PodGroupId)
        if copies is None or (isinstance(name, PodGroupId) and self._gangs.why_not_ready(name, pod_class)):
            return super()._attempt(pod_class, room, now)
        waiting = chain(pod_class.failed.values(), pod_class.fresh.values())
        pods = list(
            islice((pod for pod in waiting if copies.has_room_for(pod.key)), None if is_gang else room)
        )
        if not pods:
            return super()._attempt(pod_class, room, now)
        listed = [m.Pod(pod.key, pod.version, pod.value) for pod in pods]
        nodes = self._at_once(copies.take(listed, replaces=not is_gang)).nodes
        if placed := [pod for pod in pods if pod.key in nodes]:
            self._queue.reserve(pod_class, placed, [nodes[pod.key] for pod in placed])
            for pod in placed:
                self._engine.nominate(pod.signature, pod.key, None)
            self._binder.bind(placed)
        if len(placed) == len(pods):
            return len(placed)
        # The others look for nodes now, before any other pod can take the room that was freed for them.
        pod_class.fit_error = None
        more = super()._attempt(pod_class, len(pods) - len(placed), now)
        if len(pods) == room and not is_gang:
            self._queue.retry(pod_class)
        return len(placed) + more

    # What the partition needs. No pods visit it, and `_attempt` binds those that take room.

    def signature_of(self, key: str) -> Signature | None:
        pod = self._queue.pods.get(key)
        return pod.signature if pod else None

    def supply(self, shape: m.Shape, count: int) -> list[Member]:
        return []

    def unbound(self, signatures: set[Signature]) -> Iterable[str]:
        return ()

    def committed(self, nodes: dict[str, str], visitors: Sequence[tuple[m.Pod, Signature]]) -> None:
        pass

    def preempted(self, pods: Sequence[tuple[m.Pod, Signature]], preemption: Preemption) -> None:
        raise RuntimeError("an offer must evict nobody")
