"""The order in which waiting Jobs get room: by priority, then by age.

A Job that does not fit yet has a claim on the cells that it could use. A later Job may pass it only with
room that it can spare, which is what would be left over once the Jobs that it waits for have finished:

    100 pods fit. A runs with 60, and B waits for 70. Once A has finished 30 are spare, so C may
    start with 20. D must wait with its 15, though 20 are free: it could keep B waiting for ever.

A Job that would not fit even if every other Job finished claims nothing.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from meganode.cells.jobs.attempt import Share
from meganode.kube.registry.amounts import Amounts, is_extended


class Rank(NamedTuple):
    """The lowest goes first."""

    minus_priority: int
    created: int
    key: str


class Tenant(NamedTuple):
    """A Job that has room."""

    rank: Rank
    since: float
    requests: Amounts
    shares: tuple[Share, ...]


@dataclass
class Claim:
    key: str
    requests: Amounts
    cells: frozenset[str]
    spare: float
    """In the claimant's pods. It may be negative."""

    def cost(self, requests: Amounts, shares: Iterable[Share]) -> float:
        """About how many of the claimant's pods these would displace."""
        ratios = [requests.get(name, 0) / amount for name, amount in self.requests.items() if amount]
        return max(ratios, default=1) * sum(share.count for share in shares if share.cell in self.cells)

    def allows(self, requests: Amounts, shares: Iterable[Share]) -> bool:
        return self.cost(requests, shares) <= max(0, self.spare)


def claim_of(
    rank: Rank, since: float, size: int, requests: Amounts, room: Mapping[str, int], tenants: Iterable[Tenant]
) -> Claim | None:
    """For a Job that has waited `since` then, and has this room in the cells that it could use."""
    claim = Claim(rank.key, requests, frozenset(room), sum(room.values()) - size)
    devices = [name for name, amount in requests.items() if amount and is_extended(name)]
    passed = 0.0
    for tenant in tenants:
        if not all(map(tenant.requests.get, devices)):  # Its end would free no GPU, say.
            continue
        if tenant.rank <= rank or tenant.since < since:
            claim.spare += claim.cost(tenant.requests, tenant.shares)
        else:
            passed += claim.cost(tenant.requests, tenant.shares)
    # A fraction of a pod may be what completes the room on a node.
    return claim if math.ceil(claim.spare + passed) >= 0 else None
