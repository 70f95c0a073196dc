"""The Job controller of `cells serve`: a runner for each Job, the pods in each cell, and the queue."""

import asyncio
from collections.abc import Iterable

from meganode.cells.cache import Cache
from meganode.cells.cell import Cell
from meganode.cells.jobs import spec
from meganode.cells.jobs.attempt import Attempt, State, attempt_of
from meganode.cells.jobs.cell_pods import CellPods
from meganode.cells.jobs.context import Context
from meganode.cells.jobs.pod_states import ACTIVE, PodState, SharePods
from meganode.cells.jobs.queue import Queue
from meganode.cells.jobs.reservations import Reservations
from meganode.cells.jobs.runner import Runner
from meganode.cells.parent import Parent
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb


async def run(parent: Parent) -> None:
    async with asyncio.TaskGroup() as tasks:
        classes = Cache(pb.PriorityClass)
        await classes.start(parent.cluster, kinds.PRIORITY_CLASSES, tasks)
        context = Context(parent, tasks, Reservations(parent, tasks))
        controller = _Controller(context)
        parent.inventory.while_connected(controller.follow)
        try:
            await Queue(context, controller.runners, classes).run()
        finally:
            controller.is_stopped = True


class _Controller:
    def __init__(self, context: Context) -> None:
        self.runners: dict[str, Runner] = {}
        self.is_stopped = False
        self._context, self._parent = context, context.parent
        for key in self._parent.jobs.objects:
            self._job_changed(key)
        self._parent.jobs.subscribe(self._job_changed)
        self._parent.inventory.subscribe(self._cell_changed)
        self._parent.propagator.subscribe(kinds.JOBS, lambda key: self._wake([key]))

    async def follow(self, cell: Cell) -> None:
        if not cell.cluster:
            return
        pods = CellPods(self._parent, cell.cluster, self._unwanted, self._wake)
        self._context.pods[cell.name] = pods
        listed = asyncio.create_task(pods.informer.wait_for_sync())
        listed.add_done_callback(lambda _: self._cell_changed(cell.name))
        try:
            await pods.run()
        finally:
            listed.cancel()
            if self._context.pods.get(cell.name) is pods:
                del self._context.pods[cell.name]

    def _job_changed(self, key: str) -> None:
        if self.is_stopped:
            return
        jobs, runner = self._parent.jobs, self.runners.get(key)
        job = jobs.objects.get(key)
        job = job if job and spec.is_ours(job) else None
        if runner and job and job.metadata.uid == runner.job.metadata.uid:
            runner.update(job, jobs.versions[key])
            return
        if runner:
            self.runners.pop(key).stop()
        if job:
            self.runners[key] = Runner(self._context, key, job, jobs.versions[key])
        for pods in self._context.pods.values():
            pods.sweep_soon([key])
        self._context.queue_changed.set()

    def _cell_changed(self, name: str) -> None:
        self._wake(key for key, runner in self.runners.items() if name in runner.cells)
        self._context.queue_changed.set()

    def _wake(self, keys: Iterable[str]) -> None:
        for key in keys:
            if runner := self.runners.get(key):
                runner.wake()

    async def _unwanted(self, pods: SharePods) -> tuple[PodState, ...] | None:
        runner = self.runners.get(pods.job_key)
        attempt: Attempt | None = runner.attempt if runner else None
        if not attempt or attempt.id != pods.attempt_id:
            # The watch of Jobs may be behind, and the pods another leader's. They came after their record.
            stored = await self._parent.cluster.get(kinds.JOBS, pods.job_key)
            job = pb.Job.FromString(stored.value if stored else b"")
            attempt = attempt_of(job) if spec.is_ours(job) else None
        if not attempt or attempt.id != pods.attempt_id:
            return None
        if attempt.is_final:  # As with a stock Job, the pods that have finished stay for their logs.
            return ACTIVE
        return None if attempt.state is State.STOPPING else ()
