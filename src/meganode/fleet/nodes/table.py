"""What the fleet remembers of its nodes: a row for each, in columns."""

import numpy as np
from numpy.typing import NDArray

from meganode.fleet import identifiers, ipam
from meganode.fleet.scan import NodeIndex
from meganode.fleet.states import NodeState
from meganode.fleet.work_queue import Rows


class NodeTable:
    """The nodes that the fleet was asked for come first, then those that it adopts or that a pool grows by.

    A row keeps its name for ever.
    """

    def __init__(self, series: list[tuple[str, int]], subnet: ipam.Subnet = ipam.WHOLE) -> None:
        self.index = NodeIndex(series)
        self._series, self._reserved = dict(series), dict(series)
        self.name = np.concatenate(
            [identifiers.numbered(prefix, np.arange(count)) for prefix, count in series]
        )
        self.requested = self.size = size = len(self.name)
        self.state: NDArray[np.uint8] = np.zeros(size, np.uint8)  # a NodeState
        self.uid: NDArray[np.bytes_] = np.zeros(size, identifiers.UID_DTYPE)
        self.address: NDArray[np.bytes_] = np.zeros(size, identifiers.ADDRESS_DTYPE)
        self.ipv4_range = ipam.for_nodes(subnet)
        self.ipv4: NDArray[np.uint32] = np.zeros(size, np.uint32)  # its second address, in that range
        # Times ending in `_at` are monotonic. `_busy` holds from when a write is queued until it is answered.
        self.status_due_at = np.zeros(size)
        self.status_busy = np.zeros(size, np.bool_)
        self.is_healthy = np.zeros(size, np.bool_)  # kept only when statuses are patched
        self.lease_version = np.zeros(size, np.int64)  # 0 while there is no Lease
        self.lease_uid: NDArray[np.bytes_] = np.zeros(size, identifiers.UID_DTYPE)
        self.lease_created = np.zeros(size, np.int64)
        self.lease_due_at = np.zeros(size)
        self.lease_renewed_at = np.zeros(size)
        self.lease_busy = np.zeros(size, np.bool_)

    def adopt(self, name: str) -> None:
        if name in self.index.adopted:
            return
        self.index.adopted[name] = self._append(np.array([name.encode()]))

    def reserve(self, prefix: str, count: int) -> None:
        """Gives rows to the first `count` names of a series. It doubles, so that a series has few runs."""
        start = self._reserved[prefix]
        if count > start:
            stop = min(max(count, 2 * start - self._series[prefix]), 10**identifiers.NAME_DIGITS)
            self.index.extend(
                prefix, start, stop, self._append(identifiers.numbered(prefix, np.arange(start, stop)))
            )
            self._reserved[prefix] = stop

    def rows_from(self, prefix: str, number: int) -> Rows:
        """The rows whose names are those of a series, from this number on."""
        head = f"{prefix}-".encode()
        rows = np.flatnonzero(np.strings.startswith(self.name, head))
        rows = rows[np.strings.str_len(self.name[rows]) == len(head) + identifiers.NAME_DIGITS]
        characters = self.name[rows].view(np.uint8).reshape(len(rows), self.name.itemsize)
        digits = characters[:, len(head) : len(head) + identifiers.NAME_DIGITS] - np.uint8(ord("0"))
        numbers = digits @ 10 ** np.arange(identifiers.NAME_DIGITS, dtype=np.int32)[::-1]
        found: Rows = rows[(digits < 10).all(axis=1) & (numbers >= number)]
        return found

    def _append(self, names: NDArray[np.bytes_]) -> int:
        """Returns the first of the new rows."""
        first = self.size
        self.size += len(names)
        if self.size > len(self.state):
            more = max(1024, first - self.requested, self.size - len(self.state))
            for attribute, column in vars(self).items():
                if isinstance(column, np.ndarray):
                    setattr(self, attribute, np.concatenate([column, np.zeros(more, column.dtype)]))
        if names.itemsize > self.name.itemsize:
            self.name = self.name.astype(names.dtype)
        self.name[first : self.size] = names
        return first

    def ours(self) -> Rows:
        return np.flatnonzero(self.state)

    def names_of(self, rows: Rows) -> list[str]:
        return [name.decode() for name in self.name.take(rows).tolist()]

    def live(self, rows: Rows) -> NDArray[np.bool_]:
        return is_live(self.state[rows])

    def count(self, state: NodeState) -> int:
        return int(np.count_nonzero(self.state == state.value))

    def share(self, part: int, parts: int) -> Rows:
        """One of `parts` even shares of the rows. A row stays in its share as others are added."""
        requested = np.arange(self.requested * part // parts, self.requested * (part + 1) // parts)
        return np.concatenate([requested, np.arange(self.requested + part, self.size, parts)])


def is_live(states: NDArray[np.uint8]) -> NDArray[np.bool_]:
    # With the members themselves, numpy would first widen the whole column to 64 bits.
    live: NDArray[np.bool_] = (states == NodeState.READY.value) | (states == NodeState.NOT_READY.value)
    return live
