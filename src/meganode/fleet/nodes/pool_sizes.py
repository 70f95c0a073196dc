"""The ConfigMap in which a fleet is asked to scale a pool, and which remembers the size for its next run.

Only the fleet knows its pools, so `scale` leaves a request and the fleet does the work:

    gpu.request: "8"                                      `scale` writes it
    gpu: {"size": 8, "configured": 2, "done": false}      the fleet puts this in its place, and sets `done`
    gpu.error: why                                        or this, which `scale` reads and removes
"""

import asyncio
from collections.abc import Callable, MutableMapping
from contextlib import suppress

import msgspec

from meganode.errors import MeganodeError
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome
from meganode.kube.pools import NODES_MAX, check_name
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import CONFIG_MAPS, object_key
from meganode.runtime.clock import REAL_CLOCK, Clock

NAMESPACE = "kube-system"
REQUEST, ERROR = ".request", ".error"
_ANSWER_TIMEOUT_S = 30.0
_POLL_INTERVAL_S = 0.1

Data = MutableMapping[str, str]


class PoolSize(msgspec.Struct, frozen=True):
    size: int
    # The pool's count in the fleet's options. A run that is given another count forgets the size.
    configured: int
    done: bool = False

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()


def size_in(data: Data, pool: str) -> PoolSize | None:
    with suppress(msgspec.DecodeError):
        found = msgspec.json.decode(data.get(pool, ""), type=PoolSize)
        return found if 0 <= found.size <= NODES_MAX else None
    return None


class PoolSizes:
    def __init__(self, cluster: Cluster, fleet_name: str) -> None:
        self._cluster = cluster
        self.name = f"meganode-fleet-{fleet_name}"
        self.key = object_key(NAMESPACE, self.name)

    async def read(self) -> Data:
        stored = await self._cluster.get(CONFIG_MAPS, self.key)
        return dict(pb.ConfigMap.FromString(stored.value).data) if stored else {}

    async def edit(self, change: Callable[[Data], object]) -> None:
        """`change` is called again if someone else writes meanwhile."""

        def changed(_: str, value: bytes) -> bytes | None:
            config_map = pb.ConfigMap.FromString(value)
            before = dict(config_map.data)
            change(config_map.data)
            return None if dict(config_map.data) == before else config_map.SerializeToString()

        try:
            await self._cluster.patch(CONFIG_MAPS, self.key, changed)
        except ClusterError as error:
            if error.outcome is not Outcome.NOT_FOUND:
                raise

    async def create(self) -> None:
        empty = pb.ConfigMap(metadata=pb.ObjectMeta(name=self.name, namespace=NAMESPACE))
        try:
            await self._cluster.create(CONFIG_MAPS, self.key, empty.SerializeToString())
        except ClusterError as error:
            if error.outcome is not Outcome.CONFLICT:
                raise


async def scale(
    cluster: Cluster, fleet_name: str, pool: str, size: int, timeout_s: float, clock: Clock = REAL_CLOCK
) -> None:
    """Returns once the new nodes are ready, or the surplus ones are gone with their Leases and pods."""
    check_name(pool)
    if not isinstance(size, int) or not 0 <= size <= NODES_MAX:
        raise MeganodeError(f"a pool's size is a whole number from 0 to {NODES_MAX:,}, not {size!r}")
    sizes, started_at = PoolSizes(cluster, fleet_name), clock.monotonic()

    def ask(data: Data) -> None:
        data[pool + REQUEST] = str(size)
        data.pop(pool + ERROR, None)

    await sizes.create()
    await sizes.edit(ask)
    try:
        while pool + REQUEST in await sizes.read():
            if clock.monotonic() - started_at > (patience_s := min(timeout_s, _ANSWER_TIMEOUT_S)):
                raise MeganodeError(
                    f"no fleet named {fleet_name!r} answered in {patience_s:g} s; it must be running, "
                    f"and be allowed to watch and update the ConfigMap {sizes.key}"
                )
            await clock.sleep(_POLL_INTERVAL_S)
    except (MeganodeError, asyncio.CancelledError):
        # Otherwise a fleet that starts next week would act on it.
        await sizes.edit(lambda data: data.pop(pool + REQUEST, None))
        if not await sizes.read():  # A misspelt name leaves nothing behind.
            with suppress(ClusterError):
                await cluster.delete(CONFIG_MAPS, sizes.key)
        raise
    while pool + ERROR not in (data := await sizes.read()):
        found = size_in(data, pool)
        if found is None or found.size != size:
            raise MeganodeError(f"someone else has scaled the pool {pool} meanwhile")
        if found.done:
            return
        if clock.monotonic() - started_at > timeout_s:
            raise MeganodeError(
                f"after {timeout_s:g} s the fleet is still taking the pool {pool} to {size:,} nodes; "
                "it goes on, and its log says if something holds it up"
            )
        await clock.sleep(_POLL_INTERVAL_S)
    await sizes.edit(lambda data: data.pop(pool + ERROR, None))
    raise MeganodeError(data[pool + ERROR])
