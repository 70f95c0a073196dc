"""Asks several cells at once for room, and holds it in all of them or in none."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from meganode.cells.jobs.attempt import Share
from meganode.cells.parent import Parent
from meganode.rpc.status import RpcError
from meganode.scheduler.offers.calls import Offer, Offers, Reservation, Template

HOLD_S = 30
"""Room is held for so long after the parent last asked, which is enough for another leader to take over."""
_OFFER_TIMEOUT_S = 5
_CALL_TIMEOUT_S = 15
# A large reservation gets more time, as if a scheduler placed only so many pods a second.
_RESERVED_PER_S_MIN = 5000
# A scheduler that has not answered in time is left out for so long, or it would delay every Job.
_SLOW_PAUSE_S = 20

_T = TypeVar("_T")


class Reservations:
    """Where a cell gives no answer, the reason stands in its place."""

    def __init__(self, parent: Parent, tasks: asyncio.TaskGroup) -> None:
        self._parent, self._tasks = parent, tasks
        self._slow_until: dict[str, float] = {}

    async def offers(self, cells: Sequence[str], template: Template, limit: int) -> dict[str, Offer]:
        now = self._parent.clock.monotonic()
        self._slow_until = {cell: until for cell, until in self._slow_until.items() if until > now}
        asked = [cell for cell in cells if cell not in self._slow_until]
        answers = await self._ask(asked, lambda _, offers: offers.offer(template, limit), _OFFER_TIMEOUT_S)
        found = {cell: answers.get(cell, "its scheduler is slow to answer") for cell in cells}
        return {cell: Offer(0, one) if isinstance(one, str) else one for cell, one in found.items()}

    async def reserve(self, id: str, template: Template, shares: Sequence[Share]) -> str:
        """Returns why it holds nothing, or "" if it holds all. No room is kept while waiting for more."""
        counts = {share.cell: share.count for share in shares}
        extra_s = sum(counts.values()) / _RESERVED_PER_S_MIN
        answers = await self._ask(
            counts,
            lambda cell, offers: offers.reserve(id, template, counts[cell], HOLD_S + extra_s),
            _CALL_TIMEOUT_S + extra_s,
        )
        for cell, answer in answers.items():
            if isinstance(answer, str) or not answer.stands:
                self.release_soon(id, counts)
                return (
                    f"cell {cell} reserved no room: {answer if isinstance(answer, str) else answer.message}"
                )
        return ""

    async def commit(self, id: str, cell: str) -> Reservation | str:
        return (await self._ask([cell], lambda _, offers: offers.commit(id, HOLD_S)))[cell]

    async def look_up(self, id: str, cells: Iterable[str]) -> dict[str, Reservation | str]:
        return await self._ask(cells, lambda _, offers: offers.renew(id, 0), _OFFER_TIMEOUT_S)

    def release_soon(self, id: str, cells: Iterable[str]) -> None:
        """Where it fails, the reservation lapses."""
        self._tasks.create_task(self._ask(list(cells), lambda _, offers: offers.release(id)))

    async def _ask(
        self,
        cells: Iterable[str],
        call: Callable[[str, Offers], Awaitable[_T]],
        timeout_s: float = _CALL_TIMEOUT_S,
    ) -> dict[str, _T | str]:
        clock = self._parent.clock

        async def ask(name: str) -> tuple[str, _T | str]:
            cell = self._parent.inventory.cells.get(name)
            if not (cell and cell.offers):
                return name, "it has no connection for offers"
            try:
                async with clock.timeout(timeout_s):
                    return name, await call(name, cell.offers)
            except RpcError as error:
                return name, str(error)
            except TimeoutError:
                self._slow_until[name] = clock.monotonic() + _SLOW_PAUSE_S
                return name, f"its scheduler did not answer in {timeout_s} s"

        return dict(await asyncio.gather(*map(ask, cells)))
