"""What is known of one Deployment in one cell."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from meganode.cells import names
from meganode.kube.types import objects_pb2 as pb

PLACED = "Placed"  # The condition that says whether every replica has a cell that can run it.
TIMED_OUT = "ProgressDeadlineExceeded"  # The one reason that makes `kubectl rollout status` fail.
BAKING = "Baking"
_TEXT_MAX = 400
_FAILING = {
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
}


def brief(text: str) -> str:
    """A cell's words, cut to what a status has room for."""
    return text if len(text) <= _TEXT_MAX else text[: _TEXT_MAX - 4] + " ..."


@dataclass(frozen=True)
class Copy:
    """The Deployment in the cell."""

    template: str
    desired: int
    is_observed: bool = True
    replicas: int = 0
    updated: int = 0
    ready: int = 0
    available: int = 0
    failure: str = ""  # Why it cannot create its pods.
    # Only in a cell that is itself a parent, and has waves of its own.
    halted: str = ""
    is_baking: bool = False

    @classmethod
    def of(cls, deployment: pb.Deployment) -> "Copy":
        status = deployment.status
        said = {(one.type, one.status): one.message or one.reason for one in status.conditions}
        reasons = {one.reason: one.message or one.reason for one in status.conditions}
        return cls(
            deployment.metadata.annotations.get(names.TEMPLATE, ""),
            deployment.spec.replicas,
            status.observedGeneration >= deployment.metadata.generation,
            status.replicas,
            status.updatedReplicas,
            status.readyReplicas,
            status.availableReplicas,
            brief(said.get(("ReplicaFailure", "True")) or said.get((PLACED, "False"), "")),
            brief(reasons.get(TIMED_OUT, "")) if names.SHARES in deployment.metadata.annotations else "",
            BAKING in reasons,
        )

    @property
    def is_complete(self) -> bool:
        return self.is_observed and self.desired == self.replicas == self.updated == self.available

    @property
    def progress(self) -> int:
        """It grows as new pods are created, become ready and become available, and as old ones go."""
        old = self.replicas - self.updated
        return self.updated + max(0, self.ready - old) + max(0, self.available - old)

    def progress_within(self, replicas: int) -> int:
        """What will remain of it once the copy is scaled."""
        return min(self.progress, 3 * replicas)


@dataclass
class Pods:
    """The pods of one template, summed up."""

    count: int = 0
    bound: int = 0
    created_by: int = 0
    restarts: int = 0  # A pod that has failed for good counts as one.
    unschedulable: int = 0
    why_unschedulable: str = ""
    failing: int = 0
    why_failing: str = ""
    stranded: int = 0  # Those whose node has stopped answering.
    relapsed: int = 0  # Those that were there when the bake began, and are not ready now.

    def add(self, pod: pb.Pod, baked_by: int) -> None:
        name, status = pod.metadata.name, pod.status
        containers = [*status.initContainerStatuses, *status.containerStatuses]
        self.restarts += sum(container.restartCount for container in containers)
        if status.phase in ("Failed", "Succeeded"):
            self.restarts += 1
            return
        created = pod.metadata.creationTimestamp.seconds
        conditions = {condition.type: condition for condition in status.conditions}
        holding = {condition.type for condition in status.conditions if condition.status == "True"}
        is_ready = "Ready" in holding
        self.count += 1
        self.bound += bool(pod.spec.nodeName)
        self.created_by = max(self.created_by, created)
        self.relapsed += status.phase == "Running" and not is_ready and created <= baked_by
        # The node controller changes only Ready, where a kubelet would change both.
        self.stranded += not is_ready and "ContainersReady" in holding and not pod.spec.readinessGates
        scheduled = conditions.get("PodScheduled")
        if scheduled and scheduled.reason == "Unschedulable" and not status.nominatedNodeName:
            self.unschedulable += 1
            self.why_unschedulable = self.why_unschedulable or brief(scheduled.message)
        if waiting := next((c.state.waiting for c in containers if c.state.waiting.reason in _FAILING), None):
            self.failing += 1
            why = f"pod {name} is in {waiting.reason}: {waiting.message}".removesuffix(": ")
            self.why_failing = self.why_failing or brief(why)


@dataclass
class Observation:
    labels: Mapping[str, str] = field(default_factory=dict)
    is_reachable: bool = True
    is_lost: bool = False
    is_cordoned: bool = False
    is_draining: bool = False
    closed: str = ""  # Why it would take nothing in this namespace.
    refusal: str = ""  # Why it has not taken what was last written.
    warning: str = ""  # About what it has taken, such as a Service whose name is in use.
    is_delivered: bool = True
    copy: Copy | None = None  # As last seen, if the cell is not reachable.
    # The rest is asked for only when a decision needs it.
    pods: Pods | None = None
    capacity: int | None = None  # The cell's offer, and the replicas that hold room there already.
    why_full: str = ""

    @property
    def available(self) -> int:
        return min(self.copy.available, self.copy.desired) if self.copy and self.is_reachable else 0


Observations = Mapping[str, Observation]
