"""`Offers` as a parent answers them for a parent above it, by adding up its cells.

A reservation is divided among the cells under its own ID. The cells are thus the only record of it, and
what is kept here only saves asking those that have no part.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from meganode.cells.jobs import eligibility, placement
from meganode.cells.parent import Parent
from meganode.cells.profiles import State as CellState
from meganode.rpc.status import Code, RpcError
from meganode.scheduler.offers.calls import (
    RESERVATIONS_MAX,
    Offer,
    Offers,
    Reservation,
    State,
    Template,
    check,
    shortened,
)
from meganode.scheduler.offers.ledger import Ended

# Both are shorter than the patience of the parent above, so that one frozen cell does not hide the others.
_ASK_TIMEOUT_S = 3
_RESERVE_TIMEOUT_S = 8
# A cell that was too slow gets no new work for so long, or it would delay every call.
_SLOW_PAUSE_S = 20

_T = TypeVar("_T")


@dataclass(slots=True)
class _Division:
    counts: Mapping[str, int]
    """By cell."""
    forget_at: float


class TreeOffers:
    def __init__(self, parent: Callable[[], Parent | None]) -> None:
        """`parent` gives None until this process leads."""
        self._current, self._ended = parent, Ended()
        self._divisions: dict[str, _Division] = {}
        self._slow_until: dict[str, float] = {}

    async def offer(self, template: Template, limit: int) -> Offer:
        check(count=limit)
        offers = await self._offers(await self._parent(), template, limit)
        count = min(limit, sum(offer.count for offer in offers.values()))
        return Offer(count, "" if count == limit else _reasons(offers))

    async def reserve(self, id: str, template: Template, count: int, hold_s: float) -> Reservation:
        check(id, count, hold_s)
        parent = await self._parent()
        if id not in self._divisions and id not in self._ended:
            await self._divide(parent, id, template, count, hold_s)
        if id in self._ended:
            return self._ended.get(id)
        counts = self._divisions[id].counts
        if sum(counts.values()) != count:
            raise RpcError(Code.INVALID_ARGUMENT, f"reservation {id} is for another number of pods")
        self._remember(parent, id, counts, hold_s)
        parts, errors = await self._ask(
            parent,
            counts,
            lambda cell, one: one.reserve(id, template, counts[cell], hold_s),
            _RESERVE_TIMEOUT_S,
        )
        _raise_if_invalid(errors)
        problems = {cell: str(error) for cell, error in errors.items()}
        problems |= {cell: part.message for cell, part in parts.items() if not part.stands}
        if problems:
            has_ended = any(part.state is State.ENDED for part in parts.values())
            self._ended.add(id, State.ENDED if has_ended else State.REFUSED, _by_cell(problems))
            await self._release(parent, id, counts)
        return self._ended.get(id) if id in self._ended else _add_up(id, parts.values())

    async def renew(self, id: str, hold_s: float) -> Reservation:
        return await self._renew(id, hold_s, lambda _, one: one.renew(id, hold_s))

    async def commit(self, id: str, hold_s: float) -> Reservation:
        return await self._renew(id, hold_s, lambda _, one: one.commit(id, hold_s))

    async def release(self, id: str) -> None:
        check(id)
        parent = await self._parent()
        self._ended.add(id, State.ENDED, "it was released")
        division = self._divisions.get(id)
        errors = await self._release(parent, id, division.counts if division else _reachable(parent))
        if division and errors:
            raise _unavailable(errors)

    async def reservations(self) -> list[Reservation]:
        parent = await self._parent()
        lists, errors = await self._ask(parent, _reachable(parent), lambda _, one: one.reservations())
        if errors:
            raise _unavailable(errors)
        parts: dict[str, list[Reservation]] = {}
        for part in (part for own in lists.values() for part in own):
            parts.setdefault(part.id, []).append(part)
        return [_add_up(id, own) for id, own in parts.items()]

    async def _parent(self) -> Parent:
        parent = self._current()
        if parent is None or not parent.is_leading():
            raise RpcError(Code.FAILED_PRECONDITION, "it is not the leader")
        await parent.inventory.wait_for_probes()
        now = parent.clock.monotonic()
        self._divisions = {id: one for id, one in self._divisions.items() if one.forget_at > now}
        self._slow_until = {cell: until for cell, until in self._slow_until.items() if until > now}
        return parent

    async def _offers(self, parent: Parent, template: Template, limit: int) -> dict[str, Offer]:
        """From every cell. One that cannot be asked offers nothing, and says why."""
        objections = {}
        for name, cell in parent.inventory.cells.items():
            if not cell.schedulable:
                objections[name] = (
                    f"it is {'cordoned' if cell.state is CellState.READY else cell.state.value.lower()}"
                )
            elif name in self._slow_until:
                objections[name] = "its scheduler is slow to answer"
            else:
                objections[name] = parent.propagator.refusal(template.namespace, name)
        able = [name for name, objection in objections.items() if not objection]
        offers, errors = await self._ask(parent, able, lambda _, one: one.offer(template, limit))
        _raise_if_invalid(errors)
        objections |= {name: str(error) for name, error in errors.items()}
        return {name: offers.get(name) or Offer(0, objections[name]) for name in sorted(objections)}

    async def _divide(self, parent: Parent, id: str, template: Template, count: int, hold_s: float) -> None:
        """Leaves the ID with a division, or ended."""
        # An earlier leader may have divided it already.
        cells = [name for name in _reachable(parent) if name not in self._slow_until]
        parts, _ = await self._ask(parent, cells, lambda _, one: one.renew(id, 0))
        counts = {cell: part.count for cell, part in parts.items() if part.stands}
        problem = "it was made in part, or has ended"
        if all(part.state is State.UNKNOWN for part in parts.values()):
            offers = await self._offers(parent, template, count)
            room = {cell: offer.count for cell, offer in offers.items()}
            chosen = placement.choose(count, room, eligibility.clash_of(parent))
            counts = {share.cell: share.count for share in placement.divide(count, chosen, room)}
            why = _reasons(offers) if sum(room.values()) < count else "the cells' pod addresses overlap"
            problem, parts = f"only {sum(counts.values())} of {count} pods fit: {why}", {}
        if id in self._divisions or id in self._ended:
            return  # A repeat or a release came meanwhile.
        if sum(counts.values()) != count:
            self._ended.add(id, State.REFUSED, problem)
            await self._release(parent, id, counts if parts else ())
        elif len(self._divisions) >= RESERVATIONS_MAX:
            raise RpcError(Code.RESOURCE_EXHAUSTED, f"there are {RESERVATIONS_MAX:,} reservations already")
        else:
            self._remember(parent, id, counts, hold_s)

    async def _renew(
        self, id: str, hold_s: float, call: Callable[[str, Offers], Awaitable[Reservation]]
    ) -> Reservation:
        check(id, hold_s=hold_s)
        parent = await self._parent()
        if id in self._ended:
            return self._ended.get(id)
        if division := self._divisions.get(id):
            self._remember(parent, id, division.counts, hold_s)
        parts, errors = await self._ask(parent, division.counts if division else _reachable(parent), call)
        whole = _add_up(id, parts.values())
        # With no division to go by, a cell that is down may well have had no part.
        if errors and (division or not whole.stands):
            raise _unavailable(errors)
        return whole

    async def _release(self, parent: Parent, id: str, cells: Iterable[str]) -> dict[str, RpcError]:
        """Where it fails, the part lapses."""
        _, errors = await self._ask(parent, cells, lambda _, one: one.release(id))
        if not errors:
            self._divisions.pop(id, None)
        return errors

    def _remember(self, parent: Parent, id: str, counts: Mapping[str, int], hold_s: float) -> None:
        division = self._divisions.setdefault(id, _Division(counts, 0))
        division.forget_at = max(division.forget_at, parent.clock.monotonic() + hold_s + _RESERVE_TIMEOUT_S)

    async def _ask(
        self,
        parent: Parent,
        cells: Iterable[str],
        call: Callable[[str, Offers], Awaitable[_T]],
        timeout_s: float = _ASK_TIMEOUT_S,
    ) -> tuple[dict[str, _T], dict[str, RpcError]]:
        answers: dict[str, _T] = {}
        errors: dict[str, RpcError] = {}
        clock, began = parent.clock, parent.clock.monotonic()

        async def ask(name: str) -> None:
            cell = parent.inventory.cells.get(name)
            try:
                if cell is None or cell.offers is None:
                    raise RpcError(Code.UNAVAILABLE, "it has no connection for offers")
                async with clock.timeout(timeout_s):
                    answers[name] = await call(name, cell.offers)
            except RpcError as error:
                errors[name] = error
            except TimeoutError:
                errors[name] = RpcError(
                    Code.DEADLINE_EXCEEDED, f"its scheduler did not answer in {timeout_s} s"
                )
            finally:
                # In a deeper tree, the parent above gives up just before this one would.
                if name not in answers and clock.monotonic() - began > timeout_s / 2:
                    self._slow_until[name] = clock.monotonic() + _SLOW_PAUSE_S

        await asyncio.gather(*map(ask, cells))
        return answers, errors


def _reachable(parent: Parent) -> list[str]:
    cells = parent.inventory.cells
    return [name for name, cell in cells.items() if cell.state is CellState.READY and cell.offers]


def _add_up(id: str, parts: Iterable[Reservation]) -> Reservation:
    """A part that was lost shows as a smaller count."""
    known = [part for part in parts if part.state is not State.UNKNOWN]
    if not (standing := [part for part in known if part.stands]):
        return known[0] if known else Reservation(id, State.UNKNOWN)
    return Reservation(
        id,
        State.HELD if any(part.state is State.HELD for part in standing) else State.COMMITTED,
        sum(part.count for part in standing),
        sum(part.held for part in standing),
        min(part.remaining_s for part in standing),
    )


def _reasons(offers: Mapping[str, Offer]) -> str:
    return _by_cell({cell: offer.message for cell, offer in offers.items()}) or "it has no cells"


def _by_cell(problems: Mapping[str, object]) -> str:
    return shortened("; ".join(f"cell {cell}: {problems[cell]}" for cell in sorted(problems)))


def _unavailable(errors: Mapping[str, RpcError]) -> RpcError:
    return RpcError(Code.UNAVAILABLE, _by_cell(errors))


def _raise_if_invalid(errors: Mapping[str, RpcError]) -> None:
    for error in errors.values():
        if error.code is Code.INVALID_ARGUMENT:
            raise error
