"""The client for etcd's v3 API, and so for our store.

async with EtcdClient("http://127.0.0.1:2379,http://127.0.0.1:22379") as client:
    revision = (await client.put(b"/key", b"value")).header.revision
    with client.watch(b"/key", start_revision=revision) as watch:
        response = await anext(watch)

Hot paths encode and decode their own messages, with `calls`, `txns`, `pages_as` and `Watch.receive`.
"""

import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self, TypeVar

from google.protobuf.message import Message

from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.endpoints import Endpoints, Retries
from meganode.etcd.errors import parse_reply
from meganode.etcd.pipelining import CallQueue, TxnStream
from meganode.etcd.watch import Watch
from meganode.rpc.channel import Channel, ClientLimits
from meganode.rpc.status import Code, NotProcessedError, RpcError
from meganode.runtime.clock import REAL_CLOCK, Clock

_Reply = TypeVar("_Reply", bound=Message)
_Page = TypeVar("_Page")

EVERYTHING = (b"\0", b"\0")  # as a key and a range end

_RANGE_KEYS_MAX = 4096
_TXN_OPERATIONS_MAX = 128  # etcd's default


def prefix_end(prefix: bytes) -> bytes:
    """The range end that selects every key with this prefix."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1]) if stem else b"\0"


class EtcdClient:
    """Talks to one endpoint at a time, and moves to the next when it is unavailable.

    For up to `retry_s`, reads are then tried again. So are writes, if they were certainly not applied.
    """

    def __init__(
        self,
        endpoints: str | Sequence[str],
        tls: ssl.SSLContext | None = None,
        *,
        timeout_s: float = 60,
        retry_s: float = 5,
        limits: ClientLimits | None = None,
        clock: Clock = REAL_CLOCK,
        path_prefix: str = "",
    ) -> None:
        """`path_prefix` is how a store's operator names a tenant."""
        urls = endpoints.split(",") if isinstance(endpoints, str) else endpoints
        self._endpoints = Endpoints(urls, tls, limits or ClientLimits(), path_prefix)
        self._tls, self._timeout_s, self._retry_s, self.clock = tls, timeout_s, retry_s, clock
        self._is_stock_etcd = False
        self.calls = CallQueue(self._endpoints, timeout_s)
        self.txns = TxnStream(self._endpoints, self.calls)

    def clone(self, path_prefix: str | None = None) -> "EtcdClient":
        """A client with connections of its own, which starts at the endpoint that this one now uses."""
        return EtcdClient(
            self._endpoints.urls,
            self._tls,
            timeout_s=self._timeout_s,
            retry_s=self._retry_s,
            limits=self.channel.limits,
            clock=self.clock,
            path_prefix=self.channel.path_prefix if path_prefix is None else path_prefix,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._endpoints.close()

    @property
    def channel(self) -> Channel:
        """The channel now in use."""
        return self._endpoints.channel

    async def call(self, method: str, request: Message, reply: type[_Reply], *, repeatable: bool) -> _Reply:
        """Any unary method, named as in KV/Range. `repeatable` says that applying it twice is harmless."""
        return parse_reply(reply, await self._call(method, request, repeatable=repeatable))

    async def _call(self, method: str, request: Message, *, repeatable: bool) -> bytes:
        return await self.call_path(f"/etcdserverpb.{method}", request, repeatable=repeatable)

    async def call_path(self, path: str, request: Message, *, repeatable: bool) -> bytes:
        encoded, retries = request.SerializeToString(), self._retries()
        while True:
            channel = self.channel
            try:
                return await channel.unary(path, encoded, self._timeout_s)
            except RpcError as error:
                may_repeat = repeatable or isinstance(error, NotProcessedError)
                await retries.pause_or_raise(channel, error, may_repeat=may_repeat)

    def _retries(self) -> Retries:
        return Retries(self._endpoints, self._retry_s, self.clock)

    # Keys

    async def range(self, request: pb.RangeRequest) -> pb.RangeResponse:
        return await self.call("KV/Range", request, pb.RangeResponse, repeatable=True)

    async def range_encoded(self, request: pb.RangeRequest) -> bytes:
        return await self._call("KV/Range", request, repeatable=True)

    async def range_keys(self, prefix: bytes, keys: Sequence[bytes], revision: int) -> bytes:
        """An encoded RangeResponse for a first part of these keys. Its count is the length of that part."""
        if not self._is_stock_etcd:
            request = pb.RangeKeysRequest(prefix=prefix, keys=keys[:_RANGE_KEYS_MAX], revision=revision)
            try:
                return await self.call_path("/meganode.Store/RangeKeys", request, repeatable=True)
            except RpcError as error:
                if error.code != Code.UNIMPLEMENTED:
                    raise
                self._is_stock_etcd = True
        reads = [
            pb.RequestOp(request_range=pb.RangeRequest(key=prefix + key, revision=revision))
            for key in keys[:_TXN_OPERATIONS_MAX]
        ]
        reply = await self.call("KV/Txn", pb.TxnRequest(success=reads), pb.TxnResponse, repeatable=True)
        found = [pair for each in reply.responses for pair in each.response_range.kvs]
        return pb.RangeResponse(header=reply.header, kvs=found, count=len(reads)).SerializeToString()

    async def get(self, key: bytes) -> pb.KeyValue | None:
        found = (await self.range(pb.RangeRequest(key=key))).kvs
        return found[0] if found else None

    async def revision(self) -> int:
        return (await self.range(pb.RangeRequest(key=b"\0", count_only=True))).header.revision

    async def pages(
        self,
        key: bytes,
        range_end: bytes,
        *,
        revision: int = 0,
        page_keys: int = 10_000,
        keys_only: bool = False,
    ) -> AsyncIterator[pb.RangeResponse]:
        """A whole range as of one revision, which every page's header names. There is at least one page."""
        request = pb.RangeRequest(
            key=key, range_end=range_end, revision=revision, limit=page_keys, keys_only=keys_only
        )
        async for page, read_at in self.pages_as(_decode_page, request):
            page.header.revision = read_at
            yield page

    async def pages_as(
        self, decode: Callable[[bytes], tuple[_Page, pb.RangeResponse, bytes]], request: pb.RangeRequest
    ) -> AsyncIterator[tuple[_Page, int]]:
        """Like `pages`, in the caller's own form and each with the revision. It changes `request` as it goes.

        `decode` makes of a reply a page, a RangeResponse that may lack the keys, and the last key or b"".
        """
        while True:
            page, response, last_key = decode(await self._call("KV/Range", request, repeatable=True))
            request.revision = request.revision or response.header.revision
            yield page, request.revision
            if not (response.more and last_key):
                return
            request.key = last_key + b"\0"

    async def put(self, key: bytes, value: bytes, *, lease: int = 0) -> pb.PutResponse:
        request = pb.PutRequest(key=key, value=value, lease=lease)
        return await self.call("KV/Put", request, pb.PutResponse, repeatable=False)

    async def delete(self, key: bytes, range_end: bytes = b"") -> pb.DeleteRangeResponse:
        request = pb.DeleteRangeRequest(key=key, range_end=range_end)
        return await self.call("KV/DeleteRange", request, pb.DeleteRangeResponse, repeatable=False)

    async def txn(self, request: pb.TxnRequest) -> pb.TxnResponse:
        return await self.call("KV/Txn", request, pb.TxnResponse, repeatable=False)

    async def compact(self, revision: int, *, physical: bool = False) -> pb.CompactionResponse:
        request = pb.CompactionRequest(revision=revision, physical=physical)
        return await self.call("KV/Compact", request, pb.CompactionResponse, repeatable=False)

    @contextmanager
    def watch(
        self,
        key: bytes,
        range_end: bytes = b"",
        *,
        start_revision: int = 0,
        prev_kv: bool = False,
        refuse_future: bool = False,
        sieve: pb.Sieve | None = None,
    ) -> Iterator[Watch]:
        """A start of 0 means after the moment when the server accepts the watch.

        With `refuse_future`, a server that has not reached the revision before the start is an error.
        """
        request = pb.WatchCreateRequest(
            key=key,
            range_end=range_end,
            start_revision=start_revision,
            prev_kv=prev_kv,
            progress_notify=True,
            sieve=sieve,
        )
        watch = Watch(self._endpoints, self._retries(), request, refuse_future=refuse_future)
        try:
            yield watch
        finally:
            watch.cancel()

    # Leases

    async def lease(self, lease_id: int, *, keys: bool = False) -> pb.LeaseTimeToLiveResponse:
        """The reply's TTL is -1 if the lease is gone."""
        request = pb.LeaseTimeToLiveRequest(ID=lease_id, keys=keys)
        return await self.call("Lease/LeaseTimeToLive", request, pb.LeaseTimeToLiveResponse, repeatable=True)

    async def lease_ids(self) -> list[int]:
        reply = await self.call(
            "Lease/LeaseLeases", pb.LeaseLeasesRequest(), pb.LeaseLeasesResponse, repeatable=True
        )
        return [lease.ID for lease in reply.leases]

    # Maintenance

    async def status(self) -> pb.StatusResponse:
        return await self.call("Maintenance/Status", pb.StatusRequest(), pb.StatusResponse, repeatable=True)

    async def snapshot(self) -> AsyncIterator[bytes]:
        """The server's backup file, in pieces. The last 32 bytes are the SHA-256 of the rest."""
        with self.channel.stream("/etcdserverpb.Maintenance/Snapshot") as stream:
            stream.send(pb.SnapshotRequest().SerializeToString())
            stream.close_send()
            async for message in stream:
                yield parse_reply(pb.SnapshotResponse, message).blob


def _decode_page(message: bytes) -> tuple[pb.RangeResponse, pb.RangeResponse, bytes]:
    page = parse_reply(pb.RangeResponse, message)
    return page, page, page.kvs[-1].key if page.kvs else b""
