from meganode.rpc._budget cimport Budget
from meganode.rpc._call cimport Call, Handler
from meganode.rpc._meter cimport Meter, Traffic
from meganode.rpc._session cimport Session


cdef class HttpSession(Session):
    cdef readonly object server, limits
    cdef object peer, http1, close_timer
    cdef Budget budget
    cdef Meter meter
    cdef bint gathers_bodies
    cdef size_t header_bytes_max, body_bytes_max, stream_bytes_max
    cdef double request_timeout_s
    cdef list unsent  # HTTP/1.1's output, until the next flush
    cdef size_t unsent_bytes
    cdef Py_ssize_t charged_unread_bytes

    cdef int begin_http1(self) except -1
    cdef int charge_unread(self) except -1
    cpdef size_t queued_bytes(self)


cdef class Request(Call):
    cdef readonly object peer
    cdef public bytes method, target, headers, body
    cdef public bint close_connection
    cdef readonly bint started
    cdef HttpSession connection
    cdef Handler handler
    cdef Traffic traffic  # None unless the server has a meter

    cpdef int refuse(self, int status) except -1
    cpdef int dispatch(self) except -1
    cpdef int deliver_body(self, bytes piece) except -1
    cpdef int mark_closed(self) except -1
    cdef int fail_with(self, error) except -1
    cdef int begin_counting(self) except -1
    cdef void count_response(self, int status, size_t size) noexcept

    cdef int set_timeout(self, seconds) except -1
    cdef int send_whole(self, int status, tuple headers, bytes body) except -1
    cdef int send_head(self, int status, tuple headers) except -1
    cdef int send_chunk(self, bytes chunk) except -1
    cdef int send_end(self) except -1
    cdef int send_reset(self) except -1
