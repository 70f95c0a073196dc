"""Lets one upgrade run at a time."""

import asyncio
import os
import socket
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from meganode.cells.operations.record import KEY
from meganode.cells.operations.session import Session
from meganode.errors import MeganodeError
from meganode.kube.controller.election import Election, Elector
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb

# The 5 s between giving up and being replaced are more than guard.py takes to end a command.
ELECTION = Election(lease_s=15, renew_deadline_s=10, retry_s=1)
_POLL_INTERVAL_S = 0.25
_T = TypeVar("_T")


async def holding(session: Session, work: Callable[[], Awaitable[_T]]) -> _T:
    """Raises if another holder is alive, and waits out one that has died. Losing the Lease cancels `work`."""
    identity = f"{socket.gethostname()}_{os.getpid()}_{uuid.uuid4().hex[:8]}"
    elector, elected = Elector(session.parent, KEY, ELECTION, identity, session.clock), asyncio.Event()
    outcome: asyncio.Future[_T] = asyncio.get_running_loop().create_future()

    async def lead(_: asyncio.TaskGroup) -> None:
        elected.set()
        try:
            outcome.set_result(await work())
        except MeganodeError as error:
            outcome.set_exception(error)
        leading.cancel()  # which releases the Lease

    leading = asyncio.create_task(elector.run(lead))
    try:
        await _wait(session, identity, lambda: elected.is_set() or leading.done())
        await leading
    except asyncio.CancelledError:
        if not outcome.done():
            raise
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    finally:
        if leading.cancel():
            with suppress(asyncio.CancelledError):
                await leading
    return outcome.result()


async def _wait(session: Session, identity: str, is_over: Callable[[], bool]) -> None:
    first_seen = 0
    while not is_over():
        stored = await session.ask(session.parent.get(kinds.LEASES, KEY))
        holder = pb.Lease.FromString(stored.value).spec.holderIdentity if stored else ""
        if stored and holder not in ("", identity):
            if not first_seen:
                first_seen = stored.version
                session.say(f"{holder} holds the Lease {KEY}; waiting to see whether it still runs")
            elif stored.version != first_seen:
                raise MeganodeError(f"another upgrade is running: {holder} holds the Lease {KEY}")
        await session.clock.sleep(_POLL_INTERVAL_S)
