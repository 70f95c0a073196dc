"""One container's state machine. Its state is its entry in the pod's status. No I/O.

| State | Becomes | When |
|---|---|---|
| waiting, as ContainerCreating or PodInitializing | running | its turn has come |
| waiting, for its image or its configuration | running | that can be had |
| running | started, then ready | its probes' initial delays are over |
| running | terminated | its run time is up, or the pod is stopped |
| running | running anew | its image changed, or a resize asks for a restart |
| terminated, and to be restarted | running anew | at once, the first time |
| | waiting, as CrashLoopBackOff | at once, after that |
| waiting, as CrashLoopBackOff | running anew | the back-off is over, or its image changed |
"""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from meganode.fleet.pods import back_off, images, resize
from meganode.fleet.pods.behaviour import EXIT_KILLED, Behaviour, Exit, Role
from meganode.fleet.pods.hooks import Reason
from meganode.fleet.pods.moment import Moment
from meganode.fleet.pods.resize import Spec
from meganode.kube.types import objects_pb2 as pb

RESTART_ALL = "RestartAllContainers"

# The least time between SIGTERM and SIGKILL.
_GRACE_MIN_S = 2
_RESTARTING_ALL = Reason(
    "RestartingAllContainers", "The container is removed because RestartAllContainers in place"
)
_NEVER_RAN = Reason(
    "ContainerStatusUnknown", "The container could not be located when the pod was terminated"
)


class Context(NamedTuple):
    """What the containers of a pod share, for one decision."""

    pod: pb.Pod
    behaviour: Behaviour
    moment: Moment
    unpullable_images: tuple[str, ...]
    config_errors: Mapping[str, Reason]
    # The first half of each container's ID. By default it follows from the pod's UID.
    sandbox_id: str


class Container:
    def __init__(self, spec: Spec, status: pb.ContainerStatus, role: Role, context: Context) -> None:
        self.spec, self.status, self.role, self._context = spec, status, role, context
        self.name = spec.name
        state = status.state
        self.is_running, self.is_terminated = state.HasField("running"), state.HasField("terminated")

    @property
    def is_new(self) -> bool:
        """Whether it has yet to run, in this round of the pod."""
        if self.is_running or self.is_terminated:
            return False
        return not self.has_run or self.status.state.waiting.reason == _RESTARTING_ALL.reason

    @property
    def has_run(self) -> bool:
        return self.is_running or self.is_terminated or self.status.lastState.HasField("terminated")

    @property
    def has_ended(self) -> bool:
        """Whether it has exited for good."""
        return self.is_terminated and not self.restart_action()

    @property
    def lets_next_start(self) -> bool:
        """For an init container or a sidecar."""
        if self.role is Role.SIDECAR:
            return self.status.started
        return self.has_ended and self.status.state.terminated.exitCode == 0

    def restart_action(self) -> str:
        """For a terminated container: Restart, RestartAllContainers or nothing."""
        code, spec = self.status.state.terminated.exitCode, self.spec
        action = None
        for rule in spec.restartPolicyRules:
            if (code in rule.exitCodes.values) == (rule.exitCodes.operator == "In"):
                action = rule.action
                break
        if action == RESTART_ALL:
            return action
        if self.role is Role.EPHEMERAL or (self.role is Role.INIT and not code):
            return ""
        policy = spec.restartPolicy or self._context.pod.spec.restartPolicy
        return action or ("" if policy == "Never" or (policy == "OnFailure" and not code) else "Restart")

    def advance(self, turn_came: int, may_replace: bool = True) -> bool:
        """Makes the next change of state if it is due, and says if it did. `turn_came` is a Unix time."""
        if self.is_running:
            return self._while_running(turn_came, may_replace)
        if self.is_terminated:
            if self.restart_action() != "Restart":
                return False
            must_wait = back_off.before_restart(self.status, self._context.pod.metadata)
            self._retire()
            if must_wait:
                self.wait(must_wait)
                return True
        elif not self._image_changed() and back_off.delays_restart(self.status, self._context.moment):
            return False
        return self._create(turn_came)

    def wait(self, why: Reason) -> None:
        state = self.status.state
        if (state.waiting.reason, state.waiting.message) != why:
            state.Clear()
            state.waiting.reason, state.waiting.message = why

    def probe(self) -> None:
        """A probe succeeds as soon as it may run, unless the container is annotated as not ready."""
        status, spec, context = self.status, self.spec, self._context
        since = status.state.running.startedAt.seconds
        if not status.started and context.moment.has_passed(since, spec.startupProbe.initialDelaySeconds):
            status.started = True
        ready = (
            status.started
            and self.role in (Role.REGULAR, Role.SIDECAR)
            and context.behaviour.is_ready(self.name, self.role)
        )
        if ready and not status.ready and spec.HasField("readinessProbe"):
            probe = spec.readinessProbe
            first_s = max(probe.initialDelaySeconds, spec.startupProbe.initialDelaySeconds)
            ready = context.moment.has_passed(
                since, first_s + max(0, probe.successThreshold - 1) * probe.periodSeconds
            )
        if ready != status.ready:
            status.ready = ready

    def exit_if_due(self) -> bool:
        status, context = self.status, self._context
        started = status.state.running.startedAt.seconds
        run_time_s = context.behaviour.run_time_s(self.name, self.role, status.restartCount, started)
        if not context.moment.has_passed(started, run_time_s):
            return False
        self.terminate(
            context.behaviour.exit(self.name, self.role, status.restartCount), context.moment.second
        )
        return True

    def stopping(self, since: int, grace_s: int, turn_s: float = 0.0) -> tuple[float, Exit]:
        """How long after it is told to stop it exits, and how. A sidecar gets no signal before `turn_s`."""
        behaviour, status = self._context.behaviour, self.status
        signalled_s = min(max(self.spec.lifecycle.preStop.sleep.seconds, turn_s), grace_s)
        killed_s = max(grace_s, signalled_s + _GRACE_MIN_S)
        exits_s = signalled_s + behaviour.stop_delay_s(self.name, self.role)
        started = status.state.running.startedAt.seconds
        run_time_s = behaviour.run_time_s(self.name, self.role, status.restartCount, started)
        finishes_s = started + run_time_s - since
        if finishes_s < min(exits_s, killed_s):
            return max(0.0, finishes_s), behaviour.exit(self.name, self.role, status.restartCount)
        if exits_s <= killed_s:
            return exits_s, behaviour.stop_exit(self.name, self.role)
        return killed_s, Exit(EXIT_KILLED)

    def terminate(self, how: Exit, when: int) -> None:
        status = self.status
        started = status.state.running.startedAt.seconds
        status.state.Clear()
        terminated = status.state.terminated
        terminated.exitCode, terminated.containerID = how.code, status.containerID
        terminated.reason = how.reason or ("Error" if how.code else "Completed")
        terminated.startedAt.seconds = started
        terminated.finishedAt.seconds = min(max(started, when), self._context.moment.second)
        status.ready, status.started = self.role is Role.INIT and not how.code, False
        self.is_running, self.is_terminated = False, True

    def give_up(self, was_initialized: bool) -> None:
        """For a container that still waits when its pod ends."""
        status = self.status
        if self.has_run:
            status.state.CopyFrom(status.lastState)
            status.lastState.Clear()
            self.is_terminated = True
        elif was_initialized:
            self.mark_lost(_NEVER_RAN)

    def mark_lost(self, why: Reason) -> None:
        """Shows it as terminated, though it was not running."""
        self.status.state.CopyFrom(_lost(why))
        self.is_terminated = True

    def reset(self) -> None:
        """For RestartAllContainers, which removes every container with no grace."""
        if self.is_running or self.is_terminated:
            status = self.status
            status.lastState.CopyFrom(_lost(_RESTARTING_ALL))
            status.restartCount += 1
            status.ready = status.started = self.is_running = self.is_terminated = False
            self.wait(_RESTARTING_ALL)

    def _while_running(self, turn_came: int, may_replace: bool) -> bool:
        if self.exit_if_due():
            return True
        if may_replace and (self._image_changed() or resize.needs_restart(self.spec, self.status)):
            # No time in the status says when the spec changed. Like a kubelet, a new fleet starts over.
            moment = self._context.moment
            after_s, how = self.stopping(int(moment.seen), grace_period_s(self._context.pod.spec))
            if moment.has_come(moment.seen + after_s):
                self.terminate(how, moment.second)
                self._retire()
                self._create(turn_came)
                return True
        self.probe()
        return False

    def _create(self, turn_came: int) -> bool:
        spec, status, context = self.spec, self.status, self._context
        failure = images.failure(spec.image, spec.imagePullPolicy, context.unpullable_images)
        if failure and failure.reason == images.PULL_FAILED:
            failure = self._pull_state(
                failure, max(turn_came, status.lastState.terminated.finishedAt.seconds)
            )
        if failure := failure or context.config_errors.get(self.name):
            self.wait(failure)
            return False
        if not self.is_new:
            status.restartCount += 1
        status.state.Clear()
        status.state.running.startedAt.seconds = context.moment.second
        status.image, status.imageID = spec.image, _image_id(spec.image)
        sandbox_id = context.sandbox_id or _half_digest(context.pod.metadata.uid)
        status.containerID = f"containerd://{sandbox_id}{_half_digest(f'{self.name} {status.restartCount}')}"
        if self.role is not Role.EPHEMERAL:
            if not status.HasField("resources"):
                resize.allocate(spec, status)
            resize.apply(spec, status)
        self.is_running = True
        self.probe()
        return True

    def _retire(self) -> None:
        """Makes way for the next attempt."""
        self.status.lastState.CopyFrom(self.status.state)
        self.status.state.Clear()
        self.is_terminated = False

    def _pull_state(self, failed: Reason, first_attempt: int) -> Reason:
        backing_off = images.back_off(self.spec.image, failed)
        has_tried = self.status.state.waiting.message in (failed.message, backing_off.message)
        return (
            backing_off if has_tried and back_off.delays_pull(first_attempt, self._context.moment) else failed
        )

    def _image_changed(self) -> bool:
        wanted, shown = self.spec.image, self.status.image
        if wanted == shown:
            return False
        # A status from a real node may have another name for the same image.
        if self.status.imageID != _image_id(shown) and ("@" in wanted or shown.startswith("sha256:")):
            return False
        return self.status.imageID == _image_id(shown) or images.full_name(wanted) != images.full_name(shown)


def grace_period_s(spec: pb.PodSpec) -> int:
    return spec.terminationGracePeriodSeconds if spec.HasField("terminationGracePeriodSeconds") else 30


def mount_statuses(spec: Spec) -> list[pb.VolumeMountStatus]:
    found = [pb.VolumeMountStatus(name=each.name, mountPath=each.mountPath) for each in spec.volumeMounts]
    for mount, status in zip(spec.volumeMounts, found, strict=True):
        if mount.readOnly:
            status.readOnly = True
            is_recursive = mount.recursiveReadOnly in ("Enabled", "IfPossible")
            status.recursiveReadOnly = "Enabled" if is_recursive else "Disabled"
    return found


def _lost(why: Reason) -> pb.ContainerState:
    terminated = pb.ContainerStateTerminated(exitCode=EXIT_KILLED, reason=why.reason, message=why.message)
    return pb.ContainerState(terminated=terminated)


@lru_cache(4096)
def _image_id(image: str) -> str:
    return f"sha256:{hashlib.sha256(image.encode()).hexdigest()}"


def _half_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
