"""`meganode bench cells`, at a size that shows it works but measures nothing."""

import json

import pytest

from meganode.bench.cells.shape import Shape
from meganode.errors import MeganodeError
from meganode.sizing.calibration import calibrate
from tests.support.cli import meganode


@pytest.mark.parametrize("cells", [3, 4, 5, 10])
def test_the_gang_needs_several_cells_and_can_do_without_one(cells):
    for pods in (32, 33, 47, 999, 100_000):
        shape = Shape.of(1_200_000, cells, pods)
        assert (shape.span - 1) * shape.gpu_nodes < pods <= shape.span * shape.gpu_nodes
        assert 2 <= shape.span < cells


@pytest.mark.parametrize("sizes", [(1001, 10, None), (100, 10, None), (1000, 10, 1), (1000, 10, 900)])
def test_sizes_that_cannot_work_are_refused(sizes):
    with pytest.raises(MeganodeError, match=r"--nodes|--pods"):
        Shape.of(*sizes)


@pytest.mark.slow
def test_a_gang_spans_cells_and_moves_from_a_lost_one(tmp_path):
    flags = [
        "--nodes=120",
        "--cells=3",
        "--cell-grace-period=1s",
        "--failure=stop",
        "--dir",
        tmp_path / "d",
        "-ojson",
    ]
    result = meganode("bench", "cells", *flags)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    failover = report["failover"]
    assert (report["memory_at_a_tenth"]["nodes"], report["memory_at_all"]["nodes"]) == (15, 120)
    assert sum(report["shares"].values()) == sum(failover["shares"].values()) == 12
    assert failover["cell"] in report["shares"].keys() - failover["shares"].keys()
    (run := tmp_path / "run.json").write_text(result.stdout)
    assert "serve_base_memory" in calibrate([run])
