"""What an idle tenant and a write cost. Each tenant is one of our store's, or an etcd."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from meganode.bench.store.load import KEY_PREFIX, Load, Watchers
from meganode.bench.store.servers import RunningServer
from meganode.bench.tenants.servers import proportional_bytes
from meganode.errors import MeganodeError
from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.client import EtcdClient, prefix_end

KEYS = 32
IN_FLIGHT = (1, 16)

_NAME_KEY = b"/registry/namespaces/own"


@dataclass(frozen=True)
class WriteCost:
    tenants: int
    in_flight_each: int
    writes_per_s: float
    cpu_us_per_write: float


@dataclass(frozen=True)
class Costs:
    tenants: int
    processes: int
    idle_bytes_per_tenant: float
    idle_cpu_us_per_tenant_s: float
    writes: list[WriteCost]
    writes_checked: int


class _Tenant:
    def __init__(self, client: EtcdClient, number: int) -> None:
        self._client, self._name = client, b"%d" % number
        self.load = Load([client.channel], KEYS)
        self.written = KEYS

    async def populate(self) -> None:
        await self._client.put(_NAME_KEY, self._name)
        await self.load.write_each_key()
        watchers = Watchers(self._client.channel)
        watchers.add(_NAME_KEY)
        await watchers.wait_for(0)

    async def check(self) -> None:
        """Every tenant uses the same keys, so a write that reached the wrong one would show."""
        reply = await self._client.range(pb.RangeRequest(key=KEY_PREFIX, range_end=prefix_end(KEY_PREFIX)))
        name = await self._client.get(_NAME_KEY)
        if not (
            name is not None
            and name.value == self._name
            and [each.mod_revision for each in reply.kvs] == list(self.load.writer.revisions)
            and {each.value for each in reply.kvs} == set(self.load.values)
            and sum(each.version for each in reply.kvs) == self.written == reply.header.revision - 2
        ):
            raise MeganodeError(f"tenant {self._name.decode()} does not hold what was written to it")


async def measure_costs(servers: Sequence[RunningServer], compared: int, seconds: float) -> Costs:
    """`compared` of the tenants write at each depth, and then all of them do if that is more."""
    processes = list({server.url: server for server in servers}.values())

    def cpu_s() -> float:
        return sum(each.cpu_seconds() for each in processes)

    async with AsyncExitStack() as stack:
        tenants = []
        for number, server in enumerate(servers):
            tenants.append(_Tenant(await stack.enter_async_context(server.client()), number))
            await tenants[-1].populate()

        started, cpu_before = time.monotonic(), cpu_s()
        await asyncio.sleep(seconds)
        idle_cpu_us = (cpu_s() - cpu_before) * 1e6 / (time.monotonic() - started) / len(tenants)
        idle_bytes = sum(map(proportional_bytes, processes)) / len(tenants)

        runs = [(tenants[:compared], depth) for depth in IN_FLIGHT]
        writes = []
        for writing, depth in runs + ([(tenants, 1)] if len(tenants) > compared else []):
            started, cpu_before = time.monotonic(), cpu_s()
            await asyncio.gather(*(each.load.write_for(seconds, depth) for each in writing))
            count, elapsed_s = sum(each.load.writer.written for each in writing), time.monotonic() - started
            writes.append(
                WriteCost(len(writing), depth, count / elapsed_s, (cpu_s() - cpu_before) * 1e6 / count)
            )
            for each in writing:
                each.written += each.load.writer.written
        for each in tenants:
            await each.check()
    checked = sum(each.written for each in tenants)
    return Costs(len(tenants), len(processes), idle_bytes, idle_cpu_us, writes, checked)
