cdef class Traffic:
    cdef readonly size_t requests, request_bytes, response_bytes
    cdef readonly int status
    cdef public object on_end


cdef class Meter:
    cdef readonly Traffic bulk
    cdef bytes _bulk_header
    cdef object _observe

    cdef Traffic traffic_of(self, request, bytes headers)
