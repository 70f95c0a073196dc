from cpython.object cimport PyObject
from libc.string cimport memcmp, strlen


cdef enum:
    # gRPC's status codes, for code that should not touch the Python enum.
    CODE_OK = 0
    CODE_CANCELLED = 1
    CODE_UNKNOWN = 2
    CODE_DEADLINE_EXCEEDED = 4
    CODE_RESOURCE_EXHAUSTED = 8
    CODE_UNIMPLEMENTED = 12
    CODE_INTERNAL = 13
    CODE_UNAVAILABLE = 14
    CODE_COUNT = 17
    # A stream counts as writable again once no more than this is queued on it.
    WRITABLE_BYTES = 65536
    # One DATA frame. A stream with more to send takes turns with its neighbours.
    INTERLEAVE_BYTES = 16384


cdef struct Buffer:
    unsigned char* data
    size_t size
    size_t capacity

cdef unsigned char* buffer_extend(Buffer* buffer, size_t size) except NULL
cdef int buffer_append(Buffer* buffer, const unsigned char* data, size_t size) except -1
cdef void buffer_free(Buffer* buffer) noexcept


cdef struct Chunk:
    Chunk* next
    unsigned char* data  # the first byte not yet sent
    size_t size
    size_t room  # free bytes after data + size
    PyObject* owner  # the bytes object that holds the data, or NULL if it follows this struct


cdef struct Totals:  # over the streams of one connection
    size_t queued
    size_t buffered


cdef inline bint equals(const unsigned char* data, size_t size, const char* text) noexcept:
    return size == strlen(text) and memcmp(data, text, strlen(text)) == 0


cdef inline int parse_decimal(const unsigned char* text, size_t size) noexcept:
    """Returns -1 unless the text is a small number."""
    cdef int number = 0
    cdef size_t index
    if not 1 <= size <= 9:
        return -1
    for index in range(size):
        if not c'0' <= text[index] <= c'9':
            return -1
        number = number * 10 + (text[index] - c'0')
    return number


cdef class Stream:
    cdef readonly bint closed
    cdef int _id
    cdef double _deadline  # on the monotonic clock; 0 for none
    cdef Totals* _totals  # NULL unless the stream is attached to a connection
    cdef void* _older
    cdef void* _newer
    cdef Chunk* _head
    cdef Chunk* _tail
    cdef size_t _queued
    cdef Buffer _partial
    cdef bint _ending  # nothing will follow what is queued
    cdef bint _deferred  # nghttp2 found the queue empty and must be told of more
    cdef bint _wants_writable
    cdef bint _peer_ended

    cdef unsigned char* _reserve(self, size_t size) except NULL
    cdef int _queue_bytes(self, bytes data) except -1
    cdef int _queue_message(self, const unsigned char* data, size_t size) except -1
    cdef int _queue_message_bytes(self, bytes message) except -1
    cdef int _queue_message_parts(self, list parts) except -1
    cdef void _dequeue(self, unsigned char* target, size_t size) noexcept
    cdef void _discard(self) noexcept
    cdef int _split_messages(self, const unsigned char* data, size_t size, size_t size_max) except -1
    cdef int _make_room_for_message(self, size_t size_max) except -1
    cdef bint _accepts(self, const unsigned char* prefix, size_t size_max) except -1

    cdef int _on_header(self, const unsigned char* name, size_t name_size,
                        const unsigned char* value, size_t value_size) except -1
    cdef int _on_headers_end(self) except -1
    cdef int _on_data(self, const unsigned char* data, size_t size) except -1
    cdef int _on_message(self, const unsigned char* data, size_t size) except -1
    cdef int _on_peer_end(self) except -1
    cdef int _on_frame_sent(self, bint last) except -1
    cdef int _on_detached(self, unsigned int error_code, str reason) except -1
    cdef int _on_notice(self) except -1
    cdef bint _submit_trailers(self) except -1
    cdef int _abort(self, int code, str message) except -1
