"""Where a waiting Job goes, given the room that the cells offer; or why it goes nowhere yet."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from meganode.cells.jobs import placement, spec
from meganode.cells.jobs.attempt import Attempt, Share
from meganode.cells.jobs.order import Claim
from meganode.cells.jobs.status import Wait
from meganode.kube.types import objects_pb2 as pb
from meganode.scheduler.offers.calls import Offer

_CELLS_NAMED_MAX = 10
_REASON_MAX = 300


def choose(
    job: pb.Job, attempt: Attempt, room: Mapping[str, int], claims: Sequence[Claim], clash: placement.Clash
) -> tuple[tuple[Share, ...], Wait | None]:
    """The shares; or else, if there is room but an earlier Job claims it, that reason to wait."""
    requests, wait = spec.requests(job), None
    for avoided in dict.fromkeys((attempt.avoided, ())):
        usable = {cell: count for cell, count in room.items() if cell not in avoided}
        while shares := _fit(job, usable, clash):
            claim = next((one for one in claims if not one.allows(requests, shares)), None)
            if claim is None:
                return shares, None
            wait = Wait(
                "Queued", f"the room is kept for Job {claim.key}, which has a higher priority or is older"
            )
            usable = {cell: count for cell, count in usable.items() if cell not in claim.cells}
    return (), wait


def shortfall(
    job: pb.Job,
    room: Mapping[str, int],
    offers: Mapping[str, Offer],
    objections: Mapping[str, str],
    clash: placement.Clash,
) -> Wait:
    """Says how much is missing, and what each cell gives as the cause."""
    size = spec.pods_at_once(job)
    fit = sum(room[cell] for cell in placement.choose(size, room, clash))
    parts = [f"room for {fit} of {size} pods, so {size - fit} are missing"]
    if overlap := clashing([cell for cell in sorted(room) if room[cell]], clash):
        parts.append(overlap)
    for cell in sorted(objections, key=lambda cell: cell not in offers)[:_CELLS_NAMED_MAX]:
        offer = offers.get(cell) or Offer(0, objections[cell])
        parts.append(f"{cell} has room for {offer.count}: {offer.message[:_REASON_MAX].rstrip('.')}")
    if not objections:
        parts.append("there is no cell")
    return Wait("InsufficientRoom" if offers else "NoEligibleCell", "; ".join(parts))


def clashing(cells: Sequence[str], clash: placement.Clash) -> str:
    pair = next((pair for pair in combinations(cells, 2) if clash(*pair)), None)
    return (
        f"cells {pair[0]} and {pair[1]} cannot share a job, as their pod address ranges overlap"
        if pair
        else ""
    )


def _fit(job: pb.Job, room: Mapping[str, int], clash: placement.Clash) -> tuple[Share, ...]:
    size = spec.pods_at_once(job)
    if not spec.is_gang(job):  # Its pods can take turns, so room for one is enough.
        best = max(room, key=room.__getitem__, default="")
        return (Share(best, 0, size),) if room.get(best) else ()
    cells = placement.choose(size, room, clash)
    return placement.divide(size, cells, room) if sum(map(room.__getitem__, cells)) >= size else ()
