"""The real members of a replicated store, over an engine, a network and a disk in memory, on a FakeClock."""

import asyncio
import contextlib
from random import Random

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc import urls
from meganode.rpc.local import LocalCall
from meganode.rpc.status import Code, NotProcessedError, RpcError
from meganode.store.journal.engine import ENTRIES_PER_READ, EngineError, PermanentEngineError
from meganode.store.replication.member import Member
from meganode.store.replication.timing import Timing
from meganode.store.settings import Settings
from tests.support.clock import FakeClock
from tests.support.store.simulated_disk import SimulatedDisk

ELECTION_S = 2.0


class Database:
    def __init__(self):
        self.record, self.entries, self.members = None, {}, {}


class MemoryEngine:
    """One member's connection to the database."""

    name = "memory"

    def __init__(self, database):
        self._database = database
        self.is_cut = False
        self.misconfiguration = ""
        self.gate = asyncio.Event()  # clear it, and requests hang
        self.gate.set()

    async def _reach(self):
        await asyncio.sleep(0)
        await self.gate.wait()
        if self.is_cut:
            raise EngineError("the link is cut")
        return self._database

    async def check(self):
        await self._reach()
        if self.misconfiguration:
            raise PermanentEngineError(self.misconfiguration)

    async def read_record(self):
        return (await self._reach()).record

    async def compare_and_swap(self, old, new, index=0, entry=b""):
        database = await self._reach()
        if database.record != old:
            return False
        database.record = new
        if index:
            database.entries[index] = entry
        return True

    async def entries(self, after, through):
        entries = (await self._reach()).entries
        return [(index, entries[index]) for index in sorted(entries) if after < index <= through][
            :ENTRIES_PER_READ
        ]

    async def discard(self, through):
        database = await self._reach()
        database.entries = {index: entry for index, entry in database.entries.items() if index > through}

    async def register_member(self, member, info):
        database = await self._reach()
        database.members[member] = info
        return list(database.members.values())

    async def deregister_member(self, member):
        (await self._reach()).members.pop(member, None)

    async def close(self):
        pass


class _Storage:
    """One member's access to the shared disk."""

    is_stalled = False

    def __init__(self, disk):
        self._disk = disk

    def __getattr__(self, name):
        return getattr(self._disk, name)


class _Channel:
    """As much of a Channel as unary calls need."""

    def __init__(self, source, target):
        self._source, self._target = source, target
        self.url = urls.parse(target.url)
        self._tasks = set()

    async def unary(self, path, message):
        await asyncio.sleep(0)
        if not (self._source.can_dial and self._target.is_listening):
            raise NotProcessedError(Code.UNAVAILABLE, "connection refused")
        return await self._target.call(path, message)

    def start(self, path, message, on_reply, on_error):
        async def call():
            try:
                reply = await self.unary(path, message)
            except RpcError as error:
                on_error(error)
            else:
                on_reply(reply)

        self._tasks.add(asyncio.create_task(call()))

    def caller(self, path, receiver):
        return _Caller(self, path, receiver)

    def open(self, path, on_message, on_end):
        return _OpenCall(self, path, on_message, on_end)

    async def close(self):
        pass


class _Caller:
    def __init__(self, channel, path, receiver):
        self.call = lambda token, message: channel.start(
            path,
            message,
            lambda reply: receiver.on_reply(token, reply),
            lambda error: receiver.on_error(token, error),
        )


class _OpenCall:
    def __init__(self, channel, path, on_message, on_end):
        self.send = lambda message: channel.start(
            path, message, lambda reply: (on_message(reply), on_end(None)), on_end
        )
        self.close_send = self.cancel = lambda: None


class SimulatedMember:
    def __init__(self, cluster, number):
        self.url = f"http://127.0.0.1:{number}"  # only a name: nothing dials it
        self.engine, self.storage = MemoryEngine(cluster.database), _Storage(cluster.disk)
        self.can_dial = self.is_listening = True
        self._member = Member(
            f"store-{number}",
            cluster.settings,
            self.engine,
            lambda: self.storage,
            lambda url: _Channel(self, next(each for each in cluster.members if each.url == url)),
            Timing(ELECTION_S, cluster.clock),
            Random(cluster.random.random()),
            cluster.tenancy,
        )
        self.status, self.proxy, self.configure = (
            self._member.status,
            self._member.proxy,
            self._member.configure,
        )
        self.status.me.id, self.status.me.urls[:] = number, [self.url]
        self._stopping = asyncio.Event()
        self.process = asyncio.create_task(self._run())

    async def _run(self):
        await self._member.join(None)
        async with self._member.running():
            await self._stopping.wait()
        await self.proxy.close()
        self.is_listening = False

    def stop(self):
        """As SIGTERM does."""
        self._stopping.set()

    def isolate(self, is_isolated=True):
        """To the others, this is the member's death."""
        self.engine.is_cut, self.can_dial, self.is_listening = is_isolated, not is_isolated, not is_isolated

    async def call(self, path, message):
        with LocalCall(self._member.methods[path]) as call:
            call.request(message)
            return await call.receive()

    def put(self, key, value=b""):
        request = pb.PutRequest(key=key, value=value).SerializeToString()
        return asyncio.create_task(self.call("/etcdserverpb.KV/Put", request))

    def keys(self):
        async def read():
            request = pb.RangeRequest(key=b"\0", range_end=b"\0").SerializeToString()
            return [
                each.key
                for each in pb.RangeResponse.FromString(
                    await self.call("/etcdserverpb.KV/Range", request)
                ).kvs
            ]

        return asyncio.create_task(read())


class SimulatedCluster:
    def __init__(self, seed, settings):
        self.settings, self.tenancy = settings, None  # for the members that are added from now on
        self.clock, self.random = FakeClock(), Random(seed)
        self.database, self.disk = Database(), SimulatedDisk(self.random)
        self.members = []

    def add_member(self):
        self.members.append(SimulatedMember(self, len(self.members) + 1))
        return self.members[-1]

    @property
    def leaders(self):
        """Those that believe that they lead."""
        return [member for member in self.members if member.status.is_leader]

    async def result(self, task):
        """The outcome of a call that must need no time."""
        await self.clock.advance()
        return task.result()


@contextlib.asynccontextmanager
async def simulated_cluster(members=3, seed=0, **settings):
    """The first member leads, and all are ready."""
    cluster = SimulatedCluster(seed, Settings(**settings))
    for _ in range(members):
        cluster.add_member()
        await cluster.clock.advance(ELECTION_S / 8)
    try:
        yield cluster
    finally:
        for member in cluster.members:
            member.engine.gate.set()
            member.stop()
        await cluster.clock.advance(5 * ELECTION_S)
    for member in cluster.members:
        member.process.result()
