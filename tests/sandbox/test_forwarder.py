"""The forwarder from a Unix socket to a loopback port."""

import socket
import threading
from contextlib import contextmanager

from meganode.sandbox.components import forwarder
from tests.support.rpc.endings import count_to_the_end, fill, fill_and_reset


@contextmanager
def forwarded():
    """The sockets of a client and of a server."""
    client, accepted = socket.socketpair()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = accepted, listener.getsockname()[1]
        forwarding = threading.Thread(target=forwarder._forward, args=arguments, daemon=True)
        forwarding.start()
        with client, listener.accept()[0] as server:
            yield client, server
        forwarding.join()


def test_all_that_left_the_server_before_a_reset_arrives_though_the_client_still_writes():
    with forwarded() as (client, server):
        left = fill_and_reset(server)
        assert count_to_the_end(client, b"ping") >= left


def test_all_that_the_client_wrote_before_closing_arrives():
    with forwarded() as (client, server):
        sent = fill(client)
        client.close()
        assert count_to_the_end(server) == sent
