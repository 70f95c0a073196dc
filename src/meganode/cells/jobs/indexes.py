"""Sets of completion indexes, as a Job's status writes them: `1,3-5`."""

import re
from collections.abc import Iterable
from itertools import islice

INTERVALS_MAX = 1000
"""The status lists no more, so that it stays under 14 kB."""

_INTERVAL = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")


def parse(text: str, offset: int = 0) -> list[range]:
    return [
        range(offset + int(first), offset + int(last or first) + 1) for first, last in _INTERVAL.findall(text)
    ]


def text(intervals: Iterable[range], offset: int = 0) -> str:
    """They must be in order. `offset` is taken off each index."""
    joined: list[range] = []
    for one in intervals:
        is_adjacent = joined and joined[-1].stop == one.start
        joined.append(range(joined.pop().start, one.stop) if is_adjacent else one)
    return ",".join(_text(one.start - offset, one[-1] - offset) for one in islice(joined, INTERVALS_MAX))


def _text(first: int, last: int) -> str:
    # As in the stock controller, two neighbours are no interval.
    return str(first) if first == last else f"{first}{',' if last == first + 1 else '-'}{last}"
