"""`meganode controller` as a process: connections, leader election, health checks and metrics."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

from meganode.controllers.node_lifecycle.controller import Controller
from meganode.controllers.node_lifecycle.metrics import Metrics
from meganode.controllers.node_lifecycle.settings import Settings
from meganode.errors import MeganodeError
from meganode.etcd.client import EtcdClient
from meganode.etcd.etcd_pb2 import RangeRequest
from meganode.kube.client.connect import open_cluster
from meganode.kube.client.store_credentials import StoreCredentials
from meganode.kube.client.store_shards import override_name, parse_stores
from meganode.kube.controller.election import Elector
from meganode.kube.storage.layout import NODE_LEASE_PREFIX
from meganode.kube.types.kinds import LEASES
from meganode.rpc.server import Server
from meganode.rpc.status import RpcError
from meganode.runtime.faults import halt_on_fault
from meganode.runtime.health import Checks, HealthEndpoints


async def serve(
    settings: Settings, stores: str, *, kubeconfig: Path | None, direct: bool, metrics_url: str | None
) -> None:
    """Runs until cancelled. Losing the Lease raises, since only closing connections stops queued requests."""
    metrics = Metrics(settings.election.name)
    controller: Controller | None = None
    is_connected = False

    def readiness() -> Checks:
        is_syncing = not is_connected or (controller is not None and not controller.has_synced)
        return {
            "informer-sync": "still reading the cluster" if is_syncing else "",
            "cluster": controller.prober.problem if controller else "",
        }

    async def lead(tasks: asyncio.TaskGroup) -> None:
        nonlocal controller
        metrics.leading.set(1)
        controller = Controller(
            cluster, store, settings, metrics, lambda: not elector or elector.is_leading()
        )
        tasks.create_task(halt_on_fault())
        await controller.start(tasks)

    async with AsyncExitStack() as stack:
        if metrics_url:
            server = Server({}, pages=HealthEndpoints(metrics.registry, readiness).get)
            stack.push_async_callback(server.close)
            await server.listen(metrics_url)
        store = await stack.enter_async_context(await _open_lease_store(stores, settings))
        opening = open_cluster(store=stores) if direct else open_cluster(kubeconfig=kubeconfig)
        cluster = await stack.enter_async_context(opening)
        is_connected = True
        elector = (
            Elector(cluster, settings.lease_key, settings.election) if settings.election.enabled else None
        )
        if elector:
            await elector.run(lead)
        else:
            async with asyncio.TaskGroup() as tasks:
                await lead(tasks)


async def _open_lease_store(stores: str, settings: Settings) -> EtcdClient:
    main, overrides = parse_stores(stores)
    urls, tls = overrides.get(override_name(LEASES), main), StoreCredentials.from_environment().tls()
    async with EtcdClient(urls, tls) as patient:
        try:
            await patient.range(RangeRequest(key=NODE_LEASE_PREFIX, count_only=True))
        except RpcError as error:
            raise MeganodeError(f"cannot read nodes' Leases from the store: {error}") from error
    # A retry would hide an outage.
    return EtcdClient(urls, tls, timeout_s=settings.probe_gap_max_s, retry_s=0)
