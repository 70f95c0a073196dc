"""An asyncio protocol that reads a whole buffer and then writes once, with TLS if asked.

TLS runs here on memory buffers because the loop's own TLS layer costs several times more for each read.
"""

import asyncio
import logging
import socket
import ssl
import threading

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory

from meganode.rpc._stream cimport buffer_free

from meganode.rpc._sockets import describe_tls_error

cdef extern from "<sys/socket.h>":
    enum:
        MSG_DONTWAIT
        MSG_NOSIGNAL
    Py_ssize_t send(int descriptor, const void* data, size_t size, int flags)

cdef enum:
    TLS_RECORD_BYTES = 16384

cdef object log = logging.getLogger("meganode.rpc")
cdef object this_thread = threading.local()


cdef class Flusher:
    """What the connections of one loop share: scratch buffers, and one flush for each turn of the loop."""

    def __init__(self, loop):
        self.loop = loop
        self.due = []
        self.plaintext = bytearray(TLS_RECORD_BYTES)

    def __dealloc__(self):
        buffer_free(&self.output)

    def flush(self):
        cdef Connection connection
        due, self.due = self.due, []
        for connection in due:
            if connection.flush_due:
                try:
                    connection._flush_now()
                except Exception:
                    log.exception("cannot write to a connection")
                    connection.abort("internal error")


cdef Flusher current_flusher():
    loop = asyncio.get_running_loop()
    cdef Flusher flusher = getattr(this_thread, "flusher", None)
    if flusher is None or flusher.loop is not loop:
        flusher = this_thread.flusher = Flusher(loop)
    return flusher


cdef class Connection:
    def __init__(self, context, server_name):
        """Speaks TLS if there is a context: as a client if there is a server name too."""
        self.flusher = current_flusher()
        if context is not None:
            self.tls_input = ssl.MemoryBIO()
            self.tls_output = ssl.MemoryBIO()
            self.tls = context.wrap_bio(self.tls_input, self.tls_output, server_name is None, server_name)

    def connection_made(self, transport):
        self.transport = transport
        self.is_closing = transport.is_closing
        if self.ended:
            transport.abort()
            return
        connected = transport.get_extra_info("socket")
        self.descriptor = connected.fileno()
        if connected.family == socket.AF_UNIX:
            # Unlike TCP's, this buffer never grows, and its default caps what one turn of the loop can move.
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 << 20)
        # The transport then calls resume_writing exactly when it has nothing left to send.
        transport.set_write_buffer_limits(0, 0)
        if self.tls is None:
            self.ready = True
            self.on_ready()
        else:
            self._decrypt(b"")

    def data_received(self, bytes data):
        if self.ended or self.is_half_closed:
            return
        # Whatever this read produces leaves at its end, so nothing need be scheduled meanwhile.
        self.flush_due = True
        if self.tls is None:
            self.on_bytes(data, len(data))
        else:
            self._decrypt(data)
        self._flush_now()

    def eof_received(self):
        if not self.ended:
            self.abort(None)
        return True  # The closing is ours to do.

    def pause_writing(self):
        pass

    def resume_writing(self):
        self.blocked = False
        if self.ended:
            self.flusher.loop.call_soon((<object>self).abort, None)
        else:
            self.schedule_flush()

    def connection_lost(self, error):
        if not self.ended and error is not None:
            self.fault = getattr(error, "strerror", None) or str(error)
        self.ended = True
        self.transport = self.is_closing = self.tls = None

    cdef int schedule_flush(self) except -1:
        if not self.flush_due:
            self.flush_due = True
            if not self.flusher.due:
                self.flusher.loop.call_soon(self.flusher.flush)
            self.flusher.due.append(self)
        return 0

    cdef int write(self, const unsigned char* data, size_t size) except -1:
        cdef bytes records
        if self.ended:
            return 0
        if self.tls is None:
            return self._send(data, size)
        try:
            if size > TLS_RECORD_BYTES:
                records = self._encrypt_by_record(data, size)
                return self._send(records, len(records))
            self.tls.write(PyMemoryView_FromMemory(<char*>data, size, PyBUF_READ))
        except ssl.SSLError as error:
            return self.abort(describe_tls_error(error))
        return self._send_ciphertext()

    cdef int close_half(self) except -1:
        """Ends our output, and discards the peer's until it closes.

        Input to a socket that is closed whole makes the kernel drop the output that it has yet to send.
        """
        if not self.ended and not self.is_closing():
            self.is_half_closed = True
            self.transport.write_eof()
        return 0

    cdef int hang_up(self, str fault) except -1:
        """Closes once the socket has taken what was written."""
        if self.transport is None:
            return self.abort(fault)
        if not self.ended:
            self.ended = True
            self.fault = fault
        # Not earlier, because a transport that is closing can no longer be aborted.
        if not self.blocked:
            self.transport.close()
        return 0

    cpdef int abort(self, str fault) except -1:
        """Closes at once. `connection_lost` follows in a later turn of the loop."""
        if not self.ended:
            self.ended = True
            self.fault = fault
            if self.transport is None:
                self.flusher.loop.call_soon(self.connection_lost, None)
        if self.transport is not None:
            self.transport.abort()
        return 0

    cdef int _send(self, const unsigned char* data, size_t size) except -1:
        cdef Py_ssize_t sent = 0
        # A closing transport may have given up its descriptor already.
        if self.is_closing():
            return 0
        if not self.blocked:
            # The transport meets any error again, and reports it.
            sent = max(0, send(self.descriptor, data, size, MSG_DONTWAIT | MSG_NOSIGNAL))
        if <size_t>sent < size:
            self.transport.write(data[sent:size])
            self.blocked = self.transport.get_write_buffer_size() > 0
        return 0

    cdef bytes _encrypt_by_record(self, const unsigned char* data, size_t size):
        """The memory buffer never shrinks, so each connection would keep as much as its largest write."""
        cdef size_t at, piece
        cdef list records = []
        for at in range(0, size, TLS_RECORD_BYTES):
            piece = min(size - at, <size_t>TLS_RECORD_BYTES)
            self.tls.write(PyMemoryView_FromMemory(<char*>data + at, piece, PyBUF_READ))
            records.append(self.tls_output.read())
        return b"".join(records)

    cdef int _send_ciphertext(self) except -1:
        cdef bytes data = self.tls_output.read()
        return self._send(data, len(data)) if data else 0

    cdef int _decrypt(self, bytes data) except -1:
        cdef size_t size
        cdef bytearray plaintext = self.flusher.plaintext
        self.tls_input.write(data)
        try:
            if not self.ready:
                self.tls.do_handshake()
                self._send_ciphertext()
                self.ready = True
                self.on_ready()
            # Each read takes one whole record, so an empty input means that nothing is left.
            while self.tls_input.pending and not self.ended:
                size = self.tls.read(TLS_RECORD_BYTES, plaintext)
                if size == 0:
                    return self.abort(None)
                self.on_bytes(plaintext, size)
        except ssl.SSLWantReadError:
            self._send_ciphertext()
        except ssl.SSLError as error:
            self._send_ciphertext()
            self.hang_up(describe_tls_error(error))
        return 0

    cdef int _flush_now(self) except -1:
        self.flush_due = False
        return self.on_flush()

    cdef int on_ready(self) except -1:
        return 0

    cdef int on_bytes(self, const unsigned char* data, size_t size) except -1:
        return 0

    cdef int on_flush(self) except -1:
        return 0
