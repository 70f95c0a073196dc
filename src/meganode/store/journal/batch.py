"""The layout of a batch: its header's size, the header, the root's records, and each tenant's."""

import struct
from collections.abc import Iterator

from meganode.store.formats_pb2 import BatchHeader, TenantChange

ROOT_ID = 0
HEADER_SIZE = struct.Struct("<I")


def split_batch(batch: bytes) -> tuple[BatchHeader, bytes]:
    """The header, and the root's records."""
    records_start = HEADER_SIZE.size + HEADER_SIZE.unpack_from(batch)[0]
    header = BatchHeader.FromString(batch[HEADER_SIZE.size : records_start])
    return header, batch[records_start : len(batch) - _tenants_bytes(header)]


def tenants_parts(batch: bytes, header: BatchHeader) -> Iterator[tuple[TenantChange, bytes, bytes]]:
    """Each tenant's change, the keys that were loaded into it, and the records of its writes."""
    end = len(batch) - _tenants_bytes(header)
    for change in header.tenants:
        start, middle = end, end + change.loaded_bytes
        end = middle + change.record_bytes
        yield change, batch[start:middle], batch[middle:end]


def _tenants_bytes(header: BatchHeader) -> int:
    return sum(change.loaded_bytes + change.record_bytes for change in header.tenants)
