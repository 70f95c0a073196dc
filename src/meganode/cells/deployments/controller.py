"""Runs a Deployment's reconciler whenever it, its copies or the cells change."""

import asyncio
import logging

from meganode.cells.cell import State as CellState
from meganode.cells.deployments.history import History
from meganode.cells.deployments.reconciler import Reconciler
from meganode.cells.parent import Parent
from meganode.kube.client.cluster import ClusterError, Outcome
from meganode.kube.controller.workqueue import WorkQueue
from meganode.kube.types import kinds
from meganode.runtime.clock import Timer

# Most of a pass is waiting, which a silent cell can make last for seconds.
_PASSES_MAX = 256
_RETRY_S = 1
_log = logging.getLogger(__name__)


async def run(parent: Parent) -> None:
    await _Controller(parent).run()


class _Controller:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._queue = WorkQueue(_RETRY_S, _PASSES_MAX, parent.clock)
        self._history = History(parent.cluster, self._enqueue)
        self._reconcilers: dict[str, Reconciler] = {}
        self._timers: dict[str, Timer] = {}
        self._running: dict[str, bool] = {}  # Whether it has changed again meanwhile.
        self._slots = asyncio.Semaphore(_PASSES_MAX)
        self._connected_at: float | None = None

    async def run(self) -> None:
        parent = self._parent
        async with asyncio.TaskGroup() as tasks:
            await self._history.cache.start(parent.cluster, kinds.REPLICA_SETS, tasks)
            await parent.inventory.wait_for_probes()
            parent.deployments.subscribe(self._enqueue)
            parent.propagator.subscribe(kinds.DEPLOYMENTS, self._enqueue)
            parent.inventory.subscribe(self._cell_changed)
            self._cell_changed("")
            while True:
                await self._queue.wait()
                await self._slots.acquire()
                [key] = self._queue.take(1)
                self._running[key] = False
                tasks.create_task(self._pass(key))

    def _enqueue(self, key: str) -> None:
        if key in self._running:
            self._running[key] = True
        else:
            self._queue.add([key])

    def _cell_changed(self, _: str) -> None:
        if not any(cell.state is CellState.READY for cell in self._parent.inventory.cells.values()):
            self._connected_at = None
        elif self._connected_at is None:
            self._connected_at = self._parent.clock.time()
        for key in self._parent.deployments.objects:
            self._enqueue(key)

    async def _pass(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        try:
            again_s = await self._reconcile(key)
        except ClusterError as error:
            again_s = _RETRY_S
            if error.outcome not in (Outcome.CONFLICT, Outcome.NOT_FOUND):
                _log.warning("cannot update Deployment %s: %s", key, error)
        self._slots.release()
        if self._running.pop(key):
            self._enqueue(key)
        elif again_s is not None:
            self._timers[key] = self._parent.clock.call_later(again_s, self._enqueue, key)

    async def _reconcile(self, key: str) -> float | None:
        deployment = self._parent.deployments.objects.get(key)
        if deployment is None or deployment.metadata.HasField("deletionTimestamp"):
            # Propagation deletes the copies.
            self._reconcilers.pop(key, None)
            await self._history.collect(key, deployment.metadata.uid if deployment else "")
            return None
        uid, reconciler = deployment.metadata.uid, self._reconcilers.get(key)
        if reconciler is None or reconciler.uid != uid:
            reconciler = self._reconcilers[key] = Reconciler(self._parent, self._history, key, uid)
        again_s = await reconciler.reconcile(self._connected_at)
        await self._history.collect(key, uid)
        return again_s
