"""Serves any `Offers` to the clients whose certificates a given CA has signed."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from meganode.errors import MeganodeError
from meganode.rpc.server import Limits, Server
from meganode.rpc.status import Code, RpcError
from meganode.rpc.tasks import AsyncCall, Tasks
from meganode.rpc.tls import server_context
from meganode.scheduler.offers import wire
from meganode.scheduler.offers.calls import MESSAGE_BYTES_MAX, Offers

_LIMITS = Limits(request_bytes=MESSAGE_BYTES_MAX, streams_per_connection=256, connections=256)


class Listener(NamedTuple):
    url: str
    tls: ssl.SSLContext


def read_listener(
    url: str | None, certificate: Path | None, key: Path | None, authority: Path | None
) -> Listener | None:
    """From the --offers flags, with the address as an http URL. None if none is given."""
    if not (url or certificate or key or authority):
        return None
    if not (url and certificate and key and authority):
        raise MeganodeError(
            "--offers-address, --offers-cert-file, --offers-key-file and --offers-ca-file go together: "
            "offers are served only over mutual TLS"
        )
    return Listener(url.replace("://", "s://", 1), server_context(certificate, key, authority))


@asynccontextmanager
async def serving(offers: Offers, listener: Listener) -> AsyncIterator[str]:
    """Yields the URL that it listens on."""

    async def answer(method: wire.Method, call: AsyncCall) -> None:
        try:
            arguments = msgspec.msgpack.decode(await call.receive_one(), type=method.request)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RpcError(Code.INVALID_ARGUMENT, f"cannot read the request: {error}") from None
        await call.send(msgspec.msgpack.encode(await getattr(offers, method.name)(*arguments)))

    tasks = Tasks(2 * MESSAGE_BYTES_MAX)
    server = Server({one.path: tasks.handler(partial(answer, one)) for one in wire.METHODS}, limits=_LIMITS)
    try:
        yield await server.listen(listener.url, listener.tls)
    finally:
        await server.close()
        await tasks.close()
