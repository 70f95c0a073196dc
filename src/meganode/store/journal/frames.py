"""The one layout that journal segments, snapshots and backups share: a header, then checksummed frames.

    header: magic 8 | format version 4 | salt 8 | CRC 4
    frame:  salt 8 | number 8 | synced 8 | payload size 8 | payload CRC 4 | CRC 4 | payload

Integers are little-endian, and each CRC (CRC-32C) covers the fields before it. The salt is random for
each file, so that a stored value cannot pass for a frame when we search past damage.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import reduce
from typing import BinaryIO

from google_crc32c import extend as extend_crc32c
from google_crc32c import value as crc32c

from meganode.errors import MeganodeError

FORMAT_VERSION = 2
# Version 2 adds tenants. All else is still written as version 1, so that standbys can be upgraded one by one.
FIRST_VERSION = 1

_HEADER = struct.Struct("<8sI8s")
_FRAME = struct.Struct("<8sQQQI")
_CRC = struct.Struct("<I")
_FRAME_BYTES = _FRAME.size + _CRC.size
_SEARCH_BYTES = 1 << 20


class Magic(Enum):
    JOURNAL = b"MEGAJRNL"
    MANIFEST = b"MEGAMNFT"
    RECORDS = b"MEGARECS"
    BACKUP = b"MEGABKUP"


class CorruptionError(MeganodeError):
    def __init__(self, place: str, problem: str) -> None:
        self.finding = f"{place} is damaged: {problem}"
        super().__init__(f"{self.finding}. Restore a backup with `meganode restore`")


def version_for(*, has_tenants: bool) -> int:
    return FORMAT_VERSION if has_tenants else FIRST_VERSION


def check_version(place: str, version: int) -> None:
    if not FIRST_VERSION <= version <= FORMAT_VERSION:
        raise MeganodeError(f"{place} has format version {version}, which needs a newer meganode")


def _with_crc(fields: bytes) -> bytes:
    return fields + _CRC.pack(crc32c(fields))


def _has_valid_crc(data: bytes, size: int) -> bool:
    return len(data) == size + _CRC.size and _with_crc(data[:size]) == data


class Framer:
    """Makes the bytes of one file."""

    def __init__(self, first: int = 0, salt: bytes | None = None) -> None:
        self.next_number = first
        self._salt = salt or os.urandom(8)

    def header(self, magic: Magic, version: int = FIRST_VERSION) -> bytes:
        return _with_crc(_HEADER.pack(magic.value, version, self._salt))

    def frame(self, payload: bytes) -> bytes:
        return self.head((payload,), len(payload), 0) + payload

    def head(self, parts: Iterable[bytes], size: int, synced: int) -> bytes:
        """What goes before a payload whose parts come to `size` bytes.

        `synced` is the last frame that is known to be on the disk as this one is written.
        """
        fields = _FRAME.pack(self._salt, self.next_number, synced, size, reduce(extend_crc32c, parts, 0))
        self.next_number += 1
        return _with_crc(fields)


class FrameReader:
    def __init__(self, file: BinaryIO, name: str, magic: Magic, first: int = 0) -> None:
        self._file = file
        self._name = name
        self.next_number = first
        self.offset = 0
        header = file.read(_HEADER.size + _CRC.size)
        if not _has_valid_crc(header, _HEADER.size) or not header.startswith(magic.value):
            raise CorruptionError(self.place, "its header is wrong")
        _, self.version, self.salt = _HEADER.unpack_from(header)
        check_version(name, self.version)
        self.offset = len(header)

    @property
    def place(self) -> str:
        return f"{self._name} at offset {self.offset}"

    def __iter__(self) -> Iterator[bytes]:
        """The payloads, up to the end of the file. While one is out, `place` is where its frame starts."""
        while head := self._file.read(_FRAME_BYTES):
            if not _has_valid_crc(head, _FRAME.size):
                raise CorruptionError(self.place, "a frame's header is cut short or fails its checksum")
            salt, number, _, size, payload_crc = _FRAME.unpack_from(head)
            if salt != self.salt or number != self.next_number:
                raise CorruptionError(self.place, "a frame is out of place")
            payload = self._file.read(size)
            if len(payload) != size or crc32c(payload) != payload_crc:
                raise CorruptionError(self.place, "a frame is cut short or fails its checksum")
            yield payload
            self.offset += _FRAME_BYTES + size
            self.next_number += 1

    def bad_frame_was_synced(self) -> bool:
        """Whether a later frame attests that the one we stopped at had reached the disk."""
        start = self.offset
        while True:
            self._file.seek(start)
            window = self._file.read(_SEARCH_BYTES + _FRAME_BYTES)
            found = -1
            while (found := window.find(self.salt, found + 1)) >= 0:
                head = window[found : found + _FRAME_BYTES]
                if _has_valid_crc(head, _FRAME.size) and _FRAME.unpack_from(head)[2] >= self.next_number:
                    return True
            if len(window) <= _SEARCH_BYTES:
                return False
            start += _SEARCH_BYTES
