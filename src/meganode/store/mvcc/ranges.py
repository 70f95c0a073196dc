"""What a Range returns. The work comes in slices, so that a caller can do other things between them."""

import itertools
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter

from meganode.etcd.etcd_pb2 import RangeRequest, RangeResponse
from meganode.store.mvcc import _reading, slices
from meganode.store.mvcc._keyspace import Keyspace
from meganode.store.mvcc.bounds import Bounds, bounds_of
from meganode.store.mvcc.slices import Sliced

REMAINDERS_MAX = 1024

_REVISION_MAX = (1 << 63) - 1
_SORT_KEYS = {
    RangeRequest.KEY: attrgetter("key"),
    RangeRequest.VERSION: attrgetter("version"),
    RangeRequest.CREATE: attrgetter("create_revision"),
    RangeRequest.MOD: attrgetter("mod_revision"),
    RangeRequest.VALUE: attrgetter("value"),
}


def count(keyspace: Keyspace, bounds: Bounds, revision: int) -> Sliced[int]:
    total, start = _reading.count(keyspace, *bounds, revision)
    while start is not None:
        yield 0
        counted, start = _reading.count(keyspace, start, bounds[1], revision)
        total += counted
    return total


def records(
    keyspace: Keyspace,
    bounds: Bounds,
    revision: int,
    keys_only: bool = False,
    field: int = RangeResponse.KVS_FIELD_NUMBER,
) -> Iterator[bytes]:
    start: bytes | None = bounds[0]
    while start is not None:
        part, _, start = _reading.scan(keyspace, start, bounds[1], revision, keys_only=keys_only, field=field)
        yield part


class Ranges:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        # How many keys lie after a page, so that a paged list counts its range only once.
        self._remainders: dict[tuple[bytes, bytes | None, int], int] = {}

    def read(self, request: RangeRequest, revision: int) -> Sliced[list[bytes]]:
        """The parts of a RangeResponse with no header."""
        bounds = bounds_of(request.key, request.range_end)
        if request.count_only:
            total = yield from count(self._keyspace, bounds, revision)
            return [RangeResponse(count=total).SerializeToString()]
        between = _revision_filter(request)
        limit = request.limit if request.limit > 0 else -1
        in_key_order = request.sort_target == RangeRequest.KEY and request.sort_order != RangeRequest.DESCEND
        if not in_key_order:
            return (yield from self._read_sorted(request, bounds, revision))

        parts, taken, rest = yield from self._gather(bounds, revision, limit, request.keys_only, between)
        if between is None:
            remainder = yield from self._remainder(bounds, revision, taken, rest)
            total, more = taken + remainder, remainder > 0
        else:
            total, more = (yield from count(self._keyspace, bounds, revision)), False
            if rest is not None:
                _, further, _ = yield from self._gather((rest, bounds[1]), revision, 1, True, between)
                more = further > 0
        return [*parts, RangeResponse(more=more, count=total).SerializeToString()]

    def stream(
        self, request: RangeRequest, revision: int, send: Callable[[bytes], object]
    ) -> Sliced[list[bytes]]:
        """Like `read`, for unfiltered keys in order. Each chunk of them but the last goes to `send`.

        kube-apiserver fails on an empty chunk, and stops reading once it has `limit` keys. So a chunk is held
        back until another key is known to follow, and the last one leaves with `more` and `count`.
        """
        start, end = bounds = bounds_of(request.key, request.range_end)
        limit = request.limit if request.limit > 0 else sys.maxsize
        held, taken = b"", 0
        while True:
            part, found, rest = _reading.scan(
                self._keyspace, start, end, revision, limit - taken, request.keys_only
            )
            if found:
                if held:
                    send(held)
                held, taken = part, taken + found
            if rest is None or taken == limit:
                break
            start = rest
            yield 0
        remainder = yield from self._remainder(bounds, revision, taken, rest)
        return [held, RangeResponse(more=remainder > 0, count=taken + remainder).SerializeToString()]

    def _read_sorted(self, request: RangeRequest, bounds: Bounds, revision: int) -> Sliced[list[bytes]]:
        between = _revision_filter(request)
        limit = request.limit if request.limit > 0 else None
        # Given a target but no order, etcd sorts only the first keys.
        first_only = limit and request.sort_order == RangeRequest.NONE and between is None
        wanted = min(request.limit + 1, _REVISION_MAX) if first_only else -1
        parts, taken, _ = yield from self._gather(bounds, revision, wanted, False, between)
        total = yield from count(self._keyspace, bounds, revision)
        key, descending = _SORT_KEYS[request.sort_target], request.sort_order == RangeRequest.DESCEND
        parts.reverse()  # so that each can be freed as it is decoded
        decoded = (RangeResponse.FromString(parts.pop()).kvs for _ in range(len(parts)))
        ordered = yield from slices.sort(decoded, key, descending)
        pages: list[bytes] = []
        page, page_bytes = RangeResponse(), 0
        for key_value in itertools.islice(ordered, limit):
            if page_bytes >= self._keyspace.slice_bytes or len(page.kvs) >= self._keyspace.slice_records:
                pages.append(page.SerializeToString())
                page, page_bytes = RangeResponse(), 0
                yield 0
            if request.keys_only:
                key_value.value = b""
            page.kvs.append(key_value)
            page_bytes += len(key_value.value)
        page.more, page.count = bool(limit and taken > limit), total
        return [*pages, page.SerializeToString()]

    def _gather(
        self,
        bounds: Bounds,
        revision: int,
        limit: int,
        keys_only: bool,
        between: tuple[int, int, int, int] | None,
    ) -> Sliced[tuple[list[bytes], int, bytes | None]]:
        start, end = bounds
        parts: list[bytes] = []
        taken = 0
        while True:
            wanted = limit - taken if limit >= 0 else -1
            part, found, rest = _reading.scan(
                self._keyspace, start, end, revision, wanted, keys_only, None, between
            )
            parts.append(part)
            taken += found
            if rest is None or taken == limit:
                return parts, taken, rest
            start = rest
            yield len(part)

    def _remainder(self, bounds: Bounds, revision: int, taken: int, rest: bytes | None) -> Sliced[int]:
        if rest is None:
            return 0
        start, end = bounds
        _, _, first = _reading.scan(self._keyspace, start, end, revision, 0)
        before = self._remainders.pop((first or start, end, revision), None)
        remainder = (
            (yield from count(self._keyspace, (rest, end), revision)) if before is None else before - taken
        )
        if revision <= self._keyspace.committed:
            if len(self._remainders) >= REMAINDERS_MAX:
                del self._remainders[next(iter(self._remainders))]
            self._remainders[rest, end, revision] = remainder
        return remainder


def _revision_filter(request: RangeRequest) -> tuple[int, int, int, int] | None:
    mod_min, mod_max = request.min_mod_revision, request.max_mod_revision
    create_min, create_max = request.min_create_revision, request.max_create_revision
    if mod_min or mod_max or create_min or create_max:
        return mod_min, mod_max or _REVISION_MAX, create_min, create_max or _REVISION_MAX
    return None
