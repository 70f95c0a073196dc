cdef enum:
    # A waiting request takes about this much beyond its message.
    REQUEST_OVERHEAD_BYTES = 256


cdef class Scheduler:
    cdef object loop, light, heavy
    cdef bint is_scheduled, is_running
    cdef int idle_turns
    cdef size_t last_served  # the address of a Share
    cdef double contended_until

    cdef int enqueue(self, Share share) except -1
    cdef double slice_s(self, double now) noexcept
    cdef int serve_heavy(self) except -1


cdef class Share:
    cdef double requests_per_s
    cdef public Py_ssize_t queued_bytes_max, queued_bytes
    cdef public object has_room
    cdef readonly double busy_s, delayed_s
    cdef readonly object refused, refusal
    cdef Scheduler scheduler
    cdef object tasks, senders, timer
    cdef bint is_queued, is_delivering, lacks_room
    cdef double credit_s, credited_at, started_at, ends_at, delayed_since
    cdef double tokens, tokens_at
    cdef Py_ssize_t unchecked_bytes

    cdef bint begin_at_once(self) noexcept
    cdef void begin(self) noexcept
    cdef int end(self) except -1
    cdef bint has_time(self) noexcept
    cdef bint admit(self, size_t size) except -1
    cdef int hold(self, deliver) except -1
    cdef void _earn(self) noexcept
    cdef int _run_tasks(self) except -1
    cdef bint _is_within_limits(self, double now) except -1
    cdef int _deliver_soon(self) except -1
    cdef void _note_delay(self) noexcept
