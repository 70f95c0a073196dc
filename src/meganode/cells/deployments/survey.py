"""Asks the cells what a Deployment's status does not tell: the state of its pods, and the room for more."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from meganode.cells.deployments import health
from meganode.cells.deployments.observations import Observation, Observations, Pods, brief
from meganode.cells.deployments.revisions import HASH_LABEL
from meganode.cells.deployments.state import State
from meganode.cells.parent import Parent
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome
from meganode.kube.types import kinds, selectors
from meganode.kube.types import objects_pb2 as pb
from meganode.rpc.status import Code, RpcError
from meganode.scheduler.offers.calls import PODS_MAX, Template

# How long an answer is good for, and how long a cell has to give it. Both grow with the pods to be listed.
_FRESH_S = 4
_TIMEOUT_S = 5
_PODS_PER_S = 1000
_RETRY_S = 0.5


class _Listing(NamedTuple):
    at: float
    pods: Pods | None


class _Capacity(NamedTuple):
    at: float
    replicas: int | None
    why_full: str


class Survey:
    """For one Deployment. It lists pods only in a cell that is baking or makes no progress."""

    def __init__(self, parent: Parent) -> None:
        self._parent, self._clock = parent, parent.clock
        self._listings: dict[str, _Listing] = {}
        self._capacities: dict[str, _Capacity] = {}
        self._asked_for: object = None

    async def fill_in_pods(
        self, deployment: pb.Deployment, state: State, cells: Observations, bake_s: float, deadline_s: float
    ) -> None:
        wave, now = state.wave, self._clock.time()
        earlier, self._listings = self._listings, {}

        async def look(name: str) -> None:
            share, cell = state.shares[name], cells[name]
            is_judged = wave is not None and wave.cell == name and share.replicas > 0
            bake = wave.bake if wave and is_judged else None
            is_rolled_out = is_judged and health.is_rolled_out(share, cell)
            is_slow = health.waited_s(share, now) >= min(health.PATIENCE_S, deadline_s)
            if not (bake or is_rolled_out or is_slow) or (
                wave and is_judged and (wave.halted or state.paused)
            ):
                return
            # A bake begins and ends on a new list.
            is_decisive = is_rolled_out and (bake is None or now >= bake.since + bake_s)
            oldest = max(now - _FRESH_S - share.wanted / _PODS_PER_S, share.waiting_since or 0)
            listing = earlier.get(name)
            if listing is None or listing.at < oldest or is_decisive:
                groups = await self._list(name, deployment, cell, bake.created_by if bake else 0)
                listing = _Listing(now, None if groups is None else _newest(groups, cell))
            self._listings[name], cell.pods = listing, listing.pods

        await asyncio.gather(
            *(look(n) for n, one in state.shares.items() if health.current_copy(one, cells[n]))
        )

    async def fill_in_capacities(
        self,
        deployment: pb.Deployment,
        state: State,
        cells: Observations,
        templates: Mapping[str, pb.PodTemplateSpec | None],
    ) -> None:
        """`templates` has, for each cell to ask, the one that a new replica would have there."""
        shares = {name: share.replicas for name, share in state.shares.items()}
        if (question := (deployment.metadata.generation, state.stable, shares)) != self._asked_for:
            self._asked_for, self._capacities = question, {}

        async def ask(name: str, template: pb.PodTemplateSpec | None) -> None:
            known = self._capacities.get(name)
            if known is None or self._clock.time() >= known.at + _FRESH_S:
                # A scheduler that is just starting is waited for once, or the others would get its share.
                is_patient = known is None or known.replicas is not None
                # In this order, a pod that is bound meanwhile is not counted twice.
                held = await self._held(name, deployment, cells[name])
                offered, why = await self._offer(name, deployment, template, is_patient)
                count = None if offered is None else offered + held
                known = self._capacities[name] = _Capacity(self._clock.time(), count, brief(why))
            cells[name].capacity, cells[name].why_full = known.replicas, known.why_full

        await asyncio.gather(*(ask(name, template) for name, template in templates.items()))

    async def _held(self, name: str, deployment: pb.Deployment, seen: Observation) -> int:
        """The room that the Deployment's own pods have."""
        if (copy := seen.copy) is None:
            return 0
        groups = None if copy.is_complete else await self._list(name, deployment, seen, 0)
        return min(copy.desired, max(copy.ready, sum(pods.bound for pods in groups or ())))

    async def _offer(
        self, name: str, deployment: pb.Deployment, template: pb.PodTemplateSpec | None, is_patient: bool
    ) -> tuple[int | None, str]:
        if template is None:
            return None, "the ReplicaSet with its template has been deleted"
        problem = f"no answer in {_TIMEOUT_S} s"
        try:
            async with self._clock.timeout(_TIMEOUT_S):
                while (cell := self._parent.inventory.cells.get(name)) and cell.offers:
                    try:
                        shape = Template.of(deployment.metadata.namespace, template)
                        offer = await cell.offers.offer(shape, PODS_MAX)
                        return offer.count, offer.message
                    except RpcError as error:
                        problem = str(error)
                        if error.code is Code.INVALID_ARGUMENT or not is_patient:
                            break
                    await self._clock.sleep(_RETRY_S)
                else:
                    problem = "its Secret does not say where to ask"
        except TimeoutError:
            pass
        return None, f"it made no offer: {problem}"

    async def _list(
        self, name: str, deployment: pb.Deployment, seen: Observation, baked_by: int
    ) -> list[Pods] | None:
        """The pods of each template, or None if the cell does not answer."""
        cell = self._parent.inventory.cells.get(name)
        if cell is None or cell.cluster is None:
            return None
        try:
            async with self._clock.timeout(
                _TIMEOUT_S + (seen.copy.replicas if seen.copy else 0) / _PODS_PER_S
            ):
                return await _sum_up(cell.cluster, deployment, baked_by)
        except TimeoutError:
            return None
        except ClusterError as error:
            # A cell that does not show its pods is judged by the Deployment's status alone.
            return [] if error.outcome is Outcome.REFUSED else None


async def _sum_up(cluster: Cluster, deployment: pb.Deployment, baked_by: int) -> list[Pods]:
    metadata, selector = deployment.metadata, selectors.from_label_selector(deployment.spec.selector)
    hint = ",".join(
        f"{key} in ({','.join(values)})" for key, operator, values in selector if operator == "In"
    )
    groups: defaultdict[str, Pods] = defaultdict(Pods)
    async for page in cluster.labelled_pages(kinds.PODS, hint, namespace=metadata.namespace):
        for pod in (pb.Pod.FromString(value or b"") for value in page.values):
            labels = pod.metadata.labels
            template = labels.get(HASH_LABEL)
            # A ReplicaSet has its Deployment's name, cut short if need be, and the hash.
            owners = (one.name.removesuffix(f"-{template}") for one in pod.metadata.ownerReferences)
            is_own = any(owner[:200] == metadata.name[:200] for owner in owners)
            is_live = not pod.metadata.HasField("deletionTimestamp")
            if template and is_own and is_live and selectors.matches(selector, labels):
                groups[template].add(pod, baked_by)
    return list(groups.values())


def _newest(groups: list[Pods], cell: Observation) -> Pods:
    """Those of the copy's present template. The cell's hash for it is its own, so they go by their number."""
    if not (updated := cell.copy.updated if cell.copy else 0):
        return Pods()
    return max(groups, key=lambda pods: (pods.count == updated, pods.created_by), default=Pods())
