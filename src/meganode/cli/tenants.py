"""`meganode tenants`: what an operator does to the tenants of a running store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from meganode.cli.output import Output, OutputOption, print_json, say
from meganode.cli.store_client import CaCert, Cert, Key, as_operator, tls
from meganode.errors import MeganodeError

if TYPE_CHECKING:
    from meganode.store.backup.admin import Admin
    from meganode.store.backup.admin_pb2 import TenantStatus

app = typer.Typer(
    help="List, back up or delete a store's tenants, with an operator's certificate.", rich_markup_mode=None
)

Endpoints = Annotated[str, typer.Option(metavar="URL[,URL...]", help="Any members of the store.")]


@app.command("list")
def list_tenants(
    endpoints: Endpoints,
    cacert: CaCert = None,
    cert: Cert = None,
    key: Key = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """List every tenant, with the locked ones that the tenants file no longer names."""
    tenants = as_operator(endpoints, tls(cert, key, cacert), lambda admin: admin.tenants())
    if output is Output.JSON:
        print_json({"tenants": list(map(_fields, tenants))})
        return
    rows = [("NAME", "STATE", "KEYS", "SIZE", "QUOTA", "REVISION")]
    for each in tenants:
        state, quota = ("locked", "-") if each.locked else ("active", _size(each.quota_bytes))
        rows.append((each.name, state, f"{each.keys:,}", _size(each.size_bytes), quota, str(each.revision)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@app.command()
def backup(
    endpoints: Endpoints,
    directory: Annotated[Path, typer.Option("--dir", metavar="DIR", help="Where to write each NAME.db.")],
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", show_default=False)] = None,
    every: Annotated[bool, typer.Option("--all", help="Every tenant, locked or not.")] = False,
    cacert: CaCert = None,
    cert: Cert = None,
    key: Key = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Save the backups that `etcdctl snapshot save` would, for `meganode restore`. Exits 1 if any fails."""
    from meganode.store.backup.admin import no_such_tenant
    from meganode.store.tenants.file import NAME

    if bool(names) == every:
        raise typer.BadParameter("give either the tenants' names or --all")
    saved: list[dict[str, object]] = []
    failed: list[str] = []

    async def save(admin: "Admin") -> None:
        existing = [each.name for each in await admin.tenants()]
        if unknown := sorted(set(names or ()).difference(existing)):
            raise no_such_tenant(unknown[0])
        if not existing:
            raise MeganodeError("the store has no tenants to back up")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in dict.fromkeys(names or existing):
            path = directory / f"{name}.db"
            try:
                if not NAME.fullmatch(name):
                    raise MeganodeError("it is not a tenant's name")
                revision = await admin.save(name, path)
            except MeganodeError as error:
                say(f"Cannot back up {name}: {error}")
                failed.append(name)
                await admin.tenants()  # which finds another member, or ends the command
                continue
            saved.append({"tenant": name, "file": str(path), "revision": revision})
            if output is Output.TEXT:
                print(f"Saved {path}, at revision {revision}.", flush=True)

    as_operator(endpoints, tls(cert, key, cacert), save)
    if output is Output.JSON:
        print_json({"backups": saved, "failed": failed})
    if failed:
        raise MeganodeError(f"these tenants were not backed up: {', '.join(failed)}")


@app.command()
def delete(
    name: Annotated[str, typer.Argument(help="A tenant that the tenants file no longer names.")],
    endpoints: Endpoints,
    cacert: CaCert = None,
    cert: Cert = None,
    key: Key = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Delete a locked tenant's data. Only a backup can bring it back."""
    deleted = as_operator(endpoints, tls(cert, key, cacert), lambda admin: admin.delete(name))
    if output is Output.JSON:
        print_json(_fields(deleted))
    else:
        print(f"Deleted the tenant {name} and its {deleted.keys:,} keys.")


def _fields(tenant: "TenantStatus") -> dict[str, object]:
    return {
        "name": tenant.name,
        "locked": tenant.locked,
        "keys": tenant.keys,
        "size_bytes": tenant.size_bytes,
        "quota_bytes": None if tenant.locked else tenant.quota_bytes,
        "revision": tenant.revision,
    }


def _size(size_bytes: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >> shift:
            return f"{size_bytes / (1 << shift):.1f} {unit}"
    return f"{size_bytes} B"
