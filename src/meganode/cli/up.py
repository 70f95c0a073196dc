"""`meganode up`."""

import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from meganode.cli import options
from meganode.cli.fleet_options import with_fleet_options
from meganode.cli.options import Workload
from meganode.cli.output import Output, OutputOption, print_json
from meganode.fleet.options import FleetOptions, complete

if TYPE_CHECKING:
    from meganode.sandbox.sandbox import Sandbox
    from meganode.sandbox.view import View


WorkloadOption = Annotated[
    Workload, typer.Option(help="Identical pods, or many shapes with selectors, spread and affinity.")
]
DirectoryOption = Annotated[
    Path | None,
    typer.Option(
        "--dir",
        metavar="DIR",
        help="Where the cluster lives. [default: a temporary directory]",
        readable=False,
    ),
]


def _flags_of(program: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        f"--{program}-arg", metavar="FLAG", help=f"A flag for {program}, as --name=value. Repeatable."
    )
    return option


@with_fleet_options(in_up=True)
def up(
    nodes: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Simulated nodes. [default: as many as DIR had, or 100]"),
    ] = None,
    pools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Node pools instead. [default: those that DIR had]")
    ] = None,
    pods: Annotated[
        int, typer.Option(min=0, metavar="N", help="Pods to create once the nodes are ready.")
    ] = 0,
    workload: WorkloadOption = Workload.UNIFORM,
    manifests: Annotated[
        list[Path] | None,
        typer.Option(
            "--filename", "-f", metavar="MANIFEST", help="Manifests to apply, or a dump to load. Repeatable."
        ),
    ] = None,
    multiply: Annotated[
        int, typer.Option(min=1, metavar="N", help="Load N times the nodes and workloads of a dump.")
    ] = 1,
    directory: DirectoryOption = None,
    exit_when_done: Annotated[
        bool, typer.Option("--exit", help="Stop once all pods run, and fail if they do not.")
    ] = False,
    stall_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="With --exit, how long no pod may make progress.")
    ] = 30,
    direct: Annotated[
        bool, typer.Option("--direct", help="The scheduler and the nodes use the store, not kube-apiserver.")
    ] = False,
    api_server: Annotated[
        bool, typer.Option("--api-server", help="With --direct, add kubectl's API and the controllers.")
    ] = False,
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="Use a store that is already running.")
    ] = None,
    store_shards: Annotated[
        bool, typer.Option("--store-shards", help="Run a store each for Leases, Events, Nodes and Pods.")
    ] = False,
    gateway: Annotated[
        bool, typer.Option("--gateway", help="Put the gateway in front of kube-apiserver, for all.")
    ] = False,
    scheduler_shards: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Run the scheduler as N shards that share the nodes."),
    ] = None,
    scheduler_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A KubeSchedulerConfiguration.")
    ] = None,
    kubelets: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Real nodes, which run containers. Needs root. [default: as DIR had, or 0]",
        ),
    ] = None,
    kubelet_images: Annotated[
        list[Path] | None,
        typer.Option("--kubelet-image", metavar="ARCHIVE", help="Images for the real nodes. Repeatable."),
    ] = None,
    cells: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Divide the nodes among N clusters under a parent. [default: as DIR had, or 0]",
        ),
    ] = None,
    cells_args: Annotated[
        list[str] | None,
        typer.Option(
            "--cells-arg", metavar="FLAG", help="A flag for `cells serve`, as --name=value. Repeatable."
        ),
    ] = None,
    kube_binaries: options.KubeBinaries = None,
    kube_apiserver_args: Annotated[list[str] | None, _flags_of("kube-apiserver")] = None,
    kube_controller_manager_args: Annotated[list[str] | None, _flags_of("kube-controller-manager")] = None,
    kubelet_args: Annotated[list[str] | None, _flags_of("kubelet")] = None,
    kube_proxy_args: Annotated[list[str] | None, _flags_of("kube-proxy")] = None,
    thresholds: options.Thresholds = None,
    output: OutputOption = Output.TEXT,
    **fleet_options: Unpack[FleetOptions],
) -> None:
    """Run a Kubernetes cluster with simulated nodes on this machine."""
    from meganode.sandbox import kube_flags, view
    from meganode.sandbox.api import sandbox_for
    from meganode.sandbox.report.thresholds import require_met
    from meganode.sandbox.settings import (
        Settings,
        choose_cells,
        choose_kubelets,
        choose_nodes,
        read_scheduler_config,
    )

    settings = Settings(
        **choose_nodes(nodes, pools, directory),
        pods=pods,
        workload=workload.value,
        manifests=tuple(manifests or ()),
        multiply=multiply,
        nodes_are_default=nodes is None and pools is None,
        directory=directory,
        direct=direct,
        api_server=api_server,
        store_url=store,
        kube_binaries=kube_binaries,
        stall_timeout_s=stall_timeout,
        store_shards=store_shards,
        gateway=gateway,
        scheduler_shards=scheduler_shards,
        scheduler_config=read_scheduler_config(scheduler_config),
        kube_flags=kube_flags.normalized(
            kube_apiserver_args, kube_controller_manager_args, kubelet_args, kube_proxy_args
        ),
        kubelets=choose_kubelets(kubelets, directory),
        kubelet_images=tuple(kubelet_images or ()),
        cells=choose_cells(cells, directory),
        cells_flags=kube_flags.for_cells(cells_args),
        thresholds=tuple(thresholds or ()),
        fleet=complete(fleet_options, in_up=True),
    )
    sandbox = sandbox_for(settings)
    try:
        with running(sandbox, output, stop_is_failure=exit_when_done) as progress:
            sandbox.start()
            if exit_when_done:
                sandbox.wait_for_pods()
            else:
                progress.say(view.usage(sandbox))
                sandbox.stay_up()
    finally:
        if sandbox.report is not None and output is Output.JSON:
            print_json(sandbox.report)
        elif sandbox.report is not None:
            print(f"\n{view.summary(sandbox.report)}", flush=True)
    if sandbox.report is not None:
        require_met(sandbox.report)


@contextmanager
def running(sandbox: "Sandbox", output: Output, *, stop_is_failure: bool) -> Iterator["View"]:
    """Enters the sandbox, shows its progress and lets a signal stop it."""
    from meganode.sandbox.view import open_view

    stream = sys.stderr if output is Output.JSON else sys.stdout
    with (
        _stopping_on_signals(is_failure=stop_is_failure),
        open_view(sandbox.settings, stream) as view,
        sandbox,
    ):
        sandbox.on_sample, sandbox.on_notice = view.show, view.say
        yield view


class _Stop(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def _stopping_on_signals(*, is_failure: bool) -> Iterator[None]:
    """Unwinds the block on Ctrl-C, SIGTERM or a hang-up."""

    last_stop = -math.inf

    def stop(signal_number: int, _: object) -> None:
        nonlocal last_stop
        # `timeout` and its like signal twice at once. Only a later repeat means "do not wait".
        if time.monotonic() - last_stop > 1:
            last_stop = time.monotonic()
            raise _Stop(signal_number)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, stop)
    try:
        yield
    except _Stop as stopped:
        if is_failure:
            raise typer.Exit(128 + stopped.signal_number) from None
