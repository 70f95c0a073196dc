"""An upgraded connection ends while every buffer on its way is full, as when an exec has a slow reader."""

import socket
from contextlib import contextmanager

import pytest

from meganode.gateway.authn import Caller
from meganode.gateway.proxy.proxy import Proxy
from meganode.gateway.proxy.upstreams import Upstreams
from meganode.rpc.tls import open_server_context
from meganode.runtime.clock import REAL_CLOCK
from meganode.sandbox.pki.certificates import Authority
from tests.gateway.test_proxy import UPGRADE, read_until
from tests.rpc.service import http_serving
from tests.support.kube.cluster import eventually
from tests.support.rpc.endings import count_to_the_end, fill, fill_and_reset

SWITCHED = b"HTTP/1.1 101 Switching Protocols\r\nconnection: Upgrade\r\nupgrade: echo\r\n\r\n"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("keys"))


@contextmanager
def upgraded(authority):
    """The sockets of a client and of an API server, with the proxy between them."""
    pair = authority.issue("server", hosts=["127.0.0.1"])
    context = open_server_context(pair.certificate, pair.key, [authority.certificate])
    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        proxy = Proxy(Upstreams([url], authority.certificate, (pair.certificate, pair.key), REAL_CLOCK))
        with http_serving(authority, proxy.forward) as front:
            front.identify = lambda _, address: Caller(address)
            with front.connect(protocol="http/1.1") as client:
                client.socket.sendall(UPGRADE % b"/exec")
                with listener.accept()[0] as server:
                    assert server.recv(4096).startswith(b"GET /exec ")
                    server.sendall(SWITCHED)
                    read_until(client, b"\r\n\r\n")
                    yield client.socket, server
            eventually(lambda: proxy.load.upgrades == 0)
            front.run(proxy.close())


def test_all_that_the_server_wrote_before_closing_arrives(authority):
    with upgraded(authority) as (client, server):
        sent = fill(server)
        server.close()
        assert count_to_the_end(client) == sent


@pytest.mark.parametrize("chatter", [b"", b"ping"], ids=["quiet", "pinging"])
def test_all_that_left_the_server_before_a_reset_arrives(authority, chatter):
    with upgraded(authority) as (client, server):
        left = fill_and_reset(server)
        assert count_to_the_end(client, chatter) >= left


def test_all_that_the_client_wrote_before_closing_arrives(authority):
    with upgraded(authority) as (client, server):
        sent = fill(client)
        client.close()
        assert count_to_the_end(server) == sent
