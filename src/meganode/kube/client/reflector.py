"""Keeps a watcher up to date: list, watch, resume where that broke off, and list again when it must."""

import logging
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import NamedTuple

from meganode.etcd.sieve import Sieve
from meganode.kube.client.cluster import Changes, Cluster, ClusterError, Outcome, Watcher
from meganode.kube.storage.changes import Page
from meganode.kube.types.kinds import Kind
from meganode.runtime.backoff import Backoff
from meganode.runtime.clock import Clock
from meganode.runtime.throttle import ThrottledLog

log = logging.getLogger("meganode.kube")

_BACKOFF_MIN_S = 0.05
_BACKOFF_MAX_S = 5.0
_WARNING_INTERVAL_S = 30.0
_GONE_PER_BATCH = 4096


class Query(NamedTuple):
    kind: Kind
    namespace: str
    fields: str
    sieve: Sieve | None = None
    labels: str = ""


class ExpiredError(ClusterError):
    """The server no longer has that version."""

    def __init__(self, message: str) -> None:
        super().__init__(Outcome.UNAVAILABLE, message)


class ReflectingCluster(Cluster):
    """A cluster whose watches are built from one attempt to list and one attempt to watch."""

    # How often to look for a custom kind that is not installed.
    installation_poll_s = 10.0

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._log = ThrottledLog(log, _WARNING_INTERVAL_S, clock)

    @abstractmethod
    def _list(self, query: Query) -> AsyncGenerator[Page, None]:
        """Yields at least one page."""

    @abstractmethod
    def _watch(self, query: Query, after: int) -> AsyncGenerator[Page, None]:
        """May end at any time."""

    @abstractmethod
    async def probe(self) -> None:
        """Raises ClusterError unless the server answers, and accepts us."""

    def pages(self, kind: Kind, *, namespace: str = "", fields: str = "") -> AsyncIterator[Changes]:
        return self.labelled_pages(kind, "", namespace=namespace, fields=fields)

    async def labelled_pages(
        self, kind: Kind, labels: str, *, namespace: str = "", fields: str = ""
    ) -> AsyncIterator[Changes]:
        async with aclosing(self._list(Query(kind, namespace, fields, labels=labels))) as pages:
            async for page in pages:
                yield page.changes

    async def watch(
        self,
        kind: Kind,
        watcher: Watcher,
        *,
        namespace: str = "",
        fields: str = "",
        sieve: Sieve | None = None,
    ) -> None:
        await self._reflect(Query(kind, namespace, fields, sieve), watcher)

    async def labelled_watch(self, kind: Kind, watcher: Watcher, labels: str, *, namespace: str = "") -> None:
        await self._reflect(Query(kind, namespace, "", labels=labels), watcher)

    async def _reflect(self, query: Query, watcher: Watcher) -> None:
        kind = query.kind
        version: int | None = None
        listed_once, backoff = False, Backoff(_BACKOFF_MIN_S, _BACKOFF_MAX_S, jitter=0.5)
        while True:
            try:
                if version is None:
                    version = await self._relist(query, watcher)
                    listed_once = True
                async with aclosing(self._watch(query, version)) as pages:
                    async for changes, reached in pages:
                        if changes.keys:
                            watcher.changed(changes)
                        version = max(version, reached)
                        backoff.reset()
            except ClusterError as error:
                is_off = error.outcome is Outcome.NOT_FOUND and kind.optional
                if (error.outcome is Outcome.REFUSED or is_off) and not listed_once:
                    raise
                if error.outcome is Outcome.NOT_FOUND and kind.custom:
                    if version is not None or not listed_once:
                        _finish_list(watcher, set(watcher.known_keys()), version or 0)
                    version, listed_once = None, True
                    await self._clock.sleep(self.installation_poll_s)
                    continue
                if isinstance(error, ExpiredError):
                    version = None
                self._log.warning("the watch of %s broke off, and will go on: %s", kind.resource, error)
            await self._clock.sleep(backoff.next_s())

    async def _relist(self, query: Query, watcher: Watcher) -> int:
        unseen, version = set(watcher.known_keys()), 0
        async with aclosing(self._list(query)) as pages:
            async for page in pages:
                version = page.version
                if unseen:
                    unseen.difference_update(page.changes.keys)
                if page.changes.keys:
                    watcher.changed(page.changes)
        _finish_list(watcher, unseen, version)
        return version


def _finish_list(watcher: Watcher, gone: set[str], version: int) -> None:
    ordered = sorted(gone)
    for start in range(0, len(ordered), _GONE_PER_BATCH):
        keys = ordered[start : start + _GONE_PER_BATCH]
        watcher.changed(Changes(keys, [version] * len(keys), [None] * len(keys)))
    watcher.synced()
