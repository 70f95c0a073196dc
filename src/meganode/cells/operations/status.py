"""What `cells status` reports. docs/operating/cells.md describes its JSON, which users' scripts rely on."""

import asyncio
from dataclasses import dataclass, field

from meganode.cells import names
from meganode.cells.operations import census, record, workloads
from meganode.cells.operations.session import Session, is_parent, is_set
from meganode.cells.operations.workloads import Workload
from meganode.cells.profiles import Profile
from meganode.errors import MeganodeError
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.scheduler.offers.calls import Reservation


@dataclass
class CellStatus:
    """The state is as `cells serve` last wrote it. What the cell itself did not say is None."""

    name: str
    state: str
    cordoned: bool
    draining: bool
    version: str
    labels: dict[str, str]
    is_parent: bool
    # Those that the parent's workloads have there.
    pods: int
    nodes: int | None = None
    nodes_ready: int | None = None
    reservations: list[Reservation] | None = None
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class UpgradeStatus:
    id: str
    name: str
    state: str  # Running, Interrupted, Halted or Complete
    cells: list[str]
    done: list[str]
    cell: str
    step: str
    problem: str


@dataclass(frozen=True)
class Status:
    # Who holds the Lease of `cells serve`. Empty if it has lapsed, and None if there is no Lease.
    leader: str | None
    cells: list[CellStatus]
    workloads: list[Workload]
    upgrade: UpgradeStatus | None


async def read(session: Session) -> Status:
    parent = await session.snapshot()
    listed = [*map(workloads.of_deployment, parent.deployments.values())]
    listed += map(workloads.of_job, parent.jobs.values())
    cells = await asyncio.gather(*(_cell(session, profile, listed) for profile in parent.cells.values()))
    leader = await _holder(session, f"{names.NAMESPACE}/{names.CONTROLLER}")
    return Status(leader, cells, listed, await _upgrade(session))


async def _cell(session: Session, profile: Profile, listed: list[Workload]) -> CellStatus:
    cell = CellStatus(
        name=profile.name,
        state=profile.state.value,
        cordoned=is_set(profile, names.CORDONED) or is_set(profile, names.DRAINING),
        draining=is_set(profile, names.DRAINING),
        version=profile.version,
        labels=dict(profile.labels),
        is_parent=is_parent(profile),
        pods=sum(workload.shares.get(profile.name, 0) for workload in listed),
        problems=[profile.problem] if profile.problem else [],
    )
    try:
        async with session.connected(cell.name) as connection:
            cell.nodes, ready = await census.count_nodes(session, connection.cluster)
            cell.nodes_ready = len(ready)
            cell.reservations = await session.ask(census.offers_of(connection).reservations())
    except MeganodeError as error:
        cell.problems.append(str(error) if cell.nodes is None else f"its scheduler does not answer: {error}")
    return cell


async def _upgrade(session: Session) -> UpgradeStatus | None:
    if (found := await record.Store(session).read()) is None:
        return None
    if found.is_complete or found.halted:
        state = "Halted" if found.halted else "Complete"
    else:
        state = "Running" if await _holder(session, record.KEY) else "Interrupted"
    cell, step = (found.current.cell, found.current.step.value) if found.current else ("", "")
    return UpgradeStatus(found.id, found.name, state, found.cells, list(found.done), cell, step, found.halted)


async def _holder(session: Session, lease: str) -> str | None:
    if (stored := await session.ask(session.parent.get(kinds.LEASES, lease))) is None:
        return None
    is_held = census.is_held(stored.value, session.clock.time())
    return pb.Lease.FromString(stored.value).spec.holderIdentity if is_held else ""
