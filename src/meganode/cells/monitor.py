"""Keeps one cell connected, probes it, and records its health in its ClusterProfile."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from typing import Protocol

from meganode.cells import names, profiles
from meganode.cells.cell import Cell, Connect, State
from meganode.cells.settings import Settings
from meganode.errors import MeganodeError
from meganode.kube.client.cluster import Cluster, ClusterError
from meganode.kube.codec.envelope import metadata_of
from meganode.kube.types import kinds
from meganode.runtime.backoff import Backoff
from meganode.runtime.clock import Clock

CellTask = Callable[[Cell], Awaitable[None]]

# A closed connection never answers its requests, so an old one stays open for longer than any takes.
_DRAIN_S = 70
_CONNECT_TIMEOUT_S = 30
_log = logging.getLogger(__name__)


class Surroundings(Protocol):
    """What a monitor needs of the inventory."""

    parent: Cluster
    settings: Settings
    clock: Clock
    connect: Connect
    cell_tasks: list[CellTask]

    def secret_of(self, name: str) -> Mapping[str, bytes] | None: ...
    def other_name_of(self, cell: Cell, cluster_id: str) -> str: ...
    def is_isolated(self) -> bool: ...
    def notify(self, name: str) -> None: ...


class Monitor:
    def __init__(self, cell: Cell, profile: bytes, inventory: Surroundings) -> None:
        self.cell, self.profile = cell, profile
        self.probed = asyncio.Event()
        self._inventory, self._settings, self._clock = inventory, inventory.settings, inventory.clock
        self._woken = asyncio.Event()
        self._secret: Mapping[str, bytes] | None = None  # that the connection was made with
        self._replaced = asyncio.Event()
        self._running: dict[CellTask, asyncio.Task[None]] = {}
        self._silent_since: float | None = None

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    self._woken.clear()
                    await self._check(tasks)
                    self.probed.set()
                    with suppress(TimeoutError):
                        async with self._clock.timeout(self._settings.monitor_period_s):
                            await self._woken.wait()
        finally:
            self.probed.set()

    async def _check(self, tasks: asyncio.TaskGroup) -> None:
        cell = self.cell
        before = (cell.state, cell.problem, cell.version, cell.properties, cell.cluster)
        bad_secret = await self._connect(tasks)
        asked_at = self._clock.monotonic()
        failure = await self._probe(cell.cluster) if cell.cluster else bad_secret
        state = self._next_state(bool(failure), asked_at)
        problem = "; ".join(dict.fromkeys(filter(None, (failure, bad_secret))))
        # Work moves once a cell is lost, so a successor must learn of that even if we stop here.
        if state is State.LOST and not await self._record(state, problem) and cell.state is not State.LOST:
            state = State.UNREACHABLE
        if (state, problem) != (cell.state, cell.problem):
            level = logging.WARNING if problem else logging.INFO
            _log.log(level, "cell %s is %s%s", cell.name, state.value.lower(), problem and f": {problem}")
        if state is State.READY:
            if cell.state is not State.READY:
                self._stop_tasks()  # What their watches hold is stale, and they may never hear of that.
            for work in self._inventory.cell_tasks:
                if work not in self._running:
                    self._running[work] = tasks.create_task(self._keep_running(work))
        cell.state, cell.problem = state, problem
        if before != (cell.state, cell.problem, cell.version, cell.properties, cell.cluster):
            self._inventory.notify(cell.name)
        if state is not State.LOST:
            await self._record(state, problem)

    def _next_state(self, failed: bool, asked_at: float) -> State:
        now = self._clock.monotonic()
        if not failed:
            self._silent_since = None
            return State.READY
        # One failure is never enough, since only the next shows whether the other cells fell silent too.
        if self._silent_since is None or self._inventory.is_isolated():
            self._silent_since = asked_at
        elif now - self._silent_since >= self._settings.grace_period_s:
            return State.LOST
        return State.LOST if self.cell.state is State.LOST else State.UNREACHABLE

    async def _connect(self, tasks: asyncio.TaskGroup) -> str:
        """Follows the Secret, and says what is wrong with it. A bad one leaves the old connection in use."""
        cell = self.cell
        secret, where = self._inventory.secret_of(cell.name), f"the Secret {names.NAMESPACE}/{cell.name}"
        if secret is None:
            self._disconnect()
            return f"{where} does not exist"
        if secret != self._secret:
            stack = AsyncExitStack()
            try:
                async with self._clock.timeout(_CONNECT_TIMEOUT_S):
                    connection = await stack.enter_async_context(self._inventory.connect(cell.name, secret))
            except (MeganodeError, TimeoutError) as error:
                return f"cannot use {where}: {str(error) or 'connecting timed out'}"
            self._disconnect()
            self._secret, (cell.cluster, cell.offers) = secret, connection
            tasks.create_task(self._hold(stack, self._replaced))
        return ""

    def _disconnect(self) -> None:
        self._stop_tasks()
        self._replaced.set()
        self._replaced = asyncio.Event()
        self._secret = self.cell.cluster = self.cell.offers = None

    async def _hold(self, connection: AsyncExitStack, replaced: asyncio.Event) -> None:
        async with connection:
            await replaced.wait()
            await self._clock.sleep(_DRAIN_S)

    async def _probe(self, cluster: Cluster) -> str:
        """It reads objects, since kube-apiserver tells its version even when its store is down."""
        cell, timeout_s = self.cell, self._settings.probe_timeout_s
        try:
            async with self._clock.timeout(timeout_s):
                system = await cluster.get(kinds.NAMESPACES, "kube-system")
                identity = await cluster.get(kinds.CONFIG_MAPS, names.IDENTITY)
                version = await cluster.git_version()
        except TimeoutError:
            return f"no answer in {timeout_s:g} s"
        except ClusterError as error:
            return str(error)
        found = {names.IS_PARENT: "true" if identity else "false"}
        if system:
            found[profiles.CLUSTER_ID] = cluster_id = metadata_of(system.value).uid
            if other := self._inventory.other_name_of(cell, cluster_id):
                self._disconnect()
                return f"it is the same cluster as {other}"
            if cell.properties.get(profiles.CLUSTER_ID) != cluster_id:
                self._stop_tasks()
        cell.version, cell.properties = version, {**cell.properties, **found}
        return ""

    async def _record(self, state: State, problem: str) -> bool:
        cell = self.cell
        own = (names.IS_PARENT, profiles.CLUSTER_ID)
        properties = {name: text for name, text in cell.properties.items() if name in own}

        def change(key: str, value: bytes) -> bytes | None:
            return profiles.with_health(value, state, problem, cell.version, properties, self._clock.time())

        key = kinds.object_key(names.NAMESPACE, cell.name)
        try:
            if change(key, self.profile):
                async with self._clock.timeout(self._settings.probe_timeout_s):
                    await self._inventory.parent.patch(kinds.CLUSTER_PROFILES, key, change, status=True)
        except (ClusterError, TimeoutError) as error:
            _log.warning("cannot write the status of cell %s: %s", cell.name, str(error) or "timed out")
            return False
        return True

    def _stop_tasks(self) -> None:
        for task in self._running.values():
            task.cancel()
        self._running.clear()

    async def _keep_running(self, work: CellTask) -> None:
        """What one cell refuses must not stop the parent."""
        backoff = Backoff(1, 30)
        while True:
            try:
                await work(self.cell)
                break
            except* ClusterError as errors:
                _log.warning("cell %s: %s", self.cell.name, errors.exceptions[0])
            await self._clock.sleep(backoff.next_s())
