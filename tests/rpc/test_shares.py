"""Connections that take turns by share. Client and server are on one loop, so load changes no order."""

import asyncio
import contextlib
import time

import pytest

from meganode.rpc.channel import Channel
from meganode.rpc.server import Handler, Server, Share
from meganode.rpc.status import Code, RpcError
from tests.support.loops import on_uvloop

REFUSAL = RpcError(Code.RESOURCE_EXHAUSTED, "too much")


class Recorder(Handler):
    def __init__(self, handled, *, client_streaming=False):
        super().__init__(client_streaming)
        self.handled = handled

    def on_message(self, call, message):
        self.handled.append(message)
        if message == b"slow":
            time.sleep(0.001)
        if message == b"large":
            return call.send(bytes(256 << 20))
        return call.send(message) if self.client_streaming else call.reply(message)

    def on_half_close(self, call):
        return call.finish()


class SharedServer(Server):
    def __init__(self):
        self.handled = []
        super().__init__(
            {"/t/Say": Recorder(self.handled), "/t/Chat": Recorder(self.handled, client_streaming=True)}
        )

    def admit(self, connection, tls):
        connection.join(self.next_share)
        return super().admit(connection, tls)


@contextlib.asynccontextmanager
async def channels_of(*shares):
    server = SharedServer()
    url = await server.listen("http://127.0.0.1:0")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(server.close)
        channels = []
        for server.next_share in shares:
            channels.append(await stack.enter_async_context(Channel(url)))
            await channels[-1].unary("/t/Say", b"")
        server.handled.clear()
        yield server.handled, *channels


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0)


@on_uvloop
async def test_a_quiet_share_does_not_wait_for_a_flood_on_many_connections():
    flooding = Share(REFUSAL)
    async with channels_of(Share(REFUSAL), *[flooding] * 10) as (handled, quiet, *floods):
        flood = asyncio.gather(*(each.unary("/t/Say", b"slow") for each in floods for _ in range(20)))
        await until(lambda: handled)
        await quiet.unary("/t/Say", b"quiet")
        assert await flood == [b"slow"] * 200
    assert handled.index(b"quiet") < 100
    assert flooding.busy_s >= 0.2
    assert flooding.delayed_s > 0
    assert flooding.queued_bytes == 0


@on_uvloop
async def test_held_messages_keep_their_order_and_the_stream_ends_after_them():
    share, messages = Share(REFUSAL), [(b"%d" % number).ljust(30_000) for number in range(200)]
    async with channels_of(share) as (handled, channel):
        share.has_room = lambda: False
        with channel.stream("/t/Chat") as stream:
            for message in messages:
                stream.send(message)
            stream.close_send()
            await until(lambda: share.queued_bytes >= 1 << 20)
            assert len(handled) <= 2
            share.has_room = lambda: True
            share.resume()
            assert [reply async for reply in stream] == messages


@on_uvloop
async def test_a_request_over_the_rate_waits_and_is_dropped_if_its_deadline_passes():
    share = Share(REFUSAL)
    async with channels_of(share) as (handled, channel):
        share.limit_rate(1)
        share.count_requests(10_000)
        with pytest.raises(RpcError) as raised:
            await channel.unary("/t/Say", b"late", timeout_s=0.02)
        assert raised.value.code is Code.DEADLINE_EXCEEDED
        before, waiting = share.queued_bytes, asyncio.create_task(channel.unary("/t/Say", bytes(5000)))
        await until(lambda: share.queued_bytes > before + 5000)
        # Its answer needs no admission, and shows that all before it has been parsed.
        with pytest.raises(RpcError, match="unknown method"):
            await channel.unary("/t/Other", b"")
        assert handled == []
        share.limit_rate(0)
        await waiting
    assert handled == [bytes(5000)]


@on_uvloop
async def test_past_the_limit_on_bytes_only_a_connection_that_is_behind_is_refused():
    share = Share(REFUSAL)
    share.queued_bytes_max = 1 << 20
    async with channels_of(share, share) as (handled, behind, other):
        with behind.stream("/t/Chat") as stream:
            stream.send(b"large")
            await until(lambda: handled)
            with pytest.raises(RpcError, match="too much"):
                await behind.unary("/t/Say", b"refused")
            assert await other.unary("/t/Say", b"served") == b"served"
    assert handled == [b"large", b"served"]
    assert (share.refused, share.queued_bytes) == ({"queued_bytes": 1}, 0)
