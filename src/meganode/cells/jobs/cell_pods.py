"""Creates the pods of gangs in one cell, and deletes those whose attempt is over."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import islice

from meganode.cells import names
from meganode.cells.jobs.attempt import Cost, Ending
from meganode.cells.jobs.pod_states import PRESENT, PodInformer, PodState, SharePods
from meganode.cells.jobs.pods import PodMaker
from meganode.cells.parent import Parent
from meganode.kube.client.cluster import Cluster, ClusterError, Failure, Outcome, results_of
from meganode.kube.types import kinds

_BATCH_MAX = 500
_RETRY_S = 1
# In a new namespace pods are refused until a controller has made the default ServiceAccount.
_ACCOUNT_TRIES = 20
_log = logging.getLogger(__name__)

Unwanted = Callable[[SharePods], Awaitable[tuple[PodState, ...] | None]]
"""The states in which a share's pods are to be deleted. None if its attempt is over, and all are."""


class CellPods:
    """It lasts as long as one connection to the cell."""

    def __init__(
        self, parent: Parent, cluster: Cluster, unwanted: Unwanted, on_change: Callable[[set[str]], None]
    ) -> None:
        self.informer = PodInformer(parent.identity, self._changed)
        self.is_direct = cluster.direct
        self._parent, self._cluster, self._unwanted, self._on_change = parent, cluster, unwanted, on_change
        self._writer = cluster.writer()
        self._to_sweep: set[str] = set()
        self._woken = asyncio.Event()

    async def run(self) -> None:
        sweeper = asyncio.create_task(self._sweep())
        selector = f"{names.PARENT}={self._parent.identity}"
        watch = asyncio.create_task(self._cluster.labelled_watch(kinds.PODS, self.informer, selector))
        try:
            for ended in (await asyncio.wait((sweeper, watch), return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        finally:
            sweeper.cancel()
            watch.cancel()

    def sweep_soon(self, job_keys: Iterable[str]) -> None:
        self._to_sweep.update(job_keys)
        self._woken.set()

    async def create(self, pods: SharePods, maker: PodMaker, indexes: Iterable[int]) -> None:
        """Returns when each exists, or the cell has refused one: `pods.ending` then says so."""
        tries = 0
        while not pods.ending:
            unseen, failed = (index for index in indexes if pods.state(index) == PodState.UNSEEN), []
            while self._parent.is_leading() and (batch := list(islice(unseen, self._batch_size))):
                keys, values = zip(*map(maker.make, batch), strict=True)
                results = await results_of(partial(self._writer.create, kinds.PODS, keys, values))
                if refusal := _refusal(results.failures.values(), tries):
                    message = f"cell {pods.share.cell} refused a pod: {refusal[:1000]}"
                    pods.ending = pods.ending or Ending("FailedCreate", message, Cost.PAUSE, pods.share.cell)
                    self._on_change({pods.job_key})
                    return
                # A conflict may be a quota's, so only the watch can tell that a pod exists.
                failed += [batch[at] for at in results.failures]
            if not (indexes := [*failed, *unseen]):
                return
            tries += 1
            await self._parent.clock.sleep(_RETRY_S)

    @property
    def _batch_size(self) -> int:
        return min(_BATCH_MAX, max(1, self._writer.room))

    def _changed(self, job_keys: set[str]) -> None:
        self.sweep_soon(job_keys)
        self._on_change(job_keys)

    async def _sweep(self) -> None:
        await self.informer.wait_for_sync()
        while True:
            await self._woken.wait()
            self._woken.clear()
            due, self._to_sweep, failed = self._to_sweep, set(), set()
            for name, pods in list(self.informer.shares.items()):
                try:
                    if pods.job_key in due and await self._sweep_share(pods):
                        del self.informer.shares[name]
                except ClusterError as error:
                    _log.debug("cannot delete pods of Job %s: %s", pods.job_key, error)
                    failed.add(pods.job_key)
            if failed:
                self._parent.clock.call_later(_RETRY_S, self.sweep_soon, failed)

    async def _sweep_share(self, pods: SharePods) -> bool:
        """Returns whether the share can be forgotten."""
        states = await self._unwanted(pods)
        doomed = [one for one in PRESENT if one is not PodState.TERMINATING] if states is None else states
        indexes = pods.indexes(*doomed) if pods.count(*doomed) else iter(())
        while batch := list(islice(indexes, self._batch_size)):
            keys = list(map(pods.key, batch))
            results = await results_of(partial(self._writer.delete, kinds.PODS, keys, [""] * len(keys)))
            for at, index in enumerate(batch):
                if (failure := results.failures.get(at)) and failure.outcome is not Outcome.NOT_FOUND:
                    raise ClusterError(*failure)
                if pods.state(index) in doomed:
                    pods.set(index, PodState.GONE if failure else PodState.TERMINATING)
        return states is None and not pods.count(*PRESENT)


def _refusal(failures: Iterable[Failure], tries: int) -> str:
    for outcome, message in failures:
        is_early = tries < _ACCOUNT_TRIES and "serviceaccount" in message and "not found" in message
        if outcome in (Outcome.REFUSED, Outcome.NOT_FOUND) and not is_early:
            return message
    return ""
