"""A gRPC server that also answers plain HTTP on the same ports."""

import re
import ssl
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus

from meganode.rpc._budget import Budget
from meganode.rpc._call import Call, Handler
from meganode.rpc._http import Request
from meganode.rpc._server import Route, ServerConnection
from meganode.rpc._share import Share
from meganode.rpc.acceptor import Acceptor
from meganode.rpc.http_server import HttpLimits
from meganode.rpc.status import Code
from meganode.rpc.tls import peer_names
from meganode.runtime.health import Page, status_page

__all__ = ["Call", "Handler", "Limits", "Route", "Routes", "Server", "ServerConnection", "Share"]

_PRINTABLE = re.compile(rb"[ -~]+")


@dataclass(frozen=True)
class Limits:
    request_bytes: int = 4 << 20  # kube-apiserver sends at most 2 MiB
    streams_per_connection: int = 16384
    connections: int = 8192  # each kube-apiserver keeps about 60
    header_bytes: int = 16 << 10
    preface_timeout_s: float = 10.0  # covers the TLS handshake, and the whole of a GET
    buffered_request_bytes: int = 256 << 20  # of unfinished requests, on one connection
    queued_reply_bytes: int = 512 << 20  # unread on one connection; past it, requests there are refused


class Routes:
    """What one kind of client may call. Without `pages`, it gets the server's."""

    def __init__(
        self,
        methods: Mapping[str, Handler],
        posts: Handler | None = None,
        pages: Callable[[bytes], Page] | None = None,
    ) -> None:
        self.by_path = {path: Route(path, handler) for path, handler in methods.items()}
        self.all = tuple(self.by_path.values())
        self.posts, self.pages = posts, pages


class Server(Acceptor):
    def __init__(
        self,
        methods: Mapping[str, Handler],
        *,
        limits: Limits = Limits(),
        pages: Callable[[bytes], Page] = lambda _: status_page(HTTPStatus.NOT_FOUND),
        methods_by_client: Mapping[str, Mapping[str, Handler]] | None = None,
        posts: Callable[[Mapping[str, Handler]], Handler] | None = None,
    ) -> None:
        """`methods` maps paths such as /etcdserverpb.KV/Txn. `pages` answers GET and HEAD, by target.

        A client whose certificate has a common name in `methods_by_client` gets those methods instead.
        `posts` makes, from a client's methods, the handler of its HTTP POSTs; see `Request.attach`.
        """
        super().__init__(limits.connections)
        self.limits = limits
        # The handler of POSTs bounds their bodies and responses, and `queued_reply_bytes` what goes unread.
        self.http_limits = HttpLimits(
            header_bytes=limits.header_bytes,
            body_bytes=None,
            pipelined_bytes=4 << 20,
            large_bytes=sys.maxsize,
            unread_bytes=sys.maxsize,
            request_timeout_s=limits.preface_timeout_s,
            idle_timeout_s=None,
        )
        self.budget = Budget(self.http_limits)
        self._routes = Routes(methods, posts(methods) if posts else None)
        self._routes_by_client = {
            name: Routes(own, posts(own) if posts else None)
            for name, own in (methods_by_client or {}).items()
        }
        self.pages = pages

    def started(self) -> dict[str, int]:
        counts = Counter[str]()
        for path, route in self._every_route():
            counts[path] += route.started
        return dict(counts)

    def handled(self) -> dict[tuple[str, Code], int]:
        """Calls that have ended, by path and status. Pairs that never occurred are left out."""
        counts = Counter[tuple[str, Code]]()
        for path, route in self._every_route():
            counts.update({(path, Code(code)): count for code, count in enumerate(route.handled) if count})
        return dict(counts)

    def _every_route(self) -> Iterator[tuple[str, Route]]:
        for routes in (self._routes, *self._routes_by_client.values()):
            yield from routes.by_path.items()

    def _new_connection(self, tls: ssl.SSLContext | None, peer: str) -> ServerConnection:
        return ServerConnection(self, tls)

    # The rest is for this server's connections.

    def admit(self, connection: ServerConnection, tls: ssl.SSLObject | None) -> Routes:
        """Comes once for each connection, when its handshake has ended."""
        names = peer_names(tls) if tls and self._routes_by_client else []
        own = (self._routes_by_client[name] for name in names if name in self._routes_by_client)
        return next(own, self._routes)

    def route_of_other_path(self, connection: ServerConnection, path: str) -> Route | None:
        """For a gRPC call of a path that is not among the connection's routes."""
        return None

    def serve(self, request: Request[Routes]) -> None:
        """An HTTP request that is not gRPC."""
        if request.method == b"POST" and request.peer.posts:
            request.attach(request.peer.posts)
        elif request.method not in (b"GET", b"HEAD"):
            self.refuse(request, HTTPStatus.METHOD_NOT_ALLOWED)
        elif not _PRINTABLE.fullmatch(request.target):
            self.refuse(request, HTTPStatus.BAD_REQUEST)
        else:
            request.close_connection = True
            request.respond(*(request.peer.pages or self.pages)(request.target))

    def refuse(self, request: Request[Routes], status: int) -> None:
        request.close_connection = True
        request.respond(*status_page(status))
