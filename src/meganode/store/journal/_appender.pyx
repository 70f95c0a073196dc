"""Writes and syncs on a thread that never takes the GIL: waiting for it beside a busy loop costs milliseconds.

A batch is written from its parts, since joining tens of megabytes costs as much as writing them.
"""

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.errno cimport EINTR, errno
from posix.uio cimport iovec, writev
from posix.unistd cimport fdatasync, read, write

cdef extern from "<limits.h>":
    enum: IOV_MAX


cdef class Appender:
    cdef int _error
    cdef tuple _parts  # keeps what `_vectors` point into
    cdef iovec* _vectors
    cdef size_t _count
    cdef int _file
    cdef bint _sync

    def __dealloc__(self):
        PyMem_Free(self._vectors)

    def start(self, int requests, int file, tuple parts not None, bint sync):
        cdef iovec* vectors = <iovec*>PyMem_Realloc(self._vectors, len(parts) * sizeof(iovec))
        cdef bytes part
        if vectors == NULL:
            raise MemoryError
        self._file, self._parts, self._sync = file, parts, sync
        self._vectors, self._count = vectors, 0
        for part in parts:
            vectors[self._count] = iovec(<char*>part, len(part))
            self._count += 1
        write(requests, b".", 1)  # The pipe is empty, so this neither blocks nor fails.

    def finish(self, int replies):
        cdef char token
        read(replies, &token, 1)
        self._parts = None
        return self._error

    def serve(self, int requests, int replies):
        cdef char token
        cdef ssize_t received
        with nogil:
            while True:
                received = read(requests, &token, 1)
                if received == 1:
                    self._error = _append(self._file, self._vectors, self._count, self._sync)
                    write(replies, &token, 1)
                elif received == 0 or errno != EINTR:
                    break


cdef int _append(int file, iovec* vectors, size_t count, bint sync) noexcept nogil:
    cdef ssize_t written
    while count:
        written = writev(file, vectors, min(count, <size_t>IOV_MAX))
        if written < 0:
            if errno != EINTR:
                return errno
            continue
        while count and <size_t>written >= vectors.iov_len:
            written -= vectors.iov_len
            vectors += 1
            count -= 1
        if written:
            vectors.iov_base = <char*>vectors.iov_base + written
            vectors.iov_len -= written
    return errno if sync and fdatasync(file) != 0 else 0
