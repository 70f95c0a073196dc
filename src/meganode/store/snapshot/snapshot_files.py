"""A snapshot on disk: a file of records for each kind, and a manifest that names them."""

import itertools
from collections.abc import AsyncIterator, Iterator
from typing import BinaryIO

from meganode.store.formats_pb2 import KindFile, Manifest
from meganode.store.journal.disk import Files
from meganode.store.journal.frames import CorruptionError, Framer, FrameReader, Magic, version_for

FRAMES_PER_STEP = 8

# Dirty pages are synced in small doses, so that the journal's own sync never queues behind many.
_UNSYNCED_BYTES_MAX = 8 << 20
_TENANT_UNSYNCED_BYTES_MAX = 1 << 20


class RecordsWriter:
    def __init__(self, files: Files, name: str, is_tenants: bool = False) -> None:
        self._file = files.open(name)
        self._unsynced_bytes_max = _TENANT_UNSYNCED_BYTES_MAX if is_tenants else _UNSYNCED_BYTES_MAX
        self._framer = Framer()
        self._unsynced_bytes = 0
        self.size = 0

    def write(self, parts: list[bytes]) -> None:
        if self.size == 0:
            self._append(self._framer.header(Magic.RECORDS))
        for part in parts:
            self._append(self._framer.frame(part))
        if self._unsynced_bytes >= self._unsynced_bytes_max:
            self.sync()

    def sync(self) -> None:
        self._file.sync()
        self._unsynced_bytes = 0

    def close(self) -> None:
        self._file.close()

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self._unsynced_bytes += len(data)


def own_files(manifest: Manifest) -> list[KindFile]:
    """Those of one keyspace."""
    return [entry for entry in (*manifest.kinds, manifest.small_kinds) if entry.name]


def all_files(manifest: Manifest) -> list[KindFile]:
    return [entry for each in (manifest, *manifest.tenants) for entry in own_files(each)]


def read_records(files: Files, entry: KindFile) -> Iterator[tuple[str, bytes]]:
    """Each frame of a kind's file, with where it lies."""
    with _open(files, entry.name) as file:
        reader = FrameReader(file, files.describe(entry.name), Magic.RECORDS)
        for records in reader:
            yield reader.place, records
        if reader.offset != entry.size:
            raise CorruptionError(reader.place, f"the file should be {entry.size} bytes long")


async def stream_records(files: Files, entry: KindFile) -> AsyncIterator[tuple[str, bytes]]:
    """`read_records`, without blocking the loop."""
    frames = read_records(files, entry)
    while entry.name and (
        some := await files.off_loop(lambda: list(itertools.islice(frames, FRAMES_PER_STEP)))
    ):
        for frame in some:
            yield frame


async def verify_records(files: Files, entry: KindFile) -> None:
    """Raises CorruptionError if a frame or the file's length is wrong."""
    async for _ in stream_records(files, entry):
        pass


def encode_manifest(manifest: Manifest) -> bytes:
    framer = Framer()
    header = framer.header(Magic.MANIFEST, version_for(has_tenants=bool(manifest.tenants)))
    return header + framer.frame(manifest.SerializeToString())


def read_manifest(files: Files, name: str) -> Manifest:
    with _open(files, name) as file:
        reader = FrameReader(file, files.describe(name), Magic.MANIFEST)
        frames = list(reader)
    if len(frames) != 1:
        raise CorruptionError(reader.place, "it should hold one frame")
    return Manifest.FromString(frames[0])


def _open(files: Files, name: str) -> BinaryIO:
    try:
        return files.read(name)
    except FileNotFoundError:
        raise CorruptionError(files.describe(name), "the file is missing") from None
