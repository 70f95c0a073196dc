"""A server's connection that reads, handles and writes only in its `Share`'s turns.

Until it joins a share, it works at once, like any other connection.
"""

from collections import deque

from meganode.rpc._share cimport REQUEST_OVERHEAD_BYTES

cdef enum:
    # Input is parsed this much at a time, and the socket is left alone while so much waits.
    PIECE_BYTES = 16 << 10
    UNPARSED_BYTES_MAX = 64 << 10
    # Parsing goes on past requests that must wait, so that PINGs and cancellations are still heard.
    HELD_BYTES_MAX = 1 << 20


cdef class TurnTakingSession(HttpSession):
    def connection_lost(self, error):
        HttpSession.connection_lost(self, error)
        self.leave()
        self.unparsed = self.held = None

    def join(self, Share share not None):
        if self.ended or share is self.share:
            return
        self.leave()
        self.share = share
        if self.held is None:
            self.unparsed, self.held = deque(), deque()
        elif self.held_bytes:
            share.hold(self._deliver_held)

    cdef void leave(self) noexcept:
        if self.share is not None:
            self.share.queued_bytes -= self.shared_bytes
        self.share, self.shared_bytes = None, 0

    def data_received(self, bytes data):
        if self.share is None:
            return HttpSession.data_received(self, data)
        if self.ended:
            return
        self.unparsed.append(data)
        self.unparsed_bytes += len(data)
        self.serve_or_wait()
        if self.unparsed_bytes >= UNPARSED_BYTES_MAX and not self.ended:
            self.is_socket_paused = True
            self.transport.pause_reading()

    cdef int on_flush(self) except -1:
        if self.share is None or self.is_serving or self.ended:
            return HttpSession.on_flush(self)
        return self.serve_or_wait()

    cdef int write(self, const unsigned char* data, size_t size) except -1:
        """Returns whether the rest must wait for another turn."""
        HttpSession.write(self, data, size)
        self.is_writing = self.is_serving and not self.share.has_time()
        return self.is_writing

    cdef int serve_or_wait(self) except -1:
        cdef Share share = self.share
        if self.is_waiting or not share.begin_at_once():
            self.count_bytes()
            return self.wait_for_turn()
        try:
            return self.serve()
        finally:
            share.end()

    cdef int wait_for_turn(self) except -1:
        if not self.is_waiting:
            self.is_waiting = True
            self.share.call_soon(self._take_turn)
        return 0

    def _take_turn(self):
        self.is_waiting = False
        try:
            if not self.ended:
                self.serve()
        except Exception:
            self.abort("internal error")
            raise

    cdef int serve(self) except -1:
        """Parses and then writes, for as long as the share allows, but always some of each."""
        self.flush_due = True
        while self.may_parse():
            self.parse_piece()
            # Replies that did not fit in the last turn come first, or they would pile up.
            if self.is_writing or not self.share.has_time():
                break
        self.is_serving, self.is_writing = True, False
        try:
            self._flush_now()
        finally:
            self.is_serving = False
        self.count_bytes()
        if self.is_socket_paused and self.unparsed_bytes < UNPARSED_BYTES_MAX and not self.ended:
            self.is_socket_paused = False
            if not self.reading_paused:
                self.transport.resume_reading()
        return self.wait_for_turn() if self.may_parse() else 0

    cdef bint may_parse(self) noexcept:
        if self.ended or not self.unparsed_bytes or self.held_bytes >= HELD_BYTES_MAX:
            return False
        return not self.held_bytes or self.share.queued_bytes < self.share.queued_bytes_max

    cdef int parse_piece(self) except -1:
        cdef bytes first = self.unparsed[0]
        cdef bytes piece = first[self.unparsed_offset : self.unparsed_offset + PIECE_BYTES]
        self.unparsed_offset += len(piece)
        self.unparsed_bytes -= len(piece)
        if self.unparsed_offset == <size_t>len(first):
            self.unparsed.popleft()
            self.unparsed_offset = 0
        return self.on_bytes(piece, len(piece)) if self.tls is None else self._decrypt(piece)

    cdef int count_bytes(self) except -1:
        cdef size_t own = self.queued_bytes() + self.totals.buffered + self.unparsed_bytes + self.held_bytes
        self.share.queued_bytes += <Py_ssize_t>own - <Py_ssize_t>self.shared_bytes
        self.shared_bytes = own
        return 0

    cdef bint is_share_full(self) except -1:
        self.count_bytes()
        return self.share.queued_bytes > self.share.queued_bytes_max

    cdef int hold(self, Call call, bytes message) except -1:
        if not self.held_bytes:
            self.share.hold(self._deliver_held)
        self.held.append((call, message))
        self.held_bytes += held_size(message)
        return 0

    def _deliver_held(self):
        cdef Call call
        cdef bytes message
        if self.ended:
            return
        while self.held_bytes:
            call, message = self.held[0]
            if not (call.closed or message is None or self.share.admit(len(message))):
                self.share.hold(self._deliver_held)
                break
            self.held.popleft()
            self.held_bytes -= held_size(message)
            if not call.closed:
                self.deliver(call, message)
        self.count_bytes()
        if self.may_parse():
            self.wait_for_turn()

    cdef int deliver(self, Call call, bytes message) except -1:
        """Gives a message that was held to its call's handler. None stands for the end of the messages."""
        raise NotImplementedError


cdef inline size_t held_size(bytes message) noexcept:
    return REQUEST_OVERHEAD_BYTES + (0 if message is None else len(message))
