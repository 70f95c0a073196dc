"""Opens a client's connections, directly or through a proxy. Every failure is an OSError."""

import asyncio
import socket
import ssl

import h11

from meganode.rpc._sockets import notice_lost_server
from meganode.rpc.plain_socket import PlainSocket, connect, relay
from meganode.rpc.proxy import Proxy
from meganode.rpc.tls_socket import TlsSocket
from meganode.rpc.urls import Url

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_READ_BYTES = 1 << 18
HEADER_BYTES_MAX = 1 << 16

# The loop keeps only weak references to its tasks.
_relays: set[asyncio.Task[None]] = set()


async def open_streams(
    url: Url, tls: ssl.SSLContext | None, server_name: str, proxy: Proxy | None
) -> Streams:
    """Leads to the server, or to a proxy that forwards requests to it."""
    if url.is_unix:
        streams = await asyncio.open_unix_connection(url.socket_path)
    elif proxy is None:
        streams = await asyncio.open_connection(url.host, url.port)
    elif proxy.forwards(url):
        return await open_streams(proxy.url, proxy.tls, proxy.server_name or proxy.url.host, None)
    else:
        streams = await asyncio.open_connection(sock=await open_tunnel(url, proxy))
    if tls and not streams[1].is_closing():
        # Started apart, so that a slow reader pauses the socket. Were TLS paused instead, uvloop would drop
        # what it had yet to decrypt when the server closed.
        await streams[1].start_tls(tls, server_hostname=server_name)
    if streams[1].is_closing():  # uvloop would take a write to it for a bug.
        raise OSError("it was closed")
    connected = streams[1].get_extra_info("socket")
    if connected is not None and connected.family != socket.AF_UNIX:
        notice_lost_server(connected)
    return streams


async def open_tunnel(url: Url, proxy: Proxy) -> socket.socket:
    """A socket whose other end is the server. The proxy resolves the server's name."""
    if proxy.is_socks:
        return await _open_socks(url, proxy)
    if proxy.tls:
        far: PlainSocket = await TlsSocket.open(proxy.url, proxy.tls, proxy.server_name)
    else:
        far = PlainSocket(await connect(proxy.url))
    try:
        early_output = await _ask_to_connect(far, url, proxy)
        # Our HTTP/2 writes straight to a descriptor, which cannot be one that carries TLS to a proxy.
        ours, relayed = socket.socketpair()
    except BaseException:
        far.close()
        raise

    def on_done(task: asyncio.Task[None]) -> None:
        _relays.discard(task)
        relayed.close()
        far.close()

    _relays.add(task := asyncio.create_task(relay(relayed, far, early_output)))
    task.add_done_callback(on_done)
    return ours


async def next_event(http: h11.Connection, reader: asyncio.StreamReader) -> object:
    """The next part of a response, passing over interim ones such as 100 Continue."""
    try:
        while True:
            event = http.next_event()
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(_READ_BYTES))
            elif not isinstance(event, h11.InformationalResponse):
                return event
    except h11.RemoteProtocolError as error:
        raise OSError("it was closed" if reader.at_eof() else f"HTTP/1.1 failed: {error}") from None


async def _open_socks(url: Url, proxy: Proxy) -> socket.socket:
    import python_socks
    from python_socks.async_.asyncio import Proxy as Socks

    kind, address = python_socks.ProxyType.SOCKS5, proxy.url
    socks = Socks(kind, address.host, address.port, proxy.username or None, proxy.password or None, rdns=True)
    try:
        return await socks.connect(url.host, url.port)
    except (python_socks.ProxyError, ValueError) as error:
        raise OSError(f"the proxy refused: {error}") from None


async def _ask_to_connect(far: PlainSocket, url: Url, proxy: Proxy) -> bytes:
    """Returns what the server has said already, as one that speaks HTTP/2 without TLS may have."""
    http, authority = h11.Connection(h11.CLIENT, HEADER_BYTES_MAX), url.authority.encode()
    request = h11.Request(method="CONNECT", target=authority, headers=[(b"host", authority), *proxy.headers])
    await far.write(http.send(request) + http.send(h11.EndOfMessage()))
    try:
        while not isinstance(response := http.next_event(), h11.Response):
            if response is h11.NEED_DATA:
                if not (data := await far.read()):
                    raise OSError("it was closed")
                http.receive_data(data)
    except h11.RemoteProtocolError as error:
        raise OSError(f"HTTP/1.1 failed: {error}") from None
    if response.status_code >= 300:
        reason = response.reason.decode(errors="replace")
        raise OSError(f"the proxy answered {response.status_code} {reason}".strip())
    return http.trailing_data[0]
