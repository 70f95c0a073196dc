"""What the commands that call a running store share."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from meganode.cli import values
from meganode.cli.service import unwind_on_sigterm

if TYPE_CHECKING:
    import ssl

    from meganode.store.backup.admin import Admin

_Result = TypeVar("_Result")

CaCert = Annotated[
    Path | None, typer.Option("--cacert", help="The CA that signed the servers' certificates.")
]
Cert = Annotated[Path | None, typer.Option(help="The client certificate to show.")]
Key = Annotated[Path | None, typer.Option(help="The key of that certificate.")]
Replace = Annotated[bool, typer.Option("--replace", help="Discard the keys that the tenant holds.")]


def tls(cert: Path | None, key: Path | None, cacert: Path | None) -> "ssl.SSLContext | None":
    from meganode.rpc.tls import client_context

    return client_context(cert, key, cacert) if cert or key or cacert else None


def run(work: Awaitable[_Result]) -> _Result:
    """Ctrl-C and SIGTERM cancel it, so that it removes what it has not finished."""
    import uvloop

    async def main() -> _Result:
        return await work

    unwind_on_sigterm()
    return uvloop.run(main())


def as_operator(
    endpoints: str, context: "ssl.SSLContext | None", work: Callable[["Admin"], Awaitable[_Result]]
) -> _Result:
    from meganode.etcd.client import EtcdClient
    from meganode.store.backup.admin import Admin

    async def connected() -> _Result:
        async with EtcdClient(values.items(endpoints), context) as client:
            return await work(Admin(client))

    return run(connected())
