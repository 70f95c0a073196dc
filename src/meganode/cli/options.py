"""The options that several commands share."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from meganode.cli.values import file_option
from meganode.errors import MeganodeError


class Workload(enum.StrEnum):
    UNIFORM = "uniform"
    MIXED = "mixed"


Kubeconfig = Annotated[
    Path | None, file_option("By default $KUBECONFIG, the pod's service account, or ~/.kube/config.")
]
DirectStore = Annotated[
    str | None, typer.Option(metavar="URL", help="Direct mode: use this store, bypassing kube-apiserver.")
]
MetricsAddress = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics, /livez and /readyz over HTTP.")
]
_OFFERS = "Offers to a parent"
OffersAddress = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Serve offers and reservations here, over mutual TLS.",
        rich_help_panel=_OFFERS,
    ),
]
OffersCertFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The certificate. It must name meganode-offers.", rich_help_panel=_OFFERS
    ),
]
OffersKeyFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The certificate's key.", rich_help_panel=_OFFERS)
]
OffersCaFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Serve only clients that this CA has signed.", rich_help_panel=_OFFERS),
]
KubeBinaries = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Use these Kubernetes programs, and download none.")
]
WriteSeconds = Annotated[float, typer.Option(min=0.1, max=86400, help="The length of each run of writes.")]
DiskDirectory = Annotated[
    Path | None,
    typer.Option("--dir", help="A directory on the disk to measure, instead of the temporary directory."),
]


def _check_thresholds(texts: list[str] | None) -> list[str] | None:
    if texts:
        from meganode.sandbox.report.thresholds import parse_all

        try:
            parse_all(texts)
        except MeganodeError as error:
            raise typer.BadParameter(str(error)) from None
    return texts


Thresholds = Annotated[
    list[str] | None,
    typer.Option(
        "--threshold",
        metavar="EXPR",
        callback=_check_thresholds,
        help="Exit with status 3 unless the report meets this, such as 'clients.errors == 0'. Repeatable.",
    ),
]
