"""What both ends of an HTTP/2 stream share: a queue of bytes to send, and gRPC's message framing.

A gRPC message is a five-byte prefix (a compression flag, then a big-endian length) and that many bytes.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.string cimport memcpy

cdef enum:
    PREFIX_BYTES = 5
    # Below this, a copy is cheaper than a reference.
    BORROW_BYTES_MIN = 4096
    CHUNK_BYTES_MAX = 65536


cdef unsigned char* buffer_extend(Buffer* buffer, size_t size) except NULL:
    """Grows the buffer by `size` bytes and returns where they start."""
    cdef size_t capacity
    cdef void* grown
    if buffer.size + size > buffer.capacity or buffer.data == NULL:
        capacity = max(buffer.size + size, 2 * buffer.capacity)
        grown = PyMem_Realloc(buffer.data, capacity)
        if grown == NULL:
            raise MemoryError
        buffer.data = <unsigned char*>grown
        buffer.capacity = capacity
    buffer.size += size
    return buffer.data + buffer.size - size


cdef int buffer_append(Buffer* buffer, const unsigned char* data, size_t size) except -1:
    memcpy(buffer_extend(buffer, size), data, size)
    return 0


cdef void buffer_free(Buffer* buffer) noexcept:
    PyMem_Free(buffer.data)
    buffer[0] = Buffer(NULL, 0, 0)


cdef inline size_t read_length(const unsigned char* prefix) noexcept:
    return <size_t>prefix[1] << 24 | <size_t>prefix[2] << 16 | <size_t>prefix[3] << 8 | prefix[4]


cdef inline void write_prefix(unsigned char* prefix, size_t size) noexcept:
    prefix[0] = 0
    prefix[1] = <unsigned char>(size >> 24)
    prefix[2] = <unsigned char>(size >> 16)
    prefix[3] = <unsigned char>(size >> 8)
    prefix[4] = <unsigned char>size


cdef inline int check_length(size_t size) except -1:
    if size > <size_t>0xFFFFFFFFU:
        raise OverflowError(f"a gRPC message cannot hold {size} bytes")
    return 0


cdef Chunk* add_chunk(Stream stream, size_t room) except NULL:
    cdef Chunk* chunk = <Chunk*>PyMem_Malloc(sizeof(Chunk) + room)
    if chunk == NULL:
        raise MemoryError
    chunk[0] = Chunk(NULL, <unsigned char*>(chunk + 1), 0, room, NULL)
    if stream._tail == NULL:
        stream._head = chunk
    else:
        stream._tail.next = chunk
    stream._tail = chunk
    return chunk


cdef inline void drop_chunk(Stream stream) noexcept:
    cdef Chunk* chunk = stream._head
    stream._head = chunk.next
    if stream._head == NULL:
        stream._tail = NULL
    Py_XDECREF(chunk.owner)
    PyMem_Free(chunk)


cdef inline void count_queued(Stream stream, Py_ssize_t change) noexcept:
    stream._queued += change
    if stream._totals != NULL:
        stream._totals.queued += change


cdef class Stream:
    def __dealloc__(self):
        self._totals = NULL
        Stream._discard(self)

    cdef unsigned char* _reserve(self, size_t size) except NULL:
        """Adds `size` bytes to the queue for the caller to fill."""
        cdef Chunk* chunk = self._tail
        if chunk == NULL or chunk.owner != NULL:
            # This may be only the prefix between two borrowed messages.
            chunk = add_chunk(self, size)
        elif chunk.room < size:
            # Chunks grow with the queue: a lone reply takes just its size, a burst takes few allocations.
            chunk = add_chunk(self, max(size, min(self._queued, <size_t>CHUNK_BYTES_MAX)))
        chunk.size += size
        chunk.room -= size
        count_queued(self, size)
        return chunk.data + chunk.size - size

    cdef int _queue_bytes(self, bytes data) except -1:
        cdef size_t size = len(data)
        cdef Chunk* chunk
        if size >= BORROW_BYTES_MIN:
            chunk = add_chunk(self, 0)
            Py_INCREF(data)
            chunk.owner = <PyObject*>data
            chunk.data = <unsigned char*>data
            chunk.size = size
            count_queued(self, size)
        elif size:
            memcpy(self._reserve(size), <const unsigned char*>data, size)
        return 0

    cdef int _queue_message(self, const unsigned char* data, size_t size) except -1:
        check_length(size)
        cdef unsigned char* target = self._reserve(PREFIX_BYTES + size)
        write_prefix(target, size)
        if size:
            memcpy(target + PREFIX_BYTES, data, size)
        return 0

    cdef int _queue_message_bytes(self, bytes message) except -1:
        cdef size_t size = len(message)
        if size < BORROW_BYTES_MIN:
            return self._queue_message(message, size)
        check_length(size)
        write_prefix(self._reserve(PREFIX_BYTES), size)
        return self._queue_bytes(message)

    cdef int _queue_message_parts(self, list parts) except -1:
        cdef bytes part
        cdef size_t size = 0
        for part in parts:
            size += len(part)
        check_length(size)
        write_prefix(self._reserve(PREFIX_BYTES), size)
        for part in parts:
            self._queue_bytes(part)
        return 0

    cdef void _dequeue(self, unsigned char* target, size_t size) noexcept:
        cdef size_t step
        count_queued(self, -<Py_ssize_t>size)
        while size:
            step = min(size, self._head.size)
            memcpy(target, self._head.data, step)
            target += step
            size -= step
            self._head.data += step
            self._head.size -= step
            if self._head.size == 0:
                drop_chunk(self)

    cdef void _discard(self) noexcept:
        """Forgets whatever is unsent or half received."""
        while self._head != NULL:
            drop_chunk(self)
        count_queued(self, -<Py_ssize_t>self._queued)
        if self._partial.data != NULL:
            if self._totals != NULL:
                self._totals.buffered -= self._partial.size
            buffer_free(&self._partial)

    cdef int _split_messages(self, const unsigned char* data, size_t size, size_t size_max) except -1:
        """Passes each whole message to `_on_message`, with no copy if it lies within `data`."""
        cdef size_t step
        cdef Buffer whole
        while size and not self.closed:
            if self._partial.size == 0 and size >= PREFIX_BYTES and read_length(data) <= size - PREFIX_BYTES:
                step = PREFIX_BYTES + read_length(data)
                if self._accepts(data, size_max):
                    self._on_message(data + PREFIX_BYTES, step - PREFIX_BYTES)
            else:
                # The buffer grows with what has arrived, never with what a prefix claims.
                step = PREFIX_BYTES
                if self._partial.size >= PREFIX_BYTES:
                    step += read_length(self._partial.data)
                step = min(size, step - self._partial.size)
                buffer_append(&self._partial, data, step)
                self._totals.buffered += step
                if (
                    self._partial.size >= PREFIX_BYTES
                    and self._accepts(self._partial.data, size_max)
                    and self._partial.size == PREFIX_BYTES + read_length(self._partial.data)
                ):
                    # Taken out of the stream first, since the callback may discard the stream's buffers.
                    whole = self._partial
                    self._partial = Buffer(NULL, 0, 0)
                    self._totals.buffered -= whole.size
                    try:
                        self._on_message(whole.data + PREFIX_BYTES, whole.size - PREFIX_BYTES)
                    finally:
                        buffer_free(&whole)
            data += step
            size -= step
        return 0

    cdef int _make_room_for_message(self, size_t size_max) except -1:
        """Allocates a half-received message on the word of its prefix, as only a client may."""
        cdef size_t size = self._partial.size
        if size >= PREFIX_BYTES and not self.closed and read_length(self._partial.data) <= size_max:
            buffer_extend(&self._partial, PREFIX_BYTES + read_length(self._partial.data) - size)
            self._partial.size = size
        return 0

    cdef bint _accepts(self, const unsigned char* prefix, size_t size_max) except -1:
        cdef size_t size = read_length(prefix)
        if prefix[0] == 1:
            self._abort(CODE_UNIMPLEMENTED, "compressed messages are not supported")
        elif prefix[0] != 0:
            self._abort(CODE_INTERNAL, "malformed gRPC message prefix")
        elif size > size_max:
            self._abort(
                CODE_RESOURCE_EXHAUSTED, f"grpc: received message larger than max ({size} vs. {size_max})"
            )
        else:
            return True
        return False

    # What a connection tells its streams. The first five come while it reads.

    cdef int _on_header(self, const unsigned char* name, size_t name_size,
                        const unsigned char* value, size_t value_size) except -1:
        return 0

    cdef int _on_headers_end(self) except -1:
        return 0

    cdef int _on_data(self, const unsigned char* data, size_t size) except -1:
        return 0

    cdef int _on_message(self, const unsigned char* data, size_t size) except -1:
        return 0

    cdef int _on_peer_end(self) except -1:
        return 0

    # These three may come while it writes, so they must not call out to users' code.

    cdef int _on_frame_sent(self, bint last) except -1:
        return 0

    cdef int _on_detached(self, unsigned int error_code, str reason) except -1:
        """The stream is gone: with an HTTP/2 error code, or with the reason that its connection ended."""
        return 0

    cdef bint _submit_trailers(self) except -1:
        """Called as the last queued byte leaves. Returns whether trailers will end the stream."""
        return False

    cdef int _on_notice(self) except -1:
        """Follows `Session.post_notice`, at a point where users' code may safely run."""
        return 0

    cdef int _abort(self, int code, str message) except -1:
        """Ends the stream at once, dropping what is queued."""
        return 0
