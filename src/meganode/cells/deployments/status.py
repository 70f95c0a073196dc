"""Adds up the cells' statuses, to the status that kubectl expects of a Deployment.

`kubectl rollout status` succeeds when replicas, updatedReplicas and availableReplicas have all reached
spec.replicas, and reads no condition but to fail. So it is the counts that must never be early.
"""

from typing import NamedTuple

from meganode.cells import names
from meganode.cells.deployments.observations import BAKING, PLACED, TIMED_OUT, Observations
from meganode.cells.deployments.revisions import REVISION
from meganode.cells.deployments.state import CONDITION, State
from meganode.kube.types import objects_pb2 as pb


class Counts(NamedTuple):
    replicas: int = 0
    updated: int = 0
    ready: int = 0
    available: int = 0


class Problem(NamedTuple):
    reason: str
    message: str
    # Whether the spec asks for a change that is not being made.
    blocks: bool = False


def _add_up(state: State, cells: Observations, template: str) -> Counts:
    """A cell counts for no more than it should have, so a replica that has moved is not counted twice."""
    parts = [Counts()]
    for name, share in state.shares.items():
        cell, copy = cells[name], cells[name].copy
        if not cell.is_reachable:
            # Its pods may well exist, but nothing can be said for them.
            last_seen = copy.replicas if copy and not share.was_lost else 0
            parts.append(Counts(replicas=max(share.wanted, last_seen)))
        elif copy:
            most = min(share.wanted, copy.desired, copy.replicas)
            is_updated = share.observed and share.template == copy.template == template
            # Where the surplus is hidden, old pods must still keep the rollout from looking complete.
            updated = most - (copy.replicas - copy.updated) if share.was_lost else copy.updated
            parts.append(
                Counts(
                    most if share.was_lost else copy.replicas,
                    min(most, max(0, updated)) if is_updated else 0,
                    min(most, copy.ready),
                    min(most, copy.ready, copy.available),
                )
            )
    return Counts(*map(sum, zip(*parts, strict=True)))


def shares_text(state: State) -> str:
    return ",".join(f"{name}={one.replicas}" for name, one in sorted(state.shares.items()) if one.replicas)


def report(
    deployment: pb.Deployment,
    state: State,
    cells: Observations,
    template: str,
    problem: Problem | None,
    deadline_s: float,
    now: float,
) -> pb.Deployment:
    """The Deployment with its new status. Annotations that are written with it move no generation."""
    counts, result = _add_up(state, cells, template), pb.Deployment()
    result.CopyFrom(deployment)
    status, wanted = result.status, deployment.spec.replicas
    status.observedGeneration = deployment.metadata.generation
    status.replicas, status.updatedReplicas, status.readyReplicas, status.availableReplicas = counts
    status.unavailableReplicas = max(0, wanted - counts.available)
    if state.revision:
        result.metadata.annotations[REVISION] = str(state.revision)
    result.metadata.annotations[names.SHARES] = shares_text(state)

    if counts.available >= wanted - _max_unavailable(deployment.spec):
        available = "True", "MinimumReplicasAvailable", "Deployment has minimum availability."
    else:
        available = "False", "MinimumReplicasUnavailable", "Deployment does not have minimum availability."
    if counts.replicas == counts.updated == counts.available == wanted and not state.wave:
        state.progressed_at = None
    _set(status, now, "Available", *available)
    _set(status, now, "Progressing", *_progressing(state, problem, deadline_s, now))
    if problem:
        _set(status, now, PLACED, "False", problem.reason, problem.message)
    else:
        warnings = (f"in cell {name}, {cells[name].warning}" for name in state.shares if cells[name].warning)
        message = "; ".join([shares_text(state) or "There are no replicas.", *sorted(warnings)])
        _set(status, now, PLACED, "True", "ReplicasPlaced", message)
    _set(status, now, CONDITION, "True", "Recorded", state.encode())
    return result


def _progressing(
    state: State, problem: Problem | None, deadline_s: float, now: float
) -> tuple[str, str, str]:
    wave, revision = state.wave, f"Revision {state.revision}"
    if problem and problem.blocks:
        return "False", TIMED_OUT, f"The change is not being made: {problem.message}"
    if wave and wave.halted:
        return "False", TIMED_OUT, f"{revision} has halted {wave.halted}"
    if state.paused:
        return "Unknown", "DeploymentPaused", "Deployment is paused"
    if state.progressed_at is None:
        return "True", "NewReplicaSetAvailable", f"{revision} has been rolled out."
    if wave and wave.bake:
        return "True", BAKING, f"{revision} is baking in cell {wave.cell}."
    # The wave has its own deadline in a cell. With no replicas, it has nothing to do.
    if now >= state.progressed_at + deadline_s and not (wave and (wave.cell or not state.replicas)):
        message = (
            f"{revision} has made no progress for {deadline_s:g} s. {problem.message if problem else ''}"
        )
        return "False", TIMED_OUT, message.rstrip()
    where = f" in cell {wave.cell}" if wave and wave.cell else ""
    return "True", "ReplicaSetUpdated", f"{revision} is rolling out{where}."


def _max_unavailable(spec: pb.DeploymentSpec) -> int:
    """As the Deployment controller reckons it."""
    if spec.strategy.type == "Recreate" or not spec.replicas:
        return 0

    def hundredths(limit: pb.IntOrString) -> int:
        return int(limit.strVal.removesuffix("%")) * spec.replicas if limit.type else limit.intVal * 100

    limits = spec.strategy.rollingUpdate
    return min(
        spec.replicas, hundredths(limits.maxUnavailable) // 100 or int(not hundredths(limits.maxSurge))
    )


def _set(status: pb.DeploymentStatus, now: float, kind: str, holds: str, reason: str, message: str) -> None:
    condition = next((one for one in status.conditions if one.type == kind), None)
    condition = condition or status.conditions.add(type=kind)
    if condition.status != holds:
        condition.lastTransitionTime.seconds = int(now)
    if (condition.status, condition.reason, condition.message) != (holds, reason, message):
        condition.status, condition.reason, condition.message = holds, reason, message
        condition.lastUpdateTime.seconds = int(now)
