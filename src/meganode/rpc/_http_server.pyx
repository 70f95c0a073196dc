"""A connection to an `HttpServer`: who is at the other end, and which protocol they speak."""

cimport cython

from meganode.rpc._budget cimport Budget
from meganode.rpc._http cimport HttpSession
from meganode.rpc._http2_request cimport new_http2_request
from meganode.rpc._session cimport *
from meganode.rpc._stream cimport Stream


@cython.final
cdef class HttpConnection(HttpSession):
    cdef readonly object address
    cdef readonly bint is_anonymous

    def __init__(self, server, context, address):
        HttpSession.__init__(self, server, context, server.limits)
        self.checks_requests, self.address = True, address

    def connection_made(self, transport):
        self.close_after(self.limits.preface_timeout_s)
        HttpSession.connection_made(self, transport)

    def connection_lost(self, error):
        if self.is_anonymous:
            self.server.forget_anonymous(self)
        HttpSession.connection_lost(self, error)

    def trust(self):
        if self.is_anonymous and not self.ended:
            self.is_anonymous = False
            self.server.forget_anonymous(self)
            self.move_to(self.server.budget)
            if self.http1 is None:
                self.close_after(None)
                self.allow_streams(self.limits.streams_per_connection)

    cdef void move_to(self, Budget budget) noexcept:
        self.budget.unread_bytes += self.charged_unread_bytes
        budget.unread_bytes -= self.charged_unread_bytes
        self.budget = budget

    cdef int on_ready(self) except -1:
        limits = self.limits
        if self.tls.session_reused:
            return self.abort("it resumed a TLS session, which does not show who signed its certificate")
        if self.tls.getpeercert(True) is None:
            self.is_anonymous = True
            self.move_to(self.server.anonymous_budget)
            self.server.admit_anonymous(self)
        self.peer = self.server.identify(self.tls, self.address)
        if self.tls.selected_alpn_protocol() != "h2":
            return self.begin_http1()
        return self.start(True, {
            SETTING_MAX_CONCURRENT_STREAMS: (
                limits.streams_per_anonymous_connection if self.is_anonymous else limits.streams_per_connection
            ),
            # Room for a body that is too large, which can then be refused. No more is ever granted.
            SETTING_INITIAL_WINDOW_SIZE: max(2 * self.body_bytes_max, 65535),
            SETTING_MAX_HEADER_LIST_SIZE: self.header_bytes_max,
            SETTING_NO_RFC7540_PRIORITIES: 1,
        })

    cdef int on_settings(self) except -1:
        self.close_after(self.limits.idle_timeout_s if self.is_anonymous else None)
        return 0

    cdef Stream accept_stream(self):
        if self.is_anonymous:
            self.close_after(self.limits.idle_timeout_s)
        return new_http2_request(self)
