"""The endpoints of one cluster, failover between them, and retries."""

import ssl
from collections import deque
from collections.abc import Sequence

from meganode.errors import MeganodeError
from meganode.rpc.channel import Channel, ClientLimits
from meganode.rpc.status import Code, RpcError
from meganode.runtime.clock import Clock

_RETRY_PAUSE_S = 0.05


class Endpoints:
    """One endpoint is in use at a time. Each connects when it is first used."""

    def __init__(
        self, urls: Sequence[str], tls: ssl.SSLContext | None, limits: ClientLimits, path_prefix: str = ""
    ) -> None:
        if not urls:
            raise MeganodeError("no endpoint was given")
        self.closed = False
        self._channels = deque(Channel(url.strip(), tls, limits=limits) for url in urls)
        for channel in self._channels:
            channel.path_prefix = path_prefix

    @property
    def channel(self) -> Channel:
        return self._channels[0]

    @property
    def urls(self) -> list[str]:
        """The one in use comes first."""
        return [str(channel.url) for channel in self._channels]

    def fail_over(self, failed: Channel) -> None:
        """Moves to the next endpoint: only once, however many calls fail together."""
        if failed is self.channel:
            self._channels.rotate(-1)

    def fail_over_if_unavailable(self, failed: Channel, error: RpcError) -> None:
        if error.code == Code.UNAVAILABLE:
            self.fail_over(failed)

    async def close(self) -> None:
        self.closed = True
        for channel in list(self._channels):
            await channel.close()


class Retries:
    """Lets one call or watch try again while the cluster is unavailable, for up to `limit_s` in a row."""

    def __init__(self, endpoints: Endpoints, limit_s: float, clock: Clock) -> None:
        self._endpoints, self._limit_s, self._clock = endpoints, limit_s, clock
        self._deadline: float | None = None

    async def pause_or_raise(self, failed: Channel, error: RpcError, *, may_repeat: bool = True) -> None:
        self._endpoints.fail_over_if_unavailable(failed, error)
        if error.code != Code.UNAVAILABLE or not may_repeat or self._endpoints.closed:
            raise error
        if self._deadline is None:
            self._deadline = self._clock.monotonic() + self._limit_s
        if self._clock.monotonic() >= self._deadline:
            raise error
        await self._clock.sleep(_RETRY_PAUSE_S)

    def reset(self) -> None:
        self._deadline = None
