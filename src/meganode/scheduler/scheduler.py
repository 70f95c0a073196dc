"""The scheduler's loop: pods come in from the watch, wait in the queue, and leave as bindings.

It is driven by callbacks. A watch event, an answer or a timer calls `wake`, which asks for a *turn*:
scheduling cycles until the queue is empty, the binder is full or 10 ms have passed.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

from meganode.kube.client.cluster import Changes, Cluster, Failure, Outcome
from meganode.kube.controller.informer import Informer
from meganode.kube.types import kinds
from meganode.rpc.read_pause import reading_paused
from meganode.runtime.clock import Clock, Timer
from meganode.scheduler.binder import Binder
from meganode.scheduler.cluster_version import ClusterVersion
from meganode.scheduler.conditions import Conditions
from meganode.scheduler.config import Config
from meganode.scheduler.cycle import SchedulingCycle
from meganode.scheduler.engine import Engine, Signature
from meganode.scheduler.events import Events, uid_of
from meganode.scheduler.evictions import evict_replaceable
from meganode.scheduler.framework.pre_bind import Spawn
from meganode.scheduler.gangs import pod_groups
from meganode.scheduler.gangs.live import LiveGangs
from meganode.scheduler.gangs.membership import Gangs
from meganode.scheduler.gangs.reporter import GroupReporter
from meganode.scheduler.gangs.waiting import GangHolds
from meganode.scheduler.metrics import Metrics
from meganode.scheduler.pod import DONE, GATED, QUEUED, EquivalenceClass, Pod
from meganode.scheduler.preemptor import Preemptor
from meganode.scheduler.queue import Queue
from meganode.scheduler.watchers import BatchInformer, KindInformer

# How long a turn may keep the watches and the answers waiting.
_TURN_S = 0.01
# How often classes that wait are looked at when nothing else happens.
_TICK_S = 0.1
_SWEEP_S = 30
# Pods are streaming through if one was bound this recently.
_STREAM_GAP_S = 0.25
# Rounds of the loop in which what has arrived is handled, and what that wrote leaves the process.
_AWAKE_ROUNDS = 5
# Work on unschedulable pods is followed by a pause this many times as long, so it takes 10% at most.
PAUSE_FACTOR = 9
_log = logging.getLogger(__name__)


class Scheduler:
    """Lasts for one term as leader and one version of Kubernetes.

    `spawn` starts a task that ends with it, and whose failure ends it.
    """

    _kept_keys: Sequence[str] = pod_groups.KEPT_KEYS

    def __init__(
        self,
        cluster: Cluster,
        config: Config,
        metrics: Metrics,
        spawn: Spawn,
        is_leading: Callable[[], bool] | None,
        clock: Clock,
        version: ClusterVersion,
    ) -> None:
        self._is_leading, self._clock, self._version = is_leading, clock, version
        self._cluster, self._config, self._metrics, self._spawn = cluster, config, metrics, spawn
        self._names = frozenset(profile.scheduler_name for profile in config.profiles)
        self._loop = asyncio.get_running_loop()
        self._engine = engine = Engine(config.profiles, self._kept_keys, version.rules)
        engine.set_scheduler_names(self._names)
        self._queue = queue = Queue(config.backoff_s, engine.pre_enqueue)
        self._gangs = Gangs(queue, self._undo_gang, clock, config.profiles)
        engine.set_gangs(self._gangs if config.gang_aware_preemption else None)
        self._events = events = Events(cluster, delay_s=5 * config.gather_s, clock=clock)
        self._conditions = Conditions(cluster.writer(), engine, events, clock)
        self._binder = binder = Binder(cluster, engine, self, config.backoff_s, spawn, clock)
        self._evictions = cluster.writer()
        self._preemptor = preemptor = Preemptor(
            self._evictions,
            engine,
            queue,
            self._gangs,
            binder,
            self._conditions,
            events,
            metrics,
            spawn,
            self.wake,
            clock,
        )
        self._holds = holds = GangHolds(engine, queue, self._gangs, clock, config.gang_hold_lapse_s)
        self._cycle = SchedulingCycle(
            *(engine, queue, self._gangs, binder, preemptor, self._conditions, config.backoff_s),
            holds if config.gang_holds else None,
        )
        reporter = GroupReporter(
            cluster, self._gangs, events, self._names, self._is_acting, self._is_home, clock
        )
        self._live_gangs = LiveGangs(
            cluster, self._gangs, reporter, self._evictions, metrics.gang_started, spawn, self.wake, clock
        )
        self._gangs.observer = self._live_gangs
        if config.gang_holds:
            self._live_gangs.job_changed = holds.job_changed
            holds.on_hold = partial(self._live_gangs.kind_needed, kinds.JOBS)
        self._deciding = self._stopped = False
        self._turn_due = False
        self._streaming = asyncio.Event()
        self._tick: Timer | None = None
        self._scanned_generation = -1
        self._scanned_at = self._scan_after = self._early_after = 0.0

    async def start(self, took_over: bool = False) -> None:
        """Reads the whole cluster, and only then begins to decide: every bound pod must count first."""
        engine, started = self._engine, self._clock.monotonic()
        informers: dict[kinds.Kind, Informer] = {
            kinds.NODES: BatchInformer(self._update_nodes, engine.remove_nodes, engine.node_names, self.wake),
            kinds.PODS: BatchInformer(self._update_pods, self._remove_pods, self._pod_keys, self.wake),
        }
        self._live_gangs.start()
        for kind, informer in informers.items():
            self._spawn(self._cluster.watch(kind, informer))
        for kind in engine.kinds:
            informers[kind] = other = KindInformer(
                partial(self._update_objects, kind), partial(self._listed, kind)
            )
            self._spawn(other.watch(self._cluster, kind, self._clock))
        for informer in informers.values():
            await informer.wait_for_sync()
        await self._live_gangs.wait_for_sync()
        self._binder.begin(took_over)
        self._cycle.queue_woken()
        # A predecessor may have died while binding a gang. The rest goes first, while it still fits.
        for pod_class in self._queue.classes.values():
            if isinstance(pod_class.name, pod_groups.PodGroupId) and self._gangs.get(pod_class.name).placed:
                pod_class.priority += 0.5
                self._queue.activate(pod_class)
        if self._config.gang_holds:
            self._holds.rebuild()
        _log.info(
            "read the cluster in %.1f s; %d pods wait",
            self._clock.monotonic() - started,
            len(self._queue.pods),
        )
        self._metrics.queue, self._metrics.gangs = self._queue, self._gangs
        self._metrics.holds = self._holds.policy or self._metrics.holds
        self._deciding = not self._stopped
        self._spawn(self._coalesce_reads())
        self.wake()

    def stop(self) -> None:
        """Decides and binds nothing more."""
        self._deciding, self._stopped = False, True
        self._binder.stop()

    async def drained(self) -> None:
        """Returns once no binding can still land."""
        while not self._binder.settled:
            await self._clock.sleep(0.01)

    def is_leading(self) -> bool:
        return self._is_leading is None or self._is_leading()

    def _is_acting(self) -> bool:
        return self._deciding and self.is_leading()

    def _is_home(self, name: pod_groups.PodGroupId) -> bool:
        return True

    def wake(self) -> None:
        if self._deciding and not self._turn_due:
            self._turn_due = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._turn_due = False
        if not self._deciding or not self.is_leading():
            return
        queue, now = self._queue, self._clock.monotonic()
        self._holds.tick()
        self._cycle.queue_woken()
        if queue.unschedulable and now >= self._scan_after:
            self._scan_unschedulable(now)
        self._decide(now)
        if self._tick is None and (queue.unschedulable or queue.backing_off or self._holds.waiting):
            self._tick = self._clock.call_later(_TICK_S, self._ticked)

    def _decide(self, now: float) -> None:
        queue, deadline = self._queue, now + _TURN_S
        while (room := self._binder.room) > 0:
            pod_class = queue.pop(now)
            early = pod_class is None and now >= self._early_after
            if (pod_class := queue.pop_backoff() if early else pod_class) is None:
                break
            placed = self._attempt(pod_class, room, now)
            began, now = now, self._clock.monotonic()
            refused = len(pod_class) if pod_class in queue.unschedulable else 0
            self._metrics.attempted(pod_class.scheduler_name, placed, refused, now - began)
            if early and not placed:
                self._early_after = now + PAUSE_FACTOR * (now - began)
            if now > deadline:
                self.wake()
                break
        self._binder.flush()
        if queue.active and self._binder.room > 0:
            self.wake()
        if self._binder.answered_at > now - _STREAM_GAP_S and self._config.gather_s:
            self._streaming.set()

    def _attempt(self, pod_class: EquivalenceClass, room: int, now: float) -> int:
        return self._cycle.attempt(pod_class, room, now)

    async def _coalesce_reads(self) -> None:
        """While pods stream through, leaves what arrives in the sockets for a moment.

        Waking for one pod, one answer or one Event costs several times the work on it, so a network card
        delays its interrupts in the same way. Timers, health checks and metrics are not held up.
        """
        gather_s = self._config.gather_s
        while await self._streaming.wait():
            for _ in range(_AWAKE_ROUNDS):
                await asyncio.sleep(0)
            self._streaming.clear()
            if not self._queue.active:
                with reading_paused():
                    await self._clock.sleep(gather_s)
                if self._deciding and self._events.is_streaming:
                    self._streaming.set()
            elif self._binder.room <= 0:
                # Short enough that the server never runs out of bindings to work on.
                with reading_paused():
                    await self._clock.sleep(min(gather_s, self._binder.round_trip_s / 4))

    def _ticked(self) -> None:
        self._tick = None
        self.wake()

    def _scan_unschedulable(self, now: float) -> None:
        if self._engine.generation != self._scanned_generation or now > self._scanned_at + _SWEEP_S:
            self._scanned_generation, self._scanned_at = self._engine.generation, now
            self._queue.wake(self._engine.might_fit, now)
            self._scan_after = now + (1 + PAUSE_FACTOR) * (self._clock.monotonic() - now)

    # What the watches bring

    def _update_objects(self, kind: kinds.Kind, changes: Changes) -> None:
        if self._engine.update_objects(kind, changes):
            for pod in self._queue.pods.values():
                if pod.signature.followers:
                    self._engine.follow(pod.signature, pod.key, pod.value)
                    self._queue.retry(pod.pod_class)
        if kind is kinds.POD_DISRUPTION_BUDGETS:
            self._gangs.budgets_changed(changes.keys)
        self.wake()

    def _listed(self, kind: kinds.Kind, failure: Failure | None) -> None:
        self._engine.listed(kind, failure)
        self.wake()

    def _update_nodes(self, names: list[str], versions: list[int], values: list[bytes]) -> None:
        if self._version.saw_nodes(values):
            self.stop()
        self._engine.update_nodes(names, values)

    def _pod_keys(self) -> Iterable[str]:
        return set(
            chain(self._engine.pod_keys(), self._queue.pods, self._gangs.members.by_key, self._gangs.gang_of)
        )

    def _remove_pods(self, keys: list[str]) -> None:
        self._engine.remove_pods(keys)
        for key in keys:
            self._queue.remove(key)
            self._gangs.remove(key)

    def _update_pods(self, keys: list[str], versions: list[int], values: list[bytes]) -> None:
        signatures, bound = self._engine.update_pods(keys, values)
        self._gangs.observe(keys, values, signatures, bound)
        queue, now, names = self._queue, self._clock.monotonic(), self._names
        pods, classes = queue.pods, queue.classes
        for key, version, value, signature, is_bound in zip(
            keys, versions, values, signatures, bound, strict=True
        ):
            if is_bound or signature is None:
                if key in pods:
                    queue.remove(key)
            elif key in pods and self._update_pending(pods[key], version, value, signature):
                pass
            elif (pod_class := classes.get(signature)) is not None and not signature.followers:
                queue.join(Pod(key, version, value, signature, now), pod_class)
            elif signature.scheduler_name in names and not signature.terminating:
                queue.add(Pod(key, version, value, signature, now))

    def _update_pending(self, pod: Pod, version: int, value: bytes, signature: Signature) -> bool:
        """Returns False if the known pod is terminating, or another has taken its name."""
        if signature.terminating or uid_of(value) != uid_of(pod.value):
            self._remove_pods([pod.key])
            # That also removed the pod that has the name now.
            self._gangs.observe([pod.key], [value], *self._engine.update_pods([pod.key], [value]))
            return False
        edited = signature is not pod.signature
        pod.version, pod.value, pod.signature = version, value, signature
        if edited and pod.state in (GATED, QUEUED):
            self._queue.add(pod)
        return True

    # What the binder reports

    def pod(self, key: str) -> Pod:
        return self._queue.pods[key]

    def record(self, key: str, reason: str, note: str) -> None:
        pod = self._queue.pods[key]
        self._events.waiting(pod.signature.scheduler_name, key, uid_of(pod.value), reason, note)

    def bound(self, pods: Sequence[Pod]) -> None:
        self._metrics.scheduled(pods, self._clock.monotonic())
        if self._events.enabled:
            for pod in pods:
                self._events.scheduled(pod.signature.scheduler_name, pod.key, uid_of(pod.value), pod.node)

    def failed(self, pod: Pod, failure: Failure) -> bool:
        self._metrics.attempts[pod.signature.scheduler_name, "error"] += 1
        return self._gangs.bind_failed(pod, counts=failure.outcome is not Outcome.UNAVAILABLE)

    def released(self, pod: Pod, failure: Failure) -> None:
        self._gangs.leave(pod.key)
        if failure.outcome is Outcome.REFUSED:
            self._conditions.report([pod], failure.message, "SchedulerError")
        self._clock.call_later(self._config.backoff_s(pod.failures), self._requeue, pod)
        self.wake()

    def _requeue(self, pod: Pod) -> None:
        if pod.state is not DONE:
            self._queue.add(pod)
            self.wake()

    def _undo_gang(self, name: pod_groups.PodGroupId, pods: list[Pod]) -> None:
        """A binding cannot be taken back, so members that may have one are deleted, except bare pods."""
        if not self._deciding:
            return
        reason = f"{name} could not be bound in full"
        doomed = [pod for pod in pods if pod.node and not self._binder.unreserve(pod, reason)]
        _log.warning("%s: deleting those of its %d bound pods that have a controller", reason, len(doomed))
        uids = {pod.key: uid_of(pod.value) for pod in doomed}
        self._spawn(evict_replaceable(self._evictions, uids, reason, self._clock))
