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

cimport cython
from libc.string cimport memchr, memcpy

from meganode.rpc._nghttp2 cimport NGHTTP2_CANCEL, NGHTTP2_NO_ERROR, nghttp2_nv
from meganode.rpc._session cimport *
from meganode.rpc._stream cimport *

from meganode.rpc.status import RpcError

cdef extern from "string.h":
    void* memmem(const void* text, size_t text_size, const void* piece, size_t piece_size)

cdef enum:
    RESPONSE_HEADERS_MAX = 64
    # A request may hold this much whatever is left of the budget, so large ones starve no small one.
    SMALL_BYTES = 8192

cdef object log = logging.getLogger("meganode.rpc")


@cython.final
cdef class Budget:
    """What is left of the limits that a server's connections share."""

    def __init__(self, limits):
        self.large_bytes, self.unread_bytes = limits.large_bytes, limits.unread_bytes


@cython.final
@cython.internal
cdef class Charge:
    """What one request has taken from a budget, which its connection may have left since."""

    cdef Budget budget
    cdef size_t held_bytes, charged_bytes

    def __init__(self, Budget budget):
        self.budget = budget

    cdef bint add(self, size_t size, size_t held_elsewhere) noexcept:
        if held_elsewhere + self.held_bytes + size > SMALL_BYTES:
            if self.budget.large_bytes < <Py_ssize_t>size:
                return False
            self.budget.large_bytes -= size
            self.charged_bytes += size
        self.held_bytes += size
        return True

    cdef void refund(self) noexcept:
        self.budget.large_bytes += self.charged_bytes
        self.charged_bytes = 0


@cython.final
cdef class Traffic:
    """The bytes of one request's bodies, or of many. `on_end` is called when a request has closed."""


@cython.final
cdef class Meter:
    """Counts a server's requests.

    Those with `bulk_header`, a `name:value`, only add to `bulk`, and run no Python. `observe(request, traffic)`
    gets each other request once, before it is served or refused.
    """

    def __init__(self, bytes bulk_header not None, observe):
        self.bulk, self._bulk_header, self._observe = Traffic(), b"\n" + bulk_header, observe

    cdef Traffic traffic_of(self, Request request):
        cdef bytes headers = request.headers or b"", wanted = self._bulk_header
        cdef const char* found = <const char*>memmem(
            <const char*>headers, len(headers), <const char*>wanted, len(wanted)
        )
        # A bytes object ends with a NUL, which no header holds.
        if found != NULL and found[len(wanted)] in b"\n\0":
            return self.bulk
        cdef Traffic traffic = Traffic.__new__(Traffic)
        try:
            self._observe(request, traffic)
        except Exception:
            log.exception("cannot count a request")
        return traffic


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

    cdef Request new_http2_request(self):
        cdef Request request = Http2Request.__new__(Http2Request)
        request.connection, request.peer = self, self.peer
        self.set_deadline(request, monotonic() + self.request_timeout_s)
        return request

    # The rest is for `http1.Http1Protocol`.

    cdef int begin_http1(self) except -1:
        self.unsent = []
        self.http1 = self.server.begin_http1(self)
        return 0

    def new_http1_request(self):
        cdef Request request = Http1Request.__new__(Http1Request)
        request.connection, request.peer = self, self.peer
        request.method = request.target = request.headers = request.body = b""
        return request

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
            self.traffic = self.connection.meter.traffic_of(self)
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

    # What each protocol implements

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


@cython.final
@cython.internal
cdef class Http1Request(Request):
    cdef Charge charge

    def hold(self, size_t size):
        """Whether there is room for this much more of the body."""
        if self.charge is None:
            self.charge = Charge(self.connection.budget)
        return self.charge.add(size, 0)

    cpdef int mark_closed(self) except -1:
        if self.charge is not None:
            self.charge.refund()
        return Request.mark_closed(self)

    cpdef size_t queued_bytes(self):
        return 0 if self.closed else self.connection.queued_bytes()

    cdef int set_timeout(self, seconds) except -1:
        self.connection.close_after(seconds)
        return 0

    cdef int send_whole(self, int status, tuple headers, bytes body) except -1:
        self.send_head(status, (*headers, (b"content-length", b"%d" % len(body))))
        if self.method != b"HEAD":
            self.count_response(0, len(body))
            self.send_chunk(body)
        return self.send_end()

    cdef int send_head(self, int status, tuple headers) except -1:
        self.connection.http1.send_head(status, headers)
        return 0

    cdef int send_chunk(self, bytes chunk) except -1:
        self.connection.http1.send_chunk(chunk)
        return 0

    cdef int send_end(self) except -1:
        self.connection.http1.send_end()
        return 0

    cdef int send_reset(self) except -1:
        return self.connection.abort(None)


@cython.final
@cython.internal
cdef class Http2Request(Request):
    """The headers, and then the body, gather in `_partial`."""

    cdef size_t header_bytes, small_bytes
    cdef Charge charge  # None while the request is small
    cdef bint is_reset
    cdef bint is_lingering  # the whole response has left, and the client's half is still open

    # Writing

    cdef int set_timeout(self, seconds) except -1:
        self._deadline = 0
        return self.connection.set_deadline(self, monotonic() + seconds) if seconds else 0

    cdef int send_whole(self, int status, tuple headers, bytes body) except -1:
        if len(headers) > RESPONSE_HEADERS_MAX or not self.hold(len(body)):
            status, headers, body = 503, (), b""
            self.count_response(status, 0)
        self._discard()
        if self.method != b"HEAD":
            self.count_response(0, len(body))
            self._queue_bytes(body)
        if self._queued > INTERLEAVE_BYTES:
            self.connection.interleave(self)
        self._ending = True
        return self.submit(status, headers, b"%d" % len(body))

    cdef int send_head(self, int status, tuple headers) except -1:
        if len(headers) > RESPONSE_HEADERS_MAX:
            raise ValueError(f"a response may have {RESPONSE_HEADERS_MAX} headers, not {len(headers)}")
        self.connection.interleave(self)
        return self.submit(status, headers, None)

    cdef int submit(self, int status, tuple headers, bytes length) except -1:
        cdef nghttp2_nv[RESPONSE_HEADERS_MAX + 2] array
        cdef size_t count = 1
        cdef bytes name, value, status_text = b"%d" % status
        array[0] = copied_header(b":status", status_text)
        if length is not None:
            array[1] = copied_header(b"content-length", length)
            count = 2
        for name, value in headers:
            array[count] = copied_header(name, value)
            count += 1
        return self.connection.submit_response(self, array, count, length is None or self._queued > 0)

    cdef int send_chunk(self, bytes chunk) except -1:
        self._queue_bytes(chunk)
        return self.connection.resume(self)

    cdef int send_end(self) except -1:
        self._ending = True
        return self.connection.resume(self)

    cdef int send_reset(self) except -1:
        self.is_reset = True
        self.set_timeout(self.connection.request_timeout_s)
        return self.connection.reset(self, NGHTTP2_NO_ERROR if self.is_lingering else NGHTTP2_CANCEL)

    cdef int _on_frame_sent(self, bint last) except -1:
        # HTTP/2 allows a reset at once, but curl then drops the response. So the client gets time to end its
        # half. What it still sends is discarded, and is bounded by the stream's window, which no longer grows.
        if last and not self._peer_ended:
            self.is_lingering = True
            if self.charge is not None:
                self.charge.refund()
            self.set_timeout(self.connection.limits.linger_timeout_s)
        return 0

    cdef int _abort(self, int code, str message) except -1:
        if self.is_reset:
            # Even the reset has not left, so the stream would never give back what it holds.
            return self.connection.abort("it does not read its responses")
        self.mark_closed()
        return self.send_reset()

    cdef int _on_detached(self, unsigned int error_code, str reason) except -1:
        if self.charge is not None:
            self.charge.refund()
        return self.mark_closed()

    # Reading

    cdef bint hold(self, size_t size) except -1:
        if self.charge is None:
            if self.small_bytes + size <= SMALL_BYTES:
                self.small_bytes += size
                return True
            self.charge = Charge(self.connection.budget)
        return self.charge.add(size, self.small_bytes)

    cdef unsigned char* gather(self, size_t size) except NULL:
        cdef unsigned char* room = buffer_extend(&self._partial, size)
        self._totals.buffered += size
        return room

    cdef bytes take_gathered(self):
        cdef bytes gathered = self._partial.data[:self._partial.size] if self._partial.size else b""
        self._totals.buffered -= self._partial.size
        self._partial.size = 0
        return gathered

    cdef int _on_header(self, const unsigned char* name, size_t name_size,
                        const unsigned char* value, size_t value_size) except -1:
        cdef unsigned char* line
        if self.headers is not None:
            return 0
        self.header_bytes += name_size + value_size + HEADER_OVERHEAD_BYTES
        if self.header_bytes > self.connection.header_bytes_max:
            return self.refuse(431)
        if not self.hold(name_size + value_size):
            return self.refuse(429)
        # nghttp2 has refused these already. One that got through would forge a header.
        if memchr(name, c'\n', name_size) or memchr(value, c'\n', value_size):
            return self.refuse(400)
        if equals(name, name_size, ":path"):
            self.target = value[:value_size]
        elif equals(name, name_size, ":method"):
            self.method = value[:value_size]
        elif name[0] != c':' and not equals(name, name_size, "content-length"):
            line = self.gather(name_size + value_size + 2)
            line[0], line[1 + name_size] = c'\n', c':'
            memcpy(line + 1, name, name_size)
            memcpy(line + 2 + name_size, value, value_size)
        return 0

    cdef int _on_headers_end(self) except -1:
        if self.headers is None:
            self.headers = self.take_gathered()
        return self.refuse(400) if self.target is None else 0

    cdef int _on_data(self, const unsigned char* data, size_t size) except -1:
        if not self.connection.gathers_bodies:
            self.deliver_body(data[:size])
            return 0 if self.closed else self.connection.consume(self, size)
        if self._partial.size + size > self.connection.body_bytes_max:
            return self.refuse(413)
        if not self.hold(size):
            return self.refuse(429)
        memcpy(self.gather(size), data, size)
        return 0

    cdef int _on_peer_end(self) except -1:
        if not self.connection.gathers_bodies:
            return self.deliver_body(None)
        self.body = self.take_gathered()
        self._discard()
        return self.dispatch()
