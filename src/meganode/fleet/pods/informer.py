"""Runs the pods that are bound to the fleet's live nodes.

Every write is guarded by the version that prompted it. If the pod has changed since, the write fails, and
the watch brings the newer pod to decide on. So no write needs cancelling, and any can be repeated.
A patch has no such guard, and `patch_order.py` stands in for it.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from meganode.fleet import identifiers, ipam, scan, status_patches
from meganode.fleet.nodes.table import NodeTable
from meganode.fleet.nodes.taints import Taints
from meganode.fleet.pods import lifecycle, template_inputs
from meganode.fleet.pods import status as pod_status
from meganode.fleet.pods.hooks import NO_OBSTACLES, Action, Obstacles, PodHook, Step
from meganode.fleet.pods.moment import Moment
from meganode.fleet.pods.patch_order import PatchOrder, Pod
from meganode.fleet.pods.sync import Kubelet
from meganode.fleet.pods.templates import EndTemplate, StartTemplate, Texts
from meganode.fleet.settings import Settings
from meganode.fleet.work_queue import BatchQueue, Pace, Rows, Sender
from meganode.kube.client.api.node_proxy import NodeProxy
from meganode.kube.client.api.writer import ApiWriter
from meganode.kube.client.cluster import Changes, Cluster, Results
from meganode.kube.controller.fencing import SUPERSEDED
from meganode.kube.controller.informer import Informer
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import PODS
from meganode.runtime.clock import Clock, Timer
from meganode.wire import protowire

# Nodes tend to be revived together, and after this wait one list serves them all.
_RELIST_DELAY_S = 1.0
# Paths of field numbers in a Pod.
_UID, _DELETION_TIME, _STATUS, _START_TIME = (1, 5), (1, 9), (3,), (3, 7)
_RUNNING_SINCE = (3, 8, 2, 2, 1)

_Entry = TypeVar("_Entry")


class _Scheduled(NamedTuple):
    action: Action
    when: float
    handle: Timer


class _Waiting(NamedTuple):
    pod: Pod
    seen: float  # when the fleet first saw its present status


class _Report(tuple[str, int, bytes, int]):
    """A `Pod`, with the status that it is to have."""

    value: bytes  # the whole pod
    needs_addresses: bool


class Pods(Informer):
    def __init__(
        self,
        cluster: Cluster,
        table: NodeTable,
        settings: Settings,
        taints: Taints,
        progressed: Callable[[], None],
        clock: Clock,
        as_nodes: NodeProxy | None = None,
    ) -> None:
        """With `as_nodes`, each node patches the statuses of its pods, and deletes them.

        With a kubelet's Events, statuses are patched in any case, unless the cluster is a store.
        """
        super().__init__()
        writer, self._order, self._as_nodes = (as_nodes or cluster).writer(), PatchOrder(), bool(as_nodes)
        wants_patches = as_nodes or settings.kubelet_events
        self._patcher = writer if wants_patches and isinstance(writer, ApiWriter) else None
        self.sender = Sender(writer, "write pods", clock)
        # Only kube-apiserver can delete a pod, which is slow, so no status waits behind a deletion.
        self._deleter = as_nodes.writer() if as_nodes and not settings.hidden_collections else None
        self.deletion_sender = Sender(self._deleter or cluster.writer(), "delete pods", clock)
        self.tracker = scan.PodTracker()
        self.version = 0
        self._cluster, self._table, self._timing, self._progressed = (
            cluster,
            table,
            settings.timing,
            progressed,
        )
        self._taints, self._clock = taints, clock
        self._kubelet = kubelet = Kubelet(
            settings.timing, settings.unpullable_images, settings.kubelet_events
        )
        self.tracker.nothing_is_plain = kubelet.every_status
        patches = self._patcher is not None
        self._start_templates = {
            Action.CREATE: StartTemplate(kubelet, patches, has_sandbox=False),
            Action.START: StartTemplate(kubelet, patches, has_sandbox=True),
        }
        self._end_templates = {
            Action.COMPLETE: EndTemplate(patches, is_deleted=False),
            Action.STOP: EndTemplate(patches, is_deleted=True),
        }
        self._queues: dict[Action, BatchQueue[list[Pod]]] = {
            action: BatchQueue(clock) for action in Action if action is not Action.WAIT
        }
        self._timers: dict[str, _Scheduled] = {}
        self._relist = asyncio.Event()
        self._ipv4 = ipam.for_pods(settings.subnet)
        self._network = settings.subnet.ipv6(identifiers.POD_NETWORK)
        self._hooks: list[PodHook] = []
        self._waiting: dict[str, _Waiting] = {}

    def add_hook(self, hook: PodHook) -> None:
        hook.wake = self._wake
        self._hooks.append(hook)

    def decide_on_every_pod(self, wanted: bool) -> None:
        """Whether even a plain pod is decided on at each change. Turning it on lists the pods again."""
        self.tracker.nothing_is_plain = wanted or self._kubelet.every_status
        if wanted and self.version:
            self._relist.set()

    def relist(self) -> None:
        """Has the hooks see every pod again."""
        if self.version:
            self._relist.set()

    def new_addresses(self, version: int) -> list[str]:
        """For a hook that starts a pod itself: an IPv4 address if one is free, and an IPv6 one."""
        numbers = np.array([version])
        ipv4 = self._ipv4.texts(self._ipv4.allocate(numbers))
        both = ipv4[0], identifiers.addresses(self._network, numbers)[0]
        return [each.decode() for each in both if each]

    @property
    def late_s(self) -> float:
        return max(queue.wait_s for queue in self._queues.values())

    async def run(self, pace: Pace) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._collect_addresses())
            for action in self._queues:
                group.create_task(self._send(action, pace))
            while True:
                watching = group.create_task(self._cluster.watch(PODS, self))
                await self._relist.wait()
                await self._clock.sleep(_RELIST_DELAY_S)
                watching.cancel()
                self._relist.clear()
                self.tracker.skipped_nodes.clear()

    async def _collect_addresses(self) -> None:
        await self.wait_for_sync()
        await ipam.collect_garbage(self._ipv4, self._cluster, PODS, self._ipv4.mark_pods, self._clock)

    def nodes_became_live(self, rows: Rows) -> None:
        """Pods are not kept in memory, so those of a node that was failed or unknown must be listed again."""
        skipped_nodes = self.tracker.skipped_nodes
        if skipped_nodes and not skipped_nodes.isdisjoint(self._table.names_of(rows)):
            self._relist.set()

    def changed(self, changes: Changes) -> None:
        work = self.tracker.observe(changes, self._table.index, self._table.state)
        starts, others = work.starts, work.others
        self._ipv4.mark_pods(changes.values)
        self.version = max(self.version, max(changes.versions))
        if self._patcher:
            self._order.observe(changes, chain(*work))
        for hook in self._hooks:
            hook.observe(changes)
        for hook in self._hooks:
            if starts and (diverted := set(hook.diverts(starts))):
                others += [starts[at] for at in sorted(diverted)]
                starts = [pod for at, pod in enumerate(starts) if at not in diverted]
        if self._taints.in_force:
            starts, others = [], starts + others
        waited = _take(self._waiting, changes.keys)
        earlier = _take(self._timers, changes.keys)
        for timer in earlier.values():
            timer.handle.cancel()
        self._queues[Action.STOP].put(work.stops)
        self._queues[Action.DELETE].put(work.deletions)
        if not self._timing.start_delay.high_s:
            self._queues[Action.START].put(starts)
            starts = []
        if starts or others or work.completions:
            # Of several versions of a pod in one batch, only the last counts.
            latest, now = dict(zip(changes.keys, changes.versions, strict=True)), self._clock.time()
            for pods, decide in (
                (starts, self._start),
                (work.completions, self._complete),
                (others, self._decide),
            ):
                for pod in pods:
                    if pod[1] == latest[pod[0]]:
                        moment = Moment(now, _seen(waited.get(pod[0]), pod))
                        self._schedule(pod, decide(pod, moment), moment, earlier.get(pod[0]))
        self._progressed()

    def synced(self) -> None:
        super().synced()
        self._progressed()

    def known_keys(self) -> Iterable[str]:
        return self.tracker.states

    def _start(self, pod: Pod, moment: Moment) -> Step | None:
        """For a plain pod, under `--start-delay`."""
        start_time = template_inputs.seconds(pod[2], *_START_TIME)
        return lifecycle.start(self._timing.start_delay_s(pod[0], {}), start_time, moment)

    def _complete(self, pod: Pod, moment: Moment) -> Step | None:
        """For a Job's plain pod that runs."""
        if self._timing.fails(pod[0], {}, 0):
            return self._decide(pod, moment)
        run_time_s = self._timing.run_time_s(pod[0], {}, 0, ends=True) or 0.0
        started = template_inputs.seconds(pod[2], *_RUNNING_SINCE)
        return Step(Action.COMPLETE, moment.remaining_s(started, run_time_s))

    def _decide(self, pod: Pod, moment: Moment) -> Step | None:
        for hook in self._hooks:
            if step := hook.first_say(pod, moment.now):
                return step
        obstacles = partial(self._obstacles, pod[0], pod[3])
        return lifecycle.next_step(pod[0], pod[2], self._kubelet, moment, self._taints.in_force, obstacles)

    def _obstacles(self, key: str, row: int, pod: pb.Pod) -> Obstacles:
        found = NO_OBSTACLES
        for hook in self._hooks:
            if (more := hook.obstacles(key, pod, row)) is not NO_OBSTACLES:
                found = found._replace(**{name: each for name, each in more._asdict().items() if each})
        return found

    def _wake(self, keys: Iterable[str]) -> None:
        for key, (pod, seen) in _take(self._waiting, list(keys)).items():
            if timer := self._timers.pop(key, None):
                timer.handle.cancel()
            moment = Moment(self._clock.time(), seen)
            self._schedule(pod, self._decide(pod, moment), moment)

    def _schedule(
        self, pod: Pod, step: Step | None, moment: Moment, earlier: _Scheduled | None = None
    ) -> None:
        if step is None:
            return
        key, action, delay_s = pod[0], step.action, step.delay_s
        if action is Action.REPORT:
            pod = report = _Report(pod)
            report.value, report.needs_addresses = step.value, step.needs_addresses
        if action is Action.WAIT:
            self._waiting[key] = _Waiting(pod, moment.seen)
        elif not delay_s:
            self._queues[action].put([pod])
            return
        if delay_s == math.inf:
            return
        # A status has only whole seconds, so the time that was worked out first is the closest.
        if earlier and earlier.action is action and action in (Action.START, Action.COMPLETE):
            sooner_s = moment.now + delay_s - earlier.when
            delay_s -= sooner_s if 0 < sooner_s < 1 else 0
        if action is Action.WAIT:
            timer = self._clock.call_later(delay_s, self._wake, [key])
        else:
            timer = self._clock.call_later(delay_s, self._fall_due, action, pod)
        self._timers[key] = _Scheduled(action, moment.now + delay_s, timer)

    def _fall_due(self, action: Action, pod: Pod) -> None:
        del self._timers[pod[0]]
        self._queues[action].put([pod])

    async def _send(self, action: Action, pace: Pace) -> None:
        queue = self._queues[action]
        sender = self.deletion_sender if action is Action.DELETE else self.sender
        # Only the whole list shows which IPv4 addresses are taken.
        await self.wait_for_sync()
        async for batch in sender.batches(queue, pace):
            pods = self._on_live_nodes(batch)
            if self._patcher:
                pods = self._order.begin(pods, queue.put)
            if not pods:
                continue
            keys, versions, values, rows = zip(*pods, strict=True)
            done = sender.then(self._patched if self._patcher else self._written, queue, pods)
            nodes = self._table.names_of(np.array(rows)) if self._as_nodes else []
            if action is Action.DELETE:
                uids = [protowire.field(value, *_UID).decode() for value in values]
                if self._deleter:
                    self._deleter.delete_pods(keys, uids, done, nodes)
                else:
                    sender.writer.delete(PODS, keys, uids, done, grace_s=0)
                continue
            written = self._render(action, pods, versions, values, rows)
            if self._patcher:
                self._patcher.patch_status(PODS, keys, written, done, nodes)
            else:
                sender.writer.update(PODS, keys, versions, written, done, status=True)

    def _on_live_nodes(self, pods: list[Pod]) -> list[Pod]:
        rows = np.array([pod[3] for pod in pods])
        live = self._table.live(rows)
        if live.all():
            return pods
        self.tracker.skipped_nodes.update(self._table.names_of(rows[~live]))
        return [pods[at] for at in np.flatnonzero(live).tolist()]

    def _render(
        self,
        action: Action,
        pods: list[Pod],
        versions: Sequence[int],
        values: Sequence[bytes],
        rows: Sequence[int],
    ) -> Sequence[bytes]:
        """Whole pods, or patches if the nodes send them."""
        now = int(self._clock.time())
        if action in self._end_templates:
            return self._end_templates[action].fill(values, now)
        if action in self._start_templates:
            addresses = self._addresses(versions, rows, action is Action.START)
            return self._start_templates[action].fill(values, addresses, now)
        reports = [pod for pod in pods if isinstance(pod, _Report)]
        for report in reports:
            if report.needs_addresses:
                message = pb.Pod.FromString(report.value)
                columns = self._addresses([report[1]], [report[3]], pod_status.lacks_address(message))
                texts = [column[0].decode() for column in columns]
                pod_status.add_addresses(message, texts[:2], texts[2:], now)
                report.value, report.needs_addresses = message.SerializeToString(), False
        if self._patcher:
            return [status_patches.between(PODS, report[2], report.value) for report in reports]
        return [report.value for report in reports]

    def _addresses(self, versions: Sequence[int], rows: Sequence[int], for_pods: bool) -> tuple[Texts, ...]:
        """The pods' new IPv6 and IPv4 addresses, or else empty ones, and then those of their nodes."""
        numbers, at = np.array(versions), np.array(rows)
        hosts = self._table.address.take(at), self._table.ipv4_range.texts(self._table.ipv4.take(at))
        if not for_pods:
            return np.zeros(len(at), "S1"), np.zeros(len(at), "S1"), *hosts
        # No two pods ever have the same version, so IPv6 addresses need no allocator.
        ipv6 = identifiers.addresses(self._network, numbers)
        return ipv6, self._ipv4.texts(self._ipv4.allocate(numbers)), *hosts

    def _tell_hooks(self, queue: BatchQueue[list[Pod]], pods: list[Pod], results: Results) -> None:
        if queue is self._queues[Action.REPORT]:
            for at, pod in enumerate(pods):
                if isinstance(pod, _Report) and at not in results.failures:
                    for hook in self._hooks:
                        hook.reported(pod[0], pod[2], pod.value)

    def _written(self, queue: BatchQueue[list[Pod]], pods: list[Pod], results: Results) -> None:
        self._tell_hooks(queue, pods, results)
        queue.retry([pods[at] for at, each in results.failures.items() if each.outcome not in SUPERSEDED])

    def _patched(self, queue: BatchQueue[list[Pod]], pods: list[Pod], results: Results) -> None:
        self._order.end(pods, results.versions)
        self._tell_hooks(queue, pods, results)
        # "Not found" is no proof, since NodeRestriction's own watch may be behind. Ours will show what is so.
        queue.retry([pods[at] for at in results.failures])


def _take(entries: dict[str, _Entry], keys: Sequence[str]) -> dict[str, _Entry]:
    return {key: entries.pop(key) for key in keys if key in entries} if entries else {}


def _seen(waited: _Waiting | None, pod: Pod) -> float | None:
    """When the pod's status was first seen, if the change to it left every time in it as it was."""
    if waited and all(
        protowire.field(pod[2], *path) == protowire.field(waited.pod[2], *path)
        for path in (_STATUS, _DELETION_TIME)
    ):
        return waited.seen
    return None
