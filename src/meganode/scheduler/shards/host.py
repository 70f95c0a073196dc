"""A scheduler that also binds *guests*: pods whose home is another shard.

The leader brings those that do not fit at home, and a shard takes in some by itself while their home is
absent. That is safe because a Binding names its pod's version, so of two for one pod only one can land. The
watch shows nothing of a guest until it is bound here, so guests are read from time to time.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from meganode.etcd.sieve import Sieve
from meganode.kube.client.cluster import Changes, Cluster, Outcome, Results, Writer, results_of
from meganode.kube.controller.informer import Informer
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.runtime.clock import Clock
from meganode.scheduler.cluster_version import ClusterVersion
from meganode.scheduler.config import Config
from meganode.scheduler.engine import Signature
from meganode.scheduler.framework.pre_bind import Spawn
from meganode.scheduler.gangs.pod_groups import PodGroupId
from meganode.scheduler.metrics import Metrics
from meganode.scheduler.offers.ledger import KEPT_KEYS, reservation_of
from meganode.scheduler.pod import Pod
from meganode.scheduler.scheduler import Scheduler
from meganode.scheduler.shards.ring import Ring
from meganode.scheduler.shards.view import View
from meganode.wire import protowire

_READ_EVERY_S = 2
# Victims that are not terminating by then could not be evicted.
_EVICTION_S = 10


def node_name(pod: bytes) -> str:
    return protowire.field(pod, pb.Pod.SPEC_FIELD_NUMBER, pb.PodSpec.NODENAME_FIELD_NUMBER).decode()


class Host(Scheduler):
    _kept_keys = KEPT_KEYS

    def __init__(
        self,
        name: str,
        ring: Ring,
        writers: list[Writer],
        cluster: Cluster,
        config: Config,
        metrics: Metrics,
        spawn: Spawn,
        may_bind: Callable[[], bool],
        clock: Clock,
        version: ClusterVersion,
    ) -> None:
        self._name, self._ring, self._whole = name, ring, cluster
        self._view = View(cluster, ring, name, self, writers)
        super().__init__(self._view, config, metrics, spawn, may_bind, clock, version)
        self._guests: dict[str, float] = {}
        """With the time when each came. Some only have a nomination here."""
        self._adopted: set[str] = set()
        self._absent: Collection[str] = ()
        self._standing_in: asyncio.Task[None] | None = None
        spawn(self._read_guests(self._view.writer()))

    def _is_home(self, name: PodGroupId) -> bool:
        return self._ring.owner(kinds.split_key(name.key)[1]) == self._name

    def knows(self, key: str) -> bool:
        return key in self._queue.pods or key in self._guests or self._engine.node_of(key) is not None

    def foreign(self, key: str, value: bytes, is_nominee: bool) -> None:
        is_pending = not node_name(value)
        if is_pending and key in self._guests and key in self._queue.pods:
            return
        # Reserved for the leader and not yet committed. Its home may write its status meanwhile.
        is_visitor = not (is_nominee or key in self._guests or key in self._queue.pods)
        if value and is_pending and is_visitor and self._engine.is_reserved(key):
            return
        if not (is_pending and (is_nominee or key in self._guests)) or key in self._queue.pods:
            self._remove_pods([key])
        if is_pending and (is_nominee or key in self._guests):
            self._guests.setdefault(key, self._clock.monotonic())
            self._engine.update_pods([key], [value])

    def stand_in_for(self, absent: Collection[str]) -> None:
        """Takes a part of these shards' pending pods, and gives back those of any others."""
        if absent == self._absent:
            return
        self._absent = absent
        if self._standing_in:
            self._standing_in.cancel()
        pods, adopted, self._adopted = self._queue.pods, self._adopted, set()
        self._remove_pods([key for key in adopted if key in pods and not pods[key].node])
        if absent:
            sieve = self._ring.stand_in_sieve(self._name, absent)
            informer = _Orphans(partial(self._adopt, sieve), self._adopted)
            self._standing_in = self._spawn(
                self._whole.watch(kinds.PODS, informer, fields="spec.nodeName=", sieve=sieve)
            )

    def _adopt(self, sieve: Sieve, changes: Changes) -> None:
        """A pod that has a node here is left to the ordinary watch, which may be ahead or behind."""
        engine, pods, now = self._engine, self._queue.pods, self._clock.monotonic()
        others = set(sieve.foreign(changes.keys, changes.values)[0])
        for at, (key, version, value) in enumerate(
            zip(changes.keys, changes.versions, changes.values, strict=True)
        ):
            if value is None or at in others or node_name(value):
                if key in self._adopted and key in pods and not pods[key].node:
                    self._remove_pods([key])
                self._adopted.discard(key)
            elif (
                not sieve.names_owner(value)
                and not engine.node_of(key)
                and (key in self._adopted or key not in pods)
            ):
                self._update_pods([key], [version], [value])
                # Pods that need every shard's counts could go nowhere now, and would then be asked for twice.
                pod = pods.get(key)
                if pod and not reservation_of(pod.signature) and engine.domains.is_local(pod.signature, key):
                    self._adopted.add(key)
                    self._guests.setdefault(key, now)
                else:
                    self._remove_pods([key])
        self.wake()

    def _welcome(self, key: str, version: int, value: bytes, signature: Signature, node: str) -> Pod:
        self._guests[key] = now = self._clock.monotonic()
        pod = self._queue.pods[key] = Pod(key, version, value, signature, now, node=node)
        return pod

    def _requeue(self, pod: Pod) -> None:
        if pod.key not in self._guests or pod.key in self._adopted:
            super()._requeue(pod)
        elif self._queue.pods.get(pod.key) is pod:
            self._remove_pods([pod.key])

    def _pod_keys(self) -> Iterable[str]:
        """No list shows a pending guest, which does not mean that it is gone."""
        pods, node_of = self._queue.pods, self._engine.node_of
        return set(super()._pod_keys()) - {key for key in self._guests if key in pods or not node_of(key)}

    async def _read_guests(self, reader: Writer) -> None:
        engine, guests = self._engine, self._guests
        while True:
            await self._clock.sleep(_READ_EVERY_S)
            for key in [
                key for key in guests if key not in self._queue.pods and not engine.nominated_node(key)
            ]:
                del guests[key]
            before = self._clock.monotonic() - _READ_EVERY_S
            keys = [key for key, since in guests.items() if since < before]
            while keys:
                batch = [keys.pop() for _ in range(min(len(keys), max(1, reader.room)))]
                self._guests_read(batch, await results_of(partial(reader.read, kinds.PODS, batch)), before)

    def _guests_read(self, keys: Sequence[str], found: Results, before: float) -> None:
        engine = self._engine
        for at, key in enumerate(keys):
            is_reserved, since = key in self._queue.pods, self._guests.get(key, before)
            if since >= before or (engine.node_of(key) and not is_reserved):
                continue
            if at in found.failures:
                if found.failures[at].outcome is Outcome.NOT_FOUND:
                    self._remove_pods([key])
            elif node := node_name(found.values[at]):
                if self._ring.owner(node) != self._name:
                    self._remove_pods([key])
            elif not is_reserved and since < before - _EVICTION_S:
                # From now on its nomination is whatever its status says.
                engine.remove_pods([key])
                engine.update_pods([key], [found.values[at]])
                self._guests[key] = self._clock.monotonic()


class _Orphans(Informer):
    def __init__(self, changed: Callable[[Changes], None], keys: set[str]) -> None:
        super().__init__()
        self._changed, self._keys = changed, keys

    def changed(self, changes: Changes) -> None:
        self._changed(changes)

    def known_keys(self) -> Iterable[str]:
        return self._keys
