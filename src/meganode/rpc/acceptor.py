"""What every server does with its sockets: listens, accepts up to a limit, and closes."""

import asyncio
import logging
import socket
import ssl
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from meganode.errors import MeganodeError
from meganode.rpc import _sockets, urls
from meganode.rpc._http import HttpSession
from meganode.rpc._meter import Meter
from meganode.rpc._session import Session
from meganode.rpc.http1 import Http1Protocol
from meganode.rpc.watchdog import Watchdog
from meganode.runtime.clock import REAL_CLOCK, Clock
from meganode.runtime.throttle import ThrottledLog

_log = logging.getLogger("meganode.rpc")

_ACCEPTS_PER_TURN = 64
_ACCEPT_RETRY_S = 0.1
_WARNING_INTERVAL_S = 1.0


class Acceptor(ABC):
    def __init__(self, connections_max: int, clock: Clock = REAL_CLOCK) -> None:
        self.clock = clock
        self.watchdog: Watchdog | None = None
        self.meter: Meter | None = None  # for the connections that are accepted from then on
        self._connections_max = connections_max
        self._listeners: dict[socket.socket, urls.Url] = {}
        self._attaching: set[asyncio.Task[None]] = set()
        self._peers: dict[Session, str] = {}
        self._emptied = asyncio.Event()
        self._descriptor_max = 0
        self._warnings = ThrottledLog(_log, _WARNING_INTERVAL_S, clock)

    async def listen(self, url: str, tls: ssl.SSLContext | None = None) -> str:
        """Returns the URL with the port that was bound. `tls` applies to https and unixs URLs only."""
        address = urls.parse(url)
        if address.is_tls and tls is None:
            raise MeganodeError(f"cannot listen on {url}: it needs a certificate and a key")
        try:
            bound = _sockets.bind(address)
        except OSError as error:
            raise MeganodeError(f"cannot listen on {url}: {_sockets.describe_os_error(error)}") from None
        if not address.is_unix:
            address = replace(address, port=bound.getsockname()[1])
        self._descriptor_max = _sockets.claim_descriptors(self._connections_max)
        self._listeners[bound] = address
        self._accept_from(bound, tls if address.is_tls else None)
        return str(address)

    def adopt(self, accepted: socket.socket, tls: ssl.SSLContext | None, peer: str) -> None:
        """Serves a connection, which someone else may have accepted."""
        self._descriptor_max = self._descriptor_max or _sockets.claim_descriptors(self._connections_max)
        if refusal := self._refusal(accepted):
            accepted.close()
            self._warnings.warning("refused a connection from %s: %s", peer, refusal)
            return
        connection = self._new_connection(tls, peer)
        self._peers[connection] = peer
        if self.watchdog:
            self.watchdog.hold(connection, accepted)
        self._emptied.clear()
        task = asyncio.create_task(_attach(connection, accepted))
        self._attaching.add(task)
        task.add_done_callback(self._attaching.discard)

    async def close(self) -> None:
        """Stops listening, sends the replies already made, and cancels the calls still open."""
        while self._listeners:
            listener, address = self._listeners.popitem()
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()
            if address.is_unix:
                Path(address.socket_path).unlink(missing_ok=True)
        if self._attaching:
            await asyncio.wait(self._attaching)
        for connection in list(self._peers):
            connection.go_away()
        if self._peers:
            await self._emptied.wait()

    @property
    def connection_count(self) -> int:
        return len(self._peers)

    @abstractmethod
    def _new_connection(self, tls: ssl.SSLContext | None, peer: str) -> Session: ...

    def _accept_from(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener, tls)

    def _accept(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        """The loop's own servers accept before we could refuse, which can use up every descriptor."""
        loop = asyncio.get_running_loop()
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, address = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._warnings.warning("cannot accept a connection: %s", error.strerror)
                loop.remove_reader(listener.fileno())
                self.clock.call_later(_ACCEPT_RETRY_S, self._accept_from, listener, tls)
                return
            self.adopt(accepted, tls, address[0] if isinstance(address, tuple) else "a Unix socket")

    def _refusal(self, accepted: socket.socket) -> str | None:
        if len(self._peers) >= self._connections_max:
            return f"the limit of {self._connections_max} connections is reached"
        # The kernel hands out the lowest free number, so this keeps the highest ones for files.
        if accepted.fileno() > self._descriptor_max:
            return "the limit on open files is near; raise it (ulimit -n, LimitNOFILE)"
        return None

    # The rest is for this server's connections.

    def begin_http1(self, connection: HttpSession) -> Http1Protocol:
        return Http1Protocol(connection)

    def release(self, connection: Session, fault: str | None) -> None:
        peer = self._peers.pop(connection, None)
        if self.watchdog:
            self.watchdog.release(connection)
        if not self._peers:
            self._emptied.set()
        if fault is not None:
            self._warnings.warning("closed a connection from %s: %s", peer, fault)


async def _attach(connection: Session, accepted: socket.socket) -> None:
    try:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted)
    except OSError as error:
        accepted.close()
        connection.abort(_sockets.describe_os_error(error))
