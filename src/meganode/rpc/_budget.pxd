cdef enum:
    # A request may hold this much whatever is left of the budget, so large ones starve no small one.
    SMALL_BYTES = 8192


cdef class Budget:
    cdef readonly Py_ssize_t large_bytes, unread_bytes


cdef class Charge:
    cdef Budget budget
    cdef size_t held_bytes, charged_bytes

    cdef bint add(self, size_t size, size_t held_elsewhere) noexcept
    cdef void refund(self) noexcept
