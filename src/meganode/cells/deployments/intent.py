"""Takes what the user asks for into the state, and makes from the state each cell's Deployment."""

from collections.abc import Collection

from meganode.cells import names
from meganode.cells.deployments import policy, waves
from meganode.cells.deployments.observations import Observations
from meganode.cells.deployments.state import Share, State
from meganode.cells.deployments.status import Problem
from meganode.cells.propagation.needs import unsupported_in
from meganode.cells.propagation.shares import copy_metadata
from meganode.kube.types import objects_pb2 as pb


def adopt(state: State, cells: Observations, template: str) -> None:
    """Rebuilds a state that was lost from the copies, so that no pod moves and no wave is skipped."""
    copies = {name: cell.copy for name, cell in cells.items() if cell.copy}
    if state.stable or not copies:
        return
    state.shares = {name: Share(copy.template, copy.desired) for name, copy in copies.items()}
    state.replicas = sum(copy.desired for copy in copies.values())
    proven = max(copies.values(), key=lambda one: (one.is_complete, one.template != template, one.available))
    state.stable = proven.template


def accept(
    state: State, deployment: pb.Deployment, template: str, cells: Collection[str], now: float
) -> Problem | None:
    """`template` is the hash of the Deployment's. If there is a problem, what was last accepted stands."""
    spec, annotations = deployment.spec, policy.annotations_of(deployment.metadata.annotations)
    waves.set_paused(state, spec.paused, now)
    is_changed = (spec.replicas, template) != (state.replicas, state.target)
    is_reweighted = annotations.get(names.WEIGHTS) != state.annotations.get(names.WEIGHTS)
    rebalanced = state.annotations.get(names.REBALANCE)
    try:
        # A copy from a parent above has annotations of that parent's, which are no user's mistakes.
        is_copy = names.PARENT in deployment.metadata.labels
        policy.parse(annotations if is_copy else deployment.metadata.annotations)
        # A cell that is removed later does not spoil the weights that name it.
        if is_reweighted:
            policy.check_cells(annotations, cells)
    except policy.PolicyError as error:
        return Problem("InvalidAnnotation", str(error), is_changed)
    if unsupported := unsupported_in(spec.template.spec):
        return Problem("Unsupported", unsupported, is_changed)
    if spec.paused and not state.stable:
        return None
    state.rebalance |= is_reweighted or annotations.get(names.REBALANCE) not in (None, rebalanced)
    if state.rebalance:
        state.backoffs = {}
    if spec.replicas != state.replicas:
        state.note_progress(now)
    state.replicas, state.annotations = spec.replicas, annotations
    if not spec.paused:
        waves.aim(state, template, now)
    return None


def copy_for(
    cell: str, deployment: pb.Deployment, state: State, template: pb.PodTemplateSpec
) -> pb.Deployment:
    share = state.shares[cell]
    copy = pb.Deployment(metadata=copy_metadata(deployment.metadata), spec=deployment.spec)
    copy.metadata.annotations[names.TEMPLATE] = share.template
    if names.BAKE_TIME in state.annotations:  # for a cell that is itself a parent
        copy.metadata.annotations[names.BAKE_TIME] = state.annotations[names.BAKE_TIME]
    copy.spec.template.CopyFrom(template)
    copy.spec.replicas = share.wanted
    # A copy that is created paused starts no pod, so only a rollout that is under way is paused.
    copy.spec.paused = bool(state.paused and state.wave and state.wave.cell == cell and share.observed)
    return copy
