"""Gets each call to the leader: serves it here, forwards it, or holds it. routing.py says which."""

import asyncio
import itertools
from collections.abc import Callable, Mapping

from meganode.etcd.errors import EtcdError
from meganode.rpc.channel import Channel, Receiver, StreamingCall
from meganode.rpc.server import Call, Handler
from meganode.rpc.status import Code, NotProcessedError, RpcError
from meganode.store.replication.backlog import Backlog, TenantBacklog
from meganode.store.replication.routing import LeaderEvent, Route
from meganode.store.replication.timing import Timing
from meganode.store.server import LEADER_METHODS
from meganode.store.server.handlers import deliver

HELD_CALLS_MAX = 65536
BUFFERED_BYTES_MAX = 256 << 20
RELAYED_BYTES_MAX = 4 << 20
UNSENT_BYTES_MAX = 64 << 20

# A forwarded call has a path of its own and is never forwarded again, so members cannot pass it round.
_FORWARDED = "/meganode.Forwarded."
_NOT_LEADER = "meganode: this member does not lead"
# The one refusal after which etcd's client offers even a write to another endpoint.
_TRY_ANOTHER = "there is no connection available"
_READS = (
    "/Range",
    "/LeaseTimeToLive",
    "/LeaseLeases",
    "/HashKV",
    "/Watch",
    "/LeaseKeepAlive",
    "/Snapshot",
    "/RangeKeys",
    "/RangeStream",
)
_UNARY = ("/Txn", "/Range", "/RangeKeys", "/Put", "/DeleteRange")
_RETRY_S = 0.025
_LOCAL, _FORWARD = Route.LOCAL, Route.FORWARD  # quicker to look up, and every call does


def forwarded(path: str) -> str:
    return _FORWARDED + path[1:]


def _turned_away(path: str) -> RpcError:
    """For a call that another member could serve."""
    if path.endswith("/RangeStream"):
        # etcd's client retries Range, but never this. On Unimplemented, kube-apiserver turns to Range.
        return RpcError(Code.UNIMPLEMENTED, "meganode: this member cannot serve RangeStream now; use Range")
    return RpcError(Code.UNAVAILABLE, _TRY_ANOTHER)


class LeaderProxy:
    def __init__(
        self, timing: Timing, connect: Callable[[str], Channel], streams: Mapping[str, bool] = LEADER_METHODS
    ) -> None:
        """`streams` has the path of each method, and whether its client sends a stream."""
        self.clock, self.hold_s = timing.clock, timing.hold_s
        self._timing, self._connect, self.streams = timing, connect, streams
        self.prefix = ""  # of the paths that it forwards to
        # Tenants' proxies, which take the same route as this one, each with a source of its local methods.
        self._followers: dict[LeaderProxy, Callable[[], Mapping[str, Handler]]] = {}
        self.route = Route.HOLD
        self.local: Mapping[str, Handler] = {}  # this member's own services, on the LOCAL route
        self.leader: Channel | None = None  # on the routes where another member leads
        self.is_draining = False  # on any route, once the member is stopping
        self.relays: dict[Call, _Relay] = {}
        self.backlog: Backlog | TenantBacklog = Backlog()
        self.forwarders: dict[str, _UnaryForwarder] = {}
        self.unary_calls = 0
        self._leader_key: tuple[int, str] | None = None
        self._held: list[_Relay] = []
        self._closing: set[asyncio.Task[None]] = set()

    def methods(self) -> dict[str, Handler]:
        return {
            (forwarded(path) if is_forwarded else path): _ProxyHandler(self, path, streams, is_forwarded)
            for path, streams in self.streams.items()
            for is_forwarded in (False, True)
        }

    def add_follower(
        self, prefix: str, backlog: TenantBacklog, local: Callable[[], Mapping[str, Handler]]
    ) -> "LeaderProxy":
        follower = LeaderProxy(self._timing, self._connect)
        follower.prefix, follower.backlog, follower._closing = prefix, backlog, self._closing
        if self.route is Route.LOCAL:
            follower.serve(local())
        elif self._leader_key:
            follower.forward_to(*self._leader_key)
        follower.route, follower.is_draining = self.route, self.is_draining
        self._followers[follower] = local
        return follower

    def remove_follower(self, follower: "LeaderProxy") -> None:
        del self._followers[follower]
        follower.hold()

    def serve(self, methods: Mapping[str, Handler]) -> None:
        self.hold()
        self.route, self.local = Route.LOCAL, methods
        self._retry_held()
        for follower, local in self._followers.items():
            follower.serve(local())

    def forward_to(self, term: int, url: str) -> None:
        if self._leader_key != (term, url):
            self.hold()
            self.route, self.leader, self._leader_key = Route.FORWARD, self._connect(url), (term, url)
            paths = (path for path in self.streams if path.endswith(_UNARY))
            self.forwarders = {path: _UnaryForwarder(self, self.leader, path) for path in paths}
            self._retry_held()
            for follower in self._followers:
                follower.forward_to(term, url)

    def hold(self) -> None:
        """Forgets the leader, and ends the streams that were served here."""
        if self.route is Route.HOLD:
            return
        if self.leader is not None:
            closing = asyncio.create_task(self._close_soon(self.leader))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        self.route, self.leader, self._leader_key = Route.HOLD, None, None
        self.local, self.forwarders = {}, {}
        for relay in list(self.relays.values()):
            if relay.handler is not None:
                relay.fail(EtcdError.LEADER_CHANGED.exception())
        for follower in self._followers:
            follower.hold()

    def observe(self, event: LeaderEvent) -> None:
        if (route := self.route.after(event)) is not self.route:
            for proxy in (self, *self._followers):
                proxy.route = route

    async def drain(self, timeout_s: float, poll_s: float) -> None:
        """Takes no new call, and waits for those under way. It leaves out streams, as a watch never ends."""
        deadline = self.clock.monotonic() + timeout_s
        for proxy in (self, *self._followers):
            proxy.is_draining = True
        while self.clock.monotonic() < deadline and any(
            each._has_calls() for each in (self, *self._followers)
        ):
            await self.clock.sleep(poll_s)

    def _has_calls(self) -> bool:
        return bool(self.unary_calls) or not all(
            self.streams[relay.path] or relay.call.closed for relay in self.relays.values()
        )

    async def close(self) -> None:
        self.hold()
        await asyncio.gather(*self._closing)

    async def _close_soon(self, channel: Channel) -> None:
        # A leader that has just handed over is still answering what it was sent.
        await self.clock.sleep(min(0.25, self.hold_s / 8))
        await channel.close()

    def wait(self, relay: "_Relay") -> None:
        if self.backlog.calls >= HELD_CALLS_MAX:
            relay.fail(EtcdError.TOO_MANY_REQUESTS.exception())
            return
        if not self._held:
            self.clock.call_later(_RETRY_S, self._retry_held)
        self._held.append(relay)
        self.backlog.add(1, 0)

    def _retry_held(self) -> None:
        held, self._held = self._held, []
        self.backlog.add(-len(held), 0)
        for relay in held:
            relay.route()


class _ProxyHandler(Handler):
    def __init__(self, proxy: LeaderProxy, path: str, client_streaming: bool, is_forwarded: bool) -> None:
        super().__init__(client_streaming)
        self._proxy = proxy
        self._path = path
        self._is_forwarded = is_forwarded

    def on_open(self, call: Call) -> int:
        self._admit(call).route()
        return 0

    def on_message(self, call: Call, message: bytes) -> int:
        proxy = self._proxy
        if self.client_streaming:
            proxy.relays[call].send(message)
        elif proxy.route is _LOCAL:
            proxy.local[self._path].on_message(call, message)
        elif (
            proxy.route is _FORWARD
            and not (self._is_forwarded or proxy.is_draining)
            and proxy.backlog.bytes < UNSENT_BYTES_MAX
            and (forwarder := proxy.forwarders.get(self._path))
        ):
            forwarder.forward(call, message)
        else:
            relay = self._admit(call)
            relay.send(message)
            relay.end_requests()
            relay.route()
        return 0

    def on_half_close(self, call: Call) -> int:
        if not call.closed:
            self._proxy.relays[call].end_requests()
        return 0

    def on_writable(self, call: Call) -> int:
        if relay := self._proxy.relays.get(call):
            relay.on_writable()
        elif self._proxy.route is _LOCAL and not self.client_streaming:
            self._proxy.local[self._path].on_writable(call)
        else:
            raise EtcdError.LEADER_CHANGED.exception()
        return 0

    def on_close(self, call: Call) -> int:
        if relay := self._proxy.relays.get(call):
            relay.close()
        elif self._proxy.route is _LOCAL and not self.client_streaming:
            self._proxy.local[self._path].on_close(call)
        return 0

    def _admit(self, call: Call) -> "_Relay":
        if self._is_forwarded and self._proxy.route is not _LOCAL:
            raise RpcError(Code.FAILED_PRECONDITION, _NOT_LEADER)
        if self._proxy.is_draining or self._proxy.route.is_unreachable:
            raise _turned_away(self._path)
        return _Relay(self._proxy, call, self._path, self._proxy.clock.monotonic())


class _UnaryForwarder(Receiver):
    """The fast path for unary KV calls to one leader. A call gets a `_Relay` only if it fails."""

    def __init__(self, proxy: LeaderProxy, leader: Channel, path: str) -> None:
        self._proxy = proxy
        self._path = path
        self._caller = leader.caller(proxy.prefix + forwarded(path), self)
        self._tokens = itertools.count()
        self._sent: dict[int, tuple[Call, bytes, float]] = {}

    def forward(self, call: Call, message: bytes) -> None:
        proxy, token = self._proxy, next(self._tokens)
        self._caller.call(token, message)
        self._sent[token] = call, message, proxy.clock.monotonic()
        proxy.unary_calls += 1
        proxy.backlog.add(0, len(message))

    def on_reply(self, token: int, message: bytes) -> int:
        return self._take(token)[0].reply(message)

    def on_error(self, token: int, error: RpcError) -> int:
        call, message, arrived_at = self._take(token)
        relay = _Relay(self._proxy, call, self._path, arrived_at)
        relay.send(message)
        relay.end_requests()
        relay.on_end(error)
        return 0

    def _take(self, token: int) -> tuple[Call, bytes, float]:
        sent = self._sent.pop(token)
        self._proxy.unary_calls -= 1
        self._proxy.backlog.add(0, -len(sent[1]))
        return sent


class _Relay:
    """One proxied call. It buffers the requests until the first reply, so that it can try another leader."""

    def __init__(self, proxy: LeaderProxy, call: Call, path: str, arrived_at: float) -> None:
        self._proxy = proxy
        self.call = call
        self.path = path
        self.handler: Handler | None = None  # if it is a stream that is served here
        self._upstream: StreamingCall | None = None
        self._buffered: list[bytes] | None = []  # None once the call cannot be retried
        self._requests_ended = False
        self._deadline = arrived_at + proxy.hold_s
        proxy.relays[call] = self

    def route(self) -> None:
        proxy = self._proxy
        if self.call.closed:
            self.close()
        elif proxy.route is _LOCAL:
            self._serve(proxy.local[self.path])
        elif proxy.route.is_unreachable:
            self.fail(_turned_away(self.path))
        elif proxy.clock.monotonic() >= self._deadline:
            self.fail(EtcdError.NO_LEADER.exception())
        elif proxy.route is _FORWARD and proxy.leader:
            self._upstream = proxy.leader.open(
                proxy.prefix + forwarded(self.path), self._on_reply, self.on_end
            )
            for message in self._buffered or ():
                self._upstream.send(message)
            if self._requests_ended:
                self._upstream.close_send()
        else:
            proxy.wait(self)

    def send(self, message: bytes) -> None:
        if self.handler is not None:
            self.handler.on_message(self.call, message)
            return
        if self._buffered is not None:
            self._buffered.append(message)
            self._proxy.backlog.add(0, len(message))
        if self._upstream is not None:
            self._upstream.send(message)
        unsent_bytes = self._upstream.queued_bytes() if self._upstream else 0
        if unsent_bytes > UNSENT_BYTES_MAX or (
            self._buffered and self._proxy.backlog.bytes > BUFFERED_BYTES_MAX
        ):
            self.fail(EtcdError.TOO_MANY_REQUESTS.exception())

    def end_requests(self) -> None:
        self._requests_ended = True
        if self.handler is not None:
            self.handler.on_half_close(self.call)
        elif self._upstream is not None:
            self._upstream.close_send()

    def on_writable(self) -> None:
        if self.handler is not None:
            self.handler.on_writable(self.call)
        elif self._upstream is not None:
            self._upstream.resume()

    def fail(self, error: RpcError) -> None:
        self.call.fail(error.code, error.message)
        self.close()

    def close(self) -> None:
        self._release()
        self._proxy.relays.pop(self.call, None)
        handler, upstream, self.handler, self._upstream = self.handler, self._upstream, None, None
        if handler is not None:
            handler.on_close(self.call)
        if upstream is not None:
            upstream.cancel()

    def _serve(self, handler: Handler) -> None:
        messages = self._release()
        if handler.client_streaming:
            self.handler = handler
            handler.on_open(self.call)
        else:
            self.close()
        for message in messages:
            deliver(handler, self.call, message)
        if self.handler is not None and self._requests_ended:
            handler.on_half_close(self.call)

    def _release(self) -> list[bytes]:
        buffered, self._buffered = self._buffered or [], None
        self._proxy.backlog.add(0, -sum(map(len, buffered)))
        return buffered

    def _on_reply(self, message: bytes) -> None:
        self._release()
        self.call.send(message)
        if self.call.closed:
            self.close()
        elif self._upstream is not None and self.call.queued_bytes() > RELAYED_BYTES_MAX:
            self._upstream.pause()
            self.call.want_writable()

    def on_end(self, error: RpcError | None) -> None:
        self._upstream = None
        if error is None:
            self.call.finish()
            self.close()
            return
        was_cut_off = error.code == Code.UNAVAILABLE
        not_applied = isinstance(error, NotProcessedError) or error.message == _NOT_LEADER
        if self._buffered is not None and (not_applied or (was_cut_off and self.path.endswith(_READS))):
            self._proxy.wait(self)
        else:
            self.fail(EtcdError.LEADER_CHANGED.exception() if was_cut_off else error)
