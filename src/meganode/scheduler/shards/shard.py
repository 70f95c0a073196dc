"""One shard for one epoch: the ordinary scheduler, which asks the leader about what it cannot place alone."""

import asyncio
import math
from collections.abc import Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass
from hashlib import blake2b
from itertools import count, takewhile
from typing import Any

from meganode.kube.types import kinds
from meganode.scheduler.engine import (
    FitError,
    HoldAnswer,
    HoldRequest,
    Needs,
    Preemption,
    Shape,
    Signature,
    bulk,
)
from meganode.scheduler.gangs import moving
from meganode.scheduler.gangs.pod_groups import PodGroupId, group_of
from meganode.scheduler.gangs.waiting import hold_name
from meganode.scheduler.offers.ledger import reservation_of
from meganode.scheduler.partitions import messages as offers
from meganode.scheduler.partitions.gangs import SHAPE_SEPARATOR
from meganode.scheduler.partitions.partition import Member, Partition
from meganode.scheduler.pod import DONE, EquivalenceClass, Pod
from meganode.scheduler.shards import messages as m
from meganode.scheduler.shards.host import Host
from meganode.scheduler.shards.metrics import ShardMetrics

WANT_PODS_MAX = 2048
"""Of a class that is not a gang."""
REPORT_PODS_MAX = 16_384
# A pod that another shard was to bind comes back after this long, unless that still has it.
_LOAN_S = 3
_RETRY_S = 0.1
# For each class that waits, so that a few are tried again at once, and many only after their backoff.
_WAKE_S = 0.05


@dataclass(slots=True)
class _Ask:
    pod_class: EquivalenceClass
    moves: bool
    """Whether the pods may leave home."""
    pods: Sequence[Pod] = ()
    is_woken: bool = False
    refusal: m.Done | None = None
    """Set while a gang that was refused in its domain is tried whole elsewhere."""


class Shard(Host):
    def __init__(self, news: asyncio.Event, counts: ShardMetrics, *host: Any) -> None:
        """It sets `news` when the leader should hear from it."""
        super().__init__(*host)
        self.partition = Partition(self._engine, self, self._clock)
        self._news, self._counts, self._numbers = news, counts, count()
        self._holds.policy, self._holds.on_change = None, news.set
        self._asks: dict[str, _Ask] = {}
        self._unsent: dict[str, None] = {}
        self._doubted: dict[str, float] = {}
        """Asks whose answers may have been lost, and since when."""
        self._names_of: dict[EquivalenceClass, str] = {}
        self._refused: dict[str, EquivalenceClass] = {}
        self._lent: dict[Pod, float] = {}
        self._largest_gang: Sized = ()

    def _attempt(self, pod_class: EquivalenceClass, room: int, now: float) -> int:
        if not pod_class or self._names_of.get(pod_class) in self._asks:
            return 0
        if isinstance(pod_class.name, PodGroupId):
            return self._attempt_gang(pod_class, pod_class.name, now)
        engine, pods = self._engine, pod_class.front(room)
        signature = pods[0].signature
        is_local = self._is_local(pods[0])
        if is_local and (signature.followers or signature.lacks_labels):
            pods = list(takewhile(self._is_local, pods))
        if is_local and (nodes := engine.place(signature, [pod.key for pod in pods])):
            del pods[len(nodes) :]
            self._queue.reserve(pod_class, pods, nodes)
            self._binder.bind(pods)
            return len(pods)
        if not self._sorted_out(pod_class, room):
            # Asking only for domains costs no pass over any shard's nodes, so that is tried first.
            may_stay = not (pod_class.failures or reservation_of(signature)) and pod_class.name is signature
            needs_counts = not is_local or engine.domains.needs_companions(signature, pods[0].key)
            self._ask(pod_class, moves=not (may_stay and needs_counts))
        return 0

    def _is_local(self, pod: Pod) -> bool:
        if reservation_of(pod.signature):  # Only the leader knows where its room is.
            return False
        return self._engine.domains.is_local(pod.signature, pod.key) and not self._shares_devices(pod)

    def _pod_keys(self) -> Iterable[str]:
        return self.partition.without_placeholders(super()._pod_keys())

    def _shares_devices(self, pod: Pod) -> bool:
        """Whether it may be given a device that other shards' nodes can reach too."""
        return bool(self._view.shared_slices) and any(
            kinds.RESOURCE_SLICES in plugin.kinds for plugin in pod.signature.followers
        )

    def _class_for(self, pod: Pod) -> Hashable:
        is_single = self._engine.nominated_node(pod.key) or self._shares_devices(pod)
        return pod.key if is_single else self._engine.shape_of(pod.signature, pod.key)

    def _sorted_out(self, pod_class: EquivalenceClass, room: int) -> bool:
        """The leader is shown one pod for all, so those that differ from it get classes of their own."""
        pods = pod_class.front(room)
        if pod_class.name in (pods[0].key, self._class_for(pods[0])):
            return False
        for pod in pods:
            if (name := self._class_for(pod)) != pod_class.name:
                self._queue.move(pod, name)
        self._queue.activate(pod_class)
        return True

    def _attempt_gang(self, pod_class: EquivalenceClass, name: PodGroupId, now: float) -> int:
        self._largest_gang = max(self._largest_gang, pod_class, key=len)
        if name in self._gangs.backing_off or self._gangs.why_not_ready(name, pod_class):
            return self._cycle.attempt(pod_class, len(pod_class), now)
        pods = pod_class.front()
        request = self._gangs.request(name, pods)
        if (
            not (request.peers and request.topology)
            and not pod_class.failures
            and all(map(self._is_local, pods))
        ):
            nodes = self._engine.place_gang_ideally(request)
            if nodes is not None:
                self._queue.reserve(pod_class, pods, [nodes[pod.key] for pod in pods])
                self._gangs.reserved(name, pods)
                self._binder.bind(pods, together=True)
                return len(pods)
        self._ask(pod_class, moves=True)
        return 0

    def _ask(self, pod_class: EquivalenceClass, moves: bool) -> None:
        name = self._names_of.get(pod_class, "")
        if isinstance(pod_class.name, Signature):
            # Every shard gives such a class the same name, so that the leader can treat them as one.
            name = blake2b(pod_class.name.projected, digest_size=12).hexdigest()
        self._names_of[pod_class] = name = name or f"{self._name}#{next(self._numbers)}"
        self._refused.pop(name, None)
        self._asks[name], self._unsent[name] = _Ask(pod_class, moves), None
        self._news.set()

    # What the leader says

    def report(self, report: m.Report, is_due: bool) -> None:
        """Fills in the report. What takes a pass over much state is done only when it `is_due`."""
        if not self._deciding:
            return
        self._counts.nodes = self._engine.node_count
        report.repelling = self._engine.domains.repelling()
        report.joined = self._view.hostnames.shared(self._engine.has_node)
        report.divides_host = any(map(self._ring.divides, report.joined))
        report.largest_gang = len(self._largest_gang)
        report.waiting = self._holds.take_changes()
        report.guests = [key for key in self._guests if key in self._queue.pods]
        if is_due:
            self.partition.expire()
            report.woken = self.partition.take_woken()
        room = REPORT_PODS_MAX if self._binder.room > 0 else 0
        for name in sorted(self._unsent, key=lambda name: -self._asks[name].pod_class.priority):
            if room <= 0:
                break
            del self._unsent[name]
            if want := self._want(name, self._asks[name]):
                report.wants.append(want)
                room -= want.count
            else:
                self._end(name)

    def told(self, poll: m.Poll) -> None:
        if poll.repelling is not None:
            self.partition.expect(poll.repelling)
            self.stand_in_for(poll.absent)
        now, hosted = self._clock.monotonic(), set(poll.guests or ())
        if poll.missed:
            # A reservation that nobody will commit would count in spreads as a pod that does not exist.
            self.partition.expire(everything=True)
            if poll.placeholders is not None:
                self.partition.close_except(set(poll.placeholders))
            self._doubted.update({name: now for name in self._asks if name not in self._unsent})
            self.woken(list(self._refused))
            self._holds.resend()
        # A pod may be another shard's guest until that has had time to say so, and must not be placed twice.
        before = now - _LOAN_S if poll.guests is not None else -math.inf
        for name, since in list(self._doubted.items()):
            ask = self._asks[name]
            if not ask.moves or (since < before and not any(pod.key in hosted for pod in ask.pods)):
                self._queue.retry(self._end(name))
        for pod, since in list(self._lent.items()):
            if pod.state is DONE or (since < before and pod.key not in hosted):
                del self._lent[pod]
                self._take_back(pod)
        self.wake()

    def _want(self, name: str, ask: _Ask) -> m.Want | None:
        pod_class, engine, gang = ask.pod_class, self._engine, None
        stand_ins: list[Pod] = []
        # If none fitted last time, one pod is enough to find out whether any does now.
        pods = pod_class.front(1)
        if pods and (reservation_of(pods[0].signature) or not (pod_class.message and ask.moves)):
            pods = pod_class.front(WANT_PODS_MAX)
        if isinstance(pod_class.name, PodGroupId):
            pods = pod_class.front()
            if not pods or self._gangs.why_not_ready(pod_class.name, pod_class):
                self._queue.retry(pod_class)
                return None
            request = self._gangs.request(pod_class.name, pods)
            if ask.refusal and (stand_ins := moving.stand_ins_for(self._gangs, pod_class.name, pods)):
                request = moving.afresh(request, stand_ins)
            else:
                ask.refusal = None
            nodes = (engine.node_of(key) or self._queue.pods[key].node for key in request.peers)
            needs = Needs([], request.minimum, request.topology, request.task_minimums, request.min_resources)
            gang = m.GangWant(needs, list(set(nodes)) if request.topology or request.min_resources else [])
        elif pods and (pods[0].signature.followers or pods[0].signature.lacks_labels):
            pods = [pods[0], *takewhile(lambda pod: self._class_for(pod) == pod_class.name, pods[1:])]
        if not pods:
            return None
        ask.pods = pods
        want = m.Want(offers.Shape(name, _listed(pods[0])), pod_class.priority, len(pods), gang=gang)
        if ask.moves:
            shapes: dict[Hashable, list[Pod]] = {}
            for pod in pods:
                shapes.setdefault(gang and engine.shape_of(pod.signature, pod.key), []).append(pod)
            for pod in stand_ins:
                shapes.setdefault(pod.key if pod.signature.followers else pod.signature, []).append(pod)
            want.is_trial = bool(stand_ins)
            ordered = sorted(shapes.values(), key=lambda alike: bulk(alike[0].signature), reverse=True)
            want.pods = [list(map(_listed, alike)) for alike in ordered]
            if gang:
                gang.needs.shapes.extend(Shape.of(alike[0].signature, len(alike)) for alike in ordered)
            want.nominated = {pod.key: node for pod in pods if (node := engine.nominated_node(pod.key))}
            want.hold_name = hold_name(group_of(pods[0].signature)) if gang else ""
            want.reservation = reservation_of(pods[0].signature)
            want.shares_devices = any(map(self._shares_devices, pods))
        return want

    def done(self, done: m.Done) -> None:
        ask, now = self._asks.get(done.name), self._clock.monotonic()
        if ask is None or done.name in self._unsent:
            return
        pod_class = self._end(done.name)
        if lent := [pod for pod in ask.pods if pod.key in done.nodes and pod.pod_class is pod_class]:
            self._reserved(pod_class, lent, [done.nodes[pod.key] for pod in lent])
            self._lent.update(dict.fromkeys(lent, now))
        waiting = [pod for pod in ask.pods if pod.pod_class is pod_class]
        if done.placed:
            pod_class.message = ""
        if not pod_class:
            return
        if isinstance(pod_class.name, PodGroupId) and self._tries_to_move(pod_class.name, ask, done, waiting):
            return
        done = ask.refusal or done
        if done.message and waiting:
            self._refuse(done, ask, waiting, now)
        elif not (ask.moves or done.placed or done.lacks_counts):
            self._ask(pod_class, moves=True)
        elif done.placed:
            self._queue.retry(pod_class)
        else:
            self._clock.call_later(_RETRY_S, self._retry, pod_class)
        self.wake()

    def _tries_to_move(self, name: PodGroupId, ask: _Ask, done: m.Done, pods: list[Pod]) -> bool:
        """Returns whether the leader must first say if the whole gang would fit elsewhere."""
        is_stuck = (
            done.message
            and not done.nominations
            and not any(self._engine.nominated_node(p.key) for p in pods)
        )
        stand_ins = moving.stand_ins_for(self._gangs, name, pods) if done.would_fit or is_stuck else []
        if not stand_ins:
            return False
        if remark := moving.why_it_stays(self._engine, self._gangs, name, stand_ins):
            (ask.refusal or done).message += f" {remark}"
            return False
        if done.would_fit:
            moving.move(self._engine, self._gangs, name, pods[0], stand_ins)
            return False
        self._names_of[ask.pod_class] = done.name
        self._ask(ask.pod_class, moves=True)
        self._asks[done.name].refusal = done
        self._asks[done.name].is_woken = ask.is_woken or len(ask.pod_class) != len(ask.pods)
        return True

    def _refuse(self, done: m.Done, ask: _Ask, pods: list[Pod], now: float) -> None:
        pod_class, engine, is_gang = ask.pod_class, self._engine, isinstance(ask.pod_class.name, PodGroupId)
        for pod in pods if done.nominations is not None else ():
            if (node := (done.nominations or {}).get(pod.key)) != engine.nominated_node(pod.key):
                engine.nominate(pod.signature, pod.key, node)
        if done.nominations and not is_gang and pod_class.name != pods[0].key:
            # It waits for its victims alone, and the rest of its class may now preempt in turn.
            self._queue.retry(pod_class)
            self._conditions.report(pods[:1], done.message)
            self._queue.isolate(pods[0])
            return
        is_stale = is_gang and len(pod_class) != len(ask.pods)
        fit_error = FitError(done.message, frozenset(), shortfall=done.shortfall)
        self._cycle.mark_unschedulable(pod_class, fit_error, now)
        self._metrics.attempted(pod_class.scheduler_name, 0, len(pods), 0)
        if done.nominations:
            self._conditions.report(pods, done.message)
        elif isinstance(pod_class.name, PodGroupId) and not engine.nominated_node(pods[0].key):
            self._gangs.did_not_fit(pod_class.name, pods[0])
        pod_class.fit_error = None  # Only the leader can tell when it might fit.
        self._names_of[pod_class], self._refused[done.name] = done.name, pod_class
        if ask.is_woken or is_stale:
            self.woken([done.name])

    def woken(self, names: Iterable[str]) -> None:
        for name in (name.partition(SHAPE_SEPARATOR)[0] for name in names):
            if name in self._asks:
                self._asks[name].is_woken = True
            elif (pod_class := self._refused.pop(name, None)) is not None:
                del self._names_of[pod_class]
                due = pod_class.failed_at + self._config.backoff_s(pod_class.failures)
                delay_s = min(due - self._clock.monotonic(), _WAKE_S * len(self._refused))
                self._clock.call_later(max(0, delay_s), self._retry, pod_class)

    def hold(self, request: HoldRequest) -> HoldAnswer:
        answer = self._holds.answer(request)
        self.wake()
        return answer

    def sync(self, key: str) -> int:
        is_binding = key in self._queue.pods and self._engine.node_of(key)
        # A claim's write that went unanswered may still land, even after its pod has gone.
        plugins = self._engine.pre_bind_plugins()
        in_doubt = any(not one.settled for one in plugins if kinds.RESOURCE_CLAIMS in one.kinds)
        return -1 if is_binding or in_doubt else self._view.claims_version

    def _end(self, name: str) -> EquivalenceClass:
        self._unsent.pop(name, None)
        self._doubted.pop(name, None)
        pod_class = self._asks.pop(name).pod_class
        self._names_of.pop(pod_class, None)
        return pod_class

    def _retry(self, pod_class: EquivalenceClass) -> None:
        self._queue.retry(pod_class)
        self.wake()

    def _take_back(self, pod: Pod) -> None:
        if pod.state is not DONE:
            self._gangs.leave(pod.key)
            pod.node = ""
            self._queue.add(pod)

    def _reserved(self, pod_class: EquivalenceClass, pods: list[Pod], nodes: list[str]) -> None:
        self._queue.reserve(pod_class, pods, nodes)
        if isinstance(pod_class.name, PodGroupId) and pod_class.name in self._gangs.groups:
            self._gangs.reserved(pod_class.name, pods)

    # What the partition needs

    def signature_of(self, key: str) -> Signature | None:
        pod = self._queue.pods.get(key)
        return pod.signature if pod else None

    def supply(self, shape: offers.Shape, count: int) -> list[Member]:
        ask = self._asks.get(shape.name)
        waiting = (pod for pod in ask.pods if pod.pod_class is ask.pod_class) if ask else ()
        return [(pod.signature, pod.key) for pod in waiting][:count]

    def unbound(self, signatures: set[Signature]) -> Iterable[str]:
        return [pod.key for pod in self._queue.pods.values() if pod.signature in signatures and pod.node]

    def committed(self, nodes: dict[str, str], visitors: Sequence[tuple[offers.Pod, Signature]]) -> None:
        engine, known = self._engine, self._queue.pods
        own: dict[EquivalenceClass, list[Pod]] = {}
        for key in nodes:
            if (pod := known.get(key)) and pod.pod_class and engine.node_of(key):
                own.setdefault(pod.pod_class, []).append(pod)
            elif pod and (pod in self._lent or not pod.node):
                engine.forget(key)
        for pod_class, pods in own.items():
            self._reserved(pod_class, pods, [nodes[pod.key] for pod in pods])
        pods = [pod for pods in own.values() for pod in pods]
        for guest, signature in visitors:
            if guest.key not in known and engine.is_reserved(guest.key):
                pods.append(self._welcome(guest.key, guest.version, guest.value, signature, nodes[guest.key]))
        for pod in pods:
            engine.nominate(pod.signature, pod.key, None)
        if pods:
            self._metrics.attempted(pods[0].signature.scheduler_name, len(pods), 0, 0)
            self._binder.bind(pods, together=group_of(pods[0].signature) is not None)
            self.wake()

    def preempted(self, pods: Sequence[tuple[offers.Pod, Signature]], preemption: Preemption) -> None:
        now = self._clock.monotonic()
        self._guests.update({key: now for key in preemption.nominations if key not in self._queue.pods})
        # Their home writes their status, so these stand-ins are marked as done with.
        stand_ins = [Pod(pod.key, pod.version, pod.value, signature, now, DONE) for pod, signature in pods]
        if preemption.victims:
            self._preemptor.start(stand_ins, preemption, FitError("", frozenset()))

    def bound(self, pods: Sequence[Pod]) -> None:
        self._counts.bindings += len(pods)
        super().bound(pods)


def _listed(pod: Pod) -> offers.Pod:
    return offers.Pod(pod.key, pod.version, pod.value)
