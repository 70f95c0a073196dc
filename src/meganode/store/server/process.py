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
from meganode.store.server.listening import Listeners, listening
from meganode.store.server.member_status import MemberStatus
from meganode.store.settings import Settings

_log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def serve_standalone(
    data_dir: Path, settings: Settings, listeners: Listeners
) -> AsyncIterator[list[str]]:
    """Yields the client URLs as bound. If the journal fails, the body is interrupted with that error."""
    started = time.monotonic()
    with contextlib.closing(Directory(data_dir)) as disk:
        store = await standalone.open_store(disk, settings, REAL_CLOCK, SystemRandom())
        keyspace, metadata = store.root.keyspace, store.root.metadata
        me = Peer(id=metadata.member_id, name=listeners.name)
        member = MemberStatus(me, settings.quota_bytes, metadata.cluster_id, metadata.term, leader_changes=1)
        services = member.lead(store)
        with contextlib.closing(store.journal):
            async with store.running(), listening(listeners, settings, member, services.methods) as bound:
                keys, took_s = store.key_count, time.monotonic() - started
                _log.info("loaded %d keys at revision %d in %.1f s", keys, keyspace.committed, took_s)
                _log.info("serving %s with durability %s", ", ".join(bound), settings.durability)
                try:
                    yield bound
                finally:
                    await store.committer.flush()  # so that waiting replies leave before the sockets close
                    _log.info("stopping at revision %d", keyspace.committed)
