"""Which cells a Job may use, and which of them may share a gang."""

import contextlib
from ipaddress import ip_network

from meganode.cells import names
from meganode.cells.cell import Cell
from meganode.cells.jobs import placement
from meganode.cells.parent import Parent
from meganode.cells.profiles import State
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.selector_syntax import parse_labels
from meganode.kube.types.selectors import matches


def objections(parent: Parent, job: pb.Job) -> dict[str, str]:
    """For each cell, why the Job cannot go there, or "" if it can. Raises SelectorError."""
    selector = parse_labels(job.metadata.annotations.get(names.CELL_SELECTOR, ""))
    found = {}
    for name, cell in sorted(parent.inventory.cells.items()):
        if not matches(selector, cell.labels):
            found[name] = f"it does not match {names.CELL_SELECTOR}"
        elif cell.state is not State.READY:
            found[name] = f"it is {cell.state.value.lower()}"
        elif not cell.schedulable:
            found[name] = "it is cordoned"
        else:
            found[name] = parent.propagator.refusal(job.metadata.namespace, name)
    return found


def clash_of(parent: Parent) -> placement.Clash:
    ranges = {name: _pod_ranges(cell) for name, cell in parent.inventory.cells.items()}
    return lambda one, other: placement.overlap(ranges.get(one, ()), ranges.get(other, ()))


def _pod_ranges(cell: Cell) -> placement.Ranges:
    with contextlib.suppress(ValueError):
        return [ip_network(one, strict=False) for one in cell.pod_ranges]
    # Ranges that cannot be read may be any.
    return [ip_network("::/0"), ip_network("0.0.0.0/0")]
