"""Upgrades cells one at a time, and stops at the first that does not stay healthy."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from meganode.cells import names
from meganode.cells.operations import census, drain, health, lock
from meganode.cells.operations.health import Baseline, Health
from meganode.cells.operations.record import Current, Record, Step, Store
from meganode.cells.operations.session import Session, Snapshot, is_parent, is_set
from meganode.cells.operations.workloads import is_observed, of_deployment
from meganode.errors import MeganodeError

# Given a cell's name and the data of its Secret. Raises MeganodeError if it fails.
Run = Callable[[str, Mapping[str, bytes]], Awaitable[None]]
# Says what is wrong in one look at a cell.
_Check = Callable[[Health], list[str]]


@dataclass(frozen=True, kw_only=True)
class Options:
    command: Sequence[str]
    name: str = ""
    cells: Sequence[str] = ()  # in order; by default all, by name
    ignored: Sequence[str] = ()
    restart: bool = False
    drain: bool = False
    drain_timeout_s: float = 600
    health_timeout_s: float = 600
    bake_s: float = 60
    tolerance: float = 0.01


async def upgrade(session: Session, options: Options, run: Run) -> Record:
    """Returns when every cell is done. Raises MeganodeError if it cannot begin, or halts."""
    _order(await session.snapshot(), options)

    async def alone() -> Record:
        store = Store(session)
        record = plan(await store.read(), await session.snapshot(), options)
        await _Upgrade(session, options, run, store, record).run()
        return record

    return await lock.holding(session, alone)


def plan(earlier: Record | None, parent: Snapshot, options: Options) -> Record:
    """The record to go on from. A cell that was begun comes first, whichever upgrade began it. No I/O."""
    record, cells = Record.new(options.command, options.name), _order(parent, options)
    if earlier and earlier.id == record.id and not options.restart:
        uids = {name: profile.uid for name, profile in parent.cells.items()}
        record.done = {name: uid for name, uid in earlier.done.items() if uids.get(name) == uid}
    elif earlier and earlier.done and not (earlier.is_complete or options.restart):
        raise MeganodeError(
            f"a different upgrade, {earlier.name} ({earlier.id}), is unfinished, with "
            f"{', '.join(earlier.done)} done. Run its command again to resume it, or give --restart to "
            "forget it"
        )
    if earlier and (current := earlier.current) and current.cell in parent.cells:
        if current.cell in cells:
            cells.sort(key=lambda name: name != current.cell)
            record.current = current
            if earlier.halted or earlier.id != record.id or options.restart:
                current.step = Step.DRAINING
        elif not (options.restart or current.cell in options.ignored):
            raise MeganodeError(
                f"{current.cell} was left part of the way through an upgrade. Name it with --cell to "
                "finish it, or with --ignore to leave it as it is"
            )
    record.cells = [*record.done, *(name for name in cells if name not in record.done)]
    return record


def _order(parent: Snapshot, options: Options) -> list[str]:
    named = [parent.cell(name).name for name in (*options.cells, *options.ignored)]
    if repeated := next((name for name in named if named.count(name) > 1), None):
        raise MeganodeError(f"{repeated} is named twice")
    if not (cells := [name for name in options.cells or parent.cells if name not in options.ignored]):
        raise MeganodeError("there is no cell to upgrade")
    return cells


class _Upgrade:
    def __init__(self, session: Session, options: Options, run: Run, store: Store, record: Record) -> None:
        self._session, self._options, self._run = session, options, run
        self._store, self._record, self._say = store, record, session.say
        # Each cell as it was when it was last found healthy.
        self._baselines: dict[str, Baseline] = {}
        # Of the current cell's Leases, when it first answered after the command.
        self._since: census.Versions | None = None

    async def run(self) -> None:
        record = self._record
        left = [name for name in record.cells if name not in record.done]
        if record.done:
            self._say(f"Done already, and not done again without --restart: {', '.join(record.done)}")
        if left:
            self._say(f"Upgrade {record.name} ({record.id}) takes the cells in this order: {', '.join(left)}")
        await self._store.write(record)
        for cell in left:
            try:
                await self._upgrade(cell)
            except MeganodeError as error:
                raise await self._halt(cell, error) from None

    async def _upgrade(self, cell: str) -> None:
        session, record = self._session, self._record
        if record.current is None or record.current.step in (Step.DRAINING, Step.UPGRADING):
            current = await self._begin(cell)
            parent = await session.snapshot()
            current.jobs, current.is_touched = health.running_jobs(parent, cell), True
            await self._step(current, Step.UPGRADING, "running the command")
            await self._run(cell, await session.secret_of(cell))
        else:
            current = record.current
        await self._verify(current)
        await self._bake(current)
        await self._restore_marks(current)
        record.done[cell], record.current = (await session.snapshot()).cell(cell).uid, None
        await self._store.write(record)
        self._say(f"{cell}: done")

    async def _begin(self, cell: str) -> Current:
        """Checks every cell, and then cordons or drains this one."""
        session, options, current = self._session, self._options, self._record.current
        self._say(f"{cell}: checking that every cell is healthy")
        parent = await session.snapshot()
        profile, checked = parent.cell(cell), [name for name in parent.cells if name not in options.ignored]
        problems = dict(
            zip(checked, await asyncio.gather(*(self._gate(parent, n) for n in checked)), strict=True)
        )
        # A cell that was begun need not be healthy, since the command may be what repairs it.
        if current and not problems.pop(cell) and options.restart:
            current.before = self._baselines[cell]
        if unhealthy := [f"{name} is unhealthy ({problem})" for name, problem in problems.items() if problem]:
            raise MeganodeError(drain.summary(unhealthy))
        if options.drain:
            await drain.require_room_for_jobs(session, parent, cell)
        marks = is_set(profile, names.CORDONED), is_set(profile, names.DRAINING)
        self._record.current = current = current or Current(
            cell, Step.DRAINING, self._baselines[cell], *marks
        )
        await self._step(current, Step.DRAINING, "draining" if options.drain else "cordoning")
        if options.drain:
            await drain.empty(session, parent, cell, options.drain_timeout_s)
        else:
            await session.mark(cell, cordoned=True, draining=current.was_draining)
        return current

    async def _gate(self, parent: Snapshot, cell: str) -> str:
        before = self._baselines.get(cell)
        try:
            now = await self._look(parent, cell, None)
        except MeganodeError as error:
            return str(error)
        if not (problems := [*now.of_cluster(before), *now.of_deployments(before or Baseline())]):
            self._baselines[cell] = Baseline.of(now.census)
        return drain.summary(problems)

    async def _verify(self, current: Current) -> None:
        session, cell, before = self._session, current.cell, current.before
        await self._step(current, Step.VERIFYING, "waiting for it to be healthy")
        self._since, deadline = None, session.clock.monotonic() + self._options.health_timeout_s

        parent = (await self._wait(current, lambda now: list(now.of_cluster(before)), deadline)).parent
        # An empty cell would pass any bake, so replicas that were drained, or moved in an outage, come back.
        stays_closed = current.was_cordoned or current.was_draining
        moved = [] if stays_closed else health.deployments_moved(parent, cell, before)
        if moved:
            self._say(f"{cell}: uncordoning it, and giving it back its share of the Deployments")
            await self._restore_marks(current)
            await drain.rebalance(session, moved)

        def runs_its_work(now: Health) -> list[str]:
            known = now.parent.deployments
            unseen = [key for key in moved if key in known and not is_observed(known[key])]
            waits = (f"`cells serve` has not yet divided Deployment {key}" for key in unseen)
            return [*self._problems(current, now), *waits]

        parent = (await self._wait(current, runs_its_work, deadline)).parent
        # `cells serve` may have divided them before it heard of the uncordon. A small one may have no share
        # here in any case, so this is tried only once more.
        known = (key for key in moved if key in parent.deployments)
        if absent := [key for key in known if cell not in of_deployment(parent.deployments[key]).shares]:
            await drain.rebalance(session, absent)
            await self._wait(current, runs_its_work, deadline)

    async def _wait(self, current: Current, check: _Check, deadline: float) -> Health:
        said, looks = "", self._session.looks()
        while True:
            await anext(looks)
            now, problem = await self._examine(current, check)
            if now and not problem:
                return now
            if self._session.clock.monotonic() >= deadline:
                raise MeganodeError(
                    f"it is not healthy after {self._options.health_timeout_s:g} s: {problem}"
                )
            if problem != said:
                self._say(f"{current.cell}: waiting: {(said := problem)}")

    async def _bake(self, current: Current) -> None:
        bake_s = self._options.bake_s
        await self._step(current, Step.BAKING, f"baking for {bake_s:g} s")
        async for baked_s in self._session.looks():
            now, problem = await self._examine(current, lambda now: self._problems(current, now))
            if problem or now is None:
                raise MeganodeError(f"it became unhealthy {baked_s:.0f} s into its bake: {problem}")
            if baked_s >= bake_s:
                self._baselines[current.cell] = Baseline.of(now.census)
                return

    async def _examine(self, current: Current, check: _Check) -> tuple[Health | None, str]:
        """Raises for what no waiting can put right."""
        parent = await self._session.snapshot()
        if interrupted := list(health.jobs_interrupted(parent, current.jobs)):
            raise MeganodeError(drain.summary(interrupted))
        try:
            if self._since is None:
                self._since = (await self._look(parent, current.cell, None)).census.versions
            now = await self._look(parent, current.cell, self._since)
        except MeganodeError as error:
            return None, str(error)
        return now, drain.summary(check(now))

    def _problems(self, current: Current, now: Health) -> list[str]:
        before, time = current.before, self._session.clock.time()
        if refused := list(health.deployments_turned_away(now.parent, current.cell, before, time)):
            raise MeganodeError(drain.summary(refused))
        return [*now.of_cluster(before), *now.of_deployments(before), *now.of_gangs(current.jobs)]

    async def _look(self, parent: Snapshot, cell: str, since: census.Versions | None) -> Health:
        counted = await census.take(self._session, cell, is_parent(parent.cell(cell)), since)
        return Health(cell, parent, counted, self._options.tolerance)

    async def _step(self, current: Current, step: Step, words: str) -> None:
        current.step = step
        await self._store.write(self._record)
        self._say(f"{current.cell}: {words}")

    async def _restore_marks(self, current: Current) -> None:
        await self._session.mark(current.cell, cordoned=current.was_cordoned, draining=current.was_draining)

    async def _halt(self, cell: str, error: MeganodeError) -> MeganodeError:
        """If it is the parent that has failed, nothing is written, and the upgrade counts as interrupted."""
        record, current = self._record, self._record.current
        is_touched = current is not None and current.is_touched
        record.halted = f"at {cell}: {error}" if is_touched else f"before {cell}: {error}"
        with suppress(MeganodeError):
            await self._store.write(record)
            if is_touched:
                await drain.cordon(self._session, cell)
            elif current:
                await self._restore_marks(current)
                record.current = None
                await self._store.write(record)
        state = f"{cell} stays cordoned" if is_touched else f"The command was not run for {cell}"
        return MeganodeError(
            f"the upgrade has halted {record.halted}. {state}, and no later cell was touched"
        )
