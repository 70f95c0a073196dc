"""Keeps one connection to a server, and makes another when it is lost."""

import asyncio
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from meganode.rpc import read_pause, urls
from meganode.rpc._client import ClientConnection
from meganode.rpc._sockets import describe_os_error
from meganode.rpc.proxy import Proxy
from meganode.rpc.tls import client_context
from meganode.rpc.tunnel import open_tunnel
from meganode.runtime.backoff import Backoff
from meganode.runtime.clock import REAL_CLOCK, Clock


@dataclass(frozen=True)
class ClientLimits:
    requests: int = 20_000  # open at once, including those that wait for the server to allow another stream
    http1_requests: int = 512  # open at once over HTTP/1.1, where each takes a connection
    queued_request_bytes: int = 256 << 20
    reply_bytes: int = (2 << 30) - 1  # of one gRPC message, or of a body that is not streamed
    stream_window_bytes: int = 4 << 20  # that a server may send on a stream before we have taken them
    connect_timeout_s: float = 10.0
    keepalive_s: float = 15.0  # this much silence brings a ping, and as much again ends the connection
    is_urgent: bool = False  # whether it goes on reading during `reading_paused`


def connect_backoff() -> Backoff:
    return Backoff(0.05, 1.0, jitter=0.3)


class Dialer:
    """Requests made with no connection wait for one attempt to connect, and fail if it does."""

    def __init__(
        self,
        url: str,
        tls: ssl.SSLContext | None = None,
        *,
        server_name: str | None = None,
        proxy: Proxy | None = None,
        limits: ClientLimits = ClientLimits(),
        on_failure: Callable[[], object] = lambda: None,
        clock: Clock = REAL_CLOCK,
    ) -> None:
        """`tls` applies to https and unixs URLs only; without it they trust the system's authorities.

        `on_failure` hears of each failure to connect.
        """
        self.url = urls.parse(url)
        self.limits = limits
        self.path_prefix = ""  # goes before the path of each later request
        self.tls = (tls or client_context()) if self.url.is_tls else None
        self.server_name = server_name or self.url.host or "localhost"
        self._proxy, self._on_failure, self._clock = proxy, on_failure, clock
        self._origin = [
            (b":scheme", b"https" if self.url.is_tls else b"http"),
            (b":authority", self.url.authority.encode()),
        ]
        self._current: ClientConnection | None = None
        self._dials: dict[ClientConnection, asyncio.Task[None]] = {}  # for every connection not yet lost
        self._emptied = asyncio.Event()
        self._backoff, self._pause_s = connect_backoff(), 0.0
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Fails the requests still open, and any made later."""
        self._closed = True
        for connection in list(self._dials):
            connection.go_away()
        if self._dials:
            await self._emptied.wait()

    # The rest is for this client's connections and calls.

    def pseudo_headers(self, method: str, path: str) -> list[tuple[bytes, bytes]]:
        return [(b":method", method.encode()), (b":path", (self.path_prefix + path).encode()), *self._origin]

    def connection(self) -> ClientConnection:
        current = self._current
        if current is None or (not self._closed and (current.ended or not current.accepts_requests)):
            current = self._current = ClientConnection(self, self.tls, self.server_name)
            if self._closed:
                current.abort(None)
            else:
                self._emptied.clear()
                self._dials[current] = asyncio.create_task(self._dial(current))
        return current

    def release(self, connection: ClientConnection) -> None:
        if dial := self._dials.pop(connection, None):
            dial.cancel()
        if connection.established:
            self._backoff.reset()
            self._pause_s = 0.0
        else:
            self._pause_s = self._backoff.next_s()
            self._on_failure()
        if not self._dials:
            self._emptied.set()

    async def _dial(self, connection: ClientConnection) -> None:
        loop = asyncio.get_running_loop()
        if self._pause_s:
            await self._clock.sleep(self._pause_s)
        try:
            async with self._clock.timeout(self.limits.connect_timeout_s):
                if self.url.is_unix:
                    transport, _ = await loop.create_unix_connection(lambda: connection, self.url.socket_path)
                elif self._proxy:
                    transport, _ = await loop.create_connection(
                        lambda: connection, sock=await open_tunnel(self.url, self._proxy)
                    )
                else:
                    transport, _ = await loop.create_connection(
                        lambda: connection, self.url.host, self.url.port
                    )
                if not self.limits.is_urgent:
                    read_pause.register(transport)
                await loop.create_future()  # The same limit covers TLS and the server's first frame.
        except TimeoutError:
            if not connection.established:
                connection.abort(f"no answer in {self.limits.connect_timeout_s:g} s")
        except OSError as error:
            connection.abort(describe_os_error(error))
