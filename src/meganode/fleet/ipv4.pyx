# cython: boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""Hands out IPv4 addresses, and remembers which are taken in two bits for each. No I/O.

An address is known by its number in its range, from 1; 0 is no address. The last three octets run from 100 to
255, so that every address has 15 characters and a template needs one layout for all:

    1 -> 240.100.100.100    2 -> 240.100.100.101    157 -> 240.100.101.100
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

import numpy as np

from meganode.wire.protowire cimport Field, Span, find, same, span_of, take_field

cdef enum:
    STATUS = 3
    NODE_ADDRESSES = 5
    POD_IPS = 12
    OCTET_MIN = 100
    OCTET_VALUES = 156
    PER_FIRST_OCTET = OCTET_VALUES * OCTET_VALUES * OCTET_VALUES
    TEXT_BYTES = 15
    # In a range that is nine tenths full, so many attempts all fail once in 10**45 times.
    ATTEMPTS_MAX = 1000

ADDRESSES_PER_FIRST_OCTET = PER_FIRST_OCTET
cdef Span INTERNAL_IP = Span(b"InternalIP", 10)


@cython.final
cdef class Allocator:
    cdef readonly int64_t size, marked
    cdef int64_t _first_octet, _start, _stride
    cdef uint8_t[::1] _young, _old

    def __init__(self, int first_octet, int64_t size, int64_t start=0):
        last_octet = first_octet + (start + size - 1) // PER_FIRST_OCTET
        if not (0 < size and 0 <= start and OCTET_MIN <= first_octet and last_octet < 255):
            raise ValueError("the range does not fit")
        self._first_octet, self._start, self.size = first_octet, start, size
        # Steps of the golden ratio leave a run of taken addresses soonest. These also visit every address.
        self._stride = int(size * 0.618)
        while np.gcd(self._stride, size) != 1:
            self._stride += 1
        self._young = np.zeros(size // 8 + 1, np.uint8)
        self.age()

    def age(self):
        self._old, self._young, self.marked = self._young, np.zeros(self.size // 8 + 1, np.uint8), 0

    def allocate(self, const int64_t[::1] hints):
        found = np.zeros(hints.shape[0], np.uint32)
        cdef uint32_t[::1] numbers = found
        cdef Py_ssize_t row
        cdef int64_t at
        for row in range(hints.shape[0]):
            at = <uint64_t>hints[row] % <uint64_t>self.size
            for _ in range(ATTEMPTS_MAX):
                if not (self._young[at >> 3] | self._old[at >> 3]) >> (at & 7) & 1:
                    numbers[row] = self._mark(at)
                    break
                at = (at + self._stride) % self.size
        return found

    def texts(self, const uint32_t[::1] numbers):
        found = np.zeros((numbers.shape[0], TEXT_BYTES), np.uint8)
        cdef uint8_t[:, ::1] texts = found
        cdef Py_ssize_t row
        cdef uint32_t at
        for row in range(numbers.shape[0]):
            if numbers[row]:
                at = self._start + numbers[row] - 1
                write_octet(&texts[row, 0], self._first_octet + at // PER_FIRST_OCTET)
                write_octet(&texts[row, 4], OCTET_MIN + at // (OCTET_VALUES * OCTET_VALUES) % OCTET_VALUES)
                write_octet(&texts[row, 8], OCTET_MIN + at // OCTET_VALUES % OCTET_VALUES)
                write_octet(&texts[row, 12], OCTET_MIN + at % OCTET_VALUES)
                texts[row, 3] = texts[row, 7] = texts[row, 11] = c"."
        return found.view(f"S{TEXT_BYTES}").ravel()

    def mark_pods(self, list values not None):
        cdef Span status
        cdef Field field
        for value in values:
            if value is not None:
                status = find(span_of(value), STATUS)
                while take_field(&status, &field):
                    if field.number == POD_IPS:
                        self._mark_text(find(field.payload, 1))

    def mark_nodes(self, list values not None):
        found = np.zeros(len(values), np.uint32)
        cdef uint32_t[::1] numbers = found
        cdef Span status, address
        cdef Field field
        cdef Py_ssize_t row
        cdef uint32_t number
        cdef bint is_first, begins_with_ipv6 = False
        for row in range(len(values)):
            if values[row] is None:
                continue
            status, is_first = find(span_of(values[row]), STATUS), True
            while take_field(&status, &field):
                if field.number == NODE_ADDRESSES and same(find(field.payload, 1), INTERNAL_IP):
                    address = find(field.payload, 2)
                    number = self._mark_text(address)
                    if is_first:
                        is_first, begins_with_ipv6 = False, is_ipv6(address)
                    elif begins_with_ipv6 and not numbers[row]:
                        numbers[row] = number
        return found

    cdef uint32_t _mark_text(self, Span text) noexcept:
        """The address's number, or 0 for one that this range would never hand out."""
        cdef int64_t at, octet
        cdef Py_ssize_t start
        if text.size != TEXT_BYTES:
            return 0
        at = read_octet(text.at) - self._first_octet
        for start in range(4, TEXT_BYTES, 4):
            octet = read_octet(text.at + start) - OCTET_MIN
            if at < 0 or text.at[start - 1] != c"." or not 0 <= octet < OCTET_VALUES:
                return 0
            at = at * OCTET_VALUES + octet
        at -= self._start
        return self._mark(at) if 0 <= at < self.size else 0

    cdef inline uint32_t _mark(self, int64_t at) noexcept:
        self.marked += not self._young[at >> 3] >> (at & 7) & 1
        self._young[at >> 3] |= 1 << (at & 7)
        return at + 1


cdef inline void write_octet(uint8_t* to, uint32_t octet) noexcept:
    to[0], to[1], to[2] = c"0" + octet // 100, c"0" + octet // 10 % 10, c"0" + octet % 10


cdef inline int64_t read_octet(const char* text) noexcept:
    cdef int64_t octet = 0
    cdef Py_ssize_t at
    for at in range(3):
        if not c"0" <= text[at] <= c"9":
            return -1
        octet = octet * 10 + text[at] - c"0"
    return octet


cdef inline bint is_ipv6(Span address) noexcept:
    cdef Py_ssize_t at
    for at in range(address.size):
        if address.at[at] == c":":
            return True
    return False
