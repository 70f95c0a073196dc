"""A TLS client on a `PlainSocket`, whose reader likewise gets every byte that arrived."""

import socket
import ssl
from contextlib import suppress
from typing import Self

from meganode.rpc.plain_socket import READ_BYTES, PlainSocket, connect
from meganode.rpc.urls import Url


class TlsSocket(PlainSocket):
    def __init__(self, connected: socket.socket, context: ssl.SSLContext, server_name: str) -> None:
        super().__init__(connected)
        self._input, self._output = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._input, self._output, server_hostname=server_name)

    @classmethod
    async def open(cls, url: Url, context: ssl.SSLContext, server_name: str | None = None) -> Self:
        opened = cls(await connect(url), context, server_name or ("localhost" if url.is_unix else url.host))
        try:
            await opened._shake_hands()
        except BaseException:
            opened.close()
            raise
        return opened

    async def read(self) -> bytes:
        while True:
            with suppress(ssl.SSLWantReadError):
                return self._tls.read(READ_BYTES)
            if not await self._receive():
                return b""

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def _shake_hands(self) -> None:
        while True:
            with suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                return await self._flush()
            await self._flush()
            if not await self._receive():
                raise ConnectionResetError("it was closed")

    async def _receive(self) -> int:
        return self._input.write(await super().read())

    async def _flush(self) -> None:
        await super().write(self._output.read())
