"""The built-in constants, against the runs of `meganode bench` that they come from.

After adding a run as runs/api*.json, or replacing runs/cells.json, these tests print what to change.
"""

import json
from pathlib import Path

import pytest
from pytest import approx

from meganode.sizing import document
from meganode.sizing.calibration import calibrate
from meganode.sizing.constants import CONSTANTS, Basis
from meganode.sizing.plan import make_plan
from meganode.sizing.units import Unit

RUNS = Path(__file__).with_name("runs")
MANUAL = Path(__file__).parents[2] / "docs/trying/plan.md"


def hold_nodes(run):
    return (json.loads(run.read_text()).get("hold") or {"nodes": 0})["nodes"]


def source_line(bench, name, value):
    built_in = CONSTANTS[name]
    is_time = built_in.unit is Unit.SECONDS and value < 0.1
    number = f"{float(f'{value * (1e6 if is_time else 1):.3g}'):_}".removesuffix(".0") + " * _US" * is_time
    source = f"bench {bench}: {built_in.source.removeprefix(f'bench {bench}: ')}"
    return f'    "{name}": _measured({number}, Unit.{built_in.unit.name}, "{source}"),'


@pytest.mark.parametrize("bench", ["api", "cells"])
def test_each_constant_is_that_of_the_largest_run_that_gives_it(bench):
    found = {}
    for run in sorted(RUNS.glob(f"{bench}*.json"), key=hold_nodes):
        found |= calibrate([run])
    assert found.keys() >= {
        name for name, each in CONSTANTS.items() if each.source.startswith(f"bench {bench}")
    }
    outdated = [
        source_line(bench, name, each.value)
        for name, each in found.items()
        if (CONSTANTS[name].value, CONSTANTS[name].basis) != (approx(each.value, rel=0.01), Basis.MEASURED)
    ]
    assert not outdated, "\n".join(["Put these in src/meganode/sizing/constants.py:", *outdated])


def test_the_manual_quotes_the_plan_for_a_million_nodes():
    summary = "".join(document.text(make_plan({"nodes": 1e6})).rpartition("Summary")[1:])
    is_quoted = summary in MANUAL.read_text()
    assert is_quoted, f"Put this in {MANUAL}:\n{summary}"
