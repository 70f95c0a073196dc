"""A server's request in HTTP/2: gathers it from one stream's frames, and writes the response there."""

cimport cython
from libc.string cimport memchr, memcpy

from meganode.rpc._budget cimport SMALL_BYTES, Charge
from meganode.rpc._http cimport HttpSession, Request
from meganode.rpc._nghttp2 cimport NGHTTP2_CANCEL, NGHTTP2_NO_ERROR, nghttp2_nv
from meganode.rpc._session cimport *
from meganode.rpc._stream cimport *

cdef enum:
    RESPONSE_HEADERS_MAX = 64


cdef Request new_http2_request(HttpSession connection):
    cdef Request request = Http2Request.__new__(Http2Request)
    request.connection, request.peer = connection, connection.peer
    connection.set_deadline(request, monotonic() + connection.request_timeout_s)
    return request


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
