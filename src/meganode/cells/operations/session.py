"""An operator's connection to a parent, and through its Secrets to its cells."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from meganode.cells import names, preflight
from meganode.cells.cell import Connect, Connection
from meganode.cells.connection import open_connection
from meganode.cells.profiles import Profile
from meganode.cells.settings import Settings
from meganode.errors import MeganodeError
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome
from meganode.kube.client.connect import open_cluster
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind, object_key
from meganode.runtime.clock import REAL_CLOCK, Clock

REQUEST_TIMEOUT_S = 15.0
POLL_INTERVAL_S = 1.0
_T = TypeVar("_T")


class Snapshot(NamedTuple):
    """What the parent holds. Cells are in the order of their names, and workloads are by key."""

    cells: dict[str, Profile]
    deployments: dict[str, pb.Deployment]
    jobs: dict[str, pb.Job]

    def cell(self, name: str) -> Profile:
        if name not in self.cells:
            raise MeganodeError(
                f"there is no cell {name!r}; the parent has {', '.join(self.cells) or 'none'}"
            )
        return self.cells[name]


def is_set(profile: Profile, annotation: str) -> bool:
    return profile.annotations.get(annotation) == "true"


def is_parent(profile: Profile) -> bool:
    return profile.properties.get(names.IS_PARENT) == "true"


@dataclass(frozen=True)
class Session:
    parent: Cluster
    connect: Connect
    clock: Clock = REAL_CLOCK
    say: Callable[[str], None] = lambda _: None
    # For each request, and for each page of a list.
    timeout_s: float = REQUEST_TIMEOUT_S

    async def ask(self, request: Awaitable[_T]) -> _T:
        """Every failure is a MeganodeError, silence included."""
        try:
            async with self.clock.timeout(self.timeout_s):
                return await request
        except TimeoutError:
            raise ClusterError(Outcome.UNKNOWN, f"no answer in {self.timeout_s:g} s") from None

    async def each(
        self, cluster: Cluster, kind: Kind, namespace: str = ""
    ) -> AsyncIterator[tuple[str, int, bytes]]:
        """The key, version and value of every object. It holds one page at a time."""
        pages = cluster.pages(kind, namespace=namespace)
        try:
            while (page := await self.ask(anext(pages, None))) is not None:
                for key, version, value in zip(page.keys, page.versions, page.values, strict=True):
                    yield key, version, value or b""
        except ClusterError as error:
            raise ClusterError(error.outcome, f"cannot list {kind.resource}: {error}") from None

    async def snapshot(self) -> Snapshot:
        listed = self.each(self.parent, kinds.CLUSTER_PROFILES, names.NAMESPACE)
        profiles = sorted([Profile.decode(value) async for *_, value in listed], key=lambda one: one.name)
        return Snapshot(
            {profile.name: profile for profile in profiles},
            await self._workloads(kinds.DEPLOYMENTS, pb.Deployment.FromString),
            await self._workloads(kinds.JOBS, pb.Job.FromString),
        )

    async def secret_of(self, cell: str) -> Mapping[str, bytes]:
        key = object_key(names.NAMESPACE, cell)
        if stored := await self.ask(self.parent.get(kinds.SECRETS, key)):
            return dict(pb.Secret.FromString(stored.value).data)
        raise MeganodeError(f"the Secret {key} does not exist")

    @asynccontextmanager
    async def connected(self, cell: str) -> AsyncIterator[Connection]:
        """The Secret is read each time, since an upgrade may replace a cell's address or credentials."""
        connecting = self.connect(cell, await self.secret_of(cell))
        connection = await self.ask(connecting.__aenter__())
        try:
            yield connection
        finally:
            await connecting.__aexit__(None, None, None)

    async def mark(self, cell: str, *, cordoned: bool, draining: bool) -> None:
        def change(_: str, value: bytes) -> bytes | None:
            body = msgspec.json.decode(value)
            before = body["metadata"].get("annotations") or {}
            marks = {names.CORDONED: cordoned, names.DRAINING: draining}
            after = {key: text for key, text in before.items() if key not in marks}
            after |= {key: "true" for key, holds in marks.items() if holds}
            body["metadata"]["annotations"] = after
            return None if after == before else msgspec.json.encode(body)

        await self.ask(self.parent.patch(kinds.CLUSTER_PROFILES, object_key(names.NAMESPACE, cell), change))

    async def looks(self) -> AsyncIterator[float]:
        """Paces a loop, and yields the time since it began. However slow a look, it rests for as long."""
        began = self.clock.monotonic()
        while True:
            now = self.clock.monotonic()
            yield now - began
            await self.clock.sleep(max(POLL_INTERVAL_S, self.clock.monotonic() - now))

    async def _workloads(self, kind: Kind, decode: Callable[[bytes], _T]) -> dict[str, _T]:
        own = f"{names.NAMESPACE}/"
        listed = self.each(self.parent, kind)
        return {key: decode(value) async for key, _, value in listed if not key.startswith(own)}


@asynccontextmanager
async def open_session(
    kubeconfig: Path | None,
    settings: Settings,
    say: Callable[[str], None],
    timeout_s: float = REQUEST_TIMEOUT_S,
) -> AsyncIterator[Session]:
    async with open_cluster(kubeconfig=kubeconfig) as parent:
        await preflight.check_installed(parent)
        yield Session(parent, partial(open_connection, settings, REAL_CLOCK), REAL_CLOCK, say, timeout_s)
