"""Chooses the fewest cells that hold a gang."""

from collections.abc import Callable, Mapping, Sequence
from ipaddress import IPv4Network, IPv6Network

from meganode.cells.jobs.attempt import Share

Ranges = Sequence[IPv4Network | IPv6Network]
Clash = Callable[[str, str], bool]

# Without overlapping ranges the first choice is the best. With them, the search ends after so many steps.
_STEPS_MAX = 10_000


def overlap(left: Ranges, right: Ranges) -> bool:
    """Whether two cells may give one address to two pods. IPv4 counts only if one of them has no IPv6."""
    is_ipv6 = all(any(one.version == 6 for one in ranges) for ranges in (left, right))
    return any(
        one.version == other.version == (6 if is_ipv6 else 4) and one.overlaps(other)
        for one in left
        for other in right
    )


def choose(size: int, room: Mapping[str, int], clash: Clash) -> list[str]:
    """The fewest cells that hold `size` pods, the roomiest first. If none do, those that hold the most.

    No two of them clash. Among cells with equal room, the earlier in `room` is preferred.
    """
    best: list[str] = []
    best_total = 0
    cells = sorted((cell for cell in room if room[cell]), key=lambda cell: -room[cell])
    stack: list[tuple[list[str], int, list[str]]] = [([], 0, cells)]
    for _ in range(_STEPS_MAX):
        if not stack:
            break
        chosen, total, rest = stack.pop()
        if (min(total, size), -len(chosen)) > (best_total, -len(best)):
            best, best_total = chosen, min(total, size)
        # To do better, it must hold more, or hold all with fewer cells.
        useful = rest[: max(0, len(best) - len(chosen) - 1)] if best_total == size else rest
        if (
            total >= size
            or not useful
            or total + sum(map(room.__getitem__, useful)) < min(size, best_total + 1)
        ):
            continue
        head, *others = rest
        stack.append((chosen, total, others))
        stack.append(([*chosen, head], total + room[head], [one for one in others if not clash(head, one)]))
    return best


def divide(size: int, cells: Sequence[str], room: Mapping[str, int], first: int = 0) -> tuple[Share, ...]:
    """Fills the cells in turn with consecutive indexes."""
    shares, end = [], first + size
    for cell in cells:
        if count := min(room[cell], end - first):
            shares.append(Share(cell, first, count))
            first += count
    return tuple(shares)
