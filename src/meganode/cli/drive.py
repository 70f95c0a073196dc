"""The commands of `meganode fleet` that drive a running cluster: scale, fail, revive, wait and report."""

import enum
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from meganode.cli import options, values
from meganode.cli.output import Output, OutputOption, print_json
from meganode.errors import MeganodeError

if TYPE_CHECKING:
    from meganode.fleet.driver import Driver

app = typer.Typer(rich_markup_mode=None)

Kubeconfig = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The cluster to join. By default, the one that kubectl would use."),
]
Store = Annotated[
    str | None, typer.Option(metavar="URL", help="Direct mode: write to this store, not to an API server.")
]
Name = Annotated[str, typer.Option(help="The fleet's name. It owns the nodes that are annotated with it.")]
_DIRECTORY = typer.Option("--dir", metavar="DIR", help="The cluster that `meganode up --dir DIR` runs.")
_Directory = Annotated[Path | None, _DIRECTORY]
_Selector = Annotated[
    str, typer.Option("--selector", "-l", help="Only those with these labels.", show_default=False)
]
_Timeout = Annotated[str, typer.Option(metavar="DURATION", help="When to give up.")]


class _Kind(enum.StrEnum):
    PODS = "pods"
    NODES = "nodes"


class _CellAction(enum.StrEnum):
    STOP = "stop"
    FREEZE = "freeze"
    START = "start"


@app.command()
def scale(
    arguments: Annotated[list[str], typer.Argument(metavar="[POOL] SIZE", show_default=False)],
    directory: _Directory = None,
    kubeconfig: Kubeconfig = None,
    store: Store = None,
    name: Name = "node",
    timeout: _Timeout = "5m",
) -> None:
    """Grow or shrink a pool, or without one the nodes of --nodes."""
    if len(arguments) > 2:
        raise typer.BadParameter("give one pool and its size")
    pool, size = arguments[0] if len(arguments) == 2 else None, values.of("SIZE", values.count, arguments[-1])
    _driver(directory, kubeconfig, store, name).scale(size, pool, timeout=_seconds(timeout))
    print(f"the pool {pool or name} has {_nodes(size)}")


@app.command("revive", help="Bring failed nodes back.")
@app.command("fail", help="Make nodes go silent, as if they had lost power.")
def _fail_or_revive(
    context: typer.Context,
    nodes: Annotated[list[str] | None, typer.Argument(metavar="[NODE]...", show_default=False)] = None,
    zones: Annotated[
        list[str] | None, typer.Option("--zone", help="Every node in this zone. Repeatable.")
    ] = None,
    racks: Annotated[
        list[str] | None, typer.Option("--rack", help="Every node in this rack. Repeatable.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Every node of the fleet.")] = False,
    pools: Annotated[
        list[str] | None, typer.Option("--pool", help="Only those in this pool. Repeatable.")
    ] = None,
    selector: _Selector = "",
    count: Annotated[int | None, typer.Option(min=0, metavar="N", help="Draw so many of them.")] = None,
    fraction: Annotated[float | None, typer.Option(metavar="0..1", help="Draw this share of them.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Seeds the draw. [default: DIR's, or 0]")
    ] = None,
    directory: _Directory = None,
    kubeconfig: Kubeconfig = None,
    store: Store = None,
    name: Name = "node",
    adopt_kwok: Annotated[bool, typer.Option(help="Count the nodes annotated for KWOK as its own.")] = True,
    output: OutputOption = Output.TEXT,
) -> None:
    chooses = bool(nodes or zones or racks or pools or selector) or (count, fraction) != (None, None)
    if every == chooses:
        raise MeganodeError(
            "name a node, or give --zone, --rack, --pool, --selector, --count or --fraction; or --all alone"
        )
    failed = context.info_name == "fail"
    driver = _driver(directory, kubeconfig, store, name, adopt_kwok)
    chosen = (driver.fail if failed else driver.revive)(
        *nodes or (),
        zone=zones or (),
        rack=racks or (),
        pool=pools or (),
        selector=selector,
        count=count,
        fraction=1 if every else fraction,
        seed=seed,
    )
    if output is Output.JSON:
        print_json({"nodes": chosen})
    else:
        print(f"{'failed' if failed else 'revived'} {_nodes(len(chosen))}")


@app.command()
def cell(
    action: Annotated[_CellAction, typer.Argument(metavar="stop|freeze|start", show_default=False)],
    name: Annotated[str, typer.Argument(metavar="CELL", show_default=False)],
    directory: Annotated[Path, _DIRECTORY],
    timeout: _Timeout = "5m",
) -> None:
    """Stop or freeze a whole cell of `meganode up --cells`, or bring it back."""
    from meganode.sandbox.api import Cluster

    cells = Cluster(directory).cells
    if name not in cells:
        has = f"only {', '.join(cells)}" if cells else "since it was started without --cells"
        raise MeganodeError(f"the cluster in {directory} has no cell named {name!r}, {has}")
    getattr(cells[name], action.value)(timeout=_seconds(timeout))
    print(f"{name} is {cells[name].state}")


@app.command()
def wait(
    kind: Annotated[_Kind, typer.Argument(metavar="[pods|nodes]", show_default=False)] = _Kind.PODS,
    selector: _Selector = "",
    field_selector: Annotated[
        str, typer.Option(help="Only those with these fields.", show_default=False)
    ] = "",
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="Only the pods of this one.", show_default=False)
    ] = "",
    state: Annotated[
        str | None,
        typer.Option(
            help="Pods: ready, running, scheduled, unschedulable, succeeded, failed, terminating or gone. "
            "Nodes: ready, not-ready or gone. [default: ready]"
        ),
    ] = None,
    count: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="At least so many; 0 means none. [default: all]")
    ] = None,
    timeout: _Timeout = "5m",
    directory: _Directory = None,
    kubeconfig: Kubeconfig = None,
    store: Store = None,
) -> None:
    """Wait until pods or nodes are in a state. With --dir, wait for the cluster to start, too."""
    if namespace and kind is _Kind.NODES:
        raise MeganodeError("nodes have no namespace")
    if directory:
        # On a busy machine the import alone would use up a short timeout.
        import meganode.sandbox.api  # noqa: F401
    timeout_s, started_at = _seconds(timeout), time.monotonic()
    driver = _driver(directory, kubeconfig, store, start_timeout_s=timeout_s)
    left_s = max(0, timeout_s - int(time.monotonic() - started_at))
    asked: dict[str, Any] = {
        "count": count,
        "state": state or (None if kind is _Kind.PODS else "ready"),
        "field_selector": field_selector,
    }
    if kind is _Kind.PODS:
        driver.wait_for_pods(selector, namespace=namespace, timeout=left_s, **asked)
    else:
        driver.wait_for_nodes(selector, timeout=left_s, **asked)


@app.command()
def report(
    directory: Annotated[Path, _DIRECTORY],
    output: OutputOption = Output.TEXT,
    thresholds: options.Thresholds = None,
) -> None:
    """Print the report of a cluster that `meganode up` runs, as it is now."""
    import msgspec

    from meganode.sandbox import view
    from meganode.sandbox.api import Cluster
    from meganode.sandbox.report.report import Report
    from meganode.sandbox.report.thresholds import judged, parse_all, require_met

    current = msgspec.convert(Cluster(directory).report(), Report, str_keys=True)
    if thresholds:
        current = judged(current, parse_all(thresholds))
    if output is Output.JSON:
        print_json(current)
    else:
        print(view.summary(current))
    if thresholds:
        require_met(current)


def _driver(
    directory: Path | None,
    kubeconfig: Path | None,
    store: str | None,
    name: str = "node",
    adopt_kwok: bool = True,
    start_timeout_s: float = 0,
) -> "Driver":
    if directory is None:
        from meganode.fleet.driver import Driver

        return Driver(kubeconfig=kubeconfig, store=store, name=name, adopt_kwok=adopt_kwok)
    if kubeconfig or store or name != "node" or not adopt_kwok:
        raise MeganodeError("--dir cannot go with --kubeconfig, --store, --name or --no-adopt-kwok")
    from meganode.sandbox.api import Cluster

    return Cluster(directory, timeout=start_timeout_s)


def _seconds(timeout: str) -> float:
    return 0 if timeout in ("0", "0s") else values.of("--timeout", values.seconds, timeout)


def _nodes(count: int) -> str:
    return f"{count:,} node{'s' * (count != 1)}"
