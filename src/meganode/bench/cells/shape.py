"""The cells and the gang of a run. No I/O."""

import math
from dataclasses import dataclass
from typing import Any

from meganode.cells.jobs.spec import GANG_PODS_MAX
from meganode.errors import MeganodeError

GPU = "nvidia.com/gpu"
_GPUS_PER_NODE = 8
_SPAN_MAX = 4
# The cells that the gang needs have this much room for each of its pods.
_ROOM = 1.2


@dataclass(frozen=True)
class Shape:
    """Each pod takes a whole GPU node, and a cell has too few of those to hold the gang alone."""

    nodes: int
    cells: int
    pods: int

    @classmethod
    def of(cls, nodes: int, cells: int, pods: int | None) -> "Shape":
        shape = cls(nodes, cells, min(nodes // 10, GANG_PODS_MAX) if pods is None else pods)
        if nodes % cells or nodes < 20 * cells:
            raise MeganodeError(f"--nodes must be a multiple of --cells, and at least {20 * cells:,}")
        if not shape.span**2 * 2 <= shape.pods <= GANG_PODS_MAX:
            raise MeganodeError(f"--pods must be from {shape.span**2 * 2} to {GANG_PODS_MAX:,}")
        if shape.gpu_nodes >= nodes // cells:
            raise MeganodeError(f"a gang of {shape.pods:,} pods is too large for such cells; lower --pods")
        return shape

    @property
    def span(self) -> int:
        """How many cells the gang needs. At least one is left over, for it to move to."""
        return min(_SPAN_MAX, self.cells - 1)

    @property
    def gpu_nodes(self) -> int:
        """In each cell."""
        return math.ceil(self.pods * _ROOM / self.span)

    @property
    def pool_sizes(self) -> dict[str, int]:
        """In each cell."""
        return {"gpu": self.gpu_nodes, "cpu": self.nodes // self.cells - self.gpu_nodes}

    def first_pools(self) -> list[dict[str, Any]]:
        """Of all cells together, at a tenth of their size."""
        gpu, cpu = (math.ceil(size / 10) * self.cells for size in self.pool_sizes.values())
        return [{"name": "gpu", "count": gpu, "gpus": _GPUS_PER_NODE}, {"name": "cpu", "count": cpu}]


def gang(name: str, size: int) -> dict[str, Any]:
    container = {"name": "train", "image": "train:1", "resources": {"limits": {GPU: _GPUS_PER_NODE}}}
    template = {
        "metadata": {"annotations": {"fleet.meganode/run-time": "forever"}},
        "spec": {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": [container]},
    }
    spec = {"completionMode": "Indexed", "completions": size, "parallelism": size, "template": template}
    metadata = {"namespace": "default", "name": name}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
