"""Binds the sockets that a server listens on, and words the errors of sockets."""

import os
import resource
import socket
import ssl
from pathlib import Path

from meganode.rpc.urls import Url

_BACKLOG = 4096
_RESERVED_DESCRIPTORS = 128


def describe_os_error(error: OSError) -> str:
    """The bare cause, without the address that the standard library adds to it."""
    if isinstance(error, ssl.SSLError):
        return describe_tls_error(error)
    if error.errno and not isinstance(error, socket.gaierror):
        return os.strerror(error.errno)
    return error.strerror or str(error) or "it was closed"


def describe_tls_error(error: ssl.SSLError) -> str:
    detail = getattr(error, "verify_message", None) or (error.reason or str(error)).lower().replace("_", " ")
    return f"TLS failed: {detail}"


def keep_alive(tcp: socket.socket, *, idle_s: int, interval_s: int, probes: int) -> None:
    """Makes TCP notice a peer that has vanished, after `idle_s + probes * interval_s` of silence."""
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle_s)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval_s)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)


def notice_lost_server(tcp: socket.socket) -> None:
    """For a client with no PING of its own, as in HTTP/1.1. It takes 30 s."""
    keep_alive(tcp, idle_s=15, interval_s=5, probes=3)


def bind(url: Url) -> socket.socket:
    listener = _bind_unix(url.socket_path) if url.is_unix else _bind_tcp(url.host, url.port)
    listener.listen(_BACKLOG)
    listener.setblocking(False)
    return listener


def claim_descriptors(connections: int) -> int:
    """Raises the limit on open files as far as is needed and allowed.

    Returns the highest descriptor that a connection may have.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, 2 * connections + _RESERVED_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft - 1 - min(_RESERVED_DESCRIPTORS, soft // 2)


def _bind_tcp(host: str, port: int) -> socket.socket:
    # Of a name's addresses, IPv4 is the one that every client tries.
    family, *_, address = min(
        socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0]
    )
    listener = socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    keep_alive(listener, idle_s=60, interval_s=15, probes=4)  # Accepted sockets inherit this.
    return listener


def _bind_unix(path: str) -> socket.socket:
    if Path(path).is_socket() and _is_abandoned(path):
        Path(path).unlink()
    return socket.create_server(path, family=socket.AF_UNIX)


def _is_abandoned(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
    return False
