from typing import Any

import numpy as np
from numpy.typing import NDArray

from meganode.scheduler.kernels.cache import Cache
from meganode.scheduler.kernels.resources import ResourceScorer
from meganode.scheduler.kernels.scorer import Scorer

NO_VICTIMS: int

class NodeFilter:
    def __init__(self, resources: ResourceScorer, scorer: Scorer) -> None: ...
    def passes(self, row: int) -> bool:
        """Whether a row has capacity and passes the checks. It need not be a member of a search."""
    def passes_beside(self, cache: Cache[Any], row: int, nominees: list[Any]) -> bool:
        """Whether it does both with these pods on it and without, since they may never come."""
    def filter_nominated(
        self, cache: Cache[Any], nominees: dict[str, dict[str, Any]], priority: int, key: str, evicting: bool
    ) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int64], NDArray[np.bool_]]:
        """The rows that fail once the pod's competitors among `nominees` (by node) are on them, what
        `filter` then gives, and whether each passes without them."""
    def filter(
        self, rows: NDArray[np.int32], cache: Cache[Any], without_below: int | None = None
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """For each row: -1, or twice the first failing check's index plus one if its key is missing; and
        a bit for each demand that it cannot meet.

        `without_below` is a priority. Each row is then filtered as if its own pods below that were gone,
        and gets NO_VICTIMS if it has none.
        """
    def capacity(
        self, rows: NDArray[np.int32], cache: Cache[Any], without_below: int | None = None
    ) -> NDArray[np.int32]:
        """How many such pods each row has the resources for."""
