"""Reads and writes what `etcdctl snapshot save` makes of an etcd: a bbolt database, then its SHA-256.

etcd's API cannot set a key's revision or version, nor move the revision forward. Its snapshots hold both.
"""

import hashlib
import itertools
import mmap
import os
import struct
from collections.abc import Iterable, Iterator
from io import BufferedRandom
from pathlib import Path

from google.protobuf.message import DecodeError

from meganode.errors import MeganodeError
from meganode.etcd import etcd_pb2 as pb
from meganode.store.backup.backup import ends_with_its_sha256
from meganode.store.formats_pb2 import LeaseChange
from meganode.store.journal.frames import Magic
from meganode.store.migrate import bolt
from meganode.store.migrate.replica import Replica

# A restore rewrites the membership, and expects to find its buckets.
_EMPTY_BUCKETS = (b"alarm", b"cluster", b"members", b"members_removed")
_POSITION = struct.Struct(">qcq")  # the revision, and the place within it. A deletion's has a "t" after it


def write_snapshot(
    file: BufferedRandom, revision: int, records: Iterable[pb.KeyValue], leases: Iterable[tuple[int, int]]
) -> None:
    """`records` come in the order of mod_revision. etcd will start at `revision`, compacted there."""
    compacted = _position(revision, 0)
    buckets: dict[bytes, Iterable[bolt.Entry]] = {
        b"key": _key_entries(records),
        b"lease": sorted(itertools.starmap(_lease_entry, leases)),
        b"meta": [(b"finishedCompactRev", compacted), (b"scheduledCompactRev", compacted)],
    }
    bolt.write_database(file, buckets | dict.fromkeys(_EMPTY_BUCKETS, ()))
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256")
    file.seek(0, os.SEEK_END)
    file.write(digest.digest())


def read_snapshot(path: Path, prefix: bytes) -> tuple[Replica, dict[int, int]]:
    """The keys under the prefix as they last were, and every lease's TTL."""
    with path.open("rb") as file:
        if file.read(len(Magic.BACKUP.value)) == Magic.BACKUP.value:
            raise MeganodeError(f"{path} is a backup of a meganode store; use `meganode restore`")
        if not ends_with_its_sha256(file):
            raise MeganodeError(
                f"{path} does not end with its SHA-256, so it is damaged or not from `etcdctl snapshot save`"
            )
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _read_keyspace(bolt.Database(data), prefix)
        except (ValueError, struct.error, DecodeError) as error:
            raise MeganodeError(f"{path} is not a snapshot of an etcd: {error}") from error


def _read_keyspace(database: bolt.Database, prefix: bytes) -> tuple[Replica, dict[int, int]]:
    replica = Replica(prefix)
    replica.revision = 1
    for position, value in database.entries(b"key"):
        replica.revision = _POSITION.unpack_from(position)[0]
        kind = pb.Event.DELETE if len(position) > _POSITION.size else pb.Event.PUT
        replica.apply([pb.Event(type=kind, kv=pb.KeyValue.FromString(value))])
    # A compaction may have removed the last revisions, if they were deletions.
    for name, position in database.entries(b"meta"):
        if name in (b"finishedCompactRev", b"scheduledCompactRev"):
            replica.revision = max(replica.revision, _POSITION.unpack_from(position)[0])
    leases = (LeaseChange.FromString(value) for _, value in database.entries(b"lease"))
    return replica, {lease.id: max(lease.ttl_s, 1) for lease in leases}


def _key_entries(records: Iterable[pb.KeyValue]) -> Iterator[bolt.Entry]:
    for revision, written_together in itertools.groupby(records, lambda record: record.mod_revision):
        for index, record in enumerate(written_together):
            yield _position(revision, index), record.SerializeToString()


def _position(revision: int, index: int) -> bytes:
    return _POSITION.pack(revision, b"_", index)


def _lease_entry(lease: int, ttl_s: int) -> bolt.Entry:
    """etcd stores a lease with the same fields and numbers as ours."""
    return struct.pack(">q", lease), LeaseChange(id=lease, ttl_s=ttl_s).SerializeToString()
