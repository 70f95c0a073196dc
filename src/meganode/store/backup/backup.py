"""The file that `etcdctl snapshot save` writes, and restoring from it.

Its frames are a manifest, the records, and an empty frame. Zeros then pad it to a multiple of
512 bytes, and its SHA-256 follows, as etcd's client expects.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

from meganode.errors import MeganodeError
from meganode.etcd.etcd_pb2 import KeyValue, RangeResponse
from meganode.store.backup import seed
from meganode.store.formats_pb2 import Manifest
from meganode.store.journal.frames import CorruptionError, Framer, FrameReader, Magic
from meganode.store.mvcc.quota import COMPACTOR_KEY

_BLOCK_BYTES = 512
_START_OF_2026_US = 1_767_225_600 * 10**6


def encode(manifest: Manifest, records: Iterable[bytes]) -> Iterator[bytes]:
    """One piece, which may be empty, for each slice of records."""
    framer, digest, size = Framer(), hashlib.sha256(), 0

    def pieces() -> Iterator[bytes]:
        yield framer.header(Magic.BACKUP) + framer.frame(manifest.SerializeToString())
        for part in records:
            yield framer.frame(part) if part else b""
        end = framer.frame(b"")
        yield end + bytes(-(size + len(end)) % _BLOCK_BYTES)

    for piece in pieces():
        digest.update(piece)
        size += len(piece)
        yield piece
    yield digest.digest()


class Contents(NamedTuple):
    file: BinaryIO
    revision: int  # the backup's, raised by the bump
    records: Iterator[KeyValue]  # in key order, and checked as they are read
    leases: Iterator[tuple[int, int]]


@contextlib.contextmanager
def reading(backup: Path, revision_bump: int) -> Iterator[Contents]:
    with backup.open("rb") as file:
        if file.read(len(Magic.BACKUP.value)) != Magic.BACKUP.value:
            raise MeganodeError(
                f"{backup} is not a backup of a meganode store. "
                "For one of etcd's, use `meganode migrate in --from-snapshot`"
            )
        file.seek(0)
        try:
            reader = FrameReader(file, str(backup), Magic.BACKUP)
            frames = _until_end(reader)
            manifest = Manifest.FromString(next(frames, b""))
            saved_at: int = manifest.metadata.revision
            revision = saved_at + revision_bump
            records = _with_compactor_key(_records(reader, frames, saved_at), revision)
            yield Contents(file, revision, records, ((lease.id, lease.ttl_s) for lease in manifest.leases))
        except CorruptionError as damage:
            raise MeganodeError(f"{damage.finding}. Use another backup") from damage
        except DecodeError as error:
            raise MeganodeError(f"{backup} is damaged: a frame is malformed. Use another backup") from error


def restore(backup: Path, data_dir: Path, revision_bump: int) -> int:
    """Returns the new store's revision."""
    with reading(backup, revision_bump) as contents:
        seed.write_data_dir(data_dir, contents.revision, contents.records, contents.leases)
    return contents.revision


def default_revision_bump(now_ns: int) -> int:
    """It outruns any store's writes, and restoring the same backup again gives a higher revision."""
    return max(now_ns // 1000 - _START_OF_2026_US, 10**12)


def compactor_record(revision: int) -> KeyValue:
    """For a backup that lacks the key. A running kube-apiserver that has since written it would panic."""
    return KeyValue(key=COMPACTOR_KEY, value=b"0", create_revision=revision, mod_revision=revision, version=1)


def holds_no_data(backup: Path) -> MeganodeError:
    return MeganodeError(
        f"{backup} holds no data; check which store it was saved from, or pass --allow-empty"
    )


def ends_with_its_sha256(file: BinaryIO) -> bool:
    """Our backups and etcd's snapshots both do."""
    digest = hashlib.sha256()
    left = file.seek(0, os.SEEK_END) - digest.digest_size
    file.seek(0)
    while left > 0 and (block := file.read(min(left, 1 << 20))):
        digest.update(block)
        left -= len(block)
    return file.read() == digest.digest()


def _until_end(reader: FrameReader) -> Iterator[bytes]:
    for frame in reader:
        if not frame:
            return
        yield frame
    raise CorruptionError(reader.place, "the file is cut short")


def _records(reader: FrameReader, frames: Iterator[bytes], saved_at: int) -> Iterator[KeyValue]:
    for frame in frames:
        for record in RangeResponse.FromString(frame).kvs:
            if record.mod_revision > saved_at:
                raise CorruptionError(reader.place, f"a key is newer than the backup's revision, {saved_at}")
            yield record


def _with_compactor_key(records: Iterator[KeyValue], revision: int) -> Iterator[KeyValue]:
    added = compactor_record(revision)
    for record in records:
        if record.key >= COMPACTOR_KEY:
            yield from [record] if record.key == COMPACTOR_KEY else [added, record]
            yield from records
            return
        yield record
    yield added
