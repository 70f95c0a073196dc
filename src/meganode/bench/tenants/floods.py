"""The floods. Each runs as a process of its own, which gives way to the client that measures.

It prints a line once it is flooding. When its input ends it prints its rate, and exits.
"""

import asyncio
import itertools
import os
import random
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import uvloop

from meganode.bench.store._load import count_events
from meganode.bench.store.load import VALUE_BYTES, Load
from meganode.errors import MeganodeError
from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.client import prefix_end
from meganode.etcd.errors import EtcdError
from meganode.etcd.watch import WATCH
from meganode.rpc.channel import Channel, Receiver
from meganode.rpc.status import RpcError
from meganode.rpc.tls import client_context

_KV = "/etcdserverpb.KV/"
_TXN_STREAM = "/meganode.Store/TxnStream"
_PREFIX = b"/registry/pods/"
_END = prefix_end(_PREFIX)
_CONNECTIONS = 32
_BATCH_TXNS = 2500
_WATCHERS = 1000
_NICENESS = 10


class _Flood:
    def __init__(self, channels: list[Channel], keys: int) -> None:
        self.channels, self.keys = channels, keys
        self.done = 0
        self.count: Callable[[], int] = lambda: self.done
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Future[None]] = []
        self._random = random.Random(0)

    def fail(self, error: BaseException | None) -> None:
        if not self.failure.done():
            self.failure.set_exception(error or MeganodeError("a stream ended"))

    def keep_doing(self, step: Callable[[], Awaitable[int]]) -> None:
        async def repeat() -> None:
            try:
                while True:
                    done = await step()
                    self.done += done
            except (RpcError, MeganodeError) as error:
                self.fail(error)

        self._tasks.append(asyncio.create_task(repeat()))

    def puts(self, count: int, value_bytes: int = VALUE_BYTES) -> list[bytes]:
        requests = (
            pb.PutRequest(key=b"%s%08d" % (_PREFIX, number), value=self._random.randbytes(value_bytes))
            for number in range(count)
        )
        return [request.SerializeToString() for request in requests]

    def creating_batches(self, keys: int) -> list[bytes]:
        batches = []
        for first in range(0, keys, _BATCH_TXNS):
            batch = pb.TxnBatch()
            for number in range(first, min(first + _BATCH_TXNS, keys)):
                txn, key = batch.txns.add(), b"%s%08d" % (_PREFIX, number)
                txn.compare.add(key=key, target=pb.Compare.MOD, mod_revision=0)
                txn.success.add(request_put=pb.PutRequest(key=key, value=self._random.randbytes(VALUE_BYTES)))
            batches.append(batch.SerializeToString())
        return batches

    async def send_batches(self, batches: Sequence[bytes]) -> int:
        """Returns the last Txn's revision."""
        with self.channels[0].stream(_TXN_STREAM) as stream:
            for batch in batches:
                stream.send(batch)
            stream.close_send()
            results = [pb.TxnBatchResult.FromString(reply) async for reply in stream]
        if len(results) != len(batches) or any(result.failures for result in results):
            raise MeganodeError("a Txn of a batch failed")
        return results[-1].revisions[-1]

    def creating_and_deleting_batch(self) -> bytes:
        delete = pb.TxnRequest(
            success=[pb.RequestOp(request_delete_range=pb.DeleteRangeRequest(key=_PREFIX, range_end=_END))]
        )
        return self.creating_batches(_BATCH_TXNS)[0] + pb.TxnBatch(txns=[delete]).SerializeToString()


class _Repeater(Receiver):
    """Keeps each of its requests in flight."""

    def __init__(
        self, flood: _Flood, method: str, requests: Sequence[bytes], refusal: EtcdError | None = None
    ) -> None:
        self._flood, self._requests, self._refusal = flood, requests, refusal
        self._callers = [channel.caller(_KV + method, self) for channel in flood.channels]
        for token in range(len(requests)):
            self._send(token)

    def on_reply(self, token: int, message: bytes) -> int:
        self._flood.done += 1
        return self._send(token)

    def on_error(self, token: int, error: RpcError) -> int:
        if self._refusal and error.message == self._refusal.message:
            return self.on_reply(token, b"")
        self._flood.fail(error)
        return 0

    def _send(self, token: int) -> int:
        return self._callers[token % len(self._callers)].call(token, self._requests[token])


async def _puts(flood: _Flood) -> None:
    _Repeater(flood, "Put", flood.puts(2048))


async def _txns(flood: _Flood) -> None:
    load = Load(flood.channels, max(flood.keys, 2048))
    await load.write_each_key()

    async def write() -> int:
        await load.write_for(1e9, 2048)
        return 0

    flood.keep_doing(write)
    await asyncio.sleep(0)
    flood.count = lambda: load.writer.written


async def _large_values(flood: _Flood) -> None:
    _Repeater(flood, "Put", flood.puts(16, 1 << 20))


async def _batches(flood: _Flood) -> None:
    batch = flood.creating_and_deleting_batch()

    async def send() -> int:
        await flood.send_batches([batch])
        return _BATCH_TXNS

    for _ in range(8):
        flood.keep_doing(send)


async def _lists(flood: _Flood) -> None:
    await flood.send_batches(flood.creating_batches(flood.keys))
    _Repeater(flood, "Range", [pb.RangeRequest(key=_PREFIX, range_end=_END).SerializeToString()] * 4)


async def _sorted_lists(flood: _Flood) -> None:
    await flood.send_batches(flood.creating_batches(flood.keys))
    request = pb.RangeRequest(
        sort_target=pb.RangeRequest.VALUE, sort_order=pb.RangeRequest.DESCEND, key=_PREFIX, range_end=_END
    )
    _Repeater(flood, "Range", [request.SerializeToString()] * 2)


async def _deletes(flood: _Flood) -> None:
    batches, request = (
        flood.creating_batches(flood.keys),
        pb.DeleteRangeRequest(key=_PREFIX, range_end=_END).SerializeToString(),
    )

    async def create_and_delete() -> int:
        await flood.send_batches(batches)
        reply = await flood.channels[0].unary(_KV + "DeleteRange", request)
        return pb.DeleteRangeResponse.FromString(reply).deleted

    flood.keep_doing(create_and_delete)


def _create_watcher() -> bytes:
    return pb.WatchRequest(
        create_request=pb.WatchCreateRequest(key=_PREFIX, range_end=_END)
    ).SerializeToString()


async def _watchers(flood: _Flood) -> None:
    events = 0

    def count(message: bytes) -> None:
        nonlocal events
        events += count_events(message)

    for channel in itertools.islice(itertools.cycle(flood.channels), _WATCHERS):
        channel.open(WATCH, count, flood.fail).send(_create_watcher())
    flood.count = lambda: events
    _Repeater(flood, "Put", flood.puts(1) * 8)


async def _stuck_watchers(flood: _Flood) -> None:
    streams = [channel.stream(WATCH) for channel in flood.channels]
    for stream in itertools.islice(itertools.cycle(streams), _WATCHERS):
        stream.send(_create_watcher())
    _Repeater(flood, "Put", flood.puts(256))


async def _compaction(flood: _Flood) -> None:
    batches = [flood.creating_and_deleting_batch()] * max(flood.keys // _BATCH_TXNS, 1)

    async def write_and_compact() -> int:
        request = pb.CompactionRequest(revision=await flood.send_batches(batches))
        await flood.channels[0].unary(_KV + "Compact", request.SerializeToString())
        return 2 * _BATCH_TXNS * len(batches)

    flood.keep_doing(write_and_compact)


async def _full_quota(flood: _Flood) -> None:
    _Repeater(flood, "Put", flood.puts(2048), EtcdError.NO_SPACE)


class Kind(NamedTuple):
    begin: Callable[[_Flood], Awaitable[None]]
    unit: str  # what its rate counts
    quota: str = "2GiB"


KINDS = {
    "puts": Kind(_puts, "writes"),
    "txns": Kind(_txns, "writes"),
    "large-values": Kind(_large_values, "MiB"),
    "batches": Kind(_batches, "writes"),
    "lists": Kind(_lists, "lists"),
    "sorted-lists": Kind(_sorted_lists, "lists"),
    "deletes": Kind(_deletes, "keys deleted"),
    "watchers": Kind(_watchers, "events"),
    "stuck-watchers": Kind(_stuck_watchers, "writes"),
    "compaction": Kind(_compaction, "events compacted"),
    "full-quota": Kind(_full_quota, "requests", quota="1KiB"),
}


async def _flood_until_input_ends(
    kind: str, keys: str, url: str, certificate: str, key: str, ca: str
) -> None:
    loop, tls = asyncio.get_running_loop(), client_context(certificate, key, ca)
    flood = _Flood([Channel(url, tls) for _ in range(_CONNECTIONS)], int(keys))
    for channel in flood.channels:
        await channel.unary(_KV + "Range", pb.RangeRequest(key=_PREFIX).SerializeToString())
    await KINDS[kind].begin(flood)
    os.nice(_NICENESS)
    ended = asyncio.Event()
    loop.add_reader(sys.stdin.fileno(), ended.set)
    flood.failure.add_done_callback(lambda _: ended.set())
    print("flooding", flush=True)
    started, before = time.monotonic(), flood.count()
    await ended.wait()
    if flood.failure.done():
        flood.failure.result()
    print((flood.count() - before) / (time.monotonic() - started), flush=True)


if __name__ == "__main__":
    uvloop.run(_flood_until_input_ends(*sys.argv[1:]))
