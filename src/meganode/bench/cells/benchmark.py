"""Direct cells under a real parent: they grow tenfold, run one gang, and lose a cell."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple

from meganode.bench.cells import audit
from meganode.bench.cells.shape import Shape, gang
from meganode.bench.harness import Say, in_background, wait_until
from meganode.bench.usage import resident_bytes
from meganode.cells.jobs.attempt import Attempt, attempt_of
from meganode.cells.jobs.status import RESERVED
from meganode.cells.operations.session import Session, open_session
from meganode.cells.profiles import Profile, State
from meganode.cells.settings import Settings as ParentSettings
from meganode.etcd.client import EtcdClient, prefix_end
from meganode.etcd.etcd_pb2 import RangeRequest
from meganode.kube.controller.informer import ObjectInformer
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.sandbox.api import Cluster
from meganode.sandbox.cells.parent import CELLS
from meganode.sandbox.cells.sandbox import CellsSandbox
from meganode.sandbox.cells.shared_store import PARENT
from meganode.sandbox.components.control_plane import STORE
from meganode.sandbox.components.tenant import Client
from meganode.sandbox.report.machine import Machine
from meganode.sandbox.report.units import labelled, seconds, size

RESERVED_TARGET_S = 5
_TIMEOUT_S = 600
_NODES = b"/registry/minions/"


@dataclass(frozen=True)
class Memory:
    """Resident, of the parent's programs."""

    nodes: int
    serve_bytes: int
    # Its kube-apiserver, controller manager and proxy, and its tenant's data in the store.
    control_plane_bytes: int


@dataclass(frozen=True)
class Failover:
    """Times are from when the cell was told to fail."""

    cell: str
    failure: str  # freeze or stop
    pods_lost: int
    grace_period_s: float
    lost_s: float
    reserved_s: float
    running_s: float
    shares: dict[str, int]


@dataclass(frozen=True)
class Result:
    """docs/benchmarks/cells.md has each field."""

    nodes: int
    cells: int
    gang_pods: int
    shares: dict[str, int]
    reserved_s: float
    reserved_target_s: float
    running_s: float
    memory_at_a_tenth: Memory
    memory_at_all: Memory
    memory_with_gang: Memory
    failover: Failover
    faults: list[str]
    machine: Machine
    directory: str


class _Start(NamedTuple):
    attempt: Attempt
    reserved_at: float
    running_at: float

    @property
    def shares(self) -> dict[str, int]:
        return {share.cell: share.count for share in self.attempt.shares}


class _Timeline(ObjectInformer):
    """When a watch of the parent first showed each attempt of a Job as reserved, and as running."""

    def __init__(self, key: str) -> None:
        super().__init__(self._note)
        self._key = key
        self.reserved: dict[int, tuple[Attempt, float]] = {}
        self.running: dict[int, float] = {}

    def _note(self, key: str, value: bytes | None) -> None:
        job = pb.Job.FromString(value or b"")
        if key != self._key or not (attempt := attempt_of(job)) or not attempt.is_live:
            return
        # The record is written before the status, which until then speaks of the attempt before.
        said = (one.message for one in job.status.conditions if (one.type, one.status) == (RESERVED, "True"))
        if next(said, "").startswith(f"attempt {attempt.number}:"):
            self.reserved.setdefault(attempt.number, (attempt, time.monotonic()))
            if job.status.ready == job.spec.completions:
                self.running.setdefault(attempt.number, time.monotonic())


class Benchmark:
    def __init__(
        self, sandbox: CellsSandbox, shape: Shape, grace_period_s: float, failure: str, say: Say
    ) -> None:
        self._sandbox, self._shape, self._grace_period_s, self._say = sandbox, shape, grace_period_s, say
        self._failure = failure
        self._faults: list[str] = []

    def run(self) -> Result:
        self._sandbox.start()
        cluster = Cluster(self._sandbox.directory, _sandbox=self._sandbox)
        at_a_tenth = asyncio.run(self._warm_up("first"))
        self._say(f"Growing the cells to {self._shape.nodes:,} nodes")
        for cell in cluster.cells.values():
            for pool, count in self._shape.pool_sizes.items():
                cell.scale(count, pool, timeout=_TIMEOUT_S)
        at_all = asyncio.run(self._warm_up("second"))
        if at_all.nodes != self._shape.nodes:
            self._faults.append(f"the cells hold {at_all.nodes:,} of {self._shape.nodes:,} nodes")
        return asyncio.run(self._measure(cluster, at_a_tenth, at_all))

    async def _warm_up(self, name: str) -> Memory:
        """An idle parent would prove little, so it has first asked every cell for offers, and run a gang."""
        timeline = _Timeline(key := f"default/{name}")
        async with self._session() as session, in_background(session.parent.watch(kinds.JOBS, timeline)):
            await self._create(name, 2)
            await self._started(session, timeline, 2, list(self._sandbox.cells))
            memory = await self._memory()
            await session.parent.delete(kinds.JOBS, key)
            async for waited_s in session.looks():
                if not await self._count(b"/registry/pods/") or waited_s > _TIMEOUT_S:
                    break
        return memory

    async def _measure(self, cluster: Cluster, at_a_tenth: Memory, at_all: Memory) -> Result:
        shape, cells, timeline = self._shape, list(self._sandbox.cells), _Timeline("default/gang")
        async with self._session() as session, in_background(session.parent.watch(kinds.JOBS, timeline)):
            await timeline.wait_for_sync()
            self._say(f"Creating a gang of {shape.pods:,} pods")
            created_at = time.monotonic()
            await self._create("gang", shape.pods)
            first = await self._started(session, timeline, shape.pods, cells)
            with_gang = await self._memory()
            if len(first.shares) != shape.span:
                self._faults.append(f"the gang has {len(first.shares)} cells, where {shape.span} are fewest")

            lost = first.attempt.shares[0]
            self._say(f"Failing {lost.cell}: {self._failure}")
            cells.remove(lost.cell)
            victim, failed_at = cluster.cells[lost.cell], time.monotonic()
            fail = asyncio.to_thread(victim.freeze if self._failure == "freeze" else victim.stop)
            lost_at, _ = await asyncio.gather(self._lost_at(session, lost.cell), fail)
            second = await self._started(session, timeline, shape.pods, cells, first.attempt.number)
        after_failure = (round(at - failed_at, 2) for at in (lost_at, second.reserved_at, second.running_at))
        lost_s, reserved_s, running_s = after_failure
        return Result(
            nodes=shape.nodes,
            cells=shape.cells,
            gang_pods=shape.pods,
            shares=first.shares,
            reserved_s=round(first.reserved_at - created_at, 3),
            reserved_target_s=RESERVED_TARGET_S,
            running_s=round(first.running_at - created_at, 2),
            memory_at_a_tenth=at_a_tenth,
            memory_at_all=at_all,
            memory_with_gang=with_gang,
            failover=Failover(
                lost.cell,
                self._failure,
                lost.count,
                self._grace_period_s,
                lost_s,
                reserved_s,
                running_s,
                second.shares,
            ),
            faults=self._faults,
            machine=self._sandbox.finish().machine,
            directory=str(self._sandbox.directory),
        )

    async def _started(
        self, session: Session, timeline: _Timeline, pods: int, cells: list[str], after: int = 0
    ) -> _Start:
        """Waits for an attempt later than `after` to run, and checks it in the cells at each stage."""
        await self._wait("room to be reserved", lambda: max(timeline.reserved, default=0) > after)
        self._faults += await audit.reservations(session, timeline.reserved[after + 1][0], pods)
        await self._wait("the gang to run", lambda: max(timeline.running, default=0) > after)
        attempt, reserved_at = timeline.reserved[number := max(timeline.running)]
        if number != after + 1:
            self._faults.append(f"attempt {number - 1} ended: {attempt.ending and attempt.ending.message}")
        self._faults += await audit.pods(session, attempt, pods, cells)
        return _Start(attempt, reserved_at, timeline.running[number])

    async def _lost_at(self, session: Session, cell: str) -> float:
        times: list[float] = []

        def note(_: str, value: bytes | None) -> None:
            if value and (profile := Profile.decode(value)).name == cell and profile.state is State.LOST:
                times.append(time.monotonic())

        async with in_background(session.parent.watch(kinds.CLUSTER_PROFILES, ObjectInformer(note))):
            await self._wait(f"{cell} to be lost", lambda: times)
        return times[0]

    async def _create(self, name: str, pods: int) -> None:
        path = f"/apis/batch/v1/namespaces/default/jobs/{name}"
        await asyncio.to_thread(self._sandbox.plane.apply, path, gang(name, pods))

    async def _memory(self) -> Memory:
        children = self._sandbox.plane.processes.children
        resident = {name: resident_bytes(child.pid) for name, child in children.items() if child.running}
        resident[STORE] = self._sandbox.store.usage()[PARENT].size_bytes
        return Memory(await self._count(_NODES), resident.pop(CELLS), sum(resident.values()))

    async def _count(self, prefix: bytes) -> int:
        """The keys in the cells' tenants."""
        count, request = 0, RangeRequest(key=prefix, range_end=prefix_end(prefix), count_only=True)
        for cell in self._sandbox.cells.values():
            async with EtcdClient(cell.tenant.url, cell.tenant.credentials(Client.DIRECT).tls()) as store:
                count += (await store.range(request)).count
        return count

    async def _wait(self, what: str, condition: Callable[[], object]) -> None:
        timeout_s = _TIMEOUT_S + self._grace_period_s
        await wait_until(self._sandbox.plane.processes, what, condition, 0.02, timeout_s)

    def _session(self) -> AbstractAsyncContextManager[Session]:
        settings = ParentSettings(allow_direct_cells=True)
        return open_session(self._sandbox.kubeconfig, settings, self._say, _TIMEOUT_S)


def describe(result: Result) -> str:
    def memory(one: Memory) -> str:
        return f"{size(one.serve_bytes)} for `cells serve`, {size(one.control_plane_bytes)} for the rest"

    def shares(by_cell: dict[str, int]) -> str:
        return ", ".join(f"{count:,} in {cell}" for cell, count in by_cell.items())

    failover, is_met = result.failover, result.reserved_s <= result.reserved_target_s
    rows = {
        "Machine": str(result.machine),
        "Cells": f"{result.cells} direct, with {result.nodes:,} nodes in all",
        "Gang": f"{result.gang_pods:,} pods: {shares(result.shares)}",
        "  reserved": f"{result.reserved_s:.2f} s, {'within' if is_met else 'over'} the target of "
        f"{result.reserved_target_s:g} s",
        "  running": seconds(result.running_s),
        "Parent's memory": "",
        **{f"  {one.nodes:,} nodes": memory(one) for one in (result.memory_at_a_tenth, result.memory_at_all)},
        "  with the gang": memory(result.memory_with_gang),
        "Failover": f"{failover.failure} of {failover.cell}, which had {failover.pods_lost:,} of the pods",
        "  lost": f"{seconds(failover.lost_s)}, with a grace period of {failover.grace_period_s:g} s",
        "  reserved again": f"{seconds(failover.reserved_s)}: {shares(failover.shares)}",
        "  running again": seconds(failover.running_s),
        "Checks": "; ".join(result.faults) or "the cells' reservations and pods are as the parent said",
    }
    return labelled(rows)
