"""Runs a member as a process."""

import contextlib
import hashlib
import ipaddress
import logging
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import SystemRandom

from meganode.errors import MeganodeError
from meganode.rpc import urls
from meganode.rpc.channel import Channel, ClientLimits
from meganode.rpc.watchdog import Watchdog
from meganode.store.journal.connect import open_engine
from meganode.store.replication.member import Member
from meganode.store.replication.storage import TimeLimitedFiles, open_backend
from meganode.store.replication.timing import Timing
from meganode.store.server.listening import Listeners, listening, listening_for_tenants
from meganode.store.settings import Settings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replication:
    journal_url: str = field(repr=False)  # it may hold a password
    snapshots_url: str
    election_s: float = 2.0
    journal_tls: ssl.SSLContext | None = None
    peer_tls: ssl.SSLContext | None = None
    data_dir: Path | None = None
    allow_loss: bool = False  # of acknowledged writes, when the engine fails over


@contextlib.asynccontextmanager
async def serve_member(
    replication: Replication, settings: Settings, listeners: Listeners
) -> AsyncIterator[list[str]]:
    """Yields the client URLs as bound."""
    timing = Timing(replication.election_s)
    _check_reachable(listeners)
    async with contextlib.AsyncExitStack() as stack:
        engine = open_engine(
            replication.journal_url, replication.journal_tls, timing.engine_request_s, replication.allow_loss
        )
        stack.push_async_callback(engine.close)
        backend = stack.enter_context(contextlib.closing(open_backend(replication.snapshots_url)))
        open_storage = partial(TimeLimitedFiles, backend, timing.storage_step_s, timing.clock)
        limits = ClientLimits(connect_timeout_s=timing.hold_s / 2, keepalive_s=timing.hold_s / 2)

        def connect(url: str) -> Channel:
            return Channel(url, replication.peer_tls, limits=limits)

        member = Member(
            listeners.name, settings, engine, open_storage, connect, timing, SystemRandom(), listeners.tenancy
        )
        stack.push_async_callback(member.proxy.close)
        watchdog = stack.enter_context(Watchdog(silence_s=timing.watchdog_s))
        if listeners.tenants:
            serving = listening_for_tenants(
                listeners, settings, member.status, member.tenant_proxies, member.configure, watchdog=watchdog
            )
        else:
            serving = listening(listeners, settings, member.status, member.methods, watchdog=watchdog)
        bound = await stack.enter_async_context(serving)
        me = member.status.me
        me.id = int.from_bytes(hashlib.sha256(me.SerializeToString()).digest()[:8])
        _log.info("serving %s as member %x of %s", ", ".join(bound), me.id, engine.name)
        await member.join(replication.data_dir)
        await stack.enter_async_context(member.running())
        yield bound


def _check_reachable(listeners: Listeners) -> None:
    url = urls.parse((listeners.advertised_urls or listeners.client_urls)[0])
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(url.host).is_unspecified:
            raise MeganodeError(f"other members cannot forward calls to {url}; give --advertise-client-urls")
