"""Requests to switch to SPDY or WebSocket: exec, attach, port-forward, and watches from browsers.

HTTP/2 cannot carry them, so each has a connection of its own to kube-apiserver. Nothing that the client sends
after its request is passed on unless the server agrees to switch: it would be read as a further request,
beside our certificate and with headers of the client's choosing.
"""

import asyncio
from contextlib import closing, suppress
from http import HTTPStatus

import h11

from meganode.gateway.proxy import headers
from meganode.gateway.proxy.relay import QUEUED_BYTES_MAX, TRIES, Relay
from meganode.gateway.proxy.upstreams import API_SERVER_LIMITS
from meganode.rpc.tls_socket import TlsSocket
from meganode.rpc.urls import Url

_LAST_INPUT_S = 30.0  # for kube-apiserver to take what a client sent before it left
_running: set[asyncio.Task[None]] = set()  # The loop itself holds a task only weakly.


class UpgradeRelay(Relay):
    _task: asyncio.Task[None] | None = None
    _is_switched = False

    def on_open(self, call: object) -> int:
        self._input, self._has_input, self._writable = bytearray(), asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._run())
        self.load.upgrades += 1
        _running.add(self._task)
        self._task.add_done_callback(self._on_done)
        return 0

    def on_message(self, call: object, message: bytes) -> int:
        self._input += message
        self._has_input.set()
        if len(self._input) > QUEUED_BYTES_MAX:
            self.request.set_reading(False)
        return 0

    def on_writable(self, call: object) -> int:
        self._writable.set()
        return 0

    def on_close(self, call: object) -> int:
        self.note_answer()
        if self._is_switched:
            self._has_input.set()
            self._writable.set()
            self._deadline.reschedule(asyncio.get_running_loop().time() + _LAST_INPUT_S)
        elif self._task:
            self._task.cancel()
        return 0

    def _on_done(self, task: asyncio.Task[None]) -> None:
        _running.discard(task)
        self.load.upgrades -= 1

    async def _run(self) -> None:
        try:
            url, server = await self._connect()
            with closing(server):
                await self._exchange(url, server)
        except OSError as error:
            self.give_up(str(error) or "it timed out")
        except h11.ProtocolError as error:
            self.give_up(error, HTTPStatus.BAD_GATEWAY)

    async def _connect(self) -> tuple[Url, TlsSocket]:
        context, tries_left = self.upstreams.http1_contexts[self.credential], TRIES
        while True:
            upstream = self.upstreams.choose(self.affinity)
            try:
                async with asyncio.timeout(API_SERVER_LIMITS.connect_timeout_s):
                    return upstream.url, await TlsSocket.open(upstream.url, context)
            except OSError as error:
                self.upstreams.mark_down(upstream, str(error) or "it timed out")
                if not (tries_left := tries_left - 1):
                    raise

    async def _exchange(self, url: Url, server: TlsSocket) -> None:
        request, parser = self.request, h11.Connection(h11.CLIENT)
        head = [(b"host", url.authority.encode()), (b"content-length", b"%d" % len(request.body)), *self.sent]
        opening = h11.Request(method=request.method, target=request.target, headers=head)
        events = (opening, h11.Data(request.body), h11.EndOfMessage())
        await server.write(b"".join(parser.send(event) or b"" for event in events))
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await server.read())
            elif isinstance(event, h11.Response):
                self.note_answer(event.status_code)
                request.start(event.status_code, headers.to_client(list(event.headers)))
            elif isinstance(event, h11.Data):
                await self._send(bytes(event.data))
            elif isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                self.note_answer()
                request.trust_connection()  # The caller was authorized, if by a token among its subprotocols.
                request.switch_protocols(tuple(event.headers.raw_items()))
                await self._pass_both_ways(server, parser.trailing_data[0])
                return
        request.finish()

    async def _pass_both_ways(self, server: TlsSocket, early_output: bytes) -> None:
        self._is_switched = True
        try:
            async with asyncio.timeout(None) as self._deadline, asyncio.TaskGroup() as tasks:
                passing_output = tasks.create_task(self._pass_output(server, early_output))
                await self._pass_input(server)
                passing_output.cancel()
        finally:
            self._is_switched = False

    async def _pass_output(self, server: TlsSocket, data: bytes) -> None:
        # SPDY and WebSocket mark their own ends, so a reset is passed on as a close, after all before it.
        with suppress(OSError):
            await self._send(data)
            while data := await server.read():
                await self._send(data)
        self.request.finish()

    async def _pass_input(self, server: TlsSocket) -> None:
        while self._input or not self.request.closed:
            await self._has_input.wait()
            self._has_input.clear()
            data, self._input = bytes(self._input), bytearray()
            self.request.set_reading(True)
            with suppress(OSError):  # The server has closed, but its last output may still be unread.
                await server.write(data)

    async def _send(self, data: bytes) -> None:
        self.request.send(data)
        if self.request.queued_bytes() > QUEUED_BYTES_MAX:
            self._writable.clear()
            self.request.want_writable()
            await self._writable.wait()
