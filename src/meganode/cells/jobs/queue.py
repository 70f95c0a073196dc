"""Gives room to the Jobs that wait, one at a time and in order, so that no two hold half of it each."""

import asyncio
import contextlib
import math
import secrets
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from meganode.cells import names
from meganode.cells.cache import Cache
from meganode.cells.jobs import choice, eligibility, lifecycle, order, placement, spec
from meganode.cells.jobs.attempt import Attempt, Cost, Ending, Gang, Share, State, part_of
from meganode.cells.jobs.context import Context
from meganode.cells.jobs.runner import Runner
from meganode.cells.jobs.status import Wait
from meganode.kube.registry import pod as pod_registry
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.selector_syntax import SelectorError
from meganode.scheduler.offers.calls import PODS_MAX, Offer, Template

_INTERVAL_S = 2
_PAUSE_S = 0.1
# A Job that is to be restarted keeps its place in the queue, unless its pause lasts longer than this.
_PLACE_KEPT_S = 10
# Each claim costs a look at every Job that runs. A Job further back gets its own as it moves up.
_CLAIMS_MAX = 32
# The labels that differ between Jobs whose pods are otherwise alike.
_OWN_LABELS = ("job-name", "controller-uid")


@dataclass
class _Pass:
    """What one pass over the queue has learnt so far."""

    clash: placement.Clash
    tenants: list[order.Tenant] = field(default_factory=list)
    load: Counter[str] = field(default_factory=Counter)
    """The tenants' pods in each cell."""
    claims: list[order.Claim] = field(default_factory=list)
    offers: dict[object, dict[str, Offer]] = field(default_factory=dict)

    def add(self, tenant: order.Tenant) -> None:
        self.tenants.append(tenant)
        self.load.update({share.cell: share.count for share in tenant.shares})
        for claim in self.claims:
            claim.spare -= claim.cost(tenant.requests, tenant.shares)


class Queue:
    def __init__(
        self, context: Context, runners: Mapping[str, Runner], classes: Cache[pb.PriorityClass]
    ) -> None:
        self._context, self._parent, self._runners, self._classes = context, context.parent, runners, classes

    async def run(self) -> None:
        clock, changed = self._parent.clock, self._context.queue_changed
        await self._parent.inventory.wait_for_probes()
        while True:
            changed.clear()
            waiting = sorted(filter(_is_waiting, self._runners.values()), key=self._rank)
            if waiting:
                await self._pass(waiting)
                await clock.sleep(_PAUSE_S)
            # A cell does not say when room comes free.
            with contextlib.suppress(TimeoutError):
                async with clock.timeout(_INTERVAL_S) if waiting else contextlib.nullcontext():
                    await changed.wait()

    async def _pass(self, waiting: list[Runner]) -> None:
        state = _Pass(eligibility.clash_of(self._parent))
        for runner in self._runners.values():
            if runner.attempt.shares and not runner.has_finished:
                state.add(self._tenant(runner))
        # The room of a part is reserved already, so it waits for nobody.
        for runner in sorted(waiting, key=lambda one: not part_of(one.job)):
            await asyncio.sleep(0)  # A long queue must not hold up the rest of the process.
            if not _is_waiting(runner):
                continue
            if part := part_of(runner.job):
                await self._place_part(runner, part, state)
            elif (wait := await self._place(runner, state, runner is waiting[-1])) and _is_waiting(runner):
                runner.waits(wait)

    async def _place(self, runner: Runner, state: _Pass, is_last: bool) -> Wait | None:
        job, attempt, now = runner.job, runner.attempt, self._parent.clock.time()
        pause_s = math.inf if attempt.state is State.STOPPING else lifecycle.due(attempt) - now
        if _PLACE_KEPT_S < pause_s < math.inf:
            return None
        try:
            objections = eligibility.objections(self._parent, job)
        except SelectorError as error:
            return Wait(
                "InvalidSelector", f"the annotation {names.CELL_SELECTOR} is no label selector: {error}"
            )
        offers = await self._offers(job, [cell for cell, why in objections.items() if not why], state)
        # Of cells with equal room, the one with the fewest pods of Jobs is preferred.
        room = {cell: offers[cell].count for cell in sorted(offers, key=state.load.__getitem__)}

        wait = None
        if pause_s <= 0:
            shares, wait = choice.choose(job, attempt, room, state.claims, state.clash)
            if shares and not (wait := await self._take(runner, job, attempt, self._marked(shares), state)):
                return None
            wait = wait or choice.shortfall(job, room, offers, objections, state.clash)
        if (
            not is_last
            and len(state.claims) < _CLAIMS_MAX
            and (claim := await self._claim(runner, room, state))
        ):
            state.claims.append(claim)
        return wait

    async def _offers(self, job: pb.Job, cells: list[str], state: _Pass) -> dict[str, Offer]:
        template, limit = job.spec.template, min(PODS_MAX, spec.pods_at_once(job))
        labels = sorted(
            pair for pair in template.metadata.labels.items() if not pair[0].endswith(_OWN_LABELS)
        )
        shape = (
            job.metadata.namespace,
            template.spec.SerializeToString(deterministic=True),
            limit,
            *labels,
            *cells,
        )
        if shape not in state.offers:
            state.offers[shape] = await self._context.reservations.offers(cells, _template(job), limit)
        return state.offers[shape]

    async def _take(
        self, runner: Runner, job: pb.Job, attempt: Attempt, shares: tuple[Share, ...], state: _Pass
    ) -> Wait | None:
        reservations, is_gang = self._context.reservations, spec.is_gang(job)
        # Two leaders may try the same attempt, and the loser must not release the winner's room.
        id = f"{job.metadata.uid}-{attempt.number + 1}-{secrets.token_hex(4)}"
        state.offers.clear()
        if is_gang and (problem := await reservations.reserve(id, _template(job), shares)):
            return Wait("ReservationRefused", problem)
        placed = lifecycle.placed(attempt, id, shares, is_gang, self._parent.clock.time())
        if not await runner.replace_attempt(job, attempt, placed):
            if is_gang:
                reservations.release_soon(id, [share.cell for share in shares])
            self._context.queue_changed.set()
            return Wait("Placing", "the placement could not be written, and is made again")
        state.add(self._tenant(runner))
        return None

    async def _claim(self, runner: Runner, room: dict[str, int], state: _Pass) -> order.Claim | None:
        job = runner.job
        # A cell is of no use if even a pod that asks for nothing fits on none of its nodes.
        weightless = pb.Job(metadata=job.metadata, spec=job.spec)
        weightless.spec.parallelism = 1
        for holder in (
            weightless.spec.template.spec,
            *pod_registry.all_containers(weightless.spec.template.spec),
        ):
            holder.ClearField("resources")
        full = await self._offers(
            weightless, [cell for cell in room if not room[cell] and state.load[cell]], state
        )
        useful = {
            cell: count + 1
            for cell, count in room.items()
            if count or (cell in full and _may_free(full[cell]))
        }
        cells = placement.choose(sum(useful.values()), useful, state.clash)
        size = job.spec.completions if spec.is_gang(job) else 1
        usable = {cell: room[cell] for cell in cells}
        return order.claim_of(
            self._rank(runner), runner.attempt.since, size, spec.requests(job), usable, state.tenants
        )

    async def _place_part(self, runner: Runner, part: Gang, state: _Pass) -> None:
        """Finds out where the reservation that came from above lies."""
        job, attempt, reservations = runner.job, runner.attempt, self._context.reservations
        cells = sorted(name for name, cell in self._parent.inventory.cells.items() if cell.schedulable)
        found = await reservations.look_up(part.id, cells)
        room = {cell: one.count for cell, one in found.items() if not isinstance(one, str) and one.stands}
        shares = self._marked(placement.divide(job.spec.completions, list(room), room, part.first))
        now, ending = self._parent.clock.time(), None
        if sum(room.values()) < job.spec.completions:
            message = f"room is held for {sum(room.values()):,} of {job.spec.completions:,} pods"
            ending = Ending("ReservationLost", message, Cost.PAUSE)
        elif clashing := choice.clashing(list(room), state.clash):
            ending = Ending("AddressesOverlap", clashing, Cost.PAUSE)
        after = (
            lifecycle.ended(job, attempt, ending, now)
            if ending
            else lifecycle.placed(attempt, part.id, shares, True, now)
        )
        await runner.replace_attempt(job, attempt, after)

    def _marked(self, shares: tuple[Share, ...]) -> tuple[Share, ...]:
        parents = {name for name, cell in self._parent.inventory.cells.items() if cell.is_parent}
        return tuple(replace(share, is_parent=share.cell in parents) for share in shares)

    def _tenant(self, runner: Runner) -> order.Tenant:
        return order.Tenant(
            self._rank(runner), runner.attempt.since, spec.requests(runner.job), runner.attempt.shares
        )

    def _rank(self, runner: Runner) -> order.Rank:
        classes, name = self._classes.objects, runner.job.spec.template.spec.priorityClassName
        defaults = (one.value for one in classes.values() if one.globalDefault and not name)
        priority = classes[name].value if name in classes else min(defaults, default=0)
        return order.Rank(-priority, runner.job.metadata.creationTimestamp.seconds, runner.key)


def _is_waiting(runner: Runner) -> bool:
    attempt, job = runner.attempt, runner.job
    is_between = attempt.state in (State.WAITING, State.STOPPING) and not attempt.is_final
    return is_between and not (runner.has_finished or job.spec.suspend or spec.unsupported(job))


def _may_free(offer: Offer) -> bool:
    return bool(offer.count) or "Too many pods" in offer.message


def _template(job: pb.Job) -> Template:
    return Template.of(job.metadata.namespace, job.spec.template)
