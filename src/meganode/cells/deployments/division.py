"""Divides a whole number in proportion to weights, by Webster's method.

Replicas are handed out one at a time, each to the cell with the lowest (count + 1/2) / weight. So a larger
total only adds to each share, which is not so with largest remainders. For the weights 3 and 1:

    total   1  2  3  4  5  6  7  8
    a       1  2  2  3  4  5  5  6
    b       0  0  1  1  1  1  2  2
"""

import heapq
from collections.abc import Mapping
from fractions import Fraction
from random import Random
from typing import NamedTuple


class Claim(NamedTuple):
    weight: int  # With 0, the cell gets only what no other can take.
    low: int
    high: int


def divide(total: int, claims: Mapping[str, Claim]) -> dict[str, int]:
    """Shares within their bounds, which add up to `total` if the bounds allow. Ties go by name."""
    shares = {name: claim.low for name, claim in claims.items()}
    weighted = {name: claim for name, claim in claims.items() if claim.weight}
    others = {name: claim._replace(weight=1) for name, claim in claims.items() if not claim.weight}
    for group in (weighted, others):
        if group:
            shares |= _divide(total - sum(n for name, n in shares.items() if name not in group), group)
    return shares


def scatter(total: int, claims: Mapping[str, Claim], seed: str) -> dict[str, int]:
    """As `divide`, but with fewer replicas than cells, `seed` draws the cells, each for one replica.

    Otherwise the small Deployments of one `kubectl apply` would see the same offers, and all go to one cell.
    """
    shares = {name: claim.low for name, claim in claims.items()}
    unused = [name for name, claim in claims.items() if claim.weight and claim.high and not claim.low]
    if (left := total - sum(shares.values())) >= len(unused) or total >= len(claims):
        return divide(total, claims)
    # The least of exponential variates falls to each with a chance in proportion to its rate.
    drawn = heapq.nsmallest(left, unused, key=lambda n: Random(f"{seed}/{n}").expovariate(claims[n].weight))
    return shares | dict.fromkeys(drawn, 1)


def _divide(total: int, claims: Mapping[str, Claim]) -> dict[str, int]:
    heaviest = max(claim.weight for claim in claims.values())

    def shares_at(level: int) -> dict[str, int]:
        """When the heaviest cell, if it had no bounds, would have `level`."""
        return {
            name: min(high, max(low, (2 * level * weight + heaviest) // (2 * heaviest)))
            for name, (weight, low, high) in claims.items()
        }

    # From one level to the next no share grows by more than one, so few are left to hand out singly.
    level, beyond = 0, heaviest * total + 1
    while beyond - level > 1:
        middle = (level + beyond) // 2
        level, beyond = (middle, beyond) if sum(shares_at(middle).values()) <= total else (level, middle)
    shares, following = shares_at(level), shares_at(beyond)
    turns = [
        (Fraction(2 * shares[name] + 1, claim.weight), name)
        for name, claim in claims.items()
        if following[name] > shares[name]
    ]
    for _, name in heapq.nsmallest(total - sum(shares.values()), turns):
        shares[name] += 1
    return shares
