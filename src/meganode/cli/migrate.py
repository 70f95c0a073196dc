"""`meganode migrate`: from etcd to the store, and back."""

import contextlib
import os
import time
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from meganode.cli import store_client, values
from meganode.cli.output import Output, OutputOption, print_json, say
from meganode.cli.store_client import CaCert, Cert, Key, Replace
from meganode.errors import MeganodeError

if TYPE_CHECKING:
    import ssl

    from meganode.store.backup.admin import Admin
    from meganode.store.migrate.clients import Access
    from meganode.store.migrate.destinations import Destination
    from meganode.store.migrate.migration import Migrated

app = typer.Typer(help="Move a cluster's state from etcd to the store, or back.", rich_markup_mode=None)

Source = Annotated[
    str, typer.Option("--from", metavar="URL[,URL...]", help="The running server that holds the state.")
]
FromTenant = Annotated[
    str | None, typer.Option(metavar="NAME", help="With an operator's certificate: the tenant at --from.")
]
Prefix = Annotated[str, typer.Option(help="Only the keys that begin with this, such as /registry/events/.")]
QuietSeconds = Annotated[
    float,
    typer.Option(min=0, max=86400, help="Cut over only after this long with no write."),
]
WritersStopped = Annotated[
    bool,
    typer.Option(
        "--writers-stopped", help="You have stopped every writer, so do not wait for clients to leave."
    ),
]
AllowEmpty = Annotated[bool, typer.Option("--allow-empty", help="Go on even if the source has no such keys.")]
ToCaCert = Annotated[Path | None, typer.Option("--to-cacert", help="For --to, if it differs from --cacert.")]
ToCert = Annotated[Path | None, typer.Option(help="For --to, if it differs from --cert.")]
ToKey = Annotated[Path | None, typer.Option(help="The key of --to-cert.")]

_QUIET_S = 15.0


@app.command("in")
def migrate_in(
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="URL[,URL...]", help="The running server that holds the state."),
    ] = None,
    from_snapshot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In place of --from: a snapshot of an etcd.")
    ] = None,
    data_dir: Annotated[Path | None, typer.Option(help="A new data directory for `meganode store`.")] = None,
    target: Annotated[
        str | None,
        typer.Option("--to", metavar="URL[,URL...]", help="In place of --data-dir: a running store."),
    ] = None,
    tenant: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The tenant at --to. It takes an operator's certificate."),
    ] = None,
    replace: Replace = False,
    from_tenant: FromTenant = None,
    prefix: Prefix = "",
    allow_empty: AllowEmpty = False,
    quiet_seconds: QuietSeconds = _QUIET_S,
    writers_stopped: WritersStopped = False,
    cacert: CaCert = None,
    cert: Cert = None,
    key: Key = None,
    to_cacert: ToCaCert = None,
    to_cert: ToCert = None,
    to_key: ToKey = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Copy an etcd, store or tenant into a data directory or a tenant. It follows until the clients stop."""
    from meganode.store.backup import backup
    from meganode.store.migrate import migration
    from meganode.store.migrate.destinations import DataDirectory, RunningTenant

    if from_snapshot and source is None and from_tenant is None:

        def copy(destination: "Destination") -> Awaitable["Migrated"]:
            bump = backup.default_revision_bump(time.time_ns())
            return migration.migrate_snapshot(
                from_snapshot, os.fsencode(prefix), destination, bump, allow_empty=allow_empty
            )

    elif source and not from_snapshot:
        access = _access(source, from_tenant, cert, key, cacert)

        def copy(destination: "Destination") -> Awaitable["Migrated"]:
            return _follow(access, prefix, allow_empty, destination, quiet_seconds, writers_stopped)

    else:
        raise typer.BadParameter("give either --from or --from-snapshot")

    if target and tenant and not data_dir:

        async def into_tenant(admin: "Admin") -> "Migrated":
            return await copy(await RunningTenant.find(admin, tenant, replace=replace))

        tls = _target_tls(cert, key, cacert, to_cert, to_key, to_cacert)
        migrated = store_client.as_operator(target, tls, into_tenant)
        next_step = f"Give the API servers a certificate of the tenant {tenant}"
    elif data_dir and not (target or tenant is not None or replace or to_cacert or to_cert or to_key):
        migrated = store_client.run(copy(DataDirectory(data_dir)))
        next_step = f"Start `meganode store` on {data_dir}"
    else:
        raise typer.BadParameter("give either --data-dir, or --to with --tenant")
    _report(migrated, output, next_step, can_verify=not from_snapshot)


@app.command("out")
def migrate_out(
    source: Source,
    snapshot: Annotated[Path, typer.Option(help="A new file, in the format of etcd's snapshots.")],
    from_tenant: FromTenant = None,
    prefix: Prefix = "",
    allow_empty: AllowEmpty = False,
    quiet_seconds: QuietSeconds = _QUIET_S,
    writers_stopped: WritersStopped = False,
    cacert: CaCert = None,
    cert: Cert = None,
    key: Key = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Copy a live store or tenant into a snapshot that etcd restores, following it until its clients stop."""
    from meganode.store.migrate.destinations import EtcdSnapshot

    access = _access(source, from_tenant, cert, key, cacert)
    next_step = f"Run `etcdutl snapshot restore` on {snapshot} for each member and start etcd"
    copy = _follow(access, prefix, allow_empty, EtcdSnapshot(snapshot), quiet_seconds, writers_stopped)
    _report(store_client.run(copy), output, next_step)


@app.command()
def verify(
    source: Source,
    target: Annotated[
        str, typer.Option("--to", metavar="URL[,URL...]", help="The running server that holds the copy.")
    ],
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="With an operator's certificate: the tenant at --to.")
    ] = None,
    from_tenant: FromTenant = None,
    prefix: Prefix = "",
    allow_empty: AllowEmpty = False,
    cacert: CaCert = None,
    cert: Cert = None,
    key: Key = None,
    to_cacert: ToCaCert = None,
    to_cert: ToCert = None,
    to_key: ToKey = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Compare every key, revision, version and lease of two running servers. Exits 1 if they differ."""
    import uvloop

    from meganode.etcd.client import EtcdClient
    from meganode.store.migrate import migration

    tls = store_client.tls(cert, key, cacert)
    target_tls = _target_tls(cert, key, cacert, to_cert, to_key, to_cacert)

    async def compare() -> migration.Verified:
        async with (
            EtcdClient(source, tls, path_prefix=_path_prefix(from_tenant)) as original,
            EtcdClient(target, target_tls, path_prefix=_path_prefix(tenant)) as copy,
        ):
            return await migration.verify(original, copy, os.fsencode(prefix), allow_empty=allow_empty)

    with _explaining_denial("--from-tenant or --tenant"):
        verified = uvloop.run(compare())
    if output is Output.JSON:
        print_json(verified)
    else:
        compared = verified.keys - verified.volatile_keys
        matches = f"The copy matches: {compared:,} keys and {verified.leases:,} leases."
        print("\n".join(verified.examples) or matches)
        if verified.volatile_keys:
            print(f"Left out {verified.volatile_keys:,} keys that the copy's --volatile has dropped.")
    if verified.differences:
        raise MeganodeError(f"the copy does not match; differences found: {verified.differences:,}")


def _access(
    source: str, tenant: str | None, cert: Path | None, key: Path | None, cacert: Path | None
) -> "Access":
    from meganode.rpc.tls import client_context
    from meganode.store.migrate.clients import Access

    if not (cert or key or cacert):
        return Access(values.items(source), None, None, _path_prefix(tenant))
    http_tls = client_context(cert, key, cacert, protocols=["http/1.1"])
    return Access(values.items(source), client_context(cert, key, cacert), http_tls, _path_prefix(tenant))


def _path_prefix(tenant: str | None) -> str:
    from meganode.store.tenants import file, paths

    if tenant is not None and not file.NAME.fullmatch(tenant):
        raise typer.BadParameter(f"{tenant!r} cannot be a tenant's name")
    return paths.operator_prefix(tenant) if tenant else ""


def _target_tls(
    cert: Path | None,
    key: Path | None,
    cacert: Path | None,
    to_cert: Path | None,
    to_key: Path | None,
    to_cacert: Path | None,
) -> "ssl.SSLContext | None":
    if to_cert or to_key:
        cert, key = to_cert, to_key
    return store_client.tls(cert, key, to_cacert or cacert)


async def _follow(
    access: "Access",
    prefix: str,
    allow_empty: bool,
    destination: "Destination",
    quiet_s: float,
    writers_stopped: bool,
) -> "Migrated":
    from meganode.etcd.client import EtcdClient
    from meganode.store.migrate import migration
    from meganode.store.migrate.clients import ClientDetector

    async with EtcdClient(access.urls, access.tls, path_prefix=access.path_prefix) as client:
        clients = None if writers_stopped else ClientDetector(client, access, say)
        start = os.fsencode(prefix)
        with _explaining_denial("--from-tenant"):
            return await migration.migrate(
                client, start, destination, quiet_s, say, clients=clients, allow_empty=allow_empty
            )


@contextlib.contextmanager
def _explaining_denial(flags: str) -> Iterator[None]:
    """The store cannot say more, since `etcdctl endpoint health` looks for exactly etcd's words."""
    from meganode.etcd.errors import EtcdError
    from meganode.rpc.status import RpcError

    try:
        yield
    except RpcError as error:
        if not EtcdError.PERMISSION_DENIED.matches(error):
            raise
        raise MeganodeError(
            f"{error}. On a store with tenants, give either a tenant's own certificate, "
            f"or an operator's with {flags}"
        ) from error


def _report(migrated: "Migrated", output: Output, next_step: str, *, can_verify: bool = True) -> None:
    if output is Output.JSON:
        print_json(migrated)
        return
    print(f"Wrote {migrated.keys:,} keys and {migrated.leases:,} leases, at revision {migrated.revision}.")
    verifying = ", run `meganode migrate verify`," if can_verify else ","
    print(f"{next_step}{verifying} and point kube-apiserver at the new server.")
    print(
        "Then retire the old copy. With kubeadm, name the new server in the kubeadm-config ConfigMap, "
        "or `kubeadm upgrade` will point kube-apiserver back at the old data."
    )
