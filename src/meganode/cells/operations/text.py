"""The status of cells, as tables."""

from collections.abc import Iterator, Sequence

from meganode.cells.operations.status import CellStatus, Status, UpgradeStatus
from meganode.cells.operations.workloads import Workload


def printable(text: str) -> str:
    """A cell's words must not steer the operator's terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def describe(status: Status) -> str:
    cells, workloads = status.cells, status.workloads
    reservations = [
        (one.id, cell.name, one.state, f"{one.count:,}", f"{one.held:,}", f"{one.remaining_s:.0f}s")
        for cell in cells
        for one in cell.reservations or ()
    ]
    sections = [
        _table("CELL STATE VERSION NODES PODS RESERVED", list(map(_cell, cells))) or ["There are no cells."],
        _table("NAMESPACE WORKLOAD STATE READY SHARES", list(map(_workload, workloads))),
        _table("RESERVATION CELL STATE PODS UNTAKEN EXPIRES", reservations),
        list(_notes(status)),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _cell(cell: CellStatus) -> Sequence[str]:
    nodes = "?" if cell.nodes is None else f"{cell.nodes_ready:,}/{cell.nodes:,}"
    return (
        cell.name,
        cell.state + (",Draining" if cell.draining else ",Cordoned" * cell.cordoned),
        cell.version or "-",
        "(parent)" if cell.is_parent else nodes,
        f"{cell.pods:,}",
        "?" if cell.reservations is None else f"{sum(one.held for one in cell.reservations):,}",
    )


def _workload(one: Workload) -> Sequence[str]:
    shares = " ".join(f"{cell}={count}" for cell, count in one.shares.items())
    return (
        one.namespace,
        f"{one.kind.lower()}/{one.name}",
        one.state,
        f"{one.ready}/{one.wanted}",
        shares or "-",
    )


def _notes(status: Status) -> Iterator[str]:
    if status.leader == "":
        yield "No `meganode cells serve` holds its Lease, so states and shares may be out of date."
    for cell in status.cells:
        yield from (f"{cell.name}: {problem}" for problem in cell.problems)
    for one in status.workloads:
        name = f"{one.kind} {one.namespace}/{one.name}"
        if wave := one.wave:
            where = f" in {wave.cell}" if wave.cell else ""
            yield f"{name}: revision {wave.revision} is {wave.state}{where}; done: {_listed(wave.done)}"
        if one.problem:
            yield f"{name}: {one.problem}"
    if status.upgrade:
        yield _upgrade(status.upgrade)


def _upgrade(one: UpgradeStatus) -> str:
    where = f" {one.problem}" if one.problem else f" at {one.cell} ({one.step})" if one.cell else ""
    left = [cell for cell in one.cells if cell not in one.done]
    progress = f"done: {_listed(one.done)}; left: {_listed(left)}"
    return f"Upgrade {one.name} ({one.id}) is {one.state}{where}; {progress}"


def _listed(cells: Sequence[str]) -> str:
    return ", ".join(cells) or "none"


def _table(header: str, rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [header.split(), *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["   ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
