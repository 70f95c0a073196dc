"""Empties a cell. `cells serve` moves the work; this asks it to, and waits for the result."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from meganode.cells import names
from meganode.cells.deployments.state import state_of
from meganode.cells.jobs.attempt import State, attempt_of
from meganode.cells.operations import census
from meganode.cells.operations.session import POLL_INTERVAL_S, Session, Snapshot, is_set
from meganode.cells.operations.workloads import is_observed, name_of, of_job, why_unplaced
from meganode.cells.profiles import State as CellState
from meganode.errors import MeganodeError
from meganode.kube.client.cluster import ClusterError, Outcome
from meganode.kube.types import kinds, selectors
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.selector_syntax import SelectorError, parse_labels
from meganode.scheduler.offers.calls import Template

_PROBLEMS_SHOWN = 5


class Waiting(NamedTuple):
    text: str
    lacks_room: bool = False


class Progress:
    """Remembers what has been seen in the cell, because work that has left it may not run yet. No I/O."""

    def __init__(self, cell: str) -> None:
        self._cell = cell
        self._available: dict[str, int] = {}  # of each Deployment, when it was first seen here
        self._jobs: set[str] = set()

    @property
    def workloads(self) -> list[str]:
        return [*(f"Deployment {key}" for key in self._available), *(f"Job {key}" for key in self._jobs)]

    def left(self, parent: Snapshot) -> list[Waiting]:
        return [*self._deployments(parent), *self._unsettled_jobs(parent)]

    def _deployments(self, parent: Snapshot) -> Iterator[Waiting]:
        for key, deployment in parent.deployments.items():
            name, available = name_of(deployment), deployment.status.availableReplicas
            if share := state_of(deployment).shares.get(self._cell):
                self._available.setdefault(key, available)
                held = f"a share of {share.wanted:,}" if share.wanted else "pods that are ending"
                text = f"{name} still has {held} in {self._cell}"
            elif available < (expected := min(self._available.get(key, 0), deployment.spec.replicas)):
                text = f"{name} has {available:,} of {expected:,} replicas available"
            else:
                continue
            why = why_unplaced(deployment) if is_observed(deployment) else ""
            yield Waiting(f"{name}: {why.rstrip('.')}" if why else text, bool(why))

    def _unsettled_jobs(self, parent: Snapshot) -> Iterator[Waiting]:
        for key, job in parent.jobs.items():
            name, attempt, workload = name_of(job), attempt_of(job), of_job(job)
            if attempt is None:
                continue
            # An earlier drain may have been interrupted after it stopped the Job.
            ending = attempt.ending
            was_drained = ending and ending.reason == "CellDrained" and self._cell in ending.message.split()
            if self._cell in workload.shares:
                self._jobs.add(key)
                yield Waiting(f"{name} still has pods in {self._cell}")
            elif (key in self._jobs or was_drained) and not (job.spec.suspend or attempt.has_finished):
                if attempt.state is State.WAITING and workload.problem:
                    yield Waiting(f"{name}: {workload.problem.rstrip('.')}", lacks_room=True)
                elif attempt.state is not State.RUNNING:
                    yield Waiting(f"{name} does not run again yet")


def summary(problems: Sequence[str]) -> str:
    more = len(problems) - _PROBLEMS_SHOWN
    return "; ".join([*problems[:_PROBLEMS_SHOWN], *[f"and {more:,} more"] * (more > 0)])


async def cordon(session: Session, cell: str) -> None:
    profile = (await session.snapshot()).cell(cell)
    await session.mark(cell, cordoned=True, draining=is_set(profile, names.DRAINING))


async def uncordon(session: Session, cell: str, *, rebalances: bool = False) -> None:
    parent = await session.snapshot()
    parent.cell(cell)
    await session.mark(cell, cordoned=False, draining=False)
    if rebalances:
        await rebalance(session, parent.deployments)


async def rebalance(session: Session, deployments: Iterable[str]) -> None:
    """Has these Deployments divided anew, after an uncordon."""
    # `cells serve` hears of cells and of Deployments by separate watches, and must hear of the cell first.
    await session.clock.sleep(2 * POLL_INTERVAL_S)
    token = f"{session.clock.time():.3f}"

    def change(_: str, value: bytes) -> bytes:
        deployment = pb.Deployment.FromString(value)
        deployment.metadata.annotations[names.REBALANCE] = token
        return deployment.SerializeToString()

    for key in deployments:
        try:
            await session.ask(session.parent.patch(kinds.DEPLOYMENTS, key, change))
        except ClusterError as error:
            if error.outcome is not Outcome.NOT_FOUND:
                raise MeganodeError(f"cannot rebalance Deployment {key}: {error}") from None


async def require_room_for_jobs(session: Session, parent: Snapshot, cell: str) -> None:
    """A Deployment's replicas stay until others run, but a Job is stopped first, and so is asked about."""
    needed: Counter[tuple[Template, str]] = Counter()
    jobs: dict[tuple[Template, str], list[str]] = {}
    for job in parent.jobs.values():
        attempt = attempt_of(job)
        if attempt and attempt.is_live and (count := of_job(job).shares.get(cell)):
            # Jobs whose pods differ only in their labels compete for the same room.
            template = Template.of(job.metadata.namespace, pb.PodTemplateSpec(spec=job.spec.template.spec))
            shape = template, job.metadata.annotations.get(names.CELL_SELECTOR, "")
            needed[shape] += count if attempt.is_gang else 1
            jobs.setdefault(shape, []).append(name_of(job))
    for (template, selector), count in needed.items():
        others = _open_cells(parent, cell, selector)
        offers = await asyncio.gather(*(_offer(session, other, template, count) for other in others))
        if (room := sum(offered for offered, _ in offers)) < count:
            causes = [f"{other}: {why.rstrip('.')}" for other, (_, why) in zip(others, offers, strict=True)]
            raise MeganodeError(
                f"the other cells have no room for {summary(jobs[template, selector])}: {room:,} of the "
                f"{count:,} pods in {cell} would fit ({summary(causes) or 'no other cell can take them'})"
            )


async def drain(session: Session, cell: str, timeout_s: float, *, force: bool = False) -> None:
    parent = await session.snapshot()
    if not (is_set(parent.cell(cell), names.DRAINING) or force):
        try:
            await require_room_for_jobs(session, parent, cell)
        except MeganodeError as error:
            raise MeganodeError(f"{error}. Nothing was changed; --force stops the Jobs even so") from None
    try:
        await empty(session, parent, cell, timeout_s)
    except NotDrainedError as error:
        raise MeganodeError(f"{error}. `meganode cells uncordon {cell}` calls the drain off") from None


class NotDrainedError(MeganodeError):
    pass


async def empty(session: Session, parent: Snapshot, cell: str, timeout_s: float) -> None:
    """Marks the cell, and returns once the work that `parent` shows there runs elsewhere."""
    progress, said = Progress(cell), ""
    progress.left(parent)
    await session.mark(cell, cordoned=True, draining=True)
    # A placement that was decided before the mark may not have been written yet.
    await session.clock.sleep(POLL_INTERVAL_S)
    async for waited_s in session.looks():
        parent = await session.snapshot()
        if not is_set(parent.cell(cell), names.DRAINING):
            raise MeganodeError(f"someone else has called off the drain of {cell}")
        left = progress.left(parent) or await _pods_left(session, parent, cell, progress.workloads)
        if not left:
            return
        text = summary([one.text for one in sorted(left, key=lambda one: not one.lacks_room)])
        if waited_s >= timeout_s:
            cause = ", because the other cells have no room" * any(one.lacks_room for one in left)
            raise NotDrainedError(f"{cell} is not drained after {timeout_s:g} s{cause}: {text}")
        if text != said:
            session.say(f"{cell}: waiting: {(said := text)}")


async def _pods_left(session: Session, parent: Snapshot, cell: str, workloads: list[str]) -> list[Waiting]:
    """No status counts a pod that is being deleted, though it may use its whole grace period."""
    if not workloads or parent.cell(cell).state is CellState.LOST:
        return []
    try:
        async with session.connected(cell) as connection:
            pods = (await census.count_pods(session, connection.cluster)).unfinished
    except MeganodeError as error:
        return [Waiting(f"cannot see whether its pods have gone: {error}")]
    return [Waiting(f"{pods[name]:,} pods of {name} are terminating") for name in workloads if pods[name]]


def _open_cells(parent: Snapshot, but: str, selector: str) -> list[str]:
    with contextlib.suppress(SelectorError):
        wanted = parse_labels(selector)
        return [
            name
            for name, one in parent.cells.items()
            if name != but and one.state is CellState.READY and selectors.matches(wanted, one.labels)
            if not (is_set(one, names.CORDONED) or is_set(one, names.DRAINING))
        ]
    return []


async def _offer(session: Session, cell: str, template: Template, limit: int) -> tuple[int, str]:
    try:
        async with session.connected(cell) as connection:
            offer = await session.ask(census.offers_of(connection).offer(template, limit))
            return offer.count, offer.message
    except MeganodeError as error:
        return 0, str(error)
