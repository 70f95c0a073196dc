"""Whether a cell runs its share, and if not, whether to go on waiting."""

from typing import NamedTuple

from meganode.cells.deployments.observations import Copy, Observation, Observations
from meganode.cells.deployments.state import Share, State

# How long a cell may make no progress while its pods are unschedulable or failing. Both often pass.
PATIENCE_S = 15
# How long pods that have a node get to recover on it.
_RECOVERY_S = 60
# Even a refusal gets a moment: a quota's condition comes before the count of the pods that it let through.
_SETTLING_S = 2
_BACKOFF_S = 30


class Stuck(NamedTuple):
    started: int
    reason: str
    backoff_s: float = _BACKOFF_S


def tolerated(share: Share) -> int:
    """How many pods may be unhealthy. Among thousands, some always are."""
    return share.replicas // 100


def current_copy(share: Share, cell: Observation) -> Copy | None:
    """The cell's copy, if its status is about this very share."""
    copy = cell.copy
    if cell.is_reachable and copy and copy.is_observed and share.observed:
        return copy if (copy.template, copy.desired) == (share.template, share.wanted) else None
    return None


def is_rolled_out(share: Share, cell: Observation) -> bool:
    copy = current_copy(share, cell)
    return copy is not None and copy.replicas == copy.updated and is_serving(share, cell)


def is_serving(share: Share, cell: Observation) -> bool:
    return cell.available >= share.replicas - tolerated(share)


def waited_s(share: Share, now: float) -> float:
    return 0 if share.waiting_since is None else now - share.waiting_since


def track_progress(state: State, cells: Observations, now: float) -> None:
    for name, share in state.shares.items():
        cell = cells[name]
        if cell.is_reachable and cell.is_delivered and cell.copy and cell.copy.is_observed:
            share.observed |= cell.copy.template == share.template
        copy = current_copy(share, cell)
        if copy and copy.replicas <= share.wanted:
            share.was_lost = False
        if copy and copy.is_complete:
            if share.waiting_since is not None and copy.progress > share.progress:
                state.note_progress(now)
            share.waiting_since, share.progress = None, 0
        elif share.waiting_since is None:
            share.waiting_since, share.progress = now, copy.progress if copy else 0
        elif copy and (copy.progress > share.progress or (copy.is_baking and waited_s(share, now) >= 1)):
            share.waiting_since, share.progress = now, max(share.progress, copy.progress)
            state.note_progress(now)


def stuck(name: str, state: State, cells: Observations, deadline_s: float, now: float) -> Stuck | None:
    """Whether the cell cannot start its whole share, for a reason that another cell may not have."""
    share, cell = state.shares[name], cells[name]
    # In a wave the template is the suspect, and moving its replicas would hide that. A cell with no copy
    # runs nothing to judge it by, and may refuse any template.
    if not cell.is_reachable or (state.wave and state.wave.cell == name and cell.copy):
        return None
    copy, pods, waited = current_copy(share, cell), cell.pods, waited_s(share, now)
    if waited < _SETTLING_S:
        return None
    if cell.refusal:
        return Stuck(cell.copy.desired if cell.copy else 0, cell.refusal)
    if copy is None or copy.updated < copy.replicas:
        return None
    if copy.failure:
        return Stuck(copy.replicas, copy.failure)
    if pods and pods.unschedulable and waited >= PATIENCE_S:
        return Stuck(max(copy.available, copy.replicas - pods.unschedulable), pods.why_unschedulable)
    if pods and pods.stranded and waited >= _RECOVERY_S:
        reason = f"{pods.stranded} pods are on nodes that are not ready"
        return Stuck(max(copy.available, copy.replicas - pods.stranded), reason)
    runs_elsewhere = any(
        other.replicas and other.template == share.template and is_rolled_out(other, cells[other_name])
        for other_name, other in state.shares.items()
        if other_name != name
    )
    if runs_elsewhere and pods and pods.failing and waited >= _RECOVERY_S:
        return Stuck(max(copy.available, copy.replicas - pods.failing), pods.why_failing, deadline_s)
    if runs_elsewhere and waited >= deadline_s:
        reason = f"its pods did not become available in {deadline_s:g} s"
        return Stuck(copy.available, reason, 2 * deadline_s)
    return None
