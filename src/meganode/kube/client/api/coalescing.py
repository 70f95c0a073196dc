"""Reads the sockets only now and then while replies are expected.

Waking for one reply costs several times the work on it, so a network card delays its interrupts too.
"""

import asyncio
import time
from collections.abc import Collection
from typing import Protocol

from meganode.rpc.read_pause import reading_paused
from meganode.runtime.clock import Clock

PAUSE_MAX_S = 0.05
_PAUSE_STEP_S = 0.001
# Turns of the loop in which to read, to act on what came, and to write.
_AWAKE_ROUNDS = 4


class Writer(Protocol):
    @property
    def is_idle(self) -> bool: ...

    def take_share_answered(self) -> float:
        """The answers since the last call, as a share of the requests that it may have in flight."""


def next_pause_s(pause_s: float, share_answered: float, work_s: float) -> float:
    """It shrinks before the server runs out of requests, and is none for a process that is busy anyway."""
    pause_s = pause_s / 2 if share_answered > 0.5 else pause_s + _PAUSE_STEP_S
    return max(0, min(pause_s, PAUSE_MAX_S - 2 * work_s))


async def read_in_turns(writers: Collection[Writer], clock: Clock) -> None:
    """Returns once all are idle."""
    pause_s = PAUSE_MAX_S
    while True:
        started = time.thread_time()
        for _ in range(_AWAKE_ROUNDS):
            await asyncio.sleep(0)
        share = max((each.take_share_answered() for each in writers), default=0)
        if all(each.is_idle for each in writers):
            return
        pause_s = next_pause_s(pause_s, share, time.thread_time() - started)
        if pause_s >= _PAUSE_STEP_S:
            with reading_paused():
                await clock.sleep(pause_s)
