"""`Offers` as a scheduler's own process answers them, through any number of terms and epochs."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from meganode.rpc.status import Code, RpcError
from meganode.runtime.clock import Clock
from meganode.scheduler.offers.admission import Admitter
from meganode.scheduler.offers.calls import Offer, Reservation, State, Template, check, shortened
from meganode.scheduler.offers.ledger import Ended, Ledger
from meganode.scheduler.partitions.asking import Asker


class LocalOffers(Collector):
    def __init__(self) -> None:
        self.is_leading: Callable[[], bool] = lambda: False
        self._ended = Ended()
        self._term: tuple[Ledger, Admitter] | None = None

    def begin(self, asker: Asker, admitter: Admitter, clock: Clock, wake: Callable[[], None]) -> Ledger:
        """For a leader that has read the cluster. It must run the ledger's tasks, and in the end `end` it."""
        self._term = Ledger(asker, self._ended, clock, wake), admitter
        return self._term[0]

    async def offer(self, template: Template, limit: int) -> Offer:
        check(count=limit)
        admitted = await self._current()[1].admit(template)
        if admitted.refusal:
            return Offer(0, shortened(admitted.refusal))
        return await self._current()[0].offer(template.namespace, admitted.pod, limit)

    async def reserve(self, id: str, template: Template, count: int, hold_s: float) -> Reservation:
        check(id, count, hold_s)
        ledger, admitter = self._current()
        if not ledger.knows(id):
            pod, refusal, other_scheduler = await admitter.admit(template)
            if other_scheduler:
                refusal = f"room cannot be held for pods of another scheduler, {other_scheduler}"
            # A release or a repeat may have come meanwhile.
            if not (ledger := self._current()[0]).knows(id):
                if refusal:
                    self._ended.causes["refused"] += 1
                    return self._ended.add(id, State.REFUSED, refusal)
                ledger.begin(id, template, pod, count, hold_s)
        ledger.check_repeat(id, template, count)
        return await ledger.renew(id, hold_s)

    async def renew(self, id: str, hold_s: float) -> Reservation:
        check(id, hold_s=hold_s)
        return await self._current()[0].renew(id, hold_s)

    async def commit(self, id: str, hold_s: float) -> Reservation:
        check(id, hold_s=hold_s)
        return await self._current()[0].renew(id, hold_s, commit=True)

    async def release(self, id: str) -> None:
        check(id)
        self._current()[0].release(id)

    async def reservations(self) -> list[Reservation]:
        return self._current()[0].standing()

    def collect(self) -> Iterator[Metric]:
        standing = self._term[0].standing() if self._term else []
        number = GaugeMetricFamily("meganode_reservations", "Reservations that stand.", labels=("state",))
        pods = GaugeMetricFamily("meganode_reserved_pods", "Pods that room is held for.", labels=("state",))
        for state in (State.HELD, State.COMMITTED):
            held = [one.held for one in standing if one.state is state]
            number.add_metric((state.lower(),), len(held))
            pods.add_metric((state.lower(),), sum(held))
        ended = CounterMetricFamily("meganode_reservations_ended", "By what ended them.", labels=("cause",))
        for cause in ("refused", "released", "lapsed", "lost"):
            ended.add_metric((cause,), self._ended.causes[cause])
        yield from (number, pods, ended)

    def _current(self) -> tuple[Ledger, Admitter]:
        if not self.is_leading():
            raise RpcError(Code.FAILED_PRECONDITION, "it is not the leader")
        if self._term is None or not self._term[0].is_open:
            raise RpcError(Code.UNAVAILABLE, "the leader is still reading the cluster")
        return self._term
