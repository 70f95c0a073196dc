from meganode.rpc._stream cimport Buffer


cdef class Flusher:
    cdef object loop
    cdef list due
    cdef Buffer output
    cdef bytearray plaintext


cdef class Connection:
    cdef Flusher flusher
    cdef object transport
    cdef object is_closing
    cdef int descriptor
    cdef object tls
    cdef object tls_input
    cdef object tls_output
    cdef bint ready  # connected, and past any TLS handshake
    cdef bint blocked  # the socket is full
    cdef bint flush_due
    cdef bint is_half_closed
    cdef readonly bint ended
    cdef readonly str fault  # what went wrong, if anything did

    cdef int schedule_flush(self) except -1
    cdef int write(self, const unsigned char* data, size_t size) except -1
    cdef int close_half(self) except -1
    cdef int hang_up(self, str fault) except -1
    cpdef int abort(self, str fault) except -1
    cdef int _send(self, const unsigned char* data, size_t size) except -1
    cdef bytes _encrypt_by_record(self, const unsigned char* data, size_t size)
    cdef int _send_ciphertext(self) except -1
    cdef int _decrypt(self, bytes data) except -1
    cdef int _flush_now(self) except -1

    cdef int on_ready(self) except -1
    cdef int on_bytes(self, const unsigned char* data, size_t size) except -1
    cdef int on_flush(self) except -1
