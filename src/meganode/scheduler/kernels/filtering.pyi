from typing import Any

import numpy as np
from numpy.typing import NDArray

from meganode.scheduler.kernels.cache import Cache
from meganode.scheduler.kernels.node_index import NodeIndex
from meganode.scheduler.kernels.resources import ResourceScorer
from meganode.scheduler.kernels.scorer import Scorer

def rows_with_capacity(
    resources: ResourceScorer, cache: Cache[Any], rows: NDArray[np.int32], without_below: int | None
) -> list[int]:
    """Those that have a node with the resources, if need be without its pods below that priority."""

def copy_evicted(copy: NodeIndex, cache: Cache[Any], rows: NDArray[np.int32], priority: int) -> None:
    """Copies rows as they would be without their pods below a priority. One that has none gets no node."""

class Outcomes:
    """Counts nodes by (their group's kind, first failing check, shortages). See `NodeFilter.filter`."""

    def __init__(self, resources: ResourceScorer, scorer: Scorer, kinds: NDArray[np.int32]) -> None:
        """The scorer has checks alone, and serves no search. `kinds` has any number for each group."""
    def of_rows(self, rows: NDArray[np.int32]) -> dict[tuple[int, int, int], int]: ...
    def of_all(self) -> dict[tuple[int, int, int], int]:
        """Goes through the trees, unless a check has FINE domains."""
