"""Follows the tenants file while the store runs.

It polls, because Kubernetes changes a mounted ConfigMap by swapping a symbolic link to its directory.
"""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from meganode.errors import MeganodeError
from meganode.runtime.clock import REAL_CLOCK, Clock
from meganode.store.tenants.file import TenantsFile

POLL_S = 0.5

_Version = tuple[int, int, int, int] | None

_log = logging.getLogger(__name__)


class Reloader:
    def __init__(self, path: Path, read: Callable[[], TenantsFile], clock: Clock = REAL_CLOCK) -> None:
        """Reads the file for the first time. `read` raises MeganodeError if the file has a mistake."""
        self._path, self._read, self._clock = path, read, clock
        self._version_read = self._version()
        self.file = read()  # the last that had no mistake
        self.mistake = ""  # of the file as it is now
        self.reloads = self.failures = 0
        self._is_asked = asyncio.Event()

    @contextlib.asynccontextmanager
    async def running(self, apply: Callable[[TenantsFile], Awaitable[None]]) -> AsyncIterator[None]:
        try:
            async with asyncio.TaskGroup() as tasks:
                following = tasks.create_task(self._follow(apply))
                try:
                    yield
                finally:
                    following.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def reload_at_sighup(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._is_asked.set)

    async def _follow(self, apply: Callable[[TenantsFile], Awaitable[None]]) -> None:
        seen = self._version_read
        while True:
            with contextlib.suppress(TimeoutError):
                async with self._clock.timeout(POLL_S):
                    await self._is_asked.wait()
            is_asked = self._is_asked.is_set()
            self._is_asked.clear()
            before, seen = seen, await asyncio.to_thread(self._version)
            # A file that has just changed may be half written, and would lock the tenants it lacks.
            if is_asked or before == seen != self._version_read:
                await self._reload(seen, apply)

    async def _reload(self, version: _Version, apply: Callable[[TenantsFile], Awaitable[None]]) -> None:
        try:
            file = await asyncio.to_thread(self._read)
        except Exception as error:  # No file, however odd, may stop the store.
            self._version_read, self.mistake = version, str(error) or repr(error)
            self.failures += 1
            _log.error(
                "the tenants stay as they were: %s", error, exc_info=not isinstance(error, MeganodeError)
            )
            return
        if await asyncio.to_thread(self._version) != version:
            return
        before, after = self.file.tenancy.tenants.keys(), file.tenancy.tenants.keys()
        await apply(file)
        self._version_read, self.file, self.mistake = version, file, ""
        self.reloads += 1
        _log.info("reloaded %s: %d tenants, of which %d are new", self._path, len(after), len(after - before))
        if locked := sorted(before - after):
            _log.warning("these tenants are now locked, and their data is kept: %s", ", ".join(locked))

    def _version(self) -> _Version:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
