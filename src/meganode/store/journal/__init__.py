"""Durability: an ordered log of batches, in files or in an engine that several stores share."""

from collections.abc import AsyncIterator
from typing import Protocol


class Journal(Protocol):
    """Positions rise from 1. After an OSError from writing, the state built on it must be thrown away."""

    @property
    def is_shared(self) -> bool:
        """Whether another store may take over, so that no answer is safe without an append or `confirm`."""

    @property
    def position(self) -> int:
        """The position of the last batch."""

    @property
    def size(self) -> int:
        """The bytes written since the latest snapshot."""

    def replay(self, after: int) -> AsyncIterator[tuple[int, str, bytes]]:
        """The position, place and bytes of each batch after a position. Read it all before any append."""

    async def append(self, *parts: bytes, sync: bool, version: int) -> None:
        """Commits the parts as one batch, if this store still leads and nothing else has been appended."""

    async def confirm(self) -> None:
        """Returns only if this store still led at some moment after the call."""

    async def sync(self) -> None:
        """Makes all finished appends durable. It may run beside further appends."""

    async def cut(self) -> None:
        """Makes all appends durable, and the present position one that a snapshot may be taken at."""

    def close(self) -> None: ...
