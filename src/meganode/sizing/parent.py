"""The formulas for a parent and its cells. They are evaluated for the whole fleet, with `cells` given."""

from typing import NamedTuple

from meganode.sizing.units import Unit


class Formula(NamedTuple):
    label: str
    unit: Unit
    text: str


_GANG = "min(gang_pods, pods)"

FORMULAS = {
    "serve_memory": Formula(
        "Memory of `cells serve`, while the gang runs",
        Unit.MEMORY,
        f"serve_base_memory + cells * serve_cell_memory + {_GANG} * serve_pod_memory",
    ),
    "control_plane_memory": Formula("Memory of the rest of the parent", Unit.MEMORY, "parent_base_memory"),
    "reserve_time": Formula("Time to reserve room for the gang", Unit.SECONDS, f"{_GANG} * reserve_pod_time"),
    "share_lost": Formula(
        "Share of the nodes that a lost cell takes", Unit.FACTOR, "ceil(nodes / cells) / nodes"
    ),
    "pods_lost": Formula("Pods that must run elsewhere", Unit.COUNT, "ceil(nodes / cells) * pods_per_node"),
    "nodes_left": Formula("Nodes that must then hold every pod", Unit.COUNT, "nodes - ceil(nodes / cells)"),
    "failover_time": Formula(
        "Time until its pods run elsewhere",
        Unit.SECONDS,
        "cell_grace_period + cell_probe_delay + ceil(nodes / cells) * pods_per_node * restart_pod_time",
    ),
    "gang_failover_time": Formula(
        "Time until the gang, if it had pods there, runs again",
        Unit.SECONDS,
        f"cell_grace_period + cell_probe_delay + {_GANG} * restart_pod_time",
    ),
}
# With one cell, its work has nowhere to go.
NEED_ANOTHER_CELL = ("failover_time", "gang_failover_time")
