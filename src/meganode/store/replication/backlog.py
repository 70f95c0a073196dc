"""The calls that a leader proxy holds, and the bytes of requests that it keeps, as its limits count them."""


class Backlog:
    def __init__(self) -> None:
        self.calls = self.bytes = 0

    def add(self, calls: int, size: int) -> None:
        self.calls += calls
        self.bytes += size


class TenantBacklog:
    """That of all tenants, with this one's counted twice.

    A tenant therefore reaches a limit when it has half of what the others leave. One that floods gets a half,
    two get a third each, and there is always room for one that asks for little.
    """

    def __init__(self, whole: Backlog) -> None:
        self._own, self._whole = Backlog(), whole

    def add(self, calls: int, size: int) -> None:
        self._own.add(calls, size)
        self._whole.add(calls, size)

    @property
    def calls(self) -> int:
        return self._own.calls + self._whole.calls

    @property
    def bytes(self) -> int:
        return self._own.bytes + self._whole.bytes
