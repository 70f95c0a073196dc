"""`meganode fleet`, whose commands are in `drive.py`."""

from pathlib import Path
from typing import Annotated, Unpack

import typer

from meganode.cli import drive
from meganode.cli.fleet_options import with_fleet_options
from meganode.cli.options import Workload
from meganode.cli.service import run_service
from meganode.errors import MeganodeError
from meganode.fleet.options import FleetOptions, complete

app = typer.Typer(rich_markup_mode=None)
app.add_typer(drive.app)

_COUNT_MAX = 10_000_000


@app.callback(invoke_without_command=True)
@with_fleet_options(in_up=False)
def fleet(
    context: typer.Context,
    kubeconfig: drive.Kubeconfig = None,
    store: drive.Store = None,
    nodes: Annotated[int, typer.Option(min=0, max=_COUNT_MAX, help="How many nodes to register.")] = 0,
    pools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Register these node pools instead.")
    ] = None,
    name: drive.Name = "node",
    subnet: Annotated[
        str, typer.Option(metavar="K/N", help="Take addresses only from the Kth of N parts of each range.")
    ] = "1/1",
    pods: Annotated[
        int, typer.Option(min=0, max=_COUNT_MAX, help="Pods to create once the nodes are ready.")
    ] = 0,
    workload: Annotated[Workload, typer.Option(help="The sort of pods.")] = Workload.UNIFORM,
    kubernetes_version: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION", help="What nodes report, such as 1.37. By default, the API server's."
        ),
    ] = None,
    adopt_kwok: Annotated[bool, typer.Option(help="Also run the nodes that are annotated for KWOK.")] = True,
    taint: Annotated[
        bool | None,
        typer.Option(
            "--taint/--no-taint",
            help="Keep pods off the nodes unless they tolerate it. [default: if the cluster is real]",
            show_default=False,
        ),
    ] = None,
    kubelet_watches: Annotated[
        bool, typer.Option("--kubelet-watches", help="Hold a kubelet's five watches for each node.")
    ] = False,
    gateway_kubeconfig: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Renew Leases at this gateway, as a front proxy for each node."),
    ] = None,
    node_identities: Annotated[
        bool,
        typer.Option(
            "--node-identities", help="Send a node's other requests to that gateway too, in the node's name."
        ),
    ] = False,
    hidden_collections: Annotated[
        bool,
        typer.Option(
            "--hidden-collections", help="kube-apiserver cannot list pods, so delete them as the fleet."
        ),
    ] = False,
    spare_real_cluster: Annotated[
        bool,
        typer.Option("--spare-real-cluster", help="Simulate no volumes or load balancers in a real cluster."),
    ] = False,
    stats_fd: Annotated[
        int | None, typer.Option(min=0, metavar="FD", help="Write counters there each second, as JSON lines.")
    ] = None,
    **fleet_options: Unpack[FleetOptions],
) -> None:
    """Simulate nodes, and run the pods that are bound to them."""
    if context.invoked_subcommand:
        # They would be ignored, and the command would go to some other cluster or draw by another seed.
        sources = filter(None, map(context.get_parameter_source, context.params))
        if any(source.name == "COMMANDLINE" for source in sources):
            raise MeganodeError(f"put the options after `{context.invoked_subcommand}`")
        return
    import gc
    from contextlib import nullcontext
    from dataclasses import replace

    from meganode.fleet import builtin
    from meganode.fleet.configure import configure, parsed
    from meganode.fleet.fleet import Fleet
    from meganode.fleet.ipam import parse_subnet
    from meganode.fleet.nodes.adoption_record import record_selection
    from meganode.fleet.nodes.scaling import with_stored_sizes
    from meganode.fleet.progress import Progress
    from meganode.fleet.settings import Settings
    from meganode.kube.client.connect import open_cluster, open_gateway
    from meganode.kube.pools import check_name, read_pools
    from meganode.kube.types.versions import parse_minor

    if pools and nodes:
        raise MeganodeError("give --nodes or --pools, not both")
    if pools and workload is Workload.MIXED:
        raise MeganodeError("the mixed workload is made for the shapes of --nodes, not for --pools")
    stated = None if kubernetes_version is None else parse_minor(kubernetes_version)
    progress = Progress(stats_fd)
    parsed("--name", check_name, name)
    options = complete(fleet_options, in_up=False)
    inventory = read_pools(pools) if pools else builtin.nodes(name, nodes)
    settings = Settings(
        inventory=inventory,
        name=name,
        subnet=parsed("--subnet", parse_subnet, subnet),
        adopt_kwok=adopt_kwok,
        taint=taint,
        kubelet_watches=kubelet_watches,
        node_identities=node_identities,
        hidden_collections=hidden_collections,
        spare_real_cluster=spare_real_cluster,
    )
    settings = configure(settings, options)
    own_pods = builtin.pods(name, pods, workload, len(inventory.shape), options["seed"])
    settings = replace(settings, workload=own_pods)

    async def main() -> None:
        async with (
            open_cluster(kubeconfig=kubeconfig, store=store) as cluster,
            open_gateway(gateway_kubeconfig) if gateway_kubeconfig else nullcontext() as gateway,
        ):
            minor = stated or await cluster.server_version() or settings.minor
            await record_selection(cluster, name, settings.adopted)
            running = Fleet(
                cluster, await with_stored_sizes(cluster, replace(settings, minor=minor)), gateway
            )
            # The cycle collector need not walk the tables of names again and again.
            gc.freeze()
            await running.run(progress.report)

    run_service(main)


@app.command("render-nodes")
def render_nodes(
    template: Annotated[Path, typer.Argument(metavar="FILE", help="Has a KwokctlResource named node.")],
    replicas: Annotated[int, typer.Option(min=1, max=_COUNT_MAX, help="How many nodes.")] = 1,
    name: Annotated[str, typer.Option(help="They are named NAME-000000 and so on.")] = "node",
) -> None:
    """Print Nodes made from one of KWOK's node templates, for kubectl or `up -f`."""
    import asyncio
    import json

    from meganode.fleet.kwok import node_template
    from meganode.runtime.clock import REAL_CLOCK

    async def main() -> None:
        async for node in node_template.render_nodes(str(template), name, replicas, REAL_CLOCK):
            print(json.dumps(node))

    asyncio.run(main())
