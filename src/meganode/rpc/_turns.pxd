from meganode.rpc._call cimport Call
from meganode.rpc._http cimport HttpSession
from meganode.rpc._share cimport Share


cdef class TurnTakingSession(HttpSession):
    cdef Share share
    cdef object unparsed  # what the socket gave, from `unparsed_offset` in the first piece
    cdef object held  # calls with their messages, or None for the end of them
    cdef size_t unparsed_offset, unparsed_bytes, held_bytes, shared_bytes
    cdef bint is_waiting, is_serving, is_writing, is_socket_paused

    cdef void leave(self) noexcept
    cdef int serve_or_wait(self) except -1
    cdef int wait_for_turn(self) except -1
    cdef int serve(self) except -1
    cdef bint may_parse(self) noexcept
    cdef int parse_piece(self) except -1
    cdef int count_bytes(self) except -1
    cdef bint is_share_full(self) except -1
    cdef int hold(self, Call call, bytes message) except -1
    cdef int deliver(self, Call call, bytes message) except -1
