"""`meganode scheduler`."""

from pathlib import Path
from typing import Annotated

import typer

from meganode.cli import options, values
from meganode.cli.service import run_service
from meganode.errors import MeganodeError

_SHARDS = "Sharding"


def scheduler(
    kubeconfig: options.Kubeconfig = None,
    store: options.DirectStore = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A KubeSchedulerConfiguration.")] = None,
    scheduler_name: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Take pods with this schedulerName, not default-scheduler. Repeatable."
        ),
    ] = None,
    leader_elect: Annotated[
        bool | None,
        typer.Option(
            "--leader-elect/--no-leader-elect", help="Act only while holding a Lease. On by default."
        ),
    ] = None,
    kubernetes_version: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION",
            help="In direct mode, follow this version's rules, such as 1.37. By default, the newest node's.",
        ),
    ] = None,
    metrics_address: options.MetricsAddress = None,
    shard_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Be one of several shards, and listen here or on unix://PATH for their leader.",
            rich_help_panel=_SHARDS,
        ),
    ] = None,
    shard_cert_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="For mutual TLS, off loopback. It must name meganode-shards.",
            rich_help_panel=_SHARDS,
        ),
    ] = None,
    shard_key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate's key.", rich_help_panel=_SHARDS)
    ] = None,
    shard_ca_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The CA of the shards' certificates.", rich_help_panel=_SHARDS),
    ] = None,
    shard_deadline: Annotated[
        float | None,
        typer.Option(
            parser=values.duration_s,
            metavar="DURATION",
            help="Leave out a shard that takes this long to answer. 500ms by default.",
            rich_help_panel=_SHARDS,
        ),
    ] = None,
    offers_address: options.OffersAddress = None,
    offers_cert_file: options.OffersCertFile = None,
    offers_key_file: options.OffersKeyFile = None,
    offers_ca_file: options.OffersCaFile = None,
) -> None:
    """Schedule pods, beside or instead of kube-scheduler."""
    from dataclasses import replace

    from meganode.kube.types.versions import parse_minor
    from meganode.scheduler.config import load_config
    from meganode.scheduler.offers.server import read_listener
    from meganode.scheduler.process import serve
    from meganode.scheduler.shards.settings import DEADLINE_S, read_settings

    metrics_url = None if metrics_address is None else values.http_url("--metrics-address", metrics_address)
    settings = load_config(config)
    if kubernetes_version is not None:
        settings = replace(settings, kubernetes_version=parse_minor(kubernetes_version))
        if not store:
            raise MeganodeError("--kubernetes-version needs --store; an API server tells its own version")
    if scheduler_name:
        settings = settings.answering_to(scheduler_name)
    if leader_elect is not None:
        settings = replace(settings, election=replace(settings.election, enabled=leader_elect))
    kubeconfig = kubeconfig or (None if store else settings.kubeconfig)
    shard, files = None, (shard_cert_file, shard_key_file, shard_ca_file)
    if shard_address is not None:
        if not settings.election.enabled:
            raise MeganodeError("--shard-address needs leader election, to choose who divides the nodes")
        url = (
            shard_address
            if shard_address.startswith("unix://")
            else values.http_url("--shard-address", shard_address)
        )
        shard = read_settings(url, shard_deadline or DEADLINE_S, *files)
    elif any((*files, shard_deadline)):
        raise MeganodeError("the other --shard flags need --shard-address")
    offers_url = None if offers_address is None else values.http_url("--offers-address", offers_address)
    offers = read_listener(offers_url, offers_cert_file, offers_key_file, offers_ca_file)
    run_service(lambda: serve(settings, kubeconfig, store, metrics_url, shard, offers))
