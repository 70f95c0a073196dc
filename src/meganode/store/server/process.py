"""Runs a store that has a directory of its own as a process."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator
from pathlib import Path
from random import SystemRandom

from meganode.runtime.clock import REAL_CLOCK
from meganode.store import standalone
from meganode.store.formats_pb2 import Peer
from meganode.store.journal.disk import Directory
from meganode.store.server.listening import Listeners, listening, listening_for_tenants
from meganode.store.server.member_status import STORE_METHODS, MemberStatus
from meganode.store.server.tenant_router import Methods
from meganode.store.settings import Settings
from meganode.store.tenants.file import Caller

_log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def serve_standalone(
    data_dir: Path, settings: Settings, listeners: Listeners
) -> AsyncIterator[list[str]]:
    """Yields the client URLs as bound. If the journal fails, the body is interrupted with that error."""
    started = time.monotonic()
    with contextlib.closing(Directory(data_dir, frees_gradually=listeners.tenants is not None)) as disk:
        store = await standalone.open_store(disk, settings, REAL_CLOCK, SystemRandom(), listeners.tenancy)
        keyspace, metadata = store.root.keyspace, store.root.metadata
        me = Peer(id=metadata.member_id, name=listeners.name)
        member = MemberStatus(me, settings.quota_bytes, metadata.cluster_id, metadata.term, leader_changes=1)
        methods = member.lead(store)
        if listeners.tenants:
            serving = listening_for_tenants(
                listeners, settings, member, _Local(member, methods), store.configure
            )
        else:
            serving = listening(listeners, settings, member, methods)
        with contextlib.closing(store.journal):
            async with store.running(), serving as bound:
                keys, took_s = store.key_count, time.monotonic() - started
                place = (
                    f"of {len(store.tenants)} tenants"
                    if listeners.tenants
                    else f"at revision {keyspace.committed}"
                )
                _log.info("loaded %d keys %s in %.1f s", keys, place, took_s)
                _log.info("serving %s with durability %s", ", ".join(bound), settings.durability)
                try:
                    yield bound
                finally:
                    await store.committer.flush()  # so that waiting replies leave before the sockets close
                    _log.info(
                        "stopping" if listeners.tenants else f"stopping at revision {keyspace.committed}"
                    )


class _Local:
    """The tenant router's backend in a store with no other members."""

    def __init__(self, member: MemberStatus, store_methods: Methods) -> None:
        self._member, self._store_methods = member, store_methods

    def operator_methods(self) -> Methods:
        return {path: self._store_methods[path] for path in STORE_METHODS}

    def member_methods(self) -> Methods:
        return {}

    def tenant_methods(self, caller: Caller, *, is_forwarded: bool) -> Methods | None:
        services = self._member.services_of(caller.tenant)
        return services.methods if services and not is_forwarded else None

    def release(self, caller: Caller) -> None:
        pass
