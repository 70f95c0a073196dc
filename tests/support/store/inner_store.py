"""A store in the test's own process, with no sockets, on a simulated disk and a clock that the test moves."""

import asyncio
import contextlib
import copy
from random import Random

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.server import Call
from meganode.rpc.status import Code, RpcError
from meganode.runtime.clock import Clock
from meganode.store.server import Services
from meganode.store.settings import Settings, Tenancy
from meganode.store.standalone import open_store
from tests.support.store.simulated_disk import SimulatedDisk


class RecordedCall(Call):
    def __init__(self, reply_type):
        self.reply_type = reply_type
        self.replies = []
        self.error = None
        self.ended = asyncio.Event()
        self.is_stuck = False

    def send(self, message):
        self.replies.append(self.reply_type.FromString(message))
        return 0

    def finish(self):
        self.ended.set()
        return 0

    def fail(self, code, message):
        self.error = RpcError(Code(code), message)
        return self.finish()

    def queued_bytes(self):
        return 1 << 30 if self.is_stuck else 0

    def want_writable(self):
        return 0

    async def result(self):
        await self.ended.wait()
        if self.error:
            raise self.error
        return self.replies[0]

    @property
    def events(self):
        return [event for reply in self.replies for event in reply.events]


class _SetByHand(Clock):
    """Its time is the store's `now`, but its timers are real, so that background work goes on by itself."""

    def __init__(self, store):
        self.monotonic = lambda: store.now


class InnerStore:
    async def open(self, disk, settings, clock=None, tenancy=None):
        self.disk = disk
        self.now = 0.0
        random = Random(len(disk.names()))
        self.core = await open_store(disk, settings, clock or _SetByHand(self), random, tenancy)
        return self._serving(self.core.root)

    def of(self, core):
        """Calls a store that something else runs."""
        self.core = core
        return self._serving(core.root)

    def as_tenant(self, name):
        return copy.copy(self)._serving(self.core.tenants[name])

    def _serving(self, tenant):
        self.tenant, self.services = tenant, Services(tenant)
        return self

    def handler(self, method):
        return next(handler for path, handler in self.services.methods.items() if path.endswith(f"/{method}"))

    def begin(self, method, request, reply_type):
        call = RecordedCall(reply_type)
        try:
            self.handler(method).on_message(call, request.SerializeToString())
        except RpcError as error:
            call.fail(error.code, error.message)
        return call

    def begin_put(self, key, value=b"", **options):
        return self.begin("Put", pb.PutRequest(key=key, value=value, **options), pb.PutResponse)

    async def put(self, key, value=b"", **options):
        return (await self.begin_put(key, value, **options).result()).header.revision

    def range(self, key, range_end=b"", **options):
        return self.begin(
            "Range", pb.RangeRequest(key=key, range_end=range_end, **options), pb.RangeResponse
        ).result()

    def delete(self, key, range_end=b""):
        request = pb.DeleteRangeRequest(key=key, range_end=range_end)
        return self.begin("DeleteRange", request, pb.DeleteRangeResponse).result()

    def txn(self, request):
        return self.begin("Txn", request, pb.TxnResponse).result()

    def compact(self, revision):
        return self.begin("Compact", pb.CompactionRequest(revision=revision), pb.CompactionResponse).result()

    async def grant(self, ttl_s, lease=0):
        request = pb.LeaseGrantRequest(TTL=ttl_s, ID=lease)
        return (await self.begin("LeaseGrant", request, pb.LeaseGrantResponse).result()).ID

    async def everything(self):
        return {each.key: each for each in (await self.range(b"\0", b"\0")).kvs}

    def watch(self, key, range_end=b"", **options):
        call = RecordedCall(pb.WatchResponse)
        self.services.watch.on_open(call)
        self.ask(call, create_request=pb.WatchCreateRequest(key=key, range_end=range_end, **options))
        return call

    def ask(self, call, **request):
        self.services.watch.on_message(call, pb.WatchRequest(**request).SerializeToString())

    def unstick(self, call):
        call.is_stuck = False
        self.services.watch.on_writable(call)


@contextlib.asynccontextmanager
async def inner_store(disk=None, clock=None, tenants=None, adopter="", **settings):
    settings = Settings(**settings)
    tenancy = None if tenants is None else Tenancy(dict.fromkeys(tenants, settings), adopter)
    store = await InnerStore().open(disk or SimulatedDisk(Random(0)), settings, clock, tenancy)
    async with store.core.running():
        yield store


async def turns(count=20):
    for _ in range(count):
        await asyncio.sleep(0)


def guarded(key, mod_revision, value=None, lease=0, reads=True):
    """One of kube-apiserver's Txns. No value means a delete."""
    write = pb.RequestOp(request_delete_range=pb.DeleteRangeRequest(key=key))
    if value is not None:
        write = pb.RequestOp(request_put=pb.PutRequest(key=key, value=value, lease=lease))
    return pb.TxnRequest(
        compare=[pb.Compare(key=key, target=pb.Compare.MOD, mod_revision=mod_revision)],
        success=[write],
        failure=[pb.RequestOp(request_range=pb.RangeRequest(key=key))] if reads else [],
    )
