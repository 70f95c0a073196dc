"""A scheduler's term as leader, from winning the election to handing over."""

import asyncio
import contextlib
import gc
from collections.abc import Coroutine
from functools import partial
from weakref import WeakSet

from meganode.kube.client.cluster import Cluster
from meganode.kube.controller.election import Elector
from meganode.runtime.clock import REAL_CLOCK, Clock
from meganode.scheduler.cluster_version import ClusterVersion
from meganode.scheduler.config import Config
from meganode.scheduler.fencing import fence_pending_pods
from meganode.scheduler.framework.pre_bind import Spawn
from meganode.scheduler.metrics import Metrics
from meganode.scheduler.offers.alone import OfferingScheduler
from meganode.scheduler.offers.local import LocalOffers
from meganode.scheduler.scheduler import Scheduler

# How long a scheduler that is told to stop waits for the answers to its last bindings.
DRAIN_S = 3


async def run(
    cluster: Cluster,
    config: Config,
    metrics: Metrics,
    clock: Clock = REAL_CLOCK,
    offers: LocalOffers | None = None,
) -> None:
    """Schedules until cancelled. Losing the Lease raises MeganodeError, inside an ExceptionGroup.

    Like kube-scheduler it must then exit, since only closing its connections stops requests that are queued.
    """
    election = config.election
    elector = Elector(cluster, config.lease_key, election, clock=clock) if election.enabled else None
    settled = False
    if offers:
        offers.is_leading = elector.is_leading if elector else lambda: True

    async def lead(_: asyncio.TaskGroup) -> None:
        nonlocal settled
        metrics.leading, settled = True, not (elector and elector.took_over)
        version = ClusterVersion(cluster, config.kubernetes_version, clock)
        await version.discover()
        while True:
            # Plugins, signatures and watches all depend on the version, so a change starts them afresh.
            async with asyncio.TaskGroup() as tasks:
                work = Work(tasks)
                await schedule(work.spawn, version)
                work.cancel()
            gc.collect()  # Or the old scheduler's memory would be held beside the new one's.

    async def schedule(spawn: Spawn, version: ClusterVersion) -> None:
        """Until the version changes."""
        nonlocal settled
        is_leading = elector.is_leading if elector else None
        arguments = cluster, config, metrics, spawn, is_leading, clock, version
        scheduler = OfferingScheduler(offers, *arguments) if offers else Scheduler(*arguments)
        took_over, fenced, settled, metrics.queue = not settled, settled, False, None
        metrics.gangs = None
        try:
            if not fenced:
                names = {profile.scheduler_name for profile in config.profiles}
                await fence_pending_pods(cluster, names, partial(setattr, metrics, "obstacle"), clock)
                metrics.obstacle = ""
                fenced = True
            spawn(
                scheduler.start(took_over or elector is None)
            )  # With no Lease, nothing says how the last one ended.
            await version.changed()
        finally:
            scheduler.stop()
            if scheduler.is_leading():
                with contextlib.suppress(TimeoutError):
                    async with clock.timeout(DRAIN_S):
                        await scheduler.drained()
                    # Plugins fence their own objects, once the cluster has been read.
                    settled = fenced and (not took_over or metrics.queue is not None)

    if elector:
        # A released Lease tells the successor that no binding can still land, so that it need fence nothing.
        await elector.run(lead, may_release=lambda: settled)
    else:
        async with asyncio.TaskGroup() as tasks:
            await lead(tasks)


class Work:
    """One scheduler's tasks."""

    def __init__(self, group: asyncio.TaskGroup) -> None:
        self._group: asyncio.TaskGroup | None = group
        self._tasks: WeakSet[asyncio.Task[None]] = WeakSet()

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        if self._group is not None:
            with contextlib.suppress(RuntimeError):
                task = self._group.create_task(work)
                self._tasks.add(task)
                return task
        # The scheduler is ending, but a last watch event or reply has asked for more work.
        work.close()
        return asyncio.create_task(asyncio.sleep(0))

    def cancel(self) -> None:
        self._group = None
        for task in self._tasks:
            task.cancel()
