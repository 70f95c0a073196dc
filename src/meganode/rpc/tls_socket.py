"""A TLS client whose reader gets every byte that arrived, however the connection ends.

The loop's streams cannot promise that. A reset discards what they have buffered, and a failed write closes
the socket with its input unread. Here nothing is read until it is asked for, and each direction fails alone.
"""

import asyncio
import socket
import ssl
from contextlib import closing, suppress
from typing import Self

from meganode.rpc._sockets import keep_alive
from meganode.rpc.urls import Url

_READ_BYTES = 1 << 16


class TlsSocket:
    """One task may read while another writes."""

    def __init__(self, connected: socket.socket, context: ssl.SSLContext, server_name: str) -> None:
        self._socket, self._loop = connected, asyncio.get_running_loop()
        self._input, self._output = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._input, self._output, server_hostname=server_name)

    @classmethod
    async def open(cls, url: Url, context: ssl.SSLContext) -> Self:
        opened = cls(await _connect(url), context, "localhost" if url.is_unix else url.host)
        try:
            await opened._shake_hands()
        except BaseException:
            opened.close()
            raise
        return opened

    async def read(self) -> bytes:
        """Empty at the end."""
        while True:
            with suppress(ssl.SSLWantReadError):
                return self._tls.read(_READ_BYTES)
            if not await self._receive():
                return b""

    async def write(self, data: bytes) -> None:
        """Returns once the kernel has taken it."""
        self._tls.write(data)
        await self._flush()

    def close(self) -> None:
        self._socket.close()

    async def _shake_hands(self) -> None:
        while True:
            with suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                return await self._flush()
            await self._flush()
            if not await self._receive():
                raise ConnectionResetError("it was closed")

    async def _receive(self) -> int:
        return self._input.write(await self._loop.sock_recv(self._socket, _READ_BYTES))

    async def _flush(self) -> None:
        await self._loop.sock_sendall(self._socket, self._output.read())


async def _connect(url: Url) -> socket.socket:
    """The loop resolves the name and tries each address. We keep only the socket."""
    loop = asyncio.get_running_loop()
    if url.is_unix:
        transport, _ = await loop.create_unix_connection(asyncio.Protocol, url.socket_path)
    else:
        transport, _ = await loop.create_connection(asyncio.Protocol, url.host, url.port)
    with closing(transport):
        if transport.is_closing():
            raise ConnectionResetError("it was closed")
        connected: socket.socket = transport.get_extra_info("socket").dup()
    connected.setblocking(False)
    if not url.is_unix:
        keep_alive(connected, idle_s=15, interval_s=5, probes=3)
    return connected
