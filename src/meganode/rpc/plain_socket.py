"""A connection whose reader gets every byte that arrived, however it ends, and a relay between two.

The loop's streams cannot promise that. A reset discards what they have buffered, and a failed write closes
the socket with its input unread. Here nothing is read until it is asked for, and each direction fails alone.
"""

import asyncio
import socket
from contextlib import closing, suppress

from meganode.rpc._sockets import notice_lost_server
from meganode.rpc.urls import Url

READ_BYTES = 1 << 16
_LINGER_S = 30.0  # for a client to close, once it has been sent all that its server said


class PlainSocket:
    """One task may read while another writes."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket, self._loop = connected, asyncio.get_running_loop()

    async def read(self) -> bytes:
        """Empty at the end."""
        return await self._loop.sock_recv(self._socket, READ_BYTES)

    async def write(self, data: bytes) -> None:
        """Returns once the kernel has taken it."""
        await self._loop.sock_sendall(self._socket, data)

    def close(self) -> None:
        self._socket.close()


async def connect(url: Url) -> socket.socket:
    """To a server that waits for its client to speak. The loop resolves the name and tries each address."""
    loop = asyncio.get_running_loop()
    if url.is_unix:
        transport, _ = await loop.create_unix_connection(asyncio.Protocol, url.socket_path)
    else:
        transport, _ = await loop.create_connection(asyncio.Protocol, url.host, url.port)
    with closing(transport):
        if transport.is_closing():
            raise ConnectionResetError("it was closed")
        connected: socket.socket = transport.get_extra_info("socket").dup()
    if not url.is_unix:
        notice_lost_server(connected)
    return connected


async def relay(accepted: socket.socket, server: PlainSocket, early_output: bytes = b"") -> None:
    """Copies both ways until the client closes, taking a half-close for a full one. Closes neither socket."""
    client = PlainSocket(accepted)

    async def pass_output() -> None:
        with suppress(OSError):
            await client.write(early_output)
            while data := await server.read():
                await client.write(data)
        # Only a half-close: after a full one, a client whose write fails may not read the rest.
        with suppress(OSError):
            accepted.shutdown(socket.SHUT_WR)
        deadline.reschedule(asyncio.get_running_loop().time() + _LINGER_S)

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as deadline, asyncio.TaskGroup() as tasks:
            passing_output = tasks.create_task(pass_output())
            with suppress(OSError):
                while data := await client.read():
                    with suppress(OSError):  # The server has closed, but its last output may still be unread.
                        await server.write(data)
            passing_output.cancel()
