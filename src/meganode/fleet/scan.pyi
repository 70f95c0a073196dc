from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from meganode.fleet.states import PodState, PodWork
from meganode.kube.client.cluster import Changes

def scan_nodes(
    values: list[bytes | None], fleet_name: str, adopt_kwok: bool
) -> tuple[NDArray[np.uint8], NDArray[np.bytes_], NDArray[np.bytes_]]:
    """The NodeState, UID and internal address of each node; all zero for one that the fleet does not own."""

def scan_identities(values: list[bytes | None]) -> tuple[NDArray[np.bytes_], NDArray[np.int64]]:
    """The UID and creation time of each object."""

class NodeIndex:
    """Finds a node's row. That of a numbered node is worked out from its name, and takes no memory."""

    adopted: dict[str, int]

    def __init__(self, series: Iterable[tuple[str, int]]) -> None:
        """Each series is a prefix and a count."""

    def extend(self, prefix: str, start: int, stop: int, first_row: int) -> None:
        """Gives rows in a run to the next numbers of a series."""

    def rows(self, names: list[str]) -> NDArray[np.int64]:
        """-1 for an unknown name."""

class PodTracker:
    """The state of every pod in the cluster."""

    states: dict[str, int]
    # Nodes whose pods were left alone, because the node was failed or not ours.
    skipped_nodes: set[str]
    # Whether every pod on a live node is handed over to be decided on.
    nothing_is_plain: bool

    def count(self, state: PodState) -> int: ...
    def observe(self, changes: Changes, nodes: NodeIndex, node_states: NDArray[np.uint8]) -> PodWork: ...

def are_healthy(values: list[bytes | None]) -> NDArray[np.bool_]:
    """Whether each node's status is complete and healthy, so that a report would change only its times."""

def labelled(values: list[bytes | None], key: str) -> set[int]:
    """The positions of the objects that give this label a value."""
