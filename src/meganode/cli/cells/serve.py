"""`meganode cells serve`."""

from typing import Annotated

import typer

from meganode.cli import leader_election, options, values
from meganode.cli.options import Kubeconfig, MetricsAddress
from meganode.cli.service import run_service


def _duration(meaning: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="DURATION", help=meaning)
    return option


def _switch(flag: str, meaning: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(flag, help=meaning)
    return option


def serve(
    kubeconfig: Kubeconfig = None,
    cell_monitor_period: Annotated[str, _duration("How often each cell is probed.")] = "2s",
    cell_grace_period: Annotated[
        str, _duration("How long a cell may be silent before its share moves.")
    ] = "1m",
    bake_time: Annotated[
        str, _duration("How long a changed template must stay healthy in one cell before it goes on.")
    ] = "30s",
    allow_kubeconfig_exec: Annotated[
        bool, _switch("--allow-kubeconfig-exec", "Run the exec plugins that cells' kubeconfigs name.")
    ] = False,
    allow_kubeconfig_files: Annotated[
        bool, _switch("--allow-kubeconfig-files", "Read the files that cells' kubeconfigs name.")
    ] = False,
    allow_direct_cells: Annotated[
        bool,
        _switch(
            "--allow-direct-cells", "Write to a cell's store if its Secret names one, with no admission."
        ),
    ] = False,
    leader_elect: Annotated[bool, typer.Option(help="Act only while holding a Lease.")] = True,
    leader_elect_lease_duration: Annotated[
        str, _duration("How long a standby waits for a silent leader.")
    ] = "15s",
    leader_elect_renew_deadline: Annotated[
        str, _duration("How long the leader tries to renew before it exits.")
    ] = "10s",
    leader_elect_retry_period: Annotated[str, _duration("The pause between attempts.")] = "2s",
    metrics_address: MetricsAddress = None,
    offers_address: options.OffersAddress = None,
    offers_cert_file: options.OffersCertFile = None,
    offers_key_file: options.OffersKeyFile = None,
    offers_ca_file: options.OffersCaFile = None,
) -> None:
    """Run a parent's Deployments and Jobs in its cells."""
    from meganode.cells import names, service
    from meganode.cells.settings import Settings
    from meganode.scheduler.offers.server import read_listener

    def seconds(flag: str, text: str) -> float:
        return values.of(flag, values.duration_s, text)

    election = leader_election.from_flags(
        leader_elect,
        names.NAMESPACE,
        names.CONTROLLER,
        leader_elect_lease_duration,
        leader_elect_renew_deadline,
        leader_elect_retry_period,
    )
    settings = Settings(
        election=election,
        monitor_period_s=seconds("--cell-monitor-period", cell_monitor_period),
        grace_period_s=seconds("--cell-grace-period", cell_grace_period),
        bake_time_s=0 if bake_time in ("0", "0s") else seconds("--bake-time", bake_time),
        allow_kubeconfig_exec=allow_kubeconfig_exec,
        allow_kubeconfig_files=allow_kubeconfig_files,
        allow_direct_cells=allow_direct_cells,
    )
    metrics_url = None if metrics_address is None else values.http_url("--metrics-address", metrics_address)
    offers_url = None if offers_address is None else values.http_url("--offers-address", offers_address)
    offers = read_listener(offers_url, offers_cert_file, offers_key_file, offers_ca_file)
    run_service(lambda: service.serve(settings, kubeconfig, metrics_url, offers))
