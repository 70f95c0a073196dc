"""A tunnel through an HTTP proxy carries every byte, from the first to the last."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from meganode.rpc import urls
from meganode.rpc.proxy import Proxy
from meganode.rpc.tls import client_context
from meganode.rpc.tunnel import open_tunnel
from meganode.sandbox.pki.certificates import Authority
from tests.support.loops import on_uvloop
from tests.support.rpc.endings import count_to_the_end, fill_and_reset
from tests.support.rpc.proxies import serving


@pytest.fixture(params=["http", "https"])
def tunnel(request, tmp_path):
    """Opens one, and gives the blocking sockets of the client and of the proxy."""
    scheme, authority = request.param, Authority(tmp_path)

    def accept(listener, first_bytes):
        far = listener.accept()[0]
        if scheme == "https":
            far = serving(authority.issue("proxy", hosts=["127.0.0.1"])).wrap_socket(far, server_side=True)
        assert far.recv(4096).startswith(b"CONNECT ")
        far.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + first_bytes)
        return far

    @asynccontextmanager
    async def opened(first_bytes=b""):
        tls = client_context(None, None, authority.certificate) if scheme == "https" else None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            proxy = Proxy(urls.parse(f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"), tls=tls)
            near, far = await asyncio.gather(
                open_tunnel(urls.parse("http://localhost:2379"), proxy),
                asyncio.to_thread(accept, listener, first_bytes),
            )
        with near, far:
            near.settimeout(60)
            yield near, far

    return opened


@on_uvloop
async def test_what_the_server_says_first_may_come_with_the_proxy_s_answer(tunnel):
    async with tunnel(b"settings") as (near, far):
        far.close()
        assert await asyncio.to_thread(near.recv, 100) == b"settings"


@pytest.mark.parametrize("chatter", [b"", b"ping"], ids=["quiet", "pinging"])
@on_uvloop
async def test_all_that_left_the_proxy_before_a_reset_arrives(tunnel, chatter):
    async with tunnel() as (near, far):
        left = await asyncio.to_thread(fill_and_reset, far)
        assert await asyncio.to_thread(count_to_the_end, near, chatter) >= left
