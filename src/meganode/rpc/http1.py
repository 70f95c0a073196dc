"""The server's side of HTTP/1.1: the requests of one connection, one at a time."""

from http import HTTPStatus
from http.client import responses

import h11

from meganode.rpc._http import HttpSession
from meganode.rpc._http1_request import new_http1_request

_READING = (h11.IDLE, h11.SEND_BODY)
_FRAMING = (b"content-length", b"transfer-encoding")
# h11 is given input only when it asks, so that pipelined requests wait where they can be counted.
_FEED_BYTES = 1 << 16


class Http1Protocol:
    def __init__(self, connection: HttpSession) -> None:
        self._connection, self._limits = connection, connection.limits
        self._parser = h11.Connection(h11.SERVER, self._limits.header_bytes)
        self._input, self._body = bytearray(), bytearray()
        self._is_upgraded = self._has_body = False
        self.request = new_http1_request(connection)

    def receive(self, data: bytes) -> None:
        if self._is_upgraded:
            self.request.deliver_body(data)
            return
        self._input += data
        self._advance()
        if len(self._input) > self._limits.pipelined_bytes:
            self._connection.abort("too many HTTP/1.1 requests were sent at once")

    def on_flush(self) -> None:
        self._connection.write_unsent()
        self.request.notify_if_writable()
        if not self._is_upgraded:
            self._advance()

    def switch_protocols(self, headers: tuple[tuple[bytes, bytes], ...]) -> None:
        self._send(
            h11.InformationalResponse(status_code=101, reason="Switching Protocols", headers=[*headers])
        )
        self._is_upgraded = self.request.close_connection = True
        early, self._input = self._parser.trailing_data[0] + self._input, bytearray()
        if early:
            self.request.deliver_body(early)

    def send_head(self, status: int, headers: tuple[tuple[bytes, bytes], ...]) -> None:
        # A body that was being gathered has been refused, so no other request is worth waiting for.
        if self._limits.body_bytes is not None and self._parser.their_state in _READING:
            self.request.close_connection = True
        last = [(b"connection", b"close")] if self.request.close_connection else []
        self._send(
            h11.Response(status_code=status, reason=responses.get(status, ""), headers=[*headers, *last])
        )

    def send_chunk(self, chunk: bytes) -> None:
        if self._is_upgraded:
            self._connection.enqueue(chunk)
        else:
            self._send(h11.Data(chunk))

    def send_end(self) -> None:
        if not self._is_upgraded:
            self._send(h11.EndOfMessage())
        self._connection.write_unsent()
        if self._is_upgraded:
            self._connection.close_output()  # `finish` has set the time for the client to close.
        elif not self.request.close_connection:
            self._connection.close_after(self._limits.idle_timeout_s)
        elif self._has_body and self._parser.their_state is h11.SEND_BODY:
            # A client whose write fails may never read the response, so `_step` closes after the body.
            self._body.clear()
            self._connection.close_after(self._limits.linger_timeout_s)
        else:
            self._connection.close()

    def _send(self, event: h11.Event) -> None:
        self._connection.enqueue(self._parser.send(event) or b"")

    def _advance(self) -> None:
        try:
            while not self._connection.ended and self._step():
                pass
        except h11.RemoteProtocolError as error:
            if self.request.closed or self.request.started:
                self._connection.abort(f"HTTP/1.1 failed: {error}")
            else:
                self.request.close_connection = True
                self.request.refuse(error.error_status_hint)

    def _step(self) -> bool:
        """Handles one event. Returns False if it must wait for input, for a response or for the socket."""
        parser = self._parser
        if parser.their_state not in _READING:
            if parser.our_state is h11.MUST_CLOSE:
                self._connection.close()
            # The next request waits until the socket has taken this one's response, so nothing piles up.
            if parser.our_state is not h11.DONE or self._connection.queued_bytes():
                return False
            parser.start_next_cycle()
            self.request = new_http1_request(self._connection)
        match event := parser.next_event():
            case h11.Request():
                self._on_head(event)
            case h11.Data():
                self._on_data(event.data)
            case h11.EndOfMessage():
                self._on_end()
            case _ if self._input:
                parser.receive_data(bytes(self._input[:_FEED_BYTES]))
                del self._input[:_FEED_BYTES]
            case _:
                return False
        return True

    def _on_head(self, head: h11.Request) -> None:
        request = self.request
        request.method, request.target = head.method, head.target
        self._has_body = any(name in _FRAMING and value != b"0" for name, value in head.headers)
        request.headers = b"".join(b"\n%s:%s" % each for each in head.headers if each[0] != b"content-length")
        self._connection.close_after(self._limits.request_timeout_s)
        if len(request.target) + len(request.headers) > self._limits.header_bytes:
            request.refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        elif self._limits.body_bytes is None:
            request.dispatch()
        if self._parser.they_are_waiting_for_100_continue:
            self._send(h11.InformationalResponse(status_code=100, reason="Continue", headers=[]))

    def _on_data(self, data: bytes) -> None:
        if self.request.closed:
            return
        if self._limits.body_bytes is None:
            self.request.deliver_body(bytes(data))
        elif len(self._body) + len(data) > self._limits.body_bytes:
            self.request.refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        elif not self.request.hold(len(data)):
            self.request.refuse(HTTPStatus.TOO_MANY_REQUESTS)
        else:
            self._body += data

    def _on_end(self) -> None:
        if self._limits.body_bytes is None:
            self.request.deliver_body(None)
        elif not self.request.closed:
            self.request.body, self._body = bytes(self._body), bytearray()
            self.request.dispatch()
