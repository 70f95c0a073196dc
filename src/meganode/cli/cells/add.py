"""`meganode cells add`."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated

import typer

from meganode.cli import values
from meganode.cli.options import Kubeconfig
from meganode.cli.values import file_option
from meganode.errors import MeganodeError

_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def add(
    name: Annotated[str, typer.Argument(help="The cell's name in the parent.")],
    cell_kubeconfig: Annotated[
        Path, file_option("An administrator's, of the cell. The parent does not get it.")
    ],
    kubeconfig: Kubeconfig = None,
    token_file: Annotated[
        Path | None, file_option("The parent's token in the cell. By default the cell makes one.")
    ] = None,
    offers_address: Annotated[
        str,
        typer.Option(metavar="HOST:PORT", help="Where the cell serves offers. Separate several by commas."),
    ] = "",
    offers_cert_file: Annotated[
        Path | None, file_option("The parent's client certificate for offers.")
    ] = None,
    offers_key_file: Annotated[Path | None, file_option("Its key.")] = None,
    offers_ca_file: Annotated[
        Path | None, file_option("The CA of the cell's certificate for offers.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For workloads to select by. Repeatable.")
    ] = None,
    pod_ranges: Annotated[str, typer.Option(metavar="CIDRS", help="The addresses of the cell's pods.")] = "",
) -> None:
    """Add a cell to a parent, or give one new credentials."""
    import asyncio

    from meganode.cells import names
    from meganode.cells.registration import add_cell
    from meganode.kube.client.api.kubeconfig import read_file

    if not _DNS_LABEL.fullmatch(name):
        raise MeganodeError(
            f"a cell's name has at most 63 lower-case letters, digits and hyphens, unlike {name!r}"
        )
    labels = {}
    for pair in label or ():
        key, equals, labels[key] = pair.partition("=")
        if not (key and equals):
            raise MeganodeError(f"--label: expected KEY=VALUE, found {pair!r}")
    try:
        ranges = ",".join(str(ipaddress.ip_network(each)) for each in values.items(pod_ranges))
    except ValueError as error:
        raise MeganodeError(f"--pod-ranges: {error}") from None
    files = {
        names.OFFERS_CERTIFICATE_KEY: offers_cert_file,
        names.OFFERS_PRIVATE_KEY: offers_key_file,
        names.OFFERS_CA_KEY: offers_ca_file,
    }
    offers = {key: read_file(path) for key, path in files.items() if path}
    if offers_address:
        offers[names.OFFERS_URL_KEY] = offers_address.encode()
    token = read_file(token_file).decode("latin-1").strip() if token_file else ""
    if token_file and not token:
        raise MeganodeError(f"the token file {token_file} is empty")

    annotations = {names.POD_RANGES: ranges} if ranges else {}
    asyncio.run(
        add_cell(
            name,
            kubeconfig,
            cell_kubeconfig,
            token=token,
            offers=offers,
            labels=labels,
            annotations=annotations,
        )
    )
    print(f"cell {name} is recorded in the parent")
