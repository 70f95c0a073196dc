"""One pass over one Deployment: observe, decide, write the decision to the parent, and only then act."""

from copy import deepcopy

from meganode.cells import names
from meganode.cells.cell import State as CellState
from meganode.cells.deployments import health, intent, policy, revisions, status, waves
from meganode.cells.deployments.events import events_between
from meganode.cells.deployments.history import History
from meganode.cells.deployments.observations import Copy, Observation, brief
from meganode.cells.deployments.placement import Placement, why_excluded
from meganode.cells.deployments.state import State, state_of
from meganode.cells.deployments.survey import Survey
from meganode.cells.parent import Parent
from meganode.cells.propagation.shares import KEEP, DeliveryState, Share
from meganode.kube.client.cluster import ClusterError, Outcome
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb

_POLL_S = 1
# How long a cell that is Ready may take to list its copies, before decisions are made without it.
_LISTING_S = 5
_DEADLINE_DEFAULT_S = 600


class Reconciler:
    def __init__(self, parent: Parent, history: History, key: str, uid: str) -> None:
        self.uid = uid
        self._parent, self._history, self._key = parent, history, key
        self._survey = Survey(parent)
        self._written_version = 0
        self._connected_at: float | None = None
        self._unlisted_since: float | None = None

    async def reconcile(self, connected_at: float | None) -> float | None:
        """Returns how soon to come again, if nothing changes before.

        `connected_at` is since when this process has been able to reach at least one cell.
        """
        parent, key = self._parent, self._key
        deployment, version = parent.deployments.objects[key], parent.deployments.versions[key]
        if version < self._written_version:
            return None  # The watch will bring what we wrote.
        if self._awaits_listing():
            return _POLL_S / 4
        state, now = state_of(deployment), self._now()
        deadline_s = deployment.spec.progressDeadlineSeconds or _DEADLINE_DEFAULT_S
        cells = self._observe(deployment, state)
        if connected_at not in (None, self._connected_at):
            state.restart_deadlines(now)

        template = revisions.hash_of(deployment, self._history.of(key, self.uid))
        intent.adopt(state, cells, template)
        state, problem = await self._accept(deployment, state, template, now)
        steering = policy.parse(state.annotations)
        bake_s = parent.settings.bake_time_s if steering.bake_s is None else steering.bake_s
        templates = self._templates(deployment, template, cells)

        health.track_progress(state, cells, now)
        await self._survey.fill_in_pods(deployment, state, cells, bake_s, deadline_s)
        if connected_at is not None:
            waves.judge(state, cells, bake_s, deadline_s, now)
        excluded = {name: why for name, cell in cells.items() if (why := why_excluded(name, cell, steering))}
        # A cell that placement may empty joins the wave only afterwards, if it still has replicas.
        may_empty_any = state.rebalance or state.unplaced < 0
        waves.advance(state, cells, now, avoided=cells if may_empty_any else excluded)
        placement = Placement(state, steering, cells, deadline_s, now, key)
        if placement.needs_offers:
            asked = {name: templates.get(state.template_for(name)) for name in placement.candidates}
            await self._survey.fill_in_capacities(deployment, state, cells, asked)
        moves = placement.decide()
        waves.halt_if_emptied(state, cells, excluded)
        waves.advance(state, cells, now)
        if problem is None and (no_room := placement.problem()):
            problem = status.Problem("NoRoom", no_room)

        reported = status.report(deployment, state, cells, template, problem, deadline_s, now)
        await self._write(deployment, version, reported)
        self._connected_at = connected_at
        for note in moves:
            parent.record(kinds.DEPLOYMENTS, deployment.metadata, "ReplicasMoved", note, warning=True)
        self._deliver(deployment, state, templates)
        await self._history.trim(key, deployment, state)

        is_waiting = any(share.waiting_since is not None for share in state.shares.values())
        if state.wave and not (state.wave.halted or state.paused):
            return _POLL_S
        return 2 * _POLL_S if is_waiting or problem or state.progressed_at is not None else None

    def _now(self) -> float:
        return round(self._parent.clock.time(), 3)

    def _awaits_listing(self) -> bool:
        """Without this, each restart would report for a moment that nothing is available."""
        parent = self._parent
        ready = (name for name, cell in parent.inventory.cells.items() if cell.state is CellState.READY)
        if all(parent.propagator.delivery(self.uid, n).state is not DeliveryState.UNKNOWN for n in ready):
            self._unlisted_since = None
            return False
        self._unlisted_since = self._unlisted_since or self._now()
        return self._now() < self._unlisted_since + _LISTING_S

    def _observe(self, deployment: pb.Deployment, state: State) -> dict[str, Observation]:
        parent = self._parent
        cells = {name: Observation(is_reachable=False, is_lost=True) for name in state.shares}
        for name, cell in parent.inventory.cells.items():
            delivery = parent.propagator.delivery(self.uid, name)
            copy = delivery.copies.get((kinds.DEPLOYMENTS, self._key))
            cells[name] = Observation(
                labels=cell.labels,
                is_reachable=cell.state is CellState.READY and delivery.state is not DeliveryState.UNKNOWN,
                is_lost=cell.state is CellState.LOST,
                is_cordoned=cell.cordoned,
                is_draining=cell.draining,
                closed=brief(parent.propagator.refusal(deployment.metadata.namespace, name)),
                refusal=brief(delivery.problem) if delivery.state is DeliveryState.BLOCKED else "",
                warning=brief(delivery.problem) if delivery.state is DeliveryState.APPLIED else "",
                is_delivered=delivery.state is not DeliveryState.PENDING,
                copy=Copy.of(copy) if copy and not copy.metadata.HasField("deletionTimestamp") else None,
            )
        return cells

    async def _accept(
        self, deployment: pb.Deployment, state: State, template: str, now: float
    ) -> tuple[State, status.Problem | None]:
        """A template goes to no cell before it is kept in a ReplicaSet."""
        accepted = deepcopy(state)
        problem = intent.accept(accepted, deployment, template, self._parent.inventory.cells, now)
        try:
            await self._history.record(self._key, deployment, accepted, template)
        except ClusterError as error:
            if error.outcome is not Outcome.REFUSED:
                raise
            if accepted.target != state.target:
                why = f"the parent refuses the ReplicaSet for this revision: {brief(str(error))}"
                return state, status.Problem("ReplicaSetCreateError", why, blocks=True)
        return accepted, problem

    def _templates(
        self, deployment: pb.Deployment, template: str, cells: dict[str, Observation]
    ) -> dict[str, pb.PodTemplateSpec]:
        """By hash. If someone has deleted a ReplicaSet, a cell may still have its template."""
        deliveries = (self._parent.propagator.delivery(self.uid, name) for name in cells if cells[name].copy)
        copies = (copy for one in deliveries for copy in one.copies.values())
        owners = {copy.metadata.annotations.get(names.TEMPLATE, ""): copy for copy in copies}
        owners |= {**self._history.of(self._key, self.uid), template: deployment}
        return {known: revisions.template_of(owner) for known, owner in owners.items()}

    async def _write(self, before: pb.Deployment, version: int, after: pb.Deployment) -> None:
        """It names the version that was read, so a leader that has been replaced decides nothing."""
        parent = self._parent
        if after == before:
            if parent.deployments.versions.get(self._key) != version:
                raise ClusterError(Outcome.CONFLICT, "it has changed")
            return
        self._written_version = await parent.cluster.update(
            kinds.DEPLOYMENTS, self._key, version, after.SerializeToString(), status=True
        )
        for reason, note, is_warning in events_between(before, after):
            parent.record(kinds.DEPLOYMENTS, before.metadata, reason, note, warning=is_warning)

    def _deliver(
        self, deployment: pb.Deployment, state: State, templates: dict[str, pb.PodTemplateSpec]
    ) -> None:
        shares = dict.fromkeys(state.shares, KEEP)
        for name, share in state.shares.items():
            if template := templates.get(share.template):
                shares[name] = Share(
                    [(kinds.DEPLOYMENTS, intent.copy_for(name, deployment, state, template))]
                )
        self._parent.propagator.want(kinds.DEPLOYMENTS, deployment.metadata, shares)
