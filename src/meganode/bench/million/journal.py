"""Every version of a few pods, from the store's journal. The store itself keeps only recent history."""

import shutil
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from meganode.etcd.etcd_pb2 import RangeResponse
from meganode.store.journal.batch import split_batch
from meganode.store.journal.frames import CorruptionError, FrameReader, Magic

_SEGMENTS = "journal-*[0-9]"
_LOOK_S = 0.1


class KeptJournal:
    """Links to the journal's segments, which outlast the snapshots that remove them."""

    def __init__(self, data: Path, links: Path) -> None:
        self._data, self._links = data, links

    @contextmanager
    def keeping(self) -> Iterator[None]:
        def keep() -> None:
            while not done.wait(_LOOK_S):
                self._link()

        self._links.mkdir()
        self._link()
        done, thread = threading.Event(), threading.Thread(target=keep)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._link()

    def values_of(self, keys: Collection[bytes]) -> dict[bytes, list[bytes]]:
        """Each key's values, in the order written."""
        values = defaultdict(list)
        for batch in self._batches() if keys else ():
            for record in RangeResponse.FromString(split_batch(batch)[1]).kvs:
                if record.key in keys:
                    values[record.key].append(record.value)
        return values

    def close(self) -> None:
        shutil.rmtree(self._links, ignore_errors=True)

    def _link(self) -> None:
        for segment in self._data.glob(_SEGMENTS):
            with suppress(FileExistsError, FileNotFoundError):
                (self._links / segment.name).hardlink_to(segment)

    def _batches(self) -> Iterator[bytes]:
        for segment in sorted(self._links.iterdir()):
            first = int(segment.name.rpartition("-")[2])
            # The store may be appending to the last. A pod whose history is cut short is not counted.
            with segment.open("rb") as file, suppress(CorruptionError):
                yield from FrameReader(file, str(segment), Magic.JOURNAL, first)
