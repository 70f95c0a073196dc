"""A Job's status, within the rules by which kube-apiserver validates it.

`failed` never falls, nor does `succeeded` unless parallelism equals completions. `ready` is at most `active`.
Complete needs SuccessCriteriaMet, and Failed needs FailureTarget; none can be taken back, and the two pairs
exclude each other. A finished Job has a start time and no active or terminating pod. The start time changes
only while the Job is suspended, and only a complete Job has a completion time.
"""

from collections.abc import Mapping
from typing import NamedTuple

from meganode.cells.jobs import indexes
from meganode.cells.jobs.attempt import Attempt, State
from meganode.cells.jobs.lifecycle import Progress
from meganode.kube.types import objects_pb2 as pb

RESERVED = "Reserved"
INTERRUPTED = "Interrupted"
_MESSAGE_MAX = 2000


class Wait(NamedTuple):
    """Why a Job has no room, or has not started in it."""

    reason: str
    message: str


def status_of(
    job: pb.Job, attempt: Attempt, progress: Mapping[str, Progress], wait: Wait | None, now: float
) -> pb.JobStatus:
    status = pb.JobStatus()
    status.CopyFrom(job.status)
    is_known = all(one.is_known or one.is_lost for one in progress.values())
    # The last counts of a whole Job are in its cell, and a finished status is not written again.
    if attempt.has_finished and not (is_known or attempt.is_gang or attempt.is_final):
        return status
    conditions = _Conditions(status, int(now))
    copy = next((one.copy for one in progress.values() if one.copy), None)
    if copy and attempt.state is not State.STOPPING and not attempt.is_final:
        _copy_counts(status, copy.status, attempt)
    elif attempt.has_finished or is_known:
        _add_up(status, job, attempt, progress)
    status.failed = max(job.status.failed, status.failed, attempt.failures)
    if job.spec.completionMode != "Indexed" or job.spec.completions != job.spec.parallelism:
        status.succeeded = max(job.status.succeeded, status.succeeded)

    is_ending = attempt.is_final or attempt.has_finished
    if job.spec.suspend and not is_ending:
        status.ClearField("startTime")
        conditions.set("Suspended", True, "JobSuspended", "Job suspended")
    elif not status.HasField("startTime"):
        status.startTime.seconds = int(now)
    if not job.spec.suspend and conditions.find("Suspended"):
        conditions.set("Suspended", False, "JobResumed", "Job resumed")
    _say_where(conditions, job, attempt, wait)
    if is_ending:
        _finish(status, conditions, attempt, copy)
    return status


def finished_at(job: pb.Job) -> int | None:
    for one in job.status.conditions:
        if one.type in ("Complete", "Failed") and one.status == "True":
            return one.lastTransitionTime.seconds
    return None


def completed_before(job: pb.Job, attempt: Attempt) -> list[range]:
    """The indexes that the status lists as completed, if it speaks of this attempt."""
    is_current = any(
        one.type == RESERVED and one.status == "True" and one.message.startswith(f"attempt {attempt.number}:")
        for one in job.status.conditions
    )
    return indexes.parse(job.status.completedIndexes, attempt.shares[0].first) if is_current else []


def placement_text(attempt: Attempt) -> str:
    return f"attempt {attempt.number}: " + ", ".join(f"{one.count} in {one.cell}" for one in attempt.shares)


def _add_up(status: pb.JobStatus, job: pb.Job, attempt: Attempt, progress: Mapping[str, Progress]) -> None:
    shown = [progress[share.cell] for share in attempt.shares]
    present = [] if attempt.has_finished else [one for one in shown if not one.is_lost]
    status.active = sum(one.active for one in present)
    status.ready = min(status.active, sum(one.ready for one in present))
    status.terminating = sum(one.terminating for one in present)
    if attempt.state is State.SUCCEEDED and attempt.is_gang:
        status.succeeded = job.spec.completions
        status.completedIndexes = indexes.text(filter(None, [range(status.succeeded)]))
    elif attempt.is_gang and attempt.is_live:
        status.succeeded = sum(one.succeeded for one in shown)
        completed = (interval for one in shown for interval in one.completed)
        status.completedIndexes = indexes.text(completed, attempt.shares[0].first)
    elif not (attempt.is_final or attempt.has_finished):  # The next attempt runs every index again.
        status.succeeded, status.completedIndexes = 0, ""
        status.ClearField("failedIndexes")


def _copy_counts(status: pb.JobStatus, copied: pb.JobStatus, attempt: Attempt) -> None:
    status.active, status.ready = copied.active, min(copied.ready, copied.active)
    status.terminating, status.completedIndexes = copied.terminating, copied.completedIndexes
    status.succeeded, status.failed = copied.succeeded, attempt.failures + copied.failed
    if copied.HasField("failedIndexes"):
        status.failedIndexes = copied.failedIndexes


def _say_where(conditions: "_Conditions", job: pb.Job, attempt: Attempt, wait: Wait | None) -> None:
    ending = attempt.ending
    if ending and not attempt.is_final:
        number = attempt.number - (attempt.is_live or attempt.has_finished)
        conditions.set(INTERRUPTED, True, ending.reason, f"attempt {number} ended: {ending.message}")
    if attempt.is_live or (attempt.has_finished and not attempt.is_final):
        text = placement_text(attempt) + (f"; {wait.message}" if wait else "")
        conditions.set(RESERVED, True, wait.reason if wait else "Placed", text)
    elif job.spec.suspend:
        conditions.set(RESERVED, False, "JobSuspended", "Job suspended")
    elif wait and attempt.state is State.WAITING:
        conditions.set(RESERVED, False, *wait)
    elif ending:
        conditions.set(RESERVED, False, ending.reason, ending.message)


def _finish(status: pb.JobStatus, conditions: "_Conditions", attempt: Attempt, copy: pb.Job | None) -> None:
    if attempt.state is State.SUCCEEDED:
        types = ["SuccessCriteriaMet", "Complete"]
        reason, message = "CompletionsReached", "Reached expected number of succeeded pods"
        status.completionTime.seconds = max(status.startTime.seconds, int(attempt.since))
    else:
        types = ["FailureTarget", "Failed"] if attempt.has_finished else ["FailureTarget"]
        reason, message = "FailedInCell", "the Job failed in its cell"
    if attempt.is_final and attempt.ending:
        reason, message = attempt.ending.reason, attempt.ending.message
    elif copy:
        for one in copy.status.conditions:
            if one.type == types[-1]:
                reason, message = one.reason, one.message
    for name in types:
        conditions.set(name, True, reason, message)
    if attempt.has_finished:
        status.active = status.ready = status.terminating = 0


class _Conditions:
    def __init__(self, status: pb.JobStatus, now: int) -> None:
        self._status, self._now = status, now

    def find(self, name: str) -> pb.JobCondition | None:
        return next((one for one in self._status.conditions if one.type == name), None)

    def set(self, name: str, is_true: bool, reason: str, message: str) -> None:
        condition = self.find(name) or self._status.conditions.add(type=name)
        value, message = str(is_true), message[:_MESSAGE_MAX]
        if condition.status != value:
            condition.lastTransitionTime.seconds = self._now
        if (condition.status, condition.reason, condition.message) != (value, reason, message):
            condition.status, condition.reason, condition.message = value, reason, message
            condition.lastProbeTime.seconds = self._now
