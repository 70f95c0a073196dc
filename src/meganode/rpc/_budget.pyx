"""Bounds the memory that all of a server's HTTP requests and responses hold together."""

cimport cython


@cython.final
cdef class Budget:
    """What is left of the limits that a server's connections share."""

    def __init__(self, limits):
        self.large_bytes, self.unread_bytes = limits.large_bytes, limits.unread_bytes


@cython.final
cdef class Charge:
    """What one request has taken from a budget, which its connection may have left since."""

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
