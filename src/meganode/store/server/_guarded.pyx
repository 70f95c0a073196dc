"""The compiled path for the Txns that Kubernetes sends: one write to one key, guarded by its mod_revision.

    if mod_revision(key) == 7: put(key, value)  # or delete(key)
    else: get(key)                              # or nothing

It takes only requests that cannot fail. All others, and so every error, go to the general path.
"""

import struct
from functools import partial

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc

from meganode.rpc._call cimport Call, Handler
from meganode.store.journal._commits cimport Commits
from meganode.store.mvcc._keyspace cimport Keyspace
from meganode.store.mvcc._record cimport Entry, Record, message_of
from meganode.store.mvcc._table cimport WARMED_KEYS_MAX, Table
from meganode.wire.canonical cimport (
    number_size, open_nested, take_nested, take_number, write_nested, write_number, write_raw,
)
from meganode.wire.protowire cimport Buffer, Span, bytes_of, field_size, same, span_of_bytes, starts_with

from meganode.etcd.etcd_pb2 import TxnBatchResult
from meganode.rpc.status import Code, RpcError


cdef enum:
    _TARGET_MOD = 2
    _BATCH_TXNS_MAX = 16384
    _COMPILED_FAILURE_BYTES_MAX = 16 << 20  # past this the general path takes over, with the batch's limit


cdef struct Guarded:
    Span key
    int64_t mod_revision
    bint deletes
    Span value
    int64_t lease
    bint reads_on_failure


cdef bint _decode(Span request, Guarded* txn) noexcept:
    cdef Span compare, operation, body, key
    cdef int64_t target
    take_nested(&request, 1, &compare)
    take_number(&compare, 2, &target)
    take_nested(&compare, 3, &txn.key)
    take_number(&compare, 6, &txn.mod_revision)
    if target != _TARGET_MOD or txn.key.size == 0 or compare.size:
        return False

    take_nested(&request, 2, &operation)
    txn.deletes = not take_nested(&operation, 2, &body)
    if txn.deletes:
        take_nested(&operation, 3, &body)
    take_nested(&body, 1, &key)
    txn.value, txn.lease = Span(body.at, 0), 0
    if not txn.deletes:
        take_nested(&body, 2, &txn.value)
        take_number(&body, 3, &txn.lease)
    if operation.size or body.size or not same(key, txn.key):
        return False

    txn.reads_on_failure = take_nested(&request, 3, &operation)
    if txn.reads_on_failure:
        take_nested(&operation, 1, &body)
        take_nested(&body, 1, &key)
        if operation.size or body.size or not same(key, txn.key):
            return False
    return request.size == 0


def decode(bytes request not None):
    cdef Guarded txn
    # A copy of the exact size, so that a sanitizer sees a read of even one byte too many.
    cdef char* copy = <char*>malloc(len(request))
    if copy == NULL:
        raise MemoryError
    try:
        write_raw(copy, span_of_bytes(request))
        if not _decode(Span(copy, len(request)), &txn):
            return None
        value = None if txn.deletes else bytes_of(txn.value)
        return bytes_of(txn.key), txn.mod_revision, value, txn.lease, txn.reads_on_failure
    finally:
        free(copy)


def is_guarded_under(bytes prefix not None, bytes batch not None):
    cdef Span rest = span_of_bytes(batch), request
    cdef Guarded txn
    while take_nested(&rest, 1, &request):
        if not _decode(request, &txn) or txn.lease or not starts_with(txn.key, span_of_bytes(prefix)):
            return False
    return rest.size == 0


cdef enum Outcome:
    NOT_TAKEN
    WRITTEN
    NOTHING_TO_DELETE
    COMPARE_FAILED


@cython.final
cdef class GuardedTxns:
    cdef readonly int64_t taken
    cdef Keyspace _keyspace
    cdef Commits _commits
    cdef dict _leases
    cdef bytes _identity
    cdef public int64_t quota_bytes
    cdef int64_t _request_bytes_max
    cdef Buffer _reply
    # Of the Txn just run:
    cdef Guarded _txn
    cdef Record* _found

    def __init__(self, keyspace, commits, leases, identity, quota_bytes, request_bytes_max):
        self._keyspace, self._commits, self._leases, self._identity = keyspace, commits, leases, identity
        self.quota_bytes, self._request_bytes_max = quota_bytes, request_bytes_max
        self._reply = Buffer()

    def apply(self, bytes request not None):
        cdef int outcome = self.run(span_of_bytes(request))
        return None if outcome == NOT_TAKEN else bytes_of(self.response(outcome))

    cdef int run(self, Span request) except -1:
        cdef Guarded* txn = &self._txn
        if request.size > self._request_bytes_max or self._commits.is_full() or not _decode(request, txn):
            return NOT_TAKEN
        if self._keyspace.refuses_durable_writes and not self._keyspace.kinds.is_volatile(bytes_of(txn.key)):
            return NOT_TAKEN
        cdef Entry* entry = self._keyspace.table.find(txn.key)
        cdef Record* found = entry.latest if entry != NULL and entry.latest.version else NULL
        cdef int outcome = WRITTEN
        if txn.mod_revision != (0 if found == NULL else found.mod_revision):
            outcome = COMPARE_FAILED
        elif txn.deletes:
            outcome = WRITTEN if self._keyspace.delete_entry(entry) else NOTHING_TO_DELETE
        elif txn.lease and txn.lease not in self._leases:
            return NOT_TAKEN
        elif self._keyspace.live_bytes + request.size > self.quota_bytes and (
            found == NULL or txn.value.size > found.value_size
        ):
            return NOT_TAKEN
        else:
            self._keyspace.put_entry(entry, txn.key, txn.value, txn.lease)
        self._keyspace.end_txn()
        self._found = found
        self.taken += 1
        return outcome

    cdef Span response(self, int outcome) except *:
        """The TxnResponse for the Txn just run. It lasts until the next one."""
        cdef int64_t revision = self._keyspace.revision
        cdef bint failed = outcome == COMPARE_FAILED
        cdef Record* returned = self._found if failed else NULL
        cdef bint deleted = self._txn.deletes and outcome == WRITTEN
        cdef size_t result_size = field_size(number_size(revision)) + 2 * deleted
        if returned != NULL:
            result_size += field_size(returned.message_size) + 2

        self._reply.size = 0
        cdef char* start = self._reply.extend(result_size + len(self._identity) + 64)
        cdef char* out = open_nested(start, 1, len(self._identity) + number_size(revision))
        out = write_number(write_raw(out, span_of_bytes(self._identity)), 3, revision)
        out = write_number(out, 2, not failed)
        if not failed or self._txn.reads_on_failure:
            out = open_nested(out, 3, field_size(result_size))
            out = open_nested(out, 1 if failed else 3 if self._txn.deletes else 2, result_size)
            out = write_number(open_nested(out, 1, number_size(revision)), 3, revision)
            out = write_number(out, 2, deleted)
            if returned != NULL:
                out = write_number(write_nested(out, 2, message_of(returned)), 4, 1)
        return Span(start, out - start)


cdef class _GuardedHandler(Handler):
    cdef GuardedTxns _guarded
    cdef object _general

    def __init__(self, GuardedTxns guarded not None, general):
        Handler.__init__(self, client_streaming=isinstance(self, TxnStreamHandler))
        self._guarded, self._general = guarded, general

    cpdef int on_message(self, Call call, bytes message) except -1:
        return self.on_message_raw(call, message, len(message))


@cython.final
cdef class TxnHandler(_GuardedHandler):
    cdef int on_message_raw(self, Call call, const unsigned char* data, size_t size) except -1:
        cdef Span message = Span(<const char*>data, size)
        cdef int outcome = NOT_TAKEN if self._guarded._commits.is_busy else self._guarded.run(message)
        if outcome == NOT_TAKEN:
            self._general(call, bytes_of(message))
            return 0
        return self._guarded._commits.reply_raw(call, self._guarded.response(outcome))


@cython.final
cdef class TxnStreamHandler(_GuardedHandler):
    cdef object _finish_batch, _finish, _count_requests
    cdef size_t _slice_txns
    # Of the batch under way. The applier lets no other begin before it ends.
    cdef Buffer _revisions
    cdef char* _out
    cdef object _failures
    cdef size_t _count, _done, _failure_bytes

    def __init__(self, GuardedTxns guarded not None, submit, finish_batch, finish, count_requests=None):
        _GuardedHandler.__init__(self, guarded, submit)
        self._finish_batch, self._finish = finish_batch, finish
        self._count_requests = count_requests
        self._slice_txns = _BATCH_TXNS_MAX if count_requests is None else guarded._keyspace.slice_records
        self._revisions = Buffer()

    cdef int on_message_raw(self, Call call, const unsigned char* data, size_t size) except -1:
        cdef Span message = Span(<const char*>data, size)
        if self._guarded._commits.is_busy:
            self._general(call, self._run_in_turn(call, bytes_of(message)), size)
        elif (work := self._run(call, message)) is not None:
            self._general(call, work, size)
        return 0

    def _run_in_turn(self, Call call, bytes batch):
        # Were a batch slower for having waited, a busy store would never empty its queue.
        yield from self._run(call, span_of_bytes(batch)) or ()

    cdef object _run(self, Call call, Span batch):
        """Answers the batch, or else returns the work that is left."""
        self._count, self._done, self._failure_bytes = _count_txns(batch), 0, 0
        if self._count_requests is not None:
            self._count_requests(max(<Py_ssize_t>self._count - 1, 0))
        self._failures = TxnBatchResult()
        self._revisions.size = 0
        self._out = open_nested(self._revisions.extend(field_size(8 * self._count)), 1, 8 * self._count)
        if self._count > self._slice_txns:
            return self._run_in_slices(call, bytes_of(batch))
        self._run_slice(&batch)
        return self._conclude(call, batch)

    def _run_in_slices(self, Call call, bytes batch):
        cdef Span rest = span_of_bytes(batch)
        while self._run_slice(&rest):
            yield 0
        yield from self._conclude(call, rest) or ()

    cdef bint _run_slice(self, Span* batch) except -1:
        """Returns whether the compiled path has more to do."""
        cdef Span request, rest
        cdef size_t index
        cdef uint64_t revision
        cdef int outcome, shift
        for index in range(self._done, min(self._count, self._done + self._slice_txns)):
            if index % WARMED_KEYS_MAX == 0:
                _warm_next(self._guarded._keyspace.table, batch[0])
            rest = batch[0]
            take_nested(&rest, 1, &request)
            if self._failure_bytes > _COMPILED_FAILURE_BYTES_MAX:
                return False
            outcome = self._guarded.run(request)
            if outcome == NOT_TAKEN:
                return False
            batch[0], self._done = rest, index + 1
            revision = self._guarded._keyspace.revision
            if outcome == COMPARE_FAILED:
                revision, encoded = 0, bytes_of(self._guarded.response(outcome))
                self._failure_bytes += self._failures.failures.add(index=index).response.MergeFromString(encoded)
            for shift in range(8):
                self._out[8 * index + shift] = <char>(revision >> (8 * shift))
        return self._done < self._count

    cdef object _conclude(self, Call call, Span rest):
        failures, self._failures = self._failures, None
        if self._done < self._count:
            return self._leave_rest(call, failures, Span(self._out, 8 * self._done), rest)
        reply = self._revisions.take() + failures.SerializeToString()
        self._guarded._commits.then(call, partial((<object>call).send, reply), len(reply))
        return None

    cdef object _leave_rest(self, Call call, result, Span revisions, Span rest):
        cdef Span request
        requests = []
        while take_nested(&rest, 1, &request):
            requests.append(bytes_of(request))
        result.revisions.extend([revision for revision, in struct.iter_unpack("<q", bytes_of(revisions))])
        return self._finish_batch(call, result, requests)

    cpdef int on_half_close(self, Call call) except -1:
        self._finish(call)
        return 0


cdef void _warm_next(Table table, Span batch) noexcept:
    cdef Span keys[WARMED_KEYS_MAX]
    cdef Span request
    cdef Guarded txn
    cdef int count = 0
    for _ in range(WARMED_KEYS_MAX):
        if take_nested(&batch, 1, &request) and _decode(request, &txn):
            keys[count] = txn.key
            count += 1
    table.warm(keys, count)


cdef Py_ssize_t _count_txns(Span batch) except -1:
    cdef Span request
    cdef Py_ssize_t count = 0
    while take_nested(&batch, 1, &request):
        count += 1
    if batch.size:
        raise RpcError(Code.INVALID_ARGUMENT, "meganode: malformed TxnBatch")
    if count > _BATCH_TXNS_MAX:
        raise RpcError(Code.INVALID_ARGUMENT, f"meganode: a TxnBatch holds at most {<int>_BATCH_TXNS_MAX} Txns")
    return count
