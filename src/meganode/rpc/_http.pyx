"""An HTTP request as a server's code sees it, in HTTP/2 or HTTP/1.1, and the connection that carries it.

A response is either whole:

    request.respond(200, headers, body)

or a stream, which costs no task:

    request.attach(handler)      # optional: it gets on_writable and on_close
    request.start(200, headers)  # the headers leave at once
    request.send(chunk)          # while queued_bytes() is high, call want_writable() instead
    request.finish()             # or abort(), which the client sees as an error

In HTTP/1.1, `switch_protocols` may take the place of `start`. The connection then carries bare bytes both ways.
"""

import logging

from meganode.rpc._budget cimport SMALL_BYTES
from meganode.rpc._session cimport Session
from meganode.rpc._stream cimport CODE_RESOURCE_EXHAUSTED, WRITABLE_BYTES

from meganode.rpc.status import RpcError

cdef object log = logging.getLogger("meganode.rpc")


cdef class HttpSession(Session):
    """What the connections of `HttpServer` and of the gRPC server have in common."""

    def __init__(self, server, context, limits):
        Session.__init__(self, context, None)
        self.server, self.limits, self.budget = server, limits, server.budget
        self.meter = server.meter
        self.gathers_bodies = limits.body_bytes is not None
        self.header_bytes_max, self.body_bytes_max = limits.header_bytes, limits.body_bytes or 0
        self.stream_bytes_max, self.request_timeout_s = limits.stream_bytes, limits.request_timeout_s

    def connection_lost(self, error):
        self.close_after(None)
        if self.http1 is not None:
            self.http1.request.mark_closed()
            self.http1 = None
        self.server.release(self, self.fault if error is None else None)
        Session.connection_lost(self, error)
        self.charge_unread()

    def close_after(self, seconds, fault=None):
        """Replaces the connection's one timer. None only cancels it."""
        if self.close_timer is not None:
            self.close_timer.cancel()
        self.close_timer = seconds and self.server.clock.call_later(seconds, self._expire, seconds, fault)

    def _expire(self, seconds, fault):
        if self.stream_count and not self.ended:  # It is not idle, and streams have deadlines of their own.
            self.close_after(seconds, fault)
        else:
            self.abort(fault)

    cdef int on_bytes(self, const unsigned char* data, size_t size) except -1:
        if self.http1 is None:
            return Session.on_bytes(self, data, size)
        self.http1.receive(data[:size])
        return 0

    cdef int on_flush(self) except -1:
        Session.on_flush(self)
        if self.http1 is not None:
            self.http1.on_flush()
        return self.charge_unread()

    cdef int charge_unread(self) except -1:
        cdef Py_ssize_t unread = self.queued_bytes()
        self.budget.unread_bytes -= unread - self.charged_unread_bytes
        self.charged_unread_bytes = unread
        return 0

    cpdef size_t queued_bytes(self):
        if self.http1 is None:
            return self.totals.queued
        return self.unsent_bytes + (self.transport.get_write_buffer_size() if self.blocked else 0)

    # The rest is for `http1.Http1Protocol`.

    cdef int begin_http1(self) except -1:
        self.unsent = []
        self.http1 = self.server.begin_http1(self)
        return 0

    def enqueue(self, bytes data not None):
        self.unsent.append(data)
        self.unsent_bytes += len(data)
        self.schedule_flush()

    def write_unsent(self):
        cdef bytes data = b"".join(self.unsent)
        self.unsent.clear()
        self.unsent_bytes = 0
        if data:
            self.write(data, len(data))

    def set_reading(self, bint is_reading):
        if self.ended or self.reading_paused != is_reading:
            return
        self.reading_paused = not is_reading
        if is_reading:
            self.transport.resume_reading()
        else:
            self.transport.pause_reading()

    def close(self):
        self.hang_up(None)

    def close_output(self):
        self.set_reading(True)
        self.close_half()


cdef class Request(Call):
    """It may be answered at any later time from the server's loop. Once `closed`, writes are ignored.

    `target` is the path and the query, as sent. `headers` has, for each header but content-length, a newline,
    the name in lower case, a colon and the value: in one string, headers that many requests share can be
    looked up rather than parsed. Setting `close_connection` makes this an HTTP/1.1 connection's last request.
    """

    @classmethod
    def __class_getitem__(cls, peer_type):
        return cls

    def respond(self, int status, tuple headers not None, bytes body not None):
        """Sends a whole response. It adds content-length."""
        if self.closed:
            return
        if self.started:
            raise RuntimeError("the response has started already")
        if self.handler is not None:
            self.set_timeout(self.connection.limits.idle_timeout_s)
        self.count_response(status, 0)
        self.send_whole(status, headers, body)
        self.mark_closed()

    def attach(self, Handler handler not None):
        """Lifts the request's timeout, and calls `on_open`. `on_close` follows once, however the request ends.

        Where the server does not gather bodies, `on_message` gets the pieces and `on_half_close` the end.
        """
        self.handler = handler
        if self.closed:
            self.connection.post_notice(self)
            return
        self.set_timeout(None)
        try:
            handler.on_open(self)
        except Exception as error:
            self.fail_with(error)

    def start(self, int status, tuple headers not None):
        """Lifts the request's timeout, and sends the headers of a response whose body will be streamed."""
        if self.closed:
            return
        if self.started:
            raise RuntimeError("the response has started already")
        self.set_timeout(None)
        self.send_head(status, headers)
        self.count_response(status, 0)
        self.started = True
        if self.method == b"HEAD":
            self.finish()

    cpdef int send(self, bytes message) except -1:
        """Queues a chunk of the body, or aborts the stream if its client has fallen too far behind."""
        if self.closed:
            return 0
        if not self.started:
            raise RuntimeError("the response has not started")
        if self.queued_bytes() > (
            self.connection.stream_bytes_max if self.connection.budget.unread_bytes > 0 else SMALL_BYTES
        ):
            self.abort()
        elif len(message):
            self.count_response(0, len(message))
            self.send_chunk(message)
        return self.connection.charge_unread()

    cpdef int finish(self) except -1:
        if self.closed:
            return 0
        if not self.started:
            return self.refuse(500)
        self.set_timeout(self.connection.limits.idle_timeout_s)
        self.send_end()
        return self.mark_closed()

    def switch_protocols(self, tuple headers not None):
        """Accepts an upgrade. The attached handler's `on_message` gets all that the client sends from then on."""
        if not self.closed:
            self.started = True
            self.count_response(101, 0)
            self.connection.http1.switch_protocols(headers)

    def set_reading(self, bint is_reading):
        """After an upgrade: stops reading from the client, or starts again."""
        self.connection.set_reading(is_reading)

    @property
    def is_anonymous(self):
        """Whether the connection has shown no certificate, and has not been trusted since."""
        return self.connection.is_anonymous

    def trust_connection(self):
        """Lifts the limits of an anonymous connection, whose client has proved who it is in some other way."""
        self.connection.trust()

    def abort(self):
        """Drops what is queued, and resets the stream or, in HTTP/1.1, closes the connection."""
        if not self.closed:
            self.send_reset()
            self.mark_closed()

    cpdef int fail(self, int code, str message) except -1:
        return self.refuse(429 if code == CODE_RESOURCE_EXHAUSTED else 500)

    cpdef int want_writable(self) except -1:
        if self.handler is None and not self.closed:
            raise RuntimeError("no handler is attached")
        self._wants_writable = True
        self.notify_if_writable()
        return 0

    # For the two protocols

    cpdef int refuse(self, int status) except -1:
        if self.started:
            self.abort()
        elif not self.closed:
            self.begin_counting()
            self.connection.server.refuse(self, status)
        return 0

    cpdef int dispatch(self) except -1:
        self.begin_counting()
        try:
            self.connection.server.serve(self)
        except Exception as error:
            self.fail_with(error)
        return 0

    cpdef int deliver_body(self, bytes piece) except -1:
        """None stands for the end of the body."""
        if self.handler is None or self.closed:
            return 0
        if self.traffic is not None and piece is not None:
            self.traffic.request_bytes += len(piece)
        try:
            return self.handler.on_half_close(self) if piece is None else self.handler.on_message(self, piece)
        except Exception as error:
            return self.fail_with(error)

    cpdef int mark_closed(self) except -1:
        if not self.closed and self.handler is not None:
            self.connection.post_notice(self)
        self.closed = True
        if self.traffic is not None and self.traffic.on_end is not None:
            on_end, self.traffic.on_end = self.traffic.on_end, None
            on_end()
        return 0

    cdef int begin_counting(self) except -1:
        if self.connection.meter is not None and self.traffic is None:
            self.traffic = self.connection.meter.traffic_of(self, self.headers or b"")
            self.traffic.requests += 1
            self.traffic.request_bytes += 0 if self.body is None else len(self.body)
        return 0

    cdef void count_response(self, int status, size_t size) noexcept:
        """A status of 0 leaves the last one."""
        if self.traffic is not None:
            self.traffic.response_bytes += size
            if status:
                self.traffic.status = status

    def notify_if_writable(self):
        if self._wants_writable and not self.closed and self.queued_bytes() <= WRITABLE_BYTES:
            self.connection.post_notice(self)

    cdef int _on_notice(self) except -1:
        cdef Handler handler = self.handler
        if handler is None:
            return 0
        try:
            if self.closed:
                self.handler = None
                handler.on_close(self)
            elif self._wants_writable and self.queued_bytes() <= WRITABLE_BYTES:
                self._wants_writable = False
                handler.on_writable(self)
        except Exception as error:
            self.fail_with(error)
        return 0

    cdef int fail_with(self, error) except -1:
        if isinstance(error, RpcError):
            return self.fail(error.code, error.message)
        log.error("cannot answer %r %r", self.method, self.target, exc_info=error)
        return self.refuse(500)

    # What `_http1_request` and `_http2_request` implement

    cdef int set_timeout(self, seconds) except -1:
        raise NotImplementedError

    cdef int send_whole(self, int status, tuple headers, bytes body) except -1:
        raise NotImplementedError

    cdef int send_head(self, int status, tuple headers) except -1:
        raise NotImplementedError

    cdef int send_chunk(self, bytes chunk) except -1:
        raise NotImplementedError

    cdef int send_end(self) except -1:
        raise NotImplementedError

    cdef int send_reset(self) except -1:
        raise NotImplementedError
