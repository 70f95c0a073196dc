"""Turns a response's callbacks into something that one task can await, with backpressure."""

import asyncio
from collections import deque

from meganode.rpc._client import Exchange
from meganode.rpc.status import Code, RpcError

# Past this the server is granted no more room, so at most one further window arrives.
_UNREAD_BYTES_MAX = 4 << 20


class Inbox:
    exchange: Exchange

    def __init__(self) -> None:
        self._pieces: deque[bytes] = deque()
        self._unread_bytes = 0
        self._changed = asyncio.Event()
        self._error: RpcError | None = None
        self._ended = False

    def add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._unread_bytes += len(piece)
        if self._unread_bytes > _UNREAD_BYTES_MAX:
            self.exchange.pause()
        if len(self._pieces) == 1:  # Otherwise nobody is waiting.
            self._changed.set()

    def end(self, error: RpcError | None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self._changed.set()

    def cancel(self) -> None:
        self.exchange.cancel()
        self.end(RpcError(Code.CANCELLED, "cancelled"))

    async def take(self) -> bytes | None:
        """The next piece, or None after the last. An error comes after everything that preceded it."""
        while not self._pieces:
            if self._error is not None:
                raise self._error
            if self._ended:
                return None
            self._changed.clear()
            await self._changed.wait()
        piece = self._pieces.popleft()
        self._release(len(piece))
        return piece

    async def take_joined(self) -> bytes | None:
        """As `take`, with every further piece that has already arrived."""
        if (first := await self.take()) is None:
            return None
        joined = b"".join([first, *self._pieces])
        self._pieces.clear()
        self._release(self._unread_bytes)
        return joined

    def _release(self, size: int) -> None:
        self._unread_bytes -= size
        if self._unread_bytes <= _UNREAD_BYTES_MAX:
            self.exchange.resume()
