"""Changes a running fleet and waits on its cluster, for callers that have no event loop or a busy one."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, TypeVar, Unpack

from meganode.errors import MeganodeError
from meganode.fleet.options import Texts, texts

if TYPE_CHECKING:
    from meganode.fleet.waiting import NodeState, PodState
    from meganode.kube.client.cluster import Cluster
    from meganode.kube.client.store_credentials import StoreCredentials

TIMEOUT_DEFAULT_S = 300.0
_CHECK_INTERVAL_S = 0.5
_Result = TypeVar("_Result")


class Choice(TypedDict, total=False):
    """Names, zones and racks add up. `pool` and `selector` narrow them, and `count` or `fraction` draws."""

    zone: Texts
    rack: Texts
    pool: Texts
    selector: str
    count: int | None
    fraction: float | None
    seed: int | None


class Driver:
    """Each method imports what it needs, so that a cluster which nobody drives starts no slower."""

    def __init__(
        self,
        *,
        kubeconfig: Path | None = None,
        store: str | None = None,
        store_credentials: "StoreCredentials | None" = None,
        name: str = "node",
        adopt_kwok: bool = True,
        seed: int = 0,
    ) -> None:
        self._kubeconfig, self._store, self._store_credentials = kubeconfig, store, store_credentials
        self._name, self._adopt_kwok, self._seed = name, adopt_kwok, seed

    def scale(self, size: int, pool: str | None = None, *, timeout: float = TIMEOUT_DEFAULT_S) -> None:
        """Gives a pool so many nodes. Without a pool, it is the nodes of `--nodes`.

        Returns once the new nodes are ready, or the highest-numbered are gone with their Leases and pods.
        """
        from meganode.fleet.nodes.pool_sizes import scale

        if isinstance(size, str) and isinstance(pool, int):
            raise MeganodeError(f"the size comes first: scale({pool}, pool={size!r})")
        timeout = checked_timeout(timeout)
        self._run(lambda cluster: scale(cluster, self._name, pool or self._name, size, timeout))

    def fail(self, *names: str, **choice: Unpack[Choice]) -> list[str]:
        """Makes nodes go silent, as if they had lost power. Returns their names."""
        if not (names or _chooses(choice)):
            raise MeganodeError("name a node, or give a zone, rack, pool, selector, count or fraction")
        return self._set_failed(True, names, choice)

    def revive(self, *names: str, **choice: Unpack[Choice]) -> list[str]:
        """Brings failed nodes back, by default all of them. Returns their names."""
        return self._set_failed(False, names, choice)

    def wait_for_pods(
        self,
        selector: str = "",
        *,
        count: int | None = None,
        state: "PodState | None" = None,
        namespace: str = "",
        field_selector: str = "",
        timeout: float = TIMEOUT_DEFAULT_S,
    ) -> None:
        """Returns once `count` of the selected pods are ready or in `state`; without a count, all."""
        from meganode.fleet.waiting import wait
        from meganode.kube.types.kinds import PODS

        waiting = partial(wait, selector=selector, field_selector=field_selector, namespace=namespace)
        _check_selectors(selector, field_selector)
        timeout = checked_timeout(timeout)
        self._run(partial(waiting, kind=PODS, state=state or "ready", count=count, timeout_s=timeout))

    def wait_for_nodes(
        self,
        selector: str = "",
        *,
        count: int | None = None,
        state: "NodeState" = "ready",
        field_selector: str = "",
        timeout: float = TIMEOUT_DEFAULT_S,
    ) -> None:
        """Returns once `count` of the selected nodes are in the state, or without a count all of them."""
        from meganode.fleet.waiting import wait
        from meganode.kube.types.kinds import NODES

        waiting = partial(wait, selector=selector, field_selector=field_selector)
        _check_selectors(selector, field_selector)
        timeout = checked_timeout(timeout)
        self._run(partial(waiting, kind=NODES, state=state, count=count, timeout_s=timeout))

    def check(self) -> None:
        """Raises if the cluster is known to have ended. Every wait calls it now and then."""

    def _set_failed(self, failed: bool, names: tuple[str, ...], choice: Choice) -> list[str]:
        from meganode.fleet.nodes.outages import set_failed

        if unknown := choice.keys() - Choice.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if not all(isinstance(name, str) for name in names):
            verb = "fail" if failed else "revive"
            raise MeganodeError(
                f"each node's name is an argument of its own; for a list, call {verb}(*names)"
            )
        _check_selectors(choice.get("selector", ""))
        seed = choice.get("seed")
        change = partial(
            set_failed,
            fleet_name=self._name,
            failed=failed,
            names=names,
            zones=texts(choice.get("zone")),
            racks=texts(choice.get("rack")),
            pools=texts(choice.get("pool")),
            selector=choice.get("selector", ""),
            count=choice.get("count"),
            fraction=choice.get("fraction"),
            seed=self._seed if seed is None else seed,
            adopt_kwok=self._adopt_kwok,
        )
        return self._run(change)

    def _run(self, work: Callable[["Cluster"], Awaitable[_Result]]) -> _Result:
        import uvloop

        from meganode.kube.client.connect import open_cluster

        async def connected() -> _Result:
            tls = self._store_credentials.tls() if self._store_credentials else None
            async with open_cluster(kubeconfig=self._kubeconfig, store=self._store, store_tls=tls) as cluster:
                return await work(cluster)

        async def until_interrupted() -> _Result:
            task = asyncio.ensure_future(connected())
            asyncio.wrap_future(interrupted).add_done_callback(lambda _: task.cancel())
            return await task

        self.check()
        interrupted: futures.Future[None] = futures.Future()
        # The caller may have an event loop running on this thread.
        with futures.ThreadPoolExecutor(1) as thread:
            running = thread.submit(uvloop.run, until_interrupted())
            try:
                while not futures.wait([running], _CHECK_INTERVAL_S).done:
                    self.check()
            except BaseException:
                interrupted.set_result(None)
                raise
        return running.result()


def _chooses(choice: Choice) -> bool:
    return any(value not in (None, "", (), []) for name, value in choice.items() if name != "seed")


def _check_selectors(*selectors: str) -> None:
    for selector in selectors:
        if not isinstance(selector, str):
            raise MeganodeError(f"a selector is text such as 'app=web,tier!=db', not {selector!r}")


def checked_timeout(timeout: float) -> float:
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise MeganodeError(f"the timeout must be 0 seconds or more, as a number, not {timeout!r}")
    return timeout
