"""gRPC calls on a client's connection."""

from urllib.parse import unquote

cimport cython
from libc.stdint cimport uint64_t

from meganode.rpc._caller cimport Caller, Receiver
from meganode.rpc._client cimport ClientConnection, Exchange, report_callback_failure
from meganode.rpc._nghttp2 cimport nghttp2_nv
from meganode.rpc._session cimport constant_header
from meganode.rpc._stream cimport *

from meganode.rpc.status import Code, RpcError

cdef enum:
    HEADERS_MAX = 16
    PREFIX_BYTES = 5
    # A reply up to this size is allocated on the word of its prefix, which saves moving it as it grows.
    RESERVED_BYTES_MAX = 1 << 21

cdef str CUT_SHORT = "the response ended in the middle of a message"

# What gRPC makes of a response that carries no status of its own, such as a proxy's.
cdef dict CODES_BY_HTTP_STATUS = {
    400: Code.INTERNAL,
    401: Code.UNAUTHENTICATED,
    403: Code.PERMISSION_DENIED,
    404: Code.UNIMPLEMENTED,
    429: Code.UNAVAILABLE,
    502: Code.UNAVAILABLE,
    503: Code.UNAVAILABLE,
    504: Code.UNAVAILABLE,
}


cdef bytes encode_timeout(double timeout_s):
    # The header holds eight digits at most.
    if timeout_s < 99_999:
        return b"%dm" % int(timeout_s * 1000 + 0.999)
    return b"%dS" % int(min(timeout_s, 99_999_999))


@cython.final
cdef class Method:
    """The headers of calls to one method, laid out once. Each call keeps them alive for nghttp2."""

    cdef object dialer
    cdef ClientConnection connection
    cdef list texts
    cdef nghttp2_nv[HEADERS_MAX] headers
    cdef size_t count
    cdef double timeout_s

    def __init__(self, dialer, str path, timeout_s, metadata):
        cdef bytes name, value
        self.dialer = dialer
        self.texts = dialer.pseudo_headers("POST", path)
        self.texts += [(b"content-type", b"application/grpc"), (b"te", b"trailers"), *metadata]
        self.timeout_s = -1 if timeout_s is None else max(timeout_s, 0)
        if timeout_s is not None:
            self.texts.append((b"grpc-timeout", encode_timeout(self.timeout_s)))
        if len(self.texts) > HEADERS_MAX:
            raise ValueError(f"a call may have at most {<int>HEADERS_MAX} headers")
        for name, value in self.texts:
            self.headers[self.count] = constant_header(name, value)
            self.count += 1

    cdef inline int start(self, GrpcExchange exchange) except -1:
        if self.connection is None or self.connection.ended or not self.connection.accepts_requests:
            self.connection = self.dialer.connection()
        exchange.method = self
        exchange.code = -1
        return exchange.start(self.connection, self.headers, self.count, self.timeout_s)


@cython.internal
cdef class GrpcExchange(Exchange):
    cdef Method method
    cdef int status, code
    cdef bytes status_message
    cdef bint is_grpc

    cdef int _on_header(self, const unsigned char* name, size_t name_size,
                        const unsigned char* value, size_t value_size) except -1:
        if equals(name, name_size, ":status"):
            self.status = parse_decimal(value, value_size)
        elif equals(name, name_size, "content-type"):
            self.is_grpc = equals(value, min(value_size, <size_t>16), "application/grpc")
        elif equals(name, name_size, "grpc-status"):
            self.code = parse_decimal(value, value_size)
        elif equals(name, name_size, "grpc-message"):
            self.status_message = value[:value_size]
        return self.count_header(name_size + value_size)

    cdef int _on_data(self, const unsigned char* data, size_t size) except -1:
        if self.is_grpc:
            self._split_messages(data, size, self.connection.reply_bytes_max)
            self._make_room_for_message(RESERVED_BYTES_MAX)
        return self.acknowledge(size)

    cdef object response_error(self):
        if self.code < 0:
            return RpcError(
                CODES_BY_HTTP_STATUS.get(self.status, CODE_UNKNOWN),
                f"{self.method.dialer.url} answered with HTTP status {self.status} and no gRPC status",
            )
        if self.code != CODE_OK:
            return RpcError(self.code, unquote(self.status_message or b""))
        if self._partial.size:
            return RpcError(CODE_INTERNAL, CUT_SHORT)
        return None


@cython.final
cdef class StreamingCall(GrpcExchange):
    """A call with any number of messages each way, by callbacks."""

    cdef object message_callback, end_callback, writable_callback

    def __init__(self, Method method not None, on_message, on_end):
        self.message_callback = on_message
        self.end_callback = on_end
        method.start(self)

    def send(self, bytes message not None):
        """Queues a message. Once the call has ended, this does nothing."""
        if self.closed:
            return
        if self._ending:
            raise RuntimeError("cannot send after close_send")
        cdef size_t limit = self.connection.queued_bytes_max
        if self.connection.totals.queued > limit:
            self._abort(CODE_RESOURCE_EXHAUSTED, f"unsent requests exceed {limit} bytes")
        else:
            self._queue_message_bytes(message)
            self.connection.resume(self)

    def close_send(self):
        if not self.closed:
            self._ending = True
            self.connection.resume(self)

    def when_writable(self, callback):
        """Calls back once, when little is left in the queue, unless the call ends first."""
        if not self.closed:
            self.writable_callback = callback
            self._wants_writable = True
            if self._queued <= WRITABLE_BYTES:
                self.connection.post_notice(self)

    cdef int _on_message(self, const unsigned char* data, size_t size) except -1:
        try:
            self.message_callback(data[:size])
        except Exception as error:
            report_callback_failure(error)
            self._abort(CODE_INTERNAL, f"cannot handle a message: {error!r}")
        return 0

    cdef int on_writable(self) except -1:
        callback, self.writable_callback = self.writable_callback, None
        if callback is not None:
            callback()
        return 0

    cdef int on_end(self) except -1:
        callback = self.end_callback
        self.message_callback = self.end_callback = self.writable_callback = None
        callback(self.error)
        return 0


@cython.final
@cython.internal
cdef class UnaryCall(GrpcExchange):
    cdef Receiver receiver
    cdef uint64_t token
    cdef Buffer reply  # with its prefix
    cdef size_t reply_size  # the same, once the prefix has come

    def __dealloc__(self):
        buffer_free(&self.reply)

    cdef int _on_data(self, const unsigned char* data, size_t size) except -1:
        """There is only one message, so it is gathered where it stays until an OK status follows."""
        cdef size_t gathered
        cdef unsigned char* prefix
        if self.is_grpc and size:
            buffer_append(&self.reply, data, size)
            gathered, prefix = self.reply.size, self.reply.data
            if not self.reply_size and gathered >= PREFIX_BYTES:
                if not self._accepts(prefix, self.connection.reply_bytes_max):
                    return self.acknowledge(size)
                self.reply_size = PREFIX_BYTES + (
                    <size_t>prefix[1] << 24 | <size_t>prefix[2] << 16 | <size_t>prefix[3] << 8 | prefix[4]
                )
                if gathered < self.reply_size <= RESERVED_BYTES_MAX:
                    buffer_extend(&self.reply, self.reply_size - gathered)
                    self.reply.size = gathered
            if 0 < self.reply_size < gathered:
                self._abort(CODE_INTERNAL, "the server sent more than one reply")
        return self.acknowledge(size)

    cdef int on_end(self) except -1:
        if self.error is not None:
            return self.receiver.on_error(self.token, self.error)
        if self.reply.data == NULL:
            return self.receiver.on_error(self.token, RpcError(CODE_INTERNAL, "the server sent no reply"))
        if self.reply.size != self.reply_size:
            return self.receiver.on_error(self.token, RpcError(CODE_INTERNAL, CUT_SHORT))
        return self.receiver.on_reply_raw(self.token, self.reply.data + PREFIX_BYTES, self.reply.size - PREFIX_BYTES)


@cython.final
cdef class MethodCaller(Caller):
    cdef Method method
    cdef Receiver receiver

    def __init__(self, Method method not None, Receiver receiver not None):
        self.method = method
        self.receiver = receiver

    cdef int call_raw(self, uint64_t token, const unsigned char* data, size_t size) except -1:
        cdef UnaryCall call = self.prepare(token)
        call._queue_message(data, size)
        return self.method.start(call)

    cpdef int call(self, uint64_t token, bytes message) except -1:
        self.begin(token, message)
        return 0

    cpdef Exchange begin(self, uint64_t token, bytes message):
        """Like `call`, but returns the call so that it can be cancelled."""
        cdef UnaryCall call = self.prepare(token)
        call._queue_message_bytes(message)
        self.method.start(call)
        return call

    cdef inline UnaryCall prepare(self, uint64_t token):
        cdef UnaryCall call = UnaryCall.__new__(UnaryCall)
        call.receiver = self.receiver
        call.token = token
        call._ending = True
        return call
