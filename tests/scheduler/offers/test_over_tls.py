"""The client and the server on real sockets, in front of a scheduler on a cluster in memory."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import cycle

import pytest

from meganode.errors import MeganodeError
from meganode.kube.codec.convert import from_json
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.rpc.channel import Channel
from meganode.rpc.status import Code, RpcError
from meganode.rpc.tls import client_context
from meganode.scheduler import service
from meganode.scheduler.metrics import Metrics
from meganode.scheduler.offers import wire
from meganode.scheduler.offers.calls import Offer, State, Template
from meganode.scheduler.offers.client import OffersClient, tls_from_pem
from meganode.scheduler.offers.local import LocalOffers
from meganode.scheduler.offers.server import read_listener, serving
from tests.support.kube.fake_cluster import FakeCluster
from tests.support.rpc.chains import Issued
from tests.support.scheduler.offers_rig import template
from tests.support.scheduler.scheduler_rig import QUICK, on_asyncio
from tests.support.scheduler.scheduling import node


@asynccontextmanager
async def leading(offers):
    cluster = FakeCluster()
    cluster.put(kinds.NODES, from_json(pb.Node, node("n", cpu=4)), "n")
    task = asyncio.create_task(service.run(cluster, QUICK, Metrics(), offers=offers))
    while not (offers._term and offers._term[0].is_open):
        assert not task.done(), task.result()
        await asyncio.sleep(0.001)
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def service_in_front_of(addresses):
    """Sends each connection to the next address."""
    turns = cycle(addresses)

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        from_server, to_server = await asyncio.open_connection(*next(turns).split(":"))
        await asyncio.gather(pipe(reader, to_server), pipe(from_server, writer))

    return await asyncio.start_server(forward, "127.0.0.1", 0)


@on_asyncio
async def test_only_a_client_of_the_authority_is_served_and_it_finds_the_leader(tmp_path):
    authority = Issued(tmp_path, "ca")
    own = Issued(tmp_path, "server", authority, is_ca=False, host=wire.SERVER_NAME)
    listener = read_listener("http://127.0.0.1:0", own.certificate, own.key, authority.certificate)

    def tls_of(client):
        return tls_from_pem(
            *(one.read_bytes() for one in (client.certificate, client.key, authority.certificate))
        )

    tls, replicas, one_cpu = (
        tls_of(authority.leaf("parent")),
        [LocalOffers() for _ in range(3)],
        template(cpu=1),
    )
    async with AsyncExitStack() as stack:
        urls = [await stack.enter_async_context(serving(one, listener)) for one in replicas]
        addresses = [url.removeprefix("https://") for url in urls]
        front = await service_in_front_of(addresses)
        stack.callback(front.close)
        client = await stack.enter_async_context(OffersClient(addresses, tls))
        async with leading(replicas[2]):
            full = Offer(4, "0/1 nodes are available: 1 Insufficient cpu.")
            assert await asyncio.gather(*(client.offer(one_cpu, 9) for _ in range(3))) == [full] * 3
            assert (await client.reserve("a", one_cpu, 3, 600)).state is State.HELD
            async with OffersClient([f"127.0.0.1:{front.sockets[0].getsockname()[1]}"], tls) as behind:
                assert (await behind.commit("a", 600)).state is State.COMMITTED
                assert [one.held for one in await behind.reservations()] == [3]

            stranger = tls_of(Issued(tmp_path, "other-ca").leaf("stranger"))
            for context in (stranger, client_context(trusted_ca_file=authority.certificate)):
                async with OffersClient(addresses[2:], context) as refused:
                    with pytest.raises(RpcError):
                        await refused.release("a")
            async with Channel(f"http://{addresses[2]}") as plain:
                with pytest.raises(RpcError):
                    await plain.unary(wire.RESERVATIONS.path, b"\x90")
            async with Channel(urls[2], tls, server_name=wire.SERVER_NAME) as raw:
                with pytest.raises(RpcError, match="cannot read the request"):
                    await raw.unary(wire.OFFER.path, b"\x90")
            with pytest.raises(RpcError, match="larger than 2 MiB") as raised:
                await client.offer(Template("default", bytes(2 << 20)), 1)
            assert raised.value.code is Code.INVALID_ARGUMENT
            assert (await client.renew("a", 0)).stands

        async with leading(replicas[0]):
            assert (await client.renew("a", 600)).state is State.UNKNOWN
            await client.release("a")


def test_there_is_no_listener_without_all_the_flags():
    assert read_listener(None, None, None, None) is None
    with pytest.raises(MeganodeError, match="only over mutual TLS"):
        read_listener("http://127.0.0.1:0", None, None, None)
