"""`python -m meganode.sandbox.relay`: kube-apiserver's only way to nodes, pods and Services.

Its egress selector sends each such connection here, as an HTTP CONNECT on a Unix socket.

| The destination | Who answers |
|---|---|
| A real node, or a pod on one | Itself, reached from the router's namespace |
| `localhost`, which an ExternalName Service may name | This machine's loopback, unless there are real nodes |
| Any other address or name | `fleet/serving`, in this process. Nothing is dialled or resolved |
"""

import argparse
import asyncio
import logging
import re
import socket
import ssl
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import lru_cache, partial
from http import HTTPStatus
from ipaddress import IPv6Address
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import uvloop

from meganode.fleet.serving.errors import StatusError
from meganode.fleet.serving.server import NOTHING_LISTENS, Server
from meganode.rpc import plain_socket
from meganode.rpc.tls import open_server_context
from meganode.sandbox.kubelets import layout

if TYPE_CHECKING:
    from meganode.kube.client.cluster import Cluster

_CONNECT = re.compile(rb"CONNECT (?:\[([0-9a-fA-F:.]+)\]|([\w.-]{1,253})):(\d{1,5}) HTTP/1\.[01]\r\n")
_TLS_HANDSHAKE = b"\x16"
_HEAD_BYTES_MAX = 4096
# Of those that are being set up or copied. The server has its own limit.
_CONNECTIONS_MAX = 400
_SETUP_TIMEOUT_S = 10
_CERTIFICATES_KEPT = 64
# When a webhook's certificate is not the one expected, kube-apiserver's error quotes the names in it.
_EXPLANATION = "simulated-pods-run-no-servers.invalid"


class Destination(NamedTuple):
    host: str
    port: int

    @property
    def is_real(self) -> bool:
        """Whether it is a real node, or a pod on one."""
        with suppress(ValueError):
            address = IPv6Address(self.host)
            return address in layout.ALL_NODES or address in layout.ALL_PODS
        return False


def destination(request: bytes) -> Destination | None:
    found = _CONNECT.match(request)
    if found and 0 < int(found[3]) < 1 << 16:
        return Destination((found[1] or found[2]).decode(), int(found[3]))
    return None


class Relay:
    def __init__(
        self,
        server: Server,
        context_for: Callable[[str], ssl.SSLContext],
        router_socket: Callable[[], socket.socket] | None = None,
    ) -> None:
        """`context_for` gives a certificate for a host. `router_socket` is None if no node is real."""
        self._server, self._context_for, self._router_socket = server, context_for, router_socket

    async def serve(self, listener: socket.socket) -> None:
        loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(_CONNECTIONS_MAX)
        listener.setblocking(False)
        async with asyncio.TaskGroup() as group:
            while True:
                await slots.acquire()
                client, _ = await loop.sock_accept(listener)
                group.create_task(self._accept(client)).add_done_callback(lambda _: slots.release())

    async def _accept(self, client: socket.socket) -> None:
        with client, suppress(OSError):
            async with asyncio.timeout(_SETUP_TIMEOUT_S):
                target = destination(await _read_head(client))
            if target is None:
                await _answer(client, "400 Not a CONNECT to a host and a port")
            elif target.is_real and self._router_socket:
                await _connect(client, self._router_socket(), target)
            elif target.host == "localhost" and not self._router_socket:
                await _connect(client, socket.socket(), target._replace(host="127.0.0.1"))
            else:
                await self._simulate(client, target.host)

    async def _simulate(self, client: socket.socket, host: str) -> None:
        await _answer(client, "200 OK")
        async with asyncio.timeout(_SETUP_TIMEOUT_S):
            if await _peek(client) == _TLS_HANDSHAKE:
                self._server.http.adopt(socket.socket(fileno=client.detach()), self._context_for(host), host)
                return
            # Only a proxied request to a pod or a Service comes without TLS.
            await _read_head(client)
            error = StatusError(NOTHING_LISTENS, HTTPStatus.SERVICE_UNAVAILABLE)
            await _answer(client, f"{error.code.value} {error.code.phrase}", error.encode())


async def _read_head(client: socket.socket) -> bytes:
    """After a CONNECT, kube-apiserver sends nothing until it is answered, so this reads no further."""
    head = b""
    while b"\r\n\r\n" not in head and len(head) < _HEAD_BYTES_MAX:
        if not (data := await asyncio.get_running_loop().sock_recv(client, _HEAD_BYTES_MAX)):
            raise ConnectionResetError
        head += data
    return head


async def _peek(client: socket.socket) -> bytes:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(client.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(client.fileno())
    return client.recv(1, socket.MSG_PEEK)


async def _answer(client: socket.socket, status: str, body: bytes = b"") -> None:
    head = f"HTTP/1.1 {status}\r\n"
    if body:
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close\r\n"
    await asyncio.get_running_loop().sock_sendall(client, f"{head}\r\n".encode() + body)


async def _connect(client: socket.socket, far: socket.socket, target: Destination) -> None:
    with far:
        far.setblocking(False)
        far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            async with asyncio.timeout(_SETUP_TIMEOUT_S):
                await asyncio.get_running_loop().sock_connect(far, tuple(target))
        except OSError as error:
            await _answer(client, f"502 {error.strerror or 'No answer'}")
            return
        await _answer(client, "200 OK")
        await plain_socket.relay(client, plain_socket.PlainSocket(far))


def certified_context(keys: Path, trusted: list[Path], host: str) -> ssl.SSLContext:
    """kube-apiserver checks a kubelet's certificate against the address that it asked for."""
    from meganode.sandbox.pki.certificates import Authority

    pair = Authority(keys).issue("simulated-kubelet", hosts=[host, _EXPLANATION])
    return open_server_context(pair.certificate, pair.key, trusted, reloads=False)


def _socket_in(namespace: int) -> socket.socket:
    from meganode.sandbox.kubelets.namespaces import call_in

    return call_in(namespace, partial(socket.socket, socket.AF_INET6))


async def _main(options: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:

        async def connect() -> "Cluster":
            from meganode.kube.client.connect import open_cluster

            return await stack.enter_async_context(open_cluster(kubeconfig=options.kubeconfig))

        relay = Relay(
            Server(connect, options.real_node),
            lru_cache(_CERTIFICATES_KEPT)(partial(certified_context, options.keys, options.client_ca_file)),
            None if options.router_fd is None else partial(_socket_in, options.router_fd),
        )
        await relay.serve(socket.socket(fileno=options.listen_fd))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--listen-fd", type=int, required=True)
    parser.add_argument("--kubeconfig", type=Path, required=True)
    parser.add_argument("--keys", type=Path, required=True)
    parser.add_argument("--client-ca-file", type=Path, action="append", required=True)
    parser.add_argument("--router-fd", type=int)
    parser.add_argument("--real-node", action="append", default=[])
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    uvloop.run(_main(parser.parse_args()))
