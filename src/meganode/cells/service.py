"""`meganode cells serve`: the election, the health pages, and the controllers that the leader runs."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from meganode.cells import preflight, unsupported
from meganode.cells.cell import Connect
from meganode.cells.connection import open_connection
from meganode.cells.deployments import controller as deployments
from meganode.cells.events import Events
from meganode.cells.inventory import Inventory
from meganode.cells.jobs import controller as jobs
from meganode.cells.metrics import Metrics
from meganode.cells.offers.tree import TreeOffers
from meganode.cells.parent import Parent
from meganode.cells.propagation.propagator import Propagator
from meganode.cells.propagation.sources import Sources
from meganode.cells.settings import Settings
from meganode.kube.client.cluster import Cluster
from meganode.kube.client.connect import open_cluster
from meganode.kube.controller.election import Elector
from meganode.kube.types.kinds import DEPLOYMENTS, JOBS, object_key
from meganode.rpc.server import Server
from meganode.runtime.clock import REAL_CLOCK, Clock
from meganode.runtime.faults import halt_on_fault
from meganode.runtime.health import HealthEndpoints
from meganode.scheduler.offers.server import Listener, serving

# Each runs until it is cancelled.
CONTROLLERS: list[Callable[[Parent], Coroutine[Any, Any, None]]] = [
    deployments.run,
    unsupported.run,
    jobs.run,
]


class Service:
    def __init__(self, settings: Settings, clock: Clock = REAL_CLOCK) -> None:
        self.metrics = Metrics(settings.election.name)
        # Set once it leads, and has read the parent.
        self.parent: Parent | None = None
        self.is_standby = False
        self.offers = TreeOffers(lambda: self.parent)
        self._settings, self._clock = settings, clock

    async def run(self, cluster: Cluster, connect: Connect, *, checks_controllers: bool = False) -> None:
        """Runs until cancelled. Losing the Lease raises: only closing connections stops queued requests."""
        election = self._settings.election
        elector = Elector(cluster, object_key(election.namespace, election.name), election, clock=self._clock)

        async def lead(tasks: asyncio.TaskGroup) -> None:
            self.is_standby = False
            if checks_controllers:
                check = partial(preflight.check_no_workload_controllers, cluster, self._clock)
                await preflight.retried(check, self._clock)
            await self._lead(cluster, connect, lambda: not election.enabled or elector.is_leading(), tasks)

        if election.enabled:
            self.is_standby = True
            await elector.run(lead)
        else:
            async with asyncio.TaskGroup() as tasks:
                await lead(tasks)

    async def _lead(
        self, cluster: Cluster, connect: Connect, is_leading: Callable[[], bool], tasks: asyncio.TaskGroup
    ) -> None:
        settings, clock, metrics = self._settings, self._clock, self.metrics
        metrics.leading.set(1)
        identity = await preflight.retried(partial(preflight.identity_of, cluster, settings.identity), clock)
        # Nothing is swept from a cell before these lists are complete.
        sources = Sources(cluster, identity)
        await sources.start(tasks)
        events, inventory = Events(cluster, clock), Inventory(cluster, settings, connect, clock)
        metrics.follow(inventory)
        propagator = Propagator(sources, inventory, events, metrics.writes, is_leading, clock)
        await inventory.start(tasks)
        self.parent = Parent(
            cluster=cluster,
            identity=identity,
            settings=settings,
            clock=clock,
            registry=metrics.registry,
            is_leading=is_leading,
            inventory=inventory,
            propagator=propagator,
            deployments=sources.caches[DEPLOYMENTS],
            jobs=sources.caches[JOBS],
            events=events,
        )
        workloads = (sources.caches[DEPLOYMENTS], sources.caches[JOBS])
        tasks.create_task(preflight.keep_checking(cluster, workloads, clock))
        for controller in CONTROLLERS:
            tasks.create_task(controller(self.parent))


async def run(cluster: Cluster, settings: Settings, connect: Connect, clock: Clock = REAL_CLOCK) -> None:
    await Service(settings, clock).run(cluster, connect)


async def serve(
    settings: Settings, kubeconfig: Path | None, metrics_url: str | None, offers: Listener | None = None
) -> None:
    service = Service(settings)

    def readiness() -> dict[str, str]:
        """A cell's health is no part of it: the parent is needed most when a cell is down."""
        return {"informer-sync": "" if service.parent or service.is_standby else "still reading the parent"}

    async with AsyncExitStack() as stack:
        if metrics_url:
            server = Server({}, pages=HealthEndpoints(service.metrics.registry, readiness).get)
            stack.push_async_callback(server.close)
            await server.listen(metrics_url)
        if offers:
            await stack.enter_async_context(serving(service.offers, offers))
        cluster = await stack.enter_async_context(open_cluster(kubeconfig=kubeconfig))
        await preflight.check_installed(cluster)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(halt_on_fault())
            await service.run(
                cluster, partial(open_connection, settings, REAL_CLOCK), checks_controllers=True
            )
