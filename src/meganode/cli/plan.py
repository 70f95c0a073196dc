"""`meganode plan`."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from meganode.cli import values
from meganode.cli.output import print_json


class Format(enum.StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"
    JSON = "json"


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def plan(
    nodes: Annotated[str, _option("N", "How many nodes: 5000, 250k, 1M or 1,000,000.")],
    pods_per_node: Annotated[str | None, _option("N", "On average. [default: 1]")] = None,
    heartbeat: Annotated[
        str | None, _option("TIME", "How often a node renews its Lease. [default: 10s]")
    ] = None,
    churn: Annotated[str | None, _option("N", "Pods replaced a second. [default: each pod, hourly]")] = None,
    node_size: Annotated[str | None, _option("SIZE", "A stored Node, such as 55kB.")] = None,
    pod_size: Annotated[str | None, _option("SIZE", "A stored Pod.")] = None,
    lease_size: Annotated[str | None, _option("SIZE", "A stored Lease.")] = None,
    api_memory_per_node: Annotated[
        str | None, _option("SIZE", "An API server's memory for each node. Published: 0.27MB to 9.3MB.")
    ] = None,
    machine_cores: Annotated[str | None, _option("N", "Of a control-plane machine. [default: 192]")] = None,
    machine_memory: Annotated[
        str | None, _option("SIZE", "Of a control-plane machine. [default: 768GiB]")
    ] = None,
    cells: Annotated[str | None, _option("K", "Also size K cells and their parent.")] = None,
    calibrate: Annotated[
        list[Path] | None, _option("FILE", "Take constants from `meganode bench NAME -o json`. Repeatable.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="Fix any constant or figure of the plan. Repeatable."
        ),
    ] = None,
    output: Annotated[Format, typer.Option("--output", "-o", help="The format of the plan.")] = Format.TEXT,
) -> None:
    """Estimate what a cluster will need, with stock Kubernetes and with meganode."""
    from meganode.sizing import calibration, document
    from meganode.sizing.plan import make_plan

    flags = {
        "pods_per_node": pods_per_node,
        "heartbeat": heartbeat,
        "churn": churn,
        "node_size": node_size,
        "pod_size": pod_size,
        "lease_size": lease_size,
        "api_memory_per_node": api_memory_per_node,
        "machine_cores": machine_cores,
        "machine_memory": machine_memory,
    }
    given = {"nodes": float(values.of("--nodes", values.count, nodes))}
    for name, text in flags.items():
        if text is not None:
            given[name] = _value(f"--{name.replace('_', '-')}", name, text)
    for setting in settings or ():
        name, has_value, text = setting.partition("=")
        if not has_value or name in given:
            problem = f"{name} is given twice" if has_value else f"{setting!r} is not NAME=VALUE"
            raise typer.BadParameter(problem, param_hint="'--set'")
        given[name] = _value(f"--set {name}", name, text)
    cell_count = None if cells is None else values.of("--cells", values.count, cells)
    result = make_plan(given, calibration.calibrate(calibrate or ()), cell_count)
    if output is Format.JSON:
        print_json(result)
    else:
        print(document.markdown(result) if output is Format.MARKDOWN else document.text(result))


def _value(option: str, name: str, text: str) -> float:
    from meganode.sizing.plan import unit_of
    from meganode.sizing.units import Unit

    match unit_of(name):
        case None:
            raise typer.BadParameter(
                f"the plan has no constant or figure named {name!r}", param_hint="'--set'"
            )
        case Unit.SECONDS:
            return values.of(option, values.seconds, text)
        case Unit.BYTES | Unit.MEMORY:
            return values.of(option, values.size, text)
    return values.of(option, values.number, text)
