"""A quiet tenant's latency, before another floods and while it does."""

import asyncio
import math
import sys
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import TypeVar

from meganode.bench.store.load import VALUE_BYTES
from meganode.bench.tenants import floods
from meganode.bench.tenants.servers import store_with
from meganode.errors import MeganodeError
from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.client import EtcdClient

T = TypeVar("T")

WRITES_PER_S = 200
P99_GROWTH_MAX = 3
P99_ALWAYS_MET_MS = 10

_PREFIX = b"/registry/configmaps/"


@dataclass(frozen=True)
class Latency:
    write_p50_ms: float
    write_p99_ms: float
    write_max_ms: float
    read_p99_ms: float


@dataclass(frozen=True)
class Isolation:
    flood: str
    flood_per_s: float
    flood_unit: str
    store_cores: float
    before: Latency
    during: Latency
    meets_target: bool


class _Quiet:
    """Creates a key and reads it back, on a schedule. No write waits for another, so none misses a stall."""

    def __init__(self, client: EtcdClient) -> None:
        self._client = client
        self._written = 0

    async def measure(self, seconds: float) -> Latency:
        writes: list[float] = []
        reads: list[float] = []
        started, tasks = time.monotonic(), []
        for number in range(math.ceil(seconds * WRITES_PER_S)):
            await asyncio.sleep(max(started + number / WRITES_PER_S - time.monotonic(), 0))
            tasks.append(asyncio.create_task(self._write_and_read(writes, reads)))
        await asyncio.gather(*tasks)
        return Latency(_ms(writes, 0.5), _ms(writes, 0.99), _ms(writes, 1), _ms(reads, 0.99))

    async def check(self) -> None:
        reply = await self._client.range(pb.RangeRequest(key=b"\0", range_end=b"\0", count_only=True))
        if not reply.count == self._written == reply.header.revision - 1:
            raise MeganodeError(f"the quiet tenant wrote {self._written} keys, but has {reply.count}")

    async def _write_and_read(self, writes: list[float], reads: list[float]) -> None:
        self._written += 1
        key = b"%s%08d" % (_PREFIX, self._written)
        value = key.ljust(VALUE_BYTES)
        create = pb.TxnRequest(
            compare=[pb.Compare(key=key, target=pb.Compare.MOD, mod_revision=0)],
            success=[pb.RequestOp(request_put=pb.PutRequest(key=key, value=value))],
        )
        written = await _timed(self._client.txn(create), writes)
        found = await _timed(self._client.get(key), reads)
        if found is None or (found.value, found.mod_revision) != (value, written.header.revision):
            raise MeganodeError("the quiet tenant did not read what it had written")


async def _timed(call: Awaitable[T], seconds: list[float]) -> T:
    started = time.monotonic()
    result = await call
    seconds.append(time.monotonic() - started)
    return result


def _ms(seconds: list[float], quantile: float) -> float:
    return sorted(seconds)[math.ceil(quantile * len(seconds)) - 1] * 1e3


def meets_target(before: Latency, during: Latency) -> bool:
    pairs = (before.write_p99_ms, during.write_p99_ms), (before.read_p99_ms, during.read_p99_ms)
    return all(now <= P99_GROWTH_MAX * then or now < P99_ALWAYS_MET_MS for then, now in pairs)


async def measure_isolation(kind: str, keys: int, seconds: float, directory: Path) -> Isolation:
    limits = {"quiet": {}, "flooding": {"quota": floods.KINDS[kind].quota}}
    async with (
        store_with(limits, directory) as (quiet_tenant, flooding),
        quiet_tenant.server.client() as client,
    ):
        server, quiet = quiet_tenant.server, _Quiet(client)
        await client.revision()
        before = await quiet.measure(seconds / 2)
        command = (sys.executable, "-P", "-m", floods.__name__, kind, str(keys), server.url, *flooding.files)
        flood = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        assert flood.stdin and flood.stdout
        try:
            await flood.stdout.readline()
            started, cpu_before = time.monotonic(), server.cpu_seconds()
            during = await quiet.measure(seconds)
            cores = (server.cpu_seconds() - cpu_before) / (time.monotonic() - started)
        finally:
            flood.stdin.close()
            printed, complaint = await flood.communicate()
        if flood.returncode:
            last_line = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            raise MeganodeError(f"the flood of {kind} failed: {last_line}")
        await quiet.check()
    unit = floods.KINDS[kind].unit
    return Isolation(kind, float(printed), unit, cores, before, during, meets_target(before, during))
