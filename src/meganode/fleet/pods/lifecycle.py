"""Decides what a kubelet would do next with a pod. No I/O.

| The pod | The step |
|---|---|
| has no sandbox yet, and nothing sets it apart | START from a template; with a start delay, CREATE first |
| has a status that is out of date (see `sync.py`) | REPORT the new one |
| is up to date, and something will fall due or is in its way | WAIT |
| is being deleted, and has ended | DELETE |
"""

import math
from collections.abc import Callable

from meganode.errors import MeganodeError
from meganode.fleet import annotations
from meganode.fleet.nodes.taints import is_real_workload
from meganode.fleet.pods import chaos
from meganode.fleet.pods.behaviour import Behaviour
from meganode.fleet.pods.hooks import NO_OBSTACLES, Action, Obstacles, Reason, Step
from meganode.fleet.pods.moment import Moment
from meganode.fleet.pods.status import SANDBOX
from meganode.fleet.pods.sync import Kubelet, PodSync
from meganode.fleet.states import TEMPLATE_CONTAINERS_MAX
from meganode.fleet.timing import Timing
from meganode.kube.types import objects_pb2 as pb

_SIMULATED_REASON = "SimulatedNode"
_SIMULATED_MESSAGE = (
    "The node is simulated, and runs no containers. The pod is here because it tolerates every taint. Keep "
    f"it off nodes with the label {annotations.SIMULATED}, or tolerate that key by name to have it simulated."
)

NO_BEHAVIOUR = Behaviour("", pb.ObjectMeta(), Timing())


def next_step(
    key: str,
    value: bytes,
    kubelet: Kubelet,
    moment: Moment,
    tainted: bool = False,
    obstacles_of: Callable[[pb.Pod], Obstacles] = lambda _: NO_OBSTACLES,
) -> Step | None:
    """The step holds until the pod changes.

    `tainted` says that the pod's node has the taint that keeps real workloads off it.
    """
    pod = pb.Pod.FromString(value)
    status, deleting = pod.status, pod.metadata.HasField("deletionTimestamp")
    if status.phase in ("Succeeded", "Failed"):
        # With no grace left, only finalizers keep it.
        return Step(Action.DELETE) if deleting and pod.metadata.deletionGracePeriodSeconds else None
    is_new = status.phase != "Running" and not status.HasField("startTime")
    if tainted and is_new and not deleting and is_real_workload(pod):
        return _for_real_workload(pod, moment)
    obstacles = NO_OBSTACLES if deleting else obstacles_of(pod)
    if obstacles.undecided:
        return Step(Action.WAIT, math.inf)
    if is_new and obstacles.rejection:
        status.phase, status.startTime.seconds = "Failed", moment.second
        status.reason, status.message = obstacles.rejection
        status.observedGeneration = pod.metadata.generation
        return _report(pod)
    try:
        behaviour = Behaviour(key, pod.metadata, kubelet.timing)
        if deleting and not _has_noticed_deletion(pod, behaviour, moment):
            return Step(Action.WAIT, moment.next_at - moment.now)
        behaviour.check_names(pod.spec)
        is_plain = behaviour.starts_plainly and obstacles == NO_OBSTACLES and not kubelet.every_status
        if is_plain and not deleting and _fits_template(pod, is_new):
            delay_s = behaviour.start_delay_s(status.startTime.seconds or moment.second)
            return start(delay_s, status.startTime.seconds, moment)
        before = status.SerializeToString()
        sync = PodSync(pod, kubelet, behaviour, moment, obstacles)
        had_sandbox = sync.has_sandbox
        sync.run()
        if behaviour.failure and not deleting:
            chaos.fail_if_due(pod, sync, behaviour.failure, behaviour, moment)
    except MeganodeError as error:
        PodSync(pod, kubelet, NO_BEHAVIOUR, moment).fail(Reason("InvalidAnnotation", str(error)))
        return _report(pod)
    if status.SerializeToString() != before:
        return _report(pod, needs_addresses=sync.is_new or sync.has_sandbox > had_sandbox)
    if moment.next_at < math.inf or obstacles != NO_OBSTACLES:
        return Step(Action.WAIT, moment.next_at - moment.now)
    return None


def start(delay_s: float, start_time: int, moment: Moment) -> Step:
    """For a pod that starts from a template. Its start time is 0 until it has been reported."""
    if delay_s and not start_time:
        return Step(Action.CREATE)
    return Step(Action.START, moment.remaining_s(start_time, delay_s))


def _has_noticed_deletion(pod: pb.Pod, behaviour: Behaviour, moment: Moment) -> bool:
    grace_s = pod.metadata.deletionGracePeriodSeconds
    since = pod.metadata.deletionTimestamp.seconds - grace_s
    return moment.has_passed(since, behaviour.deletion_delay_s(grace_s, since))


def _fits_template(pod: pb.Pod, is_new: bool) -> bool:
    spec, status = pod.spec, pod.status
    if status.phase == "Running" or spec.activeDeadlineSeconds or spec.ephemeralContainers:
        return False
    if spec.readinessGates or len(spec.containers) + len(spec.initContainers) > TEMPLATE_CONTAINERS_MAX:
        return False
    is_creating = any(each.type == SANDBOX and each.status == "False" for each in status.conditions)
    return is_new or (is_creating and pod.metadata.generation <= 1)


def _for_real_workload(pod: pb.Pod, moment: Moment) -> Step | None:
    """For a real workload's pod that tolerates every taint. It runs nothing here, so it gets no address."""
    if any(owner.kind == "DaemonSet" for owner in pod.metadata.ownerReferences):
        # Left pending, it would hold up the DaemonSet's rollouts on the real nodes.
        PodSync(pod, Kubelet(), NO_BEHAVIOUR, moment).run()
    elif pod.status.reason != _SIMULATED_REASON:
        # Were it failed, its controller would put one replacement after another on the same nodes.
        pod.status.reason, pod.status.message = _SIMULATED_REASON, _SIMULATED_MESSAGE
    else:
        return None
    return _report(pod)


def _report(pod: pb.Pod, needs_addresses: bool = False) -> Step:
    return Step(Action.REPORT, 0.0, pod.SerializeToString(), needs_addresses)
