"""How a tenant takes its turns on the store's thread and in the journal. See also rpc/_share.pyx."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVarTuple

from meganode.etcd.errors import EtcdError
from meganode.rpc.server import Share

Arguments = TypeVarTuple("Arguments")

# Long work stops only between slices, so a tenant's are much shorter than those of a store that has none.
SLICE_BYTES = 256 << 10
SLICE_RECORDS = 256
# How much of one tenant's writes may await the journal. Every tenant's write waits for the batch before it.
UNCOMMITTED_BYTES_MAX = 512 << 10
UNCOMMITTED_ALONE_BYTES_MAX = 2 << 20
# A tenant that fills its part of a batch then leaves the journal to the others for as long, up to this.
PAUSE_MAX_S = 0.01
# While so much waits for the applier, the tenant's further requests stay with its connections.
UNAPPLIED_BYTES_MAX = 16 << 20
REQUEST_BYTES = 256  # what a request counts for in those limits, beyond its own bytes


def new_share() -> Share:
    return Share(EtcdError.TOO_MANY_REQUESTS.exception())


class WholeThread:
    """Stands in for a Share in a store with no tenants, where there is nobody to take turns with."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.queued_bytes = 0

    def call_soon(self, task: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        self._loop.call_soon(task, *arguments)

    def call_first(self, task: Callable[[], object]) -> None:
        self._loop.call_soon(task)

    def resume(self) -> None:
        pass

    def deadline(self, turn_s: float) -> float:
        return time.monotonic() + turn_s


Turns = Share | WholeThread
