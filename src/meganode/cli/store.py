"""`meganode store`."""

import logging
import os
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from meganode.cli import etcd_flags, values
from meganode.cli.service import run_service
from meganode.errors import MeganodeError
from meganode.store.settings import Durability, Settings, check_volatile, default_quota_bytes

if TYPE_CHECKING:
    from meganode.store.tenants.reloader import Reloader

_REQUEST_BYTES_LIMIT = 64 << 20
_GATEWAYS: dict[str, tuple[bytes, ...]] = {
    "meganode-gateway": (b"/registry/leases/kube-node-lease/",),
    "meganode-declared-gateway": (b"/registry/leases/", b"/registry/minions/", b"/registry/pods/"),
}
_NODE_CONTROLLER = {"meganode-controller": _GATEWAYS["meganode-gateway"]}
_NO_QUOTA_BYTES = 1 << 60
_TRANSLATION = "meganode.etcd_flags"

_log = logging.getLogger(__name__)


class StoreCommand(TyperCommand):
    """Takes its flags as etcd does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help" not in args:
            options = (each for each in self.params if isinstance(each, TyperOption))
            is_switch = {option.opts[0].removeprefix("--"): option.is_flag for option in options}
            ctx.meta[_TRANSLATION] = etcd_flags.translate(args, os.environ, is_switch)
            args = ctx.meta[_TRANSLATION].arguments
        return super().parse_args(ctx, args)


def _quota(text: str) -> int:
    """As in etcd, a negative quota is none."""
    return _NO_QUOTA_BYTES if text.startswith("-") and text[1:].isdecimal() else values.size(text)


def _size(meaning: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(parser=values.size, metavar="SIZE", help=meaning)
    return option


def store(
    command: typer.Context,
    data_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Holds the journal and snapshots. With --journal: data for a new journal."
        ),
    ] = None,
    listen_client_urls: Annotated[
        str, typer.Option(metavar="URLS", help="Comma-separated http://, https://, unix:// or unixs:// URLs.")
    ] = "http://127.0.0.1:2379",
    advertise_client_urls: Annotated[
        str, typer.Option(metavar="URLS", help="What the member list shows, if not the URLs listened on.")
    ] = "",
    listen_metrics_urls: Annotated[
        str, typer.Option(metavar="URLS", help="More URLs that serve only health and metrics.")
    ] = "",
    listen_client_http_urls: Annotated[
        str, typer.Option(metavar="URLS", help="More client URLs, which serve the same as the others.")
    ] = "",
    listen_hiding_collections: Annotated[
        str,
        typer.Option(
            metavar="URLS", help="For `up`: client URLs where lists of all Pods or Nodes are empty."
        ),
    ] = "",
    enable_grpc_gateway: Annotated[bool, typer.Option(help="Serve the API as JSON too, under /v3/.")] = True,
    name: Annotated[str, typer.Option(help="This member's name.")] = "default",
    durability: Annotated[Durability, typer.Option(help="When a write is acknowledged.")] = Durability.FSYNC,
    volatile: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX", help="Never write these keys to disk. Repeatable.")
    ] = None,
    cert_file: Annotated[Path | None, values.file_option("The server's TLS certificate.")] = None,
    key_file: Annotated[Path | None, values.file_option("Its key.")] = None,
    trusted_ca_file: Annotated[
        Path | None, values.file_option("Require client certificates signed by this CA.")
    ] = None,
    client_cert_auth: Annotated[
        bool, typer.Option(help="Require client certificates; needs --trusted-ca-file.")
    ] = False,
    tls_min_version: Annotated[str, typer.Option(metavar="VERSION", help="TLS1.2 or TLS1.3.")] = "TLS1.2",
    tls_max_version: Annotated[str, typer.Option(metavar="VERSION", help="TLS1.2 or TLS1.3.")] = "TLS1.3",
    cipher_suites: Annotated[
        str, typer.Option(metavar="NAMES", help="Offer only these suites in TLS 1.2, by Go's names.")
    ] = "",
    confine: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=PREFIX",
            help="Confine certificates with this common name to these keys, as gateways are. Repeatable.",
        ),
    ] = None,
    tenants: Annotated[
        Path | None,
        values.file_option("Give each tenant in this file a keyspace, chosen by client certificate."),
    ] = None,
    adopt_as: Annotated[
        str, typer.Option(metavar="NAME", help="With --tenants: make the keys already here this tenant's.")
    ] = "",
    insecure_allow_plaintext: Annotated[
        bool, typer.Option(help="Allow http:// on other than loopback.")
    ] = False,
    quota_backend_bytes: Annotated[
        int | None,
        typer.Option(parser=_quota, metavar="SIZE", help="The limit on live data. [default: half of memory]"),
    ] = None,
    max_request_bytes: Annotated[int | None, _size("The largest write. [default: 1.5MiB]")] = None,
    max_txn_ops: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most compares or operations in a Txn.")
    ] = Settings.txn_operations_max,
    history_bytes: Annotated[int | None, _size("The memory for past revisions. [default: 1GiB]")] = None,
    snapshot_bytes: Annotated[
        int | None, _size("Take a snapshot after this much journal. [default: when it would free enough]")
    ] = None,
    watch_progress_notify_interval: Annotated[
        str,
        typer.Option(metavar="DURATION", help="How often idle watches that ask for it hear the revision."),
    ] = "10m",
    journal: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="MEGANODE_JOURNAL",
            help="Share a journal: etcd://HOSTS/NAME or postgresql://...",
        ),
    ] = None,
    snapshots: Annotated[
        str | None, typer.Option(metavar="URL", help="With --journal: file:///DIR or s3://BUCKET/PREFIX.")
    ] = None,
    election_timeout: Annotated[
        int, typer.Option(metavar="MS", min=200, max=60000, help="How long a leader may be silent.")
    ] = 2000,
    journal_ca_file: Annotated[
        Path | None, values.file_option("Use TLS to the journal, trusting this CA.")
    ] = None,
    journal_cert_file: Annotated[
        Path | None, values.file_option("A client certificate for the journal.")
    ] = None,
    journal_key_file: Annotated[Path | None, values.file_option("Its key.")] = None,
    unsafe_allow_journal_loss: Annotated[
        bool, typer.Option(help="Accept a PostgreSQL server that can lose acknowledged writes.")
    ] = False,
    peer_cert_file: Annotated[
        Path | None, values.file_option("The client certificate for forwarding, if not --cert-file.")
    ] = None,
    peer_key_file: Annotated[Path | None, values.file_option("Its key.")] = None,
    peer_trusted_ca_file: Annotated[
        Path | None, values.file_option("The CA of other members' certificates, if not --trusted-ca-file.")
    ] = None,
) -> None:
    """Serve etcd's API from memory, with a journal on disk."""
    from meganode.rpc import tls, urls
    from meganode.store.server import process, tls_policy
    from meganode.store.server.listening import Listeners

    for prefix in volatile or ():
        check_volatile(prefix)
    if (max_request_bytes or 0) > _REQUEST_BYTES_LIMIT:
        raise MeganodeError(f"--max-request-bytes can be at most {_REQUEST_BYTES_LIMIT >> 20}MiB")
    if not values.items(listen_client_urls):
        raise MeganodeError("--listen-client-urls needs a URL")
    if confine and not trusted_ca_file:
        raise MeganodeError("--confine knows clients by their certificates, so it needs --trusted-ca-file")
    if tenants and not trusted_ca_file:
        raise MeganodeError("--tenants knows clients by their certificates, so it needs --trusted-ca-file")
    if adopt_as and not tenants:
        raise MeganodeError("--adopt-as needs --tenants")
    client_urls = tuple(values.items(listen_client_urls) + values.items(listen_client_http_urls))
    hiding_urls = tuple(values.items(listen_hiding_collections))
    context = None
    if cert_file and key_file:
        restrict = partial(tls_policy.restrict, tls_min_version, tls_max_version, values.items(cipher_suites))
        context = tls.server_context(
            cert_file, key_file, trusted_ca_file, client_cert_auth, restrict=restrict
        )
    elif cert_file or key_file or trusted_ca_file:
        raise MeganodeError("TLS needs both --cert-file and --key-file")
    elif client_cert_auth and not all(map(urls.is_loopback, client_urls + hiding_urls)):
        raise MeganodeError(
            "--client-cert-auth needs TLS: give --cert-file, --key-file and --trusted-ca-file"
        )
    translation: etcd_flags.Translation = command.meta[_TRANSLATION]
    if client_cert_auth and not context:
        translation.ignored.append("--client-cert-auth (no URL uses TLS, so no client is checked)")

    settings = Settings(
        durability=durability,
        volatile_prefixes=tuple(map(os.fsencode, volatile or ())),
        quota_bytes=quota_backend_bytes or default_quota_bytes(),
        request_bytes_max=max_request_bytes or Settings.request_bytes_max,
        txn_operations_max=max_txn_ops,
        history_bytes=history_bytes or Settings.history_bytes,
        snapshot_bytes=snapshot_bytes,
        progress_interval_s=values.duration_s(watch_progress_notify_interval),
    )
    confined = _prefixes(confine or [])
    member_certificate = (peer_cert_file or cert_file) if journal else None
    reloader = _read_tenants(tenants, settings, adopt_as, member_certificate) if tenants else None
    listeners = Listeners(
        client_urls=client_urls,
        advertised_urls=tuple(values.items(advertise_client_urls)),
        metrics_urls=tuple(values.items(listen_metrics_urls)),
        tls=context,
        allow_plaintext=insecure_allow_plaintext,
        name=name,
        serves_json=enable_grpc_gateway,
        prefixes=_GATEWAYS | _NODE_CONTROLLER | confined,
        keys_only=frozenset(_NODE_CONTROLLER.keys() - confined.keys()),
        hiding_urls=hiding_urls,
        tenants=reloader,
    )
    if journal is None:
        if data_dir is None or snapshots:
            raise MeganodeError("give either --data-dir, or --journal with --snapshots")
        _serve(process.serve_standalone(data_dir, settings, listeners), translation, reloader)
        return
    if snapshots is None:
        raise MeganodeError("--journal needs --snapshots, a place that every member can read")
    if durability is not Durability.FSYNC:
        raise MeganodeError("with --journal every write waits for the engine, so --durability does not apply")

    from meganode.store.replication import process as replicated

    protocol = "h2" if journal.startswith("etcd:") else "postgresql"
    journal_files = journal_cert_file, journal_key_file, journal_ca_file
    peer_identity = (
        (peer_cert_file, peer_key_file) if peer_cert_file or peer_key_file else (cert_file, key_file)
    )
    replication = replicated.Replication(
        journal_url=journal,
        snapshots_url=snapshots,
        election_s=election_timeout / 1000,
        journal_tls=tls.client_context(*journal_files, protocols=[protocol], reloads=True)
        if any(journal_files)
        else None,
        peer_tls=tls.client_context(*peer_identity, peer_trusted_ca_file or trusted_ca_file, reloads=True),
        data_dir=data_dir,
        allow_loss=unsafe_allow_journal_loss,
    )
    _serve(replicated.serve_member(replication, settings, listeners), translation, reloader)


def _read_tenants(
    path: Path, settings: Settings, adopter: str, member_certificate: Path | None
) -> "Reloader":
    from meganode.kube.files import documents
    from meganode.rpc import tls
    from meganode.store.tenants.file import Document, Interpreter
    from meganode.store.tenants.reloader import Reloader

    def parse_size(text: str) -> int:
        try:
            return values.size(text)
        except typer.BadParameter as error:
            raise ValueError(error.message) from None

    own_names = tuple(tls.common_names(member_certificate)) if member_certificate else ()
    interpreter = Interpreter(str(path), settings, parse_size, own_names, adopter)
    reloader = Reloader(
        path, lambda: interpreter.interpret(documents.read_settings(path, Document, is_strict=True))
    )
    if adopter and adopter not in reloader.file.tenancy.tenants:
        raise MeganodeError(f"--adopt-as {adopter} names no tenant in {path}")
    return reloader


def _serve(
    serving: AbstractAsyncContextManager[object],
    translation: etcd_flags.Translation,
    reloader: "Reloader | None",
) -> None:
    import asyncio
    import gc

    async def until_cancelled() -> None:
        if variables := ", ".join(translation.variables):
            _log.info("using %s from the environment", variables)
        if ignored := ", ".join(translation.ignored):
            _log.warning("ignoring etcd's settings that do not apply here: %s", ignored)
        if reloader:
            reloader.reload_at_sighup()
        async with serving:
            await asyncio.Event().wait()

    gc.freeze()  # so that no collection has to walk the modules again
    run_service(until_cancelled)


def _prefixes(rules: list[str]) -> dict[str, tuple[bytes, ...]]:
    prefixes: dict[str, tuple[bytes, ...]] = {}
    for rule in rules:
        name, _, prefix = rule.partition("=")
        if not (name and prefix):
            raise MeganodeError(f"--confine needs a common name and a prefix, as NAME=PREFIX; got {rule!r}")
        if name in prefixes:
            raise MeganodeError(f"--confine names {name} twice; a certificate can have only one prefix")
        prefixes[name] = (os.fsencode(prefix),)
    return prefixes
