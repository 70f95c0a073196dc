"""Brings a pod's status up to date, as one round of a kubelet's syncPod does. No I/O.

| The pod | What happens |
|---|---|
| is new | It gets a start time, and its containers wait |
| has waited for its start delay and its volumes | It gets a sandbox |
| has a sandbox | Init containers run in turn, then the others; `container.py` has their states |
| is deleted, is past its deadline, or has no more to run | Its containers stop, sidecars last, and it ends |

A round that changes something is followed by another once the change is stored, so a round need not go far.
"""

from collections.abc import Iterable, MutableSequence
from typing import NamedTuple

from meganode.fleet.pods import resize
from meganode.fleet.pods.behaviour import Behaviour, Exit, Role
from meganode.fleet.pods.container import (
    RESTART_ALL,
    Container,
    Context,
    grace_period_s,
    mount_statuses,
)
from meganode.fleet.pods.hooks import NO_OBSTACLES, Obstacles, Reason
from meganode.fleet.pods.moment import Moment
from meganode.fleet.pods.status import NO_REASON, SANDBOX, Conditions
from meganode.fleet.timing import Timing
from meganode.kube.types import objects_pb2 as pb

_DEADLINE = Reason("DeadlineExceeded", "Pod was active on the node longer than the specified deadline")
_ENDED = {"Succeeded": Reason("PodCompleted", ""), "Failed": Reason("PodFailed", "")}
_RESTARTING_ALL = Reason("RestartAllContainersStarted", "container exited with restart policy rule")
_RESIZE_PENDING, _RESIZE_IN_PROGRESS = "PodResizePending", "PodResizeInProgress"
# RestartAllContainers has no back-off, so only this keeps a pod from restarting as fast as it can be written.
_RESTART_ALL_S = 1


class Kubelet(NamedTuple):
    """What all the fleet's nodes have in common."""

    timing: Timing = Timing()
    unpullable_images: tuple[str, ...] = ()
    # Whether a status is written even if the next follows it at once.
    every_status: bool = False


class PodSync:
    def __init__(
        self,
        pod: pb.Pod,
        kubelet: Kubelet,
        behaviour: Behaviour,
        moment: Moment,
        obstacles: Obstacles = NO_OBSTACLES,
        sandbox_id: str = "",
    ) -> None:
        spec, status = pod.spec, pod.status
        self._pod, self._status, self._behaviour, self._moment = pod, status, behaviour, moment
        self._obstacles, self._every_status = obstacles, kubelet.every_status
        self._context = Context(
            pod, behaviour, moment, kubelet.unpullable_images, obstacles.containers, sandbox_id
        )
        self.is_new = not status.HasField("startTime")
        if self.is_new:
            status.startTime.seconds = moment.second
        self._spec_changed = pod.metadata.generation > status.observedGeneration
        if self._spec_changed:
            status.observedGeneration, moment.seen = pod.metadata.generation, moment.now
        self._conditions = Conditions(status, moment.second)
        self.has_sandbox = status.phase == "Running" or self._conditions.is_true(SANDBOX)
        self._inits = self._containers(spec.initContainers, status.initContainerStatuses, Role.INIT)
        self._regular = self._containers(spec.containers, status.containerStatuses, Role.REGULAR)
        ephemeral = [each.ephemeralContainerCommon for each in spec.ephemeralContainers]
        self._ephemeral = self._containers(ephemeral, status.ephemeralContainerStatuses, Role.EPHEMERAL)
        self._sidecars = [each for each in self._inits if each.role is Role.SIDECAR]
        self._all = [*self._inits, *self._regular, *self._ephemeral]

    def run(self) -> None:
        pod, status = self._pod, self._status
        started, deadline_s = status.startTime.seconds, pod.spec.activeDeadlineSeconds
        # The guess at the start time moves later with each new status, so one that shows the expiry stands.
        ready = self._conditions.by_type.get("Ready")
        shows_failure = ready is not None and ready.reason == _ENDED["Failed"].reason
        is_late = deadline_s > 0 and (shows_failure or self._moment.has_passed(started, deadline_s))
        expired = is_late and not self._outcome()
        if pod.metadata.HasField("deletionTimestamp"):
            grace_s = pod.metadata.deletionGracePeriodSeconds
            self._delete(pod.metadata.deletionTimestamp.seconds - grace_s, grace_s, expired)
        elif expired:
            self._expire(started + deadline_s)
        else:
            self._run()

    def fail(self, why: Reason) -> None:
        """Ends the pod at once. Its containers get the reason too, since kubectl shows theirs first."""
        for container in self._all:
            if container.is_running:
                container.terminate(Exit(1, why.reason), self._moment.second)
            elif not container.is_terminated:
                container.mark_lost(why)
        self._end("Failed", why)

    def _containers(
        self, specs: Iterable[resize.Spec], statuses: MutableSequence[pb.ContainerStatus], role: Role
    ) -> list[Container]:
        if not specs:
            return []
        known, found = {each.name: each for each in statuses}, []
        for spec in specs:
            status = known.get(spec.name)
            if status is None:
                reason = "PodInitializing" if self._pod.spec.initContainers else "ContainerCreating"
                statuses.append(
                    pb.ContainerStatus(name=spec.name, ready=False, restartCount=0, started=False)
                )
                status = statuses[-1]
                status.state.waiting.reason = reason
                status.volumeMounts.extend(mount_statuses(spec))
            is_sidecar = role is Role.INIT and spec.restartPolicy == "Always"
            found.append(Container(spec, status, Role.SIDECAR if is_sidecar else role, self._context))
            if status.image != spec.image and not found[-1].has_run:
                status.image = spec.image
        return found

    def _run(self) -> None:
        if not self.has_sandbox:
            since = self._status.startTime.seconds
            self.has_sandbox = not (
                self._obstacles.unmounted or (self.is_new and self._every_status)
            ) and self._moment.has_passed(since, self._behaviour.start_delay_s(since))
            self._conditions.set(SANDBOX, self.has_sandbox)
        changed = False
        if restarting := self._restarting_all():
            if self._moment.has_passed(restarting.status.state.terminated.finishedAt.seconds, _RESTART_ALL_S):
                for container in (*self._inits, *self._regular):
                    container.reset()
        elif self.has_sandbox and not self._outcome():
            changed = self._advance()
        phase = self._outcome()
        if not phase:
            self._report()
            return
        was_running = any(each.is_running for each in self._all)
        finished = max(each.status.state.terminated.finishedAt.seconds for each in self._all)
        if (changed and self._every_status and was_running) or not self._stop(finished):
            self._report()
        elif self._every_status and (changed or was_running):
            # A kubelet keeps the phase back until it has seen that nothing runs.
            self.has_sandbox = not was_running
            self._report(phase)
        else:
            self._end(phase)

    def _advance(self) -> bool:
        """Returns whether any container changed its state."""
        may_replace = self._resize() and not (self._spec_changed and self._every_status)
        sandbox = self._conditions.by_type.get(SANDBOX)
        turn_came = sandbox.lastTransitionTime.seconds if sandbox else self._status.startTime.seconds
        changed = False
        for container in self._ephemeral:
            changed |= container.advance(turn_came)
        is_initialized = not all(each.is_new for each in self._regular)
        for container in self._inits:
            if is_initialized and container.role is Role.INIT:
                continue
            moved = container.advance(turn_came, may_replace)
            if moved and container.is_running and container.role is Role.INIT and not self._every_status:
                container.exit_if_due()
            changed |= moved
            if not is_initialized and (not container.lets_next_start or (moved and self._every_status)):
                # Sidecars that have started go on, while an earlier one restarts.
                for sidecar in self._sidecars:
                    if not sidecar.is_new and self._inits.index(sidecar) > self._inits.index(container):
                        changed |= sidecar.advance(turn_came, may_replace)
                return changed
            turn_came = max(turn_came, container.status.state.terminated.finishedAt.seconds)
        for container in self._regular:
            changed |= container.advance(turn_came, may_replace)
        return changed

    def _resize(self) -> bool:
        """Returns whether a container may be restarted for its new spec in this round."""
        created = [each for each in (*self._sidecars, *self._regular) if each.has_run]
        resized = [each for each in created if each.status.resources != each.spec.resources]
        pending = self._obstacles.resize if resized else None
        if pending:
            self._conditions.set(_RESIZE_PENDING, True, pending)
            return True
        self._conditions.remove(_RESIZE_PENDING)
        announces = self._every_status and not self._conditions.is_true(_RESIZE_IN_PROGRESS)
        for container in resized:
            resize.allocate(container.spec, container.status)
            if not (
                announces or (container.is_running and resize.needs_restart(container.spec, container.status))
            ):
                resize.apply(container.spec, container.status)
        if any(each.status.resources != each.spec.resources for each in resized):
            self._conditions.set(_RESIZE_IN_PROGRESS, True)
            return not announces
        return True

    def _restarting_all(self) -> Container | None:
        return next((c for c in self._all if c.is_terminated and c.restart_action() == RESTART_ALL), None)

    def _outcome(self) -> str:
        """The phase in which the pod ends, if it has no more to run."""
        if any(each.has_ended and each.status.state.terminated.exitCode for each in self._inits):
            return "Failed"
        if all(each.has_ended for each in self._regular) and not self._restarting_all():
            return self._phase_by_exit_codes()
        return ""

    def _phase_by_exit_codes(self) -> str:
        failed = any(not c.is_terminated or c.status.state.terminated.exitCode for c in self._regular)
        return "Failed" if failed else "Succeeded"

    def _delete(self, since: int, grace_s: int, expired: bool) -> None:
        if (self._spec_changed and self._every_status) or not self._stop(since, grace_s):
            self._report("Failed" if expired else "")
        elif expired:
            self._end("Failed", _DEADLINE)
        else:
            self._end("")

    def _expire(self, since: int) -> None:
        ready = self._conditions.by_type.get("Ready")
        if (self._every_status and not (ready and ready.reason == "PodFailed")) or not self._stop(since):
            self._report("Failed")
        else:
            self._end("Failed", _DEADLINE)

    def _stop(self, since: int, grace_s: int | None = None) -> bool:
        """Returns whether all have stopped. A kubelet reports none of the exits until then."""
        grace_s = grace_period_s(self._pod.spec) if grace_s is None else grace_s
        exits = {
            c: c.stopping(since, grace_s) for c in self._all if c.is_running and c.role is not Role.SIDECAR
        }
        last_s = max((after_s for after_s, _ in exits.values()), default=0.0)
        for sidecar in reversed(self._sidecars):
            if sidecar.is_running:
                exits[sidecar] = sidecar.stopping(since, grace_s, last_s)
                last_s = max(last_s, exits[sidecar][0])
        if not self._moment.has_passed(since, last_s):
            for container in exits:
                container.probe()
            return False
        for container, (after_s, how) in exits.items():
            container.terminate(how, self._moment.second - int(last_s - after_s))
        return True

    def _end(self, phase: str, why: Reason | None = None) -> None:
        """With no phase given, the exit codes decide."""
        never_ran = not all(each.has_run for each in self._regular)
        was_initialized = not self._incomplete_inits()
        for container in self._all:
            if not container.is_terminated:
                container.give_up(was_initialized)
        self.has_sandbox = False
        self._conditions.remove(_RESIZE_PENDING)
        self._conditions.remove(_RESIZE_IN_PROGRESS)
        # Of a pod that was deleted before it ran, a kubelet changes the phase and not the conditions.
        self._report(phase or ("" if never_ran else self._phase_by_exit_codes()))
        self._status.phase = phase or self._phase_by_exit_codes()
        if why:
            self._status.reason, self._status.message = why

    def _incomplete_inits(self) -> list[str]:
        if not self._inits or any(each.status.containerID and not each.is_new for each in self._regular):
            return []
        return [each.name for each in self._inits if not each.lets_next_start]

    def _report(self, ending: str = "") -> None:
        """Sets the conditions, and the phase of a pod that has not ended. `ending` is the phase to come."""
        spec, conditions = self._pod.spec, self._conditions
        is_pending = not all(each.has_run for each in self._regular) or any(
            each.is_running and each.role is Role.INIT for each in self._inits
        )
        if self._status.phase != (phase := "Pending" if is_pending else "Running"):
            self._status.phase = phase
        conditions.set(SANDBOX, self.has_sandbox)
        if incomplete := self._incomplete_inits():
            message = f"containers with incomplete status: [{' '.join(incomplete)}]"
            conditions.set("Initialized", False, Reason("ContainersNotInitialized", message))
        else:
            conditions.set("Initialized", True, _ENDED[ending] if ending == "Succeeded" else NO_REASON)
        why_not = _ENDED.get(ending)
        unready = [each.name for each in (*self._sidecars, *self._regular) if not each.status.ready]
        if unready and not why_not:
            why_not = Reason("ContainersNotReady", f"containers with unready status: [{' '.join(unready)}]")
        why_not_ready = why_not or conditions.unmet_gates(spec.readinessGates)
        conditions.set("Ready", not why_not_ready, why_not_ready or NO_REASON)
        conditions.set("ContainersReady", not why_not, why_not or NO_REASON)
        if self._pod.metadata.generation > 1 or not conditions.is_true("PodScheduled"):
            conditions.set("PodScheduled", True)
        if conditions.is_true(_RESIZE_IN_PROGRESS) and all(
            each.status.resources == each.spec.resources or not each.has_run
            for each in (*self._sidecars, *self._regular)
        ):
            conditions.remove(_RESIZE_IN_PROGRESS)
        if any(rule.action == RESTART_ALL for each in self._all for rule in each.spec.restartPolicyRules):
            restarting = not ending and self._restarting_all() is not None
            why = _RESTARTING_ALL if restarting else _ENDED.get(ending, NO_REASON)
            conditions.set("AllContainersRestarting", restarting, why)
