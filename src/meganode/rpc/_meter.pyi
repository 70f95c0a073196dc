from collections.abc import Callable
from typing import Any

from meganode.rpc._http import Request

class Traffic:
    requests: int
    request_bytes: int
    response_bytes: int
    status: int  # 0 until a response has started
    on_end: Callable[[], None] | None

class Meter:
    bulk: Traffic
    def __init__(self, bulk_header: bytes, observe: Callable[[Request[Any], Traffic], None]) -> None: ...
