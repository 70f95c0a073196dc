"""`meganode cells status`, `cordon`, `uncordon`, `drain` and `upgrade`."""

import re
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from meganode.cli import values
from meganode.cli.options import Kubeconfig
from meganode.cli.output import Output, OutputOption, print_result, say

if TYPE_CHECKING:
    from meganode.cells.operations.session import Session
    from meganode.cells.settings import Settings

_Result = TypeVar("_Result")

CellArgument = Annotated[str, typer.Argument(metavar="CELL", help="The name of its ClusterProfile.")]
AllowExec = Annotated[
    bool, typer.Option("--allow-kubeconfig-exec", help="Run the exec plugins that cells' kubeconfigs name.")
]
AllowFiles = Annotated[
    bool, typer.Option("--allow-kubeconfig-files", help="Read the files that cells' kubeconfigs name.")
]


def _duration(meaning: str) -> Any:
    return typer.Option(metavar="DURATION", help=meaning)


def status(
    kubeconfig: Kubeconfig = None,
    request_timeout: Annotated[str, _duration("How long to wait for each answer.")] = "5s",
    allow_kubeconfig_exec: AllowExec = False,
    allow_kubeconfig_files: AllowFiles = False,
    output: OutputOption = Output.TEXT,
) -> None:
    """Show every cell, its share of each workload, and the waves and upgrades under way."""
    from dataclasses import replace

    from meganode.cells.operations import status, text

    timeout_s = values.of("--request-timeout", values.duration_s, request_timeout)
    settings = _settings(allow_kubeconfig_exec, allow_kubeconfig_files)
    result = _run(kubeconfig, settings, lambda session: status.read(replace(session, timeout_s=timeout_s)))
    print_result(output, result, lambda result: print(text.describe(result)))


def cordon(cell: CellArgument, kubeconfig: Kubeconfig = None) -> None:
    """Give a cell no new work. What runs there stays."""
    from meganode.cells.operations import drain

    _run(kubeconfig, _settings(), lambda session: drain.cordon(session, cell))
    print(f"{cell} is cordoned")


def uncordon(
    cell: CellArgument,
    kubeconfig: Kubeconfig = None,
    rebalance: Annotated[
        bool, typer.Option("--rebalance", help="Divide every Deployment anew, so that replicas move back.")
    ] = False,
) -> None:
    """Undo a cordon or a drain."""
    from meganode.cells.operations import drain

    _run(kubeconfig, _settings(), lambda session: drain.uncordon(session, cell, rebalances=rebalance))
    print(f"{cell} is uncordoned")


def drain(
    cell: CellArgument,
    kubeconfig: Kubeconfig = None,
    timeout: Annotated[str, _duration("How long to wait for its work to run elsewhere.")] = "5m",
    force: Annotated[
        bool, typer.Option("--force", help="Stop its Jobs even if the other cells have no room for them.")
    ] = False,
    allow_kubeconfig_exec: AllowExec = False,
    allow_kubeconfig_files: AllowFiles = False,
) -> None:
    """Cordon a cell, move its work to the others, and wait until it runs there."""
    from meganode.cells.operations import drain

    timeout_s = values.of("--timeout", values.duration_s, timeout)
    _run(
        kubeconfig,
        _settings(allow_kubeconfig_exec, allow_kubeconfig_files),
        lambda session: drain.drain(session, cell, timeout_s, force=force),
        "Interrupted. A drain that has begun goes on until `meganode cells uncordon` calls it off.",
    )
    print(f"{cell} is drained")


def upgrade(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND [ARG]...",
            help="It is run for each cell, without a shell, with MEGANODE_CELL and KUBECONFIG set.",
        ),
    ],
    kubeconfig: Kubeconfig = None,
    cells: Annotated[
        list[str] | None,
        typer.Option("--cell", metavar="CELL", help="Only these, in this order. [default: all, by name]"),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="CELL", help="Neither upgrade nor check this cell. Repeatable."),
    ] = None,
    drain: Annotated[bool, typer.Option("--drain", help="Empty each cell first.")] = False,
    bake_time: Annotated[str, _duration("How long a cell must stay healthy before the next.")] = "1m",
    command_timeout: Annotated[str, _duration("How long the command may run for one cell.")] = "1h",
    health_timeout: Annotated[str, _duration("How long a cell has to be healthy after it.")] = "5m",
    drain_timeout: Annotated[str, _duration("How long a drain may take.")] = "5m",
    tolerance: Annotated[
        str,
        typer.Option(metavar="PERCENT", help="Of the nodes, and of a Deployment's pods, that may be down."),
    ] = "1%",
    name: Annotated[str, typer.Option(help="Tells apart upgrades that have the same command.")] = "",
    restart: Annotated[bool, typer.Option("--restart", help="Forget which cells are done.")] = False,
    allow_kubeconfig_exec: AllowExec = False,
    allow_kubeconfig_files: AllowFiles = False,
) -> None:
    """Run a command for one cell at a time, and stop at the first cell that does not stay healthy.

    After an interruption, the same command line resumes.
    """
    from meganode.cells.operations import upgrade
    from meganode.cells.operations.command import Command

    if len(name) > 253 or not name.isprintable():
        raise typer.BadParameter("it must be at most 253 printable characters", param_hint="'--name'")
    options = upgrade.Options(
        command=command,
        name=name,
        cells=values.items(",".join(cells or ())) or cells or (),
        ignored=values.items(",".join(ignore or ())),
        restart=restart,
        drain=drain,
        drain_timeout_s=values.of("--drain-timeout", values.duration_s, drain_timeout),
        health_timeout_s=values.of("--health-timeout", values.duration_s, health_timeout),
        bake_s=0 if bake_time in ("0", "0s") else values.of("--bake-time", values.duration_s, bake_time),
        tolerance=values.of("--tolerance", _share, tolerance),
    )
    settings = _settings(allow_kubeconfig_exec, allow_kubeconfig_files)
    run = Command(command, values.of("--command-timeout", values.duration_s, command_timeout), settings)
    record = _run(
        kubeconfig,
        settings,
        lambda session: upgrade.upgrade(session, options, run),
        "Interrupted. Run the same command to resume.",
    )
    print(f"Upgraded {', '.join(record.done)}")


def _share(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)?%", text):
        raise typer.BadParameter(f"{text!r} is not a percentage below 100, such as 1% or 0.5%")
    return float(text[:-1]) / 100


def _settings(allows_exec: bool = False, allows_files: bool = False) -> "Settings":
    from meganode.cells.settings import Settings

    # These commands only read a cell, so a direct one bypasses no admission.
    return Settings(
        allow_kubeconfig_exec=allows_exec, allow_kubeconfig_files=allows_files, allow_direct_cells=True
    )


def _run(
    kubeconfig: Path | None,
    settings: "Settings",
    work: "Callable[[Session], Awaitable[_Result]]",
    if_interrupted: str = "Interrupted.",
) -> _Result:
    """A signal cancels the work, which unwinds, and gives the status that a shell would."""
    import asyncio

    from meganode.cells.operations.session import open_session
    from meganode.cells.operations.text import printable
    from meganode.errors import MeganodeError

    signals: list[int] = []

    async def main() -> _Result:
        task = asyncio.current_task()

        def stop(number: int) -> None:
            if task and not signals:  # A second would cut short the ending of the operator's command.
                signals.append(number)
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        async with open_session(kubeconfig, settings, lambda text: say(printable(text))) as session:
            return await work(session)

    try:
        return asyncio.run(main())
    except MeganodeError as error:
        raise MeganodeError(printable(str(error))) from None
    except asyncio.CancelledError:
        say(if_interrupted)
        raise typer.Exit(128 + signals[0]) from None
