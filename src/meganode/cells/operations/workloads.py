"""The parent's Deployments and Jobs, in the few terms that an operator's commands need."""

from dataclasses import dataclass, field

from meganode.cells.deployments.observations import PLACED, TIMED_OUT
from meganode.cells.deployments.state import state_of
from meganode.cells.jobs.attempt import State, attempt_of
from meganode.cells.jobs.status import RESERVED
from meganode.kube.types import objects_pb2 as pb


@dataclass(frozen=True)
class Wave:
    revision: int
    state: str  # RollingOut, Baking, Paused or Halted
    cell: str
    done: list[str]


@dataclass(frozen=True)
class Workload:
    """Its fields are those of `cells status -o json`."""

    kind: str
    namespace: str
    name: str
    state: str
    wanted: int
    ready: int
    # Pods by cell, with those that are about to leave it. A cell stays listed until they have gone.
    shares: dict[str, int] = field(default_factory=dict)
    problem: str = ""
    wave: Wave | None = None


def name_of(workload: pb.Deployment | pb.Job) -> str:
    return f"{type(workload).__name__} {workload.metadata.namespace}/{workload.metadata.name}"


def is_observed(deployment: pb.Deployment) -> bool:
    return deployment.status.observedGeneration >= deployment.metadata.generation


def why_unplaced(workload: pb.Deployment | pb.Job) -> str:
    for condition in workload.status.conditions:
        if condition.type in (PLACED, RESERVED) and condition.status == "False":
            return condition.message or condition.reason
    return ""


def of_deployment(deployment: pb.Deployment) -> Workload:
    metadata, status, record = deployment.metadata, deployment.status, state_of(deployment)
    stalled = next((one.message for one in status.conditions if one.reason == TIMED_OUT), "")
    unplaced, wave = why_unplaced(deployment), None
    if record.wave:
        state = "Paused" if record.paused else "Baking" if record.wave.bake else "RollingOut"
        state = "Halted" if record.wave.halted else state
        wave = Wave(record.revision, state, record.wave.cell, record.wave.done)
    elif not is_observed(deployment):
        state = "Pending"
    elif stalled or unplaced:
        state = "Stalled" if stalled else "Unplaced"
    else:
        is_moving = any(share.leaving for share in record.shares.values())
        is_available = status.availableReplicas >= deployment.spec.replicas
        state = "Moving" if is_moving else "Available" if is_available else "Progressing"
    return Workload(
        "Deployment",
        metadata.namespace,
        metadata.name,
        state,
        deployment.spec.replicas,
        status.readyReplicas,
        {cell: share.wanted for cell, share in sorted(record.shares.items())},
        stalled or unplaced,
        wave,
    )


def of_job(job: pb.Job) -> Workload:
    attempt, spec = attempt_of(job), job.spec
    state = attempt.state if attempt else State.WAITING
    is_placed = attempt and (attempt.is_live or state is State.STOPPING)
    failure = next((one.message for one in job.status.conditions if one.type == "Failed"), "")
    return Workload(
        "Job",
        job.metadata.namespace,
        job.metadata.name,
        "Suspended" if spec.suspend and state is State.WAITING else state.value,
        min(spec.parallelism, spec.completions) if spec.HasField("completions") else spec.parallelism,
        job.status.ready,
        {share.cell: share.count for share in attempt.shares} if attempt and is_placed else {},
        failure or why_unplaced(job),
    )
