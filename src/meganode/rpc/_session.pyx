"""One HTTP/2 connection, of either side. This is the only module that calls nghttp2.

Two rules keep it safe against whatever users' code does:
- That code runs while reading, or before a flush for the streams that asked with `post_notice`. It never
  runs while frames are being written.
- The connection owns a reference to each attached stream, and frees nghttp2's state only in
  `connection_lost`, which the loop calls by itself. So no pointer that nghttp2 holds can dangle.
"""

from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, uint8_t, uint32_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from meganode.rpc._nghttp2 cimport *
from meganode.rpc._stream cimport (
    CODE_DEADLINE_EXCEEDED,
    WRITABLE_BYTES,
    Buffer,
    Stream,
    buffer_append,
    buffer_extend,
)
from meganode.rpc._connection cimport Connection

cdef extern from "nghttp2/nghttp2.h":
    uint32_t nghttp2_session_get_remote_settings(nghttp2_session*, int)

cdef enum:
    FRAME_HEADER_BYTES = 9
    # With its header, a full DATA frame fills one TLS record and leaves no tiny one over.
    DATA_BYTES_MAX = 16384 - FRAME_HEADER_BYTES
    CONNECTION_WINDOW_BYTES = 1 << 26
    GOAWAY_DETAIL_BYTES = 200
    # Small enough to stay in the cache while TLS and the kernel copy it.
    WRITE_BYTES = 1 << 16
    # A connection with more to send waits for the next turn of the loop.
    WRITES_PER_TURN = 16
    # A peer that leaves this many frames unread, beyond those of its open streams, is no longer read from.
    UNREAD_FRAMES_MAX = 10000
    # nghttp2's default, 33 a second, would cut off a busy client whose calls time out together.
    RESETS_BURST = 1000000
    RESETS_PER_SECOND = 200000

# Deadlines closer together than this share one pass over the streams.
cdef double SWEEP_INTERVAL_MIN_S = 0.01


cdef double monotonic() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


cdef str describe_error_code(unsigned int error_code):
    return nghttp2_http2_strerror(error_code).decode()


cdef inline int check(int result) except -1:
    if result < 0:
        raise RuntimeError(f"nghttp2: {nghttp2_strerror(result).decode()}")
    return result


cdef class Session(Connection):
    def __init__(self, context, server_name):
        Connection.__init__(self, context, server_name)
        self.notices = []

    def __dealloc__(self):
        nghttp2_session_del(self.h2)

    cdef int start(self, bint server, dict settings) except -1:
        cdef nghttp2_option* options
        cdef nghttp2_settings_entry[8] entries
        cdef size_t count = 0
        check(nghttp2_option_new(&options))
        try:
            nghttp2_option_set_no_closed_streams(options, True)
            # PINGs are never punished: a peer that does not read the answers is paused instead.
            nghttp2_option_set_max_outbound_ack(options, <size_t>-1)
            nghttp2_option_set_stream_reset_rate_limit(options, RESETS_BURST, RESETS_PER_SECOND)
            nghttp2_option_set_glitch_rate_limit(options, RESETS_BURST, RESETS_PER_SECOND)
            nghttp2_option_set_no_auto_window_update(options, True)
            if server:
                # Checking the spelling of every header costs an eighth of a call. gRPC passes none on,
                # and checks the four that it reads.
                nghttp2_option_set_no_http_messaging(options, not self.checks_requests)
                check(nghttp2_session_server_new3(&self.h2, callbacks, <void*>self, options, &allocator))
            else:
                check(nghttp2_session_client_new3(&self.h2, callbacks, <void*>self, options, &allocator))
        finally:
            nghttp2_option_del(options)
        for setting, value in settings.items():
            entries[count] = nghttp2_settings_entry(setting, value)
            count += 1
        check(nghttp2_submit_settings(self.h2, 0, entries, count))
        return check(nghttp2_session_set_local_window_size(self.h2, 0, 0, CONNECTION_WINDOW_BYTES))

    def connection_lost(self, error):
        Connection.connection_lost(self, error)
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None
        nghttp2_session_del(self.h2)
        self.h2 = NULL
        reason = self.explain_loss()
        while self.newest != NULL:
            self.detach(<Stream>self.newest, NGHTTP2_CANCEL, reason)
        self._deliver_notices()

    # Streams

    cdef void attach(self, Stream stream, int stream_id) noexcept:
        Py_INCREF(stream)
        stream._id = stream_id
        stream._totals = &self.totals
        self.totals.queued += stream._queued
        stream._older = self.newest
        if self.newest != NULL:
            (<Stream>self.newest)._newer = <void*>stream
        self.newest = self.recent = <void*>stream
        self.stream_count += 1

    cdef int detach(self, Stream stream, unsigned int error_code, str reason) except -1:
        if stream._newer == NULL:
            self.newest = stream._older
        else:
            (<Stream>stream._newer)._older = stream._older
        if stream._older != NULL:
            (<Stream>stream._older)._newer = stream._newer
        self.recent = NULL
        self.stream_count -= 1
        try:
            stream._on_detached(error_code, reason)
        finally:
            stream._discard()
            stream._totals = NULL
            Py_DECREF(stream)
        return 0

    cdef int replace(self, Stream stream, Stream successor) except -1:
        """Hands the rest of an incoming stream to another object. Only `_on_headers_end` may ask for this."""
        check(nghttp2_session_set_stream_user_data(self.h2, stream._id, <void*>successor))
        successor._peer_ended = stream._peer_ended
        self.detach(stream, NGHTTP2_NO_ERROR, None)
        self.attach(successor, stream._id)
        return 0

    cdef int set_deadline(self, Stream stream, double deadline) except -1:
        """One timer serves all streams. Calls with equal timeouts never move it."""
        stream._deadline = deadline
        if self.timer is None or deadline < self.timer_deadline - SWEEP_INTERVAL_MIN_S:
            if self.timer is not None:
                self.timer.cancel()
            self.timer_deadline = deadline
            delay_s = max(deadline - monotonic(), SWEEP_INTERVAL_MIN_S)
            self.timer = self.flusher.loop.call_later(delay_s, self._sweep)
        return 0

    def _sweep(self):
        cdef double now = monotonic()
        cdef Stream stream, soonest = None
        cdef void* cursor = self.newest
        self.timer = None
        while cursor != NULL:
            stream = <Stream>cursor
            cursor = stream._older
            if 0 < stream._deadline <= now:
                stream._deadline = 0
                stream._abort(CODE_DEADLINE_EXCEEDED, "context deadline exceeded")
            elif stream._deadline and (soonest is None or stream._deadline < soonest._deadline):
                soonest = stream
        if soonest is not None:
            self.set_deadline(soonest, soonest._deadline)

    cdef int post_notice(self, Stream stream) except -1:
        """Asks for a call of the stream's `_on_notice` before the next flush."""
        self.notices.append(stream)
        return self.schedule_flush()

    cdef int submit_request(self, Stream stream, nghttp2_nv* headers, size_t count, bint body) except -1:
        cdef nghttp2_data_provider2 provider = provider_for(stream)
        cdef int32_t stream_id = check(
            nghttp2_submit_request2(self.h2, NULL, headers, count, &provider if body else NULL, <void*>stream)
        )
        self.attach(stream, stream_id)
        return self.schedule_flush()

    cdef int submit_response(self, Stream stream, nghttp2_nv* headers, size_t count, bint body) except -1:
        cdef nghttp2_data_provider2 provider = provider_for(stream)
        check(nghttp2_submit_response2(self.h2, stream._id, headers, count, &provider if body else NULL))
        return self.schedule_flush()

    cdef int submit_trailers(self, Stream stream, nghttp2_nv* headers, size_t count) except -1:
        return check(nghttp2_submit_trailer(self.h2, stream._id, headers, count))

    cdef int resume(self, Stream stream) except -1:
        """To be called after a stream's queue grows or ends."""
        if stream._deferred:
            stream._deferred = False
            # This fails harmlessly if the stream is being reset.
            nghttp2_session_resume_data(self.h2, stream._id)
        return self.schedule_flush()

    cdef int reset(self, Stream stream, unsigned int error_code) except -1:
        stream._discard()
        stream._ending = False
        check(nghttp2_submit_rst_stream(self.h2, 0, stream._id, error_code))
        return self.schedule_flush()

    cdef int interleave(self, Stream stream) except -1:
        """Makes a server's stream take turns with the others. By default the oldest is sent whole first."""
        cdef nghttp2_extpri priority = nghttp2_extpri(NGHTTP2_EXTPRI_DEFAULT_URGENCY, True)
        return check(nghttp2_session_change_extpri_stream_priority(self.h2, stream._id, &priority, True))

    cdef int consume(self, Stream stream, size_t size) except -1:
        """Lets the peer send `size` more bytes on a stream."""
        return check(nghttp2_session_consume_stream(self.h2, stream._id, size))

    cdef int ping(self) except -1:
        check(nghttp2_submit_ping(self.h2, 0, NULL))
        return self.schedule_flush()

    def allow_streams(self, uint32_t count):
        """Changes how many streams the peer may have open."""
        cdef nghttp2_settings_entry entry = nghttp2_settings_entry(SETTING_MAX_CONCURRENT_STREAMS, count)
        if self.h2 != NULL:
            check(nghttp2_submit_settings(self.h2, 0, &entry, 1))
            self.schedule_flush()

    @property
    def streams_allowed(self):
        """How many streams the peer lets us have open. Until it has said, nghttp2 assumes 100."""
        return nghttp2_session_get_remote_settings(self.h2, SETTING_MAX_CONCURRENT_STREAMS) if self.h2 else 0

    def go_away(self):
        """Sends what the socket will take at once, tells the peer which streams were seen, and closes."""
        if self.h2 != NULL and self.ready and not self.ended:
            self._write_frames()
            nghttp2_session_terminate_session(self.h2, NGHTTP2_NO_ERROR)
            self._write_frames()
        if self.blocked:
            self.abort(None)
        else:
            self.hang_up(None)

    # Input and output

    cdef int on_bytes(self, const unsigned char* data, size_t size) except -1:
        cdef nghttp2_ssize result = nghttp2_session_mem_recv2(self.h2, data, size)
        if result < 0:
            return self._give_up(result)
        if self.blocked and not self.reading_paused and not self.ended:
            if nghttp2_session_get_outbound_queue_size(self.h2) > UNREAD_FRAMES_MAX + 2 * self.stream_count:
                self.reading_paused = True
                self.transport.pause_reading()
        return 0

    cdef int on_flush(self) except -1:
        if self.notices:
            # What the notices queue is written just below, and needs no flush of its own.
            self.flush_due = True
            try:
                self._deliver_notices()
            finally:
                self.flush_due = False
            if self.notices:
                self.schedule_flush()
        if self.h2 == NULL or not self.ready:
            return 0
        self._write_frames()
        if self.ended:
            return 0
        if self.blocked and self.goaway_fault is not None:
            self.abort(self.goaway_fault)
        elif not nghttp2_session_want_read(self.h2) and not nghttp2_session_want_write(self.h2):
            self.hang_up(self.goaway_fault)
        elif self.reading_paused and not self.blocked:
            self.reading_paused = False
            self.transport.resume_reading()
        return 0

    cdef int _write_frames(self) except -1:
        cdef Buffer* output = &self.flusher.output
        cdef const uint8_t* frame
        cdef nghttp2_ssize size
        cdef bint exhausted, has_had_turn
        for _ in range(WRITES_PER_TURN):
            if self.blocked or self.ended:
                return 0
            output.size = 0
            while output.size < WRITE_BYTES:
                size = nghttp2_session_mem_send2(self.h2, &frame)
                if size < 0:
                    return self._give_up(size)
                if size == 0:
                    break
                buffer_append(output, frame, size)
            exhausted = output.size < WRITE_BYTES
            has_had_turn = output.size and self.write(output.data, output.size)
            if exhausted:
                return 0
            if has_had_turn:
                break
        return self.schedule_flush()

    cdef int _deliver_notices(self) except -1:
        cdef Stream stream
        notices, self.notices = self.notices, []
        for stream in notices:
            stream._on_notice()
        return 0

    cdef int _give_up(self, int error) except -1:
        self.abort(f"HTTP/2 failed: {nghttp2_strerror(error).decode()}")
        if self.callback_error is not None:
            raised, self.callback_error = self.callback_error, None
            raise raised
        return 0

    # For the two sides to fill in

    cdef str explain_loss(self):
        return self.fault or self.goaway_fault or "it was closed"

    cdef Stream accept_stream(self):
        return None

    cdef int on_settings(self) except -1:
        return 0

    cdef int on_goaway(self) except -1:
        return 0


# nghttp2's callbacks. An exception cannot cross C, so it is saved for `_give_up` to raise.

cdef int save_error(void* user, error) noexcept:
    (<Session>user).callback_error = error
    return NGHTTP2_ERR_CALLBACK_FAILURE


cdef inline void* find_stream(void* user, int32_t stream_id) noexcept:
    if (<Session>user).recent == NULL or (<Stream>(<Session>user).recent)._id != stream_id:
        (<Session>user).recent = nghttp2_session_get_stream_user_data((<Session>user).h2, stream_id)
    return (<Session>user).recent


cdef int on_begin_headers(nghttp2_session* h2, const nghttp2_frame* frame, void* user) noexcept:
    cdef Stream stream
    try:
        if find_stream(user, frame.hd.stream_id) == NULL:
            stream = (<Session>user).accept_stream()
            if stream is not None:
                check(nghttp2_session_set_stream_user_data(h2, frame.hd.stream_id, <void*>stream))
                (<Session>user).attach(stream, frame.hd.stream_id)
    except BaseException as error:
        return save_error(user, error)
    return 0


cdef int on_header(nghttp2_session* h2, const nghttp2_frame* frame, const uint8_t* name, size_t name_size,
                   const uint8_t* value, size_t value_size, uint8_t flags, void* user) noexcept:
    cdef void* stream = find_stream(user, frame.hd.stream_id)
    try:
        if stream != NULL and not (<Stream>stream).closed:
            (<Stream>stream)._on_header(name, name_size, value, value_size)
    except BaseException as error:
        return save_error(user, error)
    return 0


cdef int on_invalid_header(nghttp2_session* h2, const nghttp2_frame* frame, const uint8_t* name, size_t name_size,
                           const uint8_t* value, size_t value_size, uint8_t flags, void* user) noexcept:
    # To drop the header, as nghttp2 would, could change what a request means.
    return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE if (<Session>user).checks_requests else 0


cdef int on_data_chunk(nghttp2_session* h2, uint8_t flags, int32_t stream_id, const uint8_t* data,
                       size_t size, void* user) noexcept:
    cdef void* stream = find_stream(user, stream_id)
    try:
        # Only streams push back, so that a stalled one never holds up its neighbours.
        check(nghttp2_session_consume_connection(h2, size))
        if stream != NULL and not (<Stream>stream).closed:
            (<Stream>stream)._on_data(data, size)
    except BaseException as error:
        return save_error(user, error)
    return 0


cdef int on_frame_received(nghttp2_session* h2, const nghttp2_frame* frame, void* user) noexcept:
    cdef Stream stream
    try:
        if frame.hd.type == NGHTTP2_DATA or frame.hd.type == NGHTTP2_HEADERS:
            if find_stream(user, frame.hd.stream_id) == NULL:
                return 0
            stream = <Stream>(<Session>user).recent
            stream._peer_ended = frame.hd.flags & NGHTTP2_FLAG_END_STREAM
            if frame.hd.type == NGHTTP2_HEADERS and not stream.closed:
                stream._on_headers_end()
                stream = <Stream>find_stream(user, frame.hd.stream_id)  # It may have been replaced.
            if stream._peer_ended and not stream.closed:
                stream._on_peer_end()
        elif frame.hd.type == NGHTTP2_SETTINGS:
            (<Session>user).on_settings()
        elif frame.hd.type == NGHTTP2_GOAWAY:
            note_goaway(<Session>user, frame, "the peer reported")
    except BaseException as error:
        return save_error(user, error)
    return 0


cdef int on_invalid_frame(nghttp2_session* h2, const nghttp2_frame* frame, int reason, void* user) noexcept:
    try:
        # Go's gRPC client takes its leave with a GOAWAY that names a stream of its own. That is no fault.
        if frame.hd.type == NGHTTP2_GOAWAY and frame.goaway.error_code == NGHTTP2_NO_ERROR:
            (<Session>user).abort(None)
    except BaseException as error:
        return save_error(user, error)
    return 0


cdef int on_frame_sent(nghttp2_session* h2, const nghttp2_frame* frame, void* user) noexcept:
    cdef void* stream
    try:
        if frame.hd.type == NGHTTP2_HEADERS or (
            frame.hd.type == NGHTTP2_DATA and frame.hd.flags & NGHTTP2_FLAG_END_STREAM
        ):
            stream = find_stream(user, frame.hd.stream_id)
            if stream != NULL:
                (<Stream>stream)._on_frame_sent(frame.hd.flags & NGHTTP2_FLAG_END_STREAM)
        elif frame.hd.type == NGHTTP2_GOAWAY:
            note_goaway(<Session>user, frame, "the peer caused")
    except BaseException as error:
        return save_error(user, error)
    return 0


cdef int note_goaway(Session session, const nghttp2_frame* frame, str blame) except -1:
    if frame.goaway.error_code != NGHTTP2_NO_ERROR:
        session.goaway_fault = f"HTTP/2 failed: {blame} {describe_error_code(frame.goaway.error_code)}"
        if frame.goaway.opaque_data_len:
            detail = frame.goaway.opaque_data[:min(frame.goaway.opaque_data_len, <size_t>GOAWAY_DETAIL_BYTES)]
            session.goaway_fault += f" ({detail.decode('latin-1')!a})"
    return session.on_goaway()


cdef int on_stream_closed(nghttp2_session* h2, int32_t stream_id, uint32_t error_code, void* user) noexcept:
    cdef void* found = find_stream(user, stream_id)
    cdef Stream stream
    try:
        if found != NULL:
            stream = <Stream>found
            (<Session>user).detach(stream, error_code, None)
    except BaseException as error:
        return save_error(user, error)
    return 0


cdef nghttp2_ssize measure_data(nghttp2_session* h2, int32_t stream_id, uint8_t* unused, size_t size_max,
                                uint32_t* flags, nghttp2_data_source* source, void* user) noexcept:
    """Says how long the next DATA frame is. `write_data` follows at once and copies it out."""
    cdef Stream stream = <Stream>source.ptr
    cdef size_t size = min(size_max, stream._queued, <size_t>DATA_BYTES_MAX)
    if stream._ending and size == stream._queued:
        flags[0] |= NGHTTP2_DATA_FLAG_EOF
        try:
            if stream._submit_trailers():
                flags[0] |= NGHTTP2_DATA_FLAG_NO_END_STREAM
        except BaseException as error:
            return save_error(user, error)
    elif size == 0:
        stream._deferred = True
        return NGHTTP2_ERR_DEFERRED
    flags[0] |= NGHTTP2_DATA_FLAG_NO_COPY
    return size


cdef int write_data(nghttp2_session* h2, nghttp2_frame* frame, const uint8_t* frame_header, size_t size,
                    nghttp2_data_source* source, void* user) noexcept:
    cdef Stream stream = <Stream>source.ptr
    cdef Buffer* output = &(<Session>user).flusher.output
    try:
        buffer_append(output, frame_header, FRAME_HEADER_BYTES)
        stream._dequeue(buffer_extend(output, size), size)
        if stream._wants_writable and stream._queued <= WRITABLE_BYTES < stream._queued + size:
            (<Session>user).post_notice(stream)
    except BaseException as error:
        return save_error(user, error)
    return NGHTTP2_ERR_PAUSE if output.size >= WRITE_BYTES else 0


cdef inline nghttp2_data_provider2 provider_for(Stream stream) noexcept:
    cdef nghttp2_data_provider2 provider
    provider.source.ptr = <void*>stream
    provider.read_callback = measure_data
    return provider


# nghttp2 makes several small allocations for each request, and Python's allocator is quicker at those.

cdef void* allocate(size_t size, void* unused) noexcept:
    return PyMem_Malloc(size)


cdef void release(void* memory, void* unused) noexcept:
    PyMem_Free(memory)


cdef void* allocate_zeroed(size_t count, size_t size, void* unused) noexcept:
    return PyMem_Calloc(count, size)


cdef void* reallocate(void* memory, size_t size, void* unused) noexcept:
    return PyMem_Realloc(memory, size)


cdef nghttp2_mem allocator = nghttp2_mem(NULL, allocate, release, allocate_zeroed, reallocate)
cdef nghttp2_session_callbacks* callbacks
check(nghttp2_session_callbacks_new(&callbacks))
nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks, on_begin_headers)
nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header)
nghttp2_session_callbacks_set_on_invalid_header_callback(callbacks, on_invalid_header)
nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data_chunk)
nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame_received)
nghttp2_session_callbacks_set_on_invalid_frame_recv_callback(callbacks, on_invalid_frame)
nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, on_frame_sent)
nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_closed)
nghttp2_session_callbacks_set_send_data_callback(callbacks, write_data)
