"""`meganode bench cells`."""

import enum
from typing import Annotated

import typer

from meganode.cli import values
from meganode.cli.options import KubeBinaries
from meganode.cli.output import Output, OutputOption, print_result
from meganode.cli.up import DirectoryOption, running
from meganode.errors import MeganodeError


class Failure(enum.StrEnum):
    FREEZE = "freeze"
    STOP = "stop"


def cells(
    nodes: Annotated[int, typer.Option(min=1, metavar="N", help="Simulated nodes, in all.")] = 1_000_000,
    cells: Annotated[int, typer.Option(min=3, metavar="N", help="Cells.")] = 10,
    pods: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The gang's pods. [default: a tenth of the nodes]")
    ] = None,
    cell_grace_period: Annotated[
        str, typer.Option(metavar="DURATION", help="How long a cell may be silent before its share moves.")
    ] = "10s",
    failure: Annotated[
        Failure, typer.Option(help="Whether the lost cell is silent, or refuses connections.")
    ] = Failure.FREEZE,
    directory: DirectoryOption = None,
    kube_binaries: KubeBinaries = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Time one gang over many cells and its move from a lost cell, and measure the parent's memory."""
    from dataclasses import replace

    from meganode.bench.cells import benchmark
    from meganode.bench.cells.shape import Shape
    from meganode.sandbox import memory
    from meganode.sandbox.cells import division
    from meganode.sandbox.cells.sandbox import CellsSandbox
    from meganode.sandbox.settings import Settings, choose_nodes

    shape = Shape.of(nodes, cells, pods)
    grace_period_s = values.of("--cell-grace-period", values.duration_s, cell_grace_period)
    if directory and any((directory / "store").glob("*")):
        raise MeganodeError(f"{directory} already holds a cluster; the benchmark needs an empty one")
    settings = Settings(
        **choose_nodes(None, shape.first_pools(), None),
        cells=cells,
        cells_flags=(f"--cell-grace-period={cell_grace_period}",),
        direct=True,
        directory=directory,
        kube_binaries=kube_binaries,
    )
    grown = replace(settings, nodes=nodes, pools=None, pods=shape.pods)
    parts = [division.parent_settings(grown), *division.cell_settings(grown, None)]
    memory.require_room(grown, memory.available_bytes(), parts)
    sandbox = CellsSandbox(settings)
    with running(sandbox, output, stop_is_failure=True) as progress:
        result = benchmark.Benchmark(sandbox, shape, grace_period_s, failure.value, progress.say).run()
    print_result(output, result, lambda result: print(f"\n{benchmark.describe(result)}"))
    if result.faults:
        raise MeganodeError(result.faults[0])
