from collections import Counter
from collections.abc import Callable
from typing import TypeVarTuple

from meganode.rpc._call import Call
from meganode.rpc.status import RpcError

_Arguments = TypeVarTuple("_Arguments")

class Share:
    queued_bytes_max: int
    queued_bytes: int
    """Its connections count what is unhandled and unread here, and its owner may add to that."""
    has_room: Callable[[], bool] | None
    """Asked after every 32 KiB of requests. After a no, the requests wait for `resume`."""
    def __init__(self, refusal: RpcError) -> None:
        """`refusal` is the answer to a call that would pass `queued_bytes_max`."""
    @property
    def is_contended(self) -> bool:
        """Whether more than one share of this thread has lately had work."""
    @property
    def busy_s(self) -> float: ...
    @property
    def delayed_s(self) -> float:
        """For how long it has had work that waited, because it had used its time or met a limit."""
    @property
    def refused(self) -> Counter[str]:
        """By the name of the limit."""
    def call_soon(self, task: Callable[[*_Arguments], object], *arguments: *_Arguments) -> None: ...
    def call_first(self, task: Callable[[], object]) -> None: ...
    def deadline(self, turn_s: float) -> float:
        """When the work under way should stop, on the clock of `time.monotonic`."""
    def limit_rate(self, requests_per_s: float) -> None:
        """A second's worth may come at once. Zero lifts the limit."""
    def count_requests(self, count: int) -> None:
        """For a message that holds more than one."""
    def resume(self) -> None: ...
    def may_send(self, call: Call) -> bool:
        """Whether a stream may queue more. When bytes are short, only connections that keep up may."""
