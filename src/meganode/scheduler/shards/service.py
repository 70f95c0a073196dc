"""One replica of a sharded scheduler: it is a shard, and may also be elected to lead them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import msgspec

from meganode.kube.client.cluster import Cluster
from meganode.rpc.channel import Channel, ClientLimits
from meganode.rpc.server import Limits, Server
from meganode.rpc.status import Code, RpcError
from meganode.rpc.tasks import AsyncCall, Tasks
from meganode.runtime.clock import REAL_CLOCK, Clock
from meganode.scheduler.config import Config
from meganode.scheduler.metrics import Metrics
from meganode.scheduler.offers.local import LocalOffers
from meganode.scheduler.shards.leader import Dial, Leader
from meganode.scheduler.shards.members import be_member
from meganode.scheduler.shards.messages import MESSAGE_BYTES_MAX, METHOD, Call
from meganode.scheduler.shards.metrics import ShardMetrics
from meganode.scheduler.shards.replica import Replica
from meganode.scheduler.shards.settings import PEER_NAME, Settings


async def run(
    cluster: Cluster,
    config: Config,
    metrics: Metrics,
    settings: Settings,
    counts: ShardMetrics,
    offers: LocalOffers | None = None,
) -> None:
    """Until cancelled. A leader that loses its Lease raises MeganodeError, inside an ExceptionGroup."""
    replica = Replica(cluster, config, metrics, counts, REAL_CLOCK)

    async def answer(call: AsyncCall) -> None:
        request = await call.receive_one()
        try:
            reply = await replica.answer(request)
        except msgspec.DecodeError as error:
            raise RpcError(Code.INVALID_ARGUMENT, f"cannot read the request: {error}") from None
        except Exception as fault:
            # The server would only log it, and the engine may have been left halfway through a change.
            asyncio.get_running_loop().call_exception_handler(
                {"message": "a shard failed", "exception": fault}
            )
            raise
        await call.send(reply)

    @asynccontextmanager
    async def dial(url: str) -> AsyncIterator[Call]:
        limits = ClientLimits(reply_bytes=MESSAGE_BYTES_MAX, is_urgent=True)
        async with Channel(url, settings.client_tls, server_name=PEER_NAME, limits=limits) as channel:
            yield partial(channel.unary, METHOD)

    methods = {METHOD: Tasks(MESSAGE_BYTES_MAX).handler(answer)}
    server = Server(
        {} if settings.server_tls else methods,
        limits=Limits(request_bytes=MESSAGE_BYTES_MAX),
        methods_by_client={PEER_NAME: methods},
    )
    try:
        url = await server.listen(settings.url, settings.server_tls)
        await take_part(replica, url, dial, cluster, config, metrics, settings, counts, REAL_CLOCK, offers)
    finally:
        await server.close()


async def take_part(
    replica: Replica,
    url: str,
    dial: Dial,
    cluster: Cluster,
    config: Config,
    metrics: Metrics,
    settings: Settings,
    counts: ShardMetrics,
    clock: Clock,
    offers: LocalOffers | None = None,
) -> None:
    """All but the sockets. When it is cancelled, the shard keeps its tasks until it has handed over."""

    async def be_shard() -> None:
        async with asyncio.TaskGroup() as tasks:
            await replica.open(url, tasks)
            await be_member(cluster, config, url, clock)

    shard = asyncio.create_task(be_shard())
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(Leader(cluster, config, settings, dial, metrics, counts, clock, offers).run())
            await asyncio.shield(shard)
    except asyncio.CancelledError:
        await replica.leave()
        raise
    finally:
        shard.cancel()
        await asyncio.wait([shard])
