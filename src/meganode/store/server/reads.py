"""Serves Range and RangeStream at a committed revision, letting other requests in between their slices.

A Range gathers its whole reply. A RangeStream sends a chunk for each slice, and gives up its turns while its
client is behind.
"""

import time
from collections import deque
from dataclasses import dataclass

from meganode.etcd.errors import EtcdError
from meganode.etcd.etcd_pb2 import RangeKeysRequest, RangeRequest, RangeResponse, RangeStreamResponse
from meganode.rpc.server import Call, Handler
from meganode.rpc.status import RpcError
from meganode.store.mvcc import _reading, ranges, replies, validation
from meganode.store.mvcc._kinds import newest_discarded
from meganode.store.mvcc.bounds import Bounds, bounds_of, prefix_end
from meganode.store.mvcc.retention import Hold, readable_from
from meganode.store.mvcc.slices import Sliced
from meganode.store.tenant import Tenant

GATHERED_BYTES_MAX = 4 << 30
LONG_READS_MAX = 4096
TURN_S = 0.005
STREAM_QUEUED_BYTES_MAX = 1 << 20
# What a RangeStream counts as having gathered: its queue, the chunk that filled it, and the one held back.
STREAM_BYTES = 2 << 20
RANGE_KEYS_MAX = 4096
RANGE_KEYS_PREFIX_BYTES_MAX = 1024


@dataclass
class _Read:
    call: Call
    bounds: Bounds
    revision: int
    work: Sliced[list[bytes]]
    gathered_bytes: int = 0


class Reads:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._keyspace = tenant.keyspace
        self._ranges = ranges.Ranges(tenant.keyspace)
        self._waiting: deque[_Read] = deque()
        self._paused: dict[Call, _Read] = {}  # streams whose clients are behind
        self._gathered_bytes = 0

    def range(self, call: Call, request: RangeRequest) -> None:
        validation.check_range(request)
        bounds = bounds_of(request.key, request.range_end)
        revision = self.revision_to_read(request.revision, bounds)
        head = self._tenant.encoded_header(self._keyspace.committed)

        def work() -> Sliced[list[bytes]]:
            parts = yield from self._ranges.read(request, revision)
            if request.range_end and _is_one_of_pages(request, parts):
                self.pin(bounds, revision)
            return [head, *parts]

        self.serve(call, bounds, revision, work())

    def range_stream(self, call: Call, request: RangeRequest) -> None:
        validation.check_range_stream(request)
        bounds = bounds_of(request.key, request.range_end)
        revision = self.revision_to_read(request.revision, bounds)
        head = self._tenant.encoded_header(self._keyspace.committed)

        def send(records: bytes) -> None:
            if revision < self._keyspace.compacted:
                raise EtcdError.COMPACTED.exception()
            call.send_parts(_as_chunk([records]))

        def work() -> Sliced[list[bytes]]:
            # A target with no order still sorts, and then no key can leave before all have been read.
            if request.count_only or request.sort_target != RangeRequest.KEY:
                parts = yield from self._ranges.read(request, revision)
            else:
                parts = yield from self._ranges.stream(request, revision, send)
            if request.range_end and _is_one_of_pages(request, parts):
                self.pin(bounds, revision)
            return _as_chunk([head, *parts])

        self.serve(call, bounds, revision, work(), STREAM_BYTES)

    def resume(self, call: Call) -> None:
        """The client of a paused stream has caught up."""
        if call not in self._paused:  # It began in one of this member's earlier terms as the leader.
            raise EtcdError.LEADER_CHANGED.exception()
        self._wait_for_turn(self._paused.pop(call))

    def forget(self, call: Call) -> None:
        """The call has ended. One that waits for its turn is dropped when that comes."""
        if read := self._paused.pop(call, None):
            self._end(read)

    def range_keys(self, call: Call, request: RangeKeysRequest) -> None:
        """Does one slice, so it holds nothing. The client asks again for the rest."""
        if len(request.keys) > RANGE_KEYS_MAX:
            raise EtcdError.TOO_MANY_OPERATIONS.exception()
        if len(request.prefix) > RANGE_KEYS_PREFIX_BYTES_MAX:
            raise EtcdError.REQUEST_TOO_LARGE.exception()
        revision = self.revision_to_read(request.revision, (request.prefix, prefix_end(request.prefix)))
        records, done = _reading.look_up(self._keyspace, request.prefix, request.keys[:], revision)
        tail = RangeResponse(count=done, more=done < len(request.keys)).SerializeToString()
        call.reply_parts([self._tenant.encoded_header(self._keyspace.committed), records, tail])

    def revision_to_read(self, asked: int, bounds: Bounds) -> int:
        keyspace = self._keyspace
        if asked <= 0:
            return keyspace.committed
        if asked > keyspace.committed:
            raise EtcdError.FUTURE_REVISION.exception()
        if asked < readable_from(keyspace, keyspace.kinds.within(*bounds)):
            raise EtcdError.COMPACTED.exception()
        return asked

    def serve(
        self, call: Call, bounds: Bounds, revision: int, work: Sliced[list[bytes]], buffer_bytes: int = 0
    ) -> None:
        read = _Read(call, bounds, revision, work)
        if self._advance(read):
            return
        if len(self._waiting) + len(self._paused) >= LONG_READS_MAX:
            self._count_bytes(read, -read.gathered_bytes)
            raise EtcdError.TOO_MANY_REQUESTS.exception()
        self._count_bytes(read, buffer_bytes)
        self.hold(call, bounds, revision)
        self._wait_for_turn(read)

    def pin(self, bounds: Bounds, revision: int) -> None:
        """Keeps the revision readable for a while, for a list's next page or the watch that follows it."""
        # The pages of one list differ only in where they start.
        self._tenant.retention.pin(
            (bounds[1], revision), Hold(self._keyspace.kinds.within(*bounds), revision)
        )

    def hold(self, call: Call, bounds: Bounds, revision: int) -> None:
        """Keeps the revision readable until the call ends, through any compaction."""
        self._tenant.retention.readers[call] = Hold(self._keyspace.kinds.within(*bounds), revision)

    def release(self, call: Call) -> None:
        self._tenant.retention.readers.pop(call, None)

    def check_hold(self, call: Call) -> None:
        """Raises if the revision was trimmed anyway, as it is once history is several times its budget."""
        kinds, revision = self._tenant.retention.readers[call]
        if newest_discarded(kinds) > revision:
            raise EtcdError.COMPACTED.exception()

    def _wait_for_turn(self, read: _Read) -> None:
        if not self._waiting:
            self._tenant.turns.call_soon(self._take_turn)
        self._waiting.append(read)

    def _end(self, read: _Read) -> None:
        self._count_bytes(read, -read.gathered_bytes)
        self.release(read.call)

    def _count_bytes(self, read: _Read, size: int) -> None:
        read.gathered_bytes += size
        self._gathered_bytes += size
        self._tenant.turns.queued_bytes += size

    def _take_turn(self) -> None:
        # The real clock, since this bounds how long the loop is kept busy.
        deadline = self._tenant.turns.deadline(TURN_S)
        while self._waiting:
            read = self._waiting.popleft()
            if self._continue(read):
                self._end(read)
            elif read.call.queued_bytes() > STREAM_QUEUED_BYTES_MAX:
                self._paused[read.call] = read
                read.call.want_writable()
            else:
                self._waiting.append(read)
            if time.monotonic() >= deadline:
                break
        if self._waiting:
            self._tenant.turns.call_soon(self._take_turn)

    def _continue(self, read: _Read) -> bool:
        """Returns whether the read is over."""
        try:
            if not read.call.closed:
                self.check_hold(read.call)
                if not self._advance(read):
                    return False
                self.pin(read.bounds, read.revision)  # for the watch that may follow
        except RpcError as error:
            read.call.fail(error.code, error.message)
        return True

    def _advance(self, read: _Read) -> bool:
        """Does one slice. Returns whether the call has had its answer."""
        replies.check_size(read.gathered_bytes)
        if read.gathered_bytes and self._gathered_bytes > GATHERED_BYTES_MAX:
            raise EtcdError.TOO_MANY_REQUESTS.exception()
        share = self._tenant.share
        if read.gathered_bytes and share and share.queued_bytes > share.queued_bytes_max:
            share.refused["queued_bytes"] += 1
            raise EtcdError.TOO_MANY_REQUESTS.exception()
        try:
            gathered_bytes = next(read.work)
        except StopIteration as finished:
            read.call.reply_parts(finished.value)
            return True
        self._count_bytes(read, gathered_bytes)
        return False


class RangeStreamHandler(Handler):
    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self._reads = reads

    def on_message(self, call: Call, message: bytes) -> int:
        self._reads.range_stream(call, validation.parse(RangeRequest, message))
        return 0

    def on_writable(self, call: Call) -> int:
        self._reads.resume(call)
        return 0

    def on_close(self, call: Call) -> int:
        self._reads.forget(call)
        return 0


def _as_chunk(parts: list[bytes]) -> list[bytes]:
    return replies.nested(RangeStreamResponse.RANGE_RESPONSE_FIELD_NUMBER, parts)


def _is_one_of_pages(request: RangeRequest, parts: list[bytes]) -> bool:
    return request.limit > 0 and (request.revision != 0 or RangeResponse.FromString(parts[-1]).more)
