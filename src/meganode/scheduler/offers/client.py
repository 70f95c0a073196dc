"""A parent's calls to one cell, which go to whichever of its replicas leads."""

import asyncio
import os
import ssl
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, cast

import msgspec

from meganode.errors import MeganodeError
from meganode.rpc import urls
from meganode.rpc.channel import Channel, ClientLimits
from meganode.rpc.status import Code, RpcError
from meganode.rpc.tls import client_context
from meganode.runtime.clock import REAL_CLOCK, Clock
from meganode.scheduler.offers import wire
from meganode.scheduler.offers.calls import MESSAGE_BYTES_MAX, Offer, Reservation, Template

TIMEOUT_S = 30.0
# A Service sends each connection to any replica. With four, so many all miss the leader once in 10,000 times.
_DIALS_MAX = 32
# A frozen replica accepts connections and says nothing, so this is how long it hides its successor.
_LIMITS = ClientLimits(reply_bytes=MESSAGE_BYTES_MAX, connect_timeout_s=3.0, keepalive_s=5.0)


class OffersClient:
    """`Offers` over mutual TLS. It connects at the first call, and fails at once if no replica answers."""

    def __init__(
        self,
        addresses: Sequence[str],
        tls: ssl.SSLContext,
        clock: Clock = REAL_CLOCK,
        timeout_s: float = TIMEOUT_S,
    ) -> None:
        """Each address is HOST:PORT, of one replica or of a Service in front of several."""
        if not addresses:
            raise MeganodeError("offers need at least one address")
        self._urls = [str(urls.parse(f"https://{address}")) for address in addresses]
        self._tls, self._clock, self._timeout_s = tls, clock, timeout_s
        self._at = 0
        self._channel = self._dial()
        self._is_closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._is_closed = True
        await self._channel.close()

    async def offer(self, template: Template, limit: int) -> Offer:
        return cast("Offer", await self._call(wire.OFFER, template, limit))

    async def reserve(self, id: str, template: Template, count: int, hold_s: float) -> Reservation:
        return cast("Reservation", await self._call(wire.RESERVE, id, template, count, hold_s))

    async def renew(self, id: str, hold_s: float) -> Reservation:
        return cast("Reservation", await self._call(wire.RENEW, id, hold_s))

    async def commit(self, id: str, hold_s: float) -> Reservation:
        return cast("Reservation", await self._call(wire.COMMIT, id, hold_s))

    async def release(self, id: str) -> None:
        await self._call(wire.RELEASE, id)

    async def reservations(self) -> list[Reservation]:
        return cast("list[Reservation]", await self._call(wire.RESERVATIONS))

    def _dial(self) -> Channel:
        url = self._urls[self._at]
        return Channel(url, self._tls, server_name=wire.SERVER_NAME, limits=_LIMITS, clock=self._clock)

    async def _call(self, method: wire.Method, *arguments: object) -> Any:
        request = msgspec.msgpack.encode(arguments)
        if len(request) > MESSAGE_BYTES_MAX:
            raise RpcError(Code.INVALID_ARGUMENT, f"the request is larger than {MESSAGE_BYTES_MAX >> 20} MiB")
        try:
            async with self._clock.timeout(self._timeout_s):
                reply = await self._send(method.path, request)
            return msgspec.msgpack.decode(reply, type=method.reply)
        except TimeoutError:
            raise RpcError(Code.DEADLINE_EXCEEDED, f"no answer in {self._timeout_s:g} s") from None
        except msgspec.DecodeError as error:
            raise RpcError(Code.INTERNAL, f"cannot read the reply: {error}") from None

    async def _send(self, path: str, request: bytes) -> bytes:
        """Goes round the addresses, for as long as a standby answers at one of them."""
        problems: dict[str, str] = {}
        failures = 0
        for _ in range(max(_DIALS_MAX, len(self._urls))):
            channel = self._channel
            try:
                return await channel.unary(path, request)
            except RpcError as error:
                is_standby = error.code is Code.FAILED_PRECONDITION
                if self._is_closed or not (is_standby or error.code is Code.UNAVAILABLE):
                    raise
                if channel is not self._channel:
                    continue  # Another call has moved on already.
                problems[channel.url.authority] = error.message
                failures = 0 if is_standby else failures + 1
            self._at = (self._at + 1) % len(self._urls)
            self._channel = self._dial()
            await asyncio.shield(channel.close())
            if failures == len(self._urls):
                break
        causes = "; ".join(f"{address}: {problem}" for address, problem in problems.items())
        raise RpcError(Code.UNAVAILABLE, f"found no leader to make offers ({causes})")


def tls_from_pem(certificate: bytes, key: bytes, authority: bytes) -> ssl.SSLContext:
    """For a client whose credentials come from a Secret. Python loads a key only from a file."""
    with tempfile.TemporaryDirectory() as directory:
        contents = {"tls.crt": certificate, "tls.key": key, "ca.crt": authority}
        for name, content in contents.items():
            Path(directory, name).write_bytes(content)
        try:
            cert_file, key_file, ca_file = (Path(directory, name) for name in contents)
            return client_context(cert_file, key_file, ca_file)
        except MeganodeError as error:
            raise MeganodeError(str(error).replace(directory + os.sep, "")) from None
