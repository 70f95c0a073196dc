"""The cluster behind a kube-apiserver."""

import random
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from urllib.parse import urlencode
from weakref import WeakSet

import msgspec

from meganode.kube.client.api import discovery
from meganode.kube.client.api.coalescing import read_in_turns
from meganode.kube.client.api.encoding import JSON, decode_status, encoding_of
from meganode.kube.client.api.session import Connection, Session, failure_of
from meganode.kube.client.api.writer import REQUEST_TIMEOUT_S, ApiWriter, collection_path
from meganode.kube.client.cluster import Changes, ClusterError, Outcome, Writer
from meganode.kube.client.reflector import ExpiredError, Query, ReflectingCluster
from meganode.kube.storage.changes import Page
from meganode.kube.types.kinds import Kind
from meganode.kube.types.versions import minor_of
from meganode.rpc.http2 import Headers, Response
from meganode.rpc.status import RpcError

# kube-apiserver may allow as few as 100 streams on a connection.
_READS_PER_CONNECTION = 80
# As client-go does, so that watches spread over API servers, and a dead one is noticed.
_WATCH_LIFE_S = (300, 600)


class _Version(msgspec.Struct, rename="camel"):
    minor: str = ""
    emulation_minor: str = ""
    git_version: str = ""


class ApiCluster(ReflectingCluster):
    direct = False
    page_size = 2000

    def __init__(self, session: Session) -> None:
        super().__init__(session.clock)
        self._session = session
        self._asserted: Headers = ()  # by a front proxy, about the reader
        # Each connection is here once for each further list or watch that it can carry.
        self._free_streams: list[Connection] = []
        self._writers: WeakSet[ApiWriter] = WeakSet()

    def writer(self) -> Writer:
        self._writers.add(writer := ApiWriter(self._session))
        return writer

    async def coalesce_reads(self) -> None:
        writing = self._session.writing
        while await writing.wait():
            await read_in_turns(self._writers, self._session.clock)
            writing.clear()

    async def close(self) -> None:
        await self._session.close()

    async def probe(self) -> None:
        await self._get("/version", JSON)

    async def server_version(self) -> int | None:
        version = await self._version()
        return minor_of(f"1.{version.emulation_minor or version.minor}") or minor_of(version.git_version)

    async def git_version(self) -> str:
        return (await self._version()).git_version

    async def namespaced_kinds(self) -> list[Kind]:
        return await discovery.namespaced_kinds(lambda path: self._get(path, JSON))

    async def _version(self) -> _Version:
        try:
            return msgspec.json.decode(await self._get("/version", JSON), type=_Version)
        except msgspec.DecodeError:
            return _Version()

    async def _list(self, query: Query) -> AsyncGenerator[Page, None]:
        encoding, continuation = encoding_of(query.kind), ""
        while True:
            path = _path(query, {"limit": self.page_size, "continue": continuation})
            body = await self._get(path, encoding.media_type)
            with _reading(query):
                values, version, continuation = encoding.decode_list(body)
                identities = [encoding.identify(value) for value in values]
            yield Page(
                Changes([key for key, _ in identities], [at for _, at in identities], [*values]), version
            )
            if not continuation:
                return

    async def _watch(self, query: Query, after: int) -> AsyncGenerator[Page, None]:
        session, encoding = self._session, encoding_of(query.kind)
        life_s = random.randint(*_WATCH_LIFE_S)
        options = {
            "watch": "true",
            "resourceVersion": after,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": life_s,
        }
        path = session.credentials.path_prefix + _path(query, options)
        headers = [*session.headers(encoding.media_type), *self._asserted]
        with self._connection() as connection, _reading(query):
            async with connection.client.stream(
                "GET", path, headers, b"", life_s + REQUEST_TIMEOUT_S
            ) as stream:
                if stream.status != 200:
                    reply = Response(stream.status, stream.headers, await stream.read())
                    await self._clock.sleep(session.retry_delay_s(reply, 0) or 0)
                    raise _error(reply)
                received = bytearray()
                async for chunk in stream:
                    received += chunk
                    changes, version, failure = encoding.take_events(received)
                    yield Page(changes, version)
                    if failure is not None:
                        raise _error(Response(decode_status(failure).code, {}, failure))

    async def _get(self, path: str, media_type: bytes) -> bytes:
        session, retries = self._session, 0
        path = session.credentials.path_prefix + path
        while True:
            reply: Response | RpcError
            try:
                with self._connection() as connection:
                    headers = [*session.headers(media_type), *self._asserted]
                    reply = await connection.client.fetch("GET", path, headers, b"", REQUEST_TIMEOUT_S)
                if reply.status == 200:
                    return reply.body
            except RpcError as error:
                reply = error
            if (delay_s := session.retry_delay_s(reply, retries)) is None:
                raise _error(reply)
            retries += 1
            await self._clock.sleep(delay_s)

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        if not self._free_streams:
            self._free_streams += [Connection(self._session)] * _READS_PER_CONNECTION
        connection = self._free_streams.pop()
        try:
            yield connection
        finally:
            self._free_streams.append(connection)


def _path(query: Query, options: dict[str, object]) -> str:
    selectors = {"fieldSelector": query.fields, "labelSelector": query.labels}
    given = {name: value for name, value in {**options, **selectors}.items() if value}
    return f"{collection_path(query.kind, query.namespace)}?{urlencode(given)}"


def _error(reply: Response | RpcError) -> ClusterError:
    failure = failure_of(reply, writing=False)
    is_gone = isinstance(reply, Response) and reply.status == 410
    # A version that is too large means that the store was put back to an earlier state.
    if is_gone or "Too large resource version" in failure.message:
        return ExpiredError(failure.message)
    return ClusterError(*failure)


@contextmanager
def _reading(query: Query) -> Iterator[None]:
    try:
        yield
    except RpcError as error:
        raise _error(error) from error
    except ValueError as error:
        raise ClusterError(
            Outcome.REFUSED, f"cannot read the server's {query.kind.resource}: {error}"
        ) from error
