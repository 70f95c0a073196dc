"""A whole plan. docs/trying/plan.md describes its JSON, which users' scripts rely on."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace

from meganode.errors import MeganodeError
from meganode.sizing import parent
from meganode.sizing.constants import CONSTANTS, POD_LIFETIME_S, Basis, Constant
from meganode.sizing.flags import Flags, flags_for
from meganode.sizing.limits import LIMITS, Limit
from meganode.sizing.model import ROWS, Row, Side
from meganode.sizing.sheet import Sheet
from meganode.sizing.units import Unit

NODES_MAX = 1_000_000_000
# Rounding must not put a cluster that is exactly at a limit past it.
_TOLERANCE = 1 + 1e-9
_CELL_TOTALS = ("api_servers", "cores", "memory")


@dataclass(frozen=True)
class Figure:
    value: float
    unit: Unit
    formula: str
    basis: list[Basis]


@dataclass(frozen=True)
class Ceiling:
    name: str
    label: str
    demand: Figure
    capacity: Figure
    exceeded: bool
    # The most nodes that stay within it; None if a billion do.
    nodes_max: int | None
    remedy: str


@dataclass(frozen=True)
class Design:
    """Stock Kubernetes, or meganode."""

    bottleneck: Ceiling
    figures: dict[str, Figure]
    limits: list[Ceiling]
    flags: Flags


@dataclass(frozen=True)
class CellDesign:
    totals: dict[str, Figure]
    # Of one cell.
    figures: dict[str, Figure]
    bottleneck: Ceiling
    flags: Flags


@dataclass(frozen=True)
class Cells:
    count: int
    nodes_per_cell: int
    nodes_lost_to_one_failure: int
    stock: CellDesign
    meganode: CellDesign
    # What `meganode cells serve` needs above them, and what losing one costs.
    parent: dict[str, Figure]


@dataclass(frozen=True)
class Plan:
    nodes: int
    lease_writes_per_second: float
    watches: int
    connections: int
    stock: Design
    meganode: Design
    cells: Cells | None
    constants: dict[str, Constant]


def unit_of(name: str) -> Unit | None:
    """Of a constant or a figure; None if there is no such thing."""
    known = CONSTANTS.get(name) or ROWS.get(name)
    return known.unit if known else None


def make_plan(
    given: Mapping[str, float], calibrated: Mapping[str, Constant] | None = None, cells: int | None = None
) -> Plan:
    """`given` has `nodes`, and any other constants or figures that the user has fixed."""
    nodes = round(given["nodes"])
    if not 1 <= nodes <= NODES_MAX:
        raise MeganodeError(f"the number of nodes must be from 1 to {NODES_MAX:,}")
    if cells is not None and not 1 <= cells <= nodes:
        raise MeganodeError(f"the number of cells must be from 1 to the number of nodes, {nodes:,}")
    constants = CONSTANTS | dict(calibrated or {})
    for name, value in given.items():
        constants[name] = Constant(value, unit_of(name) or Unit.COUNT, Basis.GIVEN, "the command line")
    # The published figure is of a server with watch caches and connections, but a user's own holds for both.
    if "api_memory_per_node" in given and "api_memory_floor" not in given:
        constants["api_memory_floor"] = constants["api_memory_per_node"]
    if "churn" not in given:
        pods = Sheet(constants, Side.STOCK)["pods"]
        constants["churn"] = replace(constants["churn"], value=pods / POD_LIFETIME_S)
    stock, ours = (Sheet(constants, side) for side in Side)
    return Plan(
        nodes=nodes,
        lease_writes_per_second=_tidy(stock["lease_writes"]),
        watches=round(stock["watches"]),
        connections=round(stock["connections"]),
        stock=_design(stock),
        meganode=_design(ours),
        cells=None if cells is None else _cells(stock, ours, cells),
        constants={name: replace(each, value=_tidy(each.value)) for name, each in constants.items()},
    )


def _design(sheet: Sheet) -> Design:
    limits = _ceilings(sheet)
    figures = {name: _figure_of(sheet, row) for name, row in ROWS.items() if sheet.side in row.formulas}
    return Design(limits[0], figures, limits, flags_for(sheet))


def _cells(stock: Sheet, ours: Sheet, count: int) -> Cells:
    largest = math.ceil(stock["nodes"] / count)

    def design(whole: Sheet) -> CellDesign:
        cell = whole.resized(largest)
        totals = {name: _figure(cell, f"{count} * {name}", ROWS[name].unit) for name in _CELL_TOTALS}
        one = _design(cell)
        return CellDesign(totals, one.figures, one.bottleneck, one.flags)

    given = Constant(count, Unit.COUNT, Basis.GIVEN, "--cells")
    fleet = Sheet({**ours.constants, "cells": given}, ours.side)
    above = {
        name: _figure(fleet, formula.text, formula.unit)
        for name, formula in parent.FORMULAS.items()
        if count > 1 or name not in parent.NEED_ANOTHER_CELL
    }
    return Cells(count, largest, largest, design(stock), design(ours), above)


def _ceilings(sheet: Sheet) -> list[Ceiling]:
    """In the order in which a growing cluster meets them."""
    ceilings = [_ceiling(sheet, limit) for limit in LIMITS[sheet.side]]
    return sorted(ceilings, key=lambda each: math.inf if each.nodes_max is None else each.nodes_max)


def _ceiling(sheet: Sheet, limit: Limit) -> Ceiling:
    def is_exceeded(at: Sheet) -> bool:
        return at.evaluate(limit.demand).value > at.evaluate(limit.capacity).value * _TOLERANCE

    fitting = bisect_left(range(1, NODES_MAX + 1), True, key=lambda nodes: is_exceeded(sheet.resized(nodes)))
    return Ceiling(
        name=limit.name,
        label=limit.label,
        demand=_figure(sheet, limit.demand, limit.unit),
        capacity=_figure(sheet, limit.capacity, limit.unit),
        exceeded=is_exceeded(sheet),
        nodes_max=None if fitting == NODES_MAX else fitting,
        remedy=limit.remedy,
    )


def _figure_of(sheet: Sheet, row: Row) -> Figure:
    if row.name in sheet.constants:
        return Figure(_tidy(sheet[row.name]), row.unit, f"{sheet[row.name]:g}", [Basis.GIVEN])
    return _figure(sheet, row.formulas[sheet.side], row.unit)


def _figure(sheet: Sheet, formula: str, unit: Unit) -> Figure:
    value, bases = sheet.evaluate(formula)
    # Nearly everything rests on --nodes, so that is worth saying only of what rests on nothing else.
    basis = [each for each in Basis if each in (bases - {Basis.GIVEN} or bases)]
    return Figure(_tidy(value), unit, formula, basis)


def _tidy(value: float) -> float:
    """Without the noise of floating point, and whole numbers as such."""
    rounded = float(f"{value:.12g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 2**53 else rounded
