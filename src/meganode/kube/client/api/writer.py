"""Writes through kube-apiserver: one request for each object, a bounded number at a time."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import zip_longest
from urllib.parse import quote

from meganode.kube.client.api import codec
from meganode.kube.client.api.encoding import encoding_of
from meganode.kube.client.api.sending import Batch, RequestQueue
from meganode.kube.client.api.session import USER_AGENT, Connection, Session, failure_of
from meganode.kube.client.cluster import Done, Failure, Outcome, PendingBatch, Writer
from meganode.kube.codec.envelope import envelope_head
from meganode.kube.registry.pod import BindingRules
from meganode.kube.types.kinds import JOBS, PODS, Kind, split_key
from meganode.rpc.http2 import Response
from meganode.rpc.status import RpcError

# Enough to keep a server busy between our turns, and few enough for two writers to fit in the queues of
# API Priority and Fairness.
IN_FLIGHT_MAX = 160
# The server gives up after a minute, and says so.
REQUEST_TIMEOUT_S = 65

_STRATEGIC_MERGE_PATCH = b"application/strategic-merge-patch+json"
_NODES_GROUP = (b"x-remote-group", b"system:nodes")


class ApiWriter(Writer):
    def __init__(self, session: Session, in_flight_max: int = IN_FLIGHT_MAX, connections: int = 1) -> None:
        self._session, self._in_flight_max = session, in_flight_max
        # The requests that were unfinished at the last count of answers, or have been taken since.
        self._counted = 0
        opened = [Connection(session) for _ in range(connections)]
        self._queue = RequestQueue(session, opened, in_flight_max, REQUEST_TIMEOUT_S, self._answered)

    @property
    def room(self) -> int:
        return max(0, self._in_flight_max - self._queue.unfinished)

    @property
    def is_idle(self) -> bool:
        return not self._queue.unfinished

    def take_share_answered(self) -> float:
        answered, self._counted = self._counted - self._queue.unfinished, self._queue.unfinished
        return answered / self._in_flight_max

    def read(self, kind: Kind, keys: Sequence[str], done: Done) -> None:
        self._submit("GET", kind, keys, [b""] * len(keys), done)

    def create(self, kind: Kind, keys: Sequence[str], values: Sequence[bytes], done: Done) -> None:
        self._submit("POST", kind, keys, encoding_of(kind).encode(kind, values, None), done)

    def update(
        self,
        kind: Kind,
        keys: Sequence[str],
        versions: Sequence[int],
        values: Sequence[bytes],
        done: Done,
        *,
        status: bool = False,
    ) -> None:
        bodies = encoding_of(kind).encode(kind, values, versions)
        self._submit("PUT", kind, keys, bodies, done, b"/status" if status else b"")

    def merge(self, kind: Kind, keys: Sequence[str], patches: Sequence[bytes], done: Done) -> None:
        """Sends strategic merge patches."""
        self._submit("PATCH", kind, keys, patches, done)

    def patch_status(
        self,
        kind: Kind,
        keys: Sequence[str],
        patches: Sequence[bytes],
        done: Done,
        nodes: Sequence[str] = (),
    ) -> None:
        """The same for statuses. A front proxy may send each in the name of one of `nodes`."""
        self._submit("PATCH", kind, keys, patches, done, b"/status", codec.node_users(nodes))

    def bind(
        self,
        keys: Sequence[str],
        versions: Sequence[int],
        pods: Sequence[bytes],
        nodes: Sequence[str],
        done: Done,
        *,
        rules: BindingRules | None = None,
    ) -> None:
        bodies = codec.bindings(envelope_head("v1", "Binding"), keys, versions, pods, nodes)
        self._submit("POST", PODS, keys, bodies, done, b"/binding")

    def delete(
        self,
        kind: Kind,
        keys: Sequence[str],
        uids: Sequence[str],
        done: Done,
        *,
        grace_s: int | None = None,
        versions: Sequence[int] = (),
    ) -> None:
        # Unlike other kinds, a Job leaves its pods behind by default.
        policy = "Background" if kind is JOBS else None
        options, pairs = encoding_of(kind).delete_options, zip_longest(uids, versions)
        bodies = [options(uid, grace_s, policy, version) for uid, version in pairs]
        self._submit("DELETE", kind, keys, bodies, done)

    def _users(self, keys: Sequence[str]) -> Sequence[bytes] | None:
        """The node in whose name each request is made, if we are a front proxy."""
        return None

    def _submit(
        self,
        method: str,
        kind: Kind,
        keys: Sequence[str],
        bodies: Sequence[bytes],
        done: Done,
        subresource: bytes = b"",
        users: Sequence[bytes] | None = None,
    ) -> None:
        collection = partial(self._collection_path, kind)
        if method == "POST" and not subresource:
            paths: Sequence[bytes] = [collection(split_key(key)[0]).encode() for key in keys]
        else:
            paths = codec.object_paths(keys, kind.namespaced, collection, subresource)
        media_type = encoding_of(kind).media_type
        body_type = _STRATEGIC_MERGE_PATCH if method == "PATCH" else media_type
        headers = [(b"accept", media_type), (b"content-type", body_type), USER_AGENT]
        if users := users or self._users(keys):
            headers.append(_NODES_GROUP)
        pending = PendingBatch(len(keys), done)
        returns_object = method != "DELETE" and subresource != b"/binding"
        self._session.writing.set()
        self._counted += len(keys)
        self._queue.submit(Batch(method, kind, paths, bodies, users, headers, pending, returns_object))

    def _collection_path(self, kind: Kind, namespace: str) -> str:
        return self._session.credentials.path_prefix + collection_path(kind, namespace)

    def _answered(self, batch: Batch, position: int, retries: int, reply: Response | RpcError | None) -> None:
        if self._session.closed:
            return
        failures = batch.pending.results.failures
        if reply is None:
            failures[position] = Failure(Outcome.NOT_FOUND, f"no {batch.kind.name} has such a name")
        elif isinstance(reply, Response) and reply.status < 300:
            if batch.returns_object:
                _take_object(batch, position, reply.body)
        elif (delay_s := self._session.retry_delay_s(reply, retries)) is not None:
            # It keeps its place in flight meanwhile, so a server that asks us to wait gets less from us.
            self._session.clock.call_later(delay_s, self._queue.resend, batch, position, retries + 1)
            return
        else:
            failures[position] = failure_of(reply, writing=batch.method != "GET")
        self._queue.finish(batch)


def _take_object(batch: Batch, position: int, body: bytes) -> None:
    results, encoding = batch.pending.results, encoding_of(batch.kind)
    try:
        value = encoding.decode(body)
        results.versions[position] = encoding.identify(value)[1]
    except ValueError as error:
        outcome = Outcome.UNAVAILABLE if batch.method == "GET" else Outcome.UNKNOWN
        results.failures[position] = Failure(outcome, f"cannot read the answer: {error}")
    else:
        if batch.method == "GET":
            results.values[position] = value


@lru_cache(maxsize=1024)
def collection_path(kind: Kind, namespace: str) -> str:
    return kind.collection_path(quote(namespace, safe=""))
