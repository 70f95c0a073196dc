"""`meganode restore`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from meganode.cli import store_client
from meganode.cli.output import Output, OutputOption, print_json
from meganode.cli.store_client import CaCert, Cert, Key, Replace


def restore(
    file: Annotated[Path, typer.Argument(help="What `etcdctl snapshot save` wrote.")],
    data_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="A new or empty directory.")] = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Restore into this tenant of a running store instead.")
    ] = None,
    endpoints: Annotated[
        str | None, typer.Option(metavar="URL[,URL...]", help="With --tenant: any members of the store.")
    ] = None,
    replace: Replace = False,
    bump_revision: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=10**17,
            help="Added to the revision, so that none is used twice. [default: microseconds since 2026]",
        ),
    ] = None,
    allow_empty: Annotated[
        bool, typer.Option("--allow-empty", help="Restore even a backup that holds no data.")
    ] = False,
    cacert: CaCert = None,
    cert: Cert = None,
    key: Key = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Make a store's data directory from a backup, or restore one tenant of a running store."""
    from meganode.store.backup import backup

    bump = backup.default_revision_bump(time.time_ns()) if bump_revision is None else bump_revision
    if tenant and endpoints and not data_dir:
        from meganode.store.backup.restore import restore_tenant

        revision = store_client.as_operator(
            endpoints,
            store_client.tls(cert, key, cacert),
            lambda admin: restore_tenant(admin, file, tenant, bump, replace=replace, allow_empty=allow_empty),
        )
        place, result = f"the tenant {tenant}", {"tenant": tenant}
    elif data_dir and not (tenant is not None or endpoints or replace or cacert or cert or key):
        revision = _restore_directory(file, data_dir, bump, allow_empty)
        place, result = str(data_dir), {"data_dir": str(data_dir)}
    else:
        raise typer.BadParameter("give either --data-dir alone, or --tenant with --endpoints")
    if output is Output.JSON:
        print_json({**result, "revision": revision})
    else:
        print(f"Restored {file} into {place}, at revision {revision}.")


def _restore_directory(file: Path, data_dir: Path, bump: int, allow_empty: bool) -> int:
    from meganode.store.backup import backup, seed
    from meganode.store.mvcc.quota import COMPACTOR_KEY

    revision = backup.restore(file, data_dir, bump)
    if not (allow_empty or any(record.key != COMPACTOR_KEY for record in seed.read_data_dir(data_dir)[1])):
        seed.clear_data_dir(data_dir)
        raise backup.holds_no_data(file)
    return revision
