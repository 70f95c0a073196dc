"""The server's side of a connection: routes each stream to its handler and writes the answers."""

import logging
from urllib.parse import quote

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcmp

from meganode.rpc._call cimport Call, Handler
from meganode.rpc._http cimport Request
from meganode.rpc._http2_request cimport new_http2_request
from meganode.rpc._nghttp2 cimport NGHTTP2_CANCEL, NGHTTP2_NO_ERROR, nghttp2_nv
from meganode.rpc._session cimport *
from meganode.rpc._share cimport Share
from meganode.rpc._stream cimport *
from meganode.rpc._turns cimport TurnTakingSession

from meganode.rpc.status import RpcError

cdef enum:
    STREAM_WINDOW_BYTES = 1 << 22
    STATUS_MESSAGE_CHARACTERS_MAX = 1024

cdef object log = logging.getLogger("meganode.rpc")
cdef bytes PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# gRPC percent-encodes every other byte of a status message.
cdef str PLAIN_CHARACTERS = bytes(range(0x20, 0x7F)).decode().replace("%", "")

cdef nghttp2_nv[2] RESPONSE_HEADERS
RESPONSE_HEADERS[0] = constant_header(":status", "200")
RESPONSE_HEADERS[1] = constant_header("content-type", "application/grpc")
cdef nghttp2_nv OK_TRAILER = constant_header("grpc-status", "0")


@cython.final
cdef class Route:
    """A method's path, its handler and its counters."""

    cdef bytes path
    cdef readonly Handler handler
    cdef readonly uint64_t started
    cdef readonly uint64_t[CODE_COUNT] handled

    def __init__(self, str path, Handler handler not None):
        self.path = path.encode()
        self.handler = handler

    cdef inline bint matches(self, const unsigned char* path, size_t size) noexcept:
        return <size_t>len(self.path) == size and memcmp(<const char*>self.path, path, size) == 0


@cython.final
cdef class ServerConnection(TurnTakingSession):
    cdef public tuple routes
    cdef Route recent_route
    cdef size_t request_bytes_max, buffered_bytes_max, queued_bytes_max
    cdef bytes first_bytes  # until they show which protocol the client speaks
    cdef double read_time  # 0 until a call in this read needs it

    def __init__(self, server, context):
        TurnTakingSession.__init__(self, server, context, server.http_limits)
        self.routes = ()
        self.request_bytes_max = server.limits.request_bytes
        self.buffered_bytes_max = server.limits.buffered_request_bytes
        self.queued_bytes_max = server.limits.queued_reply_bytes
        self.first_bytes = b""

    def connection_made(self, transport):
        timeout_s = self.server.limits.preface_timeout_s
        self.close_after(timeout_s, f"no request in {timeout_s:g} s")
        TurnTakingSession.connection_made(self, transport)

    cdef int on_ready(self) except -1:
        self.peer = self.server.admit(self, self.tls)
        self.routes = self.peer.all
        return 0

    cdef int on_settings(self) except -1:
        self.close_after(None)
        return 0

    cdef int on_bytes(self, const unsigned char* data, size_t size) except -1:
        self.read_time = 0
        if self.h2 != NULL or self.http1 is not None:
            return TurnTakingSession.on_bytes(self, data, size)
        cdef bytes received = self.first_bytes + data[:size]
        self.first_bytes = b""
        if received.startswith(PREFACE):
            self.start(True, {
                SETTING_MAX_CONCURRENT_STREAMS: self.server.limits.streams_per_connection,
                SETTING_INITIAL_WINDOW_SIZE: STREAM_WINDOW_BYTES,
                SETTING_MAX_HEADER_LIST_SIZE: self.header_bytes_max,
                SETTING_NO_RFC7540_PRIORITIES: 1,
            })
        elif PREFACE.startswith(received):
            self.first_bytes = received
            return 0
        else:
            self.begin_http1()
        return TurnTakingSession.on_bytes(self, received, len(received))

    cdef Stream accept_stream(self):
        cdef ServerCall call = ServerCall.__new__(ServerCall)
        call.connection = self
        return call

    cdef Route find_route(self, const unsigned char* path, size_t size):
        cdef Route route
        if self.recent_route is not None and self.recent_route.matches(path, size):
            return self.recent_route
        for route in self.routes:
            if route.matches(path, size):
                self.recent_route = route
                return route
        return None

    cdef int deliver(self, Call call, bytes message) except -1:
        if message is None:
            return (<ServerCall>call).deliver_half_close()
        return (<ServerCall>call).deliver(message, len(message))


cdef double parse_timeout(const unsigned char* text, size_t size) noexcept:
    """Returns the seconds in a grpc-timeout header, or -1 if it is malformed."""
    cdef double amount = parse_decimal(text, size - 1) if 2 <= size <= 9 else -1
    if amount < 0:
        return -1
    cdef unsigned char unit = text[size - 1]
    return (
        amount * 1e-9 if unit == c'n'
        else amount * 1e-6 if unit == c'u'
        else amount * 1e-3 if unit == c'm'
        else amount if unit == c'S'
        else amount * 60 if unit == c'M'
        else amount * 3600 if unit == c'H'
        else -1
    )


@cython.final
@cython.internal
cdef class ServerCall(Call):
    cdef ServerConnection connection
    cdef Route route
    cdef bytes unrouted_path
    cdef bytes other_method
    cdef bytes status_message
    cdef size_t header_bytes
    cdef double timeout_s
    cdef int code
    cdef bint is_post, is_grpc, has_timeout, opened, has_request, responding, interleaved, owes_close
    cdef bint has_origin

    # The handler's side

    cdef int reply_raw(self, const unsigned char* data, size_t size) except -1:
        if not self.closed:
            self._queue_message(data, size)
            self.end(CODE_OK, None)
        return 0

    cpdef int send(self, bytes message) except -1:
        if not self.closed:
            self._queue_message_bytes(message)
            self.push(True)
        return 0

    cpdef int send_parts(self, list parts) except -1:
        if not self.closed:
            self._queue_message_parts(parts)
            self.push(True)
        return 0

    cpdef int reply(self, bytes message) except -1:
        if not self.closed:
            self._queue_message_bytes(message)
            self.end(CODE_OK, None)
        return 0

    cpdef int reply_parts(self, list parts) except -1:
        if not self.closed:
            self._queue_message_parts(parts)
            self.end(CODE_OK, None)
        return 0

    cpdef int finish(self) except -1:
        return 0 if self.closed else self.end(CODE_OK, None)

    cpdef int fail(self, int code, str message) except -1:
        return 0 if self.closed else self.end(code if 0 <= code < CODE_COUNT else CODE_UNKNOWN, message)

    cpdef int want_writable(self) except -1:
        if not self.closed and not self._wants_writable:
            self._wants_writable = self.owes_close = True
            if self._queued <= WRITABLE_BYTES:
                self.connection.post_notice(self)
        return 0

    # Writing

    cdef int push(self, bint streaming) except -1:
        if not self.interleaved and (streaming or self._queued > INTERLEAVE_BYTES):
            self.interleaved = True
            self.connection.interleave(self)
        if self.responding:
            return self.connection.resume(self)
        self.responding = True
        return self.connection.submit_response(self, RESPONSE_HEADERS, 2, True)

    cdef int end(self, int code, str message) except -1:
        if message:
            self.status_message = quote(
                message[:STATUS_MESSAGE_CHARACTERS_MAX].strip(), PLAIN_CHARACTERS, errors="replace"
            ).encode()
        self.close(code)
        if not self.responding and not self._queued:
            return self.submit_status()
        self._ending = True
        return self.push(False)

    cdef int close(self, int code) except -1:
        self.closed = True
        self.code = code
        if self.opened and self.route is not None:
            self.route.handled[code] += 1
        return self.connection.post_notice(self) if self.owes_close else 0

    cdef int submit_status(self) except -1:
        """Sends the status as trailers or, if nothing has been sent, as the whole response."""
        cdef nghttp2_nv[4] headers
        cdef bytes code = b"%d" % self.code
        cdef size_t count = 3
        headers[0] = RESPONSE_HEADERS[0]
        headers[1] = RESPONSE_HEADERS[1]
        headers[2] = copied_header(b"grpc-status", code)
        if self.status_message:
            headers[3] = copied_header(b"grpc-message", self.status_message)
            count = 4
        if self.responding:
            return self.connection.submit_trailers(self, &headers[2], count - 2)
        self.responding = True
        return self.connection.submit_response(self, headers, count, False)

    cdef bint _submit_trailers(self) except -1:
        if self.code == CODE_OK:
            self.connection.submit_trailers(self, &OK_TRAILER, 1)
        else:
            self.submit_status()
        return True

    cdef int _on_frame_sent(self, bint last) except -1:
        # The stream would stay open for as long as the client kept its half open.
        if last and not self._peer_ended:
            self.connection.reset(self, NGHTTP2_NO_ERROR)
        return 0

    cdef int _abort(self, int code, str message) except -1:
        if self._queued:
            # The status would have to wait behind bytes that the client is not taking.
            if not self.closed:
                self.close(code)
            return self.connection.reset(self, NGHTTP2_CANCEL)
        self._discard()
        return self.fail(code, message)

    cdef int _on_detached(self, unsigned int error_code, str reason) except -1:
        return 0 if self.closed else self.close(CODE_CANCELLED)

    # Reading

    cdef int _on_header(self, const unsigned char* name, size_t name_size,
                        const unsigned char* value, size_t value_size) except -1:
        if self.opened:
            return 0
        self.header_bytes += name_size + value_size + HEADER_OVERHEAD_BYTES
        if self.header_bytes > self.connection.header_bytes_max:
            return 0
        if equals(name, name_size, ":path"):
            self.route = self.connection.find_route(value, value_size)
            if self.route is None:
                self.unrouted_path = value[:value_size]
        elif equals(name, name_size, ":method"):
            self.is_post = equals(value, value_size, "POST")
            if not self.is_post:
                self.other_method = value[:value_size]
        elif equals(name, name_size, "content-type"):
            self.is_grpc = equals(value, min(value_size, <size_t>16), "application/grpc")
        elif equals(name, name_size, "grpc-timeout"):
            self.has_timeout = True
            self.timeout_s = parse_timeout(value, value_size)
        elif equals(name, name_size, "origin"):
            self.has_origin = True
        return 0

    cdef int _on_headers_end(self) except -1:
        cdef ServerConnection connection = self.connection
        if self.opened:
            return 0
        if self.header_bytes > connection.header_bytes_max:
            return self.fail(CODE_RESOURCE_EXHAUSTED, f"headers exceed {connection.header_bytes_max} bytes")
        if not (self.is_grpc and self.is_post):
            return 0 if self.refuse_if_backlogged() else self.serve_as_http()
        if self.route is None:
            path = (self.unrouted_path or b"").decode("latin-1")
            self.route = connection.server.route_of_other_path(connection, path)
            if self.route is None:
                return self.fail(CODE_UNIMPLEMENTED, f"unknown method {path}")
        self.opened = True
        self.route.started += 1
        if self.has_timeout:
            if self.timeout_s < 0:
                return self.fail(CODE_INTERNAL, "malformed grpc-timeout")
            if connection.read_time == 0:
                connection.read_time = monotonic()
            connection.set_deadline(self, connection.read_time + self.timeout_s)
        if self.route.handler.client_streaming:
            self.owes_close = True
            try:
                self.route.handler.on_open(self)
            except Exception as error:
                self.fail_with(error)
        return 0

    cdef int serve_as_http(self) except -1:
        """gRPC's speed leaves no time to keep every header, so the request has only Origin, with no value."""
        cdef Request request = new_http2_request(self.connection)
        request.method = b"POST" if self.is_post else self.other_method or b""
        request.target = (self.unrouted_path or b"") if self.route is None else self.route.path
        request.headers, request.body = b"\norigin:" if self.has_origin else b"", b""
        self.connection.replace(self, request)
        return request.dispatch()

    cdef int _on_data(self, const unsigned char* data, size_t size) except -1:
        cdef ServerConnection connection = self.connection
        self._split_messages(data, size, connection.request_bytes_max)
        if self._partial.size and connection.totals.buffered > connection.buffered_bytes_max:
            return self._abort(
                CODE_RESOURCE_EXHAUSTED,
                f"unfinished requests on this connection exceed {connection.buffered_bytes_max} bytes",
            )
        # One request at a time may always arrive, so that a tenant at its limit can still get out of it.
        if connection.share is not None and self._partial.size:
            if connection.totals.buffered > connection.request_bytes_max and connection.is_share_full():
                return self.refuse_for_share()
        return 0 if self.closed else connection.consume(self, size)

    cdef int _on_message(self, const unsigned char* data, size_t size) except -1:
        if self.has_request and not self.route.handler.client_streaming:
            return self.fail(CODE_INTERNAL, "the method takes one request, but more were sent")
        self.has_request = True
        cdef Share share = self.connection.share
        if share is not None and (share.senders or not share.admit(size)):
            return self.connection.hold(self, data[:size])
        return self.deliver(data, size)

    cdef inline int deliver(self, const unsigned char* data, size_t size) except -1:
        if self.refuse_if_backlogged():
            return 0
        try:
            self.route.handler.on_message_raw(self, data, size)
        except Exception as error:
            self.fail_with(error)
        return 0

    cdef int _on_peer_end(self) except -1:
        if self._partial.size:
            return self._abort(CODE_INTERNAL, "the request ended in the middle of a message")
        if not self.route.handler.client_streaming:
            return 0 if self.has_request else self.fail(CODE_INTERNAL, "no request message was sent")
        return self.connection.hold(self, None) if self.connection.held_bytes else self.deliver_half_close()

    cdef int deliver_half_close(self) except -1:
        try:
            self.route.handler.on_half_close(self)
        except Exception as error:
            self.fail_with(error)
        return 0

    cdef int _on_notice(self) except -1:
        try:
            if self.closed:
                if self.owes_close:
                    self.owes_close = False
                    self.route.handler.on_close(self)
            elif self._wants_writable and self._queued <= WRITABLE_BYTES:
                self._wants_writable = False
                self.route.handler.on_writable(self)
        except Exception as error:
            self.fail_with(error)
        return 0

    cdef inline bint refuse_if_backlogged(self) except -1:
        cdef size_t limit = self.connection.queued_bytes_max
        if self.connection.share is not None and self.connection.totals.queued > WRITABLE_BYTES:
            if self.connection.is_share_full():
                self.refuse_for_share()
                return True
        if self.connection.totals.queued <= limit:
            return False
        self._abort(CODE_RESOURCE_EXHAUSTED, f"unread replies on this connection exceed {limit} bytes")
        return True

    cdef int refuse_for_share(self) except -1:
        cdef Share share = self.connection.share
        share.refused["queued_bytes"] += 1
        return self._abort(share.refusal.code, share.refusal.message)

    cdef int fail_with(self, error) except -1:
        if isinstance(error, RpcError):
            return self.fail(error.code, error.message)
        log.error("the handler of %s failed", self.route.path.decode(), exc_info=error)
        return self.fail(CODE_INTERNAL, "internal error")
