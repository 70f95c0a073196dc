"""The journal as files in the data directory. Each segment is named after its first position."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Iterator

from meganode.store.journal.disk import Disk, File, publish
from meganode.store.journal.frames import FIRST_VERSION, CorruptionError, Framer, FrameReader, Magic

_log = logging.getLogger(__name__)
_SEGMENT = re.compile(r"journal-(\d{20})")


def _name(first: int) -> str:
    return f"journal-{first:020}"


def segments(disk: Disk) -> list[int]:
    return [int(match[1]) for name in disk.names() if (match := _SEGMENT.fullmatch(name))]


def create_segment(disk: Disk, first: int, version: int = FIRST_VERSION) -> tuple[File, Framer, int]:
    framer = Framer(first)
    header = framer.header(Magic.JOURNAL, version)
    return publish(disk, _name(first), header), framer, len(header)


class FileJournal:
    is_shared = False
    _file: File
    _framer: Framer

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._sizes: dict[int, int] = {}  # of each segment, by its first position
        self._first = 0  # of the segment being written
        self._version = FIRST_VERSION  # likewise
        self._synced = 0
        self._file_in_use = asyncio.Lock()
        self.position = 0
        self.dropped_tail = False

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    async def replay(self, after: int) -> AsyncIterator[tuple[int, str, bytes]]:
        self.position = after
        firsts = [first for first in segments(self._disk) if first > after]
        if not firsts:
            raise CorruptionError(self._disk.describe(_name(after + 1)), "the file is missing")
        for first in firsts:
            if first != self.position + 1:
                raise CorruptionError(self._disk.describe(_name(self.position + 1)), "the file is missing")
            with self._disk.read(_name(first)) as file:
                reader = FrameReader(file, self._disk.describe(_name(first)), Magic.JOURNAL, first)
                for batch in self._read_segment(reader, is_last=first == firsts[-1]):
                    yield reader.next_number, reader.place, batch
            self._sizes[first] = reader.offset
            self.position = reader.next_number - 1
        self._first, self._version = firsts[-1], reader.version
        self._framer = Framer(reader.next_number, reader.salt)
        self._file = self._disk.open(_name(self._first))
        # What we read may so far have been only in the system's cache.
        self._file.sync()
        self._disk.sync_names()
        self._synced = self.position

    def _read_segment(self, reader: FrameReader, is_last: bool) -> Iterator[bytes]:
        try:
            yield from reader
        except CorruptionError:
            if not is_last or reader.bad_frame_was_synced():
                raise
            _log.warning("dropping the unfinished end of %s", reader.place)
            self.dropped_tail = True

    async def append(self, *parts: bytes, sync: bool, version: int = FIRST_VERSION) -> None:
        if self.dropped_tail:
            await self._disk.off_loop(self._remove_tail)
            self.dropped_tail = False
        if version > self._version:
            # An older release must refuse this batch, and it reads the version from the segment's header.
            self._version = version
            await self._cut()
        size = sum(map(len, parts))
        head = self._framer.head(parts, size, self._synced)
        try:
            await self._file.append(head, *parts, sync=sync)
        except OSError:
            # After a failed sync the cache may show data that the disk lacks. A restart must not build on it.
            with contextlib.suppress(OSError):
                self._file.truncate(self._sizes[self._first])
            raise
        self._sizes[self._first] += len(head) + size
        self.position += 1
        if sync:
            self._synced = self.position

    async def confirm(self) -> None:
        """The lock on the directory keeps every other store out."""

    def _remove_tail(self) -> None:
        self._file.truncate(self._sizes[self._first])
        self._file.sync()

    async def sync(self) -> None:
        async with self._file_in_use:
            position = self.position
            if position > self._synced:
                await self._disk.off_loop(self._file.sync)
                self._synced = max(self._synced, position)
                await self._disk.off_loop(self._file.evict)

    async def cut(self) -> None:
        if self._first <= self.position:
            await self._cut()

    async def _cut(self) -> None:
        async with self._file_in_use:
            await self._disk.off_loop(self._start_segment)
        self._synced = self.position

    def _start_segment(self) -> None:
        if self.dropped_tail:
            self._remove_tail()
        self._file.sync()
        first = self.position + 1
        finished = self._file
        self._file, self._framer, size = create_segment(self._disk, first, self._version)
        finished.close()
        self._first, self._sizes = first, {**self._sizes, first: size}

    async def trim(self, through: int) -> None:
        def remove() -> None:
            for first in segments(self._disk):
                if first <= through:
                    self._disk.remove(_name(first))

        await self._disk.off_loop(remove)
        for first in [first for first in self._sizes if first <= through]:
            del self._sizes[first]

    def close(self) -> None:
        self._file.close()
