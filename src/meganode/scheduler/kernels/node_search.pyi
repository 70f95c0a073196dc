from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meganode.scheduler.kernels.cache import Cache, PodInfo
from meganode.scheduler.kernels.counters import Overlay
from meganode.scheduler.kernels.node_filter import NodeFilter
from meganode.scheduler.kernels.resources import ResourceScorer
from meganode.scheduler.kernels.scorer import Scorer

class NodeSearch(NodeFilter):
    """Finds nodes for the pods of one signature. It is valid until the nodes change."""

    def __init__(
        self,
        resources: ResourceScorer,
        scorer: Scorer,
        overlay: Overlay | None,
        members: NDArray[np.int32],
        favoured: NDArray[np.int32] | None = None,
    ) -> None:
        """`members` pass the static filters. They are rows, or else groups if there is an overlay of all
        the scorer's counters below the GROUP level. `favoured` are some of those groups' rows, in order."""
    def place(self, cache: Cache[Any], info: PodInfo, keys: Iterable[str]) -> list[str]: ...
    def choose(self) -> int:
        """A feasible row with the top score, or -1."""
    def choose_among(self, rows: Sequence[int]) -> int:
        """The same, as if there were only these few distinct rows. The members must be in order."""
    def groups_with_capacity(self) -> list[int]:
        """Of a search that goes by group, the members where some row may have capacity."""
    def scores(self) -> tuple[list[int], NDArray[np.int64]]:
        """The feasible rows, and their weighted scores: the scorer's, then fit, balance and locality."""
