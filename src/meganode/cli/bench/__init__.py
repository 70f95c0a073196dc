"""`meganode bench`: a file for each benchmark."""

import typer

from meganode.cli.bench import (
    api,
    cells,
    failover,
    fleet,
    gateway,
    heartbeats,
    kubectl,
    million,
    network,
    scheduler,
    store,
    tenants,
)
from meganode.cli.service import unwind_on_sigterm

app = typer.Typer(rich_markup_mode=None)
app.command()(million.million)
app.command()(kubectl.kubectl)
app.command()(api.api)
app.command()(store.store)
app.command()(tenants.tenants)
app.command()(scheduler.scheduler)
app.command()(failover.failover)
app.command()(gateway.gateway)
app.command()(heartbeats.heartbeats)
app.command()(fleet.fleet)
app.command()(network.network)
app.command()(cells.cells)


@app.callback(invoke_without_command=True)
def _bench(context: typer.Context) -> None:
    """Measure meganode on this machine."""
    unwind_on_sigterm()  # The servers' files may be gigabytes.
    if context.invoked_subcommand is None:
        print(context.get_help())
