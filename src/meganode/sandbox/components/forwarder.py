"""`python forwarder.py SOCKET PORT` passes each connection to a Unix socket on to a loopback port.

It uses only the standard library, so that it takes little memory and starts at once.
"""

import socket
import sys
import threading
from contextlib import suppress

_READ_BYTES = 256 << 10


def _copy(source: socket.socket, target: socket.socket) -> None:
    """When one source ends, so do both directions."""
    with suppress(OSError):
        while data := source.recv(_READ_BYTES):
            with suppress(OSError):  # The target has closed, but its last output may still be unread.
                target.sendall(data)
    for each in (source, target):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _forward(client: socket.socket, port: int) -> None:
    with client, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_copy, args=(server, client), daemon=True)
        replies.start()
        _copy(client, server)
        replies.join()


def _main(path: str, port: str) -> None:
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        while True:
            threading.Thread(target=_forward, args=(listener.accept()[0], int(port)), daemon=True).start()


if __name__ == "__main__":
    _main(*sys.argv[1:])
