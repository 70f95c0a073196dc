"""Fails a pod that has one of KWOK's chaos labels. As under KWOK, its restart policy has no say. No I/O."""

from copy import deepcopy

from meganode.fleet import markers
from meganode.fleet.pods.behaviour import Behaviour
from meganode.fleet.pods.moment import Moment
from meganode.fleet.pods.status import NO_REASON
from meganode.fleet.pods.sync import PodSync
from meganode.kube.types import objects_pb2 as pb


def fail_if_due(
    pod: pb.Pod, sync: PodSync, failure: markers.Failure, behaviour: Behaviour, moment: Moment
) -> None:
    status, is_init = pod.status, failure.stage == markers.INIT_CONTAINER_FAILED
    if status.phase != ("Pending" if is_init else "Running"):
        return
    containers = status.initContainerStatuses if is_init else status.containerStatuses
    since = max([status.startTime.seconds, *(each.state.running.startedAt.seconds for each in containers)])
    if not moment.has_passed(since, behaviour.failure_delay_s(failure, since)):
        return
    others = status.containerStatuses if is_init else status.initContainerStatuses
    states = [deepcopy(each.state) for each in others]
    sync.fail(NO_REASON)
    # Only the containers that were asked for fail. One that never started goes on waiting.
    for other, state in zip(others, states, strict=True):
        if state.HasField("waiting"):
            other.state.CopyFrom(state)
        elif state.HasField("running"):
            other.state.terminated.exitCode, other.state.terminated.reason = 0, "Completed"
    for container in containers:
        ended = container.state.terminated
        container.state.ClearField("waiting")
        ended.startedAt.seconds, ended.finishedAt.seconds = ended.startedAt.seconds or since, moment.second
        if failure.container in ("", container.name):
            ended.exitCode, ended.reason, ended.message = failure.exit_code, failure.reason, failure.message
        else:
            ended.exitCode, ended.reason, ended.message = 0, "Completed", ""
