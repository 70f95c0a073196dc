"""The command line: parsing and printing only.

Each command's module imports the code behind it inside its function, so that `--help` stays quick.
"""

import sys
from typing import NoReturn

import typer

from meganode.cli import (
    bench,
    cells,
    controller,
    fleet,
    gateway,
    migrate,
    net,
    place,
    plan,
    restore,
    scheduler,
    store,
    tenants,
    up,
)
from meganode.errors import MeganodeError

# Without rich's markup, help appears sooner, and brackets in it stay text.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(up.up)
app.command(hidden=True)(gateway.api_proxy)
app.command()(place.place)
app.command()(plan.plan)
app.command()(scheduler.scheduler)
app.command(cls=controller.ControllerCommand)(controller.controller)
app.command(cls=store.StoreCommand)(store.store)
app.command()(gateway.gateway)
app.command()(gateway.haproxy_ca)
app.command()(restore.restore)
app.add_typer(fleet.app, name="fleet")
app.add_typer(cells.app, name="cells")
app.add_typer(net.app, name="net")
app.add_typer(bench.app, name="bench")
app.add_typer(migrate.app, name="migrate")
app.add_typer(tenants.app, name="tenants")


@app.callback(invoke_without_command=True)
def _describe(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", help="Print the version and exit."),
) -> None:
    """A Kubernetes control plane for a million nodes."""
    if version:
        from importlib import metadata

        print(f"meganode {metadata.version('meganode')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> NoReturn:
    try:
        status = app(prog_name="meganode", standalone_mode=False)
    except typer.TyperException as error:
        _fail(" ".join(error.format_message().split()), error.exit_code)
    except MeganodeError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
    sys.exit(status if isinstance(status, int) else 0)


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"meganode: {message}", file=sys.stderr)
    sys.exit(status)
