"""A server's request in HTTP/1.1. `http1.Http1Protocol` parses it and frames the response."""

cimport cython

from meganode.rpc._budget cimport Charge
from meganode.rpc._http cimport HttpSession, Request


def new_http1_request(HttpSession connection not None):
    cdef Request request = Http1Request.__new__(Http1Request)
    request.connection, request.peer = connection, connection.peer
    request.method = request.target = request.headers = request.body = b""
    return request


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
