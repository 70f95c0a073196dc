"""What a directory remembers of its cluster, for the next run to size itself by."""

from pathlib import Path
from typing import Any

import msgspec

from meganode.sandbox.files import write_private

_FILE = "cluster.json"


class Record(msgspec.Struct, frozen=True):
    # What --nodes was. The store may hold more, from earlier runs or from the user.
    nodes: int = 100
    nodes_stored: int = 0
    pods_stored: int = 0
    kubelets: int = 0
    # More than `kubelets` until the Nodes that an earlier run had beyond them are deleted.
    kubelets_stored: int = 0
    kubelet_images: tuple[str, ...] = ()
    # The content of --pools, whose counts `nodes` then sums.
    pools: dict[str, Any] | None = None
    # How many cells a parent has, and the name of a cluster that is one.
    cells: int = 0
    cell: str | None = None


def read_record(directory: Path | None) -> Record:
    try:
        return msgspec.json.decode((directory / _FILE).read_bytes(), type=Record) if directory else Record()
    except (OSError, msgspec.DecodeError):
        return Record()


def has_record(directory: Path | None) -> bool:
    return directory is not None and (directory / _FILE).exists()


class Recorder:
    """Keeps the record near the truth while the cluster runs, since kill -9 leaves no time at the end."""

    def __init__(self, directory: Path, record: Record) -> None:
        self._path = directory / _FILE
        self._write(record)

    def note(self, nodes: int, pods: int, *, complete: bool) -> None:
        """Counts that are not `complete` may be of a list in progress, so they only raise the record."""
        last = self._record
        if not complete:
            nodes, pods = max(nodes, last.nodes_stored), max(pods, last.pods_stored)
        if _differs(nodes, last.nodes_stored) or _differs(pods, last.pods_stored):
            self._write(msgspec.structs.replace(last, nodes_stored=nodes, pods_stored=pods))

    def note_surplus_kubelets_deleted(self) -> None:
        self._write(msgspec.structs.replace(self._record, kubelets_stored=self._record.kubelets))

    def _write(self, record: Record) -> None:
        write_private(self._path, msgspec.json.encode(record))
        self._record = record


def _differs(count: int, recorded: int) -> bool:
    """By enough to matter to an estimate, and so to be worth a synced write."""
    return abs(count - recorded) > recorded // 50
