"""A server of HTTP requests over TLS, in HTTP/2 or HTTP/1.1. `_http.pyx` shows how to answer one."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from meganode.rpc._budget import Budget
from meganode.rpc._http import Request
from meganode.rpc._http_server import HttpConnection
from meganode.rpc._meter import Meter, Traffic
from meganode.rpc.acceptor import Acceptor
from meganode.runtime.clock import REAL_CLOCK, Clock

__all__ = ["Headers", "HttpLimits", "HttpServer", "Meter", "Request", "Traffic", "split_headers"]

Peer = TypeVar("Peer")
Headers = tuple[tuple[bytes, bytes], ...]


@dataclass(frozen=True)
class HttpLimits:
    connections: int = 200_000
    streams_per_connection: int = 1024
    anonymous_connections: int = 2048  # those that show no certificate, until they are trusted
    anonymous_bytes: int = 64 << 20  # their own `large_bytes` and `unread_bytes`
    streams_per_anonymous_connection: int = 16
    header_bytes: int = 32 << 10
    body_bytes: int | None = 1 << 20  # None on a gRPC port, where a handler gets the body in pieces
    pipelined_bytes: int = 32 << 10  # of HTTP/1.1 requests that wait behind another
    large_bytes: int = 256 << 20  # held by all the requests and whole HTTP/2 responses of over 8 KiB
    stream_bytes: int = 4 << 20  # queued on one stream; past it, the next chunk aborts the stream
    unread_bytes: int = 1 << 30  # queued on all connections; past it, `stream_bytes` falls to 8 KiB
    preface_timeout_s: float = 10.0  # for the TLS handshake and the start of HTTP
    request_timeout_s: float = 40.0  # from a request's first header until its response has left or streams
    linger_timeout_s: float = 5.0  # for a client to end a request that has been answered early
    # Between the requests of an HTTP/1.1 or anonymous connection, and to read the end of a finished stream.
    idle_timeout_s: float | None = 120.0


def split_headers(headers: bytes) -> list[tuple[bytes, bytes]]:
    lines = (line.partition(b":") for line in headers.split(b"\n")[1:])
    return [(name, value) for name, _, value in lines]


class HttpServer(Acceptor, Generic[Peer]):
    def __init__(
        self,
        identify: Callable[[ssl.SSLObject, str], Peer],
        serve: Callable[[Request[Peer]], None],
        refuse: Callable[[Request[Peer], int], None],
        limits: HttpLimits = HttpLimits(),
        clock: Clock = REAL_CLOCK,
    ) -> None:
        """`identify` gets each connection and its address once, and its result is each request's `peer`.

        `serve` gets each request with its whole body, and must not block.
        `refuse` must respond at once with the given status, and may read nothing of the request.
        """
        super().__init__(limits.connections, clock)
        self.identify, self.serve, self.refuse, self.limits = identify, serve, refuse, limits
        self.budget = Budget(limits)
        large, unread = (
            min(each, limits.anonymous_bytes) for each in (limits.large_bytes, limits.unread_bytes)
        )
        self.anonymous_budget = Budget(replace(limits, large_bytes=large, unread_bytes=unread))
        self.anonymous_count = 0
        self._anonymous: dict[str, dict[HttpConnection, None]] = {}  # by address, oldest first

    def _new_connection(self, tls: ssl.SSLContext | None, peer: str) -> HttpConnection:
        assert tls is not None, "an HttpServer listens only with TLS"
        return HttpConnection(self, tls, peer)

    # The rest is for this server's connections.

    def admit_anonymous(self, connection: HttpConnection) -> None:
        """To refuse a newcomer would let strangers lock out every client that has only a token."""
        if self.anonymous_count >= self.limits.anonymous_connections:
            crowd = max(self._anonymous.values(), key=len)
            oldest = next(iter(crowd))
            self.forget_anonymous(oldest)
            oldest.abort(f"{self.limits.anonymous_connections} clients that are not known are connected")
        self._anonymous.setdefault(connection.address, {})[connection] = None
        self.anonymous_count += 1

    def forget_anonymous(self, connection: HttpConnection) -> None:
        neighbours = self._anonymous.get(connection.address, {})
        if connection in neighbours:
            del neighbours[connection]
            self.anonymous_count -= 1
            if not neighbours:
                del self._anonymous[connection.address]
