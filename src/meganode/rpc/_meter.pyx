"""Measures the HTTP requests that a server gets, and the bytes of their bodies."""

import logging

cimport cython

cdef extern from "string.h":
    void* memmem(const void* text, size_t text_size, const void* piece, size_t piece_size)

cdef object log = logging.getLogger("meganode.rpc")


@cython.final
cdef class Traffic:
    """The bytes of one request's bodies, or of many. `on_end` is called when a request has closed."""


@cython.final
cdef class Meter:
    """Counts a server's requests.

    Those with `bulk_header`, a `name:value`, only add to `bulk`, and run no Python. `observe(request, traffic)`
    gets each other request once, before it is served or refused.
    """

    def __init__(self, bytes bulk_header not None, observe):
        self.bulk, self._bulk_header, self._observe = Traffic(), b"\n" + bulk_header, observe

    cdef Traffic traffic_of(self, request, bytes headers):
        cdef bytes wanted = self._bulk_header
        cdef const char* found = <const char*>memmem(
            <const char*>headers, len(headers), <const char*>wanted, len(wanted)
        )
        # A bytes object ends with a NUL, which no header holds.
        if found != NULL and found[len(wanted)] in b"\n\0":
            return self.bulk
        cdef Traffic traffic = Traffic.__new__(Traffic)
        try:
            self._observe(request, traffic)
        except Exception:
            log.exception("cannot count a request")
        return traffic
