"""`meganode scheduler` as a process: health checks and metrics."""

import asyncio
import gc
import logging
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import prometheus_client

from meganode.kube.client.connect import open_cluster
from meganode.rpc.server import Server
from meganode.runtime.faults import halt_on_fault
from meganode.runtime.health import Checks, HealthEndpoints
from meganode.scheduler import service
from meganode.scheduler.config import Config
from meganode.scheduler.metrics import Metrics
from meganode.scheduler.offers.local import LocalOffers
from meganode.scheduler.offers.server import Listener, serving
from meganode.scheduler.shards import service as shard_service
from meganode.scheduler.shards.metrics import ShardMetrics
from meganode.scheduler.shards.settings import Settings


async def serve(
    config: Config,
    kubeconfig: Path | None,
    store: str | None,
    metrics_url: str | None,
    shard: Settings | None = None,
    offers_listener: Listener | None = None,
) -> None:
    """Runs until cancelled."""
    # Pods come and go by the million and form no cycles, so looking for cycles among them is waste.
    gc.freeze()
    gc.set_threshold(100_000, 50, 1000)
    for note in config.notes:
        logging.getLogger(__name__).warning("%s", note)
    metrics = Metrics(config.lease_key.partition("/")[2])
    shard_metrics, offers = ShardMetrics(), LocalOffers() if offers_listener else None
    async with AsyncExitStack() as stack:
        if metrics_url:
            prometheus_client.REGISTRY.register(metrics)
            if shard:
                prometheus_client.REGISTRY.register(shard_metrics)
            if offers:
                prometheus_client.REGISTRY.register(offers)
            endpoints = HealthEndpoints(prometheus_client.REGISTRY, partial(_readiness, metrics))
            server = Server({}, pages=endpoints.get)
            stack.push_async_callback(server.close)
            await server.listen(metrics_url)
        if offers and offers_listener:
            await stack.enter_async_context(serving(offers, offers_listener))
        cluster = await stack.enter_async_context(open_cluster(kubeconfig=kubeconfig, store=store))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(halt_on_fault())
            if shard:
                await shard_service.run(cluster, config, metrics, shard, shard_metrics, offers)
            else:
                await service.run(cluster, config, metrics, offers=offers)


def _readiness(metrics: Metrics) -> Checks:
    is_starting = metrics.leading and metrics.queue is None
    return {"informer-sync": (metrics.obstacle or "still reading the cluster") if is_starting else ""}
