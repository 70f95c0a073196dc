"""Serves each agent the updates of the node that its certificate names, and no other."""

import ssl
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from cryptography import x509
from cryptography.x509.oid import NameOID
from google.protobuf.message import DecodeError

from meganode.controllers.network_policy.subscriptions import Subscription, Subscriptions
from meganode.network import protocol_pb2 as messages
from meganode.network.protocol import FOLLOW
from meganode.rpc.server import Call, Handler, Limits, Routes, Server, ServerConnection
from meganode.rpc.status import Code, RpcError
from meganode.runtime.clock import Clock, Timer
from meganode.runtime.health import Page

_NODE_USER_PREFIX = "system:node:"
_NODES_GROUP = "system:nodes"
_NOT_READY = "the controller is still reading the cluster, or cannot reach it"
_EXPIRED = "the certificate has expired"
_LIMITS = Limits(request_bytes=1024, connections=250_000, buffered_request_bytes=1 << 20)


class _Agent(NamedTuple):
    call: Call
    subscription: Subscription
    expiry_timer: Timer | None


class AgentServer(Server):
    """Without TLS, which the controller allows only on a Unix socket, a caller may name any node."""

    def __init__(self, subscriptions: Subscriptions, pages: Callable[[bytes], Page], clock: Clock) -> None:
        super().__init__({FOLLOW: _Follow(self, None)}, limits=_LIMITS, pages=pages)
        self.is_ready = False
        self.subscriptions, self.clock = subscriptions, clock
        self._agents: dict[str, _Agent] = {}  # by node

    def admit(self, connection: ServerConnection, tls: ssl.SSLObject | None) -> Routes:
        if tls is None:
            return super().admit(connection, tls)
        return Routes({FOLLOW: _Follow(self, tls.getpeercert(binary_form=True) or b"")})

    def subscribe(self, call: Call, node: str, life_s: float | None) -> None:
        if earlier := self._agents.get(node):
            self._end(earlier.call, Code.ABORTED, f"another agent has connected as node {node}")
        timer = None
        if life_s is not None:
            timer = self.clock.call_later(life_s, self._end, call, Code.UNAUTHENTICATED, _EXPIRED)
        call.state = node
        self._agents[node] = _Agent(call, self.subscriptions.open(node, call), timer)

    def unsubscribe(self, call: Call) -> None:
        if agent := self.agent_of(call):
            del self._agents[call.state]
            self.subscriptions.close(agent.subscription)
            if agent.expiry_timer:
                agent.expiry_timer.cancel()

    def agent_of(self, call: Call) -> _Agent | None:
        """None before the call's request, and after the call has been ended."""
        agent = self._agents.get(call.state)
        return agent if agent and agent.call is call else None

    def disconnect(self, count_max: int) -> None:
        for agent in list(islice(self._agents.values(), count_max)):
            self._end(agent.call, Code.UNAVAILABLE, _NOT_READY)

    def _end(self, call: Call, code: Code, message: str) -> None:
        self.unsubscribe(call)
        call.fail(code, message)


class _Follow(Handler):
    def __init__(self, server: AgentServer, certificate: bytes | None) -> None:
        # Only a handler of client streams hears when a call ends.
        super().__init__(client_streaming=True)
        self._server, self._certificate = server, certificate

    def on_message(self, call: Call, message: bytes) -> int:
        if call.state is not None:
            raise RpcError(Code.INVALID_ARGUMENT, "a stream takes one request")
        try:
            request = messages.Request.FromString(message)
        except DecodeError:
            raise RpcError(Code.INVALID_ARGUMENT, "the request is not protobuf") from None
        server, node, life_s = self._server, request.node, None
        if self._certificate is not None:
            node, life_s = _authorize(self._certificate, node, server.clock.time())
        if not node:
            raise RpcError(Code.INVALID_ARGUMENT, "the request names no node")
        if not server.is_ready:
            raise RpcError(Code.UNAVAILABLE, _NOT_READY)
        if request.once:
            server.subscriptions.send_once(node, call)
            return call.finish()
        server.subscribe(call, node, life_s)
        return 0

    def on_half_close(self, call: Call) -> int:
        if call.state is None:
            raise RpcError(Code.INVALID_ARGUMENT, "the stream had no request")
        return 0

    def on_writable(self, call: Call) -> int:
        if agent := self._server.agent_of(call):
            self._server.subscriptions.resume(agent.subscription)
        return 0

    def on_close(self, call: Call) -> int:
        self._server.unsubscribe(call)
        return 0


def _authorize(certificate: bytes, asked: str, now: float) -> tuple[str, float]:
    """The node that a verified certificate speaks for, and for how many more seconds."""
    parsed = x509.load_der_x509_certificate(certificate)
    users, groups = (
        [str(attribute.value) for attribute in parsed.subject.get_attributes_for_oid(oid)]
        for oid in (NameOID.COMMON_NAME, NameOID.ORGANIZATION_NAME)
    )
    # As in Go, the last common name counts.
    user = users[-1] if users else ""
    if not user.startswith(_NODE_USER_PREFIX) or _NODES_GROUP not in groups:
        raise RpcError(
            Code.PERMISSION_DENIED,
            f"{user!r} is no node: that takes the name {_NODE_USER_PREFIX}NAME and the group {_NODES_GROUP}",
        )
    node = user.removeprefix(_NODE_USER_PREFIX)
    if asked not in ("", node):
        raise RpcError(Code.PERMISSION_DENIED, f"node {node} may not ask for node {asked!r}")
    if (life_s := parsed.not_valid_after_utc.timestamp() - now) <= 0:
        raise RpcError(Code.UNAUTHENTICATED, _EXPIRED)
    return node, life_s
