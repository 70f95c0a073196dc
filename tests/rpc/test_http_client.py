"""The client that chooses its protocol, against HTTP/1.1 servers that misbehave or are replaced."""

import asyncio
import socket
import ssl
from contextlib import asynccontextmanager, suppress

import pytest

from meganode.rpc import urls
from meganode.rpc.dialer import ClientLimits
from meganode.rpc.http_client import HttpClient
from meganode.rpc.status import Code, NotProcessedError, RpcError
from meganode.rpc.tunnel import open_streams
from meganode.sandbox.pki.certificates import Authority
from tests.rpc.peer import raw_server
from tests.support.loops import on_uvloop, until
from tests.support.rpc.proxies import relay

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
HANG_UP = b"<hang up>"


@asynccontextmanager
async def answering(*answers, **limits):
    """A client, and the writer of the connection on which each request came. Later requests are held."""
    answers, connections = list(answers), []

    async def serve(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while not (await reader.readuntil(b"\r\n\r\n")).startswith(b"PRI"):
                connections.append(writer)
                answer = answers.pop(0) if answers else b""
                writer.write(answer.removesuffix(HANG_UP))
                if answer.endswith(HANG_UP):
                    break
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with client_of(url, limits=ClientLimits(**limits)) as client:
            client.url = url
            yield client, connections


@asynccontextmanager
async def client_of(url, **options):
    client = HttpClient(url, **options)
    try:
        yield client
    finally:
        await client.close()


@on_uvloop
async def test_a_connection_is_used_again_only_after_a_clean_response():
    answers = [
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
        OK + b"stray",
        b"HTTP/1.0 200 OK\r\n\r\nok" + HANG_UP,
        OK,
    ]
    async with answering(*answers) as (client, connections):
        assert [(await client.fetch("GET", "/")).body for _ in answers] == [b"ok"] * 4
    assert [connections.index(each) for each in connections] == [0, 0, 2, 3]


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (HANG_UP, Code.UNAVAILABLE),
        (OK[:-1] + HANG_UP, Code.UNAVAILABLE),
        (CHUNKED + b"1\r\na\r\n" + HANG_UP, Code.UNAVAILABLE),
        (b"SSH-2.0\r\n\r\n", Code.UNAVAILABLE),
        (b"HTTP/1.1 200 OK\r\na: " + b"a" * 70_000, Code.UNAVAILABLE),
        (CHUNKED + b"b\r\nhello world\r\n", Code.RESOURCE_EXHAUSTED),
        (b"", Code.DEADLINE_EXCEEDED),
    ],
    ids=["closed", "short", "unfinished", "junk", "long-header", "long-body", "silent"],
)
@on_uvloop
async def test_a_write_with_no_whole_answer_is_not_called_safe_to_repeat(answer, code):
    async with answering(OK, answer, OK, reply_bytes=10) as (client, _):
        await client.fetch("GET", "/")
        with pytest.raises(RpcError) as raised:
            await client.fetch("POST", "/", timeout_s=30 if answer else 0.1)
        assert (type(raised.value), raised.value.code) == (RpcError, code)
        assert (await client.fetch("GET", "/")).body == b"ok"


@on_uvloop
async def test_a_slow_reader_gets_the_whole_reply_of_a_tls_server_that_has_closed(tmp_path):
    authority, size = Authority(tmp_path), 1 << 20
    pair = authority.issue("server", hosts=["127.0.0.1"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pair.certificate, pair.key)

    def serve(listener):
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(bytes(size))

    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as listener:
        serving = asyncio.create_task(asyncio.to_thread(serve, listener))
        url = urls.parse(f"https://127.0.0.1:{listener.getsockname()[1]}")
        trusting = ssl.create_default_context(cafile=authority.certificate)
        reader, writer = await open_streams(url, trusting, url.host, None)
        writer.write(b"request")
        received = 0
        while data := await reader.read(1024):
            received += len(data)
            await asyncio.sleep(0)
        writer.transport.abort()
        await serving
    assert received == size


@on_uvloop
async def test_leaving_a_stream_closes_its_connection():
    async with answering(CHUNKED + b"1\r\na\r\n") as (client, connections):
        async with client.stream("GET", "/") as stream:
            assert await anext(stream) == b"a"
        await until(connections[0].is_closing)


@on_uvloop
async def test_open_requests_are_bounded_and_end_with_the_client():
    replies = []
    async with answering(http1_requests=2) as (client, connections):
        for _ in range(3):
            client.request("GET", "/", [], b"", replies.append)
        await until(lambda: replies and len(connections) == 2)
    await until(lambda: len(replies) == 3)
    lost = (RpcError, Code.UNAVAILABLE)
    assert [(type(each), each.code) for each in replies] == [
        (NotProcessedError, Code.RESOURCE_EXHAUSTED),
        lost,
        lost,
    ]


@on_uvloop
async def test_the_protocol_follows_the_server_at_the_address():
    def respond(peer, stream):
        peer.h2.send_headers(stream, [(":status", "204")], end_stream=True)

    async def status():
        for _ in range(3):
            with suppress(RpcError):
                return (await client.fetch("GET", "/")).status
        return None

    async with answering(OK, OK) as (http1, _), raw_server(respond) as (http2_url, _):
        with relay(http2_url) as front:
            ports = {204: front.target_port, 200: int(http1.url.rpartition(":")[2])}
            async with client_of(f"http://{front.address}") as client:
                for expected in (204, 200):
                    front.target_port = ports[expected]
                    front.hang_up()
                    assert await status() == expected
