"""Joins Python functions to gRPC methods."""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from google.protobuf.message import Message

from meganode.etcd.errors import EtcdError
from meganode.rpc.server import Call, Handler
from meganode.rpc.status import RpcError
from meganode.store.journal._commits import Commits
from meganode.store.mvcc import replies
from meganode.store.mvcc.slices import Sliced
from meganode.store.mvcc.validation import parse
from meganode.store.tenant import Tenant

M = TypeVar("M", bound=Message)


class Method(Handler, Generic[M]):
    """For a function that answers the call itself."""

    def __init__(self, request_type: type[M], serve: Callable[[Call, M], object]) -> None:
        super().__init__()
        self._request_type = request_type
        self._serve = serve

    def on_message(self, call: Call, message: bytes) -> int:
        self._serve(call, parse(self._request_type, message))
        return 0


def at_once(request_type: type[M], answer: Callable[[M], Message]) -> Handler:
    return Method(request_type, lambda call, request: call.reply(answer(request).SerializeToString()))


def applied(
    tenant: Tenant, request_type: type[M], answer: Callable[[M, int], Sliced[list[bytes]]]
) -> Handler:
    """`answer` gets a request and its size, and gives a response that lacks only the header."""

    def respond(message: bytes) -> Sliced[list[bytes]]:
        parts = yield from answer(parse(request_type, message), len(message))
        return [tenant.encoded_header(tenant.keyspace.revision), *parts]

    return Applied(tenant, respond)


class Applied(Handler):
    """Replies once the request has had its turn, and all that it wrote or saw is committed."""

    def __init__(self, tenant: Tenant, respond: Callable[[bytes], Sliced[list[bytes]]]) -> None:
        super().__init__()
        self._tenant = tenant
        self._respond = respond

    def on_message(self, call: Call, message: bytes) -> int:
        self._tenant.applier.submit(call, self._apply(call, message), len(message))
        return 0

    def _apply(self, call: Call, message: bytes) -> Sliced[None]:
        commits = self._tenant.commits
        refuse_if_full(commits)
        try:
            parts = yield from self._respond(message)
        except RpcError as error:
            # A refusal waits too, as it may rest on a write that is then lost.
            commits.then(call, partial(call.fail, error.code, error.message))
        else:
            commits.then(call, partial(call.reply_parts, parts), replies.size_of(parts))


def finish_in_turn(tenant: Tenant, call: Call) -> None:
    """Ends a stream, after the replies to all that it has sent."""

    def finish() -> Sliced[None]:
        tenant.commits.then(call, call.finish)
        yield from ()

    tenant.applier.submit(call, finish())


def refuse_if_full(commits: Commits) -> None:
    if commits.is_full():
        commits.refused += 1
        raise EtcdError.TOO_MANY_REQUESTS.exception()


def confirmed(tenant: Tenant, handler: Handler) -> Handler:
    """For what reads committed state. With a shared journal, it must first be sure that we still lead."""
    return _Confirmed(tenant, handler) if tenant.is_shared else handler


class Refused(Handler):
    """Fails every call as soon as it begins, whatever the method."""

    def __init__(self, error: RpcError | Callable[[], RpcError]) -> None:
        super().__init__(client_streaming=True)
        self._error = error

    def on_open(self, call: Call) -> int:
        error = self._error() if callable(self._error) else self._error
        return call.fail(error.code, error.message)

    def on_message(self, call: Call, message: bytes) -> int:
        return self.on_open(call)


class Wrapper(Handler):
    """Passes everything but messages straight to another handler."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(handler.client_streaming)
        self._handler = handler

    def on_open(self, call: Call) -> int:
        return self._handler.on_open(call)

    def on_half_close(self, call: Call) -> int:
        return self._handler.on_half_close(call)

    def on_writable(self, call: Call) -> int:
        return self._handler.on_writable(call)

    def on_close(self, call: Call) -> int:
        return self._handler.on_close(call)


class _Confirmed(Wrapper):
    def __init__(self, tenant: Tenant, handler: Handler) -> None:
        super().__init__(handler)
        self._commits, self._share = tenant.commits, tenant.share

    def on_message(self, call: Call, message: bytes) -> int:
        refuse_if_full(self._commits)
        action = partial(deliver, self._handler, call, message)
        if self._share:  # A commit lets go of many reads at once, and a tenant's must take their turns.
            action = partial(self._share.call_soon, action)
        return self._commits.then(call, action, len(message))


def deliver(handler: Handler, call: Call, message: bytes) -> None:
    """Hands over a message that has had to wait, as the server would have."""
    try:
        if not call.closed:
            handler.on_message(call, message)
    except RpcError as error:
        call.fail(error.code, error.message)
