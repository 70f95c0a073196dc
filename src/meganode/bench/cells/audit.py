"""Checks what the parent says of a gang against the cells' own schedulers and stores."""

import asyncio

from meganode.cells.jobs.attempt import Attempt
from meganode.cells.jobs.pods import INDEX
from meganode.cells.operations.census import offers_of
from meganode.cells.operations.session import Session
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.scheduler.offers.calls import RESERVATION_ANNOTATION, State


async def reservations(session: Session, attempt: Attempt, size: int) -> list[str]:
    """A small gang may have been bound already, and its reservations released."""

    async def check(cell: str, count: int) -> str:
        async with session.connected(cell) as connection:
            found = await session.ask(offers_of(connection).renew(attempt.id, 0))
        if found.state is State.ENDED or (found.stands and found.count == count):
            return ""
        return f"{cell} should hold room for {count:,} pods, and has {found.count:,} ({found.state})"

    faults = await asyncio.gather(*(check(share.cell, share.count) for share in attempt.shares))
    if (placed := sum(share.count for share in attempt.shares)) != size:
        faults.append(f"room was reserved for {placed:,} of {size:,} pods")
    return list(filter(None, faults))


async def pods(session: Session, attempt: Attempt, size: int, cells: list[str]) -> list[str]:
    """Each index must run once, in this attempt, on a GPU node of its own, and nothing else may run."""
    indexes: list[int] = []
    nodes: set[str] = set()
    strays = 0

    async def read(cell: str) -> None:
        nonlocal strays
        async with session.connected(cell) as connection:
            async for *_, value in session.each(connection.cluster, kinds.PODS):
                pod = pb.Pod.FromString(value)
                if pod.status.phase != "Running" or pod.metadata.HasField("deletionTimestamp"):
                    continue
                if pod.metadata.annotations.get(RESERVATION_ANNOTATION) != attempt.id:
                    strays += 1
                    continue
                indexes.append(int(pod.metadata.annotations[INDEX]))
                if pod.spec.nodeName.startswith(f"{cell}-gpu-"):
                    nodes.add(pod.spec.nodeName)

    await asyncio.gather(*map(read, cells))
    faults = {
        f"{len(indexes):,} pods run, with {len(set(indexes)):,} of {size:,} indexes": sorted(indexes)
        != list(range(size)),
        f"{len(indexes):,} pods run on {len(nodes):,} GPU nodes": len(nodes) != len(indexes),
        f"{strays:,} pods of another attempt still run": strays > 0,
    }
    return [f"attempt {attempt.number}: {fault}" for fault, holds in faults.items() if holds]
