from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

ADDRESSES_PER_FIRST_OCTET: int

class Allocator:
    size: int
    marked: int
    """How many addresses were marked or handed out since the last `age`."""

    def __init__(self, first_octet: int, size: int, start: int = 0) -> None:
        """The range begins `start` addresses after the first that has this octet."""

    def age(self) -> None:
        """An address that is not marked again stays taken through one call, and is free after the second."""

    def allocate(self, hints: NDArray[np.int64]) -> NDArray[np.uint32]:
        """For each hint, the address at that place in the range, or another if it is taken, or else 0."""

    def texts(self, numbers: NDArray[np.uint32]) -> NDArray[np.bytes_]:
        """Empty for 0."""

    def mark_pods(self, values: Sequence[bytes | None]) -> None: ...
    def mark_nodes(self, values: Sequence[bytes | None]) -> NDArray[np.uint32]:
        """Also returns the address that each has in this range, if its first InternalIP is IPv6."""
